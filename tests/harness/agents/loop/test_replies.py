from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field, ValidationError

import perdure_session as session
from perdure import (
    Agent,
    GraphError,
    Image,
    InvalidInput,
    InvalidOutput,
    Limits,
    Message,
    Middleware,
    ModelError,
    ModelRefused,
    ModelReply,
    PerdureError,
    ReplyTruncated,
    Runtime,
    TokenUsage,
    tool,
)
from perdure.testing import ScriptedModel, call
from tests.harness.agents.support import Chat, assert_valid, results, said, scripted
from tests.support import chain, failure


class Verdict(BaseModel):
    score: int = Field(le=10)


def test_a_typed_answer_is_repaired_and_comes_back_typed_after_a_restart(workspace):
    agent, model = scripted(["seven", {"score": 70}, '```json\n{"score": 7}\n```'], output=Verdict)
    with Runtime(workspace) as rt:
        run = rt.run(agent, "rate it")
    assert model.requests[0].output_schema["properties"]["score"]["maximum"] == 10
    assert "less than or equal to 10" in model.requests[2].messages[-1].content
    with Runtime(workspace, [agent]) as rt:
        assert rt.get(run.id).output == run.output == Verdict(score=7)


def test_repairs_are_bounded_for_each_run(rt):
    agent, model = scripted(["a", {"score": 1}, "b", "c"], output=Verdict, output_repairs=1)
    assert rt.run(agent, "rate it", thread="t").output == Verdict(score=1)
    assert isinstance(failure(rt.run, agent, "again", thread="t").__cause__, InvalidOutput)
    assert len(model.requests) == 4


def test_an_answer_that_is_no_object_is_asked_for_inside_one(rt):
    agent, model = scripted([{"value": [{"score": 1}]}], output=list[Verdict])
    assert rt.run(agent, "rate them").output == [Verdict(score=1)]
    assert model.requests[0].output_schema["type"] == "object"


@pytest.mark.parametrize(("stop", "error"), [("refusal", ModelRefused), ("truncated", ReplyTruncated)])
def test_a_refusal_and_a_truncated_reply_fail_the_run_and_are_counted(rt, stop, error):
    ran = []
    half = Message(role="assistant", content="I will", tool_calls=[call("act")])
    replies = ["fine", ModelReply(half, TokenUsage(input=700, output=3), stop_reason=stop)]
    agent, _ = scripted(lambda request: replies.pop(), tool(lambda: ran.append(1), name="act"))
    failed = failure(rt.run, agent, "go")
    assert isinstance(failed.__cause__, error) and failed.run.usage.tokens == 703 and not ran
    assert {"refusal": "refused", "truncated": "after 3 output tokens. If that is its limit"}[stop] in str(failed)
    assert [e.value["rejected"]["content"] for e in rt.events(failed.run.id) if e.kind == "custom"] == ["I will"]
    assert said(rt.resume(failed.run.id).state.messages) == ["go", "fine"]


def test_anything_with_complete_is_a_model(rt):
    class Parrot:
        async def complete(self, request):
            return ModelReply(Message(role="assistant", content=request.messages[-1].content))

    class Careless:
        async def complete(self, request):
            return "text"

    run = rt.run(Agent("parrot", Parrot()), "hello")
    assert run.output == "hello" and run.usage.cost_usd is None
    assert isinstance(failure(rt.run, Agent("careless", Careless()), "hello").__cause__, ModelError)


@pytest.mark.parametrize(
    "given",
    ["", " ", None, [], 7, {"prompt": "hi"}, [{"role": "wizard"}], {"role": "user", "content": [{"type": "audio"}]}],
)
def test_bad_input_writes_nothing(rt, given):
    with pytest.raises(InvalidInput):
        rt.run(scripted(["hi"])[0], given)
    assert rt.runs() == []


@pytest.mark.parametrize("as_node", [False, True])
def test_a_missing_key_is_one_error_before_anything_is_written(rt, monkeypatch, as_node):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    agent = Agent("agent", model="anthropic:claude-sonnet-4-5")
    graph = chain(agent.as_node(prompt=lambda state: "hi"), state=Chat)
    with pytest.raises(PerdureError, match="ANTHROPIC_API_KEY"):
        rt.run(graph, {}) if as_node else rt.run(agent, "hi")
    assert rt.runs() == []


def test_a_cost_limit_on_an_unknown_price_is_refused_before_any_call(rt):
    model = ScriptedModel([call("nothing"), "done"], price=None)
    agent = Agent("agent", model)
    with pytest.raises(InvalidInput, match="price"):
        rt.run(agent, "go", limits=Limits(cost_usd=1))
    assert not model.requests and rt.runs() == []

    stopped = failure(rt.run, agent, "go", limits=Limits(steps=1)).run
    assert "price" in str(failure(rt.resume, stopped.id, limits=Limits(steps=100, cost_usd=1)))
    assert not model.requests
    assert rt.resume(stopped.id, limits=Limits(cost_usd=None)).usage.cost_usd is None


