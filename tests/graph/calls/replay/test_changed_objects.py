"""A step may change its arguments, its `self` and its closure. A replay skips its body, and makes those changes."""

import argparse
import asyncio
import contextlib
import copy
import functools
import heapq
import importlib
import io
import itertools
import queue
import threading
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace

import httpx
import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from perdure import Outcome, OutcomeUnknown, step, workflow
from perdure.testing import crash_matrix, record, replay
from perdure_graph.calls.steps import long_lived
from perdure_graph.calls.steps.objects import Picture, apply, follow
from perdure_graph.engine import Engine
from tests.support import chain, failure

from .kit import AT_ONCE, HOUR, finish, mismatch, prompts, question, reply

SEEN, SETTINGS = [], {"region": "eu", "api_key": "sixth-4f9a2"}


@dataclass
class Receipt:
    cents: Decimal


@dataclass
class Invoice:
    who: str
    paid: bool = False
    receipts: list = field(default_factory=list)


@dataclass(slots=True)
class SlottedInvoice:
    who: str
    paid: bool = False


class ModelInvoice(BaseModel):
    who: str
    paid: bool = False


class PlainInvoice:
    def __init__(self, who):
        self.who, self.paid = who, False


class Mailer:
    def __init__(self):
        self.outbox = []

    def send(self, letter):
        self.outbox.append(letter)


@functools.cache
def the_mailer():
    return Mailer()


@pytest.mark.parametrize("kind", [Invoice, SlottedInvoice, ModelInvoice, PlainInvoice, SimpleNamespace])
def test_an_invoice_that_a_step_marked_paid_is_not_charged_again_after_a_wait(boot, world, kind):
    def collect(invoice):
        world.do("charge", invoice.who)
        SEEN.append(invoice)  # which does not make it an object of the module's
        invoice.paid = True

    def node(state, ctx):
        invoice = kind(who="ann")
        for _ in range(3):
            if not getattr(invoice, "paid", False):
                ctx.step("collect", collect, invoice)
            ctx.ask("Go on?", str)
        ctx.step("file", lambda invoice: world.do("file", invoice.paid), invoice)
        ctx.ask("Close?", str)

    with boot() as rt:
        run = rt.run(graph := chain(node), {})
    with boot(graph) as rt:
        finish(rt, run)
    assert world.done == ["charge ann", "file True"]


def test_changes_to_self_a_closure_and_a_variable_are_the_same_on_every_replay(rt, world):
    tries = []

    class Biller:
        def __init__(self):
            self.due, self.paid, self.by_name, self.names = (
                deque([Invoice("ann"), Invoice("bob")]),
                [],
                Counter(),
                {"x"},
            )

        def charge(self):
            invoice = self.due.popleft()
            invoice.receipts.append(Receipt(Decimal("1.5")))
            self.paid.append(invoice)
            self.by_name[world.do(invoice.who)] += 1
            self.names ^= {"x", invoice.who}

    def node(state, ctx):
        biller, log, total = Biller(), {"old": 1}, 0
        first = biller.due[0]

        def count():
            nonlocal total
            total += 1
            log.pop("old", None)
            log[total, "key"] = [total]

        while biller.due:
            ctx.step("charge", biller.charge)
            ctx.step("count", count)
        tries.append((vars(biller), log, total, biller.paid[0] is first))
        ctx.ask("Close?", str)

    finish(rt, rt.run(chain(node), {}))
    assert tries[0] == tries[1] and tries[1][1:] == ({(1, "key"): [1], (2, "key"): [2]}, 2, True)
    assert tries[1][0]["paid"][1] == Invoice("bob", False, [Receipt(Decimal("1.5"))]) and world.done == ["ann", "bob"]


def test_a_change_made_before_an_exception_is_made_again(rt, world):
    def collect(account):
        account["declines"] += 1
        raise ValueError(world.do("declined"))

    def node(state, ctx):
        account = {"declines": 0}
        while account["declines"] < 2:
            with contextlib.suppress(ValueError):
                ctx.step("collect", collect, account)
            ctx.ask("Go on?", str)

    finish(rt, rt.run(chain(node), {}))
    assert world.done == ["declined"] * 2


