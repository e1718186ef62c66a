"""Retries, errors, fallbacks and the rate limit."""

import asyncio
import logging
import socket
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from perdure import Agent, FallbackModel, InvalidInput, OpenAIChatModel, Price, RateLimit, Retry
from perdure.agents.conversation.model import ContextOverflow, ModelError, ModelRefused
from perdure.agents.providers.failures import from_body
from perdure.agents.providers.rate_limit import Ticket
from tests.harness.agents.providers.support import ask, error_of, events, request, shown, user
from tests.provider_server import Fault, Reply, Verbatim, overflow
from tests.support import failure


@pytest.mark.parametrize("status", [408, 429, 500, 529])
def test_a_passing_fault_is_retried(server, api, status):
    server.script = [Fault(status), "Fine."]
    assert ask(server.model(api)).message.content == "Fine."
    assert server.bodies[0] == server.bodies[1]


def test_only_one_layer_retries(server, api):
    server.default = Fault(500, "Out of order.")
    error = error_of(server.model(api))
    assert len(server.requests) == 3
    assert type(error) is ModelError
    assert "failed 3 times: HTTP 500: Out of order. Resume the run" in str(error)


def test_retry_after_is_honoured(server, api):
    server.script = [Fault(429, headers={"retry-after": "0.3"}), "Fine."]
    ask(server.model(api))
    assert server.requests[1].at - server.requests[0].at >= 0.3


def test_retry_after_in_its_other_forms():
    def wait(**headers):
        return from_body("Slow down", 429, {name.replace("_", "-"): value for name, value in headers.items()}).wait

    assert wait(retry_after_ms="1500", retry_after="2") == 1.5
    assert 900 < wait(retry_after=formatdate(time.time() + 1000, usegmt=True)) <= 1000
    assert wait(retry_after=formatdate(0, usegmt=True)) == 0
    assert {wait(retry_after=text) for text in ("soon", "", "-1", "nan", "inf")} == {None}


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (Fault(400, "Bad field"), "Bad field"),
        (Fault(401), "Check api_key="),
        (Fault(404), "Check the model's name"),
        (Fault(429, "No credit", "insufficient_quota"), "No credit"),
        (Fault(429, headers={"retry-after": "3600"}), "a wait of 3,600 s"),
        (Fault(500, headers={"x-should-retry": "false"}), "HTTP 500"),
        (Verbatim("<html>Sign in</html>", "text/html"), "text/html instead of a stream"),
    ],
)
def test_a_lasting_fault_is_not_retried(server, api, fault, says):
    server.default = fault
    assert says in str(error_of(server.model(api)))
    assert len(server.requests) == 1


@pytest.mark.parametrize("cut", ["drop", "end", "error"])
def test_a_stream_cut_short_is_retried_and_its_pieces_are_withdrawn(server, api, cut):
    server.script, deltas = [Reply("Half an", cut=cut), "A whole answer."], []
    assert ask(server.model(api), on_delta=deltas.append).message.content == "A whole answer."
    assert (deltas[0].text, shown(deltas)) == ("Half", "A whole answer.")


@pytest.mark.parametrize("cut", ["drop", "end", "error", "hang"])
def test_a_stream_cut_short_is_never_taken_for_a_reply(server, api, cut):
    server.script = [Reply("Half an", cut=cut)]
    error = error_of(server.model(api, retry=None, timeout=0.2 if cut == "hang" else 60))
    assert "Resume the run" in str(error)


BILLED = {"input_tokens": 7, "output_tokens": 2}


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("anthropic", {"type": "message_start", "message": {"usage": BILLED}}),
        ("openai", {"type": "response.failed", "response": {"error": {"code": "server_error"}, "usage": BILLED}}),
        (
            "openai-chat",
            {"choices": [{"finish_reason": "error"}], "usage": {"prompt_tokens": 7, "completion_tokens": 2}},
        ),
    ],
)
@pytest.mark.sqlite_only
def test_what_a_failed_attempt_reported_is_counted(rt, server, api, event):
    server.script = [events(event), Fault(500), *[events(event)] * 2, "Fine."]
    agent = Agent("desk", server.model(api, price=Price(input=1e6, output=1e6)))
    run = failure(rt.run, agent, "Hello").run
    assert (run.usage.input_tokens, run.usage.output_tokens, run.usage.cost_usd) == (14, 4, 18)
    run = rt.resume(run.id)
    assert (run.usage.input_tokens, run.usage.output_tokens, run.usage.cost_usd) == (121, 26, 147)
    assert (run.state.messages[-1].usage.input, len(rt.model_calls(run.id))) == (100, 2)


