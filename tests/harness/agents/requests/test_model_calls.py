"""`rt.model_calls`, compared with what the models were really sent."""

from dataclasses import replace

import pytest

from perdure import (
    START,
    Agent,
    Graph,
    Image,
    Message,
    Middleware,
    ModelError,
    ModelReply,
    NotFound,
    Runtime,
    ToolSpec,
    Usage,
    workflow,
)
from perdure.testing import ScriptedModel, call
from tests.harness.agents.support import Chat, scripted
from tests.support import failure

SUMMARY = "They read https://example.com/?book=1234567890123456"


def read(page: int) -> str:
    """Read one page of the manuscript."""
    return f"page {page} ".ljust(300, ".")


def reads(count):
    return [*([call(read, page=page), call(read, page=-page)] for page in range(count)), "The end of the story."]


def as_sent(requests):
    return [
        (each.instructions, list(each.messages), list(each.tools), each.output_schema, each.turn) for each in requests
    ]


def assert_exact(calls, requests):
    assert as_sent(each.request for each in calls) == as_sent(requests)


def journal(rt):
    return b"".join(row.body for row in rt._async._backend.follow(0, 10**6))


class Rewrites(Middleware):
    """Changes every message, and adds a first and a last that differ at each turn."""

    async def model(self, request, proceed, ctx):
        messages = [each.model_copy(update={"content": each.content.swapcase()}) for each in request.messages]
        clock = Message(role="user", content=f"It is turn {request.turn}.")
        instructions = f"Turn {request.turn}.\n{request.instructions}\nHouse rules apply.\n"
        tools = [*request.tools, ToolSpec("extra", "Added by middleware.")]
        return await proceed(
            replace(request, messages=[clock, *messages, clock], instructions=instructions, tools=tools)
        )


class InPlace(Middleware):
    async def model(self, request, proceed, ctx):
        request.messages.reverse()
        reply = await proceed(request)
        request.messages.clear()
        return reply


@pytest.mark.parametrize("middleware", [[], [Rewrites()], [InPlace()]], ids=["plain", "rewritten", "in place"])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_result_chars": 100}, {"context_tokens": 700, "compact": True}],
    ids=["whole", "cut", "summaries"],
)
def test_each_request_is_as_it_was_sent(rt, middleware, options):
    script = reads(4)
    agent, model = scripted(
        lambda request: SUMMARY if request.turn is None else script[request.turn],
        read,
        instructions="Read the book to its end.",
        middleware=middleware,
        **options,
    )
    sent, complete = [], model.complete
    model.complete = lambda request: sent.append(replace(request, messages=[*request.messages])) or complete(request)
    run = rt.run(agent, [("system", "Be thorough."), "Go"])
    calls = rt.model_calls(run.id)
    assert_exact(calls, sent)
    turns = [each.reply.message for each in calls if each.request.turn is not None]
    assert turns == [message for message in run.state.messages if message.role == "assistant"]
    assert {each.reply.message.content for each in calls if each.request.turn is None} <= {SUMMARY}
    assert sum((each.usage for each in calls), Usage()).tokens == run.usage.tokens
    assert {(each.run_id, each.agent, each.model, each.error) for each in calls} == {
        (run.id, "agent", "scripted", None)
    }


