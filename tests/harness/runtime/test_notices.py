import threading

import pytest

from perdure import Runtime
from perdure.testing import Clock
from tests.support import chain, eventually, failure, stored

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


async def asks(state, ctx):
    return {"value": await ctx.ask("Go on?", timeout=3600)}


def fails(state):
    raise RuntimeError("no")


def above(child):
    async def delegate(state, ctx):
        await ctx.run(child, {})

    return chain(delegate, name="above")


def test_a_childs_question_and_a_roots_failure_are_told_once_before_the_runtime_closes(workspace):
    async def notify(notice):
        told.append((notice.kind, notice.run.id, notice.run.labels, notice.question))

    told = []
    with Runtime(workspace, notify=notify) as rt:
        waiting = rt.run(above(chain(asks)), {}, labels={"tenant": "acme"})
        failed = failure(rt.run, above(chain(fails)), {}).run
    assert sorted(told) == [
        ("asked", waiting.id, {"tenant": "acme"}, waiting.questions[0]),
        ("failed", failed.id, {}, None),
    ]
    Runtime(workspace, notify=notify).close()
    assert len(told) == 2


def test_only_an_unanswered_question_expires_and_it_needs_no_worker(workspace):
    told, clock = [], Clock()
    with Runtime(workspace, notify=told.append, clock=clock) as rt:
        answered, cancelled, left = (rt.run(chain(asks), {}) for _ in range(3))
        rt.answer(answered.questions[0].id, "yes")
        rt.cancel(cancelled.id)
        clock.advance(3600)
        eventually(lambda: any(notice.kind == "expired" for notice in told))
    assert [notice.question for notice in told if notice.kind == "expired"] == left.questions
    assert stored(workspace, "SELECT count(*) FROM notices") == [(0,)]


def test_one_that_raises_is_sent_again_and_one_that_hangs_holds_up_nothing(workspace):
    def notify(notice):
        tries.append(notice)
        if notice.kind == "failed":
            released.wait()
        elif len({each.id for each in tries if each.kind == "asked"}) == sum(each.kind == "asked" for each in tries):
            raise ConnectionError("chat is down")

    tries, released = [], threading.Event()
    with Runtime(workspace, notify=notify) as rt:
        failure(rt.run, chain(fails), {})
        eventually(lambda: tries)
        rt.run(chain(asks), {})
        eventually(lambda: len(tries) == 3)
        released.set()
    assert [notice.kind for notice in tries] == ["failed", "asked", "asked"] and tries[1].id == tries[2].id


def test_it_may_answer_the_question(workspace):
    with Runtime(workspace, notify=lambda notice: rt.answer(notice.question.id, "yes")) as rt:
        run = rt.run(chain(asks), {})
        assert eventually(lambda: rt.get(run.id).state.value) == "yes"


def test_what_waited_before_and_what_other_processes_ask_are_told(workspace):
    told = []
    with Runtime(workspace) as other:
        before = other.run(chain(asks), {})
        Runtime(workspace, notify=told.append).close()
        after = other.run(chain(asks), {})
        gone = other.run(chain(asks), {})
        other.cancel(gone.id)
        other.delete_thread(gone.thread)
    Runtime(workspace, notify=told.append).close()
    assert [notice.run.id for notice in told] == [before.id, after.id]


def test_a_process_that_is_killed_while_it_notifies_leaves_the_notice_to_the_next(app):
    source = """
    async def asks(state, ctx):
        await ctx.ask("Go on?")

    def notify(notice):
        effect(f"{notice.kind} {notice.id}")
        die_once()

    graph = one_node(asks)
    """
    program = app(source, runtime="Runtime('workspace', [graph], notify=notify)")
    program.killed("[rt.run(graph, {}), time.sleep(60)]")
    program("None")
    program("None")
    first, second = program.effects
    assert first == second and first.startswith("asked")
