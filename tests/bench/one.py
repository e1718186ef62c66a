"""One measurement in a process of its own: python -m tests.bench.one SYSTEM WORKLOAD N

Set-up and imports are outside the clock. The size is of every file that is left once the system has closed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def measure(system, workload, n):
    with tempfile.TemporaryDirectory() as folder:
        db = str(Path(folder, "bench.db"))
        if system.startswith("perdure"):
            from .ours import Model, State, perdure

            seconds = perdure(workload, n, db, "async" in system, state=Model if "pydantic" in system else State)
        else:
            from .peers import SYSTEMS

            seconds = SYSTEMS[system](workload, n, db)
        return {"seconds": seconds, "bytes": sum(p.stat().st_size for p in Path(folder).rglob("*") if p.is_file())}


def in_new_process(system, workload, n):
    command = [sys.executable, "-m", "tests.bench.one", system, workload, str(n)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{system} failed on {workload}. `make bench` installs the other libraries.\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def peak_mebibytes():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3])) | {"memory": peak_mebibytes()}))
