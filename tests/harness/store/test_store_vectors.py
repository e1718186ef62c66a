import subprocess
import sys
from contextlib import closing

import pytest

from perdure.store import Batch, Embeddings, Store
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.sqlite.database import Database
from perdure_checkpoint.sqlite.schema import SCHEMA
from perdure_checkpoint.sqlite.store import SqliteStore

from .test_store import Clock, Customer, Place, sql

NS = ("notes", "ada")
TOPICS = [{"cat", "dog", "pet"}, {"soup", "bread", "food"}, {"train", "plane", "travel"}]


class Topics:
    """Embeds a text as its count of words on each topic."""

    def __init__(self, padding=0):
        self.calls = []
        self.padding = [0] * padding

    def __call__(self, texts):
        self.calls.append(texts)
        return [[sum(word in topic for word in text.split()) for topic in TOPICS] + self.padding for text in texts]


@pytest.fixture
def embed():
    return Topics()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def store(tmp_path, embed, clock):
    with Store(tmp_path, types=[Customer], embeddings=Embeddings(embed), clock=clock) as store:
        store.apply(Batch().put(NS, "cat", "a cat").put(NS, "both", "dog bread").put(NS, "soup", {"dish": ["soup"]}))
        embed.calls.clear()
        yield store


def found(store, query, prefix=(), **options):
    return [item.key for item in store.search(prefix, query=query, **options)]


def test_the_closest_come_first_with_their_scores(store, embed):
    items = store.search(("notes",), query="pet")
    assert [item.value for item in items] == ["a cat", "dog bread", {"dish": ["soup"]}]
    assert [item.score for item in items] == pytest.approx([1, 0.5**0.5, 0], abs=1e-6)
    assert found(store, "food", limit=2) == ["soup", "both"]
    assert embed.calls == [["pet"], ["food"]]


def test_prefix_and_filter_apply_before_the_limit(store, embed):
    batch = Batch().put(("notes2",), "far", {"text": "plane", "n": -1})
    for n in range(150):
        batch.put(("notes2",), f"{n:03}", {"text": f"pet {n}", "n": n})
    store.apply(batch)
    assert [len(texts) for texts in embed.calls] == [64, 64, 23]
    assert found(store, "pet", ("notes2",)) == [f"{n:03}" for n in range(10)]
    assert found(store, "pet", where={"n": {"$lt": 0}}, limit=1) == ["far"]
    assert found(store, "pet", ("notes",), limit=2) == ["cat", "both"]


def test_vectors_follow_their_items(store, clock, tmp_path):
    store.put(NS, "cat", "a train")
    store.put(NS, "both", 5)
    store.put(NS, "soup", "travel soup", ttl=10)
    assert found(store, "travel") == ["cat", "soup"]
    clock.now += 10
    assert found(store, "travel") == ["cat"]
    store.delete(NS, "cat")
    assert found(store, "travel") == []
    assert sql(tmp_path, "SELECT count(*) FROM store_vectors") == 0


def test_a_vector_of_zeros_is_close_to_nothing(store):
    store.put(NS, "blank", "no topic")
    assert found(store, "pet") == ["cat", "both", "soup"]
    assert found(store, "no topic") == []


def test_only_the_named_fields_are_embedded(tmp_path, embed):
    embeddings = Embeddings(embed, fields=["home.city", "title"], embed_query=lambda texts: [[0, 0, 1]])
    with Store(tmp_path, types=[Customer], embeddings=embeddings) as store:
        customer = Customer(name="cat", home=Place("train"))
        store.apply(Batch().put(NS, "a", customer).put(NS, "b", {"other": "cat"}).increment(NS, "n"))
        assert [(item.value, item.score) for item in store.search(query="anything")] == [(customer, 1)]
    assert embed.calls == [["train"]]


def test_items_written_without_embeddings_are_embedded_by_the_next_search(store, embed, tmp_path):
    with Store(tmp_path) as other:
        other.apply(Batch().put(NS, "cat", "a plane").put(("elsewhere",), "k", "a dog"))
    assert found(store, "travel", NS, limit=1) == found(store, "travel", NS, limit=1) == ["cat"]
    assert embed.calls == [["travel"], ["a plane"], ["travel"]]


