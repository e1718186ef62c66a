"""One measurement in a process of its own: python -m tests.bench.one SYSTEM WORKLOAD N

Set-up and imports are outside the clock. The size is of every file that is left once the system has closed.
"""

import json
import sys
import tempfile
from pathlib import Path


def measure(system, workload, n):
    with tempfile.TemporaryDirectory() as folder:
        db = str(Path(folder, "bench.db"))
        if system.startswith("perdure"):
            from .ours import perdure

            seconds = perdure(workload, n, db, use_async=system == "perdure-async")
        else:
            from .peers import SYSTEMS

            seconds = SYSTEMS[system](workload, n, db)
        return {"seconds": seconds, "bytes": sum(p.stat().st_size for p in Path(folder).rglob("*") if p.is_file())}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
