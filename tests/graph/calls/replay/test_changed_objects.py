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
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace

import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from perdure import Outcome, OutcomeUnknown, step, workflow
from perdure.testing import crash_matrix, record, replay
from perdure_graph.calls.steps.objects import Picture, apply, follow
from perdure_graph.engine import Engine
from tests.support import chain, failure

from .kit import AT_ONCE, HOUR, finish, mismatch, prompts, question, reply

SEEN = []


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