def test_steps_side_by_side_and_their_node_each_change_an_object_once(rt, world):
    tries = []

    class Batch:
        def __init__(self):
            self.charged, self.logged, self.total = [], [], 0

        async def charge(self, cents):
            await asyncio.sleep(0.01 * cents)
            self.charged.append(world.do(cents))
            self.total += cents

    async def node(state, ctx):
        async def one(cents):
            await ctx.step("charge", batch.charge, cents)
            await asyncio.sleep(0.001)
            batch.logged.append(cents)

        batch = Batch()
        await asyncio.gather(*map(one, [3, 1, 2]))
        tries.append((batch.charged, sorted(batch.logged), batch.total))
        await ctx.ask("Close?", str)

    finish(rt, rt.run(chain(node), {}))
    assert tries == [(world.done, [1, 2, 3], 6)] * 2


@pytest.mark.parametrize("where", ["deps", "cache"])
def test_an_object_that_outlives_the_node_is_left_alone(boot, where):
    deps = SimpleNamespace(services={"mail": Mailer()})
    mailer = deps.services["mail"] if where == "deps" else the_mailer()

    def node(state, ctx):
        ctx.step("send", (ctx.deps.services["mail"] if where == "deps" else the_mailer()).send, "hello")
        ctx.ask("Close?", str)

    with boot(deps=deps) as rt:
        run = rt.run(chain(node), {})
        assert mailer.outbox.pop() == "hello"
        finish(rt, run)
    assert mailer.outbox == []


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


@pytest.mark.parametrize(("answer", "charges"), [(Outcome.done(), 1), (Outcome.retry(), 2)])
def test_a_step_that_a_person_settled_has_made_no_changes_so_its_next_call_is_asked_about(rt, world, answer, charges):
    def collect(invoice):
        if world.take("charge") == "charge 1":
            raise OutcomeUnknown("no reply")
        invoice.paid = True

    def node(state, ctx):
        invoice = Invoice("ann")
        for _ in range(2):
            if not invoice.paid:
                ctx.step("collect", collect, invoice)

    run = reply(rt, rt.run(chain(node), {}), Outcome.done())
    run = reply(rt, run, True, to="may have changed 'paid'")
    assert "changes to its objects" in question(run).prompt
    assert (reply(rt, run, answer).status, len(world.done)) == ("completed", charges)


def test_a_settled_step_that_changes_nothing_is_not_asked_about_again(rt, world):
    def collect(invoice):
        if world.take("charge") == "charge 1":
            raise OutcomeUnknown("no reply")

    def node(state, ctx):
        for _ in range(3):
            ctx.step("collect", collect, Invoice("ann"))

    assert (reply(rt, rt.run(chain(node), {}), Outcome.done()).status, len(world.done)) == ("completed", 3)


def put_a_row(books):
    books.row = argparse.Namespace(payee="bob")


def log_in(books):
    books.token = "t-1"


def read_one(books):
    next(books.lines)


def take_a_job(books):
    books.jobs.get()


def cap(books):
    books.amounts[books.amounts > 1] = 1


def mark(books):
    books.table.at[0, "paid"] = True


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (take_a_job, "jobs"),
        (cap, "amounts"),
        (mark, "table"),
        (put_a_row, "row"),
        (log_in, "token"),
        (read_one, "lines"),
    ],
)
def test_a_node_goes_on_without_a_change_that_could_not_be_stored_only_if_a_person_says_so(rt, world, change, name):
    def node(state, ctx):
        books = SimpleNamespace(row=None, token=None, lines=(line for line in "ab"))
        books.jobs, books.amounts, books.table = queue.Queue(), numpy.arange(3), pandas.DataFrame({"paid": [False]})
        books.jobs.put("ann")
        ctx.step("change", change, books, call_id="change")
        ctx.ask("Pay?", str)
        ctx.step("pay", world.do, "pay", books.row, books.token, next(books.lines))

    run = reply(rt, rt.run(chain(node), {}))
    failed = mismatch(reply, rt, run, False, to=f"may have changed {name!r}")
    assert "its own code sets that value" in str(failed) and world.done == []
    assert reply(rt, rt.resume(run.id), True).status == "completed" and world.done == ["pay None None a"]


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