@pytest.mark.parametrize("middleware", [[], [Rewrites()]], ids=["plain", "rewritten"])
def test_storage_is_linear_across_restarts_and_outlasts_pruning_and_forks(workspace, middleware):
    picture = Image.from_bytes(b"a picture of a teapot", "image/png")
    sizes = [0]
    for number in range(4):
        agent, model = scripted(reads(3) * 5, read, instructions="Read it to its last page.", middleware=middleware)
        with Runtime(workspace) as rt:
            run = rt.run(agent, Message(role="user", content="Go", images=() if number else (picture,)), thread="t")
            sizes.append(len(stored := journal(rt)))
    assert sizes[4] - sizes[3] < 1.05 * (sizes[2] - sizes[1])
    # An input is stored as it comes, and as it joins the conversation.
    assert [stored.count(text.encode()) for text in (picture.url, "its last page", "of the manuscript")] == [2, 1, 1]
    with Runtime(workspace, [agent]) as rt:
        rt.prune(keep_last=4)
        calls = rt.model_calls(run.id)
        assert 0 < len(calls) < 4
        assert_exact(calls, model.requests[-len(calls) :])
        model.requests.clear()
        fork = rt.fork(rt.checkpoints("t")[0].id)
        rt.delete_thread("t")
        assert_exact(rt.model_calls(fork.id), model.requests)


def test_rejected_failed_and_replaced_replies_are_there(rt):
    class Censors(Middleware):
        async def model(self, request, proceed, ctx):
            reply = await proceed(request)
            return replace(reply, message=reply.message.model_copy(update={"content": reply.message.content[:4]}))

    cut = ModelReply(Message(role="assistant", content="Once"), stop_reason="truncated")
    replies = iter([ModelError("down"), cut, "Darn it."])
    agent, model = scripted(lambda request: next(replies), read, middleware=[Censors()])
    run = failure(rt.run, agent, "Go").run
    assert_exact(rt.model_calls(run.id), model.requests)
    failure(rt.resume, run.id)
    assert rt.resume(run.id).output == "Darn"
    calls = rt.model_calls(run.id)
    assert_exact(calls, model.requests)
    assert [each.error or (each.reply.message.content, each.reply.stop_reason) for each in calls] == [
        "ModelError: down",
        ("Once", "truncated"),
        ("Darn it.", "end"),
    ]
    with pytest.raises(NotFound):
        rt.model_calls("missing")


def test_children_of_every_kind_are_included_in_order(rt):
    model = ScriptedModel(
        lambda request: call("inner", task="Look") if request.tools and not request.turn else {"value": 1}
    )
    inner = Agent("inner", model, output=int)
    outer = Agent("outer", model, tools=[inner, read])

    @workflow
    async def job(ctx) -> None:
        await ctx.join(await ctx.start(outer, {"messages": ["Go"], "exact_tools": ["inner"]}))

    calls = rt.model_calls(rt.run(job, {}).id)
    assert [each.agent for each in calls] == ["outer", "inner", "outer"]
    assert_exact(calls, model.requests)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_conversation_in_a_parents_state_is_not_copied(rt, is_wrapped):
    agent, model = scripted(reads(1) * 3, read)
    node = agent.as_node(messages="messages")

    async def latest_only(state, ctx):
        return await node({"messages": state.messages[-1:]}, ctx)

    graph = Graph("chat", Chat)
    graph.add_node("reply", latest_only if is_wrapped else node)
    graph.add_edge(START, "reply")
    runs = [rt.run(graph, {"messages": [Message(role="user", content=f"Question {n}")]}, thread="t") for n in range(3)]
    assert_exact([each for run in runs for each in rt.model_calls(run.id)], model.requests)
    assert_exact(rt.model_calls(rt.runs(graph="agent")[0].id), model.requests[-2:])
    assert journal(rt).count(b"Question 1") == 1 + is_wrapped


def test_what_middleware_takes_from_deps_is_not_stored(workspace):
    class Signs(Middleware):
        async def model(self, request, proceed, ctx):
            signed = f"{request.messages[0].content} with {ctx.deps['token']}"
            return await proceed(replace(request, instructions=signed, messages=[Message(role="user", content=signed)]))

    task = "Open https://example.com/?session=1234567890abcdef"
    with Runtime(workspace, deps={"token": "hunter2-hunter2"}) as rt:
        [made] = rt.model_calls(rt.run(scripted(["Done."], middleware=[Signs()])[0], task).id)
        assert (made.request.messages[0].content, b"hunter2" in journal(rt)) == (f"{task} with ***", False)
