import asyncio
import json
import threading
from importlib.metadata import version

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind

from perdure import Agent, FallbackModel, ModelError, Outcome, Retry, Runtime, instrument, tool
from perdure.testing import ScriptedModel, call
from perdure_checkpoint.codec.values import loads
from tests.harness import checkout
from tests.provider_server import Fault, ProviderServer
from tests.support import chain, eventually, failure, says

from .support import Span, named, outline, statuses


class Traces:
    def __init__(self):
        self.provider, self.exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.own = self.provider.get_tracer("user").start_as_current_span

    def raw(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def text(self):
        return "".join(span.to_json() for span in self.exporter.get_finished_spans())

    @property
    def spans(self):
        return [
            Span(
                s.name,
                *s.context[:2],
                s.parent and s.parent.span_id,
                dict(s.attributes),
                not s.status.is_ok,
                s.start_time,
            )
            for s in self.exporter.get_finished_spans()
        ]


@pytest.fixture
def traces():
    traces = Traces()
    instrument(traces.provider)
    yield traces
    instrument(traces.provider)()


def support_agent(traces, error=None):
    @tool(approval=True)
    def refund(order: str) -> str:
        with traces.own("bank"):
            if error:
                raise error
            return "secret receipt"

    model = ScriptedModel([call(refund, order="secret order"), "secret answer"], price=2)
    return Agent("support", model=model, instructions="secret instructions", tools=[refund])


def approved(rt, agent):
    return rt.answer(rt.run(agent, "secret prompt", thread="ticket").questions[0].id, True)


def test_one_trace_spans_a_wait_and_a_child_and_nothing_replayed_is_in_it_twice(rt, traces):
    def fetch():
        with traces.own("http"):
            return 1

    def plain(state, ctx):
        with traces.own("query"):
            ctx.step("fetch", fetch)
        ctx.ask("Go?")

    async def parent(state, ctx):
        await ctx.run(chain(says("a"), name="quick"), {})
        await ctx.run(inner, {})

    inner = chain(plain, name="inner")
    with traces.own("request"):
        run = rt.run(chain(parent, name="outer"), {})
    with traces.own("approval"):
        rt.answer(run.questions[0].id, "yes")

    first = "request > invoke_workflow outer"
    paths = [path.replace(first, "1").replace("invoke_workflow ", "") for path in outline(traces.spans)]
    assert paths == [
        "request",
        "1",
        "1 > task parent",
        "1 > task parent > quick",
        "1 > task parent > quick > task node0",
        "1 > task parent > inner",
        "1 > task parent > inner > task plain",
        "1 > task parent > inner > task plain > query",
        "1 > task parent > inner > task plain > query > step fetch",
        "1 > task parent > inner > task plain > query > step fetch > http",
        "approval",
        "1 > outer",
        "1 > outer > task parent",
        "1 > outer > task parent > inner",
        "1 > outer > task parent > inner > task plain",
        "1 > outer > task parent > inner > task plain > query",
    ]
    assert len({span.trace for span in traces.spans if span.name != "approval"}) == 1
    assert (
        statuses(traces.spans, "invoke_workflow outer")
        == statuses(traces.spans, "task plain")
        == ["waiting", "completed"]
    )
    assert [link.context for link in traces.raw("invoke_workflow outer")[1].links] == [
        traces.raw("approval")[0].context
    ]
    assert not any(span.failed for span in traces.spans if span.name != "query")


def test_an_agent_follows_the_conventions_and_sends_no_content(rt, traces):
    run = approved(rt, support_agent(traces))
    spans = traces.spans
    chats, [tool_span], agents = (
        named(spans, n) for n in ("chat scripted", "execute_tool refund", "invoke_agent support")
    )
    assert "invoke_agent support > invoke_agent support > task tool > execute_tool refund > bank" in outline(spans)
    assert agents[0].attributes["gen_ai.agent.name"] == "support"
    assert agents[0].attributes["gen_ai.conversation.id"] == "ticket"
    assert tool_span.attributes["gen_ai.tool.call.id"] == run.state.messages[1].tool_calls[0].id
    assert [chat.attributes["gen_ai.response.finish_reasons"] for chat in chats] == [("tool_call",), ("stop",)]
    keys = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens", "perdure.cost_usd")
    totals = [sum(span.attributes.get(key, 0) for span in spans) for key in keys]
    assert totals == pytest.approx([run.usage.input_tokens, run.usage.output_tokens, run.usage.cost_usd])
    assert traces.raw("chat scripted")[0].kind is SpanKind.CLIENT

    if not version("opentelemetry-sdk").startswith("1.30."):  # the lower bound, which predates the conventions
        defined = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
        assert {key for span in spans for key in span.attributes if not key.startswith("perdure.")} <= defined
        operations = {span.attributes.get("gen_ai.operation.name") for span in spans} - {None}
        assert operations <= {member.value for member in gen_ai_attributes.GenAiOperationNameValues}
    assert "secret" not in traces.text()


def test_content_is_sent_when_asked_for(rt, traces):
    instrument(traces.provider, content=True)
    approved(rt, support_agent(traces))
    chat, used = (
        named(traces.spans, "chat scripted")[1].attributes,
        named(traces.spans, "execute_tool refund")[0].attributes,
    )
    asked, called, answered = json.loads(chat["gen_ai.input.messages"])
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "secret prompt"}]}
    assert answered["parts"] == [
        {"type": "tool_call_response", "id": called["parts"][0]["id"], "response": "secret receipt"}
    ]
    assert "secret instructions" in chat["gen_ai.system_instructions"]
    assert json.loads(chat["gen_ai.output.messages"])[0]["parts"][0]["content"] == "secret answer"
    assert json.loads(used["gen_ai.tool.call.arguments"]) == {"order": "secret order"}
    assert used["gen_ai.tool.call.result"] == "secret receipt"


