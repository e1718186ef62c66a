import asyncio
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from perdure import InvalidInput, Runtime
from perdure.testing import Clock
from perdure_graph.engine import Engine
from tests.support import State, chain, eventually, stored

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.fixture
def clock():
    return Clock(utc("2027-03-01 00:00:30"))


@pytest.fixture
def rt(workspace, clock):
    with Runtime(workspace, clock=clock, grace=0.5) as runtime:
        yield runtime


def noting(order):
    return chain(lambda state: order.append(state.value))


class TestSubmit:
    def test_nothing_starts_a_run_before_its_time_and_its_thread_keeps_its_order(self, rt, clock):
        graph = noting(order := [])
        rt.submit(graph, {"value": "first"}, thread="t")
        later = rt.submit(graph, {"value": "later"}, thread="t", at=timedelta(hours=1))
        rt.submit(graph, {"value": "behind"}, thread="t", priority=9)
        rt.submit(graph, {"value": "past"}, at=utc("2020-01-01"), priority=-1)
        rt.work(until_idle=True)
        rt.recover()
        assert (rt.resume(later.id).status, later.wake_at) == ("pending", utc("2027-03-01 01:00:30"))
        with pytest.raises(TimeoutError):
            rt.wait(later.id, timeout=0.05)
        assert rt.run(graph, {"value": "last"}, thread="t", on_busy="queue").status == "pending"
        assert sorted(order) == ["first", "past"]
        clock.advance(3600)
        rt.work(until_idle=True)
        assert (order[2:], rt.verify()) == (["later", "behind", "last"], [])

    @pytest.mark.parametrize("per", [None, {"tenant": 1}])
    def test_a_higher_priority_goes_first(self, rt, per):
        graph = noting(order := [])
        for value, priority in enumerate([0, -1, 5, 0, 5]):
            rt.submit(graph, {"value": value}, priority=priority, labels={"tenant": "acme"})
        rt.work(1, until_idle=True, per=per)
        assert order == [2, 4, 0, 3, 1]

    def test_a_bad_time_or_priority_changes_nothing(self, rt, clock):
        for bad in ({"at": 60}, {"at": "noon"}, {"at": clock() * 1000}, {"priority": 1.5}, {"priority": 1001}):
            with pytest.raises(InvalidInput, match=next(iter(bad))):
                rt.submit(noting([]), {}, **bad)
        assert rt.runs() == []