def test_an_item_rewritten_while_it_is_embedded_keeps_no_stale_vector(tmp_path, embed):
    def meddling(texts):
        if texts == ["cat"]:
            other.put(NS, "k", "soup")
        return embed(texts)

    with Store(tmp_path) as other, Store(tmp_path, embeddings=Embeddings(meddling)) as store:
        other.put(NS, "k", "cat")
        assert store.search(query="pet") == []
        assert [(item.value, item.score) for item in store.search(query="food")] == [("soup", 1)]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (Embeddings(Topics(padding=2)), '"size": 3.*"size": 5'),
        (Embeddings(Topics(), model="next"), '"model": "next"'),
        (Embeddings(Topics(), fields=["", "dish"]), '"dish"'),
    ],
)
def test_changed_embeddings_are_caught_until_a_reindex(store, tmp_path, changed, message):
    with Store(tmp_path, embeddings=changed) as other:
        for call in (lambda: other.put(NS, "new", "cat"), lambda: other.search(query="pet")):
            with pytest.raises(InvalidInput, match=f"{message}.*reindex"):
                call()
        assert other.get(NS, "new") is None
        assert other.reindex() == 3
        assert found(other, "pet") == ["cat", "both", "soup"]
    with pytest.raises(InvalidInput, match="reindex"):
        store.search(query="pet")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda texts: 1 / 0, ZeroDivisionError, "zero"),
        (lambda texts: [0.1, 0.2, 0.3], InvalidInput, "a list of numbers for each text"),
        (lambda texts: [], InvalidInput, "0 vectors"),
        (lambda texts: [[] for _ in texts], InvalidInput, "size 0"),
        (lambda texts: [[1] * 9000 for _ in texts], InvalidInput, "from 1 to 8192"),
        (lambda texts: [[1, 2, float("nan")] for _ in texts], InvalidInput, "NaN"),
    ],
)
def test_a_broken_function_loses_nothing(store, embed, tmp_path, function, error, message):
    with Store(tmp_path, embeddings=Embeddings(function)) as other:
        for call in (lambda: other.put(NS, "cat", "soup"), other.reindex):
            with pytest.raises(error, match=message):
                call()
    assert found(store, "pet") == ["cat", "both", "soup"]
    assert embed.calls == [["pet"]]


def test_mistakes_are_explained(store, embed, tmp_path):
    async def remote(texts):
        return embed(texts)

    with Store(tmp_path) as bare:
        for call, message in [
            (lambda: bare.search(query="pet"), "no embedding function"),
            (bare.reindex, "no embedding function"),
            (lambda: store.search(query=" "), "text to search for"),
            (lambda: store.search(query="pet", after=(NS, "cat")), "no pages"),
            (lambda: Store(tmp_path, embeddings=embed), r"Embeddings\(your_function\)"),
            (lambda: Embeddings(remote), "plain function"),
            (lambda: Embeddings(embed, fields="text"), "list of fields"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                call()


@pytest.mark.sqlite_only
def test_without_the_extension_a_workspace_opens_works_and_backs_up(store, embed, tmp_path):
    (tmp_path / "copy").mkdir()
    code = """
import sys
sys.modules["sqlite_vec"] = None
from pathlib import Path
from perdure.store import Embeddings, Store
from perdure_checkpoint.sqlite.database import Database
from perdure_checkpoint.errors import PerdureError
from perdure_checkpoint.sqlite.schema import SCHEMA
from perdure_checkpoint.sqlite.store import SqliteStore

with Store(".") as store:
    assert store.get(("notes", "ada"), "cat") == "a cat"
    store.delete(("notes", "ada"), "cat")
    store.put(("notes", "ada"), "soup", "a dog")
database = Database(Path("checkpoints.db"), SCHEMA)
database.shrink()
assert database.damage() == []
database.backup(Path("copy/checkpoints.db"))
try:
    Store(".", embeddings=Embeddings(len))
except PerdureError as error:
    print(error)
"""
    assert "pip install '.[vectors]'" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    with Store(tmp_path / "copy", embeddings=Embeddings(embed)) as copy:
        assert found(copy, "pet") == ["soup", "both"]
    assert embed.calls == [["pet"], ["a dog"]]


@pytest.mark.sqlite_only
def test_each_connection_of_a_shared_database_gets_the_extension(store, embed, tmp_path, clock):
    with closing(Database(tmp_path / "checkpoints.db", SCHEMA)) as database:
        attached = Store._attach(SqliteStore(database), store._codec, clock, Embeddings(embed))
        with database.snapshot():
            assert found(attached, "pet", limit=1) == ["cat"]