@pytest.mark.parametrize("content", [False, True])
def test_failures_have_a_type_and_a_message_only_with_content(rt, traces, content):
    def down():
        raise OSError("secret path")

    async def node(state, ctx):
        with pytest.raises(TimeoutError):
            await ctx.step("slow", asyncio.sleep, 60, idempotent=True, timeout=0.01)
        await ctx.step("down", down, idempotent=True)

    instrument(traces.provider, content=content)
    failure(rt.run, chain(node, retry=Retry(attempts=2, delay=0)), {})
    failure(rt.run, Agent("mute", model=ScriptedModel([ModelError("secret reason")])), "Hi")
    assert [(span.name, span.attributes["error.type"]) for span in traces.spans if span.failed] == [
        ("step slow", "TimeoutError"),
        *[("step down", "OSError"), ("task node", "OSError")] * 2,
        ("invoke_workflow chain", "OSError"),
        *((name, "ModelError") for name in ("chat scripted", "task model", "invoke_agent mute")),
    ]
    assert [span.attributes["perdure.task.try"] for span in named(traces.spans, "task node")] == [1, 2]
    assert ("secret" in traces.text()) == content


def test_a_queued_run_is_under_its_submitter_and_other_runs_start_their_own_traces(rt, traces):
    graph = chain(says("a"))
    with traces.own("request"):
        rt.submit(graph, {}, thread="t")
    rt.submit(graph, {}, thread="t")
    with traces.own("worker"):
        rt.work(until_idle=True)
    rt.fork(rt.checkpoints("t")[0].id)
    runs = [path for path in outline(traces.spans) if path.endswith("chain")]
    assert runs == ["request > invoke_workflow chain", "invoke_workflow chain", "invoke_workflow chain"]


def test_a_run_that_is_stopped_or_cancelled_ends_its_spans_once(workspace, traces):
    started = threading.Semaphore(0)

    async def node(state, ctx):
        await ctx.step("once", str)
        started.release()
        await asyncio.Event().wait()

    graph, run_id = chain(node), None
    for _ in range(2):
        with Runtime(workspace, [graph], grace=0) as rt:
            resuming, run_id = run_id, run_id or rt.submit(graph, {}).id
            with pytest.raises(TimeoutError):
                rt.wait(run_id, 0.05)
            assert started.acquire(timeout=60)
            if resuming:
                rt.cancel(run_id)
    assert len(outline(traces.spans)) == 5
    assert statuses(traces.spans, "invoke_workflow chain") == statuses(traces.spans, "task node") == ["interrupted"] * 2


def notes_in(rt):
    return [data for record in rt._async._backend.follow(0, 1000) if (data := loads(record.body))["k"] == "notes"]


def test_an_open_span_is_noted_without_waiting_for_the_next_commit(rt, traces):
    rt.run(chain(lambda state: eventually(lambda: "task node0" in str(notes_in(rt))) and None), {})


