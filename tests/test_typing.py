"""Users' types flow through the API."""

import subprocess
import sys

PROGRAM = """
from typing import assert_type
from pydantic import BaseModel
from perdure import AsyncRuntime, Context, Graph, Run, Runtime, SyncContext

class Order(BaseModel):
    cents: int

def pay(cents: int) -> str: ...
async def look_up(name: str) -> Order: ...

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


def test_mypy_infers_states_and_step_results(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--strict", "--disable-error-code=empty-body", "--follow-imports=silent"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, tmp_path / "program.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
