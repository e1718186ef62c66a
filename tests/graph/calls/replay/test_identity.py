"""A call never takes another call's record, and still finds its own when things around it have changed."""

import array
import asyncio
import contextlib
import contextvars
import functools
import gc
import io
import re
import sqlite3
import tempfile
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from xml.etree import ElementTree

import httpx
import pandas
import pytest

import perdure
from perdure import AsyncRuntime, GraphError, Outcome
from tests.support import chain, failure

from .kit import finish, mismatch, question, reply, turn


class Row:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slotted:
    __slots__ = ("payee",)

    def __init__(self, payee):
        self.payee = payee


@dataclass
class Invoice:
    payee: str

    def pay(self, do):
        return do("pay", self.payee)

    def redirect(self, payee):
        self.payee = payee


class Payment:
    def __init__(self, payee):
        self.payee = payee

    def __call__(self, do):
        return do("pay", self.payee)


def through_a_helper(do, who):
    def describe():
        return who

    return (lambda: do("pay", describe()),)


def over(value, read):
    return lambda do: do("pay", read(value))


def selected(**columns):
    with contextlib.closing(sqlite3.connect(":memory:")) as con:
        con.row_factory = sqlite3.Row
        return con.execute(f"SELECT {', '.join(f':{name} AS {name}' for name in columns)}", columns).fetchone()


LINES = [{"item": number, "cents": number} for number in range(200)]

# The function and arguments of a step that pays `who`, where no plain argument says so.
HIDDEN = {
    "closure": lambda do, who: (lambda: do("pay", who),),
    "closure of a closure": through_a_helper,
    "closed-over dict": lambda do, who: (over({"payee": who}, lambda row: row["payee"]), do),
    "closed-over object": lambda do, who: (over(Row(payee=who), lambda row: row.payee), do),
    "default": lambda do, who: (lambda payee=who: do("pay", payee),),
    "keyword default": lambda do, who: (lambda *, payee=who: do("pay", payee),),
    "method": lambda do, who: (Invoice(who).pay, do),
    "partial of a method": lambda do, who: (functools.partial(Invoice(who).pay, do),),
    "callable object": lambda do, who: (Payment(who), do),
    "object": lambda do, who: (lambda row: do("pay", row.payee), Row(payee=who)),
    "object with slots": lambda do, who: (lambda row: do("pay", row.payee), Slotted(who)),
    "object in a list": lambda do, who: (lambda rows: do("pay", rows[0].payee), [Row(payee=who)]),
    "array": lambda do, who: (lambda data: do("pay", data.tobytes().decode()), array.array("B", who.encode())),
    "field behind a long list": lambda do, who: (over({"lines": list(LINES), "to": who}, lambda row: row["to"]), do),
    "object behind a long list": lambda do, who: (over([list(LINES), Row(to=who)], lambda row: row[1].to), do),
    "end of a long list": lambda do, who: (over([*range(500), who], lambda items: items[-1]), do),
    "rows of a join": lambda do, who: (lambda row: do("pay", row["payee"]), selected(id=7, payee=who)),
    "data frame": lambda do, who: (lambda rows: do("pay", rows.payee[0]), pandas.DataFrame({"payee": [who], "n": 1})),
    "label of a series": lambda do, who: (lambda owed: do("pay", owed.index[0]), pandas.Series({who: 5})),
    "XML": lambda do, who: (lambda node: do("pay", node.get("to")), ElementTree.fromstring(f'<pay to="{who}"/>')),
    "text stream": lambda do, who: (lambda stream: do("pay", stream.read()), io.StringIO(who)),
    "match": lambda do, who: (lambda found: do("pay", found[0]), re.match(".*", who)),
    "account of a client": lambda do, who: (
        lambda client: do("pay", client.headers["Stripe-Account"]),
        httpx.Client(verify=False, headers={"Stripe-Account": who, "X-Request-Id": uuid.uuid4().hex}),
    ),
}


