import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from multiprocessing.pool import ThreadPool
from unittest.mock import patch

import pytest

from perdure import (
    START,
    Agent,
    Graph,
    GraphError,
    InvalidInput,
    Limits,
    NotStorable,
    Outcome,
    ReplayMismatch,
    Retry,
    Runtime,
    ThreadBusy,
    current_step,
    step,
    workflow,
)
from perdure.testing import ScriptedModel, call
from perdure_graph.definition import undos
from perdure_graph.engine.catalog import Catalog
from tests.support import State, chain, eventually, failure, wired

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


class Shop:
    """`do(name)` has an undo. `log` has each effect, and each undo with a minus."""

    def __init__(self, **options):
        self.log, self.keys, self.broken = [], [], set()

        def undo(name, result):
            assert result == name.upper()
            self.raise_if_broken(f"-{name}")
            self.log.append(f"-{name}")

        @step(undo=undo, **options)
        async def do(name: str, seconds: float = 0) -> str:
            self.keys.append(current_step().key)
            await asyncio.sleep(seconds)
            self.raise_if_broken(name)
            self.log.append(name)
            return name.upper()

        @step
        async def ship():
            self.raise_if_broken("ship")
            self.log.append("ship")

        self.do, self.ship = do, ship

    def raise_if_broken(self, name):
        if name in self.broken:
            raise ConnectionError(f"{name} is down")

    def flow(self, *names, wait=False, name="flow", **options):
        @workflow(name=name, **options)
        async def flow(ctx):
            for each in names:
                await (self.do(each) if isinstance(each, str) else ctx.run(each, {}))
            if wait:
                await ctx.ask("Go on?")
            await self.ship()

        return flow


@pytest.fixture
def shop():
    return Shop()