def test_new_objects_come_back_with_their_classes_and_as_the_same_object_wherever_they_are(rt):
    tries = []

    def plan(books, sellers):
        books.batches = [PlainInvoice(each.who) for each in sellers]
        books.by_name = defaultdict(list, ann=[books.batches[0], (sellers[0], ModelInvoice(who="cy"))])

    def node(state, ctx):
        ctx.step("plan", plan, books := SimpleNamespace(), sellers := [Invoice("ann")])
        [batch, (seller, model)] = books.by_name["ann"]
        tries.append(
            [batch is books.batches[0], vars(batch), seller is sellers[0], model.model_dump(exclude_unset=True)]
        )
        tries[-1].append(books.by_name["bob"])
        ctx.ask("Close?", str)

    finish(rt, rt.run(chain(node), {}))
    assert tries == [[True, {"who": "ann", "paid": False}, True, {"who": "cy"}, []]] * 2


def test_a_result_that_has_the_nodes_own_objects_is_no_copy_of_them(rt, world):
    def due(invoices: list[Invoice]) -> list[Invoice]:
        return [each for each in invoices if not each.paid]

    def collect(invoice):
        invoice.paid = bool(world.do("charge", invoice.who))

    def node(state, ctx):
        invoices = [Invoice("ann"), Invoice("bob", paid=True)]
        for _ in range(2):
            for invoice in ctx.step("due", due, invoices):
                ctx.step("collect", collect, invoice)
            ctx.ask("Go on?", str)

    finish(rt, rt.run(chain(node), {}))
    assert world.done == ["charge ann"]


def test_an_iterator_and_a_counter_go_on_from_where_a_step_left_them(rt, world):
    def pay_two(names, numbers):
        return [world.do(name, next(numbers)) for name in itertools.islice(names, 2)]

    def node(state, ctx):
        names, numbers = iter(["ann", "bob", "cy"]), itertools.count(1)
        while ctx.step("pay", pay_two, names, numbers):
            ctx.ask("Go on?", str)

    finish(rt, rt.run(chain(node), {}))
    assert world.done == ["ann 1", "bob 2", "cy 3"]


def test_a_change_finds_its_object_in_a_list_that_is_in_another_order_now(rt):
    names, tries = ["ann", "bob"], []

    class Book:
        def __init__(self):
            self.invoices = list(map(Invoice, names))

        def collect(self):
            self.invoices[0].paid = True

    def node(state, ctx):
        ctx.step("collect", (book := Book()).collect, call_id="ann")
        tries.append([each.who for each in book.invoices if each.paid])
        names.reverse()
        ctx.ask("Close?", str)

    finish(rt, rt.run(chain(node), {}))
    assert tries == [["ann"]] * 2


def test_a_step_that_recover_settles_does_not_let_its_node_pay_an_old_balance_unasked(rt, world):
    def pay(account):
        world.do("pay", account["balance"])
        if world.done:
            raise OutcomeUnknown("no reply")
        account["balance"] = 0

    def node(state, ctx):
        ctx.step("pay", pay, account := {"balance": 100}, recover=lambda key: Outcome.done(None))
        ctx.step("pay the rest", world.do, "pay", account["balance"])

    assert "may have changed 'balance'" in question(rt.run(chain(node), {})).prompt and world.done == ["pay 100"]


def test_the_changes_of_a_step_that_ends_after_its_node_has_timed_out_reach_the_next_try(rt, world):
    async def node(state, ctx):
        def collect(invoice):
            loop.call_soon_threadsafe(ctx._attempt.timer.reschedule, 0)
            threading.Event().wait(0.1)
            invoice.paid = bool(world.do("charge"))

        loop, invoice = asyncio.get_running_loop(), Invoice("ann")
        while not invoice.paid:
            await ctx.step("collect", collect, invoice)

    run = rt.run(chain(node, timeout=HOUR, retry=AT_ONCE), {})
    while (run := rt.wait(run.id)).status != "completed":
        assert "changes" not in "".join(each.prompt for each in run.questions)
    assert world.done == ["charge"]


