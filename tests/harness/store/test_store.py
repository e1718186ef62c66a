import asyncio
import enum
import inspect
import json
import pickle
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import apsw
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from perdure.store import AsyncStore, Batch, Store, UnknownType, VersionConflict
from perdure_checkpoint.codec.values import Codec
from perdure_checkpoint.errors import CorruptJournal, InvalidInput, NewerFormat, NotStorable, StorageError
from perdure_checkpoint.sqlite.database import Database
from perdure_checkpoint.sqlite.schema import SCHEMA
from perdure_checkpoint.sqlite.store import SqliteStore
from perdure_checkpoint.system.threads import Threads
from tests.support import stored

NS = ("users", "ada")
ODD_TEXT = ["", "'; DROP TABLE store_items; --", '"', "%", "_", "*", "a.b", "a/b", "\\", "\0", "a\0b", "\n", "?1", "$"]
ODD_TEXT += ["\xff", "é", "e\u0301", "😀", "\ud800", "A", "a", "1", "01"]


class Tier(enum.Enum):
    GOLD = "gold"


@dataclass
class Place:
    city: str


class Customer(BaseModel):
    name: str
    balance: Decimal = Decimal("1.50")
    tier: Tier = Tier.GOLD
    home: Place | None = None


class Clock:
    now = 1_000_000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def store(tmp_path, clock):
    with Store(tmp_path, types=[Customer], clock=clock) as store:
        yield store


def sql(workspace, statement):
    return next((value for value, *_ in stored(workspace, statement)), None)


def put_all(store, addresses, **options):
    batch = Batch()
    for namespace, key in addresses:
        batch.put(namespace, key, key, **options)
    store.apply(batch)


def addresses(items):
    return [(item.namespace, item.key) for item in items]


class TestBasics:
    def test_put_get_delete(self, store):
        assert store.get(NS, "k") is None
        assert store.put(NS, "k", {"a": [1]}) == 1
        assert store.get(NS, "k") == store.get(list(NS), "k") == {"a": [1]}
        assert store.delete(NS, "k") is True
        assert store.delete(NS, "k") is False
        assert store.item(NS, "k") is None

    def test_a_stored_none_differs_from_no_item(self, store):
        store.put(NS, "k", None)
        assert store.get(NS, "k", default=5) is None
        assert store.get(NS, "other", default=5) == 5

    def test_an_item_has_its_times(self, store, clock):
        start = datetime.fromtimestamp(clock.now, UTC)
        store.put(NS, "k", 1)
        clock.now += 5
        store.put(NS, "k", 2, ttl=timedelta(minutes=1))
        item = store.item(NS, "k")
        assert (item.namespace, item.key, item.value, item.version, item.score) == (NS, "k", 2, 2, None)
        assert [(at - start).seconds for at in (item.created_at, item.updated_at, item.expires_at)] == [0, 5, 65]

    def test_reading_many(self, store):
        put_all(store, [(NS, "a"), (NS, "b")])
        assert [(key, item.value) for key, item in store.items(NS, ["b", "x", "a"]).items()] == [("b", "b"), ("a", "a")]

    def test_a_closed_store_says_so(self, store):
        store.close()
        for call in (lambda: store.get(NS, "k"), lambda: store.put(NS, "k", 1)):
            with pytest.raises(StorageError, match="closed"):
                call()

    @pytest.mark.sqlite_only
    def test_a_newer_format_is_refused(self, store, tmp_path):
        sql(tmp_path, "PRAGMA user_version=99")
        with pytest.raises(NewerFormat):
            Store(tmp_path)

    def test_an_attached_store_follows_the_codec_and_leaves_the_database_open(self, tmp_path, clock):
        codecs = [Codec()]
        with closing(Database(tmp_path / "checkpoints.db", SCHEMA)) as database:
            with Store._attach(SqliteStore(database), lambda: codecs[-1], clock, None) as store:
                codecs.append(Codec([Place]))
                store.put(NS, "k", Place("Oslo"))
            assert store.get(NS, "k") == Place("Oslo")

    def test_importing_loads_no_extra(self):
        code = "import sys, perdure.store; print({'sqlite_vec', 'numpy', 'networkx', 'typer'} & set(sys.modules))"
        assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda s: s.get("users", "k"), r"\('users',\), with the comma"),
            (lambda s: s.search("users"), "with the comma"),
            (lambda s: s.get(None, "k"), "tuple of strings"),
            (lambda s: s.get(("users", 7), "k"), "7 is not"),
            (lambda s: s.get(NS, 7), "A key is a string"),
            (lambda s: s.items(NS, "key"), "list of keys"),
            (lambda s: s.put(NS, "é" * 513, 1), "1026 bytes, and the limit is 1024"),
            (lambda s: s.put(("n" * 1024,), "k", 1), "the limit is 1024"),
            (lambda s: s.put(("n",) * 33, "k", 1), "at most 32 parts"),
            (lambda s: s.put(NS, "k", "x" * (64 << 20)), "larger than 64 MiB"),
            (lambda s: s.put(NS, "k", 1, if_version="1"), "if_version"),
            (lambda s: s.put(NS, "k", 1, if_version=False), "if_version"),
            *[(lambda s, t=t: s.put(NS, "k", 1, ttl=t), "ttl") for t in (0, -1, "5", True, float("nan"), 1e18)],
            (lambda s: s.keys(NS, limit=-1), "limit"),
            (lambda s: s.namespaces(NS, depth=1), "depth"),
            (lambda s: s.search(NS, after="k"), "last item"),
            (lambda s: s.apply([]), "takes a batch"),
            (lambda s: Batch().check(NS, "k", if_version=None), "needs a version"),
        ],
    )
    def test_bad_input_is_refused(self, store, call, message):
        with pytest.raises(InvalidInput, match=message) as caught:
            call(store)
        assert len(str(caught.value)) < 300
        assert store.search() == []

    def test_the_largest_names_fit(self, store):
        namespace, key = ("n" * 31,) * 32, "k" * 1024
        store.put(namespace, key, 1)
        assert addresses(store.search()) == [(namespace, key)]


