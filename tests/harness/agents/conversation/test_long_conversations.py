import asyncio
import contextlib
import uuid
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perdure import Agent, ContextOverflow, Image, InvalidInput, Limits, Message, RunFailed, ToolCall, tool
from perdure.agents.conversation.window import Window, tokens_in
from perdure.testing import ScriptedModel, call
from tests.harness.agents.support import assert_valid, results, said, scripted, sent_tools
from tests.provider_server import APIS, ProviderServer, Reply, overflow
from tests.support import failure


def read(page: int) -> str:
    return f"page {page} ".ljust(400, ".")


READS = [*(call(read, page=page) for page in range(30)), "done"]


def test_trimming_keeps_the_task_and_the_whole_record(rt):
    agent, model = scripted(READS, read, context_tokens=1000)
    run = rt.run(agent, "read the book")
    assert len(run.state.messages) == 62
    for number, request in enumerate(model.requests):
        assert_valid(request.messages)
        assert tokens_in(request.messages) <= 1000
        assert request.messages[0].content == "read the book"
        assert request.messages[-1] == run.state.messages[2 * number]
    # The start moves now and then, not on every turn, which would defeat a provider's cache.
    assert 3 < len({request.messages[1] for request in model.requests[1:]}) < 10


def test_compaction_sends_a_summary_that_covers_every_message_left_out(rt):
    summarizer = ScriptedModel(lambda request: f"summary {len(summarizer.requests)}")
    agent, model = scripted(READS, read, context_tokens=1000, compact=summarizer)
    run = rt.run(agent, "read the book")
    last = model.requests[-1].messages
    assert last[0].content.endswith(f"summary {len(summarizer.requests)}") and last[1].content == "read the book"
    seen = "".join(m.content for request in summarizer.requests for m in request.messages) + "".join(said(last))
    assert [seen.count(f"page {page} ") for page in range(30)] == [1] * 30
    assert "summary 1" in summarizer.requests[1].messages[0].content
    assert run.usage.input_tokens > sum(message.usage.input for message in run.state.messages if message.usage)


def test_a_long_backlog_is_summarized_in_parts_that_fit(rt):
    summarizer = ScriptedModel(lambda request: "wordy " * 1000)
    backlog = [{"role": role, "content": "words " * 50} for _ in range(40) for role in ("user", "assistant")]
    agent, model = scripted(["ok"], context_tokens=1000, compact=summarizer)
    rt.run(agent, [*backlog, "and now?"])
    assert len(summarizer.requests) > 5
    assert all(tokens_in(request.messages) <= 1000 for request in [*summarizer.requests, *model.requests])


