"""Tests of the key-value store."""

from functools import partial

import pytest

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage.backend import Backend
from perdure_checkpoint.storage.store import Address, ItemRow, StoreWriter, Vector, pack_namespace
from perdure_session.testing.suite import WRITERS, at_once

from .driver import EVERY_BYTE, NOW, Driver


def at(path: str) -> Address:
    *namespace, key = path.split("/")
    return Address(pack_namespace(namespace), key.encode())


def put(backend: Backend, path: str, body: bytes = b"1", now: float = NOW, expires_at: float | None = None) -> int:
    return backend.store.write([at(path)], lambda writer: writer.put(at(path), body, b"sealed", now, expires_at))


def anything(row: ItemRow) -> bool:
    return True


def test_an_item_comes_back_exactly_until_it_expires(backend):
    put(backend, "a/x")
    version = put(backend, "a/x", EVERY_BYTE, NOW + 1, NOW + 5)
    put(backend, "a/\0y")
    rows = backend.store.get([at("a/x"), at("a/none"), at("a/\0y")], NOW + 4)
    assert rows[0] == ItemRow(*at("a/x"), version, NOW, NOW + 1, NOW + 5, b"sealed", EVERY_BYTE), "the item"
    assert [row.key for row in rows] == [b"x", b"\0y"], "the items found"
    assert backend.store.get([at("a/x")], NOW + 5) == [], "an expired item"
    put(backend, "a/x", now=NOW + 6)
    assert backend.store.get([at("a/x")], NOW + 6)[0].created_at == NOW + 6, "the age of its successor"


def test_an_address_never_has_a_version_twice(backend):
    versions = [put(backend, "a/x"), put(backend, "a/x")]
    backend.store.write([at("a/x")], lambda writer: writer.delete(at("a/x")))
    versions.append(put(backend, "a/x", expires_at=NOW + 1))
    put(backend, "a/later", expires_at=NOW + 2)
    assert backend.store.write((), lambda writer: writer.sweep(NOW + 1, 10)) == 1, "the number swept"
    versions.append(put(backend, "a/x"))
    assert versions == sorted(set(versions)), "the versions"


def test_only_a_runs_owner_can_post_to_it_with_a_write(backend):
    def post(owner: str, writer: StoreWriter) -> int | None:
        return writer.post("a", owner, "1/write", EVERY_BYTE, b"sealed")

    with Driver(backend) as engine:
        engine.open("a")
        refused_id, mail_id = (backend.store.write((), partial(post, owner)) for owner in ("other", engine.owner))
        posted = [(mail_id, "1/write", "record", EVERY_BYTE, b"sealed")]
        assert (refused_id, list(map(tuple, backend.mail("a")))) == (None, posted), "what was posted"


def test_a_write_sees_itself_and_is_undone_if_it_raises(backend):
    def change(writer: StoreWriter) -> None:
        writer.put(at("a/new"), b"1", b"", NOW, None)
        writer.delete(at("a/old"))
        assert [bool(writer.get(at(path), NOW)) for path in ("a/new", "a/old")] == [True, False], "what it sees"
        raise ZeroDivisionError

    put(backend, "a/old")
    with pytest.raises(ZeroDivisionError):
        backend.store.write([at("a/new"), at("a/old")], change)
    assert backend.store.keys(at("a/").namespace, NOW, after=None, limit=None) == [b"old"], "the keys"


def test_racing_writers_of_an_address_take_turns(backend):
    def lengthen(writer: StoreWriter) -> None:
        for address in both:
            row = writer.get(address, NOW)
            writer.put(address, (row.body if row else b"") + b"1", b"", NOW, None)

    both = [at("a/x"), at("b/y")]
    at_once(lambda number: [backend.store.write(both[:: (-1) ** number], lengthen) for _ in range(10)])
    assert [len(row.body) for row in backend.store.get(both, NOW)] == [10 * WRITERS] * 2, "the counts"


def test_listings_are_in_order_of_bytes(backend):
    store, a = backend.store, at("a/").namespace
    for path in ("a/b/c/1", "a/é", "a/Z", "a/b/2", "a/z", "ab/3", "a/d/4"):
        put(backend, path, path.encode())
    put(backend, "a/gone/5", expires_at=NOW)
    assert store.keys(a, NOW, after=b"Z", limit=1) == [b"z"], "a page of keys"
    below = [at(f"{path}/").namespace for path in ("a", "a/b", "a/b/c", "a/d")]
    assert store.namespaces(a, NOW, depth=None, after=None, limit=None) == below, "the namespaces"
    assert store.namespaces(a, NOW, depth=2, after=a, limit=2) == below[1::2], "a page of them, cut short"
    rows = store.scan(a, NOW, lambda row: row.key != b"2", after=at("a/z"), limit=2)
    assert [row.body.decode() for row in rows] == ["a/é", "a/b/c/1"], "a page of items"


def test_vectors_rank_items_and_go_when_they_change(backend):
    def embed(path: str, version: int, vector: Vector, writer: StoreWriter) -> None:
        writer.set_vector(at(path), version, vector)

    def unembedded() -> list[bytes]:
        return [row.key for row in store.scan(b"", NOW, anything, without_vector=True)]

    store, east = backend.store, Vector("plane", [1.0, 0.0])
    store.require_vectors()
    for path, values in {"a/north": [0, 2], "a/east": [3, 0], "a/zero": [0, 0], "b/out": [1, 0]}.items():
        store.write([at(path)], partial(embed, path, put(backend, path), Vector("plane", values)))
    found = store.nearest(at("a/").namespace, NOW, anything, east, 5)
    assert [(row.key, round(score, 5)) for row, score in found] == [(b"east", 1), (b"north", 0)], "the ranking"
    [(best, _)] = store.nearest(b"", NOW, lambda row: row.key != b"east", east, 1)
    assert best.key == b"out", "the best that is accepted"
    store.write([at("a/east")], partial(embed, "a/east", put(backend, "a/east") - 1, east))
    assert unembedded() == [b"east"], "the items with no vector"
    with pytest.raises(InvalidInput):
        store.nearest(b"", NOW, anything, Vector("line", [1.0]), 1)
    store.write((), lambda writer: writer.reset_vectors("line"))
    assert len(unembedded()) == 4, "the items with no vector after a reset"