class TestTypes:
    ADA = Customer(name="Ada", home=Place("Oslo"))

    def test_values_come_back_with_their_types(self, store, tmp_path):
        value = {"who": self.ADA, 7: (b"\0", {UUID(int=1)}), "$": datetime(2026, 1, 1, tzinfo=UTC), "@": "x"}
        store.put(NS, "k", value)
        with Store(tmp_path, types=[Customer]) as other:
            assert other.get(NS, "k") == value

    def test_what_would_not_come_back_is_refused(self, store, tmp_path):
        with pytest.raises(NotStorable, match=r"'k' in \('users', 'ada'\).*value\['pin'\].*secret"):
            store.put(NS, "k", {"pin": SecretStr("1234")})
        with Store(tmp_path) as other, pytest.raises(NotStorable, match=r"Store\(types="):
            other.put(NS, "k", self.ADA)

    @pytest.mark.parametrize("value", [ADA, [{"deep": (ADA,)}], {Tier.GOLD: 1}, {Tier.GOLD}])
    def test_an_unknown_class_never_comes_back_as_something_else(self, store, tmp_path, value):
        store.put(NS, "k", value)
        with Store(tmp_path) as other:
            for read in (lambda: other.get(NS, "k"), lambda: other.item(NS, "k"), other.search):
                with pytest.raises(UnknownType, match=r"'k' in .*is not known.*plain=True"):
                    read()
            assert other.keys(NS) == ["k"]
            assert other.delete(NS, "k")

    def test_a_class_that_no_longer_fits_is_reported(self, store, tmp_path):
        store.put(NS, "k", self.ADA.home)
        renamed = dataclass(type("Place", (), {"__annotations__": {"town": str}}))
        with Store(tmp_path, types=[renamed]) as other, pytest.raises(UnknownType, match="has no field 'city'"):
            other.get(NS, "k")

    @pytest.mark.parametrize(
        ("value", "plain"),
        [
            (ADA, {"name": "Ada", "balance": "1.50", "tier": "gold", "home": {"city": "Oslo"}}),
            ([datetime(2026, 1, 2, tzinfo=UTC), b"hi", {2, 1}], ["2026-01-02T00:00:00Z", "aGk=", [1, 2]]),
            ({(1, 2): 1, None: 2, Tier.GOLD: 3}, {"[1, 2]": 1, "null": 2, "gold": 3}),
            ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
            ([float("nan"), "\ud800", 2**70, 1 << 20_000], ["NaN", "\\ud800", 2**70, "0x1" + "0" * 5000]),
            ({"$": "x", "@": "y"}, {"$": "x", "@": "y"}),
        ],
        ids=range(6),
    )
    def test_any_item_reads_as_plain_json_with_no_classes(self, store, tmp_path, value, plain):
        store.put(NS, "k", value)
        with Store(tmp_path) as other:
            read = other.get(NS, "k", plain=True)
            assert json.loads(json.dumps(read, allow_nan=False, ensure_ascii=False).encode()) == read == plain
            assert other.search(plain=True)[0].value == other.item(NS, "k", plain=True).value == plain

    @pytest.mark.parametrize(
        "damage",
        ["body = '101'", "body = x'7b'", "(body, checksum) = (SELECT body, checksum FROM store_items WHERE n = 2)"],
    )
    @pytest.mark.sqlite_only
    def test_damage_is_reported_and_can_be_repaired(self, store, tmp_path, damage):
        store.put(NS, "a", 100)
        store.put(NS, "b", 200)
        assert store.verify() == []
        sql(tmp_path, f"UPDATE store_items SET {damage} WHERE n = 1")
        for read in (lambda: store.get(NS, "a"), lambda: store.increment(NS, "a"), lambda: store.search(where={"": 5})):
            with pytest.raises(CorruptJournal, match=r"'a' in \('users', 'ada'\) is damaged"):
                read()
        assert len(store.verify()) == 1
        assert store.get(NS, "b") == 200
        store.put(NS, "a", 100)
        assert store.verify() == []


