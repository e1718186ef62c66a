"""Times one more operation at a small size and at ten times that, for each feature, through each interface.

    python -m tests.bench.sweep [SHAPE ...] [--postgres] [--only WORDS] [--rounds N]

Each shape is built once at each size, and its operations share that workspace. The two sizes take turns, and a cell is
the ratio of their median CPU times, with PostgreSQL's included. A command opens a new Runtime, as its process would.
Its time leaves out the start of Python, and the server's share, since its connections end with it. The sweep fails if
an operation costs over twice as much, unless its answer is itself ten times as large, which the table marks with *.
"""

import argparse
import functools
import gc
import inspect
import io
import json
import shlex
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from statistics import median
from unittest.mock import patch

import typer.main
from fastapi.testclient import TestClient

from perdure import AsyncRuntime, Runtime
from perdure.cli.app import main as perdure
from perdure.server import create_app
from tests.postgres.servers import Postgres

from . import sweep_app
from .sweep_shapes import SHAPES

INTERFACES = ("Runtime", "AsyncRuntime", "CLI", "HTTP", "Pages")
MOST, TOKEN = 2, "the-token-of-the-sweep"
WAITING = 3  # a command's exit status


class Blocking:
    """Calls an `AsyncRuntime`, its store or its history on the server's loop, as if it were a `Runtime`."""

    def __init__(self, target, portal):
        self._target, self._portal = target, portal

    def __getattr__(self, name):
        if name in ("store", "history"):
            return Blocking(getattr(self._target, name), self._portal)

        async def call(*args, **options):
            result = getattr(self._target, name)(*args, **options)
            return await result if inspect.isawaitable(result) else [each async for each in result]

        return lambda *args, **options: self._portal.call(functools.partial(call, *args, **options))


class Workspace:
    """One shape at one size, open through every interface."""

    def __init__(self, stack, build, size, database):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.rt = stack.enter_context(Runtime(folder, sweep_app.graphs, database=database))
        self.operations = build(self.rt, size)
        served, headers = (
            AsyncRuntime(folder, sweep_app.graphs, database=database),
            {"Authorization": f"Bearer {TOKEN}"},
        )
        self._client = TestClient(create_app(served, token=TOKEN), "http://localhost", headers=headers)
        stack.enter_context(self._client)
        stack.callback(self._client.portal.call, served.close)
        self._served = Blocking(served, self._client.portal)
        self._options = ["--workspace", folder, "--app", sweep_app.__name__]
        self._options += ["--database", database] if database else []

    def ways(self, operation):
        """For each interface that has the operation, a function that does it with what `given` returned."""
        call, command, route, page = operation.call, operation.command, operation.route, operation.page
        ways = (
            call and functools.partial(call, self.rt),
            call and functools.partial(call, self._served),
            command and functools.partial(self._run_command, command),
            route and functools.partial(self._request, route),
            page and functools.partial(self._request, page),
        )
        return {interface: way for interface, way in zip(INTERFACES, ways, strict=True) if way}

    def _run_command(self, command, given):
        with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
            status = perdure([*self._options, *shlex.split(filled_in(command, given))])
        assert status in (0, WAITING) or command.startswith("cancel"), f"{command}: {errors.getvalue()}"

    def _request(self, route, given):
        method, path, body = ("GET", route, None) if isinstance(route, str) else route
        body = body and {name: given if value == "{}" else value for name, value in body.items()}
        response = self._client.request(method, filled_in(path, given), json=body)
        assert response.is_success, f"{method} {path}: {json.dumps(response.text):.300}"


def filled_in(text, given):
    return text if given is None else text.replace("{}", given)


def server_seconds(server):
    """The CPU time of each of the server's processes, where the system tells it, as Linux does."""
    seconds = {}
    with suppress(OSError):
        pid = server and server.process.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split() if server else ():
            with suppress(OSError):
                seconds[child] = int(Path(f"/proc/{child}/schedstat").read_text().split()[0]) / 1e9
    return seconds


def timed(workspace, operation, interface, server):
    given, way = operation.given(), workspace.ways(operation)[interface]
    workspace.rt.history.list_sessions(limit=1)  # so that no copying is left to fall into the time
    before, began = server_seconds(server), time.process_time()
    way(given)
    here, after = time.process_time() - began, server_seconds(server)
    return (here + sum(after[pid] - before[pid] for pid in before.keys() & after.keys())) / operation.times


def compare(workspaces, number, interface, rounds, server):
    """The median seconds of an operation at each size. The first try is left out, since it imports and warms up."""
    tries = [
        [timed(each, each.operations[number], interface, server) for each in workspaces] for _ in range(rounds + 1)
    ]
    return [median(times) for times in zip(*tries[1:], strict=True)]


def sweep(name, *, server=None, only="", rounds=5, shrink=1):
    """Yields each operation of a shape, with its seconds at the two sizes by interface."""
    build, size, _ = SHAPES[name]
    with ExitStack() as stack:
        # Typer builds every command anew for each call, which would hide the cost of the command itself.
        stack.enter_context(patch.object(typer.main, "get_command", functools.cache(typer.main.get_command)))
        workspaces = [
            Workspace(stack, build, each, server and server.url(schema=f"{name}_{each}"))
            for each in (size // shrink, 10 * size // shrink)
        ]
        gc.collect()
        gc.freeze()  # or a collection would charge one operation for going through all that has been built
        for number, operation in enumerate(workspaces[0].operations):
            if only in operation.name:
                ways = workspaces[0].ways(operation)
                yield operation, {each: compare(workspaces, number, each, rounds, server) for each in ways}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}; by default all")
    parser.add_argument("--postgres", action="store_true", help="start a PostgreSQL server, and use it")
    parser.add_argument("--only", default="", metavar="WORDS", help="only the operations whose names have these words")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="how many times each is timed")
    options, over, cells = parser.parse_args(), 0, 0
    if unknown := [name for name in options.shapes if name not in SHAPES]:
        parser.error(f"there is no shape {unknown[0]!r}. Choose from {', '.join(SHAPES)}.")
    with Postgres() if options.postgres else nullcontext() as server:
        for name in options.shapes or SHAPES:
            _, size, counts = SHAPES[name]
            print(f"\n| {name}: {size:,} and {10 * size:,} {counts} | ms | {' | '.join(INTERFACES)} |")
            print(f"|---|{'--:|' * (len(INTERFACES) + 1)}")
            for operation, seconds in sweep(name, server=server, only=options.only, rounds=options.rounds):
                ratios = {interface: round(large / small, 1) for interface, (small, large) in seconds.items()}
                bad = set() if operation.grows else {interface for interface in ratios if ratios[interface] > MOST}
                shown = [f"**{ratios[each]}**" if each in bad else str(ratios.get(each, "")) for each in INTERFACES]
                small, large = next(iter(seconds.values()))
                label = operation.name + " *" * operation.grows
                print(f"| {label} | {small * 1000:.3g}, {large * 1000:.3g} | {' | '.join(shown)} |", flush=True)
                over, cells = over + len(bad), cells + len(ratios)
    print(f"\n{over} of {cells} cost over twice as much. The times are those of each row's first interface.")
    return bool(over)


if __name__ == "__main__":
    sys.exit(main())
