import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict

from perdure.store import Batch, Store
from perdure_checkpoint.errors import InvalidInput

from .test_store import ODD_TEXT

NS = ("orders",)
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
TOKYO = timezone(timedelta(hours=9))


class Status(enum.Enum):
    OPEN = "open"
    PAID = "paid"


@dataclass
class Line:
    sku: str
    count: int


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")

    total: Decimal
    at: datetime
    status: Status = Status.OPEN
    lines: list[Line] = []
    tags: set[str] = set()
    note: str | None = None


ORDERS = {
    "a": Order(total=Decimal("9.50"), at=NOON, lines=[Line("pen", 2)], tags={"gift"}),
    "b": Order(total=Decimal("19.99"), at=(NOON - timedelta(hours=1)).astimezone(TOKYO), status=Status.PAID, note="hi"),
    "c": Order(total=Decimal("100"), at=NOON + timedelta(days=1), lines=[Line("ink", 1), Line("pen", 9)], rush=True),
    "d": {
        "total": 20,
        "status": "open",
        "rush": 1,
        "by": UUID(int=7),
        "wait": timedelta(hours=10),
        "sizes": {1: (4, 5)},
    },
    "e": 42,
}


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path, types=[Order]) as store:
        yield store


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("orders")
    with Store(workspace, types=[Order]) as typed, Store(workspace) as untyped:
        for key, order in ORDERS.items():
            typed.put(NS, key, order)
        yield typed, untyped


def keys(store, where, **options):
    return "".join(item.key for item in store.search(NS, where=where, **options))


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, "abcde"),
        ({"status": Status.OPEN}, "acd"),
        ({"status": "paid"}, "b"),
        ({"status": {"$in": {Status.PAID, "lost"}}}, "b"),
        ({"status": {"$in": []}}, ""),
        ({"status": {"$ne": "open"}}, "be"),
        ({"status": "open", "total": {"$gt": 10}}, "cd"),
        ({"total": Decimal("9.5")}, "a"),
        ({"total": 19.99}, "b"),
        ({"total": "9.5"}, "a"),
        ({"total": "20"}, ""),
        ({"total": 20.0}, "d"),
        ({"total": {"$gte": Decimal("19.99"), "$lt": 100}}, "bd"),
        ({"total": {"$lte": 19.99}}, "ab"),
        ({"total": {"$gt": "cheap"}}, ""),
        ({"total": {"$gt": Decimal("NaN")}}, ""),
        ({"at": NOON.astimezone(TOKYO)}, "a"),
        ({"at": {"$lt": NOON}}, "b"),
        ({"at": {"$gte": "2026-03-01T12:00:00Z"}}, "ac"),
        ({"at": date(2026, 3, 1)}, "ab"),
        ({"at": {"$gt": "2026-03-01"}}, "c"),
        ({"wait": {"$gt": timedelta(hours=9)}}, "d"),
        ({"wait": {"$gt": "PT9H"}}, "d"),
        ({"by": UUID(int=7)}, "d"),
        ({"by": str(UUID(int=7))}, "d"),
        ({"lines.0.sku": "pen"}, "a"),
        ({("lines", 1, "count"): {"$gt": 5}}, "c"),
        ({"lines.0": Line("pen", 2)}, "a"),
        ({"lines": [{"count": 2, "sku": "pen"}]}, "a"),
        ({"lines": {"$contains": Line("pen", 9)}}, "c"),
        ({"tags": {"$contains": "gift"}}, "a"),
        ({"tags": {"gift"}}, "a"),
        ({"sizes.1.0": 4}, "d"),
        ({"sizes.1": [4, 5]}, "d"),
        ({"rush": True}, "c"),
        ({"rush": 1}, "d"),
        ({"note": None}, "ac"),
        ({"note": {"$gt": "h"}}, "b"),
        ({"note": {"$exists": True}}, "abc"),
        ({"note": {"$exists": False}}, "de"),
        ({"": {"$gt": 40}}, "e"),
        ({(): ORDERS["b"]}, "b"),
        *[({path: {"$exists": True}}, "") for path in ("v", "@", "total.v", "at.0", "note.0", "status.v", "lines.2")],
    ],
)
def test_filters_mean_the_same_with_and_without_the_classes(orders, where, expected):
    typed, untyped = orders
    assert keys(typed, where) == keys(untyped, where, plain=True) == expected


def test_the_limit_counts_matches(orders):
    typed, _ = orders
    assert keys(typed, {"status": "open"}, limit=2) == "ac"
    assert keys(typed, {"status": "open"}, limit=2, after=(NS, "c")) == "d"


def test_an_item_that_is_filtered_out_needs_no_class(orders):
    _, untyped = orders
    assert keys(untyped, {"total": 20}) == "d"


def test_decimals_are_not_rounded(store):
    store.put(NS, "a", Decimal("0.1000000000000000000000000000000001"))
    store.put(NS, "b", Decimal("0.1"))
    assert keys(store, {"": {"$gt": 0.1}}) == "a"


def test_times_are_ordered_across_a_change_of_clocks(store):
    early = datetime(2026, 10, 25, 2, 45, tzinfo=ZoneInfo("Europe/Oslo"))
    store.put(NS, "a", early.replace(minute=15, fold=1))
    assert keys(store, {"": {"$gt": early}}) == "a"


def test_a_time_stored_as_text_compares_with_a_time(store):
    store.put(NS, "a", {"at": "2026-03-01T20:00:00+09:00"})
    store.put(NS, "b", {"at": "soon"})
    assert keys(store, {"at": {"$lt": NOON}}) == "a"


def test_odd_paths_and_operands_stay_text(store):
    batch = Batch()
    for n, text in enumerate([*ODD_TEXT, "@", "$.a[0]", "') OR 1=1 --"]):
        batch.put(NS, str(n), {text: text})
    store.apply(batch)
    for item in store.search():
        (text,) = item.value
        assert store.search(where={(text,): text}) == store.search(where={"": {"$eq": {text: text}}}) == [item]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("total > 5", "maps fields to conditions"),
        ({5: 1}, "A field is named like"),
        ({"a." * 200: 1}, "over 100 steps"),
        ({"total": {"$ge": 1}}, r"Did you mean '\$gte'"),
        ({"total": {"$gt": 1, "lt": 5}}, "no operator 'lt'"),
        ({"total": {"$gt": None}}, "takes a number"),
        ({"total": {"$in": "abc"}}, "list of choices"),
        ({"total": {"$exists": "no"}}, "True or False"),
        ({"total": object()}, "the filter on 'total'"),
        ({"at": {"$gt": datetime(2026, 1, 1)}}, "only one has a time zone"),
    ],
)
def test_a_malformed_filter_is_refused(orders, where, message):
    with pytest.raises(InvalidInput, match=message):
        orders[0].search(NS, where=where)
