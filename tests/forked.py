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
    *("sqlite3", "perdure_checkpoint.postgres", "perdure_session.interop", "perdure.agents", "perdure.testing"),
    *("perdure.runtime.recorder.copier", "perdure.runtime.recorder.owning_runs", "perdure.runtime.history"),
]
# A process has one fork server, so no other module may say what it preloads.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(PRELOADED)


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
        self._process = context.Process(target=_run, args=(source, cwd, dict(os.environ), self._printed.name))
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


class Piped(Forked):
    """As `Forked`, with `stdin` and `stdout` as pipes of text. A `with` block waits at its end for the process."""

    def __init__(self, source, cwd):
        with tempfile.TemporaryDirectory() as folder:
            for pipe in (pipes := [f"{folder}/in", f"{folder}/out"]):
                os.mkfifo(pipe)
            redirect = "import sys; sys.stdin, sys.stdout = open({!r}), open({!r}, 'w', buffering=1)".format(*pipes)
            super().__init__(f"exec({redirect!r}, {{}}); exec({source!r})", cwd)
            self.stdin, self.stdout = open(pipes[0], "w"), open(pipes[1])  # noqa: SIM115

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stdout.close()
        self.stdin.close()
        print(self.communicate()[1], end="", file=sys.stderr)
