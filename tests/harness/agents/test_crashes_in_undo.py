"""`crash_matrix` on workflows that fail and undo."""

import asyncio

import pytest

from perdure import Outcome, RunFailed, current_context, step, workflow
from perdure.testing import crash_matrix


def note(what):
    current_context().deps.append(what)


def checkout(**of_refund):
    @step(**of_refund)
    async def refund(result):
        note(f"refund {result}")

    @step(undo=refund)
    async def charge() -> str:
        note("charge")
        return "r1"

    @step(undo=lambda: note("recall"))
    async def ship():
        raise ValueError("no courier")

    @workflow(on_failure="undo")
    async def checkout():
        await charge()
        await ship()

    return checkout


def test_an_undo_survives_every_crash():
    seen = []
    report = crash_matrix(checkout(), {}, deps=list, effects=lambda log: seen.append(log) or log)
    assert "no courier" in report.undone_after and any("undo charge" in crash for crash in report.crashes)
    assert {tuple(log) for log in seen} == {("charge", "refund r1")}


@pytest.mark.parametrize(
    ("says", "kind", "message"),
    [(Outcome.retry(), "step", "'undo charge' is not idempotent"), (Outcome.done(None), "undo", "left standing")],
)
def test_a_repeated_or_missing_undo_is_a_finding(says, kind, message):
    report = crash_matrix(checkout(recover=lambda key: says), {}, deps=list, check=False)
    assert [(each.kind, message in each.message) for each in report.findings] == [(kind, True)]


def test_a_step_that_the_crash_cut_short_beside_the_failure_is_undone_if_it_happened():
    @step(undo=lambda: note(-1))
    async def hold(log):
        await asyncio.sleep(0.01)
        log.append(1)

    @workflow(on_failure="undo")
    async def flow(ctx):
        async def fail():
            await ctx.now()
            raise ValueError("no")

        await asyncio.gather(hold(ctx.deps), fail())

    crash_matrix(flow, {}, deps=list, effects=sum)


def test_a_failure_that_undoes_nothing_is_raised():
    @workflow(on_failure="undo")
    def flow():
        raise KeyError("typo")

    with pytest.raises(RunFailed, match="typo"):
        crash_matrix(flow, {})
