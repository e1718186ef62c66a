"""Decides when a run's completed children are summed up in its row, so that later readers need not visit them."""

import asyncio

from perdure_checkpoint.journal import Committer
from perdure_checkpoint.storage import Backend, Tree

_AT_ONCE = 16  # so a run with few children costs no write, and one with many costs one for every so many
_MOST_PARENTS = 10_000


class Sums:
    def __init__(self, backend: Backend, committer: Committer) -> None:
        self._backend, self._committer = backend, committer
        self._completed: dict[str, int] = {}  # for each parent, its children that have completed here since its sum

    def note_release(self, tree: Tree) -> None:
        """Called with the brief tree of each run that this process lets go."""
        row = tree.runs[0]
        self._completed.pop(row.id, None)
        if len(members := tree.everyone) > _AT_ONCE:  # with those that completed elsewhere, or before a restart
            children = (each for each in members if row.id in (each.parent_id, each.starter_id))
            if sum(child.status == "completed" for child in children) >= _AT_ONCE:
                self._sum_up(row.id)
        if row.status == "completed" and (parent_id := row.parent_id or row.starter_id):
            if (count := self._completed.pop(parent_id, 0) + 1) >= _AT_ONCE:
                self._sum_up(parent_id)
            else:
                self._completed[parent_id] = count
            if len(self._completed) > _MOST_PARENTS:  # a starter may have ended before its children, or be elsewhere
                del self._completed[next(iter(self._completed))]

    def _sum_up(self, run_id: str) -> None:
        """Nobody waits for it. If it fails, the children stay in the tree until the next time."""
        self._committer.write(self._backend.sum_up, run_id).add_done_callback(asyncio.Future.exception)
