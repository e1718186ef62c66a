"""Four worker processes are killed again and again while their shared clock goes through both changes of a year.

For a longer form, set PERDURE_LONG=1.
"""

import os
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count
from zoneinfo import ZoneInfo

import pytest

from perdure import Runtime
from tests.postgres import switch
from tests.support import eventually, stored

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)

BERLIN, STEP = ZoneInfo("Europe/Berlin"), timedelta(minutes=30)
CHANGES = [datetime(2027, 3, 28, 1, tzinfo=UTC), datetime(2027, 10, 31, 1, tzinfo=UTC)]
STEPS_AROUND = 24 if os.environ.get("PERDURE_LONG") else 2

SOURCE = """
import random
from perdure_checkpoint.storage.schedules import Schedules

def tempt_fate(odds):
    if os.path.exists("working") and random.random() < odds:
        os.kill(os.getpid(), signal.SIGKILL)

def fire(*args, fire=Schedules.fire):
    fired = fire(*args)
    tempt_fate(0.25 if fired else 0)  # between a tick's writes and their commit
    return fired

def clock():
    tempt_fate(0.005)
    return float(Path("clock").read_text())

async def job(state, ctx):
    if state.value == "twice an hour":
        try:
            await ctx.ask("Is anyone there?", timeout=60)
        except TimeoutError:
            pass
    raise RuntimeError(f"{state.value} at {ctx.scheduled_at}")

def notify(notice):
    tempt_fate(0.05)
    effect(f"{notice.kind} {notice.run.id} {notice.id}")
    tempt_fate(0.05)

def schedule(rt):
    for name, cron in (("twice an hour", "*/30 * * * *"), ("nightly", "30 2 * * *")):
        rt.schedule(name, graph, {"value": name}, cron=cron, tz="Europe/Berlin", overlap="allow")

graph, Schedules.fire = one_node(job), fire
"""
RUNTIME = "Runtime('workspace', [graph], clock=clock, notify=notify, max_crashes=None)"


def ticks_at(moment):
    """The schedules that tick at this half hour, worked out with no cron library."""
    local = moment.astimezone(BERLIN)
    is_nightly = (local.hour, local.minute) == (2, 30) or moment == CHANGES[0]  # which skips that time
    return [] if local.fold else ["twice an hour", "nightly"][: 1 + is_nightly]


class Fleet:
    def __init__(self, program, workspace):
        self._program, self._workspace, self._luck = program, workspace, random.Random(0)
        self._workers = [self._start() for _ in range(4)]
        self.deaths = 0

    def kill_one(self):
        self._luck.choice(self._workers).kill()

    def until(self, condition):
        """Wait, and replace each worker that has died."""

        def look():
            for place, worker in enumerate(self._workers):
                if worker.poll() is not None:
                    assert worker.returncode == -9, worker.communicate()[1]
                    switch.bury(worker.pid, self._workspace)
                    self._workers[place], self.deaths = self._start(), self.deaths + 1
            return condition()

        eventually(look)

    def _start(self):
        return self._program.start("[schedule(rt), rt.work()]")


def test_each_tick_fires_once_and_each_notice_arrives(app, workspace, tmp_path):
    def set_clock(moment):
        (tmp_path / "next").write_text(str(moment.timestamp()))
        (tmp_path / "next").replace(tmp_path / "clock")

    def has_ticked(moment):
        return stored(workspace, "SELECT count(*) FROM schedules WHERE next_at > ?", moment.timestamp()) == [(2,)]

    spring, autumn = ([change + n * STEP for n in range(-STEPS_AROUND, STEPS_AROUND + 1)] for change in CHANGES)
    expected = [f"{name} at {moment}" for moment in (*spring, *autumn) for name in ticks_at(moment)]
    # All the nights of the summer are missed, and give one run.
    nights = (autumn[0] - n * STEP for n in count(1))
    expected.append(f"nightly at {next(moment for moment in nights if 'nightly' in ticks_at(moment))}")

    set_clock(spring[0] - timedelta(seconds=1))
    program = app(SOURCE, runtime=RUNTIME)
    program("schedule(rt)")
    (tmp_path / "working").touch()
    fleet = Fleet(program, workspace)
    for moment in (*spring, *autumn):
        set_clock(moment + timedelta(seconds=1))
        fleet.kill_one()
        fleet.until(lambda: has_ticked(moment))  # noqa: B023

    def has_all_ended():
        return stored(workspace, "SELECT count(*) FROM runs WHERE status != 'failed'") == [(0,)]

    fleet.until(lambda: stored(workspace, "SELECT count(*) FROM runs WHERE status IN ('pending', 'running')") == [(0,)])
    set_clock(autumn[-1] + timedelta(minutes=2))
    fleet.until(lambda: has_all_ended() and stored(workspace, "SELECT count(*) FROM notices") == [(0,)])
    program.stop()

    with Runtime(workspace) as rt:
        runs = rt.runs()
        assert rt.verify() == []
    assert sorted(run.error.removeprefix("RuntimeError: ") for run in runs) == sorted(expected)
    told = Counter(tuple(line.split()[:2]) for line in program.effects)
    asking = [run for run in runs if "twice an hour" in run.error]
    owed = {("failed", run.id) for run in runs} | {(kind, run.id) for run in asking for kind in ("asked", "expired")}
    assert set(told) == owed
    assert len(set(program.effects)) == len(owed), "a notice came again with another id"
    print(f"{len(runs)} ticks, {len(owed)} notices, {told.total()} deliveries, {fleet.deaths} deaths")
