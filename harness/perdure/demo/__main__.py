"""The demo's worker process: python -m perdure.demo WORKSPACE replies|silent"""

import os
import sys
import threading
from pathlib import Path

from .. import Runtime
from .workflow import Services, refund


def _end_with_the_demo() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the other end closes, however the demo ends
    os._exit(1)


threading.Thread(target=_end_with_the_demo, daemon=True).start()
workspace = Path(sys.argv[1])
with Runtime(workspace, [refund], deps=Services.beside(workspace, replies=sys.argv[2] == "replies")) as rt:
    rt.recover()
    rt.work()
