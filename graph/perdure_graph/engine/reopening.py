"""Makes a stored run that this process has just claimed ready to go on: loaded, fitted to the code, and marked."""

from typing import TYPE_CHECKING

from perdure_checkpoint.journal import open_request
from perdure_checkpoint.storage import Mail, RunRow, Tree, busy

from ..definition.limits import Budget, Limits, total_usage
from ..definition.plan import Plan
from ..progress.fold import Progress
from ..run import Resume
from .crashes import crash_record
from .execution import Execution
from .inputs import edit, queued_record, reset_record
from .upgrades import fit

if TYPE_CHECKING:
    from .engine import Engine


async def reopen(
    engine: "Engine", plan: Plan, row: RunRow, mail: list[Mail], resume: Resume | None, parent: Execution | None
) -> Execution:
    records = []
    # An owner that shuts down lets go of its runs. One that has lost a commit may find a run still in its own name.
    has_died = row.status == "running" and row.owner not in (None, engine.owner)
    if row.head:
        loaded = await engine.load(plan, row)
        changed = fit(loaded, plan, f"Run {row.id}")
        if resume and resume.update is not None:
            edit(plan, loaded.progress, resume.update)
        if changed or (resume and resume.update is not None):
            records.append(reset_record(loaded.progress))
        if has_died and not resume:
            tree = await engine.threads.run(engine.backend.tree, row.id)
            records.append(crash_record(loaded.progress, tree.runs, engine.clock()))
        if resume:
            limits = loaded.progress.limits | (resume.limits._given() if resume.limits else {})
            records.append({"k": "resume", "limits": limits} | ({} if resume.update is None else {"edited": True}))
        records.append({"k": "status", "status": "running", "after": row.status})
    else:
        request = open_request(row, mail)
        last, loaded = await engine.thread_state(plan, row._replace(status="pending"))
        if last and last.holds:  # which was found only now, and has put this run back in the queue
            raise busy(last)
        records.append(queued_record(plan, loaded, row, request))
        if "notes" in request:
            records.append({"k": "notes", "notes": request["notes"]})
        if has_died:  # before its first record was on disk, perhaps in its first router
            records.append(crash_record(Progress(loaded.progress.codec), [row], engine.clock()))
    if parent:
        budget = parent.budget
    else:
        tree = await engine.threads.run(_checked_tree, engine, row) if row.head else Tree([row], [])
        budget = Budget(total_usage([member.usage for member in tree.runs]), Limits())
    execution = Execution(engine, plan, row, loaded, budget, parent)
    execution.only_edits = bool(resume and resume.only_edit)
    execution.journal.batch.signature = plan.shape.signature
    for record in records:
        execution.record(record)
    return execution


def _checked_tree(engine: "Engine", root: RunRow) -> Tree:
    tree = engine.backend.tree(root.id)
    engine.catalog.require_fit(tree.runs[1:])
    return tree
