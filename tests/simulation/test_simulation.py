import os
import subprocess
import sys
from pathlib import Path

from .agents import TOOLS
from .busy_threads import BusyThreads
from .programs import CONTESTS, FORMS, NESTS, RIVALS, ROUTINES, STYLES
from .simulate import kind_of, simulate
from .single_run import SingleRun
from .timeline import Loop

FAULTS = [
    "crashes",
    "crashes inside a step",
    "commits lost before the disk",
    "commits lost after the disk",
    "owners wrongly believed dead",
    "takeovers",
    "fenced commits",
    "races lost",
    "snapshots",
    "unknown outcomes",
    "calls of recover=",
    "idempotent repeats",
    "resumes",
    "child runs",
    "answers",
    "shutdowns",
    "tries of plain nodes",
    "signals",
    "store writes lost before the disk",
    "store writes lost after the disk",
]
TURNS_OF_EVENTS = [
    "locks taken in another order",
    "jobs that went to another worker",
    "lists of payees that shrank",
    "mismatches over a list that shrank",
    "questions about calls with no record",
    "questions that were cancelled",
    "signals that outlived a cancelled wait",
    "questions that expired",
    "answers that came too late",
    "steps given up at a deadline",
    "questions after a clean-up",
    "effects that were undone",
    "child runs that were undone",
    *(f"races won by: {rival}" for rival in RIVALS),
]
REPLAYS = [
    *(f"replays of step: {form}" for form in FORMS),
    *(f"replays of {kind}: {style}" for kind, styles in STYLES.items() for style in styles),
    *(f"replays of {kind}" for kind in ROUTINES | CONTESTS | NESTS if kind not in STYLES),
]
CANCELS = [
    *(f"cancels of a {what} run" for what in ("pending", "running", "waiting", "failed", "child")),
    "runs that were replaced",
    "steps that took effect after a cancel",
    "effects in unknown_outcomes",
    "effects in late_outcomes",
    "signals that were kept again",
    "signals that went to the next run",
]
QUEUES = [
    *(f"queues served by {how}" for how in ("work", "wait", "recover")),
    *(f"queued runs that followed a {status} one" for status in ("completed", "cancelled", "failed")),
    "keys that were submitted again",
]
FAILED_RUNS = [
    *(f"failed runs that held for: {why}" for why in ("unknown_outcome", "effects", None)),
    "queued runs that were held",
    "runs refused by a held thread",
    "runs started over a failed run's effects",
    "processes killed by a node",
    "runs failed by the crash limit",
    "resumes after the crash limit",
    "deaths beside another run",
]
TENANTS = [
    "entries of deps_for after a wait",
    "errors on entering deps_for",
    "errors on leaving deps_for",
    "children that inherited labels",
]
ORDERS = ["runs with other labels", "delayed runs", "claims that went by priority"]
AGENTS = [
    *(f"tool calls: {tool.name}" for tool in TOOLS),
    *(f"agents as {what}" for what in ("root runs", "children", "tools")),
    "replies with parallel calls",
    "tool calls that were approved",
    "tool calls that were denied",
    "approvals that expired",
    "outages of the model",
    "results that the next run supplied",
]
UNDOS = [
    *(f"runs that ended {status}, with steps undone" for status in ("completed", "failed", "cancelled")),
    *(f"cancels {how} undo of a {what}" for how in ("with", "without") for what in ("root", "child")),
    *(f"undos that failed {when} their effect" for when in ("before", "after")),
    *(f"ctx.undo and then {what}" for what in ("more work", "a raise")),
    "effects that an ancestor undid",
    "effects that came after their timeout",
    "effects that lay before continue_as_new",
    "doubts settled before an undo",
    "questions about an undo",
]
BACKGROUND = [
    *(f"cancels {how} undo of a background child" for how in ("with", "without")),
    *(f"background children that ended {status}" for status in ("completed", "failed", "cancelled")),
    "joins that timed out",
]


def pass_until_all_have_happened(events, seeds, only=None):
    """Histories pass, forty at a time, until there has been one with each of these events."""
    seeds, missing = list(seeds), list(events)
    while missing and seeds:
        report, seeds = simulate(seeds[:40], only=only), seeds[40:]
        assert not report.failures, "\n".join(report.failures)
        missing = [what for what in missing if not report.counts[what]]
    assert missing == []