class TestOnFailure:
    def test_the_steps_are_undone_newest_first_and_the_run_is_over(self, rt, shop):
        shop.broken = {"ship"}
        error = failure(rt.run, flow := shop.flow("a", "b", on_failure="undo"), {}, thread="t")
        assert shop.log == ["a", "b", "-b", "-a"] and isinstance(error.__cause__, ConnectionError)
        assert (error.run.undone, [each.step for each in error.run.unknown_outcomes]) == (["do", "do"], ["ship"])
        with pytest.raises(InvalidInput, match="undone"):
            rt.resume(error.run.id)
        assert rt.cancel(error.run.id, undo=True).status == "failed"
        shop.broken = set()
        assert (rt.run(flow, {}, thread="t").status, rt.verify()) == ("completed", [])

    def test_across_branches_and_children_after_pruning_and_a_restart(self, workspace, shop):
        async def left(state, ctx):
            await shop.do("a")
            await ctx.run(shop.flow("child", name="child"), {}, thread="named")

        async def right(state, ctx):
            await ctx.ask("Now?")
            await shop.do("b")

        async def last(state, ctx):
            await shop.do("c")
            await ctx.ask("Fail?")
            raise RuntimeError

        graph = Graph("graph", State, on_failure="undo")
        for node in (left, right, last):
            graph.add_node(node.__name__, node)
        for edge in ((START, "left"), (START, "right"), ("left", "last"), ("right", "last")):
            graph.add_edge(*edge)
        with Runtime(workspace) as rt:
            run = rt.answer(rt.run(graph, {}).questions[0].id, "yes")
            assert rt.prune(keep_last=1)
        with Runtime(workspace, [graph, shop.flow("child", name="child")]) as rt:
            failure(rt.answer, run.questions[0].id, "yes")
        assert shop.log == ["a", "child", "ship", "b", "c", "-c", "-b", "-child", "-a"]

    @pytest.mark.parametrize(("answer", "undone"), [(Outcome.done("B"), ["-b", "-a"]), (Outcome.retry(), ["-a"])])
    def test_a_step_that_raised_is_settled_first_even_if_it_was_caught(self, rt, shop, answer, undone):
        @workflow(on_failure="undo")
        async def flow():
            await shop.do("a")
            await asyncio.gather(shop.do("b"), return_exceptions=True)
            raise RuntimeError

        shop.broken = {"b"}
        run = rt.run(flow, {}, thread="t")
        (question,) = run.questions
        assert (run.status, shop.log, question.key) == ("waiting", ["a"], shop.keys[1])
        with pytest.raises(ThreadBusy):
            rt.run(flow, {}, thread="t")
        assert failure(rt.answer, question.id, answer).run.unknown_outcomes == []
        assert shop.log[1:] == undone

    @pytest.mark.parametrize(
        ("options", "asks"),
        [
            ({"retry": Retry(1, on=ConnectionError)}, False),
            ({"recover": lambda key: Outcome.retry()}, False),
            ({"retry": Retry(1)}, True),
            ({"idempotent": True}, True),
            ({"idempotent": True, "retry": Retry(1, on=ConnectionError)}, True),
        ],
    )
    def test_only_a_named_error_or_recover_spares_the_question(self, rt, options, asks):
        (shop := Shop(**options)).broken = {"b"}
        run = rt.wait(rt.submit(shop.flow("a", "b", on_failure="undo"), {}).id)
        assert (run.status, shop.log) == (("waiting", ["a"]) if asks else ("failed", ["a", "-a"]))

    @pytest.mark.parametrize(
        ("answer", "log", "undone"),
        [(Outcome.retry(), ["-b", "-a"], 2), (Outcome.done(), ["-a"], 2), (Outcome.failed("by hand"), ["-a"], 1)],
    )
    def test_an_undo_that_fails_stops_the_rest_and_asks(self, rt, shop, answer, log, undone):
        shop.broken = {"ship", "-b"}
        (question,) = rt.run(shop.flow("a", "b", on_failure="undo"), {}).questions
        assert shop.log == ["a", "b"] and "-b is down" in question.prompt
        shop.broken = set()
        run = failure(rt.answer, question.id, answer).run
        assert len(run.undone) == undone
        assert [each.key for each in run.unknown_outcomes if each.step == "do"] == shop.keys[undone:]
        assert shop.log[2:] == log

    def test_a_limit_or_a_childs_mismatch_undoes_nothing(self, rt, shop):
        @workflow
        async def changes(ctx):
            await shop.do(f"round {len(shop.log)}")
            await ctx.ask("Go on?")

        run = failure(rt.run, shop.flow("a", changes, on_failure="undo"), {}, limits=Limits(steps=1)).run
        run = rt.resume(run.id, limits=Limits(steps=9))
        assert "ReplayMismatch" in failure(rt.answer, run.questions[0].id, "yes").run.error
        assert shop.log == ["a", "round 1"]

    def test_a_child_that_undid_itself_is_started_anew_and_not_undone_twice(self, rt, shop):
        shop.broken = {"ship"}
        child = shop.flow("b", name="child", on_failure="undo")
        run = failure(rt.run, shop.flow("a", child, wait=True), {}).run
        shop.broken = set()
        assert rt.cancel(rt.resume(run.id).id, undo=True).undone == ["do"] * 3
        assert shop.log == ["a", "b", "-b", "b", "ship", "-b", "-a"]

    def test_a_fork_and_a_continued_workflow_leave_earlier_steps(self, rt, shop):
        @workflow(on_failure="undo")
        async def rounds(ctx, number: int = 0):
            await shop.do(f"n{number}")
            await ctx.run(shop.flow(f"child{number}"), {})
            if number:
                raise RuntimeError
            await ctx.continue_as_new({"number": 1})

        run = failure(rt.run, rounds, {}).run
        assert shop.log[3:] == (second := ["n1", "child1", "ship", "-child1", "-n1"])
        failure(rt.fork, rt.checkpoints(run.thread)[1].id)
        assert shop.log[8:] == second


