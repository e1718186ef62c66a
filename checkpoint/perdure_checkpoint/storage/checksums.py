"""Checksums of what is stored beside the journal. Each covers where a thing belongs, as well as what it says.

So an answer that is stored under the wrong run is caught, just as an altered one is. Every backend uses these.
"""

from ..errors import CorruptJournal
from .rows import ListenerRow, Mail, QuestionRow, RunRow, Signal, checksum


def checksum_at(payload: bytes, *place: object) -> bytes:
    return checksum("".join(f"{part}\0" for part in place).encode(errors="surrogatepass"), payload)


def with_checksums(run: RunRow) -> RunRow:
    """The row as a backend adds it. What changes later, other than its usage, is checked against the journal."""
    return run._replace(checksum=identity_checksum(run), usage_checksum=usage_checksum(run.id, run.usage))


def identity_checksum(run: RunRow) -> bytes:
    newer = filter(None, (run.labels, run.starter_id))  # than format 1
    return checksum_at(b"", run.id, run.thread, run.graph, run.root_id, run.parent_id, run.address, *newer)


def usage_checksum(run_id: str, usage: str) -> bytes:
    """Stored with a run's usage, each time that changes."""
    return checksum(b"", f"{run_id}\0{usage}".encode())


def mail_checksum(run_id: str, address: str, kind: str, payload: bytes) -> bytes:
    """Stored with each piece of mail."""
    return checksum_at(payload, run_id, address, kind)


def signal_checksum(thread: str, name: str, payload: bytes) -> bytes:
    """Stored with a signal that is kept for later."""
    return checksum_at(payload, thread, name)


def listener_checksum(run_id: str, address: str, thread: str, name: str) -> bytes:
    """Stored with a listener, once for each thread that it listens on."""
    return checksum_at(b"", run_id, address, thread, name)


def question_checksum(question: QuestionRow) -> bytes:
    deadline = () if question.expires_at is None else (question.expires_at,)
    return checksum_at(question.body or b"", question.id, question.run_id, question.address, *deadline)


def mail_is_intact(run_id: str, mail: Mail) -> bool:
    return mail.checksum == mail_checksum(run_id, mail.address, mail.kind, mail.payload or b"")


def signal_is_intact(signal: Signal) -> bool:
    return signal.checksum == signal_checksum(signal.thread, signal.name, signal.payload or b"")


def listener_is_intact(listener: ListenerRow) -> bool:
    return listener.checksum == listener_checksum(*listener[:4])


def forwarded_checksum(signal: Signal, run_id: str, address: str) -> bytes:
    """The checksum of a kept signal as mail. A damaged signal stays damaged, and its reader reports it."""
    return mail_checksum(run_id, address, "signal", signal.payload) if signal_is_intact(signal) else b""


def require_listener(listener: ListenerRow) -> ListenerRow:
    """Refuse a damaged listener, whose call may have been waiting for a different signal."""
    if not listener_is_intact(listener):
        raise CorruptJournal(
            f"The note that run {listener.run_id} waits for the signal {listener.name!r} to thread {listener.thread!r} "
            "was altered, so no signal can reach it. Restore the workspace from a backup, or cancel that run."
        )
    return listener
