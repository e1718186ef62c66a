"""What comes from `deps`, and the credentials and query strings of URLs, reach no file, question, log or model."""

import base64
import functools
import os
import threading
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import aiohttp
import httpx
import pytest
import requests
from pydantic import BaseModel, SecretStr

from perdure import Agent, OutcomeUnknown, RunFailed, current_context, tool
from perdure.testing import ScriptedModel, call
from tests.support import chain, eventually, failure

from .kit import Gate, meanwhile, parent_of

SECRET = "zq7-hunter2-x91k"


@pytest.fixture
def leaks(tmp_path, caplog):
    """The places that have some text. A backup is read too, since that is how PostgreSQL's rows come to a file."""

    def find(rt, text="hunter2", **more):
        rt.backup(tmp_path / "copy")
        runs = [(run.error, run.traceback, run.questions, run.state, run.late_outcomes) for run in rt.runs()]
        events = [list(rt.events(run.id)) for run in rt.runs(children=False)]
        log = [caplog.handler.format(record) for record in caplog.records if record.name.startswith("perdure")]
        places = {"runs": runs, "events": events, "log": log} | more
        rt.close()
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert {"checkpoints.db", "sessions.db"} <= {path.name for path in files}
        found = [str(path.relative_to(tmp_path)) for path in files if text.encode() in path.read_bytes()]
        return found + [name for name, place in places.items() if text in repr(place)]

    return find


@dataclass(slots=True)
class Slotted:
    value: str


class Pair(NamedTuple):
    host: str
    value: str


class Settings(BaseModel):
    value: SecretStr


DEPS = {
    "nested": SimpleNamespace(tenants={"eu": [SimpleNamespace(slotted=Slotted(SECRET))]}),
    "named tuple": {"bank": Pair("bank", SECRET)},
    "SecretStr": Settings(value=SECRET),
    "itself": SECRET,
}


def refuse(value):
    raise PermissionError(f"{value} was refused")


def test_the_search_finds_what_is_not_hidden(rt, leaks):
    rt.submit(chain(lambda state: refuse(SECRET)), {})
    rt.recover()
    assert {"copy/checkpoints.db", "runs", "events", "log"} <= set(leaks(rt))


@pytest.mark.parametrize("shape", DEPS)
@pytest.mark.sqlite_only
def test_text_at_any_depth_of_deps_stays_out_of_a_failure_and_its_question(boot, leaks, shape):
    def pay(state, ctx):
        ctx.step("pay", lambda headers, cents: refuse(headers["x"]), {"x": SECRET}, 500)

    with boot(deps=DEPS[shape]) as rt:
        run = rt.submit(parent_of(chain(pay)), {})
        rt.work(until_idle=True)
        assert rt.runs(graph="chain")[0].error == "PermissionError: *** was refused"
        [question] = rt.resume(run.id).questions
        assert question.arguments == {"headers": {"x": "***"}, "cents": 500}
        assert leaks(rt) == []


class ApiError(Exception):
    def __init__(self, sent):
        super().__init__("refused")
        self.sent = sent


def chained():
    try:
        refuse(SECRET)
    except PermissionError as error:
        raise RuntimeError("could not pay") from error


def noted():
    error = ValueError("refused")
    error.add_note(f"while using {SECRET}")
    raise error


def throw(error):
    raise error


class Account(BaseModel):
    number: int


RAISES = {
    "cause": chained,
    "note": noted,
    "group": lambda: throw(ExceptionGroup("several", [KeyError(SECRET)])),
    "attribute": lambda: throw(ApiError({"headers": [SECRET]})),
    "validation": lambda: Account(number=SECRET),
    "unknown outcome": lambda: throw(OutcomeUnknown(f"no reply for {SECRET}")),
}


@pytest.mark.parametrize("way", RAISES)
@pytest.mark.sqlite_only
def test_deps_stay_out_however_an_exception_holds_them(boot, leaks, way):
    with boot(deps={"bank": SECRET}) as rt:
        rt.submit(chain(lambda state, ctx: ctx.step("pay", RAISES[way])), {})
        rt.submit(chain(lambda state: RAISES[way]()), {})
        rt.work(until_idle=True)
        assert {run.status for run in rt.runs()} <= {"failed", "waiting"}
        assert leaks(rt) == []