def test_a_run_that_was_not_sampled_stays_so(rt, traces):
    instrument(TracerProvider(sampling.ALWAYS_OFF, shutdown_on_exit=False))
    run = rt.run(chain(lambda state, ctx: {"value": ctx.ask(ctx.step("s", str))}), {})
    instrument(traces.provider)
    assert rt.answer(run.questions[0].id, "yes").status == "completed"
    assert (traces.spans, len(notes_in(rt))) == ([], 1)


@pytest.mark.parametrize("hook", ["on_start", "on_end", "force_flush"])
@pytest.mark.parametrize("spared", ["invoke", "nothing"])
def test_faulty_telemetry_fails_no_run(workspace, traces, hook, spared):
    def fail(self, span=None, *args, **kwargs):
        if not getattr(span, "name", "").startswith(spared):
            raise RuntimeError("broken")

    def echo(text: str) -> str:
        return text

    traces.provider.add_span_processor(type("Faulty", (SpanProcessor,), {hook: fail})())
    with Runtime(workspace) as rt:
        run = rt.run(Agent("a", model=ScriptedModel([call(echo, text="x"), "done"]), tools=[echo]), "Hi")
    assert (run.output, run.state.messages[2].content) == ("done", "x")


def test_turned_off_it_makes_no_span_and_no_note(rt, traces):
    instrument(traces.provider)()
    rt.run(chain(lambda state, ctx: {"value": ctx.step("s", str)}), {})
    assert (traces.spans, notes_in(rt)) == ([], [])


def test_a_provider_model_names_its_provider_and_server(rt, traces):
    with ProviderServer() as server:
        server.script = ["Hello."]
        rt.run(Agent("a", model=FallbackModel(server.model("anthropic", max_tokens=7), ScriptedModel([]))), "Hi")
    [chat] = [span.attributes for span in traces.spans if span.name.startswith("chat ")]
    keys = ("gen_ai.provider.name", "gen_ai.request.max_tokens", "server.address", "gen_ai.usage.input_tokens")
    assert [chat[key] for key in keys] == ["anthropic", 7, "127.0.0.1", 100]


def test_tokens_are_filed_once_and_under_the_model_that_answered(rt, traces, monkeypatch):
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: traces.provider)  # where the SDKs' spans go
    with ProviderServer(Fault(400), "Hello.", Fault(400), Fault(400)) as server:
        first = server.model("openai", max_tokens=7)
        spares = [
            FallbackModel(ScriptedModel([ModelError("Down.")]), server.model("anthropic")),
            ScriptedModel(["Hi."]),
        ]
        for spare in spares:
            rt.run(Agent("a", model=FallbackModel(first, spare)), "Hi")
        failure(rt.run, Agent("a", model=FallbackModel(first)), "Hi")
    chats = [span for span in traces.spans if span.name.startswith("chat")]
    keys = ("gen_ai.provider.name", "gen_ai.request.max_tokens", "server.address")
    assert [(span.name, *map(span.attributes.get, keys)) for span in chats] == [
        ("chat claude-sonnet-4-5", "anthropic", None, "127.0.0.1"),
        ("chat scripted", "ScriptedModel", None, None),
        ("chat gpt-5", "openai", 7, "127.0.0.1"),
    ]
    assert [span for span in traces.spans if "gen_ai.usage.output_tokens" in span.attributes] == chats[:2]


def test_an_undo_is_a_task_with_its_steps_and_a_failure_keeps_its_class_through_a_wait(traces, rt):
    run = rt.answer(rt.run(checkout.checkout, {"order": "stuck"}).questions[0].id, "")
    failure(rt.answer, run.questions[0].id, Outcome.done(None))
    assert outline(traces.spans)[-1].endswith("invoke_workflow checkout > task __undo__ > step undo reserve")
    assert statuses(traces.spans, "task __undo__") == ["waiting", "completed"]
    assert named(traces.spans, "invoke_workflow checkout")[-1].attributes["error.type"] == "LookupError"
    rt.cancel(rt.run(checkout.sleeper, {"order": "A1"}).id, undo=True)
    assert statuses(traces.spans, "invoke_workflow sleeper") == ["waiting", "cancelled"]
    rt.run(checkout.regret, {"order": "A1"})
    assert outline(traces.spans)[-1] == "invoke_workflow regret > task __undo__ > step undo charge"