class TestListing:
    def test_a_prefix_matches_whole_parts(self, store):
        inside = [("user",), ("user", ""), ("user", "a"), ("user", "a", "b")]
        put_all(store, [(ns, "k") for ns in [*inside, (), ("users",), ("user\0",), ("user.a",), ("User",), ("use",)]])
        assert [item.namespace for item in store.search(("user",))] == store.namespaces(("user",)) == inside
        assert store.keys(("user",)) == ["k"]

    def test_odd_text_stays_text(self, store):
        put_all(store, [((part,), key) for part in ODD_TEXT for key in ODD_TEXT])
        assert store.namespaces() == [(part,) for part in sorted(ODD_TEXT)]
        for text in ODD_TEXT:
            assert store.keys((text,)) == [item.value for item in store.search((text,))] == sorted(ODD_TEXT)
            assert store.delete((text,), text)
        assert len(store.search()) == len(ODD_TEXT) * (len(ODD_TEXT) - 1)

    def test_a_page_follows_an_item_that_has_gone(self, store):
        put_all(store, [(NS, key) for key in "abc"])
        (first,) = store.search(limit=1)
        store.delete(NS, "a")
        assert store.search(after=first) == store.search(after=(NS, "a")) == store.search()
        assert store.search(limit=0) == store.keys(NS, limit=0) == store.namespaces(limit=0) == []

    part = st.text("a\0\1\xff", max_size=2)
    namespace = st.lists(part, max_size=3).map(tuple)

    @settings(derandomize=True, deadline=None, max_examples=60, database=None)
    @given(st.sets(st.tuples(namespace, part), min_size=8), st.lists(part, max_size=1).map(tuple), st.integers(1, 3))
    def test_pages_add_up_to_the_sorted_whole(self, stored, prefix, size):
        def pages(method, *args, **options):
            whole = []
            while page := method(*args, after=whole[-1] if whole else None, limit=size, **options):
                assert len(page) <= size
                whole += page
                assert len(whole) <= len(stored)
            return whole

        under = sorted(address for address in stored if address[0][: len(prefix)] == prefix)
        with tempfile.TemporaryDirectory() as workspace, Store(workspace) as store:
            put_all(store, stored)
            assert addresses(pages(store.search, prefix)) == under
            assert pages(store.keys, prefix) == [key for namespace, key in under if namespace == prefix]
            for depth in (None, len(prefix), 2):
                assert pages(store.namespaces, prefix, depth=depth) == sorted({ns[:depth] for ns, _ in under})