@pytest.mark.parametrize("how", HIDDEN)
def test_a_call_for_someone_else_is_refused_and_the_right_one_is_then_replayed(rt, world, how):
    payees = ["ann"]

    def node(state, ctx):
        receipt = ctx.step("pay", *HIDDEN[how](world.do, payees[0]))
        return {"log": [receipt, ctx.ask("Go on?")]}

    run = rt.run(chain(node), {})
    payees[0] = "bob"
    assert "call_id=" in str(mismatch(reply, rt, run))
    payees[0] = "ann"
    assert (rt.resume(run.id).state.log, world.done) == (["pay ann", "ok"], ["pay ann"])


@pytest.mark.parametrize("how", ["closure", "method", "object", "array"])
def test_such_calls_find_their_own_records_in_another_order(boot, world, how):
    payees = ["ann", "bob", "cy"]

    def node(state, ctx):
        receipts = {who: ctx.step("pay", *HIDDEN[how](world.do, who)) for who in payees}
        ctx.ask("Go on?")
        return {"value": receipts}

    with boot() as rt:
        run = rt.run(chain(node), {})
    payees.reverse()
    with boot(chain(node)) as rt:
        assert reply(rt, run).state.value == {who: f"pay {who}" for who in payees}
    assert world.done == ["pay ann", "pay bob", "pay cy"]


@pytest.mark.parametrize(
    ("outcome", "receipt", "done"),
    [(Outcome.retry(), "pay bob", ["pay ann", "pay bob"]), (Outcome.done("by hand"), "by hand", ["pay ann"])],
    ids=["retry", "done"],
)
def test_resuming_after_a_mismatch_asks_about_the_new_call(rt, world, outcome, receipt, done):
    payees = ["ann"]

    def node(state, ctx):
        who = payees[0]
        return {"log": [ctx.step("pay", lambda: world.do("pay", who)), ctx.ask("Go on?")]}

    run = rt.run(chain(node), {})
    payees[0] = "bob"
    mismatch(reply, rt, run)
    doubt = question(run := rt.resume(run.id))
    assert (doubt.kind, doubt.tool, doubt.key, world.done) == ("unknown_outcome", "pay", None, ["pay ann"])
    assert (reply(rt, run, outcome).state.log, world.done) == ([receipt, "ok"], done)


def test_a_loop_over_those_still_unpaid_pays_nobody_twice_after_a_kill(app):
    payroll = app("""
        def pay_all(state, ctx):
            paid = Path("effects").read_text().split() if os.path.exists("effects") else []
            for who in ("ann", "bob", "cy"):
                if who not in paid:
                    assert ctx.step("pay", lambda: effect(who)) == who
                    die_once()

        graph = one_node(pay_all)
    """)
    payroll.killed("rt.run(graph, {})")
    [error] = payroll("[run.error for run in rt.recover()]")
    assert error.startswith("ReplayMismatch") and "call_id=" in error and payroll.effects == ["ann"]


def test_what_a_step_closes_over_is_known_to_a_new_interpreter(app):
    payroll = app(
        """
        class Row:
            def __init__(self, who):
                self.who, self.tags = who, {"new", "staff", "north", who}

        def pay_all(state, ctx):
            log = []
            for row in map(Row, ["ann", "bob"]):
                log.append(ctx.step("pay", lambda: effect(row.who)))
                die_once()
            return {"log": log}

        graph = one_node(pay_all)
        """,
        fresh=True,
    )
    payroll.killed("rt.run(graph, {})")
    assert payroll("[run.state.log for run in rt.recover()]") == [["ann", "bob"]]
    assert payroll.effects == ["ann", "bob"]


def pay_platform(do):
    return do("pay platform")


def pay_seller(do):
    return do("pay seller")


PAYERS = {"platform": pay_platform, "seller": pay_seller}


@pytest.mark.parametrize("how", ["names", "lambdas", "a table"])
def test_a_step_does_not_take_the_record_of_another_function_of_its_node(rt, world, how):
    due = ["seller"]

    def by_name(who):
        return pay_platform if who == "platform" else pay_seller

    def by_lambda(who):
        return (lambda do: do("pay platform")) if who == "platform" else (lambda do: do("pay seller"))

    def by_table(who):
        return PAYERS[who]

    choose = {"names": by_name, "lambdas": by_lambda, "a table": by_table}[how]

    def node(state, ctx):
        return {"log": [*(ctx.step("pay", choose(who), world.do) for who in due), ctx.ask("Go on?")]}

    run = rt.run(chain(node), {})
    due.insert(0, "platform")
    mismatch(reply, rt, run)
    due.reverse()
    assert rt.resume(run.id).state.log == [*world.done, "ok"] == ["pay seller", "pay platform", "ok"]


