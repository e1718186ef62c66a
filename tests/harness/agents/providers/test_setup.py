"""Names, keys, settings, clients and prices."""

import asyncio
import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from perdure import AnthropicModel, InvalidInput, MissingExtra, OpenAIChatModel, OpenAIModel, Price, RateLimit
from perdure.agents.providers.choosing import resolve
from tests.forked import Forked
from tests.harness.agents.providers.support import ask, error_of, events, request, user
from tests.provider_server import Fault, Reply
from tests.support import eventually


@pytest.fixture(autouse=True)
def no_login(monkeypatch, tmp_path):
    """Without a key, Anthropic's SDK looks for a login, and it must not find that of whoever runs the tests."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "ANTHROPIC_CONFIG_DIR", "ANTHROPIC_PROFILE", "ANTHROPIC_FEDERATION_RULE_ID"):
        monkeypatch.delenv(name, raising=False)


def vendor(api):
    return api.removesuffix("-chat")


def sdk_client(server, api, **options):
    import anthropic
    import openai

    cls = anthropic.AsyncAnthropic if api == "anthropic" else openai.AsyncOpenAI
    return cls(base_url=server.base_url(api), api_key="own-key", **options)


def test_a_name_finds_its_api_and_the_environment(server, api):
    server.script = ["Fine."]
    ask(resolve(f"{api}:llama3.2:1b"))
    (seen,) = server.requests
    assert (seen.api, seen.body["model"]) == (api, "llama3.2:1b")
    assert "test-key" in str(seen.headers)


@pytest.mark.parametrize(
    ("spec", "says"),
    [("antropic:x", "Did you mean 'anthropic'"), ("gpt-5", "Choose from"), ("openai:", "PROVIDER:NAME"), ("", "NAME")],
)
def test_a_bad_name_is_reported_by_check(spec, says):
    model = resolve(spec)
    with pytest.raises(InvalidInput, match=says):
        model.check()


def test_building_a_model_imports_no_sdk(tmp_path):
    code = (
        "import sys, perdure; perdure.FallbackModel('openai:a', 'anthropic:b', 'openai-chat:c', 'pydantic-ai:d:e');"
        "assert not {'openai', 'anthropic', 'genai_prices', 'mcp', 'httpx2', 'pydantic_ai'} & set(sys.modules)"
    )
    process = Forked(code, tmp_path)
    assert (process.communicate(100), process.returncode) == (("", ""), 0)


def test_a_missing_extra_is_named(api, monkeypatch):
    monkeypatch.setitem(sys.modules, vendor(api), None)
    with pytest.raises(MissingExtra, match=rf"\[{vendor(api)}\]"):
        resolve(f"{api}:x").check()


def test_only_the_providers_own_host_needs_a_key(server, api, monkeypatch):
    name, model = vendor(api).upper(), resolve(f"{api}:x")
    monkeypatch.setenv(f"{name}_API_KEY", " ")
    server.script = ["Fine."]
    assert ask(model).message.content == "Fine."
    monkeypatch.setenv(f"{name}_BASE_URL", "")
    with pytest.raises(InvalidInput, match=f"needs an API key. Set {name}_API_KEY"):
        model.check()  # which makes no client, and sends nothing


def test_a_key_is_trimmed_and_a_mangled_one_is_not_shown(server, api):
    server.script = ["Fine."]
    ask(server.model(api, api_key="pasted-key\r\n"))
    assert {"pasted-key", "Bearer pasted-key"} & set(server.requests[0].headers.values())
    with pytest.raises(InvalidInput, match="Copy it again") as caught:
        server.model(api, api_key="secret\npart").check()
    assert "secret" not in str(caught.value)


def test_the_environments_secrets_are_not_sent_to_a_models_own_url(server, api, monkeypatch):
    server.default = "Fine."
    ask(server.model(api))
    headers = "x-gateway: test-key\nAuthorization: Bearer test-key\nX-API-KEY: test-key"
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, headers)
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "test-key")
    ask(server.model(api, api_key="its-own"))
    ask(resolve(f"{api}:x"))
    bare, keyed, usual = (str(request.headers) for request in server.requests)
    assert "test-key" not in bare + keyed and "its-own" in keyed and "x-gateway" in usual
    assert ("openai-organization" in usual) == ("openai-project" in usual) == (api != "anthropic")


def test_anthropics_auth_token(server, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "a-token")
    server.script = ["Fine."]
    ask(resolve("anthropic:x"))
    assert server.requests[0].headers["authorization"] == "Bearer a-token"


@pytest.fixture
def keyless(server, monkeypatch, tmp_path):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path))
    server.default = "Fine."
    return resolve("anthropic:x")


def test_anthropics_profile_gives_a_token_and_a_host(server, keyless, monkeypatch, tmp_path):
    files = {
        "configs": {"authentication": {"type": "user_oauth"}, "base_url": server.url},
        "credentials": {"type": "oauth_token", "access_token": "from-disk"},
    }
    for folder, fields in files.items():
        (tmp_path / folder).mkdir(0o700)
        (tmp_path / folder / "default.json").touch(0o600)
        (tmp_path / folder / "default.json").write_text(json.dumps(fields))
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    assert keyless._endpoint.url == server.url
    ask(keyless)
    ask(server.model("anthropic"))
    assert ["from-disk" in str(seen.headers) for seen in server.requests] == [True, False]
    monkeypatch.setenv("ANTHROPIC_PROFILE", "missing")
    with pytest.raises(InvalidInput, match=r"cannot use its credentials.*missing"):
        keyless.check()


def test_a_workloads_token_is_kept_between_calls_and_renewed_once_when_rejected(server, keyless, monkeypatch):
    for name in ("FEDERATION_RULE_ID", "ORGANIZATION_ID", "IDENTITY_TOKEN"):
        monkeypatch.setenv(f"ANTHROPIC_{name}", "made-up")
    server.script, server.tokens = ["One.", "Two.", Fault(401), "Three."], ["first", "second"]

    async def talk():
        return [(await keyless.complete(request())).message.content for _ in range(3)]

    assert asyncio.run(talk()) == ["One.", "Two.", "Three."]
    assert [seen.headers["authorization"] for seen in server.requests] == ["Bearer first"] * 3 + ["Bearer second"]
    assert "Check the profile or the identity token" in str(error_of(keyless))


@pytest.mark.parametrize("url", ["localhost:8080", "http://", "http://localhost:port", "http://[", "ftp://localhost"])
def test_a_bad_url_is_reported_by_check(url):
    with pytest.raises(InvalidInput, match="base_url= must be a URL"):
        OpenAIChatModel("x", base_url=url).check()


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"temperature": float("nan")},
        {"timeout": 0},
        {"retry": 3},
        {"rate_limit": 60},
        {"price": 0},
        {"settings": {"a": object()}},
        {"settings": {"tools": []}},
        {"client": object(), "api_key": "k"},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        OpenAIModel("x", **options)


@pytest.mark.parametrize("make", [lambda: RateLimit(0), lambda: RateLimit(per=0), lambda: Price(-1, 0)])
def test_bad_amounts_are_refused(make):
    with pytest.raises(InvalidInput, match="must be"):
        make()


def test_settings_reach_the_request(server, api):
    server.default = "Fine."
    ask(server.model(api, max_tokens=50, temperature=0, settings={"top_p": 0.5, "stream_options": None}))
    ask(server.model(api))
    chosen, usual = server.bodies
    limit = "max_output_tokens" if api == "openai" else "max_tokens"
    assert (chosen[limit], chosen["temperature"], chosen["top_p"]) == (50, 0, 0.5)
    assert "stream_options" not in chosen
    assert "temperature" not in usual


def test_loops_share_a_model_reuse_connections_and_close_them(server, api):
    server.default, model = "Fine.", server.model(api)

    async def talk():
        return [(await m.complete(request())).message.content for m in (model, model, server.model(api))]

    gc.disable()  # which would close what was leaked
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(lambda _: asyncio.run(talk()), range(3))) == [["Fine."] * 3] * 3
        assert server.connections_made == 3
        eventually(lambda: not server.connections)
    finally:
        gc.enable()


def test_a_cancelled_call_gives_up_its_connection(server, api):
    server.script = [Reply("Half", cut="hang")]

    async def main():
        call = asyncio.create_task(server.model(api).complete(request(on_delta=lambda delta: call.cancel())))
        await asyncio.wait([call])
        (connection,) = server.connections
        connection.settimeout(10)
        assert call.cancelled()
        with suppress(ConnectionResetError):  # which is how a socket closes when it has unread data
            assert await asyncio.to_thread(connection.recv, 1) == b""

    asyncio.run(main())


def test_a_function_makes_a_client_for_each_loop_without_retries_of_its_own(server, api):
    server.script, server.default = ["Fine."], Fault(500)
    model = server.model(api, base_url=None, client=lambda: sdk_client(server, api, default_headers={"x-team": "a"}))
    ask(model)
    error_of(model)
    assert [seen.headers["x-team"] for seen in server.requests] == ["a"] * 4
    eventually(lambda: not server.connections)


def test_a_client_stays_its_owners_and_serves_one_loop(server, api):
    server.default, client = "Fine.", sdk_client(server, api)
    model = server.model(api, base_url=None, client=client)
    with asyncio.Runner() as runner:
        assert runner.run(model.complete(request())).message.content == "Fine."
        with pytest.raises(InvalidInput, match="client=lambda"):
            ask(model)
        assert not client.is_closed()
        runner.run(client.close())


def test_a_blocking_client_is_refused(server):
    import openai

    with openai.OpenAI(base_url=server.base_url("openai")) as client, pytest.raises(InvalidInput, match="AsyncOpenAI"):
        OpenAIModel("x", client=client).check()


@pytest.mark.parametrize(
    ("api", "rates"),
    [("openai", (1.25, 0.125, 10)), ("anthropic", (3, 0.3, 15))],
)
def test_list_prices_count_the_cache(server, api, rates):
    server.script, model = [Reply("Fine.", usage=(10_000, 1000, 8000))], server.model(api)
    assert model.has_price()
    assert ask(model).usage.cost_usd == pytest.approx((2000 * rates[0] + 8000 * rates[1] + 1000 * rates[2]) / 1e6)


def test_writes_to_anthropics_cache_cost_more(server):
    usage = {"input_tokens": 10, "cache_creation_input_tokens": 3000, "output_tokens": 0}
    usage["cache_creation"] = {"ephemeral_5m_input_tokens": 2000, "ephemeral_1h_input_tokens": 1000}
    server.script = [events({"type": "message_start", "message": {"usage": usage}}, {"type": "message_stop"})]
    spent = ask(server.model("anthropic")).usage
    assert (spent.input, spent.cost_usd) == (3010, pytest.approx((10 * 3 + 2000 * 3.75 + 1000 * 6) / 1e6))


def test_an_unknown_cost_is_none(server, api):
    server.script = ["Fine."]
    assert not server.model(api, "home-made").has_price()
    assert ask(server.model(api, "home-made")).usage.cost_usd is None


@pytest.mark.parametrize("usage", [None, (0, 0, 0), (16, 0, 0), (0, 100, 0)])
def test_tokens_that_the_server_does_not_count_are_estimated_and_priced(server, api, usage):
    server.script = [Reply("word " * 80, usage=usage)]
    spent = ask(server.model(api, price=Price(1, 2)), user("x" * 40), instructions="Be brief").usage
    assert (spent.input, spent.output, spent.cost_usd) == (16, 100, pytest.approx(216 / 1e6))


def test_a_local_model_is_not_priced_by_its_name(server):
    assert not server.model("openai-chat", "gpt-5").has_price()
    assert AnthropicModel("claude-sonnet-4-5", base_url=server.url).has_price()


def test_a_price_of_ones_own(server, api):
    server.default = Reply("Fine.", usage=(1000, 100, 600))
    assert ask(server.model(api, price=Price(2, 10, cached_input=1))).usage.cost_usd == pytest.approx(0.0024)
    assert ask(server.model(api, price=Price(2, 10))).usage.cost_usd == pytest.approx(0.003)
    assert ask(server.model(api, price=Price(0, 0))).usage.cost_usd == 0


def test_more_cached_tokens_than_tokens_earn_no_money(server):
    server.script = [Reply("Fine.", usage=(5, 1, 50))]
    assert ask(server.model("openai-chat", price=Price(10, 0, cached_input=0))).usage.cost_usd == 0
