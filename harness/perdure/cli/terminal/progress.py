"""A live account of running work, on stderr, when that is a terminal."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from perdure_checkpoint.errors import PerdureError
from perdure_graph.progress import Event, TaskEvent

from ...display import one_line
from ...runtime import Runtime
from .output import console

_ROWS = 16
_MARKS = {"failed": ("✗", "red"), "started": ("·", "dim"), "waiting": ("…", "yellow"), "completed": ("✓", "green")}


class Board:
    """A line for each node, however many tasks it has. The nodes of child runs are indented."""

    def __init__(self, roots: Iterable[str] = ()) -> None:
        self.roots = list(roots)
        self.over = False
        self._counts: dict[tuple[bool, str], Counter[str]] = {}
        self._unfinished: dict[tuple[str, int], str] = {}
        self._spinner = Spinner("dots", style="cyan")
        self._lock = threading.Lock()

    def add(self, event: Event) -> None:
        if not self.roots:
            self.roots.append(event.run_id)
        if isinstance(event, TaskEvent):
            status, task = "started" if event.status == "retrying" else event.status, (event.run_id, event.task_id)
            with self._lock:
                counts = self._counts.setdefault((event.run_id not in self.roots, event.node), Counter())
                if earlier := self._unfinished.pop(task, None):
                    counts[earlier] -= 1
                counts[status] += 1
                if status != "completed":
                    self._unfinished[task] = status

    def __rich__(self) -> RenderableType:
        with self._lock:
            rows = [(key, +counts) for key, counts in self._counts.items()]
        # A long graph shows its latest nodes.
        lines = [self._line(child, node, counts) for (child, node), counts in rows[-_ROWS:]]
        return Group(*lines) if lines or self.over else self._spinner

    def _line(self, child: bool, node: str, counts: Counter[str]) -> Text:
        mark: Text | RenderableType = next(Text(*_MARKS[status]) for status in _MARKS if counts[status])
        if counts["started"] and not self.over:
            mark = self._spinner.render(datetime.now(UTC).timestamp())
        assert isinstance(mark, Text)
        tally = f"  {counts['completed']:,}/{counts.total():,}" if counts.total() > 1 else ""
        return Text.assemble("  " * child, mark, " ", one_line(node, 60), (tally, "dim"))


def on_terminal() -> bool:
    return console(stderr=True).is_interactive


@contextmanager
def showing(board: Board) -> Iterator[None]:
    with Live(board, console=console(stderr=True)) as live:
        live.console.show_cursor()  # or a kill would leave the terminal without one
        try:
            yield
        finally:
            board.over = True


@contextmanager
def watching(rt: Runtime, run_ids: Iterable[str]) -> Iterator[None]:
    """Show the progress of stored runs, with what they did earlier, while the body continues them."""
    if not on_terminal():
        yield
        return
    board, finished = Board(run_ids), threading.Event()

    def follow(run_id: str) -> None:
        offset, last_look = 0, False
        with suppress(PerdureError):  # the command itself meets the same trouble, and reports it
            while not last_look:  # until the run has an owner, `events` returns at once, so it is called again
                last_look = finished.wait(0.05)
                for event in rt.events(run_id, after=offset):
                    board.add(event)
                    offset = event.offset

    followers = [threading.Thread(target=follow, args=(run_id,), daemon=True) for run_id in board.roots]
    with showing(board):
        for follower in followers:
            follower.start()
        try:
            yield
        finally:
            finished.set()
            for follower in followers:
                follower.join(1 / len(followers))  # one that follows another process's run may not end yet
