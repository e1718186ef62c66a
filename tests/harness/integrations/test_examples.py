"""The examples of the two pages on other frameworks that need a model or a framework, on the local server."""

import re
from pathlib import Path

import pytest

from perdure import Runtime
from tests.provider_server import Reply

from .kits import LangChain, openai_client, results_in

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(autouse=True)
def on_the_local_server(server, tmp_path, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def examples(page):
    """Runs each block in turn, and gives its text and the names that the page has defined so far."""
    names = {"__name__": "page"}
    for block in re.findall(r"^```py(?:thon)?\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M):
        exec(block, names)
        yield block, names


def test_each_framework_refunds_before_and_after(server, monkeypatch, capsys):
    # The SDK's own client keeps connections, which the examples' two event loops cannot share.
    monkeypatch.setattr("agents.models._openai_shared._default_openai_client", openai_client(server.url))
    refund = Reply(calls=[("refund", {"order": "A1", "cents": 500})])
    server.default = lambda body: results[-1] if (results := results_in(body)) else refund
    for block, names in examples("frameworks.md"):
        if "PerdureDurability(" in block:
            of_pydantic_ai = names["agent"]
        if "async def support" in block and "Runtime(" not in block:
            with Runtime("elsewhere") as rt:
                [question] = rt.run(names["support"], {"text": "Refund order A1"}).questions
                print(rt.answer(question.id, True).output)
    assert capsys.readouterr().out.splitlines() == ["refunded 500 cents"] * 6

    server.script, names["agent"] = ["Done for Al.", "Done for Bo."], of_pydantic_ai
    with Runtime("customers") as rt:
        assert rt.run(names["serve_all"], {"customers": ["al", "bo"]}).output == ["Done for Al.", "Done for Bo."]


def test_threads_move_from_langgraph(server, capsys):
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import StateGraph

    server.script = ["It is refunded.", "Which one?"]
    with SqliteSaver.from_conn_string("chats.db") as saver:
        agent = LangChain(server.url, checkpointer=saver).agent
        agent.invoke({"messages": "Refund order A1"}, {"configurable": {"thread_id": "ticket-7"}})
    page = examples("from-langgraph.md")
    _, names = next(page)
    with SqliteSaver.from_conn_string("checkpoints.db") as saver:
        theirs = StateGraph(names["State"]).add_node("draft", lambda state: {}).add_edge("__start__", "draft")
        theirs.compile(saver).invoke({"log": ["drafted"]}, {"configurable": {"thread_id": "2"}})
    list(page)
    assert capsys.readouterr().out == "['2'] {}\n"
    assert names["run"].output == "Which one?" and "It is refunded." in str(server.bodies[-1])