class TestFork:
    @pytest.mark.parametrize("in_child", [False, True])
    def test_it_does_not_build_on_a_step_that_was_undone_since(self, rt, shop, in_child):
        async def charge(state, ctx):
            await (ctx.run(shop.flow("a"), {}) if in_child else shop.do("a"))

        async def confirm(state, ctx):
            await ctx.ask("Go on?")
            await (ctx.run(shop.flow("b"), {}) if in_child else shop.do("b"))

        run = rt.run(chain(charge, confirm), {})
        before, after = rt.checkpoints(run.thread)
        fork = rt.fork(after.id)
        rt.cancel(run.id, undo=True)
        stopped = failure(rt.answer, fork.questions[0].id, "yes").run
        assert f"builds on the step 'do' of run {run.id}, which was undone later" in stopped.error
        with pytest.raises(InvalidInput, match="builds on the step 'do', which was undone later"):
            rt.fork(after.id)
        rt.fork(before.id)
        assert [each for each in shop.log if each != "ship"] == ["a", "-a", "a"]

    @pytest.mark.parametrize("has_ended", [False, True])
    @pytest.mark.parametrize("undone_first", [False, True])
    def test_a_step_of_another_branch_is_undone_once(self, rt, has_ended, undone_first):
        made, undone = [], []

        @step(undo=lambda result: undone.append(result), idempotent=True)
        async def charge():
            made.append(key := current_step().key)
            while not (has_ended or "quick" in await nodes_done()):
                await asyncio.sleep(0.005)
            return key

        async def nodes_done():
            return [each.node for each in await asyncio.to_thread(rt.checkpoints, "t")]

        async def slow(state, ctx):
            await charge()
            await ctx.ask("Go on?")

        async def quick(state):
            while not made or (has_ended and not await asyncio.to_thread(rt.questions)):
                await asyncio.sleep(0.005)

        run = rt.run(wired("START>slow START>quick", slow=slow, quick=quick), {}, thread="t")
        if undone_first:
            rt.cancel(run.id, undo=True)
        fork = rt.fork(rt.checkpoints("t")[1].id)
        for each in (fork, run):
            rt.cancel(each.id, undo=True)
        assert (undone, len(set(made))) == (made, 2 if undone_first else 1)

    @pytest.mark.parametrize("way", ["done", "not done", "idempotent", "inside", "took no effect"])
    def test_a_step_in_doubt_is_undone_by_one_run(self, rt, way):
        made, undone, tries, broken = {}, [], [], []
        retry = Retry(1, on=LookupError) if way == "took no effect" else None

        @step(undo=lambda result: undone.append(result), idempotent=way == "idempotent", retry=retry)
        async def charge():
            tries.append(key := current_step().key)
            if len(tries) > 1 or way not in ("not done", "took no effect"):
                made[key] = True
            if len(tries) == 1:
                raise LookupError
            return key

        @step(idempotent=True)
        async def order():
            return await charge()

        async def pay(state, ctx):
            assert not broken
            await (order() if way == "inside" else charge())
            await ctx.ask("Go on?")

        def settled(run):
            for question in (each for each in run.questions if each.kind == "unknown_outcome"):
                return rt.answer(question.id, Outcome.done(question.key) if question.key in made else Outcome.retry())
            return run

        run = failure(rt.run, chain(pay), {}).run
        broken.append(True)  # so that the edit makes a checkpoint, and leaves the step as it is
        failure(rt.resume, run.id, update={"value": "edited"})
        broken.clear()
        fork = settled(rt.fork(rt.checkpoints(run.thread)[-1].id))
        assert [each.prompt for each in fork.questions] == ["Go on?"]
        settled(rt.resume(run.id))
        for each in (fork, run):
            assert rt.cancel(each.id, undo=True).status == "cancelled"
        assert (sorted(undone), len(made)) == (sorted(made), 2 if way in ("not done", "took no effect") else 1)


class TestReplace:
    @pytest.mark.parametrize(("options", "log"), [({"on_failure": "undo"}, ["a", "-a", "a"]), ({}, ["a", "a"])])
    def test_it_undoes_a_graph_that_undoes_on_failure(self, rt, shop, options, log):
        flow = shop.flow("a", wait=True, **options)
        old = rt.run(flow, {}, thread="t")
        new = rt.run(flow, {}, thread="t", on_busy="replace")
        assert (shop.log, rt.get(old.id).status, new.status) == (log, "cancelled", "waiting")

    def test_it_lets_an_undo_finish(self, rt, shop):
        flow, shop.broken = shop.flow("a", wait=True), {"-a"}
        old = rt.cancel(rt.run(flow, {}, thread="t").id, undo=True)
        new = rt.run(flow, {}, thread="t", on_busy="replace")
        assert (new.status, rt.questions()) == ("pending", old.questions)
        shop.broken = set()
        assert rt.answer(old.questions[0].id, Outcome.retry()).status == "cancelled"
        assert (rt.wait(new.id).status, shop.log) == ("waiting", ["a", "-a", "a"])


def test_a_cancel_from_a_process_without_the_code_closes_the_questions_at_once(rt, workspace, shop):
    @workflow
    async def parent(ctx):
        await ctx.start(shop.flow("a", wait=True, name="background"), {})
        await asyncio.gather(ctx.run(shop.flow(wait=True), {}), ctx.ask("And you?"))

    run = rt.run(parent, {})
    eventually(lambda: len(rt.runs(status="waiting")) == len(rt.questions()) == 3)
    with Runtime(workspace) as other:
        assert (other.cancel(run.id, undo=True).questions, other.questions(), shop.log) == ([], [], ["a"])
    assert (rt.wait(run.id).status, shop.log) == ("cancelled", ["a", "-a"])


