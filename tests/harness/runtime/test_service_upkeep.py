"""Labels, schedules and notices, together with backups, pruning, upgrades, erasure and a process's end."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, field_validator

from perdure import Runtime, ThreadBusy
from perdure.testing import Clock
from perdure_graph.engine.engine import Engine
from tests.support import chain, eventually, stored

from .test_erasing import GONE, places_of

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)

ACME, HOURLY = {"tenant": "acme"}, "0 * * * *"


def hour(number):
    return datetime(2027, 3, 1, number, tzinfo=UTC)


@pytest.fixture
def clock():
    return Clock(hour(0))


async def asks(state, ctx):
    answer = await ctx.ask("Refund the teapot?", timeout=3600)
    return {"log": [answer, ctx.labels, ctx.context, ctx.scheduled_at]}


def work_an_hour_later(rt, clock):
    clock.advance(3600)
    rt.work(until_idle=True)


class TestBackup:
    def test_it_has_the_labels_the_index_and_the_unsent_notices(self, workspace, tmp_path, clock):
        graph, told = chain(asks), []
        Runtime(workspace, notify=told.append).close()
        with Runtime(workspace, clock=clock) as rt:
            run = rt.run(graph, {}, labels=ACME, context="fr")
            rt.cancel(rt.run(graph, {}).id)
            rt.backup(tmp_path / "backup")
        clock.advance(1800)
        with Runtime(tmp_path / "backup", [graph], clock=clock, notify=told.append) as rt:
            assert [each.id for each in rt.runs(labels=ACME)] == [run.id]
            assert rt.questions(labels=ACME) == rt.questions(text="teap") == run.questions
            clock.advance(1800)
        assert sorted(notice.kind for notice in told if notice.run.id == run.id) == ["asked", "expired"]

    @pytest.mark.parametrize("ticks_since", [1, 3])
    def test_a_tick_that_the_original_may_have_fired_asks_before_its_effect(
        self, workspace, tmp_path, clock, ticks_since
    ):
        paid = []
        graph = chain(lambda state, ctx: ctx.step("pay", paid.append, ctx.scheduled_at.hour))
        with Runtime(workspace, [graph], clock=clock) as rt:
            rt.schedule("pay", graph, {}, cron=HOURLY)
            rt.backup(tmp_path / "backup")
            for _ in range(ticks_since):
                work_an_hour_later(rt, clock)
        with Runtime(tmp_path / "backup", [graph], clock=clock) as rt:
            rt.schedule("pay", graph, {}, cron=HOURLY, overlap="allow")  # as a boot does
            rt.work(until_idle=True)
            assert [question.kind for question in rt.questions()] == ["unknown_outcome"]
            work_an_hour_later(rt, clock)
        assert paid == list(range(1, ticks_since + 2))


def test_a_pruned_run_of_a_schedule_keeps_whom_and_when_it_is_for(workspace, clock):
    graph = chain(lambda state: {}, lambda state: {}, asks)
    with Runtime(workspace, [graph], clock=clock) as rt:
        rt.schedule("job", graph, {}, cron=HOURLY, labels=ACME, context="fr")
        work_an_hour_later(rt, clock)
        assert rt.prune(keep_last=1)
    with Runtime(workspace, [graph], clock=clock) as rt:
        [question] = rt.questions(labels=ACME, text="teapot")
        assert rt.answer(question.id, "yes").state.log == ["yes", ACME, "fr", hour(1)]


class TestScheduledCode:
    @pytest.mark.parametrize("schedules_again", [False, True])
    def test_the_graph_is_upgraded_between_ticks(self, workspace, clock, schedules_again):
        class Old(BaseModel):
            dollars: int

        class New(BaseModel):
            cents: int

        seen = []
        old = chain(lambda state: seen.append(state.dollars), state=Old)
        new = chain(lambda state: {}, lambda state: seen.append(state.cents), state=New, version=2)
        new.add_migration(1, lambda state: {"cents": state["dollars"] * 100})
        with Runtime(workspace, [old], clock=clock) as rt:
            rt.schedule("job", old, {"dollars": 5}, cron=HOURLY)
            work_an_hour_later(rt, clock)
        with Runtime(workspace, [new], clock=clock) as rt:
            if schedules_again:
                rt.schedule("job", new, {"cents": 500}, cron=HOURLY)
            work_an_hour_later(rt, clock)
            assert ([run.error for run in rt.runs()], seen) == ([None, None], [5, 500])

    def test_graphs_of_one_name_each_keep_their_own_schedule(self, workspace, clock):
        def graph_for(tenant):
            return chain(lambda state: seen.append(tenant))

        seen = []
        with Runtime(workspace, clock=clock) as rt:
            for tenant in "ab":
                rt.schedule(tenant, graph_for(tenant), {}, cron=HOURLY)
            for _ in range(3):
                work_an_hour_later(rt, clock)
        assert sorted(seen) == list("aaabbb")

    def test_each_tick_has_its_own_defaults(self, workspace, clock):
        class Job(BaseModel):
            id: UUID = Field(default_factory=uuid4)

        with Runtime(workspace, clock=clock) as rt:
            rt.schedule("job", chain(lambda state: {}, state=Job), {}, cron=HOURLY)
            for _ in range(2):
                work_an_hour_later(rt, clock)
            assert len({run.state.id for run in rt.runs()}) == 2

    def test_more_schedules_than_one_commit_takes_all_fire(self, workspace, clock):
        graph = chain(lambda state: {})
        with Runtime(workspace, [graph], clock=clock) as rt:
            for number in range(110):
                rt.schedule(f"job {number}", graph, {}, cron=HOURLY)
            work_an_hour_later(rt, clock)
            assert sorted(run.id for run in rt.runs()) == sorted(each.last_run_id for each in rt.schedules())


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0, "it is odd"
        return number


class TestRejectedAnswer:
    @pytest.fixture
    def graph(self):
        return chain(lambda state, ctx: {"value": ctx.ask("How many teapots?", Even, timeout=3600).number})

    def reject(self, workspace, graph, clock):
        """Only a process with the code can tell that this answer is wrong."""
        with Runtime(workspace, clock=clock) as rt:
            [question] = rt.run(graph, {}, labels=ACME).questions
        with Runtime(workspace, clock=clock) as rt:
            rt.answer(question.id, {"number": 1})
            assert rt.count_questions(labels=ACME) == 0

    @pytest.mark.parametrize("is_answered", [False, True])
    def test_the_question_is_found_and_told_of_again_and_expires_once(self, workspace, graph, clock, is_answered):
        told = []
        with Runtime(workspace, clock=clock, notify=told.append) as listener:
            self.reject(workspace, graph, clock)
            eventually(lambda: told)
            with Runtime(workspace, [graph], clock=clock) as rt:
                rt.recover()
                [question] = rt.questions(labels=ACME, text="teapots")
                assert listener.count_questions(labels=ACME) == 1
                eventually(lambda: len(told) == 2)
                if is_answered:
                    rt.answer(question.id, {"number": 2})
            clock.advance(3600)
        assert [notice.kind for notice in told] == ["asked", "asked", "expired"][: 3 - is_answered]
        assert told[1].question == question and len({notice.id for notice in told}) == len(told)

    def test_one_that_is_rejected_after_the_deadline_has_expired(self, workspace, graph, clock):
        told = []
        Runtime(workspace, notify=told.append).close()
        self.reject(workspace, graph, clock)
        clock.advance(3600)
        with Runtime(workspace, [graph], clock=clock, notify=told.append) as rt:
            rt.recover()
        assert sorted(notice.kind for notice in told if notice.kind != "asked") == ["expired", "failed"]


class TestNotifyCallsTheRuntime:
    def test_a_question_that_it_finds_answered_is_not_sent_for_ever(self, workspace):
        def notify(notice):
            is_answered.wait()
            rt.answer(notice.question.id, "by the rule")

        is_answered = threading.Event()
        with Runtime(workspace, notify=notify) as rt:
            rt.answer(rt.run(chain(asks), {}).questions[0].id, "by a person")
            is_answered.set()
            eventually(lambda: stored(workspace, "SELECT count(*) FROM notices") == [(0,)])

    def test_it_may_run_a_graph_and_erase_the_user(self, workspace):
        def notify(notice):
            rt.run(chain(lambda state: {}, name="audit"), {"value": notice.kind})
            rt.erase(labels=notice.run.labels)

        with Runtime(workspace, notify=notify) as rt:
            rt.submit(chain(asks), {}, labels=ACME)
            rt.recover(wait=0)
            eventually(lambda: [run.graph for run in rt.runs()] == ["audit"])
        assert stored(workspace, "SELECT count(*) FROM notices") == [(0,)]


class TestErasingInARace:
    def test_submits_that_race_with_it_go_whole_or_stay_whole(self, workspace, database_kind):
        def submit(number):
            for n in range(12):
                rt.submit(graph, {"value": GONE}, thread=f"t{n % 3}", key=f"{number} {n}", labels={"user": GONE})

        graph = chain(lambda state: {})
        with Runtime(workspace) as rt, Runtime(workspace) as other, ThreadPoolExecutor() as pool:
            submitting = [pool.submit(submit, number) for number in range(2)]
            while not all(each.done() for each in submitting):
                with suppress(ThreadBusy):
                    other.erase(labels={"user": GONE})
            assert [each.result() for each in submitting] == [None, None]
            rt.work(until_idle=True)
            # An erasure that gave up, since runs kept coming, may have cancelled some and not deleted them.
            assert {run.status for run in rt.runs()} <= {"completed", "cancelled"} and rt.verify() == []
            rt.erase(labels={"user": GONE})
            assert places_of(GONE, workspace, database_kind) == []

    def test_a_run_that_goes_just_after_its_claim_is_no_error(self, rt, workspace, monkeypatch, caplog):
        async def erase_first(engine, *args):
            await asyncio.to_thread(other.erase, labels=ACME)
            return await execute(engine, *args)

        execute, run = Engine.execute_claimed, rt.run(chain(asks), {}, labels=ACME)
        monkeypatch.setattr(Engine, "execute_claimed", erase_first)
        with Runtime(workspace) as other:
            other.answer(run.questions[0].id, "yes")
            rt.work(until_idle=True)
        assert (rt.runs(), caplog.text) == ([], "")

    def test_a_worker_in_another_process_leaves_nothing_behind(self, app, rt, workspace, database_kind, tmp_path):
        program = app("""
        def slowly(text):
            effect("began")
            until("erased")
            return effect(text)

        def node(state, ctx):
            ctx.store.put(("memories",), "note", ctx.step("slowly", slowly, state.value))
            ctx.run(child, {"value": state.value}, thread="notes")

        graph, child = one_node(node), one_node(lambda state: {}, name="child")
        """)
        program(f"[rt.submit(graph, {{'value': {GONE!r}}}, labels={{'user': {GONE!r}}}).id for _ in range(4)]")
        worker = program.start("rt.work(2, until_idle=True)")
        eventually(lambda: len(program.effects) == 2)
        assert rt.erase(labels={"user": GONE}, namespace=("memories",)) == 4
        (tmp_path / "erased").touch()
        program.result(worker)
        assert program.effects.count("began") == 2
        assert (rt.runs(), rt.verify(), places_of(GONE, workspace, database_kind)) == ([], [], [])


class TestDepsAtTheEnd:
    @pytest.mark.parametrize("where", ["entering", "leaving"])
    def test_a_kill_repeats_no_step(self, app, where):
        source = f"""
        def deps_for(run):
            die_once() if {where == "entering"} else effect("entered")
            yield "bank"
            die_once()

        def pay(state, ctx):
            return {{"value": ctx.step("pay", effect, f"paid by {{ctx.deps}}")}}

        graph = one_node(pay)
        """
        program = app(source, runtime="Runtime('workspace', [graph], deps_for=deps_for)")
        program.killed("rt.run(graph, {})")
        assert program("[run.state.value for run in rt.recover()]") == ["paid by bank"]
        assert program.effects.count("paid by bank") == 1

    def test_one_that_kills_every_process_meets_the_crash_limit(self, app):
        source = "graph = one_node(lambda state: {})\ndef deps_for(run):\n    os.kill(os.getpid(), signal.SIGKILL)"
        program = app(source, runtime="Runtime('workspace', [graph], deps_for=deps_for, max_crashes=3)")
        program.killed("rt.run(graph, {})")
        for _ in range(2):
            program.killed("rt.recover()")
        assert program("[run.error for run in rt.recover()]")[0].startswith("CrashLimit")

    @pytest.mark.parametrize("where", ["entering", "leaving"])
    @pytest.mark.parametrize("form", ["plain", "async"])
    def test_a_close_leaves_the_run_to_the_next_runtime(self, workspace, where, form):
        def plain(run):
            pause("entering")
            try:
                yield
            finally:
                pause("leaving")
                left.set()

        def pause(here):
            if here == where:
                reached.set()
                closed.wait()

        async def slow(run):
            try:
                await asyncio.to_thread(pause, "entering")
                yield
                await asyncio.to_thread(pause, "leaving")
            finally:
                left.set()

        reached, closed, left, paid = threading.Event(), threading.Event(), threading.Event(), []
        graph = chain(lambda state, ctx: ctx.step("pay", paid.append, 1))
        with Runtime(workspace, deps_for=plain if form == "plain" else slow, grace=0) as rt:
            run = rt.submit(graph, {})
            rt.recover(wait=0)
            assert reached.wait(60)
        closed.set()
        assert left.wait(60)
        with Runtime(workspace, [graph]) as rt:
            rt.recover()
            assert (rt.get(run.id).status, paid) == ("completed", [1])

    def test_one_that_ignores_a_cancel_while_it_is_entered_is_still_left(self, workspace):
        async def deps_for(run):
            with suppress(asyncio.CancelledError):
                reached.set()
                await asyncio.sleep(60)
            yield
            left.set()

        reached, left = threading.Event(), threading.Event()
        with Runtime(workspace, deps_for=deps_for) as rt:
            run = rt.submit(chain(lambda state: {}), {})
            rt.recover(wait=0)
            assert reached.wait(60)
            rt.cancel(run.id)
            assert left.wait(60)
