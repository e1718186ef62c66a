"""The state as one branch sees it, and how branches merge.

Beside its values a view has a log: the writes that led to it, in the order in which they were applied. Logs share
their older links, so a merge looks only at what happened since the branches parted.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from perdure_checkpoint.codec import REDUCING, Codec, Json, Patch, apply_patches, diff_fields, same

from ..errors import ConflictingUpdate
from ..state import DERIVED, Values

Writers = dict[str, frozenset[int]]


class Write(NamedTuple):
    """What a merge needs to know of one task's update."""

    id: int
    node: str
    ops: Patch  # for built-in reducers
    deltas: dict[str, Json]  # for custom reducers, and under DERIVED what the state's rules set
    replaced: Sequence[str]  # fields with no reducer


class Link:
    __slots__ = ("depth", "previous", "write")

    def __init__(self, write: Write, previous: "Link | None") -> None:
        self.write = write
        self.previous = previous
        self.depth: int = previous.depth + 1 if previous else 1


def links_since(log: Link | None, known: Container[Link | None]) -> list[Link]:
    """The links of a log that come after the last known one, oldest first."""
    links = []
    while log and log not in known:
        links.append(log)
        log = log.previous
    return links[::-1]


class View:
    """Immutable. Values are worked out when first asked for, so that replaying a long journal copies nothing.

    `writers` has, for each field with no reducer, the ids of the writes that no later one has superseded.
    """

    __slots__ = ("_base", "_patch", "_values", "codec", "log", "writers")

    def __init__(
        self,
        codec: Codec,
        source: "Values | View",
        patch: Patch | None = None,
        log: Link | None = None,
        writers: Writers | None = None,
    ) -> None:
        self.codec = codec
        self.log = log
        self.writers = writers or {}
        self._values = None if isinstance(source, View) else source
        self._base = source if isinstance(source, View) else None
        self._patch = patch or {}

    @property
    def values(self) -> Values:
        if self._values is None:
            patches, view = [], self
            while view._values is None:
                assert view._base
                patches.append(view._patch)
                view = view._base
            self._values = apply_patches(self.codec, view._values, reversed(patches))
            self._base, self._patch = None, {}
        return self._values

    def alone(self, patch: Patch | None = None) -> "View":
        """This view with a patch and without its log, which is needed only while other branches run."""
        return View(self.codec, self, patch) if patch or self.log else self

    def patched(self, patch: Patch | None) -> "View":
        return View(self.codec, self, patch, self.log, self.writers) if patch else self

    def written(self, write_id: int, node: str, patch: Patch, deltas: dict[str, Json]) -> "View":
        if not patch:
            return self
        ops = {name: op for name, op in patch.items() if op[0] in REDUCING}
        derived = deltas.get(DERIVED, ())
        if derived:
            ops |= {name: op for name, op in derived.items() if op and op[0] in REDUCING}
        replaced = [name for name in patch if name not in ops and name not in deltas and name not in derived]
        writers = self.writers | dict.fromkeys(replaced, frozenset([write_id])) if replaced else self.writers
        return View(self.codec, self, patch, Link(Write(write_id, node, ops, deltas, replaced), self.log), writers)

    def patch_from(self, base: "View") -> Patch | None:
        """A patch from another view's values to this one's, unless that one has a field that this one lacks."""
        if self._base is base:
            return self._patch
        return diff_fields(self.codec, base.values, self.values) if base.values.keys() <= self.values.keys() else None


class Merged(NamedTuple):
    view: View
    # What custom reducers have yet to be given. Last, under DERIVED, may come what the state's rules need: the first
    # branch's values, and the fields that were written since the branches parted.
    deltas: list[tuple[str, Json]]


