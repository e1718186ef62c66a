import asyncio

import pytest

from perdure import Agent, InvalidInput, Runtime, tool
from perdure.testing import ScriptedModel
from tests.support import chain, eventually, failure, stored

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)

GONE, KEPT = "quokkazebra", "walrusotter"


def live_as(rt, word):
    """Leaves a user's word in each kind of place. Returns how many runs that took."""

    async def remembers(state, ctx):
        await ctx.store.put(("memories", word, "deep"), word, state.value)
        await ctx.emit(word)

    async def asks(state, ctx):
        await ctx.ask(f"Is {word} right?", timeout=3600)

    async def delegates(state, ctx):
        await ctx.run(chain(remembers, name="notes"), {"value": word}, thread=f"notes of {word}")
        await ctx.run(chain(asks, name="asks"), {"value": word})

    async def fails(state, ctx):
        await ctx.run(chain(remembers, name="notes"), {"value": word}, thread=f"other notes of {word}")
        raise RuntimeError(word)

    @tool
    def look_up(name: str) -> str:
        return name

    labels, given = {"tenant": "acme", "user": word}, {"value": word}
    rt.run(Agent("support", ScriptedModel([f"Hello {word}"]), tools=[look_up]), word, labels=labels, context=word)
    rt.run(graph := chain(delegates, name="delegates"), given, thread=word, labels=labels)
    rt.submit(graph, given, thread=word, key=word, context=word)
    failure(rt.run, chain(fails, name="fails"), given, labels=labels)
    done = rt.run(chain(remembers, name="notes"), given, labels=labels)
    rt.fork(rt.checkpoints(done.thread)[0].id)
    rt.signal(f"later {word}", word, word, labels=labels)
    rt.schedule(word, graph, given, cron="0 0 * * *", labels=labels, context=word)
    rt.store.put(("memories", word), "brief", word, ttl=0.001)
    return 9


def places_of(word, workspace, database_kind):
    if database_kind == "sqlite":
        return [path.name for path in workspace.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]
    tables = stored(workspace, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    search = "SELECT count(*) FROM {} t WHERE strpos(t::text, '{}') > 0 OR strpos(t::text, '{}') > 0"
    return [name for (name,) in tables if stored(workspace, search.format(name, word, word.encode().hex())) != [(0,)]]


def tokens(rt):
    return {line.key: line.output_tokens for line in rt.history.cost_by("model")}


def never(notice):
    raise ConnectionError


def test_nothing_of_the_user_is_left_and_all_of_the_others_is(workspace, database_kind):
    with Runtime(workspace, notify=never, grace=0.1) as rt:
        count = live_as(rt, GONE)
        live_as(rt, KEPT)
        assert rt.history.search_sessions(GONE)
        others, spent = rt.runs(labels={"user": KEPT}), tokens(rt)
        assert places_of(GONE, workspace, database_kind)

        assert rt.erase(labels={"user": GONE}, namespace=("memories", GONE)) == count

        assert places_of(GONE, workspace, database_kind) == []
        assert (rt.runs(), tokens(rt), rt.verify()) == (others, spent, [])
        assert [schedule.name for schedule in rt.schedules()] == [KEPT]
        assert rt.store.get(("memories", KEPT, "deep"), KEPT) == KEPT and rt.history.search_sessions(KEPT)
        assert rt.erase(labels={"user": GONE}) == 0


def test_a_run_that_another_runtime_is_executing_stops_and_writes_no_more(workspace, database_kind):
    async def writes(state, ctx):
        while True:
            await ctx.store.put(("memories",), "note", state.value)
            await asyncio.sleep(0.001)

    with Runtime(workspace) as worker, Runtime(workspace) as rt:
        worker.submit(chain(writes), {"value": GONE}, labels={"user": GONE})
        worker.recover(wait=0)
        eventually(lambda: rt.store.get(("memories",), "note"))
        assert rt.erase(labels={"user": GONE}, namespace=("memories",)) == 1
    assert places_of(GONE, workspace, database_kind) == []


@pytest.mark.parametrize("stage", ["erase_items", "Recorder.erase_labelled"])
def test_repeating_it_finishes_one_that_was_killed(app, workspace, database_kind, stage):
    program = app(f"""
    from perdure.runtime import workspace
    def notes(state, ctx):
        ctx.store.put(("memories",), "note", state.value)

    graph = one_node(notes)
    def erase(rt, dies):
        if dies:
            workspace.{stage} = lambda *_: die_once()
        return rt.erase(labels={{"user": "u7"}}, namespace=("memories",))
    """)
    program(f"[rt.run(graph, {{'value': {GONE!r}}}, labels={{'user': 'u7'}}).id for _ in range(3)]")
    program.killed("erase(rt, True)")
    assert program("[erase(rt, False), rt.verify()]") == [0, []]
    assert places_of(GONE, workspace, database_kind) == []


def test_more_threads_than_a_page_go(rt):
    graph = chain(lambda state: {})
    for _ in range(230):
        rt.submit(graph, {}, labels={"user": GONE})
    assert (rt.erase(labels={"user": GONE}), rt.runs()) == (230, [])


def test_what_would_erase_everyone_or_is_malformed_changes_nothing(rt):
    run = rt.submit(chain(lambda state: {}), {}, labels={"user": GONE})
    for labels, namespace in (({}, None), (None, None), ({"user": GONE}, ()), ({"user": GONE}, "memories")):
        with pytest.raises(InvalidInput):
            rt.erase(labels=labels, namespace=namespace)
    assert rt.runs() == [run]
