"""The transitions that remove what is stored. They follow the rules of `transitions.py`."""

from typing import Any

from ..errors import NotFound, ThreadBusy
from .rows import (
    UNFINISHED,
    RunRow,
    Snapshot,
)
from .transitions import FLEET_LOCK, Transitions

_ADD_DELETION = "INSERT INTO deletions SELECT (SELECT coalesce(max(n), 0) + 1 FROM deletions),"
_OF_RUN = "run = (SELECT n FROM runs WHERE id = ?)"


class Retention(Transitions):
    def prune(self, thread: str, base: Snapshot) -> None:
        """Replace a thread's records up to `base.seq` by that snapshot."""
        self._lock([thread])
        ours = "run IN (SELECT n FROM runs WHERE thread = ?)"
        # There is none if another process has pruned as far already.
        for (run_id,) in self._rows(
            "SELECT runs.id FROM runs JOIN records ON run = n WHERE thread = ? AND seq = ?", thread, base.seq
        ):
            self._execute("DELETE FROM snapshots WHERE thread = ? AND seq <= ?", thread, base.seq)
            self._add_snapshot(run_id, base)
            self._delete_records(f"{ours} AND seq <= ?", thread, base.seq)

    def delete(self, thread: str, up_to: int) -> int | None:
        """Remove a thread's runs and their descendants' threads, and count the runs. `ThreadBusy` if any is needed.

        If they have a record past the offset `up_to`, remove nothing and return None.
        """
        threads, included, runs, kept_children = [thread], {thread}, list[RunRow](), list[RunRow]()
        self._lock([FLEET_LOCK])
        for name in threads:
            self._lock([name])
            members = self.runs(thread=name)
            self._lock(runs=[run.id for run in members])
            runs += members
            for child in (child for run in members for child in self.tree(run.id).everyone[1:]):
                # A thread that the user named may hold other runs too, and is theirs to delete.
                if child.thread == child.id and child.thread not in included:
                    included.add(child.thread)
                    threads.append(child.thread)
                elif child.thread not in included:
                    kept_children.append(child)
        if not runs and not self._rows("SELECT 1 FROM signals WHERE thread = ? LIMIT 1", thread):
            raise NotFound(f"There is no thread {thread!r} in this workspace. `perdure runs` lists them.")
        for run in runs:
            starter = self.run(run.starter_id) if run.starter_id else None  # which may yet join it
            for root in (self.run(each.root_id) or each for each in filter(None, (run, starter))):
                if root.status in UNFINISHED or (root.status == "failed" and root.thread not in included):
                    raise ThreadBusy(
                        f"The {root.status} run {root.id} needs thread {run.thread!r}. Cancel that run first."
                    )
        for child in kept_children:
            if child.status in UNFINISHED:  # under a failed parent, and nothing else could ever continue it
                raise ThreadBusy(
                    f"The {child.status} run {child.id} on thread {child.thread!r} needs its parent, which would be "
                    f"deleted with thread {thread!r}. Cancel run {child.root_id} first."
                )
        if any(self._rows(f"SELECT 1 FROM records WHERE {_OF_RUN} AND id > ? LIMIT 1", run.id, up_to) for run in runs):
            return None
        for run in runs:
            self._delete_records(_OF_RUN, run.id)
            for table in ("questions", "mail", "listeners", "notices", "steering_keys"):
                self._execute(f"DELETE FROM {table} WHERE run_id = ?", run.id)
            self._execute(
                f"{_ADD_DELETION} id, parent_id, graph, created_at, head, usage FROM runs WHERE id = ?", run.id
            )
        if not runs:
            self._execute(f"{_ADD_DELETION} '', NULL, '', 0, 0, ''")
        for name in threads:
            self._delete_thread(name)
        return len(runs)

    def _delete_records(self, where: str, *values: Any) -> None:
        self._execute(f"DELETE FROM records WHERE {where}", *values)

    def _delete_thread(self, thread: str) -> None:
        for table in ("runs", "snapshots", "signals"):
            self._execute(f"DELETE FROM {table} WHERE thread = ?", thread)