class TestCtxUndo:
    def test_the_steps_and_the_undo_replay_and_later_steps_stand(self, rt, shop):
        @workflow
        def flow(ctx):
            ctx.step("do", shop.do, "a")
            ctx.undo()
            ctx.step("do", shop.do, "b")
            ctx.ask("Go on?")

        assert rt.answer(rt.run(flow, {}).questions[0].id, "yes").undone == ["do"]
        assert shop.log == ["a", "-a", "b"]

    def test_after_a_failure_the_task_starts_afresh_with_its_signals(self, rt, shop):
        @workflow(retry=Retry(2, delay=0))
        async def flow(ctx):
            try:
                await shop.do(await ctx.wait_for("order"))
                await shop.ship()
            except ConnectionError:
                await ctx.undo()
                raise

        shop.broken = {"ship"}
        rt.signal("t", "order", "a")
        run = failure(rt.run, flow, {}, thread="t").run
        shop.broken = set()
        assert rt.resume(run.id).status == "completed"
        assert shop.log == ["a", "-a", "a", "-a", "a", "ship"] and len(set(shop.keys)) == 3

    def test_it_waits_for_the_other_coroutines_and_cancels_their_children(self, rt, shop):
        async def two_steps():
            await shop.do("slow", 0.05)
            await shop.do("next")

        @workflow
        async def flow(ctx):
            try:
                await asyncio.gather(shop.ship(), two_steps(), ctx.run(shop.flow("child", wait=True, name="child"), {}))
            except ConnectionError:
                await ctx.undo()
                return "sorry"

        shop.broken = {"ship"}
        run = rt.run(flow, {})
        assert (run.output, rt.questions()) == ("sorry", [])
        assert sorted(shop.log[:3]) == ["child", "next", "slow"]
        assert shop.log[3:] == [f"-{name}" for name in reversed(shop.log[:3])]

    @pytest.mark.parametrize("goes_on", [True, False])
    def test_a_replay_that_does_not_come_to_it_relies_on_nothing(self, rt, shop, goes_on):
        @workflow
        async def flow(ctx):
            await shop.do("a")
            if shop.broken:  # which is not recorded
                await ctx.undo()
            if goes_on:
                await shop.ship()

        shop.broken = {"-a"}
        run = rt.run(flow, {})
        shop.broken = set()
        assert "ReplayMismatch" in failure(rt.answer, run.questions[0].id, Outcome.retry()).run.error
        assert (rt.resume(run.id).status, shop.log) == ("completed", ["a", "-a", "a", "ship"][: 3 + goes_on])