def pay_and_log(do):
    return pay_seller(do).upper()


def test_a_deploy_may_wrap_or_replace_a_steps_function(boot, world):
    def before(state, ctx):
        log = [ctx.step("pay", pay_seller, world.do), ctx.step("mail", lambda: world.do("mail"))]
        return {"log": [*log, ctx.ask("Go on?")]}

    def after(state, ctx):
        log = [ctx.step("pay", pay_and_log, world.do), ctx.step("mail", lambda: world.do("mail", "kindly"))]
        return {"log": [*log, ctx.ask("Go on?")]}

    after.__name__ = before.__name__
    with boot() as rt:
        run = rt.run(chain(before), {})
    with boot(chain(after)) as rt:
        assert reply(rt, run).state.log == [*world.done, "ok"] == ["pay seller", "mail", "ok"]


def test_what_an_earlier_step_changed_in_a_table_is_no_mismatch(rt, world):
    def node(state, ctx):
        table = pandas.DataFrame({"payee": ["ann", "bob"], "paid": False})

        def pay(index):
            table.loc[index, "paid"] = True
            return world.do("pay", table.payee[index])

        return {"log": [ctx.step("pay", pay, 0), ctx.step("pay", pay, 1), ctx.ask("Go on?")]}

    assert finish(rt, rt.run(chain(node), {})).state.log == [*world.done, "ok"] == ["pay ann", "pay bob", "ok"]


def test_a_temporary_folder_and_a_correlation_id_are_no_mismatch(rt, world):
    def node(state, ctx):
        client = Row(correlation_id=uuid.uuid4().hex)
        with tempfile.TemporaryDirectory() as folder:
            receipt = ctx.step("pay", lambda: world.do("pay", bool(folder and client)))
        return {"log": [receipt, ctx.ask("Go on?")]}

    assert finish(rt, rt.run(chain(node), {})).state.log == [*world.done, "ok"] == ["pay True", "ok"]


def test_a_list_that_grows_is_no_mismatch(rt, world):
    def node(state, ctx):
        sent = []  # on a replay the steps do not run, so it is shorter

        def send(who):
            sent.append(who)
            return world.do("send", who)

        return {"log": [[ctx.step("send", send, who), ctx.ask(f"After {who}?")][0] for who in ("ann", "bob", "cy")]}

    assert finish(rt, rt.run(chain(node), {})).state.log == world.done == ["send ann", "send bob", "send cy"]


SHARED = Row(region="north")


@pytest.mark.parametrize("kept_in", ["a global", "deps", "the node's closure"])
def test_an_object_that_outlives_the_node_may_change(boot, world, monkeypatch, kept_in):
    ours, deps = Row(region="north"), Row(client=Row(region="north"))

    def node(state, ctx):
        client = {"a global": SHARED, "deps": ctx.deps.client, "the node's closure": ours}[kept_in]
        log = [ctx.step("closed over", lambda: world.do("a", client.region))]
        log.append(ctx.step("given", lambda given: world.do("b", given.region), client))
        return {"log": [*log, ctx.ask("Go on?")]}

    with boot(deps=deps) as rt:
        run = rt.run(chain(node), {})
        for client in (SHARED, ours, deps.client):
            monkeypatch.setattr(client, "region", "south")
        assert (reply(rt, run).state.log, world.done) == (["a north", "b north", "ok"], ["a north", "b north"])


def test_attributes_that_an_objects_own_methods_change_are_no_mismatch(rt, world):
    class Client:
        def __init__(self):
            self.requests, self.last = 0, None

        def send(self, who):
            self.requests += 1
            self.last = who
            return world.do("send", who)

    def node(state, ctx):
        client = Client()
        return {"log": [[ctx.step("send", client.send, who), ctx.ask(f"After {who}?")][0] for who in ("ann", "bob")]}

    assert finish(rt, rt.run(chain(node), {})).state.log == world.done == ["send ann", "send bob"]


