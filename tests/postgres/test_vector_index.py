"""Search by meaning under a prefix that is large enough for the index."""

import math
import random

import pytest

from perdure.store import Batch, Embeddings, Store
from tests.support import eventually

ITEMS, EXACT_UP_TO = 800, 300


def point(text, size=8):
    numbers = random.Random(text)
    return [1e-30, *(numbers.gauss(0, 1) for _ in range(size - 1))]  # the first is too small for 16 bits


def embeddings(size=8):
    return Embeddings(lambda texts: [point(text, size) for text in texts], fields=["text"])


def best(query, numbers, limit=10):
    def likeness(number):
        vector = point(f"item {number}")
        return sum(a * b for a, b in zip(point(query), vector, strict=True)) / math.hypot(*vector)

    return sorted(numbers, key=likeness, reverse=True)[:limit]


def found(store, prefix=(), **options):
    return [int(item.key) for item in store.search(prefix, query="query", **options)]


@pytest.fixture
def store(request, pgvector, schema, workspace, monkeypatch):
    monkeypatch.setattr("perdure_checkpoint.postgres.vectors.EXACT_UP_TO", EXACT_UP_TO)
    server = request.getfixturevalue(getattr(request, "param", "postgres"))
    with Store(workspace, database=server.url(schema=schema), embeddings=embeddings()) as opened:
        batch = Batch()
        for n in range(ITEMS):
            batch.put(("few" if n < 20 else "odd" if n % 2 else "even",), str(n), {"text": f"item {n}", "n": n})
        opened.apply(batch)
        yield opened


@pytest.fixture
def indexes(postgres, schema):
    listing = f"""SELECT relname::text, indisvalid FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
    WHERE indrelid = '{schema}.store_vectors'::regclass AND NOT indisprimary"""
    return lambda: postgres.sql(listing)


@pytest.mark.parametrize("store", ["postgres", "pooler"], indirect=True)
def test_the_first_large_search_builds_the_index_and_pages_stay_full(store, indexes):
    assert (found(store, ("few",)), indexes()) == (best("query", range(20)), [])
    assert found(store) == best("query", range(ITEMS))
    eventually(lambda: indexes() == [("store_vectors_hnsw_8", True)])
    assert found(store) == best("query", range(ITEMS))
    assert found(store, ("odd",)) == best("query", range(21, ITEMS, 2))
    assert found(store, where={"n": {"$lt": 12}}) == best("query", range(12))
    assert found(store, ("even",), where={"n": {"$gte": ITEMS - 6}}) == best("query", range(ITEMS - 6, ITEMS, 2))
    for limit in (300, 2 * ITEMS):
        scores = [item.score for item in store.search(query="query", limit=limit)]
        assert (len(scores), scores) == (min(limit, ITEMS), sorted(scores, reverse=True))


def test_the_index_is_used_and_what_was_deleted_does_not_shorten_a_page(store, indexes, postgres, schema):
    found(store)
    eventually(lambda: indexes() == [("store_vectors_hnsw_8", True)])
    *gone, _ = ranking = best("query", range(ITEMS), 301)
    postgres.sql(f"DELETE FROM {schema}.store_items WHERE convert_from(key, 'UTF8')::int = ANY(%s)", gone)
    page = found(store)
    assert (len(page), page[0]) == (10, ranking[-1])
    store.close()  # since a session reports its statistics as it ends
    scans = f"SELECT pg_stat_get_numscans('{schema}.store_vectors_hnsw_8'::regclass)"
    eventually(lambda: postgres.sql(scans) != [(0,)])


def test_an_index_that_is_unfinished_or_for_another_size_is_replaced(store, indexes, postgres, url, schema, workspace):
    found(store)
    eventually(lambda: indexes() == [("store_vectors_hnsw_8", True)])
    postgres.sql(f"UPDATE pg_index SET indisvalid = false WHERE indexrelid = '{schema}.store_vectors_hnsw_8'::regclass")
    for size in (8, 4):
        with Store(workspace, database=url(), embeddings=embeddings(size)) as later:
            if size != 8:
                later.reindex()
            assert len(found(later)) == 10
            eventually(lambda size=size: indexes() == [(f"store_vectors_hnsw_{size}", True)])


def test_what_was_written_without_embeddings_is_found_in_a_large_store(
    store, indexes, postgres, url, schema, workspace
):
    with Store(workspace, database=url()) as plain:
        plain.put(("few",), "1000", {"text": "query"})
        found(store, ("odd",))
        eventually(lambda: indexes() == [("store_vectors_hnsw_8", True)])
        plain.put(("few",), "1001", {"text": "query"})
        plain.put(("even",), "20", {"text": "query"})
        plain.put(("even",), "gone", {"text": "query"})
        plain.delete(("even",), "gone")
    store.put(("odd",), "21", {"text": "query"})
    assert sorted(found(store, limit=4)) == [20, 21, 1000, 1001]
    assert postgres.sql(f"SELECT * FROM {schema}.store_unembedded") == []
    assert store.reindex() == ITEMS + 2
