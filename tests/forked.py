"""Real processes that start at once, because they are forked from one that has already imported Perdure."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

# What Perdure imports only once it is needed, and each child would otherwise import again.
PRELOADED = [
    *("docstring_parser", "jsonschema", "msgspec", "networkx", "pydantic.dataclasses", "pydantic.plugin._loader"),
    *("perdure_checkpoint.postgres", "perdure_session.interop", "perdure.agents"),
    *("perdure.runtime.recorder.copier", "perdure.runtime.history", "perdure.testing"),
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


def _run(source, cwd, environment, printed):
    gc.freeze()  # a collection would copy every page that is shared with the fork server
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{printed}/{descriptor}", os.O_WRONLY), descriptor)
    sys.path.insert(0, "")
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    exec(compile(source, "<string>", "exec"), vars(main))


class Forked:
    """As `Popen` of `python -c source`, with its output captured."""

    def __init__(self, source, cwd):
        self._printed = tempfile.TemporaryDirectory()
        self._streams = [Path(self._printed.name, name) for name in "12"]
        for stream in self._streams:
            stream.touch()
        self._process = _context.Process(target=_run, args=(source, cwd, dict(os.environ), self._printed.name))
        self._process.start()
        self.pid, self._output = self._process.pid, None

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("python", timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        if self._output is None:
            self._output = tuple(stream.read_text() for stream in self._streams)
            self._printed.cleanup()
        return self._output

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self._process.kill()