@pytest.mark.parametrize("field", ["api_key", "password", "token"])
def test_a_clients_credentials_may_be_rotated(rt, world, field):
    secrets = ["first"]

    class Client(Row):
        def send(self):
            return world.do("send")

    def node(state, ctx):
        client = Client(host="bank", lock=threading.Lock(), **{field: secrets[0]})
        return {"log": [ctx.step("send", client.send), ctx.ask("Go on?")]}

    run = rt.run(chain(node), {})
    secrets[0] = "second"
    assert (reply(rt, run).state.log, world.done) == (["send", "ok"], ["send"])


def test_a_token_that_says_which_card_to_charge_is_no_credential(rt, world):
    tokens = ["ann's card"]

    def node(state, ctx):
        ctx.step("charge", lambda card: world.do("charge", card.token), Row(token=tokens[0]))
        ctx.ask("Go on?")

    run = rt.run(chain(node), {})
    tokens[0] = "bob's card"
    mismatch(reply, rt, run)


def test_a_credential_in_a_closure_may_be_rotated(rt, world):
    secrets = ["first"]

    def node(state, ctx):
        api_key = secrets[0]
        return {"log": [ctx.step("send", lambda: world.do("send with", api_key)), ctx.ask("Go on?")]}

    run = rt.run(chain(node), {})
    secrets[0] = "second"
    assert (reply(rt, run).state.log, world.done) == (["send with first", "ok"], ["send with first"])


@pytest.mark.parametrize("make_row", [Row, selected])
def test_a_row_with_an_id_may_show_what_steps_have_changed(rt, world, make_row):
    table = {"id": 7, "payee": "ann", "status": "due", "balance": 5, "receipt": ""}

    def node(state, ctx):
        return {"log": [ctx.step("pay", lambda row: world.do("pay 7"), make_row(**table)), ctx.ask("Go on?")]}

    same, other = rt.run(chain(node), {}), rt.run(chain(node), {})
    table.update(status="paid", balance=0, receipt="r1")
    assert reply(rt, same).state.log == ["pay 7", "ok"]
    table.update(id=8, status="due")
    mismatch(reply, rt, other)
    assert world.done == ["pay 7"] * 2


async def gathered(book, names):
    return await asyncio.gather(*map(book, names))


async def grouped(book, names):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(book(name)) for name in names]
    return [task.result() for task in tasks]


async def in_lists(book, names):
    async def party(members):
        return await book(members[0])

    return await asyncio.gather(*(party([name]) for name in names))


async def in_closures(book, names):
    def booking(name):
        async def go():
            return await book(name)

        return go()

    return await asyncio.gather(*map(booking, names))


async def nested(book, names):
    async def leaf():
        return await book(names_here.get())

    async def branch(name):
        names_here.set(name)
        [result] = await asyncio.gather(leaf())
        return result

    names_here = contextvars.ContextVar("name")
    return await asyncio.gather(*map(branch, names))


def booking(world, order, spawn):
    """A node whose coroutines make equal calls, in `order`. Each try's results are added to the list returned."""
    tries = []

    async def node(state, ctx):
        async def book(name):
            await turn(name, order)
            return [await ctx.step("reserve", world.take, "seat"), await ctx.uuid()]

        tries.append(await spawn(book, "abc"))
        await ctx.ask("Go on?")

    return chain(node), tries


@pytest.mark.parametrize("spawn", [gathered, grouped, in_lists, in_closures, nested])
def test_equal_calls_of_different_coroutines_keep_their_results_in_any_order(boot, world, spawn):
    graph, tries = booking(world, order := list("bca"), spawn)
    with boot(graph) as rt:
        run = rt.run(graph, {})
    order.reverse()
    with boot(graph) as rt:
        finish(rt, run)
    assert tries == [tries[0]] * 2
    assert sorted(seat for seat, _ in tries[0]) == sorted(world.done) and len(world.done) == 3