def test_an_overflow_is_told_apart_and_a_budget_cures_it(rt, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")
    backlog = [{"role": role, "content": "words"} for _ in range(10) for role in ("user", "assistant")]
    with ProviderServer(overflow("anthropic"), overflow("anthropic"), "ok") as server:
        failed = failure(rt.run, Agent("agent", server.model("anthropic")), [*backlog, "go"], thread="t")
        assert isinstance(failed.__cause__, ContextOverflow)
        assert rt.run(Agent("agent", server.model("anthropic"), context_tokens=10**6), "go", thread="t").output == "ok"
    assert len(server.bodies[2]["messages"]) < len(server.bodies[1]["messages"])


def test_an_overflow_with_nothing_left_to_trim_fails(rt):
    agent, _ = scripted([ContextOverflow("too long")], context_tokens=100)
    assert isinstance(failure(rt.run, agent, "go").__cause__, ContextOverflow)


def test_a_budget_that_the_instructions_fill_is_an_error(rt):
    agent, _ = scripted(["ok"], instructions="long " * 100, context_tokens=100)
    assert isinstance(failure(rt.run, agent, "go").__cause__, InvalidInput)


texts = st.sampled_from(["", " ", "short", "é" * 90, "long " * 300])
ids = st.sampled_from(["", "a", "b", "call_1"])
tool_calls = st.builds(ToolCall, id=ids, name=st.just("read"), arguments=st.sampled_from(["{}", "{"]))
any_message = st.one_of(
    st.builds(Message, role=st.just("user"), content=texts),
    st.builds(Message, role=st.just("tool"), content=texts, tool_call_id=ids),
    st.builds(
        Message,
        role=st.just("assistant"),
        content=texts,
        tool_calls=st.lists(tool_calls, max_size=3).map(tuple),
        stop_reason=st.sampled_from([None, None, "incomplete"]),
    ),
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(any_message, max_size=12), st.integers(0, 13), st.integers(0, 13), st.none() | st.integers(1, 600), texts
)
def test_any_list_of_messages_is_sent_as_a_valid_one(messages, start, run_from, budget, summary):
    window = Window(messages, start, summary, run_from, budget)
    assert_valid(window.sent(window.settle()))
    settled = None
    for stop in [*range(len(messages) + 1), len(messages) // 2]:  # it grows, and then is forked
        part = replace(window, messages=messages[:stop])
        settled = part.settle(settled)
        assert part.sent(settled) == part.sent(part.settle())
    further, dropped = window.next_start(budget or 1)
    assert (further > start) == bool(dropped)


def without_stray_results(messages):
    """An input may not have a result with no id, unless a call before it is open."""
    return [message for message in messages if message.role != "tool" or message.tool_call_id]


replies = st.lists(st.sampled_from(["quick", "gated", "broken", "missing", "stuck"]), max_size=3)
runs = st.tuples(st.lists(replies, max_size=3), st.none() | st.integers(1, 8), st.sampled_from([True, False, None]))


@pytest.mark.parametrize("api", APIS)
@settings(derandomize=True, max_examples=6, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(any_message, max_size=5).map(without_stray_results),
    st.lists(runs, min_size=2, max_size=4),
    st.none() | st.integers(250, 900),
    st.booleans(),
)
def test_no_mix_of_budgets_and_interruptions_makes_a_history_that_a_provider_rejects(
    rt, monkeypatch, api, earlier, story, budget, compact
):
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")

    async def stuck():
        await asyncio.sleep(60)

    tools = [
        tool(lambda: "words " * 150, name="quick"),
        tool(lambda: "", name="gated", approval=True),
        tool(lambda: 1 / 0, name="broken"),
        tool(stuck, timeout=0.001),
    ]
    with ProviderServer(default="done") as server:
        summarizer = budget is not None and compact and ScriptedModel(lambda request: "summary")
        agent = Agent("agent", server.model(api), tools=tools, context_tokens=budget, compact=summarizer)
        thread = str(uuid.uuid4())
        for turns, steps, answer in story:
            server.script = [Reply("Hm.", [(name, {}) for name in names], thinking="So.") for names in turns]
            with contextlib.suppress(RunFailed):
                run = rt.run(agent, [*earlier, "go"], thread=thread, limits=Limits(steps=steps), on_busy="replace")
                for question in run.questions:
                    if question.kind == "approval" and answer is not None:
                        rt.answer(question.id, answer)
            earlier = []
        server.script = []
        assert rt.run(agent, "finish", thread=thread, on_busy="replace").output == "done"


def test_the_model_can_read_and_search_a_result_that_was_cut(rt):
    book = "".join(f"line {number}. " for number in range(1000))
    reading = [{"start": 300}, {"search": "LINE 500."}, {"start": len(book)}, {"result": 1}]
    script = [call("book"), [call("read_result", **{"result": 2} | each) for each in reading], "Done.", "Hello."]
    agent, model = scripted(script, tool(lambda: book, name="book"), max_result_chars=400)
    _, part, found, past_the_end, no_result = results(rt.run(agent, "Read", thread="t"))
    assert "read_result(result=2, start=300)" in model.requests[1].messages[-1].content
    assert part.content == f"{book[300:600]}\n[More from start=600]"
    assert ("line 499. line 500. line 501." in found.content, past_the_end.tool_is_error, no_result.tool_is_error) == (
        (True,) * 3
    )
    rt.run(agent, "Hi", thread="t")
    assert ["read_result" in sent_tools(request) for request in model.requests] == [False, True, True, True]


def test_a_late_result_is_cut_and_trimmed_like_any_other_but_not_before_it_is_seen():
    def note(text, **marks):
        return Message(role="user", content=text, internal={"note": True} | marks)

    task, reply = Message(role="user", content="Go"), Message(role="assistant", content="Waiting.")
    window = Window([task, reply, note("x" * 9000, result_of="a"), note("Stop " * 90)], run_from=1, budget=100)
    assert window.next_start(100)[0] == 2
    assert len(window.sent(window.settle())[2].content) < 300
    window = replace(window, messages=[*window.messages, reply, task], start=4)
    assert said(window.sent(window.settle())) == ["Go", "Stop " * 90, "Waiting.", "Go"]


def test_the_pictures_of_a_result_that_is_cut_keep_their_places():
    text, images = "a" * 500 + "z" * 500, [Image(url="https://example.com/a.png", at=at) for at in (5, 500, 995)]
    asked = Message(role="assistant", tool_calls=[ToolCall(id="a", name="look")])
    window = Window([asked, Message(role="tool", tool_call_id="a", content=text, images=images)], max_result_chars=40)
    sent = window.sent(window.settle())[-1]
    assert [image.at for image in sent.images] == [5, 30, len(sent.content) - 5]