def test_an_undo_is_given_the_arguments_as_its_step_left_them(rt, world):
    @step(undo=lambda order: world.do("refund", order["id"], order["cents"]))
    def charge(order):
        order |= {"id": "ch_1", "cents": 700}

    @workflow(on_failure="undo")
    def sell():
        charge({"cents": 1000})
        raise ValueError("out of stock")

    failure(rt.run, sell, {})
    assert world.done == ["refund ch_1 700"]


def use_credit(account):
    account["credit"] -= (used := min(account["credit"], 100))
    return 100 - used


@workflow
def months(ctx, account: dict) -> list[int]:
    return [ctx.step("charge", use_credit, account, idempotent=True) for _ in range(3)] + [account["credit"]]


def test_a_crash_at_any_commit_gives_the_same_amounts():
    crash_matrix(months, {"account": {"credit": 150}})


def test_a_recording_has_the_changes(rt, tmp_path):
    run = rt.run(months, {"account": {"credit": 150}})
    record(rt, run.id, path := tmp_path / "run.json")
    assert replay(path, months).output == run.output == [0, 50, 100, 0]


values = st.recursive(st.integers(0, 3), lambda inner: st.lists(inner) | st.dictionaries(st.integers(0, 3), inner))


def become(old, new):
    """Changes a container in place, and keeps those inside it that can be kept."""

    def kept(before, after):
        return become(before, after) if type(before) is type(after) is not int else after

    if type(old) is list:
        old[:] = [*map(kept, old, new), *new[len(old) :]]
    else:
        entries = {key: kept(old.get(key), value) for key, value in new.items()}
        old.clear()
        old.update(entries)
    return old


@given(st.lists(values), st.lists(values))
def test_the_changes_that_a_picture_finds_turn_an_equal_value_into_the_same(before, after):
    first, second = ({"root": copy.deepcopy(before)} for _ in range(2))
    picture = Picture(first, lambda value: True, 10_000)
    become(first["root"], after)
    found = [(follow(second, change.path), change) for change, _ in picture.changes()]
    for holder, change in found * 2:
        apply(holder, change._replace(values=copy.deepcopy(change.values)))
    assert second["root"] == after


def test_a_change_deep_in_a_large_object_is_made_again(rt):
    tries = []

    class Book:
        def __init__(self):
            self.notes = [Invoice("other") for _ in range(2000)]
            self.invoices = [ModelInvoice(who=str(number)) for number in range(2000)]

        def collect(self, number):
            self.invoices[number].paid = True

    def node(state, ctx):
        ctx.step("collect", (book := Book()).collect, 1999)
        tries.append([each.who for each in book.invoices if each.paid])
        ctx.ask("Close?", str)

    finish(rt, rt.run(chain(node), {}))
    assert tries == [["1999"]] * 2


@pytest.mark.parametrize(
    "carry",
    [
        dict.values,
        lambda due: iter([*due.values()]),
        lambda due: (each for each in due.values()),
        lambda due: filter(None, due.values()),
    ],
    ids=["view", "iterator", "generator", "filter"],
)
def test_objects_that_reach_a_step_through_a_view_or_an_iterator_are_the_nodes_too(rt, world, carry):
    def collect(invoices):
        for invoice in invoices:
            invoice.paid = bool(world.do(invoice.who))

    def node(state, ctx):
        due = {name: Invoice(name) for name in ("ann", "bob")}
        ctx.step("collect", collect, carry(due))
        ctx.ask("Go on?", str)
        ctx.step("collect the rest", collect, [each for each in due.values() if not each.paid])

    finish(rt, rt.run(chain(node), {}))
    assert world.done == ["ann", "bob"]


