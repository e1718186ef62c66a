"""Users' types flow through the API."""

import subprocess
import sys
from pathlib import Path

from tests.agents.test_examples import EXAMPLES, PRINTED

ROOT = Path(__file__).parents[1]

PROGRAM = """
from typing import assert_type
from pydantic import BaseModel
from perdure import AsyncRuntime, Context, Graph, Run, Runtime, SyncContext

class Order(BaseModel):
    cents: int

def pay(cents: int) -> str: return "paid"
async def look_up(name: str) -> Order: return Order(cents=1)

graph = Graph("orders", Order)

async def node(state: Order, ctx: Context, rt: AsyncRuntime) -> None:
    assert_type(await ctx.step("pay", pay, state.cents), str)
    assert_type(await ctx.step("look up", look_up, "A1", idempotent=True), Order)
    assert_type(await ctx.ask("Sure?", bool), bool)
    assert_type(await ctx.ask("Why?"), str)
    assert_type(await ctx.run(graph, {}), Run[Order])
    assert_type((await rt.run(graph, {})).state, Order)
    await ctx.step("pay", pay, "ten")  # type: ignore[arg-type]

def plain(state: Order, ctx: SyncContext, rt: Runtime) -> None:
    assert_type(ctx.step("look up", look_up, "A1"), Order)
    assert_type(rt.run(graph, {}).state, Order)
"""


def test_mypy_infers_states_step_results_tools_and_answers(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    names = [*PRINTED, "plan_execute", "refund", "supervisor", "support_bot"]
    files = [tmp_path / "program.py", "tests/agents/typed_usage.py", *(EXAMPLES / f"{name}.py" for name in names)]
    # With exactly the project's options, which are strict, so that the cache from `make lint` serves.
    done = subprocess.run([sys.executable, "-m", "mypy", *files], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