@pytest.mark.parametrize("limits", [Limits(tokens=200), Limits(cost_usd=0.2)])
def test_a_limit_stops_a_loop_and_resume_goes_on(rt, limits):
    model = ScriptedModel([*[call("nothing")] * 10, "done"], price=1000)
    stopped = failure(rt.run, Agent("agent", model), "go", limits=limits).run
    assert 1 < len(model.requests) < 10 and "LimitExceeded" in stopped.error
    run = rt.resume(stopped.id, limits=Limits(tokens=None, cost_usd=None))
    assert len(model.requests) == 11 and run.usage.cost_usd == pytest.approx(run.usage.tokens / 1000)


@pytest.mark.parametrize(
    "options",
    [
        {"compact": True},
        {"context_tokens": 0},
        {"output_repairs": -1},
        {"on_new_instructions": "replce"},
        {"inbox": True},
        {"middleware": [Middleware]},
        {"instructions": None},
        {"output": Runtime},
        {"handoffs": ["billing"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(GraphError):
        scripted([], **options)


def test_a_conversation_starts_from_earlier_messages_of_any_shape(rt):
    picture = Image.from_bytes(b"png", "image/png")
    earlier = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "look"}, {"image_url": {"url": picture.url}}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": {"name": "see"}}]},
        SimpleNamespace(role="tool", content="a cat", tool_call_id="a"),
        Message(role="assistant", content="A cat.", usage=TokenUsage(input=99)),
        "What colour?",
    ]
    agent, model = scripted(["Black."])
    run = rt.run(agent, earlier)
    (request,) = model.requests
    assert said(request.messages) == ["look", "", "a cat", "A cat.", "What colour?"]
    assert (request.instructions, request.messages[0].images) == ("Be kind.", (Image(url=picture.url, at=4),))
    assert [message.usage is not None for message in run.state.messages] == [False] * 5 + [True]


def test_a_session_from_history_is_continued(rt, tmp_path):
    session.record_session_start(tmp_path, "s", "old", "Old", "s")
    session.record_message(tmp_path, "s", "user", "find my order")
    session.record_message(tmp_path, "s", "tool", "order A1")
    session.record_message(tmp_path, "s", "assistant", "It is A1.")
    agent, model = scripted(["Refunded."])
    assert rt.run(agent, [*session.load_conversation(tmp_path, "s"), "refund it"]).output == "Refunded."
    assert_valid(model.requests[0].messages)
    assert said(model.requests[0].messages) == ["find my order", "", "order A1", "It is A1.", "refund it"]


def test_middleware_nests_in_order_and_may_answer_a_call_itself(rt):
    order = []

    class Notes(Middleware):
        def __init__(self, name):
            self.name = name

        async def model(self, request, proceed, ctx):
            order.append(f"<{self.name}")
            reply = await proceed(request)
            order.append(f"{self.name}>")
            return reply

    class Guard(Middleware):
        async def tool(self, call, proceed, ctx):
            if "secret" in call.arguments:
                return Message(role="tool", content="not allowed", tool_is_error=True)
            return await proceed(call.model_copy(update={"arguments": call.arguments.replace("a.", "b.")}))

    read = tool(lambda path: path, name="read")
    script = [[call(read, path="secret"), call(read, path="a.txt")], "done"]
    agent, model = scripted(script, read, middleware=[Notes("a"), Guard(), Notes("b")])
    assert said(results(rt.run(agent, "go"))) == said(model.requests[1].messages[2:]) == ["not allowed", "b.txt"]
    assert order == ["<a", "<b", "b>", "a>"] * 2


def test_a_queued_input_keeps_its_pictures(rt):
    picture = Image(url="https://example.com/cat.png")
    agent, model = scripted(["A cat."])
    assert rt.wait(rt.submit(agent, Message(role="user", images=[picture])).id).output == "A cat."
    assert model.requests[0].messages[0].images == (picture,)


@pytest.mark.parametrize("policy", ["keep", "replace", "refuse"])
def test_instructions_that_came_with_an_input_last_for_the_thread(rt, caplog, policy):
    agent, _ = scripted(lambda request: request.instructions, on_new_instructions=policy)
    rt.run(agent, [{"role": "system", "content": "Be brief."}, "Hello"], thread="t")
    assert (rt.run(agent, "Again", thread="t").output, caplog.records) == ("Be brief.", [])


@pytest.mark.parametrize(
    "make",
    [
        lambda message: ModelReply(message, stop_reason="length"),
        lambda message: ModelReply(message, {"input": 3}),
        lambda message: ModelReply(message.content),
        lambda message: TokenUsage(input=-1),
        lambda message: TokenUsage(cost_usd=float("nan")),
        lambda message: Image(url="cat.png"),
    ],
)
def test_a_value_that_would_be_misread_later_is_refused_when_made(make):
    with pytest.raises((InvalidInput, ValidationError)):
        make(Message(role="assistant", content="Half a"))
