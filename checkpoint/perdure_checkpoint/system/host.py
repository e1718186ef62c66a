"""What each system tells in its own way: its time with suspensions, and who owns a local connection."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path


def uptime() -> float:
    """A monotonic clock that goes on while the machine sleeps, as `time.monotonic` does not on Linux and macOS."""
    if sys.platform == "linux":
        return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", 7))  # conda-forge's Python lacks the name
    if sys.platform == "darwin":  # where this clock counts sleep, and `time.monotonic` reads another
        return time.clock_gettime(time.CLOCK_MONOTONIC)
    return time.monotonic()


def is_another_user(client_port: int, server_port: int) -> bool:
    """Whether a local connection to this process comes from someone other than its own user or root.

    Only Linux can tell. It is false elsewhere, and where the port is not a real one, as with a test's client.
    """
    if sys.platform != "linux":
        return False
    established, listening, client, server = "01", "0A", f":{client_port:04X}", f":{server_port:04X}"
    for _ in range(3):  # since a listing can skip a socket while others come and go
        sockets = [(row[1][-5:], row[2][-5:], row[3], int(row[7])) for row in _tcp_sockets()]
        if users := {user for *ends, user in sockets if ends == [client, server, established]}:
            return not users <= {os.geteuid(), 0}
    # A client that has already hung up is nobody that we know.
    return any((port, state) == (server, listening) for port, _, state, _ in sockets)


def _tcp_sockets() -> list[list[str]]:
    lines: list[str] = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError, PermissionError):
            lines += Path(table).read_text().splitlines()[1:]
    return [line.split() for line in lines]
