"""`resume`: continues a failed or orphaned run, perhaps after an edit, or says why it cannot go on."""

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_graph.definition import Plan
from perdure_graph.engine import Engine, was_undone
from perdure_graph.runs import Result, Resume

from ..workers import to_the_end
from .detaching import within

_FOLLOWED = "was followed by another on its thread"
_CANCELLED, _REFUSED = "was cancelled, which is final", "never started: its input was refused"


async def resume_run(engine: Engine, run_id: str, resume: Resume, wait: float | None) -> Result:
    row = await engine.threads.run(engine.catalog.root_of, run_id)
    if row.status == "failed" and (await engine.fetch(row.id))._was_undone:
        raise was_undone(row.id)
    if resume.update is not None and row.id != run_id:
        return await _resume_with_edited_child(engine, row, run_id, resume, wait)
    if not row.head and row.status in UNFINISHED and resume != Resume():
        raise InvalidInput(
            f"Run {row.id} is queued and has not started, so it takes no update or new limits. Cancel it, and "
            "submit it again."
        )
    if row.status == "waiting" and resume == Resume() and not await engine.threads.run(engine.is_due, row):
        tree = await engine.threads.run(engine.backend.tree, row.id)
        await engine.threads.run(engine.catalog.require_fit, tree.runs)
        return Result(await engine.fetch(row.id))
    if row.status != "completed" and (
        result := await within(engine, wait, row, engine.proceed(row, [*UNFINISHED, "failed"], resume))
    ):
        return await to_the_end(engine, result) if wait is None else result
    run = await engine.fetch(row.id)
    if run.status in ("cancelled", "failed"):
        raise _cannot_resume(run.id, _CANCELLED if run.status == "cancelled" else _FOLLOWED if row.head else _REFUSED)
    if run.status == "completed" and resume.update:
        raise InvalidInput(
            f"Run {run.id} has completed, so an update cannot change it. Start another run on its thread, or fork "
            "one of its checkpoints."
        )
    return Result(run)


async def _resume_with_edited_child(
    engine: Engine, root: RunRow, child_id: str, resume: Resume, wait: float | None
) -> Result:
    """The child is edited while its root is owned here. So an edit is made only if the root goes on from it."""

    def check(root: RunRow) -> tuple[RunRow, Plan]:
        child = engine.catalog.row(child_id)
        if root.status not in ("failed", "waiting") or engine.catalog.is_left_behind(child):
            raise _cannot_edit(root, child)
        require_resumable(engine, root)
        return child, engine.catalog.plan_for_edit(child)

    async def edit(root: RunRow) -> None:
        child, plan = await engine.threads.run(check, root)
        only_edit = Resume(None, resume.update, True)
        if not await engine.proceed(child, ["failed", "waiting", "running"], only_edit, plan=plan):
            raise _cannot_edit(root, child)

    await engine.threads.run(check, root)  # so that most refusals write nothing
    work = engine.proceed(root, ["failed", "waiting"], Resume(resume.limits), first=edit)
    if result := await within(engine, wait, root, work):
        return await to_the_end(engine, result) if wait is None else result
    await engine.threads.run(lambda: check(engine.catalog.row(root.id)))  # which says why, if the root has changed
    raise _cannot_resume(root.id, _FOLLOWED)


def _cannot_edit(root: RunRow, child: RunRow) -> InvalidInput:
    return InvalidInput(
        f"The child run {child.id} is {child.status} under the {root.status} run {root.id}, and will not go on "
        "from its state, so an update cannot change it. Give the update to the root, or fork a checkpoint."
    )


def require_resumable(engine: Engine, root: RunRow) -> None:
    """Raise what resuming a root run that has stopped would raise here, and change nothing. It blocks."""
    if root.status == "cancelled" or not root.head:
        raise _cannot_resume(root.id, _CANCELLED if root.status == "cancelled" else _REFUSED)
    if engine.catalog.get(root.id)._was_undone:
        raise was_undone(root.id)
    if (last := engine.backend.last_started(root.thread)) and last.id != root.id:
        raise _cannot_resume(root.id, _FOLLOWED)
    engine.catalog.plan_for(root)
    engine.catalog.require_fit(engine.backend.tree(root.id).runs)


def _cannot_resume(run_id: str, why: str) -> InvalidInput:
    return InvalidInput(f"Run {run_id} {why}. Start a new run, or fork one of the thread's checkpoints.")
