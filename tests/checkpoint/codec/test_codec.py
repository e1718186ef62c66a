import collections
import copy
import dataclasses
import enum
import json
import pickle
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, HttpUrl, PrivateAttr, SecretStr, field_validator

from perdure_checkpoint.codec.bounds import MAX_DEPTH
from perdure_checkpoint.codec.fingerprints import canonical_bytes
from perdure_checkpoint.codec.frozen import ReadOnlyState
from perdure_checkpoint.codec.patches import apply, diff, same
from perdure_checkpoint.codec.values import Codec, dumps, find_unknown, loads
from perdure_checkpoint.errors import NotStorable

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: int


class Animal(BaseModel):
    name: str
    things: Any = None


class Dog(Animal):
    model_config = ConfigDict(extra="allow")
    tricks: list[str] = []
    _mood: str = PrivateAttr("calm")


class Checked(BaseModel):
    model_config = ConfigDict(validate_assignment=True)
    name: str = "a"

    @cached_property
    def shout(self):
        return self.name.upper()


class Box(BaseModel, Generic[T]):
    item: T


@dataclasses.dataclass
class Parcel:
    name: Any

    def __post_init__(self):
        self.label = "derived"


@dataclasses.dataclass(slots=True)
class Slotted:
    name: Any


codec = Codec([Colour, Access, Point, Animal, Checked, Box[int], Parcel, Slotted, HttpUrl])


def through_disk(data):
    return loads(dumps(data))


def round_trip(value, **options):
    return codec.decode(through_disk(codec.encode(value)), **options)


zones = st.sampled_from([None, UTC, timezone(timedelta(hours=5.5), "IST"), ZoneInfo("Europe/Paris")])
keys = (
    st.integers()
    | st.text(st.characters(), max_size=4)
    | st.sampled_from(["$", "@", "v", "\ud800", None, True, Colour.RED, (1, "a"), 1.5])
)
scalars = (
    keys
    | st.floats()
    | st.binary(max_size=4)
    | st.decimals()
    | st.datetimes(timezones=zones)
    | st.times(timezones=zones)
    | st.dates()
    | st.timedeltas()
    | st.uuids()
    | st.fractions()
    | st.just(5000).map(lambda digits: 10**digits)
    | st.sampled_from(["x" * 80, "x" * 90, Access.READ | Access.WRITE, Path("a/b"), Point(1, 2)])
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.lists(inner, max_size=3).map(tuple)
        | st.sets(keys, max_size=3)
        | st.frozensets(keys, max_size=3)
        | st.dictionaries(keys, inner, max_size=4)
        | st.builds(Animal, name=st.just("a"), things=inner)
        | st.builds(Dog, name=st.just("b"), extra=inner)
        | st.builds(Parcel, inner)
        | st.builds(Slotted, inner)
    ),
    max_leaves=12,
)
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@seeded
@given(values, st.booleans())
def test_any_value_comes_back_the_same(value, frozen):
    assert same(round_trip(value, frozen=frozen), value)


@st.composite
def edited(draw, value):
    """A value much like the given one, as a node would return it."""
    if isinstance(value, list | tuple):
        items = [draw(edited(item)) if draw(st.integers(0, 3)) == 0 else item for item in value]
        start, stop = sorted(draw(st.tuples(st.integers(0, len(items)), st.integers(0, len(items)))))
        items[start:stop] = draw(st.lists(scalars, max_size=2))
        items += draw(st.lists(scalars, max_size=1))
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        kept = {key: draw(edited(item)) for key, item in value.items() if draw(st.integers(0, 3))}
        return kept | draw(st.dictionaries(keys, scalars, max_size=2))
    if isinstance(value, set):
        return value | draw(st.sets(keys, max_size=2))
    if isinstance(value, Animal):
        return value.model_copy(update={"things": draw(edited(value.things))})
    if isinstance(value, Parcel | Slotted):
        return dataclasses.replace(value, name=draw(edited(value.name)))
    return draw(st.just(value) | scalars)


@seeded
@given(values, st.data())
def test_patches_give_the_new_value_with_or_without_the_classes(value, data):
    first = current = round_trip(value, frozen=True)
    ops = []
    for _ in range(3):
        new = data.draw(edited(current))
        ops.append(through_disk(diff(codec, current, new, "field")))
        current = apply(codec, current, ops[-1:])
        assert same(current, new)
    assert same(apply(codec, first, ops), current)
    assert same(first, value)
    blind = Codec()
    assert same(codec.decode(blind.encode(apply(blind, blind.decode(codec.encode(value)), ops))), current)


