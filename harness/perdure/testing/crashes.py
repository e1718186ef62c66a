"""Runs a workflow with a crash on either side of each commit, and compares each outcome with that of no crash."""

import itertools
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.sqlite import SqliteBackend
from perdure_graph.definition import Graph
from perdure_graph.runs import Limits, Run

from .clock import Clock
from .findings import CrashReport, findings_of, symptoms
from .scratch import on_its_own_loop
from .trial import Answers, Point, Trial, Workflow

S = TypeVar("S")


def crash_matrix(
    graph: Graph[S],
    input: Any,
    *later_inputs: Any,
    answers: Answers | None = None,
    signals: Iterable[tuple[str, Any]] | Mapping[str, Any] = (),
    deps: Callable[[], Any] | None = None,
    effects: Callable[[Any], Any] | None = None,
    result: Callable[[Run[S]], Any] | None = None,
    repeatable: Collection[str] = (),
    commits: Iterable[int] | None = None,
    types: Iterable[Any] = (),
    limits: Limits | None = None,
    labels: Mapping[str, str] | None = None,
    context: Any = None,
    clock: Clock | None = None,
    check: bool = True,
) -> CrashReport:
    """Run a workflow again and again, crashing before or after one commit and recovering on a new Runtime.

    It raises `AssertionError` with a report if a crash changes the result or repeats an effect, unless `check` is off.
    Steps are really called, so give it fakes: `deps()` makes new ones for each trial, and `effects(deps)` says what was
    done to them. `answers` maps tools' names or words of prompts to answers, or is a function of the `Question`.
    A run may fail if it then undoes its steps, and the undo is crashed too.
    """
    __tracebackhide__ = True
    if deps is not None and not callable(deps):
        raise InvalidInput("Each trial needs deps of its own, so pass a function that makes them: deps=FakeBank.")
    if effects is not None and not callable(effects):
        raise InvalidInput("effects is a function of a trial's deps, as in effects=lambda bank: bank.payments.")
    if not (answers is None or callable(answers) or isinstance(answers, Mapping)):
        raise InvalidInput(
            f"answers is a dict by words of the prompt, or a function of the question, not {answers!r:.60}."
        )
    chosen = None if commits is None else sorted(set(commits))
    if chosen is not None and (not chosen or chosen[0] < 1):
        raise InvalidInput("commits needs at least one number, and they count from 1.")
    sent = list(signals.items() if isinstance(signals, Mapping) else signals)
    inputs = [input, *later_inputs]
    workflow = Workflow(
        graph, inputs, answers or {}, sent, deps, effects, result, [*types], limits, clock or Clock(), labels, context
    )
    with tempfile.TemporaryDirectory(prefix="perdure-trials-") as folder:
        clean, trials = on_its_own_loop(_trials(workflow, Path(folder), chosen))
    harmless = [repeatable] if isinstance(repeatable, str) else repeatable
    crashes = [trial.crash or "" for trial in trials]
    report = CrashReport(graph.name, crashes, findings_of(clean, trials, harmless), clean.undone_after)
    if check and report.findings:
        raise AssertionError(str(report))
    return report


async def _trials(workflow: Workflow, folder: Path, commits: list[int] | None) -> tuple[Trial, list[Trial]]:
    numbers = itertools.count()
    SqliteBackend(empty := folder / "empty").close()  # copying it costs less than creating it

    async def attempt(point: Point | None) -> Trial:
        workspace = Path(shutil.copytree(empty, folder / str(next(numbers))))
        await (trial := Trial(workflow, workspace, point)).run()
        shutil.rmtree(workspace, ignore_errors=True)
        if trial.failure and not trial.crash:
            raise trial.failure
        return trial

    clean, trials = await attempt(None), list[Trial]()
    for symptom in symptoms(clean, await attempt(None)):
        raise InvalidInput(
            f"Two runs with no crash differ, so a crash cannot be judged. {symptom.message} Make the fakes anew in "
            "deps=, take times and ids from ctx.now() and ctx.uuid(), or choose what to compare with result=."
        )
    # Parallel work groups into commits by its timing, so there is no telling beforehand how many there are.
    for commit in commits or itertools.count(1):
        before = await attempt(Point(commit, "before"))
        if commit >= clean.commits and not before.crash:
            break
        trials += [trial for trial in (before, await attempt(Point(commit, "after"))) if trial.crash]
    # For the same reason a commit may have had another number in its own trial, and so have been passed over.
    for side in () if commits else ("before", "after"):
        met = {mark for trial in trials if trial.crashed_on(side) for mark in trial.marks[-1]}
        for mark in itertools.chain.from_iterable(clean.marks):
            if mark not in met and (trial := await attempt(Point(mark, side))).crash:
                trials.append(trial)
                met.update(trial.marks[-1])
    if not trials:
        raise InvalidInput(f"The workflow makes {clean.commits} commits, and commits= names none of them.")
    return clean, trials