def test_coroutines_that_are_started_in_another_order_keep_their_results(rt, world):
    names, tries = ["ann", "bob", "cy"], []

    async def node(state, ctx):
        async def book(name):
            return name, await ctx.uuid()

        tries.append(dict(await gathered(book, names)))
        await ctx.ask("Go on?")

    run = rt.run(chain(node), {})
    names.reverse()
    finish(rt, run)
    assert tries == [tries[0]] * 2 and len(set(tries[0].values())) == 3


def test_a_host_keeps_its_own_task_factory(workspace, world):
    graph, tries = booking(world, order := list("bca"), in_lists)
    made = []

    class HostTask(asyncio.Task):
        pass

    def factory(loop, coroutine, **options):
        made.append(task := HostTask(coroutine, loop=loop, **options))
        return task

    async def spawning(state, ctx):
        await (task := asyncio.create_task(ctx.now()))
        return {"value": isinstance(task, HostTask)}

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        async with AsyncRuntime(workspace) as rt:
            assert (await rt.run(chain(spawning, name="spawning"), {})).state.value is True
            run = await rt.run(graph, {})
            order.reverse()
            assert (await rt.answer(question(run).id, "ok")).status == "completed"
        await (task := asyncio.create_task(asyncio.sleep(0), name="the host's"))
        assert (made[-1], task.get_name()) == (task, "the host's")

    asyncio.run(main())
    assert tries == [tries[0]] * 2 and len(world.done) == 3


def test_a_host_may_set_its_task_factory_after_the_first_run(workspace, world):
    graph, tries = booking(world, order := list("bca"), in_lists)

    async def main():
        async with AsyncRuntime(workspace) as rt:
            run = await rt.run(graph, {})
            asyncio.get_running_loop().set_task_factory(
                lambda loop, it, **options: asyncio.Task(it, loop=loop, **options)
            )
            order.reverse()
            assert (await rt.answer(question(run).id, "ok")).status == "completed"

    asyncio.run(main())
    assert tries == [tries[0]] * 2 and len(world.done) == 3


def test_workers_may_share_out_their_jobs_differently(rt, world):
    order = [0, 1, 2]

    async def node(state, ctx):
        jobs, packed = asyncio.Queue(), {}
        for job in "abcdef":
            jobs.put_nowait(job)

        async def work(number):
            await turn(number, order)
            while True:
                job = await jobs.get()
                packed[job] = await ctx.step("pack", world.do, "pack", job)
                jobs.task_done()

        workers = [asyncio.create_task(work(number)) for number in range(3)]
        await jobs.join()
        for worker in workers:
            worker.cancel()
        await ctx.ask("Go on?")
        return {"value": packed}

    run = rt.run(chain(node), {})
    order.reverse()
    assert finish(rt, run).state.value == {job: f"pack {job}" for job in "abcdef"}
    assert sorted(world.done) == [f"pack {job}" for job in "abcdef"]


def test_a_workers_calls_without_arguments_stay_with_their_job(rt, world):
    order, tries = [0, 1, 2], []

    async def node(state, ctx):
        jobs, labels = asyncio.Queue(), {}
        for job in "abcdefg":
            jobs.put_nowait(job)

        async def work(number):
            while not jobs.empty():
                job = jobs.get_nowait()
                reference, invoice = await ctx.uuid(), await ctx.store.increment(("invoices",), "last")
                labels[job] = await ctx.step("pack", world.do, job, reference, invoice)
                await asyncio.sleep(0.03 * order.index(number))

        await asyncio.gather(*map(work, range(3)))
        tries.append(labels)
        await ctx.ask("Go on?")

    run = rt.run(chain(node), {})
    order.reverse()
    finish(rt, run)
    assert tries == [tries[0]] * 2 and (len(world.done), rt.store.get(("invoices",), "last")) == (7, 7)


def test_coroutines_may_take_a_lock_in_another_order(rt, world):
    order, tries = list("abc"), []

    async def node(state, ctx):
        lock = asyncio.Lock()

        async def book(name):
            await turn(name, order)
            async with lock:
                return await ctx.step("reserve", world.take, "seat")

        tries.append(await gathered(book, "abc"))
        await ctx.ask("Go on?")

    run = rt.run(chain(node), {})
    order.reverse()
    finish(rt, run)
    assert tries == [tries[0]] * 2 and world.done == ["seat 1", "seat 2", "seat 3"]