def test_same_tells_apart_what_equality_does_not():
    for a, b in [(1, True), (0.0, -0.0), (Decimal("1.0"), Decimal("1.00")), ({1}, {1.0}), ({1: 2, 3: 4}, {3: 4, 1: 2})]:
        assert a == b
        assert not same(a, b)


ROWS = [{"text": f"{i}" * 500} for i in range(50)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ROWS, [*ROWS, "new"]),
        (ROWS, ["new", *ROWS]),
        (ROWS, [*ROWS[1:], "new"]),
        (ROWS, ROWS[:20] + ROWS[21:]),
        (ROWS, ["new", *ROWS[1:-1], "new"]),
        ({"rows": ROWS}, {"rows": [*ROWS, "new"], "n": 1}),
        (Animal(name="a", things=ROWS), Animal(name="b", things=[*ROWS, "new"])),
        ("x" * 5000, "x" * 5001),
        (set(range(1000)), set(range(1001))),
    ],
)
def test_a_small_change_to_a_large_value_is_a_small_patch(old, new):
    old = round_trip(old, frozen=True)
    op = diff(codec, old, new, "field")
    assert len(dumps(op)) < 200
    assert same(apply(codec, old, [op]), new)


def test_models_keep_subclass_extras_private_attributes_and_unset_fields():
    dog = Dog(name="Rex", colour="brown")
    dog._mood = "wild"
    back = round_trip(dog)
    assert (type(back), back.colour, back._mood) == (Dog, "brown", "wild")
    assert back.model_dump(exclude_unset=True) == {"name": "Rex", "colour": "brown"}
    assert round_trip(Box[int](item=1)) == Box[int](item=1)
    assert round_trip(Parcel(1)).label == "derived"
    assert round_trip(HttpUrl("https://example.org/a")) == HttpUrl("https://example.org/a")


def test_decoding_runs_no_validator():
    class Loud(BaseModel):
        text: str

        @field_validator("text")
        @classmethod
        def louder(cls, text):
            return text + "!"

    own = Codec([Loud])
    assert own.decode(own.encode(Loud(text="hi"))).text == "hi!"


class Stranger(BaseModel):
    pass


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [1, sys.stdin]}, r"field\['a'\]\[1\]: a \w+ would not come back"),
        (Animal(name="a", things=SecretStr("x")), r"field\.things: it is a secret"),
        ([Stranger()], r"field\[0\]: the class \S+Stranger is not known"),
        (type("Text", (str,), {})("x"), "a Text would not come back"),
        ("x" * (65 << 20), "larger than 64 MiB"),
    ],
    ids=["file", "secret", "unknown class", "subclass of str", "too large"],
)
def test_refusals_name_the_path(value, message):
    with pytest.raises(NotStorable, match=message):
        codec.encode(value, "field")


def test_nesting_is_limited_and_the_limit_is_usable():
    deep = 0
    for _ in range(MAX_DEPTH):
        deep = {1: deep}
    assert round_trip(deep) == deep
    with pytest.raises(NotStorable, match="nested more than"):
        codec.encode([[deep]])
    loop = []
    loop.append(loop)
    with pytest.raises(NotStorable, match="contains itself"):
        codec.encode(loop)


def test_a_value_that_repeats_itself_without_end_is_refused():
    bomb = ["x" * 100]
    for _ in range(60):
        bomb = [bomb, bomb]
    with pytest.raises(NotStorable, match="larger than"):
        codec.encode(bomb)


def test_a_class_that_moved_is_found_and_one_that_changed_is_named():
    stored = json.dumps(codec.encode(Animal(name="a")))
    assert codec.decode(json.loads(stored.replace(__name__, "elsewhere"))) == Animal(name="a")
    assert "has no field 'title'" in find_unknown([codec.decode(json.loads(stored.replace("name", "title")))]).why


@pytest.mark.parametrize(
    "original", [Animal(name="a"), Checked(), Parcel("a"), Slotted("a")], ids=lambda v: type(v).__name__
)
def test_frozen_instances_refuse_assignment_and_their_copies_allow_it(original):
    frozen = round_trip(original, frozen=True)
    with pytest.raises(ReadOnlyState, match="'name'"):
        frozen.name = "b"
    assert frozen == original
    for duplicate in (copy.copy(frozen), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), original):
        duplicate.name = "b"
        assert (type(duplicate), duplicate.name, frozen.name) == (type(original), "b", "a")


