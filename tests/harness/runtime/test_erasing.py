import asyncio
from datetime import timedelta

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


def spend_as(rt, word, thread):
    agent = Agent("support", ScriptedModel([f"Hello {word}"]))
    return rt.run(agent, word, thread=thread, labels={"tenant": "acme", "user": word})


def billed(rt):
    return {line.key: line.output_tokens for line in rt.history.cost_by("label:tenant")}


def test_what_was_deleted_or_pruned_earlier_loses_its_labels_and_stays_in_the_totals(rt, workspace, database_kind):
    runs = [spend_as(rt, word, f"{fate} {word}") for word in (GONE, KEPT) for fate in ("deleted", "pruned")]
    for word in (GONE, KEPT):
        rt.delete_thread(f"deleted {word}")
    rt.history.record_session_start(GONE, "host", "host", GONE, labels={"user": GONE})
    rt.history.record_session_end(GONE)
    rt.history.apply_retention(timedelta(0))
    each, spent = runs[0].usage.output_tokens, tokens(rt)
    assert each and billed(rt) == {"acme": 4 * each, None: 0}

    assert rt.erase(labels={"tenant": "acme", "user": GONE}) + rt.erase(labels={"user": GONE}) == 1

    assert places_of(GONE, workspace, database_kind) == []
    assert (billed(rt), tokens(rt)) == ({"acme": 2 * each, None: 2 * each}, spent)


def test_what_only_history_has_goes_too(rt, workspace, database_kind):
    kept = spend_as(rt, KEPT, "shared")
    for id, thread in ((GONE, None), (f"{GONE} 2", f"{GONE}'s"), (f"{GONE} 3", "shared")):
        rt.history.record_session_start(id, "host", "host", id, thread_id=thread, labels={"user": GONE})
        rt.history.record_message(id, "assistant", GONE, output_tokens=1)
    rt.history.upsert_workflow_run("errand", definition_id="errand", parent_thread_id=f"{GONE}'s", status="completed")
    rt.history.record_session_start(KEPT, "host", "host", KEPT, thread_id="shared", labels={"user": KEPT})

    assert rt.erase(labels={"user": GONE}) == 0

    assert places_of(GONE, workspace, database_kind) == []
    assert {session.id for session in rt.history.list_sessions().sessions} == {kept.id, KEPT}
    assert billed(rt) == {"acme": kept.usage.output_tokens, None: 3}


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


@pytest.mark.parametrize("stage", ["erase_items", "Recorder.erase_labelled", "Eraser._count_erasure"])
def test_repeating_it_finishes_one_that_was_killed(app, workspace, database_kind, stage):
    program = app(f"""
    from perdure.runtime import workspace
    from perdure.runtime.recorder.eraser import Eraser

    workspace.Eraser = Eraser
    def notes(state, ctx):
        ctx.store.put(("memories",), "note", state.value)

    graph = one_node(notes)
    def erase(rt, dies):
        if dies:
            workspace.{stage} = lambda *_: die_once()
        return rt.erase(labels={{"user": "{GONE}"}}, namespace=("memories",))
    """)
    program(f"[rt.run(graph, {{'value': {GONE!r}}}, labels={{'user': {GONE!r}}}).id for _ in range(3)]")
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


def test_a_step_in_doubt_is_logged_with_its_key(rt, caplog):
    run = failure(rt.run, chain(lambda state, ctx: ctx.step("pay", lambda: 1 / 0)), {}, labels={"user": GONE}).run
    (step,) = run.unknown_outcomes
    rt.erase(labels={"user": GONE})
    assert step.key in caplog.text
