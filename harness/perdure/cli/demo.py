"""`perdure demo` runs a refund in worker processes, kills one, and reports what the workspace and the bank hold."""

import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.text import Text

from perdure_checkpoint.errors import InvalidInput

from .. import Outcome, PerdureError, Question, Run, Runtime
from ..display import counted
from .running import sigterm_as_interrupt
from .terminal import Piece, console, say, styled
from .values import parse_yes_no

if TYPE_CHECKING:
    from ..demo import Services

T = TypeVar("T")

_TIMEOUT = 120.0  # seconds for a worker to get to the next scene


def demo(
    yes: Annotated[bool, typer.Option("--yes", help="Approve the refund without asking.")] = False,
    keep: Annotated[
        Path | None, typer.Option("--keep", metavar="DIR", help="Keep the workspace in this new folder.")
    ] = None,
) -> None:
    """Watch a refund workflow get killed, recover, and pay once."""
    with sigterm_as_interrupt():
        if keep is None:
            with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder:
                _play(Path(folder), approve_itself=yes)
            return
        if keep.is_file() or (keep.is_dir() and any(keep.iterdir())):
            raise InvalidInput(f"{keep} exists already. --keep needs a new or empty folder.")
        _play(keep, approve_itself=yes)
        say(f"\nTo look inside: perdure --workspace {shlex.quote(str(keep))} runs --children")


def _play(workspace: Path, *, approve_itself: bool) -> None:
    from ..demo import COMPLAINT, Services, Ticket, refund  # here, so that other commands do not import agents

    with Runtime(workspace) as rt:
        run = rt.submit(refund, Ticket(complaint=COMPLAINT))
    # This Runtime has no graph, so it can only watch and answer. The workers do all the work.
    with Runtime(workspace) as rt:
        _Narrator(rt, run.id, Services.beside(rt.workspace), approve_itself).play(COMPLAINT)


class _Narrator:
    def __init__(self, rt: Runtime, run_id: str, services: "Services", approve_itself: bool) -> None:
        self._rt, self._run_id, self._services, self._approve_itself = rt, run_id, services, approve_itself
        self._pause = 0.5 if console().is_terminal else 0.0
        self._findings_shown = 0

    def play(self, complaint: str) -> None:
        say(styled("A refund that survives a crash", "bold"))
        say(styled("The model is scripted, so no key is needed. The processes and the kill are real.", "dim"))
        with self._worker("silent") as first:
            self._scene(f"1. Four agents take a complaint, in process {first.pid}")
            self._line("customer", complaint)
            approval = self._question(first)
            self._tell_findings()
            if not self._approve(approval):
                self._finish(first)
                say("\nRun the demo again and approve, to see the crash.")
                return
            self._scene("2. The process dies at the worst moment")
            payment = self._until(first, self._services.bank.payments)[0]
            first.kill()
            first.wait()
            self._line("bank", f"Paid {_dollars(payment.cents)}. Its reply has not reached the workflow.")
            self._line("kill -9", styled(f"Process {first.pid} is gone.", "red"))
        with self._worker("replies") as second:
            self._scene(f"3. Process {second.pid} starts, and calls recover()")
            self._settle(self._question(second))
            self._finish(second)

    def _approve(self, question: Question) -> bool:
        arguments = question.arguments or {}
        asked = f"Refund {_dollars(arguments['cents'])} for order {arguments['order']}?"
        self._line("payments", f"Wants to call {question.tool}, which needs approval.")
        approved: bool | None = None
        if self._approve_itself or not (sys.stdin.isatty() and console().is_terminal):
            why = "as --yes says" if self._approve_itself else "since there is no terminal"
            self._line("approval", f"{asked} The demo answers yes itself, {why}.")
            approved = True
        while approved is None:
            approved = parse_yes_no(console().input(_labelled("you").append(f"{asked} [Y/n] ", "bold")) or "yes")
        self._rt.answer(question.id, approved, by="demo")
        return approved

    def _settle(self, question: Question) -> None:
        self._line("perdure", styled(f"Unknown outcome: {question.tool} began, and never reported back.", "yellow"))
        self._line("", "To call it again might pay twice, so the run asks what happened.")
        found = [payment for payment in self._services.bank.payments() if payment.reference == question.key]
        if question.kind != "unknown_outcome" or not found:
            raise PerdureError(f"The demo went wrong: the bank's ledger does not answer {question.prompt!r}.")
        self._line("ledger", f"Has a payment with this call's key: receipt {found[0].receipt}.")
        self._line("answer", f'Outcome.done("{found[0].receipt}")')
        self._rt.answer(question.id, Outcome.done(found[0].receipt), by="the bank's ledger")

    def _finish(self, worker: "subprocess.Popen[bytes]") -> None:
        self._until(worker, lambda: self._run().status == "completed")
        self._tell_findings()
        payments, calls = self._services.bank.payments(), self._services.model_log.read_text().splitlines()
        repeats = len(calls) - len(set(calls))
        if len(payments) > 1 or repeats:
            raise PerdureError(f"The demo went wrong: {len(payments)} refunds, and {repeats} repeated model calls.")
        self._scene("The run completed")
        total = _dollars(sum(payment.cents for payment in payments))
        self._line("ledger", styled(f"{counted(len(payments), 'refund')}, {total} in all", "bold green"))
        self._line("model", f"{counted(len(calls), 'call')}, {repeats} repeated")

    def _run(self) -> Run[Any]:
        run = self._rt.get(self._run_id)
        if run.status == "failed":
            raise PerdureError(f"The demo's run failed. {run.error}")
        return run

    def _question(self, worker: "subprocess.Popen[bytes]") -> Question:
        return self._until(worker, lambda: run.questions if (run := self._run()).status == "waiting" else [])[0]

    def _tell_findings(self) -> None:
        findings = self._run().state["findings"]
        for agent, text in findings[self._findings_shown :]:
            self._line(agent, text)
        self._findings_shown = len(findings)

    def _until(self, worker: "subprocess.Popen[bytes]", look: Callable[[], T]) -> T:
        deadline = time.monotonic() + _TIMEOUT
        while not (found := look()):
            if worker.poll() is not None or time.monotonic() > deadline:
                raise PerdureError(f"The demo's worker, process {worker.pid}, stopped before its work was done.")
            time.sleep(0.05)
        return found

    @contextmanager
    def _worker(self, bank: str) -> Iterator["subprocess.Popen[bytes]"]:
        # With -P, no file in the current folder can shadow a module. In a new session, the worker gets no Ctrl-C.
        command = [sys.executable, "-P", "-m", "perdure.demo", str(self._rt.workspace), bank]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def _scene(self, title: str) -> None:
        time.sleep(self._pause)
        say("\n", styled(title, "bold"))

    def _line(self, who: str, text: Piece) -> None:
        time.sleep(self._pause)
        say(_labelled(who), text)


def _labelled(who: str) -> Text:
    return Text.assemble((f"   {who:<10}", "cyan"))


def _dollars(cents: int) -> str:
    return f"${cents / 100:.2f}"
