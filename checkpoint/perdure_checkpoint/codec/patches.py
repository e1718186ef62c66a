"""Changes to a value as JSON, so that the journal grows with what changed and not with the state.

An operation is a list whose first item is its name. `append`, `merge` and `add` are what the built-in reducers do, and
apply to any value of their field. The others come from `diff`, and apply to the value that they were made against:

    ["set", value]                          ["grow", text]          ["union", items]
    ["dict", [[key, op], ...], removed]     ["object", op on its parts]
    ["list", [["keep", start, stop] | ["new", items] | ["edit", index, op], ...]]
"""

from collections.abc import Iterable, Sequence
from itertools import compress, count, islice
from operator import is_not
from typing import Any, TypeAlias

from .classes import name_of
from .frozen import FrozenDict, FrozenList, FrozenSet, kind_of
from .objects import Unknown, can_take_apart, take_apart
from .values import MALFORMED, Codec, unreadable

Op: TypeAlias = list[Any]
Patch: TypeAlias = dict[str, Op]

REDUCING = ("append", "merge", "add")
KEEP: Op = ["keep"]
_SHORT_TEXT = 64
_DEEPEST_DIFF = 8


def same(a: Any, b: Any) -> bool:
    """Equality that tells apart what storage does: 1 from True, 1.0 from 1.00, one order of keys from another."""
    if a is b:
        return True
    cls = kind_of(a)
    if cls is not kind_of(b):
        return False
    if cls in (str, int, bytes):
        return bool(a == b)
    if cls is list or cls is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if cls is dict:
        return len(a) == len(b) and all(map(same, a, b)) and all(map(same, a.values(), b.values()))
    if cls is set or cls is frozenset:
        twins = {item: item for item in b}
        return bool(a == b) and all(same(item, twins[item]) for item in a)
    if can_take_apart(cls):
        return (cls is not Unknown or a.name == b.name) and same(take_apart(a), take_apart(b))
    return repr(a) == repr(b)


def shared_prefix(old: Sequence[Any], new: Sequence[Any]) -> int:
    """How many leading items are the very same objects."""
    return next(compress(count(), map(is_not, old, new)), min(len(old), len(new)))


def diff(codec: Codec, old: Any, new: Any, path: str, depth: int = 0) -> Op:
    """An operation that turns `old` into `new`. Only the parts that differ are encoded."""
    if old is new:
        return KEEP
    if type(new) is int and type(old) is int:
        return KEEP if old == new else ["set", codec.encode(new, path)]
    cls = kind_of(new)
    if cls is kind_of(old) and cls not in (float, bool) and depth < _DEEPEST_DIFF:
        if cls is str and len(old) > _SHORT_TEXT and new.startswith(old):
            return KEEP if len(new) == len(old) else ["grow", codec.encode(new[len(old) :], path)]
        if (cls is list or cls is tuple) and old and new:
            return _diff_list(codec, old, new, path, depth)
        if cls is dict and old and (op := _diff_dict(codec, old, new, path, depth)):
            return op
        if cls is set and old and same(old, {item for item in new if item in old}):
            return KEEP if len(new) == len(old) else ["union", codec.encode(list(new - old), path, depth=depth)]
        if can_take_apart(cls) and cls is not Unknown and (op := _diff_object(codec, old, new, path, depth)):
            return op
    encoded = codec.encode(new, path, depth=depth)
    return KEEP if same(old, new) else ["set", encoded]


def diff_fields(codec: Codec, old: dict[str, Any], new: dict[str, Any]) -> Patch:
    """The operations for each field of `new` that differs from `old`."""
    patch = {}
    for name, value in new.items():
        op = diff(codec, old[name], value, name) if name in old else ["set", codec.encode(value, name)]
        if op is not KEEP:
            patch[name] = op
    return patch


def apply_patches(codec: Codec, values: dict[str, Any], patches: Iterable[Patch]) -> dict[str, Any]:
    """Fields after some patches. `values` is left as it was, and shares all that did not change."""
    pending: dict[str, list[Op]] = {}
    for patch in patches:
        for name, op in patch.items():
            if op[0] == "set" or name not in pending:
                pending[name] = [op]
            else:
                pending[name].append(op)
    return values | {name: apply(codec, values.get(name), ops) for name, ops in pending.items()}


def apply(codec: Codec, value: Any, ops: Iterable[Op]) -> Any:
    """A frozen value after some operations. A run of them on one list or dict copies it once."""
    try:
        return _apply(codec, value, ops)
    except MALFORMED as error:
        raise unreadable("change", error) from error


