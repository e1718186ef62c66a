import subprocess
import sys
from pathlib import Path

from tests.bench.chaos import Chaos


def test_workers_finish_each_run_once_through_a_kill_a_freeze_and_a_crash_of_the_server(own_postgres, tmp_path):
    figures = Chaos(own_postgres, tmp_path, lease=1, concurrency=3).run(workers=2, runs=80, kills=1, racers=2, tasks=10)
    assert (figures["freezes"], figures["restarts"]) == (1, 1)
    assert (figures["messages"], figures["tasks claimed"]) == (40 * 6, 10)
    assert figures["resumptions"]


def test_the_benchmark_runs(url):
    command = [sys.executable, "-m", "tests.bench.postgres", "--one", "perdure", "many", "3", url()]
    assert float(subprocess.check_output(command, cwd=Path(__file__).parents[2])) > 0