class TestCancel:
    def test_a_waiting_tree_is_undone_by_a_process_with_the_code(self, workspace, shop):
        flow = shop.flow("a", shop.flow("b", wait=True, name="child"))
        with Runtime(workspace, [flow]) as worker, Runtime(workspace) as other:
            run = worker.run(flow, {}, thread="t")
            following = worker.submit(flow, {}, thread="t")
            assert other.cancel(run.id, undo=True).status == "waiting"
            worker.work(until_idle=True)
            assert [each.status for each in other.runs(children=False)] == ["waiting", "cancelled"]
            assert other.questions() == other.get(following.id).questions
            assert (shop.log, other.verify()) == (["a", "b", "-b", "-a", "a", "b"], [])

    @pytest.mark.parametrize("as_child", [False, True])
    def test_a_step_under_way_finishes_and_is_undone_and_nothing_follows(self, workspace, shop, as_child):
        @workflow
        async def slow():
            await asyncio.gather(shop.do("a", 0.3), asyncio.sleep(60))

        flow = shop.flow(slow) if as_child else slow
        with Runtime(workspace) as owner, Runtime(workspace) as other:
            run = owner.submit(flow, {})
            owner.recover(wait=0)
            eventually(lambda: shop.keys)
            other.cancel(run.id, undo=True)
            assert (other.wait(run.id).status, shop.log) == ("cancelled", ["a", "-a"])

    def test_a_failed_run_and_a_child_can_be_undone(self, rt, shop):
        shop.broken = {"ship"}
        run = failure(rt.run, shop.flow("a"), {}).run
        assert (rt.cancel(run.id, undo=True).status, shop.log) == ("cancelled", ["a", "-a"])
        run = rt.run(shop.flow("b", shop.flow("c", wait=True, name="child")), {})
        assert rt.cancel(run.questions[0].run_id, undo=True).status == "cancelled"
        assert (rt.wait(run.id).status, shop.log[2:]) == ("failed", ["b", "c", "-c"])

    def test_a_plain_cancel_abandons_it_and_is_final(self, rt, shop):
        shop.broken = {"-b"}
        run = rt.cancel(rt.run(shop.flow("a", "b", wait=True), {}).id, undo=True)
        assert [each.step for each in rt.cancel(run.id).unknown_outcomes] == ["undo do"]
        with pytest.raises(InvalidInput, match="cancelled before"):
            rt.cancel(run.id, undo=True)
        assert (shop.log, rt.questions()) == (["a", "b"], [])

    def test_an_undo_that_a_child_began_is_not_repeated_on_a_guess(self, rt, shop):
        shop.broken = {"ship", "-b"}
        run = rt.run(shop.flow("a", shop.flow("b", name="child", on_failure="undo")), {})
        shop.broken = set()
        (question,) = rt.cancel(run.id, undo=True).questions
        assert (question.run_id, shop.log) == (run.id, ["a", "b"])
        assert (rt.answer(question.id, Outcome.done()).status, shop.log[2:]) == ("cancelled", ["-a"])

    def test_a_run_that_fails_just_then_is_undone_too(self, workspace, shop, monkeypatch):
        def fail_it_first(catalog, run_id):
            monkeypatch.setattr(Catalog, "root_of", root_of)
            failure(other.answer, run.questions[0].id, "yes")
            return root_of(catalog, run_id)

        shop.broken, flow, root_of = {"ship"}, shop.flow("a", wait=True), Catalog.root_of
        with Runtime(workspace) as rt, Runtime(workspace, [flow]) as other:
            run = rt.run(flow, {})
            monkeypatch.setattr(Catalog, "root_of", fail_it_first)
            assert (rt.cancel(run.id, undo=True).status, shop.log) == ("cancelled", ["a", "-a"])

    def test_an_undo_that_ends_after_a_plain_cancel_counts_as_undone(self, workspace):
        @step(undo=lambda: other.cancel(run.id))
        def charge(): ...

        @workflow
        def flow(ctx):
            charge()
            ctx.ask("Go on?")

        with Runtime(workspace) as rt, Runtime(workspace) as other:
            run = rt.run(flow, {})
            rt.cancel(run.id, undo=True)
            eventually(lambda: other.get(run.id).undone == ["charge"])

    def test_a_step_that_timed_out_is_waited_for(self, rt):
        @step(undo=lambda result: log.append(f"-{result}"), timeout=0.02, idempotent=False)
        def charge():
            released.wait()
            return "late"

        log, released = [], threading.Event()
        run = rt.run(workflow(name="flow")(lambda: charge()), {})
        threading.Timer(0.2, released.set).start()
        assert (rt.cancel(run.id, undo=True).status, log) == ("cancelled", ["-late"])


class TestWhatAnUndoIsGiven:
    def test_what_comes_from_deps_is_found_again_and_never_stored(self, workspace):
        class Bank:
            def __init__(self):
                self.api_key, self.log = "sk-a-secret-of-the-bank", []

            def refund(self, cents, ctx):
                self.log.append((cents, ctx.labels))

            @step(undo=refund)
            def charge(self, cents=5): ...

        @workflow
        def flow(ctx):
            ctx.deps["bank"].charge()
            ctx.ask("Go on?")

        with Runtime(workspace, deps={"bank": Bank()}) as rt:
            run = rt.run(flow, {}, labels={"tenant": "acme"})
        with Runtime(workspace, [flow], deps_for=lambda run: {"bank": bank}) as rt:
            bank = Bank()
            run = rt.cancel(run.id, undo=True)
        assert (run.status, bank.log) == ("cancelled", [(5, {"tenant": "acme"})])

    def test_a_step_is_not_made_if_its_undo_could_not_be(self, rt):
        made = []
        pay = step(name="pay", undo=lambda client: None)(lambda client: made.append(1))
        error = failure(rt.run, workflow(name="flow")(lambda: pay(threading.Lock())), {})
        assert isinstance(error.__cause__, NotStorable) and made == []

    def test_another_runs_closure_is_never_used(self, workspace):
        @workflow
        def flow(order: str, ctx):
            step(name="charge", undo=lambda: refunded.append(order))(lambda: None)()
            ctx.ask("Go on?")

        refunded = []
        with Runtime(workspace) as rt:
            first, _ = rt.run(flow, {"order": "A"}), rt.run(flow, {"order": "B"})
            run = rt.cancel(first.id, undo=True)
        assert refunded == [] and "finds no undo" in run.questions[0].prompt