class TestCaps:
    def test_values_and_unlabelled_runs_take_turns(self, rt):
        graph = noting(order := [])
        for tenant in ["a"] * 4 + ["b"] * 2 + [None, "c"]:
            rt.submit(graph, {"value": tenant}, labels=tenant and {"tenant": tenant})
        rt.work(1, until_idle=True, per={"tenant": 2})
        assert order[:3] == ["a", "b", "c"] and Counter(order) == {"a": 4, "b": 2, "c": 1, None: 1}

    def test_the_caps_hold_across_workers_and_are_reached(self, workspace):
        async def works(state, ctx):
            with lock:
                at_once.update(ctx.labels.values())
                most.update(at_once - most)
            while most["big"] < 3:
                await asyncio.sleep(0.005)
            await asyncio.sleep(0.005)
            with lock:
                at_once.subtract(ctx.labels.values())

        graph, lock, at_once, most = chain(works), threading.Lock(), Counter(), Counter()
        with Runtime(workspace, [graph]) as one, Runtime(workspace, [graph]) as two:
            for n in range(30):
                one.submit(graph, {}, labels={"tenant": "big", "user": f"u{n % 5}"})
                one.submit(graph, {}, labels={"tenant": "small", "user": "solo"})
            options = {"until_idle": True, "per": {"tenant": 3, "user": 1}}
            workers = [threading.Thread(target=rt.work, kwargs=options) for rt in (one, two)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            assert len(one.runs(status="completed")) == 60
        assert most == {"big": 3, "small": 1, "solo": 1} | {f"u{n}": 1 for n in range(5)}

    def test_a_user_at_their_cap_holds_up_no_other_of_the_tenant(self, rt):
        async def works(state, ctx):
            started.append(ctx.labels["user"])
            while "other" not in started:
                await asyncio.sleep(0.005)

        graph, started = chain(works), []
        rt.submit(graph, {}, labels={"tenant": "a", "user": "asleep"}, at=timedelta(days=1))
        for user in ("busy", "busy", "busy", "other"):
            rt.submit(graph, {}, labels={"tenant": "a", "user": user})
        rt.work(until_idle=True, per={"tenant": 3, "user": 1})
        assert sorted(started[:2]) == ["busy", "other"] and started[2:] == ["busy", "busy"]

    def test_a_dead_workers_runs_give_their_places_back(self, app):
        program = app("def node(state):\n    die_once()\ngraph = one_node(node)")
        program("[rt.submit(graph, {}, labels={'tenant': 'a'}).id for _ in range(3)]")
        program.killed("rt.work(per={'tenant': 1})")
        statuses = program("[rt.work(until_idle=True, per={'tenant': 1}), [run.status for run in rt.runs()]][1]")
        assert statuses == ["completed"] * 3

    def test_bad_caps_are_refused(self, rt):
        for per in ("tenant", {"tenant": 0}, {"tenant": "2"}, {1: 1}):
            with pytest.raises(InvalidInput):
                rt.work(until_idle=True, per=per)


def ticking(ticks):
    return chain(lambda state, ctx: ticks.append(ctx.scheduled_at))


class TestSchedules:
    def test_a_tick_starts_a_run_with_what_was_scheduled(self, rt, clock):
        async def nightly(state, ctx):
            return {"log": (await ctx.run(child, {"value": state.value})).state.log}

        child = chain(lambda s, ctx: {"log": [s.value, ctx.labels, ctx.context, ctx.scheduled_at]}, name="child")
        options = {"cron": "@daily", "tz": "Asia/Tokyo", "labels": {"tenant": "acme"}, "context": "fr"}
        schedule = rt.schedule("nightly", chain(nightly), {"value": 1}, **options)
        assert (schedule.next_at, schedule.input, rt.schedules()) == (utc("2027-03-01 15:00"), {"value": 1}, [schedule])
        rt.work(until_idle=True)
        assert rt.runs() == []
        clock.advance(timedelta(hours=15))
        rt.work(until_idle=True)
        run = rt.get(rt.schedules()[0].last_run_id)
        assert run.state.log == [1, {"tenant": "acme"}, "fr", utc("2027-03-01 15:00")]
        assert (rt.unschedule("nightly"), rt.unschedule("nightly"), rt.schedules()) == (True, False, [])

    def test_missed_ticks_give_one_run_even_though_the_boot_schedules_again(self, rt, clock):
        rt.schedule("job", graph := ticking(ticks := []), {}, cron="* * * * * *")
        clock.advance(timedelta(days=400, seconds=0.5))
        rt.schedule("job", graph, {}, cron="* * * * * *")
        rt.work(until_idle=True)
        assert ticks == [utc("2027-03-01 00:00:30") + timedelta(days=400)]

    @pytest.mark.parametrize(
        ("start", "cron", "expected"),
        [
            ("2027-03-27 23:45", "30 2 * * *", ["01:00"]),
            ("2027-03-27 23:45", "*/30 * * * *", ["00:00", "00:30", "01:00", "01:30", "02:00", "02:30"]),
            ("2027-10-30 23:45", "30 2 * * *", ["00:30"]),
            ("2027-10-30 23:45", "*/30 * * * *", ["00:00", "00:30", "02:00", "02:30"]),
        ],
    )
    def test_a_skipped_time_fires_after_the_gap_and_a_repeated_one_once(self, workspace, start, cron, expected):
        with Runtime(workspace, clock=(clock := Clock(utc(start)))) as rt:
            rt.schedule("job", ticking(ticks := []), {}, cron=cron, tz="Europe/Berlin")
            for _ in range(12):
                clock.advance(15 * 60)
                rt.work(until_idle=True)
        assert [f"{tick:%H:%M}" for tick in ticks] == expected

    @pytest.mark.parametrize(("overlap", "runs", "skipped"), [("skip", 1, 2), ("allow", 3, 0)])
    def test_a_tick_that_finds_the_last_run_unfinished(self, rt, clock, caplog, overlap, runs, skipped):
        rt.schedule("job", chain(lambda state, ctx: ctx.ask("Go on?")), {}, cron="* * * * *", overlap=overlap)
        for _ in range(3):
            clock.advance(60)
            rt.work(until_idle=True)
        assert (len(rt.runs()), rt.schedules()[0].skipped, caplog.text.count("skipped its")) == (runs, skipped, skipped)

    def test_a_worker_that_is_running_finds_a_new_schedule(self, rt, clock):
        worker = threading.Thread(target=rt.work)
        worker.start()
        rt.schedule("job", ticking(ticks := []), {}, cron="* * * * *")
        clock.advance(60)
        assert eventually(lambda: ticks) == [utc("2027-03-01 00:01")]
        rt.close()
        worker.join()

    def test_a_bad_one_leaves_the_old_in_place(self, rt):
        old = rt.schedule("job", graph := ticking([]), {}, cron="0 0 * * *")
        for given, bad, why in (
            ({}, {"cron": "61 * * * *"}, "bad minute"),
            ({}, {"cron": "nightly"}, "no cron line"),
            ({}, {"cron": "0 0 30 2 *"}, "bad day"),
            ({}, {"tz": "Europe/Pariss"}, "Europe/Paris'"),
            ({}, {"tz": "../etc/passwd"}, "no time zone"),
            ({}, {"tz": "Europe"}, "no time zone"),
            ({}, {"overlap": "queue"}, "overlap"),
            ({"total": "many"}, {}, "total"),
        ):
            with pytest.raises(InvalidInput, match=why):
                rt.schedule("job", graph, given, **{"cron": "1 1 * * *"} | bad)
        assert rt.schedules() == [old]

    def test_a_tick_that_is_due_outlasts_a_change_of_the_line(self, rt, clock):
        rt.schedule("job", graph := ticking(ticks := []), {}, cron="0 0 1 * *")
        clock.advance(timedelta(days=31))
        rt.schedule("job", graph, {}, cron="@monthly", tz="Etc/UTC")
        rt.work(until_idle=True)
        assert ticks == [utc("2027-04-01")]

    def test_one_user_cannot_replace_anothers(self, rt):
        old = rt.schedule("job", graph := ticking([]), {}, cron="@daily", labels={"tenant": "acme"})
        for labels in ({"tenant": "globex"}, None):
            with pytest.raises(InvalidInput, match="other labels"):
                rt.schedule("job", graph, {}, cron="@daily", labels=labels)
        assert rt.schedules() == [old]

    def test_an_input_that_no_longer_fits_is_reported_and_its_tick_runs_once_it_is_mended(self, workspace, clock):
        class Stricter(State):
            plan: str

        graph = chain(lambda state, ctx: ticks.append((state.plan, ctx.scheduled_at)), state=Stricter)
        with Runtime(workspace, clock=clock) as rt:
            rt.schedule("job", ticking(ticks := []), {}, cron="@hourly")
        with Runtime(workspace, [graph], clock=clock) as rt:
            assert "schedule 'job'" in str(*rt.check())
            clock.advance(3600)
            rt.work(until_idle=True)
            rt.schedule("job", graph, {"plan": "gold"}, cron="@hourly")
            assert rt.check() == rt.verify() == []
            rt.work(until_idle=True)
        assert ticks == [("gold", utc("2027-03-01 01:00"))]

    def test_an_altered_one_starts_nothing_and_is_reported(self, rt, clock, workspace, caplog):
        rt.schedule("job", graph := ticking(ticks := []), {}, cron="* * * * *", labels={"tenant": "acme"})
        stored(workspace, "UPDATE schedules SET labels = NULL RETURNING 1")
        clock.advance(60)
        rt.work(until_idle=True)
        assert ticks == [] and "was altered" in caplog.text and "was altered" in str(rt.verify()[0])
        rt.schedule("job", graph, {}, cron="* * * * *")
        rt.work(until_idle=True)
        assert (len(ticks), rt.verify()) == (1, [])


@pytest.mark.parametrize("kind", ["answer", "signal"])
def test_whoever_wakes_a_run_gets_its_result_though_another_process_took_it_first(rt, workspace, monkeypatch, kind):
    began, may_end, proceed = threading.Event(), threading.Event(), Engine.proceed

    def node(state, ctx):
        word = ctx.ask("Word?", str) if kind == "answer" else ctx.wait_for("word")
        began.set()
        may_end.wait(10)
        return {"value": word}

    async def too_late(engine, *args, **options):
        monkeypatch.setattr(Engine, "proceed", proceed)
        await asyncio.to_thread(other.recover, wait=0)
        await asyncio.to_thread(began.wait, 10)
        try:
            return await proceed(engine, *args, **options)
        finally:
            threading.Timer(0.1, may_end.set).start()

    run = rt.run(graph := chain(node), {}, thread="t")
    with Runtime(workspace, [graph]) as other:
        monkeypatch.setattr(Engine, "proceed", too_late)
        run = rt.answer(run.questions[0].id, "yes") if kind == "answer" else rt.signal("t", "word", "yes")
    assert (run.status, run.state.value) == ("completed", "yes")
