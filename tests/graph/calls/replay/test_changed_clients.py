"""A replay restores a client's data and none of its login, and stores no credential."""

import threading
import time
from types import SimpleNamespace

import httpx
import pytest

from perdure import Outcome, OutcomeUnknown
from tests.support import chain

from .kit import HOUR, finish, question, reply

SETTINGS = {"region": "eu", "api_key": "sixth-4f9a2"}


@pytest.mark.sqlite_only
def test_no_credential_that_a_step_keeps_is_stored(boot, workspace):
    class Client:
        def log_in(self, key):
            self.token, self.options, self.copied = "first-4f9a2", {"password": "second-4f9a2"}, key()
            self.lock, self.user, self.url = threading.Lock(), "ann-4f9a2", f"/pay?k={self.token}"
            self._sid, self.link = "fourth-4f9a2", "https://bank.example/pay?access_token=fifth-4f9a2"
            self.settings, self.card_number = [SETTINGS], "seventh-4f9a2"
            self.cache, self.lines = {"acme": ("eighth-4f9a2", 3600)}, ["POST /pay password=ninth-4f9a2"]

    def node(state, ctx):
        ctx.step("log in", Client().log_in, lambda: ctx.deps["api_key"])

    with boot(deps={"api_key": "third-4f9a2"}) as rt:
        rt.run(chain(node), {})
    stored = b"".join(path.read_bytes() for path in workspace.glob("checkpoints.db*"))
    assert [
        word
        for word in ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "ann")
        if f"{word}-4f9a2".encode() in stored
    ] == ["ann"]


def test_a_token_or_a_client_that_a_helper_gets_when_it_needs_one_raises_no_question(rt, world):
    class Client:
        token = lock = None

        def prepare(self):
            self.token, self.lock = self.token or "t-1", self.lock or threading.Lock()

        def pay(self):
            self.prepare()
            world.do("pay", self.token)

        def refund(self):
            self.prepare()
            world.do("refund", self.token)

    def node(state, ctx):
        client = Client()
        for action in (client.pay, client.pay, client.refund):
            ctx.step(action.__name__, action)
            ctx.ask("Go on?", str)

    run = rt.run(chain(node), {})
    for _ in range(3):
        run = reply(rt, run, to="Go on?")
    assert (run.status, world.done) == ("completed", ["pay t-1", "pay t-1", "refund t-1"])


class ExpiringClient:
    def __init__(self):
        self.token, self.expires, self.paid = None, 0, []

    def pay(self, who):
        if time.time() > self.expires:
            self.token, self.expires = "t-1", time.time() + HOUR
        self.paid.append(who)
        return self.token


class ConnectingClient:
    def __init__(self):
        self.http, self.is_up, self.paid = None, False, []

    def connect(self):
        self.http, self.is_up = httpx.Client(headers={"x-token": "t-1"}), True

    def pay(self, who):
        if not self.is_up:
            self.connect()
        self.paid.append(who)
        return self.http.headers["x-token"]


@pytest.mark.parametrize("kind", [ExpiringClient, ConnectingClient])
def test_a_client_logs_in_again_after_a_wait_and_still_knows_whom_it_has_paid(rt, kind):
    def node(state, ctx):
        first = ctx.step("pay", (client := kind()).pay, "ann")
        ctx.ask("Go on?", str)
        return {"log": [first, ctx.step("pay", client.pay, "bob"), *client.paid]}

    assert reply(rt, rt.run(chain(node), {})).state.log == ["t-1", "t-1", "ann", "bob"]


def test_recover_needs_no_person_for_a_clients_counter_log_cache_or_token(rt):
    class Client:
        def __init__(self):
            self.calls, self.log, self.cache, self.token, self.expires = 0, [], {}, None, 0

        def pay(self):
            self.calls, self.token, self.expires, self.cache["rate"] = self.calls + 1, "t-1", 5, 2
            self.log.append("pay")
            raise OutcomeUnknown("no reply")

    def node(state, ctx):
        ctx.step("pay", (client := Client()).pay, recover=lambda key: Outcome.done(None))
        return {"value": str([client.calls, client.log, client.cache, client.token, client.expires])}

    assert rt.run(chain(node), {}).status == "completed"


def test_what_expires_is_data_if_the_node_reads_it_or_it_is_not_the_clients(rt):
    class Client(ExpiringClient):
        def renew(self, policy):
            self.token, self.expires, self.next_token, policy.expires = "t-1", 5.0, "page 2", 2030

    def node(state, ctx):
        ctx.step("renew", (client := Client()).renew, policy := SimpleNamespace(expires=2029))
        ctx.ask("Go on?", str)
        return {"value": f"{client.expires} {client.next_token} {policy.expires}"}

    assert reply(rt, rt.run(chain(node), {})).state.value == "5.0 page 2 2030"


def test_a_cache_that_keeps_a_step_from_paying_again_comes_back(rt, world):
    class Payer:
        def __init__(self):
            self._cache = {}

        def pay(self, who):
            if who not in self._cache:
                self._cache[who] = world.take("pay")
            return self._cache[who]

    def node(state, ctx):
        first = ctx.step("pay", (payer := Payer()).pay, "ann")
        ctx.ask("Go on?", str)
        return {"log": [first, ctx.step("pay", payer.pay, "ann")]}

    assert reply(rt, rt.run(chain(node), {})).state.log == ["pay 1", "pay 1"]