@pytest.mark.parametrize("data", ["{nonsense", "[1]", '"text"', "null"])
def test_a_garbled_stream_is_retried(server, api, data):
    server.script = [Verbatim(f"event: message_start\ndata: {data}\n\n"), "Fine."]
    assert ask(server.model(api)).message.content == "Fine."


def test_a_stream_that_is_not_utf_8_is_retried(server, api):
    server.script = [Verbatim(b'event: message_start\ndata: {"a": "\xff"}\n\n'), "Fine."]
    assert ask(server.model(api)).message.content == "Fine."


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("openai-chat", {"choices": [{"delta": {"content": [1]}, "finish_reason": "stop"}]}),
        ("openai-chat", {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"prompt_tokens": "x"}}),
        ("openai-chat", {"choices": [{"delta": {}, "finish_reason": "stop"}], "model": [1]}),
        ("openai", {"type": "response.completed"}),
        ("anthropic", {"type": "message_start"}),
    ],
)
def test_an_event_of_the_wrong_shape_is_a_model_error(server, api, event):
    server.default = events(event)
    assert "not in this API's format" in str(error_of(server.model(api)))


def test_a_bug_in_the_reader_of_deltas_is_not_blamed_on_the_server(server, api):
    server.default = "Fine."
    with pytest.raises(KeyError):
        ask(server.model(api), on_delta=lambda delta: {}[delta.text])


def test_a_server_that_is_not_running():
    with socket.socket() as ours:  # bound, so that nothing else can be there, but not listening
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        error = error_of(OpenAIChatModel("local", base_url=f"http://{address}/v1", retry=Retry(2, delay=0)))
    assert f"at {address} failed 2 times: connection error" in str(error)


def test_an_overflow_is_told_apart(server, api):
    server.default = overflow(api)
    assert type(error_of(server.model(api))) is ContextOverflow
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "This model's maximum context length is 4096 tokens.", ContextOverflow),
        (400, "input length and `max_tokens` exceed context limit: 178959 + 64000 > 200000", ContextOverflow),
        (400, "request (900 tokens) exceeds the available context size (512 tokens)", ContextOverflow),
        (None, "Your input exceeds the context window of this model.", ContextOverflow),
        (413, "Too large", ContextOverflow),
        (429, "Your requests exceed the context limit for a minute", ModelError),
        (400, "max_tokens: 99999 > 8192, which is the maximum", ModelError),
    ],
)
def test_the_wordings_of_an_overflow(status, message, kind):
    assert from_body({"error": {"message": message}}, status).kind is kind


def test_anthropics_rarer_endings(server):
    server.script = [Reply("{", stop="schema_enforcement_failed"), Reply("So", stop="model_context_window_exceeded")]
    assert type(error_of(server.model("anthropic"))) is ContextOverflow
    assert len(server.requests) == 2


def test_a_key_is_in_no_error_log_or_repr(server, api, caplog):
    key = "hunter2-" + "0123456789"
    server.script = [Fault(500, f"Trouble with {key}"), Fault(401, f"Wrong key {key}, or sk-proj-ab***yz.")]
    model = server.model(api, api_key=key)
    with caplog.at_level(logging.INFO, "perdure"):
        error = error_of(model)
    assert key in str(server.requests[0].headers)
    assert "Wrong key [key], or [key]" in str(error)
    assert "Trouble with [key]" in caplog.text
    assert (error.__cause__, error.__context__) == (None, None)
    visible = [*traceback.format_exception(error), caplog.text, repr(FallbackModel(model)), repr(vars(model._endpoint))]
    assert key not in "".join(visible)


def test_a_password_in_the_url_is_in_no_error(server, api):
    server.script = [Fault(400, "No such user: me:swordfish")]
    url = server.base_url(api).replace("//", "//me:swordfish@")
    assert "swordfish" not in str(error_of(server.model(api, base_url=url)))


def test_a_url_that_a_server_quotes_loses_its_credentials(server, api):
    server.script = [Fault(400, "Cannot fetch https://me:pw@files.test/a.png?signature=abc now")]
    assert "Cannot fetch https://***@files.test/a.png?*** now" in str(error_of(server.model(api)))


def test_fallback_moves_on_after_the_retries(server, caplog):
    server.script, deltas = [Fault(500), Fault(500), Reply("Half", cut="drop"), overflow("openai"), "Spare."], []
    model = FallbackModel(server.model("anthropic"), server.model("openai"), "openai-chat:spare")
    reply = ask(model, on_delta=deltas.append)
    assert [r.api for r in server.requests] == ["anthropic"] * 3 + ["openai", "openai-chat"]
    assert (reply.message.model, shown(deltas)) == ("spare", "Spare.")
    assert "Falling back" in caplog.text


