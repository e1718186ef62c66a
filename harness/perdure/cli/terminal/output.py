"""Results go to stdout and diagnostics to stderr. Markup and escape codes in users' text are never obeyed."""

import json
import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import IO, Annotated, Any, TextIO, TypeAlias

import typer
from rich.console import Console
from rich.text import Text

from perdure_checkpoint.errors import StorageError

from ...display import one_line, plain, safe
from .passwords import masked

DONE, FAILED, BAD_INPUT, WAITING = 0, 1, 2, 3

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Piece: TypeAlias = str | Text

_STATUS_STYLES = {"completed": "green", "failed": "red", "waiting": "yellow", "retrying": "yellow", "running": "cyan"}
_real_stdout: list[TextIO] = []  # the real stdout, while the user's code has stderr in its place
_owns_process = False


def styled(text: str, style: str) -> Text:
    return Text(safe(text), style)


def status_text(status: str) -> Text:
    return styled(status, _STATUS_STYLES.get(status, ""))


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def console(*, stderr: bool = False) -> Console:
    file = sys.stderr if stderr else _stdout()
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(*pieces: Piece) -> None:
    """Print a line of the result."""
    _write(console(), _joined(pieces))


def note(*pieces: Piece) -> None:
    """Print a line that is not part of the result."""
    _write(console(stderr=True), _joined(pieces))


def complain(message: str) -> None:
    note(styled("error: ", "bold red"), one_line(masked(message)))


def print_traceback(error: BaseException) -> None:
    note("".join(traceback.format_exception(error)).rstrip())


def print_json(value: Any, indent: int | None = 2) -> None:
    _print(json.dumps(plain(value), indent=indent), _stdout())


def print_result(as_json: bool, data: Any, text: str) -> None:
    """Print `data` for a program, or else `text` for a person."""
    if as_json:
        print_json(data)
    else:
        say(text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Piece]]) -> None:
    """One line for each row, with no id ever cut, however narrow the terminal."""
    lines = [[styled(header.upper(), "bold") for header in headers]]
    lines += [[cell if isinstance(cell, Text) else Text(one_line(cell)) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    for line in lines:
        for cell, width in zip(line[:-1], widths, strict=False):
            cell.pad_right(width - cell.cell_len)
    screen = console()
    if screen.is_terminal:  # the last column is free text, so it is the one that is cut
        for line in lines:
            line[-1].truncate(max(screen.width - sum(widths[:-1]) - 2 * len(widths), 20), overflow="ellipsis")
    say(Text("\n").join(Text("  ").join(line) for line in lines))


def print_fields(fields: Iterable[tuple[str, Piece | None]]) -> None:
    """Labels beside their values, leaving out the empty ones. A value's later lines are indented."""
    for label, value in fields:
        if value:
            say(styled(f"{label:<10} ", "dim"), Text("\n" + " " * 11).join(_joined([value]).split("\n")))


def redirect_prints() -> None:
    """What the user's code prints must not get into a result that a program reads.

    That includes the programs that it starts, its C libraries and its exit handlers, so the descriptor is moved too.
    """
    if _real_stdout:
        return
    results = sys.stdout
    with suppress(OSError, AttributeError):  # a stream with no descriptor
        if _owns_process and results.fileno() == 1:
            results.flush()
            results = open(os.dup(1), "w", encoding=results.encoding, errors=results.errors)  # noqa: SIM115
            os.dup2(2, 1)
    _real_stdout.append(results)
    sys.stdout = sys.stderr


@contextmanager
def printing_results(*, owns_process: bool) -> Iterator[None]:
    """Wraps a command. If it redirected stdout and the process goes on, this puts stdout back."""
    global _owns_process
    _owns_process, before = owns_process, sys.stdout
    try:
        yield
    finally:
        if _real_stdout and _real_stdout[0] is not before:
            with suppress(OSError):  # a failed write has been reported
                _real_stdout.pop().close()
        elif _real_stdout:
            sys.stdout = _real_stdout.pop()


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("perdure"), _Notes(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Later lines, such as a traceback's, are indented, so that none can pass for a message of its own."""
        first, *rest = masked(self.format(record)).split("\n")
        note(styled(f"{record.levelname.lower()}: ", "yellow"), "\n  ".join([one_line(first), *rest]))


def _stdout() -> TextIO:
    return _real_stdout[0] if _real_stdout else sys.stdout


def _joined(pieces: Iterable[Piece]) -> Text:
    return Text.assemble(*(piece if isinstance(piece, Text) else safe(piece) for piece in pieces))


def _write(target: Console, text: Text) -> None:
    if target.is_terminal:
        target.print(text)
    else:  # rich would turn tabs into spaces, and is slow on long results
        _print(text.plain, target.file)


def _print(text: str, file: IO[str]) -> None:
    try:
        print(text, file=file, flush=True)
    except BrokenPipeError:  # the reader has seen enough, and Typer ends quietly
        raise
    except OSError as error:
        if file is sys.stderr:  # there is nowhere left to say so
            raise
        with suppress(OSError):  # or else Python would try again as it exits
            file.close()
        raise StorageError(f"Cannot write the output: {error.strerror}. Send it somewhere else.") from error
