"""Users' types flow through the API."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.harness.agents.test_examples import EXAMPLES, PRINTED

ROOT = Path(__file__).parents[1]

PROGRAM = """
from typing import assert_type
from pydantic import BaseModel
from perdure import Agent, AsyncRuntime, Context, Graph, Run, Runtime, StepInfo, SyncContext, current_step
from perdure import step, tool, workflow
from perdure_session import Session, get_session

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
    assert_type(rt.run(Agent("clerk", "openai:gpt-5", output=Order), "Hello").state.output, Order | None)
    assert_type(current_step(), StepInfo)
    assert_type(get_session(rt.workspace, ctx.run_id), Session)

@step
def charge(order: str, *, cents: int = 1) -> str: return order
@step(idempotent=True, undo=lambda result: None)
async def fetch(name: str) -> Order: return Order(cents=1)
@tool(undo=lambda result: None)
def book(room: str) -> int: return 1

class Shop:
    @step
    def hold(self, item: str) -> int: return 1
    @step(timeout=5)
    async def ship(self, item: str) -> bool: return True

@workflow
async def checkout(order: str, ctx: Context) -> Order: return await fetch(order)
@workflow(on_failure="undo")
def count(order: str) -> int: return 1
@workflow(version=2)
async def names() -> list[str]: return []

chat, clerk = Agent("chat", "openai:gpt-5", tools=[checkout, charge, book]), Agent("c", "openai:gpt-5", output=Order)

async def awaiting(shop: Shop, ctx: Context, rt: AsyncRuntime) -> None:
    assert_type(await fetch("A1"), Order)
    assert_type(await fetch.aio("A1"), Order)
    assert_type(await charge.aio("A1", cents=5), str)
    assert_type(await shop.ship("tea"), bool)
    assert_type(await shop.ship.aio("tea"), bool)
    assert_type(await shop.hold.aio(item="tea"), int)
    assert_type(await ctx.step("charge", charge, "A1"), str)
    await fetch(1)  # type: ignore[arg-type]
    await shop.ship(1)  # type: ignore[arg-type]
    await charge.aio(1)  # type: ignore[arg-type]
    assert_type((await ctx.run(checkout, {})).output, Order)
    assert_type((await ctx.run(chat, "Hi")).output, str)
    assert_type((await ctx.run(clerk, "Hi")).output, Order)
    assert_type((await rt.run(count, {})).output, int)
    assert_type((await rt.run(clerk, "Hi")).output, Order)
    assert_type((await rt.submit(names, {})).output, list[str])
    assert_type((await rt.submit(chat, "Hi")).output, str)

def blocking(shop: Shop, ctx: SyncContext, rt: Runtime) -> None:
    assert_type(charge("A1", cents=5), str)
    assert_type(shop.hold("tea"), int)
    assert_type(book("12"), int)
    charge("A1", cents="5")  # type: ignore[arg-type]
    shop.hold(1)  # type: ignore[arg-type]
    assert_type(ctx.run(checkout, {}).output, Order)
    assert_type(ctx.run(chat, "Hi").output, str)
    assert_type(ctx.run(clerk, "Hi").output, Order)
    assert_type(rt.run(checkout, {}).output, Order)
    assert_type(rt.run(chat, "Hi").output, str)
    assert_type(rt.run(clerk, "Hi").output, Order)
    assert_type(rt.submit(count, {}).output, int)
    assert_type(rt.submit(clerk, "Hi").output, Order)
"""


def test_mypy_infers_states_step_results_tools_and_answers(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    names = [*PRINTED, "plan_execute", "refund", "supervisor", "support_bot"]
    files = [
        tmp_path / "program.py",
        "tests/harness/agents/typed_usage.py",
        *(EXAMPLES / f"{name}.py" for name in names),
    ]
    # With exactly the project's options, which are strict, so that the cache from `make lint` serves.
    done = subprocess.run([sys.executable, "-m", "mypy", *files], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(not shutil.which("node"), reason="pyright needs Node.js, which is not on PATH")
def test_pyright_infers_the_same(tmp_path):
    (tmp_path / "program.py").write_text("# pyright: reportUnnecessaryTypeIgnoreComment=error" + PROGRAM)
    # Its launcher would look for a newer version on the network.
    pyright = Path(find_spec("pyright").origin).with_name("dist") / "index.js"
    command = ["node", pyright, "--pythonpath", sys.executable, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
