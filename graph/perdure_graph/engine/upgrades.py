"""Fits stored progress to the code that is here now, or says exactly why it does not fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticUndefined

from perdure_checkpoint.codec import REDUCING, Codec, Json, find_unknown, same
from perdure_checkpoint.errors import InvalidInput, did_you_mean

from ..definition import END, START, Plan
from ..errors import IncompatibleGraph, explain, summary
from ..progress import Activation, Arrivals, Link, Progress, View, Write, links_since, merge
from ..state import DERIVED, PRIVATE, Retyping, Values, WrongType, adapter_for
from .loading import Loaded

_EMPTY: dict[str, Any] = {"append": [], "merge": {}}
_ABSENT = object()


def fit(loaded: Loaded, plan: Plan, subject: str) -> bool:
    """Change `loaded` in memory to suit the plan. False if it suits it as it is."""
    if (progress := loaded.progress).undoing:  # it will never run a node again
        return False
    upgrade = Upgrade(progress, plan, subject)
    changed = progress.shape.signature != plan.shape.signature
    if changed:
        upgrade.rename_nodes()
        converted = upgrade.convert_views() | upgrade.convert_sends()
        # Format 1 recorded no types of members, and their absence alone is no change.
        changed = converted or bool(progress.shape.types) or progress.shape != replace(plan.shape, types={})
        if changed:
            progress.shape = plan.shape
    elif loaded.suspect:
        for view in progress.views():
            upgrade.require_known(view.values)
    for holder, index in _send_places(progress):
        upgrade.require_known({"a Send's argument": progress.codec.decode(holder[index])})
    return changed


class Upgrade:
    def __init__(self, progress: Progress, plan: Plan, subject: str) -> None:
        self._progress, self._plan, self._subject = progress, plan, subject
        self.codec: Codec = progress.codec
        self._old, self.new = progress.shape, plan.shape
        if self._old.version > self.new.version:
            raise IncompatibleGraph(
                f"{subject} was written by version {self._old.version} of graph {plan.name!r}, and this is version "
                f"{self.new.version}. Continue it with the newer code."
            )
        self._retyping = Retyping(self._old.types, self.new.types)
        versions = range(self._old.version, self.new.version)
        self._migrations = [plan.migrations[version] for version in versions if version in plan.migrations]

    def rename_nodes(self) -> None:
        progress = self._progress
        for place in progress.places():
            place.node = self._renamed_or_refused(place.node)
            place.scope = {self.renamed(node): activation for node, activation in place.scope.items()}
            if isinstance(place, Activation):
                for choice in (choice for task in place.tasks for choice in task.goto or ()):
                    choice[0] = self._renamed_or_refused(choice[0])
            else:
                place.source = self.renamed(place.source)
        arrivals, progress.arrivals = progress.arrivals, Arrivals()
        for arrival in arrivals:
            progress.arrivals.add(arrival)

    def convert_sends(self) -> bool:
        """Whether any argument of a `Send` had to be converted."""
        changed = False
        for holder, index in _send_places(self._progress):
            argument = self.codec.decode(holder[index])
            if (converted := self._retyped("a Send's argument", argument)) is not argument:
                holder[index], changed = self.codec.encode(converted), True
        return changed

    def convert_views(self) -> bool:
        """Convert the state of every branch. False if none needed it."""
        views = list(dict.fromkeys(self._progress.views()))
        if self._old.fields == self.new.fields and not any(migration.fn for migration in self._migrations):
            for view in views:
                self.require_known(view.values)
            if all(self._retyped(name, value) is value for view in views for name, value in view.values.items()):
                return False
        defaults: Values = {}  # one default for all branches, even if it is random
        converted = {view: self.convert(view.values, defaults) for view in views}
        moves = _WriteMigrator(self, views, defaults) if any(view.log for view in views) else None

        def change(view: View) -> View:
            if moves is None:
                return View(self.codec, converted[view])
            writers: dict[str, frozenset[int]] = {}
            for old, ids in view.writers.items():
                writers |= {new: ids | writers.get(new, ids) for new in moves.targets(old)}
            return View(self.codec, converted[view], None, moves.log(view.log), writers)

        joined = merge(self._progress.branches()).view.values
        self._progress.replace_views(change)
        if moves:  # the moves are inferred, so check that migrating and joining give one state in either order
            expected, found = self.convert(joined, defaults), merge(self._progress.branches()).view.values
            for name in sorted(expected.keys() | found.keys()):
                a, b = expected.get(name), found.get(name)
                moves.require(name, same(a, b) or _close(a, b))
        return True

    def convert(self, old: Values, defaults: Values) -> Values:
        """A stored state as the present code would have stored it."""
        schema = self._plan.schema
        migrated = self.migrate({name: value for name, value in old.items() if name != PRIVATE})
        self.require_known(migrated)
        for name in migrated.keys() - schema.fields.keys():
            raise self.refusal(f"its state has the field {name!r}, which {schema.name} lacks", name, schema.fields)
        values: Values = {}
        for name, field in schema.fields.items():
            if name not in migrated:
                if (default := defaults.setdefault(name, schema.default(name, values))) is not PydanticUndefined:
                    values[name] = default
                elif schema.needs_value(field):
                    raise self.refusal(f"{schema.name} needs the field {name!r}, which its state lacks")
                continue
            is_migrated = name not in old or not same(migrated[name], old[name])
            is_retyped = self._old.fields.get(name, [])[1:] != self.new.fields[name][1:]
            values[name] = value = self._retyped(name, migrated[name], only_parts=is_migrated or is_retyped)
            try:
                if is_migrated:
                    values[name] = schema.validate(migrated, name, value)
                elif is_retyped:
                    values[name] = adapter_for(field.annotation).validate_python(value, by_name=True)
            except ValidationError as error:
                raise self.refusal(f"its field {name!r} is not a valid {field.describe()}: {explain(error)}") from error
        try:
            for name, value in values.items():
                if name not in old or value is not old[name]:
                    values[name] = self.codec.decode(self.codec.encode(value, name), frozen=True)
        except InvalidInput as error:
            raise self.refusal(str(error).rstrip(".")) from error
        return values | {PRIVATE: old[PRIVATE]} if PRIVATE in old else values

    def _retyped(self, name: str, value: Any, *, only_parts: bool = False) -> Any:
        try:
            if (field := self._plan.schema.fields.get(name)) and not only_parts:
                return self._retyping.field(field, value)
            return self._retyping.parts(value)
        except WrongType as error:
            raise self.refusal(f"in {name!r}, {error}") from error

    def migrate(self, values: Values) -> Values:
        for fn in filter(None, (migration.fn for migration in self._migrations)):
            try:
                values = fn({name: self.codec.thaw(value) for name, value in values.items()})
            except Exception as error:
                raise self.refusal(f"its migration raised {summary(error)}") from error
            if not isinstance(values, dict):
                raise self.refusal(f"its migration returned {values!r:.60}, and not the state as a dict")
        return values

    def require_known(self, values: Values) -> None:
        for name, value in values.items():
            if unknown := find_unknown(value):
                raise self.refusal(f"in {name!r}, {unknown.why}")

    def refusal(self, why: str, name: str | None = None, known: Any = ()) -> IncompatibleGraph:
        hint = did_you_mean(name, known) if name else ""
        return IncompatibleGraph(
            f"{self._subject} cannot go on under this code for graph {self._plan.name!r}: {why}. "
            f"{hint + ' ' if hint.startswith('Did') else ''}Restore the earlier code, or raise the graph's version and "
            f"call add_migration({self._old.version}, ...)."
        )

    def renamed(self, node: str) -> str:
        for migration in self._migrations:
            node = migration.nodes.get(node, node)
        return node

    def _renamed_or_refused(self, node: str) -> str:
        node = self.renamed(node)
        if node not in (START, END) and node not in self._plan.nodes:
            raise self.refusal(f"it still needs the node {node!r}", node, self._plan.nodes)
        return node


class _WriteMigrator:
    """Migrates the logged writes of branches that have not joined yet.

    A migration converts whole states, and not writes. To learn where it moves a field, it is given two states that
    differ only in that field. For an append, it is given the appended items in place of the whole list.
    """

    def __init__(self, upgrade: Upgrade, views: list[View], defaults: Values) -> None:
        self._upgrade, self._views, self._defaults = upgrade, views, defaults
        self._sample = views[0].values
        self._links: dict[Link | None, Link | None] = {None: None}
        self._writes: dict[int, Write] = {}
        self._targets: dict[str, list[str]] = {}

    def log(self, log: Link | None) -> Link | None:
        for link in links_since(log, self._links):
            if link.write.id not in self._writes:
                self._writes[link.write.id] = self._write(link.write)
            self._links[link] = Link(self._writes[link.write.id], self._links[link.previous])
        return self._links[log]

    def targets(self, name: str) -> list[str]:
        if name not in self._targets:
            held = [view.values[name] for view in self._views if name in view.values]
            others = [value for value in held if not same(value, held[0])]
            others += [_ABSENT] if len(held) < len(self._views) else []
            moved = sorted({new for other in others for new in self._differences(name, held[0], other)})
            self._targets[name] = moved or ([name] if name in self._upgrade.new.fields else [])
        return self._targets[name]

    def _write(self, write: Write) -> Write:
        codec, kinds = self._upgrade.codec, self._upgrade.new.fields
        ops = {}
        for name, (kind, data) in write.ops.items():
            delta = codec.decode(data, frozen=True)
            for new, (before, after) in self._differences(name, _EMPTY.get(kind, type(delta)()), delta).items():
                self.require(name, kinds[new][0] == kind and not before)
                ops[new] = [kind, codec.encode(after, new)]
        deltas = {}
        for name, data in write.deltas.items():
            if name == DERIVED:
                deltas[name] = {new: None for old, op in data.items() if op is None for new in self.targets(old)}
                continue
            for new in self.targets(name):
                value = next(view.values[name] for view in self._views if name in view.values)
                unchanged = same(self._convert(name, value).get(new), value)
                self.require(name, kinds[new][0] == "custom" and unchanged)
                deltas[new] = data
        replaced = [new for name in write.replaced for new in self.targets(name)]
        for name in replaced:
            self.require(name, kinds[name][0] not in (*REDUCING, "custom"))
        return Write(write.id, self._upgrade.renamed(write.node), ops, deltas, replaced)

    def _differences(self, name: str, a: Any, b: Any) -> dict[str, tuple[Any, Any]]:
        before, after = self._convert(name, a), self._convert(name, b)
        pairs = {key: (before.get(key), after.get(key)) for key in before | after}
        return {key: pair for key, pair in pairs.items() if (key in before) != (key in after) or not same(*pair)}

    def _convert(self, name: str, value: Any) -> Values:
        values = {key: held for key, held in (self._sample | {name: value}).items() if held is not _ABSENT}
        return self._upgrade.convert(values, self._defaults)

    def require(self, name: str, holds: bool) -> None:
        if not holds:
            raise self._upgrade.refusal(
                f"branches that have not joined yet wrote to {name!r}, and their writes would not join as before"
            )


def _close(a: Any, b: Any) -> bool:
    """Sums of floats depend on their order."""
    return isinstance(a, float) and isinstance(b, float) and math.isclose(a, b)


def _send_places(progress: Progress) -> Iterator[tuple[list[Json], int]]:
    """Where the argument of each `Send` is kept, as a list and a place in it."""
    yield from ((task.arg, 0) for task in progress.tasks.values() if task.arg)
    yield from ((arrival.args, index) for arrival in progress.arrivals for index in range(len(arrival.args)))
    finished = (task for activation in progress.activations.values() for task in activation.tasks)
    yield from ((choice, 1) for task in finished for choice in task.goto or () if len(choice) == 2)