def test_the_threads_of_a_plain_node_keep_their_results(rt, world):
    names = ["ann", "bob", "cy"]

    def node(state, ctx):
        def pay(who):
            return who, ctx.step("pay", lambda: world.do("pay", who))

        with ThreadPoolExecutor(3) as pool:
            receipts = dict(pool.map(pay, names))
        ctx.ask("Go on?")
        return {"value": receipts}

    run = rt.run(chain(node), {})
    names.reverse()
    assert finish(rt, run).state.value == {who: f"pay {who}" for who in names}
    assert sorted(world.done) == ["pay ann", "pay bob", "pay cy"]


def test_a_mismatch_ends_a_node_that_would_wait_for_ever_and_cannot_be_caught(rt, world):
    cents = [5]

    async def node(state, ctx):
        paid = asyncio.Event()

        async def pay():
            with contextlib.suppress(Exception):
                await ctx.step("pay", world.do, "pay", cents[0])
                paid.set()

        async with asyncio.TaskGroup() as group:
            group.create_task(pay())
            await paid.wait()
        await ctx.ask("Go on?")

    run = rt.run(chain(node), {})
    cents[0] = 6
    mismatch(reply, rt, run)
    assert world.done == ["pay 5"]


def test_a_named_call_is_the_same_in_any_order_coroutine_or_closure(boot, world):
    tries = []

    async def node(state, ctx):
        number = len(tries)

        async def book(name):
            return name, await ctx.step("reserve", lambda: world.take(f"seat of try {number},"), call_id=name)

        tries.append(dict(await gathered(book, "cba") if tries else [await book(name) for name in "abc"]))
        await ctx.ask("Go on?")

    with boot() as rt:
        run = rt.run(chain(node), {})
    with boot(chain(node)) as rt:
        finish(rt, run)
    assert tries == [dict(zip("abc", world.done, strict=True))] * 2


def test_named_calls_may_come_and_go_between_tries(rt, world):
    unpaid = ["ann", "bob", "cy"]

    def pay(who):
        unpaid.remove(who)
        return world.do("pay", who)

    def node(state, ctx):
        for who in list(unpaid):
            assert ctx.step("pay", pay, who, call_id=who) == f"pay {who}"
            ctx.ask(f"After {who}?")

    finish(rt, rt.run(chain(node), {}))
    assert world.done == ["pay ann", "pay bob", "pay cy"]


def test_an_id_belongs_to_its_steps_name(rt, world):
    def node(state, ctx):
        log = [ctx.step(name, world.do, name, call_id="A1") for name in ("charge", "ship")]
        return {"log": [*log, ctx.ask("Go on?")]}

    assert finish(rt, rt.run(chain(node), {})).state.log == [*world.done, "ok"] == ["charge", "ship", "ok"]


def test_an_id_that_is_used_twice_in_one_try_is_one_call(rt, world):
    async def node(state, ctx):
        def reserve():
            return ctx.step("reserve", world.take, "seat", call_id="ann")

        return {"log": [*await asyncio.gather(reserve(), reserve()), await reserve()]}

    assert (rt.run(chain(node), {}).state.log, world.done) == (["seat 1"] * 3, ["seat 1"])


@pytest.mark.parametrize("kind", ["step", "child"])
def test_the_same_id_with_other_arguments_is_a_mismatch(rt, world, kind):
    cents = [5]
    child = chain(lambda state, ctx: {"value": ctx.step("pay", world.do, "pay", state.total)}, name="child")

    def node(state, ctx):
        if kind == "step":
            ctx.step("pay", world.do, "pay", cents[0], call_id="A1")
        else:
            ctx.run(child, {"total": cents[0]}, call_id="A1")
        ctx.ask("Go on?")

    run = rt.run(chain(node), {})
    cents[0] = 6
    mismatch(reply, rt, run)
    assert world.done == ["pay 5"]


