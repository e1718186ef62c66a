import os
import subprocess
import sys
from pathlib import Path

import pytest

from .simulate import simulate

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
]


@pytest.mark.parametrize("first", [0, 120])
def test_the_engine_gives_the_references_state_whatever_the_timing_and_faults(first):
    report = simulate(range(first, first + 120))
    assert not report.failures, "\n".join(report.failures)
    assert [fault for fault in FAULTS if not report.counts[fault]] == []


def test_a_seed_replays_exactly_whatever_ran_before_it_and_in_any_process():
    digest = simulate(range(20)).digest
    assert simulate(reversed(range(20))).digest == digest != simulate(range(19)).digest
    for hash_seed in ("1", "2"):
        printed = subprocess.check_output(
            [sys.executable, "-m", "tests.simulation.simulate", "20"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert f"{digest:016x}" in printed


def test_a_plain_node_that_was_given_up_before_it_had_a_thread_does_not_begin():
    assert simulate([19597]).failures == []