def _apply(codec: Codec, value: Any, ops: Iterable[Op]) -> Any:
    ours: Any = None  # the container made here, which nothing else has seen and so may be changed in place
    for op in ops:
        match op:
            case ["set", data]:
                value = codec.decode(data, frozen=True)
            case ["append", items]:
                value = ours = value if value is ours is not None else FrozenList(value or ())
                list.extend(value, codec.decode(items, frozen=True))
            case ["merge", entries]:
                value = ours = value if value is ours is not None else FrozenDict(value or ())
                dict.update(value, codec.decode(entries, frozen=True))
            case ["add" | "grow", data]:
                value = codec.decode(data) if value is None else value + codec.decode(data)
            case ["union", items]:
                value = FrozenSet((*value, *codec.decode(items, frozen=True)))
            case ["list", [["keep", 0, stop], ["new", items]]] if value is ours and stop == len(value):
                list.extend(value, codec.decode(items, frozen=True))
            case ["list", pieces]:
                items = _apply_list(codec, value, pieces)
                value = tuple(items) if isinstance(value, tuple) else (ours := items)
            case ["dict", changes, removed]:
                value = ours = value if value is ours else FrozenDict(value)
                for key in codec.decode(removed):
                    dict.pop(value, key, None)
                for data, inner in changes:
                    key = codec.decode(data, frozen=True)
                    dict.__setitem__(value, key, _apply(codec, value.get(key), [inner]))
            case ["object", inner]:
                name = value.name if isinstance(value, Unknown) else name_of(value.__class__)
                value = codec.rebuild(name, _apply(codec, take_apart(value), [inner]), frozen=True)
            case ["keep"]:
                pass
            case _:
                raise ValueError(f"unknown operation {op[0]!r}")
    return value


def _apply_list(codec: Codec, old: Sequence[Any], pieces: list[Op]) -> FrozenList:
    items = FrozenList()
    for kind, *arguments in pieces:
        if kind == "keep":
            list.extend(items, old[arguments[0] : arguments[1]])
        elif kind == "new":
            list.extend(items, codec.decode(arguments[0], frozen=True))
        else:
            list.append(items, _apply(codec, old[arguments[0]], [arguments[1]]))
    return items


def matching_prefix(old: Sequence[Any], new: Sequence[Any]) -> int:
    """How many leading items are the same in value."""
    length = shared_prefix(old, new)
    for a, b in zip(islice(old, length, None), islice(new, length, None), strict=False):
        if not same(a, b):
            break
        length += 1
    return length


def _diff_list(codec: Codec, old: Sequence[Any], new: Sequence[Any], path: str, depth: int) -> Op:
    """Covers a list that grew or shrank at either end or in one place, slid along, or had items edited."""
    head = matching_prefix(old, new)
    if head == len(old) == len(new):
        return KEEP
    start = 0
    if not head:
        start = next((i for i, item in enumerate(old) if same(item, new[0])), 0)
        head = matching_prefix(old[start:], new) if start else 0
    stop = start + head
    tail = matching_prefix(old[stop:][::-1], new[head:][::-1])
    pieces: list[Op] = [["keep", start, stop]] if head else []
    middle = range(head, len(new) - tail)
    if not start and len(old) == len(new):
        for i in middle:
            op = diff(codec, old[i], new[i], f"{path}[{i}]", depth + 1)
            if op is not KEEP:
                pieces.append(["edit", i, op])
            elif pieces and pieces[-1][0] == "keep":
                pieces[-1][2] += 1
            else:
                pieces.append(["keep", i, i + 1])
    elif middle:
        pieces.append(["new", codec.encode_items(new[head : middle.stop], path, first=head, depth=depth)])
    if tail:
        pieces.append(["keep", len(old) - tail, len(old)])
    return ["list", pieces]


def _diff_dict(
    codec: Codec, old: dict[Any, Any], new: dict[Any, Any], path: str, depth: int, step: str = "[{!r:.60}]"
) -> Op | None:
    kept = [key for key in old if key in new]
    if not kept or not all(map(same, kept, new)):  # the order changed, which only `set` records
        return None
    changes = []
    for key, value in new.items():
        if key in old and old[key] is value:
            continue
        where = path + step.format(key)
        if key not in old:
            op = ["set", codec.encode(value, where, depth=depth + 1)]
        elif not step and isinstance(value, dict) and isinstance(old[key], dict):
            op = _diff_dict(codec, old[key], value, path, depth, ".{}") or ["set", codec.encode(value, path)]
        else:
            op = diff(codec, old[key], value, where, depth + 1)
        if op is not KEEP:
            changes.append([codec.encode(key, path), op])
    removed = [codec.encode(key, path) for key in old if key not in new]
    return ["dict", changes, removed] if changes or removed else KEEP


def _diff_object(codec: Codec, old: Any, new: Any, path: str, depth: int) -> Op | None:
    before, after = take_apart(old), take_apart(new)
    if not isinstance(after["v"], dict):
        return None
    op = _diff_dict(codec, before, after, path, depth, step="")
    return op if op is None or op is KEEP else ["object", op]