def test_a_kill_inside_an_undo_asks_and_the_rest_go_on(app):
    program = app("""
    def refund(name):
        effect(f"-{name}")
        if name == "b":
            die_once()

    @step(undo=refund)
    def charge(name):
        effect(name)

    @workflow(on_failure="undo")
    def graph():
        for name in "abc":
            charge(name)
        raise RuntimeError

    def settle(rt, question):
        try:
            rt.answer(question, Outcome.done())
        except RunFailed as error:
            return error.run.undone
    """)
    program.killed("rt.run(graph, {})")
    (question,) = program("[question.id for question in rt.recover()[0].questions]")
    assert program(f"settle(rt, {question!r})") == ["charge"] * 3
    assert program.effects == ["a", "b", "c", "-c", "-b", "-a"]


class TestNoOtherUndoIsTaken:
    @staticmethod
    def cancelled_by(workspace, make, undo):
        """Whether the step `make` is undone by a process whose code has the step `undo`."""

        def flow_of(pay):
            return workflow(name="flow")(lambda ctx: [pay(5), ctx.ask("Go on?")])

        with Runtime(workspace) as rt:
            run = rt.run(flow_of(make), {})
        with Runtime(workspace, [flow_of(undo)]) as rt, patch.object(undos, "_of_modules", {}):
            is_missing = bool(rt.check())
            run = rt.cancel(run.id, undo=True)
        assert is_missing == any("finds no undo" in question.prompt for question in run.questions)
        return run.status == "cancelled"

    def test_not_that_of_another_vendor_from_one_factory(self, workspace):
        def vendor(name):
            return step(name="pay", undo=lambda cents: refunds.append((name, cents)))(lambda cents: None)

        refunds = []
        assert not self.cancelled_by(workspace, vendor("paypal"), vendor("stripe"))
        assert self.cancelled_by(workspace / "again", vendor("paypal"), vendor("paypal"))
        assert refunds == [("paypal", 5)]

    @pytest.mark.parametrize("form", ["default", "float", "function"])
    def test_not_one_that_holds_its_vendor_in_another_way(self, workspace, form):
        def vendor(name):
            fee, send = len(name) / 10, {"adyen": print, "stripe": repr}[name]
            forms = {"default": lambda to=name: None, "float": lambda: fee, "function": lambda: send}
            return step(name="pay", undo=forms[form])(lambda cents: None)

        assert not self.cancelled_by(workspace, vendor("adyen"), vendor("stripe"))
        assert self.cancelled_by(workspace / "again", vendor("stripe"), vendor("stripe"))

    def test_not_that_of_another_module(self, workspace):
        def module(name):
            exec(
                "pay = step(name='pay', undo=lambda: None)(lambda cents: None)",
                scope := {"__name__": name, "step": step},
            )
            return scope["pay"]

        assert not self.cancelled_by(workspace, module("flights"), module("hotels"))
        assert self.cancelled_by(workspace / "again", module("cars"), module("travel.cars"))

    def test_not_one_whose_parameter_was_renamed(self, workspace):
        old = step(name="pay", undo=lambda cents: None)(lambda cents: None)
        renamed = step(name="pay", undo=lambda amount=0: None)(lambda amount=0: None)
        extended = step(name="pay", undo=lambda cents, unit: None)(lambda cents, unit="eur": None)
        assert not self.cancelled_by(workspace, old, renamed)
        assert self.cancelled_by(workspace / "again", old, extended)


def test_a_step_keeps_its_undo_on_other_threads_and_under_a_decorator(rt):
    pay = step(name="pay", undo=lambda who: log.append(f"-{who}"))(lambda who: log.append(who))

    @wraps(pay)
    def logged(who):
        return pay(who)

    @workflow
    def flow(ctx):
        list(pool.map(pay, "ab"))
        (thread := threading.Thread(target=pay, args="c")).start()
        thread.join()
        ctx.step("logged", logged, "d")
        ctx.ask("Go on?")
        ctx.ask("Really?")

    log = []
    with ThreadPoolExecutor(2) as pool:
        run = rt.answer(rt.run(flow, {}).questions[0].id, "yes")
        pool.submit(pay, "outside").result()
    rt.cancel(run.id, undo=True)
    assert sorted(log) == [*(f"-{who}" for who in "abcd"), *"abcd", "outside"]


def test_a_step_inside_a_tool_or_another_step_is_undone(rt, shop):
    reserve = step(name="reserve", undo=lambda item: shop.log.append(f"-{item}"))(lambda item: shop.log.append(item))

    async def book() -> str:
        await asyncio.to_thread(reserve, "seat")
        return await shop.do("fare") + await shop.do("fare")

    @step(undo=lambda: shop.log.append("-all"))
    async def covered():
        await shop.do("part")

    @workflow
    async def flow(ctx):
        await ctx.run(Agent("clerk", ScriptedModel([call(book), "Booked."]), tools=[book]), "Book it")
        await ctx.step("outer", reserve.aio, "bag")
        await covered()
        await ctx.ask("Go on?")
        await ctx.ask("Sure?")

    run = rt.answer(rt.run(flow, {}).questions[0].id, "yes")
    assert rt.cancel(run.id, undo=True).status == "cancelled"
    assert shop.log == ["seat", "fare", "fare", "bag", "part", "-all", "-bag", "-fare", "-fare", "-seat"]


