"""A reply's text, as a reader in another process gets it."""

import asyncio
from dataclasses import replace

import pytest

from perdure import START, Delta, Graph, Message, Middleware, ModelError, ModelReply, Runtime
from perdure.testing import call
from tests.harness.agents.support import Chat, scripted, shown
from tests.support import failure


@pytest.fixture(autouse=True)
def stored_at_once(monkeypatch):
    monkeypatch.setattr("perdure.agents.conversation.streaming._STORE_EVERY", 0)


def reply(text, **options):
    return ModelReply(Message(role="assistant", content=text), **options)


def slowly(*pieces, then):
    """Each piece but the last is stored as a draft."""

    async def stream(request):
        for number, piece in enumerate(pieces):
            await asyncio.sleep(0.001 if number else 0)
            request.on_delta(Delta(kind="restart") if piece is None else Delta(piece))
        return then

    return stream


def in_turn(*replies):
    left = iter(replies)
    return lambda request: next(left)(request)


def read_with_reconnects(workspace, run):
    with Runtime(workspace) as other:
        events = list(other.events(run.id))
        for number, event in enumerate(events, 1):
            assert list(other.events(run.id, after=event.offset)) == events[number:]
    return shown(events)


class Shouts(Middleware):
    async def model(self, request, proceed, ctx):
        return replace(said := await proceed(request), message=reply(said.message.content.upper()).message)


class Cached(Middleware):
    async def model(self, request, proceed, ctx):
        return reply("From the cache.")


@pytest.mark.parametrize(
    ("replies", "middleware"),
    [
        (["Quick."], []),
        ([reply("Not streamed.")], []),
        ([slowly("One ", "two ", "three", then=reply("One two three"))], []),
        ([slowly("One ", "tw", None, "Uno ", "dos", then=reply("Uno dos"))], []),
        ([slowly("Let me", " see", then=call("missing")), ["Again.", call("missing")], "Done."], []),
        ([slowly("one ", "two", then=reply("one two"))], [Shouts()]),
        ([], [Cached()]),
    ],
)
def test_every_reader_gets_each_reply_once(workspace, replies, middleware):
    with Runtime(workspace) as rt:
        live = list(rt.stream(scripted(replies, middleware=middleware)[0], "Go"))
        run = rt.get(live[0].run_id)
    texts = [message.content for message in run.state.messages if message.role == "assistant" and message.content]
    assert read_with_reconnects(workspace, run) == shown(live) == texts


@pytest.mark.parametrize("ending", [ModelError("lost"), reply("One two", stop_reason="truncated")])
def test_the_reply_of_a_resumed_run_replaces_what_was_begun(workspace, ending):
    agent, _ = scripted(in_turn(slowly("One ", "two", then=ending), lambda request: "Anew."))
    with Runtime(workspace) as rt:
        run = failure(rt.run, agent, "Go").run
        assert shown(rt.events(run.id))[0].startswith("One ")
        rt.resume(run.id)
    assert read_with_reconnects(workspace, run) == ["Anew."]


def test_a_node_that_passes_an_agents_messages_on_does_not_repeat_them(workspace):
    graph = Graph("outer", Chat)
    graph.add_node("model", scripted(["Once."])[0].as_node(messages="messages"))
    graph.add_edge(START, "model")
    with Runtime(workspace) as rt:
        run = rt.run(graph, {"messages": [Message(role="user", content="Go")]})
    assert read_with_reconnects(workspace, run) == ["Once."]


def test_a_quick_reply_has_no_record_of_its_own(rt):
    runs = [rt.run(scripted([each])[0], "Go") for each in ("Streamed at once.", reply("Whole."))]
    assert len({rt._async._backend.run(run.id).head for run in runs}) == 1