@pytest.mark.parametrize(
    ("deps", "message"),
    [
        ({"password": "hunter2\\pass'\"word"}, lambda deps: f"{deps['password']!r} was refused"),
        ({"api_key": SECRET.encode()}, lambda deps: f"{deps['api_key']} was refused"),
        ({"headers": {"Authorization": f"Bearer {SECRET}"}}, lambda deps: f"the token {SECRET} has expired"),
        ({"rates": {n: [n] for n in range(6000)}, "bank": Slotted(SECRET)}, lambda deps: f"{SECRET} was refused"),
    ],
    ids=["escaped", "bytes", "part of a header", "beside a large table"],
)
@pytest.mark.sqlite_only
def test_deps_stay_out_of_an_error_in_other_forms(boot, leaks, deps, message):
    with boot(deps=deps) as rt:
        failure(rt.run, chain(lambda state, ctx: throw(ValueError(message(ctx.deps)))), {})
        assert leaks(rt) == []


class Config:
    BANK = SECRET


def settings():
    module = ModuleType("settings")
    module.BANK, module.os = SECRET, os
    return module


ORDERS = {f"order-{n:08}": {"for": [f"customer {n}"]} for n in range(6000)}
PLACES = {
    "class": Config,
    "class attribute": Config(),
    "module": settings(),
    "partial": {"post": functools.partial(print, headers={"X-Bank": SECRET})},
    "password of a DSN": {"database": f"postgresql://ann:{SECRET}@db/shop"},
    "connection string": {"database": f"host=db password={SECRET}"},
    "with a newline": {"bank": f"{SECRET}\n"},
    "deep beside a table": {"orders": ORDERS, "a": {"b": {"c": {"d": {"e": [SECRET]}}}}},
    "at the end of a table": ORDERS | {"api_key": SECRET},
    "unnamed at the end of a list": [*range(6000), SECRET],
    "in the last row of a table": ORDERS | {"last": {"for": [Slotted(SECRET)]}},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.sqlite_only
def test_a_secret_is_found_wherever_deps_has_it(boot, leaks, place):
    with boot(deps=PLACES[place]) as rt:
        run = failure(rt.run, chain(lambda state, ctx: ctx.step("pay", refuse, SECRET)), {}).run
        assert (run.error, leaks(rt)) == ("PermissionError: *** was refused", [])


@pytest.mark.parametrize("login", [{"auth": ("ann", SECRET)}, {"login": requests.auth.HTTPBasicAuth("ann", SECRET)}])
def test_a_login_is_hidden_as_basic_auth_sends_it(boot, login):
    sent = base64.b64encode(f"ann:{SECRET}".encode()).decode()
    with boot(deps=login) as rt:
        assert failure(rt.run, chain(lambda state: refuse(sent)), {}).run.error == "PermissionError: *** was refused"


def test_the_ends_of_a_key_that_pydantic_shortens_are_hidden(boot):
    with boot(deps={"bank": f"hunter2-{'x9' * 30}-hunter2"}) as rt:
        run = failure(rt.run, chain(lambda state, ctx: Account(number=ctx.deps["bank"])), {}).run
        assert "input_value='***...***'" in run.error and "hunter2" not in run.traceback


def test_a_token_that_came_and_went_during_the_step_is_hidden(boot, leaks):
    def pay(bank):
        token = bank.token = SECRET
        try:
            refuse(token)
        finally:
            bank.token = "the next one"

    with boot(deps=SimpleNamespace(token=None)) as rt:
        run = failure(rt.run, chain(lambda state, ctx: ctx.step("pay", pay, ctx.deps)), {}).run
        assert (run.error, leaks(rt)) == ("PermissionError: *** was refused", [])


def catching(error, look, seen):
    """A graph whose node looks at a step's exception, and again after a question."""

    def pay(state, ctx):
        try:
            ctx.step("pay", lambda: throw(error))
        except type(error) as caught:
            seen.append(look(caught))
        ctx.ask("Go on?")

    return chain(pay)


@contextmanager
def replayed(boot, graph, deps, later_deps):
    with boot(deps=deps) as rt:
        [question] = rt.run(graph, {}).questions
    with boot(graph, deps=later_deps) as rt:
        with suppress(RunFailed):
            rt.answer(question.id, "yes")
        yield rt, rt.get(question.run_id)


@pytest.mark.parametrize(
    "held",
    [SECRET, {SECRET: "expired"}, SECRET.encode(), {SECRET}, Path(SECRET), f"https://bank.test/pay?page=2&k={SECRET}"],
    ids=["text", "key", "bytes", "set", "path", "URL"],
)
@pytest.mark.parametrize("name", ["bank", "api_key"])
def test_a_node_gets_the_true_attributes_of_an_exception_and_the_disk_does_not(boot, leaks, held, name):
    seen, deps = [], {name: SECRET}
    with replayed(boot, catching(ApiError(held), lambda error: error.sent, seen), deps, deps) as (rt, run):
        assert (run.status, seen, leaks(rt)) == ("completed", [held, held], [])


def test_a_key_far_into_a_large_table_is_hidden_in_a_prompt_and_found_again_by_a_replay(boot, leaks):
    seen, deps = [], [*range(6000), {"api_key": SECRET}]
    with replayed(boot, catching(ApiError(SECRET), lambda error: error.sent, seen), deps, deps) as (rt, run):
        assert rt.run(chain(lambda state, ctx: ctx.ask(f"Use {SECRET}?")), {}).questions[0].prompt == "Use ***?"
        assert (run.status, seen, leaks(rt)) == ("completed", [SECRET, SECRET], [])


@pytest.mark.parametrize(("name", "text"), [("codes", f"no {SECRET}"), ("password", "no ***")])
def test_the_text_of_an_exception_hides_only_credentials_from_the_node(boot, leaks, name, text):
    seen, deps = [], {name: [SECRET]}
    with replayed(boot, catching(ValueError(f"no {SECRET}"), lambda e: (e.args, str(e)), seen), deps, deps) as (rt, _):
        assert (seen, leaks(rt)) == ([((f"no {SECRET}",), text)] * 2, [])


@pytest.mark.parametrize(
    "decide",
    [
        lambda error: error.args[0] == "already_refunded",
        lambda error: error.args[0] in {"already_refunded"},
        lambda error: "refunded" in str(error),
        lambda error: str(error).startswith("already"),
    ],
)
def test_a_node_cannot_decide_by_text_that_deps_no_longer_has(boot, decide):
    seen, deps = [], {"codes": ["already_refunded"]}
    graph = catching(ValueError("already_refunded"), decide, seen)
    with replayed(boot, graph, deps, {"codes": ["card_expired"]}) as (rt, run):
        assert (seen, run.status) == ([True], "failed")
        assert run.error.startswith("ReplayMismatch: A step's exception held '***'.")
        assert [question.kind for question in rt.resume(run.id).questions] == ["unknown_outcome"]


def test_a_node_that_keeps_an_exceptions_text_does_not_store_an_unnamed_key(boot, leaks):
    def pay(state, ctx):
        try:
            ctx.step("pay", refuse, ctx.deps["bank"])
        except PermissionError as error:
            return {"value": str(error)}

    with boot(deps={"bank": "Zq7hunter2X91kLm40PvT8wa"}) as rt:
        assert (rt.run(chain(pay), {}).state.value, leaks(rt)) == ("*** was refused", [])


def test_a_node_that_only_prints_an_exception_goes_on_after_a_key_has_changed(boot):
    seen = []
    graph = catching(ValueError(f"no {SECRET}"), lambda error: traceback.format_exception_only(error)[0], seen)
    with replayed(boot, graph, {"bank": SECRET}, {"bank": "another key"}) as (_, run):
        assert (run.status, seen) == ("completed", [f"ValueError: no {SECRET}\n", "ValueError: no ***\n"])


def test_a_question_shows_what_the_run_has_stored_and_marks_what_it_hides(boot, leaks):
    def refund(order, key, headers, signature):
        raise OutcomeUnknown(f"no reply about {order}")

    def pay(state, ctx):
        ctx.step("refund", refund, state.value, ctx.deps["bank"], ctx.deps["headers"], SECRET.encode())

    with boot(deps={"open": ["ORD-10001"], "bank": SECRET, "headers": {"x": "y"}}) as rt:
        [question] = rt.run(chain(pay), {"value": "ORD-10001"}).questions
        assert question.arguments == {"order": "ORD-10001", "key": "***", "headers": "***", "signature": "***"}
        assert "no reply about ORD-10001" in question.prompt
        assert leaks(rt) == []


def test_a_model_is_told_of_the_order_that_it_named(boot):
    @tool
    def refund(order: str) -> str:
        """Refund an order."""
        raise ValueError(f"{order} is closed")

    model = ScriptedModel([call(refund, order="ORD-10001"), "Sorry."])
    with boot(deps={"orders": ["ORD-10001"]}) as rt:
        rt.run(Agent("desk", model, tools=[refund]), "Refund it")
    assert model.requests[-1].messages[-1].content == "ValueError: ORD-10001 is closed"


def test_a_credential_that_is_renewed_is_hidden_too(boot, leaks):
    def renew(state, ctx):
        ctx.deps.access_token = SECRET
        refuse(ctx.deps.access_token)

    with boot(deps=SimpleNamespace(access_token=None)) as rt:
        assert failure(rt.run, chain(renew), {}).run.error == "PermissionError: *** was refused"
        assert leaks(rt) == []


def test_a_recover_functions_error_is_hidden(boot, leaks):
    def pay(state, ctx):
        ctx.step("pay", lambda: throw(OutcomeUnknown("no reply")), recover=lambda key: refuse(ctx.deps["bank"]))

    with boot(deps={"bank": SECRET}) as rt:
        [question] = rt.run(chain(pay), {}).questions
        assert "Its recover function raised PermissionError: *** was refused." in question.prompt
        assert leaks(rt) == []


@pytest.mark.parametrize("plain", [False, True])
def test_a_late_error_is_hidden(boot, leaks, plain):
    gate = Gate()

    def pay():
        refuse(gate.pass_through(SECRET))

    async def settle(state, ctx):
        await ctx.step("pay", pay)

    with boot(deps={"bank": SECRET}) as rt:
        with meanwhile(gate, rt.run, chain((lambda state, ctx: ctx.step("pay", pay)) if plain else settle), {}):
            run = rt.cancel(rt.runs()[0].id)
        [late] = eventually(lambda: rt.get(run.id).late_outcomes)
        assert (late.error, leaks(rt)) == ("PermissionError: *** was refused", [])


def test_an_approval_hides_credentials_and_shows_the_rest(boot, leaks):
    async def ask(state, ctx):
        await ctx.ask(f"Pay into {ctx.deps['account']} with {ctx.deps['api_key']}?")

    with boot(deps={"account": "DE89370400440532", "api_key": SECRET}) as rt:
        assert rt.run(chain(ask), {}).questions[0].prompt == "Pay into DE89370400440532 with ***?"
        assert leaks(rt) == []


def test_a_tools_error_reaches_the_model_without_deps(boot, leaks):
    @tool
    def balance() -> str:
        """Look the balance up."""
        return refuse(current_context().deps["bank"][0])

    model = ScriptedModel([call(balance), "Sorry."])
    with boot(deps={"bank": [SECRET]}) as rt:
        assert rt.run(Agent("bank", model, tools=[balance]), "Balance?").output == "Sorry."
        assert "*** was refused" in model.requests[-1].messages[-1].content
        assert leaks(rt, model=model.requests) == []


class Refusing(BaseHTTPRequestHandler):
    """Answers 403, or on /loop redirects to itself, or on /drop hangs up."""

    def do_GET(self):
        if not self.path.startswith("/drop"):
            self.send_response(302 if self.path.startswith("/loop") else 403)
            self.send_header("Location", self.path)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *words):
        pass