@pytest.mark.parametrize("named", [False, True], ids=["by coroutine", "by id"])
def test_equal_children_stay_with_their_callers_across_workers(boot, world, named):
    order, tries = list("abc"), []
    child = chain(lambda state, ctx: {"value": ctx.step("reserve", world.take, "seat")}, name="child")

    async def node(state, ctx):
        async def book(name):
            await turn(name, order)
            return (await ctx.run(child, {}, **({"call_id": name} if named else {}))).id

        tries.append({name: await book(name) for name in order} if named else await in_lists(book, "abc"))
        await ctx.ask("Go on?")

    with boot() as web:
        run = web.submit(graph := chain(node), {})
    with boot(graph) as worker:
        worker.work(until_idle=True)
    order.reverse()
    with boot() as web:
        reply(web, web.get(run.id))
    with boot(graph) as worker:
        worker.work(until_idle=True)
        assert (worker.get(run.id).status, len(worker.runs(graph="child"))) == ("completed", 3)
    assert tries == [tries[0]] * 2 and len(world.done) == 3


def test_current_context_is_that_of_the_running_node(rt, world):
    def charge():
        return perdure.current_context().step("charge", world.take, "charge")

    def plain(state, ctx):
        return {"log": [perdure.current_context().run_id == ctx.run_id, charge(), ctx.ask("Go on?")]}

    async def without_ctx(state):
        async def helper():
            return await charge()

        return {"log": [*await asyncio.gather(helper()), await perdure.current_context().ask("And now?")]}

    assert perdure.current_context() is None
    assert finish(rt, rt.run(chain(plain, without_ctx), {})).state.log == [True, "charge 1", "ok", "charge 2", "ok"]
    assert (perdure.current_context(), world.done) == (None, ["charge 1", "charge 2"])


def test_current_context_is_a_childs_own_and_none_on_the_hosts_loop(workspace):
    async def inner(state):
        return {"value": perdure.current_context().run_id}

    async def outer(state, ctx):
        child = await ctx.run(chain(inner, name="child"), {})
        return {"log": [child.state.value == child.id, perdure.current_context() is ctx]}

    async def main():
        async with AsyncRuntime(workspace) as rt:
            assert (await rt.run(chain(outer), {})).state.log == [True, True]
            assert perdure.current_context() is None

    asyncio.run(main())


@pytest.mark.parametrize("call", ["step", "ask", "increment"])
def test_a_call_that_is_held_and_never_awaited_fails_the_node(rt, world, call):
    async def node(state, ctx):
        held = {
            "step": lambda: ctx.step("pay", world.do, "pay"),
            "ask": lambda: ctx.ask("Sure?"),
            "increment": lambda: ctx.store.increment(("stats",), "visits"),
        }[call]()
        calls.append(held)
        await ctx.step("mail", world.do, "mail")

    calls = []
    failed = failure(rt.run, chain(node), {})
    assert isinstance(failed.__cause__, GraphError) and "await" in str(failed) and "pay" not in world.done
    calls[0].close()  # or Python warns of it during some later test


def test_a_call_may_be_awaited_after_another_and_after_a_wait(rt, world):
    async def node(state, ctx):
        later = ctx.step("pay", world.do, "pay")
        return {"log": [await ctx.step("mail", world.do, "mail"), await ctx.ask("Go on?"), await later]}

    assert (finish(rt, rt.run(chain(node), {})).state.log, world.done) == (["mail", "ok", "pay"], ["mail", "pay"])


def test_a_call_that_is_held_while_its_node_waits_causes_no_warning(boot, world):
    async def node(state, ctx):
        later = ctx.step("pay", world.do, "pay")
        return {"log": [await ctx.ask("Go on?"), await later]}

    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        with boot() as rt:
            assert finish(rt, rt.run(chain(node), {})).state.log == ["ok", "pay"]
        gc.collect()
    assert [str(warning.message) for warning in caught] == []


def test_a_host_may_start_its_tasks_eagerly(workspace, world):
    graph, tries = booking(world, order := list("bca"), in_lists)

    async def main():
        asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))  # from 3.12
        async with AsyncRuntime(workspace) as rt:
            run = await rt.run(graph, {}, thread="t")
            order.reverse()
            assert (await rt.answer(question(run).id, "ok")).status == "completed"

    asyncio.run(main())
    assert tries == [tries[0]] * 2 and len(world.done) == 3
