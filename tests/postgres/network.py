"""A bad network between a client and the test's own PostgreSQL."""

import re
import selectors
import socket
import threading
from contextlib import closing, suppress

from .servers import Server


class Network(Server):
    """`fault` says what becomes of the next commit of a write: its "request" or "reply" is lost, or it comes "late"."""

    def __init__(self, postgres):
        super().__init__()
        self.postgres, self.fault, self.faults = postgres, lambda: None, 0
        self.let_through, self.arrived = threading.Event(), threading.Event()

    def start(self):
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(self.socket))
        self.listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def stop(self):
        self.let_through.set()
        with closing(self.listener), suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self.listener.accept()[0],), daemon=True).start()

    def _carry(self, client):
        with client, socket.socket(socket.AF_UNIX) as server, selectors.DefaultSelector() as ends, suppress(OSError):
            server.connect(str(self.postgres.socket))
            ends.register(client, selectors.EVENT_READ, server)
            ends.register(server, selectors.EVENT_READ, client)
            writing = idle = False
            marks = {b"INTO receipts"}  # and the names under which that statement has been prepared
            while data := (end := ends.select()[0][0]).fileobj.recv(1 << 20):
                if end.fileobj is client:
                    marks.update(re.findall(rb"(s\d+\0)INSERT INTO receipts", data))
                    writing = any(mark in data for mark in marks) or (writing and b"BEGIN" not in data)
                    # `extend` is a whole commit, which has records and no transaction around it.
                    extending = idle and b"BEGIN" not in data and b'{"k":' in data
                    if (extending or (writing and b"COMMIT\0" in data)) and (fault := self.fault()):
                        return self._strike(fault, data, client, server)
                else:
                    idle = data.endswith(b"Z\0\0\0\5I")
                end.data.sendall(data)

    def _strike(self, fault, data, client, server):
        self.faults += 1
        if fault == "late":
            client.shutdown(socket.SHUT_RDWR)
            self.let_through.wait()
        if fault != "request":
            server.sendall(data)
            server.recv(1 << 20)
            self.arrived.set()
