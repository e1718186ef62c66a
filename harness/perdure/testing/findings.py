"""What went wrong in a trial, in words, and the report that gathers it."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from perdure_graph.errors import summary
from perdure_graph.runs import RunFailed

from .comparing import first_difference
from .steps import Place
from .trial import Trial

Kind = Literal["effect", "step", "undo", "question", "result", "failure"]

_USE_A_STEP = "Move it into ctx.step(...), whose outcome is recorded and replayed."
_SHOWN_POINTS = 3


@dataclass(frozen=True)
class Finding:
    """One problem, with every crash that showed it. One with no `crashes` shows without any."""

    kind: Kind
    message: str
    remedy: str
    nodes: list[str]
    crashes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        more = len(self.crashes) - _SHOWN_POINTS
        crashes = [*self.crashes[:_SHOWN_POINTS], *[f"and at {more} more"] * (more > 0)]
        lines = [self.message, *[f"where:  {', '.join(self.nodes)}"] * bool(self.nodes)]
        lines += ["crash:  " + ("\n           ".join(crashes) or "none is needed: a wait or a retry runs a node again")]
        return "\n   ".join([*lines, f"remedy: {self.remedy}"])


@dataclass(frozen=True)
class CrashReport:
    """What `crash_matrix` found. `crashes` says where each crash was.

    `undone_after` is the run's error, if with no crash it fails and is undone.
    """

    graph: str
    crashes: list[str]
    findings: list[Finding]
    undone_after: str | None = None

    def __str__(self) -> str:
        found = {0: "no problem", 1: "1 problem"}.get(len(self.findings), f"{len(self.findings)} problems")
        parts = [f"{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        ending = f" With no crash, it is undone after {self.undone_after}" * bool(self.undone_after)
        return "\n\n".join([f"{len(self.crashes)} crashes of {self.graph!r} showed {found}.{ending}", *parts])


class Symptom(NamedTuple):
    """A problem as one trial showed it. Those with the same `subject` are reported as one finding."""

    kind: Kind
    subject: object
    message: str
    remedy: str
    places: Collection[Place]


def findings_of(clean: Trial, trials: list[Trial], repeatable: Collection[str]) -> list[Finding]:
    always = list(_unrecorded_effects(clean, repeatable))
    seen: dict[object, list[tuple[Symptom, Trial]]] = {}
    for trial in trials:
        for symptom in (*_unrecorded_effects(trial, repeatable), *symptoms(clean, trial)):
            if symptom not in always:
                seen.setdefault((symptom.kind, symptom.subject), []).append((symptom, trial))
    findings = [
        Finding(symptom.kind, symptom.message, symptom.remedy, list(map(str, symptom.places))) for symptom in always
    ]
    for group in seen.values():
        symptom, suspects = group[0][0], [set(symptom.places) for symptom, _ in group if symptom.places] or [set()]
        places = set.intersection(*suspects) or set.union(*suspects)
        crashes = list(dict.fromkeys(trial.crash or "" for _, trial in group))
        findings.append(Finding(symptom.kind, symptom.message, symptom.remedy, sorted(map(str, places)), crashes))
    return findings


def symptoms(clean: Trial, trial: Trial) -> Iterator[Symptom]:
    if error := trial.failure:
        yield _failure(trial, (error.run.error if isinstance(error, RunFailed) else None) or summary(error))
        return
    if trial.undone_after and not clean.undone_after:
        yield _failure(trial, trial.undone_after)
        return
    yield from _repeated_steps(clean, trial)
    yield from _undos(clean, trial)
    for place in trial.asked - clean.asked:
        remedy = "A question is known by its wording. Take what changes in it from ctx.now(), ctx.uuid() or a step."
        yield Symptom("question", place, "A question is asked again.", remedy, [place])
    yield from _effects(clean, trial)
    if difference := first_difference(clean.result, trial.result):
        remedy = "Keep what a node needs in the state, and read or change anything else inside ctx.step(...)."
        message = f"The result differs: {difference}."
        yield Symptom("result", difference.path, message, remedy + _unless_idempotent(trial), trial.cut)


def _unrecorded_effects(trial: Trial, repeatable: Collection[str]) -> Iterator[Symptom]:
    for effect in sorted(trial.audit.repeated):
        if effect.place.node not in repeatable:
            message = f"Code outside a step {effect.what} again{f', at {effect.line}' * bool(effect.line)}."
            remedy = f"{_USE_A_STEP} If that is harmless, pass repeatable=[{effect.place.node!r}]."
            yield Symptom("effect", (effect.place, effect.line or effect.what), message, remedy, [effect.place])


def _failure(trial: Trial, text: str) -> Symptom:
    remedy = "A node must make the same ctx calls each time it runs, and depend on nothing that its last try changed."
    places = [trial.failed_in] if trial.failed_in else trial.cut
    return Symptom(
        "failure", (trial.failed_in, text.partition(":")[0]), f"The run cannot finish. {text}", remedy, places
    )


def _repeated_steps(clean: Trial, trial: Trial) -> Iterator[Symptom]:
    for place, name in sorted(trial.steps.repeated - clean.steps.repeated):
        remedy = "Have its recover function return Outcome.retry() only if the first call did not happen."
        yield Symptom("step", (place, name), f"Step {name!r} is not idempotent, and is called again.", remedy, [place])


def _undos(clean: Trial, trial: Trial) -> Iterator[Symptom]:
    remedy = (
        "Have the recover functions of the step and of its undo say what really happened, and decide whether to undo "
        "from recorded calls alone."
    )
    for name in sorted(clean.steps.undone | trial.steps.undone):
        if more := trial.steps.standing(name) - clean.steps.standing(name):
            what = "is left standing, and without a crash it is undone" if more > 0 else "is undone once too often"
            yield Symptom("undo", (name, more > 0), f"Step {name!r} {what}.", remedy, trial.cut)


def _effects(clean: Trial, trial: Trial) -> Iterator[Symptom]:
    remedy = _USE_A_STEP + _unless_idempotent(trial)
    if not isinstance(clean.effects, list) or not isinstance(trial.effects, list):
        if difference := first_difference(clean.effects, trial.effects, "effects"):
            yield Symptom("effect", difference.path, f"An effect differs: {difference}.", remedy, trial.cut)
        return
    wanted, made = (
        Counter(json.dumps(e, ensure_ascii=False, sort_keys=True) for e in t.effects) for t in (clean, trial)
    )
    for effect in (made - wanted) + (wanted - made):
        times = {0: "never happens", 1: "happens once", 2: "happens twice"}
        message = f"The effect {effect:.200} {times.get(made[effect], f'happens {made[effect]} times')}, and without a "
        message += f"crash it {times.get(wanted[effect], f'happens {wanted[effect]} times')}."
        yield Symptom("effect", effect, message, remedy, trial.cut)


def _unless_idempotent(trial: Trial) -> str:
    names = ", ".join(map(repr, sorted(trial.steps.redone)))
    return f" If it is the work of step {names}, that step is not idempotent, so do not say it is." * bool(names)