def test_a_step_inside_one_that_is_retried_takes_effect_once(rt, shop):
    faults = [KeyError()]

    @step(retry=Retry(delay=0))
    async def outer():
        assert [await shop.do("a"), await shop.do("a")] == ["A", "A"]
        if faults:
            raise faults.pop()

    @workflow
    async def flow(ctx):
        await outer()
        await ctx.undo()

    rt.run(flow, {})
    assert (shop.log, len(set(shop.keys))) == (["a", "a", "-a", "-a"], 2)


def test_steps_inside_a_step_have_keys_of_their_own_that_last_through_its_tries(rt):
    keys, faults = [], [KeyError()]
    charge = step(name="charge")(lambda item: keys.append(current_step().key))

    @step(idempotent=True, retry=Retry(delay=0))
    def outer():
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(charge, ["flight", "hotel"]))
        if faults:
            raise faults.pop()

    rt.run(workflow(name="flow")(lambda: outer()), {})
    assert keys[:2] == keys[2:] and keys[0] != keys[1]


def test_an_inner_step_is_looked_up_by_its_own_key_and_outlasts_an_outer_one_that_took_no_effect(rt):
    paid, refunded = {}, []

    def find(key, operation_id):
        return Outcome.done("receipt") if paid.get(key) == operation_id else Outcome.retry()

    @step(recover=find, undo=lambda result: refunded.append(result))
    def charge():
        paid[current_step().key] = "op"
        current_step().note_operation("op")
        raise KeyError

    @step(retry=Retry(1, on=KeyError), undo=lambda: refunded.append("all"))
    def bundle():
        charge()

    failure(rt.run, workflow(name="flow", on_failure="undo")(lambda: bundle()), {})
    assert refunded == ["receipt"]


class Vendor:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()

    def unbook(self):
        UNBOOKED.append(self.name)

    @step(undo=unbook)
    def book(self):
        pass


VENDORS, UNBOOKED = {"air": Vendor("air")}, []


@pytest.mark.parametrize(("names", "cents", "expected"), [("ab", 5, ["b", "air"]), ("ba", 5, []), ("ab", 9, ["b"])])
def test_a_live_argument_is_found_where_it_was_unless_another_is_there(workspace, names, cents, expected):
    pay = step(name="pay", undo=lambda fare: None)(lambda fare: None)

    @workflow
    def flow(ctx):
        VENDORS["air"].book()
        pay(ctx.deps["fare"])
        ctx.deps["spares"][1].book()
        ctx.ask("Go on?")

    first, second = ({"spares": [*map(Vendor, n)], "fare": {"cents": c}} for n, c in [("ab", 5), (names, cents)])
    UNBOOKED.clear()
    with Runtime(workspace, deps=first) as rt:
        run = rt.run(flow, {})
    with Runtime(workspace, [flow], deps=second) as rt:
        assert (bool(rt.cancel(run.id, undo=True).questions), UNBOOKED) == (len(expected) < 2, expected)


def test_an_undo_whose_loop_variable_has_moved_on_is_not_called(rt):
    refunds = []

    @workflow(on_failure="undo")
    def flow():
        for vendor in ("air", "inn"):
            step(name="book", undo=lambda: refunds.append(vendor))(lambda: None)()  # noqa: B023
        raise ValueError

    [question] = rt.run(flow, {}).questions
    assert (refunds, "made in a loop" in question.prompt) == (["inn"], True)


def test_a_call_id_that_was_undone_names_a_new_call(rt, shop):
    @workflow
    async def flow(ctx):
        await ctx.step("pay", shop.do, "a", call_id="trip")
        await ctx.undo()
        for _ in range(2):
            await ctx.step("pay", shop.do, "a", call_id="trip")
        await ctx.ask("Go on?")

    rt.answer(rt.run(flow, {}).questions[0].id, "yes")
    assert shop.log == ["a", "-a", "a"]