def test_the_engine_gives_the_references_state_whatever_the_timing_and_faults():
    seeds = (seed for seed in range(1080) if kind_of(seed) is SingleRun)
    pass_until_all_have_happened([*FAULTS, *TURNS_OF_EVENTS, *REPLAYS, *TENANTS], seeds)


def test_runs_that_share_a_thread_lose_and_repeat_nothing_through_cancels_and_failures():
    seeds = (seed for seed in range(1440) if kind_of(seed) is BusyThreads)
    pass_until_all_have_happened([*CANCELS, *QUEUES, *FAILED_RUNS, *AGENTS, *TENANTS, *ORDERS], seeds)


def test_each_effect_stands_or_is_undone_once_or_is_reported():
    pass_until_all_have_happened(UNDOS, range(360), only="undo")


def test_so_does_each_effect_of_a_background_child_and_none_outlives_a_cancel():
    pass_until_all_have_happened(BACKGROUND, range(240), only="background")


def test_each_message_is_read_once_and_before_any_call_that_had_not_begun():
    report = simulate(range(30), only="steer")
    assert not report.failures, "\n".join(report.failures)
    events = ["messages that steered a run", "calls that a run went on without", "calls that a message forestalled"]
    assert [what for what in events if not report.counts[what]] == []


def test_a_replay_pays_nobody_again_wherever_its_timeouts_find_it():
    report = simulate(range(60), only="equal")
    assert not report.failures, "\n".join(report.failures)
    assert report.counts["equal payments"] and report.counts["rounds of payments that timed out"]
    assert report.counts["runs of equal payments that completed"] > 50


def test_a_seed_replays_exactly_whatever_ran_before_it_and_in_any_process():
    digest = simulate(range(20)).digest
    assert simulate(reversed(range(20))).digest == digest != simulate([0]).digest
    for hash_seed in ("1", "2"):
        printed = subprocess.check_output(
            [sys.executable, "-m", "tests.simulation.simulate", "20"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert f"{digest:016x}" in printed


def test_a_plain_node_that_was_given_up_before_it_had_a_thread_does_not_begin(monkeypatch):
    start = Loop.start_thread

    def sometimes_late(loop, work):
        loop.timeline.at(loop.timeline.now + loop.timeline.luck.choice([0, 0.05]), loop, start, loop, work)

    monkeypatch.setattr(Loop, "start_thread", sometimes_late)
    assert [failure for failure in simulate(range(40)).failures if "given up" in failure] == []


def test_a_run_that_loses_a_commit_while_alone_is_not_blamed_for_a_later_death():
    assert simulate([822], only="background").failures == []


def test_a_step_in_doubt_that_a_replay_no_longer_makes_is_reported():
    assert simulate([5633, 6206]).failures == []


def test_an_undo_reaches_the_background_children_of_a_run_that_completes_as_it_is_asked_for():
    assert simulate([3487, 88], only="background").failures == []


def test_a_repeated_key_takes_its_message_back_from_a_run_that_ended_without_reading_it():
    assert simulate([3172], only="steer").failures == []


def test_a_failed_run_still_listens_if_the_run_behind_it_is_cancelled_before_it_begins():
    assert simulate([11681]).failures == []


def test_a_task_that_was_about_to_begin_does_not_run_beside_one_that_must_run_alone():
    assert simulate([20969]).failures == []


def test_a_node_that_times_out_as_its_run_is_let_go_keeps_the_reads_that_a_step_may_rest_on():
    assert simulate([21952]).failures == []


def test_an_owner_that_only_seems_dead_does_not_complete_a_run_without_its_steering_message():
    assert simulate([24421]).failures == []


def test_the_late_result_of_a_step_with_no_record_does_not_reach_the_call_that_gets_its_key():
    assert simulate([158634]).failures == []


def test_a_cancel_waits_for_background_children_though_the_undo_of_their_root_is_put_off():
    assert simulate([193075]).failures == simulate([16050], only="background").failures == []


def test_a_run_that_was_let_go_while_alone_is_not_blamed_when_its_next_owner_dies():
    assert simulate([12272, 23588], only="background").failures == []


def test_an_outcome_that_comes_as_a_run_fails_does_not_hold_its_thread_as_unknown():
    assert simulate([160910]).failures == []