class TestVersions:
    def test_compare_and_swap(self, store):
        first = store.put(NS, "k", "a", if_version=0)
        second = store.put(NS, "k", "b", if_version=first)
        for stale in (0, first, second + 1):
            with pytest.raises(VersionConflict, match=f"has version {second}"):
                store.put(NS, "k", "c", if_version=stale)
            with pytest.raises(VersionConflict) as caught:
                store.delete(NS, "k", if_version=stale)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.namespace, error.key, error.expected, error.actual) == (NS, "k", second + 1, second)
        assert store.get(NS, "k") == "b"
        assert store.delete(NS, "k", if_version=second)
        with pytest.raises(VersionConflict, match="does not exist"):
            store.put(NS, "k", "c", if_version=second)

    @pytest.mark.parametrize("end", ["deleted", "expired", "swept", "deleted once expired"])
    def test_a_version_is_never_used_again(self, tmp_path, clock, end):
        seen = []
        for _ in range(3):
            with Store(tmp_path, clock=clock) as store:
                seen += [store.put(NS, "k", 1, if_version=0), store.put(NS, "k", 2, ttl=10)]
                for stale in seen[:-1]:
                    with pytest.raises(VersionConflict):
                        store.put(NS, "k", 3, if_version=stale)
                clock.now += 0 if end == "deleted" else 10
                if end == "swept":
                    store.sweep()
                elif end != "expired":
                    store.delete(NS, "k")
        assert seen == sorted(set(seen))


class TestExpiry:
    def test_an_expired_item_is_invisible_at_once(self, store, clock, tmp_path):
        version = store.put(NS, "k", 1, ttl=10)
        clock.now += 9.5
        assert store.get(NS, "k") == 1
        clock.now += 0.5
        assert store.get(NS, "k") is None
        assert store.search() == store.keys(NS) == store.namespaces() == []
        with pytest.raises(VersionConflict):
            store.put(NS, "k", 2, if_version=version)
        assert sql(tmp_path, "SELECT count(*) FROM store_items") == 1
        assert store.delete(NS, "k") is False

    def test_a_put_replaces_the_expiry(self, store, clock):
        store.put(NS, "k", 1, ttl=10)
        store.put(NS, "k", 2)
        clock.now += 100
        assert store.get(NS, "k") == 2

    def test_an_item_in_an_expired_ones_place_is_new(self, store, clock):
        store.put(NS, "k", 1, ttl=10)
        clock.now += 10
        store.put(NS, "k", 2)
        assert store.item(NS, "k").created_at.timestamp() == clock.now

    def test_each_write_sweeps_a_few_and_sweep_takes_the_rest(self, store, clock, tmp_path):
        put_all(store, [(NS, str(n)) for n in range(2500)], ttl=10)
        clock.now += 10
        store.put(NS, "later", 1, ttl=10)
        left = sql(tmp_path, "SELECT count(*) FROM store_items") - 1
        assert 2400 < left < 2499
        assert store.sweep() == left
        assert sql(tmp_path, "SELECT key FROM store_items") == b"later"