def test_frozen_containers_refuse_changes_and_their_copies_allow_them():
    items, entries, members = round_trip([[1], {"a": 1}, {1}], frozen=True)
    for change in (lambda: items.append(2), items.sort, lambda: entries.update(b=2), lambda: members.add(2)):
        with pytest.raises(ReadOnlyState, match="Return the change"):
            change()
    assert [type(copy.deepcopy(value)) for value in (items, entries, members)] == [list, dict, set]
    assert [type(value.copy()) for value in (items, entries, members)] == [list, dict, set]
    assert round_trip(Checked(), frozen=True).shout == "A"


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (collections.Counter("aab"), {"a": 2, "b": 1}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.OrderedDict(b=1, a=2), {"a": 2, "b": 1}),
        (collections.deque([1, 2]), [1, 2]),
        (bytearray(b"ab"), b"ab"),
        (range(10**30), (0, 10**30, 1)),
        *((type("Own", (type(plain),), {})(plain), plain) for plain in ("A1", b"A1", 7, 7.5, [1], (1,), {1})),
    ],
)
def test_a_sketch_has_the_content_of_containers_and_subclasses_that_cannot_be_stored(value, plain):
    assert canonical_bytes(value) == canonical_bytes(plain)


def test_a_sketch_ignores_key_order_and_live_objects_only():
    moment = datetime(2026, 1, 1, tzinfo=UTC)
    assert canonical_bytes({"a": 1, "b": [object(), moment]}) == canonical_bytes({"b": [object(), moment], "a": 1})
    assert canonical_bytes({"a": 1, "client": object()}) != canonical_bytes({"a": 2, "client": object()})
    assert canonical_bytes(Dog(name="a")) != canonical_bytes(Dog(name="b"))


class Localized(tzinfo):
    """As pytz's zones are: one offset, and the name of the place."""

    def __init__(self, zone, hours):
        self.zone, self.hours = zone, hours

    def utcoffset(self, moment):
        return timedelta(hours=self.hours)


@pytest.mark.parametrize(
    ("zone", "fold", "name"),
    [
        (tz.tzutc(), 0, None),
        (tz.tzoffset("IST", 19800), 0, None),
        (tz.tzlocal(), 0, None),
        (tz.tzstr("EST5EDT"), 0, None),
        (tz.gettz("Europe/Paris"), 0, "Europe/Paris"),
        (tz.gettz("Europe/Paris"), 1, "Europe/Paris"),
        (Localized("Europe/Paris", 1), 0, "Europe/Paris"),
        (Localized("Europe/Paris", 5), 0, None),
        (Localized("../nowhere", 1), 0, None),
    ],
)
def test_a_time_in_another_librarys_zone_keeps_its_clock_and_its_offset(zone, fold, name):
    repeated_hour = datetime(2026, 10, 25, 2, 30, tzinfo=zone, fold=fold)
    back = round_trip(repeated_hour)
    assert (back.isoformat(), getattr(back.tzinfo, "key", None)) == (repeated_hour.isoformat(), name)
    assert canonical_bytes(repeated_hour) == canonical_bytes(object())  # as in the hashes that are stored


@pytest.mark.parametrize(
    ("base", "fields", "options"),
    [
        (datetime, (2026, 10, 25, 2, 30, 0, 7), {"tzinfo": ZoneInfo("Europe/Paris"), "fold": 1}),
        (date, (2026, 10, 25), {}),
        (time, (2, 30), {"tzinfo": UTC}),
        (timedelta, (-1, 5, 7), {}),
    ],
)
def test_another_librarys_time_comes_back_as_the_standard_one(base, fields, options):
    theirs = type("Theirs", (base,), {"isoformat": None, "replace": None})(*fields, **options)
    assert repr(round_trip(theirs)) == repr(base(*fields, **options))
    assert canonical_bytes(theirs) == canonical_bytes(object())  # as in the hashes that are stored


def test_a_time_that_no_standard_one_equals_is_not_rounded():
    class WithNanoseconds(datetime):
        def __ne__(self, other):
            return True

    with pytest.raises(NotStorable, match="Round it to microseconds"):
        codec.encode(WithNanoseconds(2026, 1, 1))


def test_a_value_whose_own_code_raises_is_not_storable():
    with pytest.raises(NotStorable, match="NotImplementedError"):
        codec.encode([datetime(2026, 1, 1, tzinfo=tzinfo())])
