"""Wakes workers by LISTEN. It only saves them the wait for their next poll, so it may miss anything."""

import logging
import selectors
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from ..errors import StorageError
from .connection import Connection
from .server import Server

log = logging.getLogger("perdure")

_RETRY_SECONDS = 1.0


@contextmanager
def listening(server: Server, wake: Callable[[], None]) -> Iterator[None]:
    ours, theirs = socket.socketpair()  # closing ours tells the thread to stop
    threading.Thread(target=_serve, args=(server, wake, theirs), name="perdure-listen", daemon=True).start()
    with ours:
        yield


def _serve(server: Server, wake: Callable[[], None], stop: socket.socket) -> None:
    with stop:
        while True:
            try:
                with closing(Connection(server.settings)) as connection:
                    if not connection.is_direct:  # where LISTEN would stay behind in the pooler's session
                        return
                    connection.exchange([(f'LISTEN "{server.channel}"',)], server.timeout)
                    while connection.is_open:
                        if stop in _readable(None, stop, connection.socket):
                            return
                        if connection.was_notified():
                            wake()
            except StorageError as error:
                log.debug("Polling alone for now. %s", error)
            if _readable(_RETRY_SECONDS, stop):
                return


def _readable(timeout: float | None, *files: socket.socket | int) -> list[object]:
    with selectors.DefaultSelector() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]