def merge(views: Sequence[View], *, strict: bool = False) -> Merged:
    """Apply each ancestor's update once, in the order of `views`. This needs none of the user's code.

    Of concurrent writes to a field with no reducer the first is kept; with `strict`, ones that differ raise.
    """
    first = views[0]
    if len(views) == 1:
        return Merged(first, [])
    fork, links = _links_since_fork(views)
    segments = [[link.write for link in reversed(own)] for own in links]
    values, log = dict(first.values), first.log
    seen = {write.id for write in segments[0]}
    reduced = _computed_fields(segments[0])
    patches, deltas = [], []
    for view, segment in zip(views[1:], segments[1:], strict=True):
        # The first branch to touch a custom reducer's field, or a derived one, has its value already.
        if adopted := _computed_fields(segment):
            for name in (adopted := adopted - reduced):
                values[name] = view.values[name]
            reduced |= adopted
        for write in segment:
            if write.id not in seen:
                seen.add(write.id)
                log = Link(write, log)
                patches.append(write.ops)
                if write.deltas:
                    deltas += [item for item in write.deltas.items() if item[0] not in adopted and item[0] != DERIVED]
    writers = dict(first.writers)
    for name, latest in _latest_writes(views, links, fork).items():
        values[name] = latest[0][1].values[name]
        if strict:
            _require_agreement(name, latest)
        inherited = frozenset.intersection(*(view.writers.get(name, frozenset()) for view in views))
        writers[name] = inherited.union(write.id for write, _ in latest)
    writes = [write for segment in segments for write in segment]
    if strict or any(DERIVED in write.deltas for write in writes):
        written = {name for write in writes for names in (write.ops, write.deltas, write.replaced) for name in names}
        deltas.append((DERIVED, (first.values, written)))
    return Merged(View(first.codec, apply_patches(first.codec, values, patches), None, log, writers), deltas)


def _computed_fields(writes: list[Write]) -> set[str]:
    """The fields whose value the user's code made: by a custom reducer, or by a rule where there is no reducer."""
    names = set[str]()
    for write in writes:
        if write.deltas:
            names.update(write.deltas, (name for name, op in write.deltas.get(DERIVED, {}).items() if op is None))
    names.discard(DERIVED)
    return names


def _links_since_fork(views: Sequence[View]) -> tuple[Link | None, list[list[Link]]]:
    """The last link that all views share, and each view's later links, newest first.

    A link is listed only for the first view that has it, since each round of a loop may send a view to one node.
    """
    fork, listed = views[0].log, set[Link]()
    links: list[list[Link]] = [[] for _ in views]
    for view, own in zip(views, links, strict=True):
        link = view.log
        while link is not fork and link not in listed:
            if link and (not fork or link.depth > fork.depth):
                own.append(link)
                listed.add(link)
                link = link.previous
            elif fork:
                links[0].append(fork)
                listed.add(fork)
                fork = fork.previous
    return fork, links


def _latest_writes(
    views: Sequence[View], links: list[list[Link]], fork: Link | None
) -> dict[str, list[tuple[Write, View]]]:
    """For each field with no reducer, the writes that no branch has superseded, each with a view that has its value."""
    claims = [
        (name, link, view)
        for view, own in zip(views, links, strict=True)
        for link in reversed(own)
        for name in link.write.replaced
    ]
    standing = _standing_writers(views, links, fork) if claims else {}
    superseded = {(name, link.write.id) for name, link, _ in claims if link.write.id not in standing[link][name]}
    latest: dict[str, list[tuple[Write, View]]] = {}
    for name, link, view in claims:
        if (name, link.write.id) not in superseded:
            latest.setdefault(name, []).append((link.write, view))
    return latest


def _standing_writers(views: Sequence[View], links: list[list[Link]], fork: Link | None) -> dict[Link, Writers]:
    """For each link, the `writers` that all the views which have that link agree on."""
    standing: dict[Link, Writers] = {}

    def narrow(link: Link | None, writers: Writers) -> None:
        if link and link is not fork and (known := standing.setdefault(link, writers)) is not writers:
            standing[link] = {name: ids & writers[name] for name, ids in known.items() if name in writers}

    for view in views:
        narrow(view.log, view.writers)
    for own in reversed(links):  # so that each link comes before the one that it follows
        for link in own:
            narrow(link.previous, standing[link])
    return standing


def _require_agreement(name: str, latest: list[tuple[Write, View]]) -> None:
    first, ours = latest[0][0], latest[0][1].values[name]
    for write, view in latest[1:]:
        theirs = view.values[name]
        if write.id != first.id and not same(ours, theirs) and ours != theirs:
            raise ConflictingUpdate(
                f"Nodes {first.node!r} and {write.node!r} ran in parallel and set {name!r} to different values "
                f"({ours!r:.60} and {theirs!r:.60}). Give the field a reducer, or set it in one of them only. "
                "To settle this run, resume it with an update for the field."
            )