class TestIncrement:
    def test_numbers_keep_their_type(self, store):
        assert [store.increment(NS, "n", by) for by in (1, 2**64, -(2**64), 0.5)] == [1, 2**64 + 1, 1, 1.5]
        store.put(NS, "d", Decimal("1e30"))
        store.increment(NS, "d", Decimal("0.10"))
        assert str(store.increment(NS, "d")) == str(store.get(NS, "d")) == "1" + "0" * 29 + "1.10"

    def test_it_makes_a_new_version(self, store):
        version = store.put(NS, "n", 1)
        store.increment(NS, "n")
        with pytest.raises(VersionConflict):
            store.put(NS, "n", 5, if_version=version)

    def test_the_window_is_set_by_the_first(self, store, clock):
        counts = []
        for _ in range(5):
            counts.append(store.increment(NS, "n", ttl=10))
            clock.now += 4
        assert counts == [1, 2, 3, 1, 2]

    @pytest.mark.parametrize(
        ("old", "by", "message"),
        [
            *[(old, 1, "does not hold") for old in ("5", True, None, Place("Oslo"))],
            *[(1, by, "adds a finite") for by in ("5", True, float("inf"), Decimal("NaN"))],
            (Decimal(1), 0.1, "do not mix"),
            (1e308, 1e308, "too many digits"),
            (Decimal("1e5000"), 1, "too many digits"),
        ],
    )
    def test_a_refusal_changes_nothing(self, store, old, by, message):
        store.put(NS, "n", old)
        with pytest.raises(InvalidInput, match=message):
            store.increment(NS, "n", by)
        assert store.get(NS, "n") == old


class TestBatches:
    def test_writes_apply_in_order_and_see_each_other(self, store):
        batch = Batch().put(NS, "n", 5).increment(NS, "n").check(NS, "n", if_version=2).put((), "x", 1).delete((), "x")
        assert store.apply(batch) == [1, 6, 2, 1, True]
        assert [item.value for item in store.search()] == [6]
        assert store.apply(Batch()) == []

    @pytest.mark.parametrize(
        ("last", "error"),
        [
            (lambda batch: batch.put(NS, "text", 1, if_version=0), VersionConflict),
            (lambda batch: batch.check(NS, "absent", if_version=1), VersionConflict),
            (lambda batch: batch.increment(NS, "text"), InvalidInput),
            (lambda batch: batch.put(NS, "text", object()), NotStorable),
        ],
    )
    def test_all_or_nothing(self, store, last, error):
        put_all(store, [(NS, "text"), (NS, "old")])
        before = store.search()
        with pytest.raises(error):
            store.apply(last(Batch().put(NS, "new", 1).delete(NS, "old").increment(NS, "n")))
        assert store.search() == before

    def test_the_size_is_limited(self):
        batch = Batch()
        for _ in range(10_000):
            batch.delete(NS, "k")
        with pytest.raises(InvalidInput, match="at most 10,000"):
            batch.delete(NS, "k")


class TestAsync:
    def test_it_has_every_method(self):
        names = [name for name in vars(Store) if not name.startswith("_")]
        assert "search" in names
        for name in names:
            method = inspect.unwrap(getattr(AsyncStore, name), stop=inspect.iscoroutinefunction)
            assert inspect.iscoroutinefunction(method)
            assert inspect.signature(getattr(AsyncStore, name)) == inspect.signature(getattr(Store, name))

    def test_alone(self, store):
        async def main():
            async with AsyncStore(store) as shared:
                totals = await asyncio.gather(*(shared.increment(NS, "n") for _ in range(100)))
                assert sorted(totals) == list(range(1, 101))
                with pytest.raises(VersionConflict):
                    await shared.put(NS, "n", value=0, if_version=0)

        asyncio.run(main())
        with pytest.raises(StorageError, match="closed"):
            store.get(NS, "n")

    @pytest.mark.sqlite_only
    def test_the_loop_goes_on_while_a_write_waits_for_the_lock(self, store, tmp_path):
        async def main():
            shared = AsyncStore._attach(store, threads)
            other.execute("BEGIN IMMEDIATE")
            write = asyncio.create_task(shared.put(NS, "k", 1))
            await asyncio.sleep(0.02)
            assert await shared.get(NS, "k") is None
            other.execute("COMMIT")
            assert await write == 1

        with closing(Threads()) as threads, closing(apsw.Connection(str(tmp_path / "checkpoints.db"))) as other:
            asyncio.run(main())
