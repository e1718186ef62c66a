"""The transitions that remove what is stored, or sum it up. They follow the rules of `transitions.py`."""

from typing import Any

from ..errors import NotFound, ThreadBusy
from .queries import RUN, UNSUMMED_CHILDREN
from .rows import (
    UNFINISHED,
    RunRow,
    Snapshot,
)
from .sums import Sum
from .transitions import FLEET_LOCK, Transitions

_ADD_DELETION = "INSERT INTO deletions SELECT (SELECT coalesce(max(n), 0) + 1 FROM deletions),"
_OF_RUN = "run = (SELECT n FROM runs WHERE id = ?)"
_UNSUMMED = f"INDEXED BY runs_unsummed WHERE {UNSUMMED_CHILDREN}"
_OUTER_ID = "child.id || ''"  # SQLite looks a bare column up in no index of an expression


class Retention(Transitions):
    def sum_up(self, run_id: str) -> None:
        """Add a run's completed children to its `below`, so that brief trees leave them out.

        A child is added only once all of its own children have been, since until then its total may change.
        """
        self._lock(runs=[run_id])
        if run := self.run(run_id):
            self._sum_up(run)

    def _sum_up(self, run: RunRow) -> RunRow:
        """Returns the run's new row. A row that is damaged is left as it is, for `verify` to report."""
        completed = self._rows(
            f"SELECT EXISTS (SELECT 1 FROM runs {_UNSUMMED.format(_OUTER_ID)}),"
            f" EXISTS (SELECT 1 FROM questions WHERE run_id = child.id), {RUN.replace('runs.', 'child.')}"
            f" FROM runs child {_UNSUMMED.format('?')} AND status = 'completed'",
            run.id,
        )
        if (before := Sum.below(run)) is None:
            return run
        added = {}
        for has_children, has_asked, *fields in completed:
            child = RunRow._make(fields)
            if has_children:
                self._lock(runs=[child.id])
                child = self._sum_up(self.run(child.id) or child)
                if self._rows(f"SELECT 1 FROM runs {_UNSUMMED.format('?')} LIMIT 1", child.id):
                    continue
            if total := Sum.of(child, has_asked=bool(has_asked)):
                added[child.id] = total
        if added:
            run = run._replace(below=Sum.total([before, *added.values()]).sealed(run.id))
            self._execute("UPDATE runs SET below = ? WHERE id = ?", run.below, run.id)
            for child_id in added:
                self._execute("UPDATE runs SET summed = 1 WHERE id = ?", child_id)
        return run

    def _forget_sums_above(self, runs: list[RunRow]) -> None:
        """These runs are about to be deleted, so the runs that they descend from must stop counting them."""
        seen = {run.id for run in runs}
        for run in runs:
            while (above := run.parent_id or run.starter_id) and above not in seen:
                seen.add(above)
                self._lock(runs=[above])
                if not (ancestor := self.run(above)):
                    break
                if (run := ancestor).below is not None:
                    self._execute("UPDATE runs SET below = NULL WHERE id = ?", above)
                    for column in ("parent_id", "starter_id"):
                        self._execute(f"UPDATE runs SET summed = 0 WHERE {column} = ?", above)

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
        self._forget_sums_above(runs)
        for run in runs:
            self._delete_records(_OF_RUN, run.id)
            for table in ("questions", "mail", "listeners", "notices", "steering_keys", "dropped"):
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