def test_a_cache_that_may_have_a_token_is_not_stored_and_its_step_is_not_repeated_unasked(rt, world):
    class Payer:
        def __init__(self):
            self.cache = {}

        def pay(self, who):
            token = "t-1"
            if who not in self.cache:
                self.cache[who] = world.take(token)

    def node(state, ctx):
        ctx.step("pay", (payer := Payer()).pay, "ann")
        ctx.ask("Go on?", str)
        ctx.step("pay", payer.pay, "ann")

    assert "may have changed" in question(reply(rt, rt.run(chain(node), {}))).prompt and len(world.done) == 1


class TenantsClient:
    def __init__(self):
        self._cache = {}

    def _bearer(self, tenant):
        if tenant not in self._cache:
            token = "first-4f9a2"
            self._cache[tenant] = (token, time.time() + HOUR)
        return self._cache[tenant][0]

    def pay(self):
        return len(self._bearer("acme"))


class TicketClient:
    ticket = account = None

    def _log_in(self):
        self.ticket, self.account = "first-4f9a2", "acme"

    def pay(self):
        if not self.ticket:
            self._log_in()
        return len(self.ticket)


class PunctualClient:
    token, good_till = None, 0

    def pay(self):
        if time.time() > self.good_till:
            self.token, self.good_till = "first-4f9a2", time.time() + HOUR
        return len(self.token)


class ProfileClient:
    token = user = None

    def _prepare(self):
        if self.user is None:
            self.token = "first-4f9a2"
            self.spare, self.user = "first-4f9a2"[::-1], {"name": "billing"}

    def pay(self):
        self._prepare()
        return len(self.token)


class SwitchingClient:
    token = merchant = None

    def switch(self, merchant):
        self.token = "first-4f9a2"
        self.merchant = merchant

    def pay(self):
        if self.merchant != "acme":
            self.switch("acme")
        return len(self.token)


class TwoHelpersClient:
    token = user = None

    def ensure(self):
        if self.user:
            return
        self.token = "first-4f9a2"
        self.load()

    def load(self):
        self.user = "billing"

    def pay(self):
        self.ensure()
        return len(self.token)


class OneTenantsClient(TenantsClient):
    def auth(self):
        if "acme" not in self._cache:
            self._cache["acme"] = "first-4f9a2"

    def pay(self):
        self.auth()
        return len(self._cache["acme"])


class PasswordClient:
    _creds = None

    def pay(self):
        self._creds = self._creds or ("billing", "first-4f9a2")
        return len(self._creds[1])


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "kind",
    [
        TenantsClient,
        OneTenantsClient,
        TicketClient,
        PunctualClient,
        ProfileClient,
        SwitchingClient,
        TwoHelpersClient,
        PasswordClient,
    ],
)
def test_a_login_under_other_names_is_neither_stored_nor_half_restored(boot, workspace, kind):
    def node(state, ctx):
        ctx.step("pay", (client := kind()).pay)
        ctx.ask("Go on?", str)
        return {"log": [str(getattr(client, "account", "acme")), str(ctx.step("pay", client.pay))]}

    with boot() as rt:
        assert reply(rt, rt.run(chain(node), {})).state.log == ["acme", "11"]
    assert b"first-4f9a2" not in b"".join(path.read_bytes() for path in workspace.glob("checkpoints.db*"))


@pytest.mark.parametrize("name", ["last_paid_at", "block"])
def test_a_field_that_only_looks_like_a_clients_upkeep_is_asked_about(rt, name):
    def collect(invoice):
        invoice.last_paid_at = 1
        raise OutcomeUnknown("no reply")

    def freeze(invoice):
        invoice.block = 1
        raise OutcomeUnknown("no reply")

    def node(state, ctx):
        invoice = SimpleNamespace(last_paid_at=0, block=0)
        ctx.step("pay", freeze if name == "block" else collect, invoice, recover=lambda key: Outcome.done(None))
        return {"value": str(invoice.last_paid_at + invoice.block)}

    assert f"may have changed {name!r}" in question(rt.run(chain(node), {})).prompt


class Subscription:
    token = expires_at = authorization = connected = None
    due = 0

    def logs_in_first(self, pay):
        if not self.token:
            self.token = "t-1"
        if not self.expires_at:
            pay()
            self.expires_at = 2030

    def logs_in_to_pay(self, pay):
        if not self.expires_at:
            self.token = "t-1"
            pay(self.token)
            self.expires_at = 2030
        print("renewed")

    def _start(self, pay):
        self.token = card = "t-1"
        self.expires_at = pay(card)

    def pays_by_card(self, pay):
        if not self.expires_at:
            self._start(pay)

    def _send(self, pay):
        self.token = pay(self.token)
        self.expires_at = 2030

    def rotates(self, pay):
        if not self.expires_at:
            self._send(pay)

    def hourly(self, pay):
        if not self.token:
            self.token = "t-1"
        if time.time() > self.due:
            pay()
            self.due = time.time() + HOUR

    def connect(self, pay):
        if not self.connected:
            pay()
            self.connected = True

    def holds(self, pay):
        if not self.authorization:
            self.authorization = pay()
        print("held")


@pytest.mark.parametrize(
    "method", ["logs_in_first", "logs_in_to_pay", "pays_by_card", "rotates", "hourly", "connect", "holds"]
)
def test_what_says_that_a_payment_was_made_is_not_taken_for_a_login(rt, world, method):
    def node(state, ctx):
        subscription = Subscription()
        for _ in range(2):
            ctx.step("renew", getattr(subscription, method), lambda *_: world.take("pay"))
            ctx.ask("Go on?", str)

    assert finish(rt, rt.run(chain(node), {})).status == "completed" and world.done == ["pay 1"]
