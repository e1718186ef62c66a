import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from perdure import Runtime
from tests.support import eventually

from .servers import Redis

# The example as it is, but a worker process dies once in each node, after its step is safely recorded.
DYING = """
import os, pathlib, signal
from celery.signals import task_success
from celery_orders import app
from perdure import SyncContext

def step(ctx, name, *args, step=SyncContext.step):
    step(ctx, name, *args)
    if not os.path.exists(f"died in {name}"):
        pathlib.Path(f"died in {name}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
SyncContext.step = step

@task_success.connect
def count(result, **_):
    with open("results", "a") as file:
        print(result, file=file)
"""


def test_repeated_messages_and_dead_workers_repeat_no_step(installed, url, tmp_path):
    celery = pytest.importorskip("celery")
    (tmp_path / "dying.py").write_text(DYING)
    (results := tmp_path / "results").touch()
    with installed(Redis) as redis, open(tmp_path / "worker.log", "w") as log:
        broker = f"redis+socket://{redis.socket}"
        environment = {
            "CELERY_BROKER_URL": broker,
            "PERDURE_DATABASE": url(lease=1),
            "PYTHONPATH": str(Path(__file__).parents[2] / "examples"),
        }
        command = [sys.executable, "-m", "celery", "--app", "dying", "worker", "-c", "2", "--without-mingle"]
        worker = subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            with closing(celery.Celery(broker=broker, set_as_current=False)) as client:
                client.send_task("place", ["A"])
                eventually(results.read_text)  # which only a redelivery can have brought about
                for number in "ABB":
                    client.send_task("place", [number])
                for number in "AABB":
                    client.send_task("approve", [number, True])
            eventually(lambda: len(results.read_text().split()) == 8)
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
    assert sorted(path.name for path in tmp_path.glob("died*")) == ["died in charge", "died in ship"]
    effects = sorted((tmp_path / "orders.log").read_text().splitlines())
    assert effects == ["charged A", "charged B", "shipped A", "shipped B"]
    with Runtime(tmp_path / "workspace", database=url()) as rt:
        assert [run.status for run in rt.runs()] == ["completed"] * 2
