"""Looks at, messages and cancels the runs that `ctx.start` began, from inside a step."""

import logging
from typing import cast

from perdure_checkpoint.errors import PerdureError
from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_graph.definition import Graph
from perdure_graph.engine import Engine, try_to_continue, unknown_outcomes
from perdure_graph.errors import LimitExceeded, summary
from perdure_graph.runs import question_from

from ...context import Context

log = logging.getLogger("perdure")


class BackgroundRuns:
    def __init__(self, ctx: Context) -> None:
        self._engine, self._row = cast(Engine, ctx._attempt.process), ctx._attempt.host.row
        self._backend, self._children = self._engine.backend, ctx._attempt.host.children

    async def statuses(self, run_ids: list[str]) -> dict[str, str]:
        """Of those that exist. It commits nothing."""
        # A read of SQLite waits for no writer, and takes less time than handing it to a thread would.
        read = self._backend.runs_by_id
        rows = await self._engine.threads.run(read, run_ids) if self._backend.server else read(run_ids)
        return {run_id: row.status for run_id, row in rows.items()}

    async def own(self, run_id: str) -> RunRow | None:
        """The run, if it was started from this thread, or from the same thread as this run's tree was."""
        backend = self._backend

        def read() -> RunRow | None:
            if not (row := backend.run(run_id)) or not (starter := backend.run(row.starter_id or "")):
                return None
            roots = [backend.run(each.root_id) or each for each in (starter, self._row)]
            return row if starter.thread == self._row.thread or roots[0].thread == roots[1].thread else None

        return await self._engine.threads.run(read)

    def graph_of(self, row: RunRow) -> Graph[object] | None:
        return plan.graph if (plan := self._engine.catalog.find_for(row)) else None

    async def has_questions(self, row: RunRow) -> bool:
        tree = await self._engine.threads.run(self._backend.tree, row.id)
        return bool(tree.at(self._engine.clock()).questions)

    async def in_doubt(self, run_ids: list[str], graph: str) -> bool:
        """Whether one of these runs of `graph`, or a run under it, has a step whose unknown outcome can be settled."""
        backend = self._backend

        def has_doubt(row: RunRow) -> bool:
            if row.status not in UNFINISHED:
                return row.holds == "unknown_outcome"
            # A step that a living owner has begun is only under way, but one that a crash cut short is in doubt.
            if not backend.is_alive(row.owner):
                return bool(unknown_outcomes(backend, [row]))
            return any(question_from(each).kind == "unknown_outcome" for each in backend.tree(row.id).questions)

        def read() -> bool:
            roots = (row for row in backend.runs_by_id(run_ids).values() if row.graph == graph)
            return any(has_doubt(each) for row in roots for each in backend.tree(row.id).everyone)

        return await self._engine.threads.run(read)

    async def stopped_at_limit(self, row: RunRow) -> bool:
        return row.status == "failed" and (await self._engine.fetch(row.id))._failed_with(LimitExceeded)

    async def shares_limits(self, row: RunRow) -> bool:
        return await self._children.is_of_family(row.id)

    async def cancel(self, row: RunRow) -> None:
        await self._engine.cancel(row)

    async def send(self, row: RunRow, text: str, key: str) -> bool:
        """Steer an agent's run, once for each `key`. False if it ended before it could read the message."""
        engine = self._engine
        plan = await engine.threads.run(engine.catalog.plan_for, row)
        # It stands for the run that a sender with this key would start on an idle thread, which is never made here.
        wanted = row._replace(id=key, address=key)
        if not await engine.steer(plan, wanted, text):
            return False
        await self.keep_going(await engine.threads.run(engine.catalog.row, row.id))
        return True

    async def keep_going(self, row: RunRow) -> None:
        """Execute it here if it can go on and nobody is seeing to that, as after a crash."""
        engine = self._engine

        async def execute() -> None:
            try:
                await try_to_continue(engine, row)
            except PerdureError as error:
                log.error("The background run %s was left as it is. %s", row.id, summary(error))

        def is_stranded() -> bool:
            return (row.status != "waiting" or engine.is_due(row)) and not self._backend.is_alive(row.owner)

        is_ours_to_move = row.graph in engine.catalog.graphs and row.id not in engine.background.started
        if row.status in UNFINISHED and is_ours_to_move and await engine.threads.run(is_stranded):
            engine.background.detached(execute())