def test_a_deploy_that_adds_an_undo_before_recorded_steps_is_a_mismatch(workspace, shop):
    def flow_of(undoes):
        async def flow(ctx):
            await shop.do("hold")
            if undoes:
                await ctx.undo()
            await shop.do("ticket")
            await ctx.ask("Go on?")

        return workflow(flow)

    with Runtime(workspace) as rt:
        [question] = rt.run(flow_of(False), {}).questions
    with Runtime(workspace, [flow_of(True)]) as rt:
        assert len(rt.check(replay=True)) == 1
        run = failure(rt.answer, question.id, "yes").run
        assert "ctx.patched" in failure(rt.resume, run.id).run.error
    assert shop.log == ["hold", "ticket"]


def test_a_step_is_recorded_on_a_pool_that_outlives_the_run_and_under_a_plain_decorator(rt, shop):
    pay = step(name="pay")(lambda: shop.log.append("pay"))
    wrapped = step(wraps(shop.ship._fn)(lambda: shop.ship._fn()))

    @workflow
    async def inner(ctx):
        await wrapped()
        await ctx.ask("Go on?")

    with ThreadPool(1) as pool:
        run = rt.run(workflow(name="flow")(lambda ctx: [pool.apply(pay), ctx.run(inner, {}).id]), {})
        rt.answer(run.questions[0].id, "yes")
    assert shop.log == ["pay", "ship"]


def test_a_retry_for_any_error_does_not_repeat_a_lost_reply_of_a_step_with_an_undo(rt):
    shop = Shop(retry=Retry(delay=0))
    shop.broken.add("a")
    [question] = rt.run(shop.flow("a"), {}).questions
    assert (len(shop.keys), "raised ConnectionError" in question.prompt) == (1, True)


def test_a_mistyped_parameter_is_refused_though_it_has_a_default():
    with pytest.raises(GraphError, match="has `cents`"):
        step(name="pay", undo=lambda cent=0: None)(lambda cents: None)


def test_a_subclass_overrides_an_undo(rt):
    log = []

    class Bank:
        def refund(self, cents):
            log.append("base")

        @step(undo=refund)
        def pay(self, cents):
            pass

    class Other(Bank):
        def refund(self, cents):
            log.append("other")

    with Runtime(rt.workspace, deps={"bank": Other()}) as own:
        own.run(workflow(name="flow")(lambda ctx: [ctx.deps["bank"].pay(5), ctx.undo()]), {})
    assert log == ["other"]


def test_a_late_result_is_undone_before_the_steps_that_ended_earlier(rt):
    log, go = [], threading.Event()
    slow = step(name="slow", timeout=0.01, undo=lambda: log.append("-slow"))(lambda: go.wait(10))
    quick = step(name="quick", undo=lambda: log.append("-quick"))(lambda: None)

    @workflow
    async def flow(ctx):
        await asyncio.gather(slow.aio(), quick.aio())
        await ctx.undo()

    run = rt.run(flow, {})
    go.set()
    eventually(lambda: not rt.questions())
    assert (rt.wait(run.id).status, log) == ("completed", ["-slow", "-quick"])


def test_errors_that_gather_collected_are_replayed_after_a_later_step_has_failed(rt, shop):
    @step(retry=Retry(1, on=ConnectionError))
    async def optional(name: str):
        shop.raise_if_broken(name)

    async def extra():
        await optional("gift")
        await shop.do("wrap")

    @workflow
    async def flow():
        await asyncio.gather(extra(), optional("card"), return_exceptions=True)
        await optional("send")

    shop.broken |= {"gift", "send"}
    failed = failure(rt.run, flow, {}).run
    shop.broken.clear()
    assert (rt.resume(failed.id).status, shop.log) == ("completed", [])


def test_a_step_that_a_coroutine_makes_during_an_undo_is_undone_next(rt, shop):
    undoing, made = asyncio.Event(), asyncio.Event()

    async def release():
        undoing.set()
        await made.wait()

    @step(undo=release)
    async def reserve(): ...

    async def meanwhile():
        await undoing.wait()
        await shop.do("late")
        made.set()

    @workflow
    async def flow(ctx):
        await shop.do("a"), await reserve()
        await asyncio.gather(meanwhile(), ctx.undo())

    assert (rt.run(flow, {}).status, shop.log) == ("completed", ["a", "late", "-late", "-a"])


def test_a_child_that_could_be_resumed_is_not_once_its_parent_has_undone_it(rt, shop):
    faults = [ReplayMismatch("The code changed.")]

    @workflow
    async def child():
        await shop.do("a")
        if faults:
            raise faults.pop()

    @workflow
    async def flow(ctx):
        try:
            await ctx.run(child, {})
        except Exception:
            await ctx.undo()
            raise

    assert (rt.resume(failure(rt.run, flow, {}).run.id).status, shop.log) == ("completed", ["a", "-a", "a"])
