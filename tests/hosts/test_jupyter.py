"""A real kernel, driven as a notebook drives it. Its own event loop is running in every cell."""

import ast
import os

import pytest
from jupyter_client.manager import KernelManager

from tests.support import PRELUDE, eventually

SETUP = """
def first():
    effect("first")
    while not current_step()._attempt.host.stopping:
        time.sleep(0.01)

async def slow(state, ctx):
    await ctx.step("first", first)
    await ctx.step("second", effect, "second")

rt = Runtime("workspace", grace=60)
"""
DEFINITIONS = """
class Item(BaseModel):
    name: str

class Cart(BaseModel):
    items: Annotated[list[Item], append] = []

def shop(state, ctx):
    return {"items": [Item(name=ctx.ask("What?"))]}

cart = one_node(shop, "cart", Cart)
"""


class Notebook:
    def __init__(self, folder):
        self.folder = folder
        self.kernel = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "kernel.json"))
        self.kernel.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder / "ipython")})
        self.client = self.kernel.client()
        self.client.start_channels()

    def send(self, cell, then="None"):
        self.client.execute(cell, user_expressions={"value": then}, stop_on_error=False)

    def reply(self):
        """The value of the last cell's `then`, or the name of the cell's exception."""
        content = self.client.get_shell_msg(timeout=60)["content"]
        outcome = content["user_expressions"]["value"] if content["status"] == "ok" else content
        return ast.literal_eval(outcome["data"]["text/plain"]) if "data" in outcome else outcome["ename"]

    def __call__(self, cell, then="None"):
        self.send(cell, then)
        return self.reply()


@pytest.fixture
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("k"))  # short, as the path of a socket has to be
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel(now=True)


def test_a_notebook_runs_redefines_and_interrupts(notebook):
    assert notebook(PRELUDE + SETUP + DEFINITIONS + "loop = asyncio.get_running_loop()", "loop.is_running()") is True
    assert notebook("run = rt.run(cart, {}, thread='t')", "run.status") == "waiting"

    # Running a cell again makes new classes with the old names.
    assert notebook(DEFINITIONS + "rt.close(); rt = Runtime('workspace', [cart], grace=60)") is None
    assert notebook("run = rt.answer(run.questions[0].id, 'tea')", "type(run.state.items[0]) is Item") is True
    cell = """
async with AsyncRuntime("workspace") as other:
    run = await other.answer((await other.run(cart, {}, thread="t")).questions[0].id, "milk")
"""
    assert notebook(DEFINITIONS + cell, "run.state == Cart(items=[Item(name='tea'), Item(name='milk')])") is True

    notebook.send("rt.run(one_node(slow), {})")
    eventually((notebook.folder / "effects").exists)
    notebook.kernel.interrupt_kernel()
    assert notebook.reply() == "KeyboardInterrupt"
    assert (notebook.folder / "effects").read_text().split() == ["first"]
    assert notebook("", "[run.status for run in rt.recover()]") == ["completed"]
    assert (notebook.folder / "effects").read_text().split() == ["first", "second"]
