import asyncio

import pytest

from tests.support import chain, failure


class Declined(Exception):
    pass


def test_a_steps_group_keeps_its_members_on_replay(rt):
    calls = []

    def both():
        calls.append(1)
        raise ExceptionGroup("two", [KeyError("a"), ExceptionGroup("inner", [Declined("no")])])

    def node(state, ctx):
        seen = []
        try:
            ctx.step("both", both)
        except* KeyError as group:
            seen += [group.message, *group.exceptions[0].args]
        except* Declined as group:
            seen.append(str(group.exceptions[0].exceptions[0]))
        return {"log": [*seen, ctx.ask(f"Saw {seen}?")]}

    run = rt.answer(rt.run(chain(node), {}).questions[0].id, "yes")
    assert (run.state.log, calls) == (["two", "a", "no", "yes"], [1])


def test_a_step_is_tried_again_when_part_of_its_group_failed_the_task(rt):
    errors = [ExceptionGroup("two", [KeyError("a"), OSError("down")])]

    def flaky():
        if errors:
            raise errors.pop()
        return "up"

    def node(state, ctx):
        value = None
        try:
            value = ctx.step("flaky", flaky, idempotent=True)
        except* KeyError:
            pass
        return {"value": value}

    assert rt.resume(failure(rt.run, chain(node), {}).run.id).state.value == "up"


def test_an_exception_that_cannot_print_itself_still_fails_its_run(rt):
    class Mute(Exception):
        def __str__(self):
            raise AttributeError("message")

    def node(state):
        raise Mute

    assert failure(rt.run, chain(node), {}).run.error == "Mute: <a message that cannot be shown>"
    in_a_step = failure(rt.run, chain(lambda state, ctx: ctx.step("s", node, 1)), {})
    assert in_a_step.run.error == "Mute: <a message that cannot be shown>"


async def fail_in_a_group():
    async def fail():
        raise ValueError

    try:
        async with asyncio.TaskGroup() as group:
            cancelled = group.create_task(asyncio.Event().wait())
            group.create_task(fail())
    except* ValueError:
        pass
    return cancelled


async def reads_a_cancelled_task(state):
    (await fail_in_a_group()).result()


async def cancels_itself(state):
    asyncio.current_task().cancel()
    await asyncio.Event().wait()


async def runs_out_of_time(state):
    await fail_in_a_group()
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("node", "timeout", "error"),
    [
        (reads_a_cancelled_task, None, "CancelledError"),
        (cancels_itself, None, "CancelledError"),
        (runs_out_of_time, 0.05, "TimeoutError"),
    ],
)
def test_a_cancellation_that_the_node_has_caused_does_not_leave_its_run_hanging(rt, node, timeout, error):
    assert failure(rt.run, chain(node, timeout=timeout), {}).run.error.startswith(error)