def test_a_step_may_note_its_work_through_a_callback(rt, world):
    def node(state, ctx):
        paid, mailed = set(), []
        ctx.step(
            "pay", lambda *notes: [note(world.do("ann")) for note in notes], paid.add, lambda who: mailed.append(who)
        )
        ctx.ask("Go on?", str)
        return {"value": f"{paid} {mailed}"}

    assert finish(rt, rt.run(chain(node), {})).state.value == "{'ann'} ['ann']"


def test_a_file_is_where_a_step_left_it_and_a_buffer_has_what_it_wrote(rt, tmp_path):
    (path := tmp_path / "due.csv").write_text("name\nann\n")

    def node(state, ctx):
        with path.open() as lines:
            ctx.step("header", lambda lines, out: out.write(lines.readline()), lines, out := io.StringIO())
            ctx.ask("Go on?", str)
            return {"value": f"{out.getvalue()}|{lines.read()}"}

    assert finish(rt, rt.run(chain(node), {})).state.value == "name\n|ann\n"


def test_a_settled_step_that_only_fills_in_a_request_of_its_own_raises_no_further_question(rt):
    def pay(claim):
        body = {}
        body["cents"] = claim["cents"]
        raise OutcomeUnknown("no reply")

    def node(state, ctx):
        ctx.step("pay", pay, claim := {"cents": 5}, recover=lambda key: Outcome.done(None))
        return {"total": claim["cents"]}

    assert rt.run(chain(node), {}).state.total == 5


def test_a_step_with_no_annotation_may_return_the_dataclass_that_it_was_given(rt):
    def node(state, ctx):
        invoice = ctx.step("look", lambda invoice: invoice, SlottedInvoice("ann"))
        ctx.ask("Go on?", str)
        return {"value": invoice.who}

    assert finish(rt, rt.run(chain(node), {})).state.value == "ann"


def test_an_object_that_cannot_be_compared_does_not_keep_a_result_from_being_recorded(rt, world):
    class Touchy:
        def __hash__(self):
            return 1

        def __eq__(self, other):
            raise RuntimeError("not comparable")

    def swap(names):
        names.clear()
        names.add(Touchy())
        return world.do("paid")

    def node(state, ctx):
        receipt = ctx.step("swap", swap, {Touchy()})
        ctx.ask("Go on?", str)
        return {"value": receipt}

    run = reply(rt, reply(rt, rt.run(chain(node), {})), True, to="may have changed an argument")
    assert (run.state.value, world.done) == ("paid", ["paid"])


@pytest.mark.parametrize(("after_restart", "paid"), [(100, ["pay 90"]), (90, ["pay 90"]), (70, [])])
def test_a_restart_does_not_silently_lose_a_change_to_an_argument_that_a_module_holds(rt, world, after_restart, paid):
    def deduct(seller):
        seller.cents -= 10

    def node(state, ctx):
        ctx.step("deduct", deduct, seller := SEEN[-1], call_id="deduct")
        ctx.ask("Pay?", str)
        ctx.step("pay", world.do, "pay", seller.cents)

    SEEN.append(SimpleNamespace(cents=100))
    run = rt.run(chain(node), {})
    SEEN[-1] = SimpleNamespace(cents=after_restart)
    long_lived._made_here.clear()
    run = reply(rt, run)
    assert world.done == paid and ["may have changed 'cents'" in each.prompt for each in run.questions] == [True] * (
        not paid
    )


@pytest.mark.parametrize(
    ("numbers", "depth", "is_lost"),
    [(499_000, 25, False), (500_000, 1, True), (0, 26, True)],
    ids=["at", "wide", "deep"],
)
def test_a_change_past_a_limit_is_asked_about(rt, numbers, depth, is_lost):
    def change(books):
        books.entries[-1].paid = functools.reduce(lambda inner, _: [inner], range(depth), True)

    def node(state, ctx):
        ctx.step("change", change, books := SimpleNamespace(entries=[0] * numbers + [Invoice("ann")]), call_id="change")
        ctx.ask("Go on?", str)
        return {"value": str(books.entries[-1].paid)}

    run = reply(rt, rt.run(chain(node), {}))
    assert ("may have changed" in "".join(prompts(run)), "True" in str(run.state.value)) == (is_lost, not is_lost)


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