def test_fallback_does_not_get_around_a_refusal(server):
    server.script = [Reply("No.", stop="refusal"), Fault(400, "Filtered", "content_filter")]
    model = FallbackModel(server.model("openai"), server.model("anthropic"))
    assert ask(model).stop_reason == "refusal"
    assert type(error_of(model)) is ModelRefused
    assert [r.api for r in server.requests] == ["openai", "openai"]


def test_when_all_fail_each_is_named_and_the_first_decides_the_kind(server):
    model = FallbackModel(server.model("openai"), server.model("anthropic"))
    server.script = [overflow("openai"), Fault(401), Fault(401), overflow("anthropic")]
    first, second = error_of(model), error_of(model)
    assert (type(first), type(second)) == (ContextOverflow, ModelError)
    assert "(1) The model 'openai:gpt-5'" in str(first)
    assert "(2) The model 'anthropic:" in str(first)


def test_fallback_checks_and_prices_every_model(server):
    with pytest.raises(InvalidInput, match="'antropic'"):
        FallbackModel(server.model("openai"), "antropic:x").check()
    with pytest.raises(InvalidInput, match="not a list"):
        FallbackModel(["openai:gpt-5"])
    assert not FallbackModel(server.model("openai"), server.model("openai-chat")).has_price()
    assert FallbackModel(server.model("openai"), server.model("openai-chat", price=Price(0, 0))).has_price()


def test_a_rate_limit_spans_models_event_loops_and_retries(server):
    server.script, server.default = [Fault(500)], "Fine."
    limit, start = RateLimit(2, per=0.3), time.monotonic()
    models = [server.model(api, rate_limit=limit) for api in ("openai", "openai-chat", "openai", "openai-chat")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(ask, models))
    assert [r.at - start >= 0.3 * (index // 2) for index, r in enumerate(server.requests)] == [True] * 5


def test_the_rate_limits_window():
    limit = RateLimit(2, tokens=100, per=10)
    assert limit._take(60, now=0) == Ticket(0, 60)
    assert limit._take(60, now=1) == 9
    assert limit._take(40, now=2) == Ticket(2, 40)
    assert limit._take(0, now=3) == 7
    assert limit._take(60, now=10) == Ticket(10, 60)
    assert limit._take(500, now=13) == 7
    assert limit._take(500, now=20) == Ticket(20, 500)


def held_back(model):
    async def main():
        call = asyncio.create_task(model.complete(request()))
        await asyncio.wait([call], timeout=0.3)
        return call.cancel()

    return asyncio.run(main())


def test_a_rate_limit_counts_the_tokens_really_used(server):
    server.default = Reply("Fine.", usage=(900, 200, 0))
    model = server.model("openai", rate_limit=RateLimit(tokens=1000))
    ask(model)
    assert held_back(model)
    assert len(server.requests) == 1


def test_a_429_pauses_all_who_share_the_limit(server):
    server.script, server.default = [Fault(429, headers={"retry-after": "60"})], "Fine."
    limit = RateLimit()
    error_of(server.model("openai", rate_limit=limit, retry=None))
    assert held_back(server.model("openai-chat", rate_limit=limit))
    assert len(server.requests) == 1


def failed_response(code):
    return events({"type": "response.failed", "response": {"error": {"code": code, "message": "Stopped."}}})


@pytest.mark.parametrize("code", ["misalignment_policy_violation", "cyber_policy", "bio_policy"])
def test_fallback_does_not_get_around_a_policy(server, code):
    server.script, server.default = [failed_response(code)], "Gladly."
    assert type(error_of(FallbackModel(server.model("openai"), server.model("anthropic")))) is ModelRefused


@pytest.mark.parametrize("code", ["image_too_large", "unsupported_image_media_type", "image_parse_error"])
def test_an_unusable_image_is_not_sent_again(server, code):
    server.default = failed_response(code)
    assert "server is back" not in str(error_of(server.model("openai")))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("api", "rejection"),
    [
        ("anthropic", Fault(400, "messages.1.content.0: Invalid `signature` in `thinking` block")),
        ("openai", Fault(400, "The encrypted content could not be verified.", "invalid_encrypted_content")),
    ],
)
def test_thinking_that_is_no_longer_valid_is_left_out(server, api, rejection):
    model = server.model(api, retry=None)
    server.script = [Reply("Three.", thinking="One and two"), rejection, "Four.", rejection, rejection]
    conversation = user("A summary"), ask(model).message, user("And one more?")
    assert ask(model, *conversation).message.content == "Four."
    with_thinking, without = map(str, server.bodies[1:])
    assert "One and two" in with_thinking
    assert "One and two" not in without
    assert "Three." in without
    assert rejection.message.rstrip(".") in str(error_of(model, *conversation))
    assert len(server.requests) == 5