@pytest.fixture(scope="module")
def port():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


async def with_httpx(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        (await client.get(url)).raise_for_status()


async def with_requests(url):
    with requests.Session() as session:
        session.trust_env, session.max_redirects = False, 1
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=1))
        session.get(url).raise_for_status()


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.get(url, max_redirects=1)


@pytest.mark.parametrize("get", [with_httpx, with_requests, with_aiohttp])
def test_the_secrets_of_a_url_stay_out_of_a_clients_errors(rt, leaks, port, get):
    urls = {
        path: f"http://ann:pw-hunter2@127.0.0.1:{port}/{path}?page=2&key=q-hunter2" for path in ("deny", "loop", "drop")
    }

    @tool(idempotent=True)
    async def fetch(path: str) -> str:
        """Fetch a page."""
        return await get(urls[path])

    async def in_a_node(state):
        await get(urls[state.value])

    async def in_a_step(state, ctx):
        await ctx.step("fetch", get, urls[state.value])

    model = ScriptedModel([[call(fetch, path=path) for path in urls], "Sorry."])
    assert rt.run(Agent("reader", model, tools=[fetch]), "Read").output == "Sorry."
    assert f"127.0.0.1:{port}/deny?***" in model.requests[-1].messages[2].content
    runs = [rt.submit(chain(node), {"value": path}) for node in (in_a_node, in_a_step) for path in urls]
    rt.work(until_idle=True)
    assert [rt.get(run.id).status for run in runs] == ["failed"] * 6
    assert [rt.resume(run.id).questions[0].kind for run in runs[3:]] == ["unknown_outcome"] * 3
    assert leaks(rt, model=model.requests) == []