def test_a_step_that_fails_just_after_its_timeout_and_is_found_done_has_not_made_its_change(rt, monkeypatch):
    timed_out, is_alive = threading.Event(), Engine.is_alive

    async def once_it_has_ended(engine, token):
        timed_out.set()
        while await is_alive(engine, token):
            await asyncio.sleep(0.01)
        return False

    def collect(invoice):
        if timed_out.wait(10):
            raise OutcomeUnknown("no reply")
        invoice.paid = True

    def node(state, ctx):
        ctx.step("collect", collect, invoice := Invoice("ann"), timeout=0.05, recover=lambda key: Outcome.done(None))
        return {"value": str(invoice.paid)}

    monkeypatch.setattr(Engine, "is_alive", once_it_has_ended)
    assert "may have changed 'paid'" in question(rt.run(chain(node), {})).prompt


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


def push(books):
    heapq.heappush(books.later[0].due, 1)


def add_in_place(books):
    due = books.later[0].due
    due += [1]


@pytest.mark.parametrize("change", [push, add_in_place])
def test_a_change_to_a_large_object_that_no_assignment_shows_is_made_again(rt, change):
    def node(state, ctx):
        ctx.step("change", change, books := SimpleNamespace(old=[0] * 1000, later=[SimpleNamespace(due=[])]))
        ctx.ask("Go on?", str)
        return {"value": str(books.later[0].due)}

    assert reply(rt, rt.run(chain(node), {})).state.value == "[1]"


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


PAID = set()


class Billing:
    paid = PAID

    def charge(self, pay):
        self.paid.add(pay())


def charge(pay):
    PAID.add(pay())


@pytest.mark.parametrize("fn", [charge, Billing().charge])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_restart_that_empties_a_modules_list_of_payments_does_not_pay_again_unasked(rt, world, fn, restarts):
    def node(state, ctx):
        for _ in range(2):
            if not (PAID or Billing.paid):
                ctx.step("charge", fn, lambda: world.take("pay"))
            ctx.ask("Go on?", str)

    PAID.clear()
    run = rt.run(chain(node), {})
    if restarts:
        PAID.clear()
        long_lived._made_here.clear()
    asked = question(run := reply(rt, run))
    assert ("in a module's or a class's variable" in asked.prompt) == restarts
    run = rt.answer(asked.id, Outcome.done()) if restarts else run
    assert (finish(rt, run).status, world.done) == ("completed", ["pay 1"])


def test_a_library_that_is_installed_beside_the_program_keeps_its_own_state(rt, tmp_path, monkeypatch):
    (folder := tmp_path / "bundle" / "tiny_orm-1.dist-info").mkdir(parents=True)
    (folder / "RECORD").write_text("tiny_orm.py,,\n")
    (folder.parent / "tiny_orm.py").write_text("class Row:\n    balance = 1000\n")
    monkeypatch.syspath_prepend(folder.parent)

    class Account(importlib.import_module("tiny_orm").Row):
        pass

    def node(state, ctx):
        ctx.step("debit", lambda row: setattr(row, "balance", 900), row := Account(), call_id="debit")
        ctx.ask("Go on?", str)
        return {"value": str(row.balance)}

    run = rt.run(chain(node), {})
    Account.balance = 1400  # as the database has it by now
    assert reply(rt, run).state.value == "1400"


def charge_once(pay):
    if not PAID:
        PAID.add(pay())


@pytest.mark.parametrize(("fn", "payments"), [(charge_once, 1), (charge, 2)])
def test_a_modules_variable_raises_a_question_after_a_restart_only_if_it_decides_something(rt, world, fn, payments):
    def node(state, ctx):
        for _ in range(2):
            ctx.step("charge", fn, lambda: world.take("pay"))
            ctx.ask("Go on?", str)
        return {"value": str(len(PAID))}

    PAID.clear()
    run = rt.run(chain(node), {})
    PAID.clear()
    long_lived._made_here.clear()
    assert ("may be a retry" in question(reply(rt, run)).prompt, len(world.done)) == (payments == 1, payments)
