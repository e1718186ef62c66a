"""pydantic-ai's own suite for durable engines."""

from itertools import count

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from perdure import AsyncRuntime, Context, LimitExceeded, RunFailed, workflow
from perdure.integrations.pydantic_ai import PerdureDurability
from perdure_graph.runs.limits import Budget

from . import kits  # noqa: F401  (it turns tracing off)


class Engine:
    """A run ends at a question, and its answer replays the run whole.

    For a recovery from the middle, a second run is failed once it has that many steps, and is then resumed.
    """

    name = "Perdure"

    def __init__(self, rt):
        self._rt, self._numbers, self._runs = rt, count(), {}

    def durability(self):
        return PerdureDurability()

    async def run(self, agent, prompt):
        outputs = []

        @workflow(name=f"chat {next(self._numbers)}")
        async def chat(ctx: Context):
            outputs.append((await agent.run(prompt)).output)
            await ctx.ask("Replay?", bool)

        run = await self._rt.run(chat, {})
        self._runs[run.id] = chat, outputs
        return await self._recorded(run.id, outputs)

    async def recover(self, run, *, after=None):
        chat, outputs = self._runs[run.id]
        if after is None:
            await self._rt.answer((await self._rt.get(run.id)).questions[0].id, True)
            return await self._recorded(run.id, outputs)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RunFailed) as stopped:
            patch.setattr(Budget, "check", stopping_after(after))
            await self._rt.run(chat, {})
        return await self._recorded((await self._rt.resume(stopped.value.run.id)).id, outputs)

    async def _recorded(self, run_id, outputs):
        steps = [event async for event in self._rt.events(run_id) if event.kind == "step"]
        units, failed = ([step.name for step in steps if step.status == status] for status in ("completed", "failed"))
        return EngineRun(run_id, outputs[-1], units, failed=failed)


def stopping_after(steps):
    """A check of the limits, which comes before each new step, that fails once there have been so many."""
    checks = count()

    def check(budget, more_steps=0):
        if not more_steps and next(checks) >= steps:
            raise LimitExceeded("The test stops the run here.")

    return check


class TestPerdure(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    async def engine(self, workspace):
        async with AsyncRuntime(workspace) as rt:
            yield Engine(rt)
