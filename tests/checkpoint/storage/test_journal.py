"""Tests of owners, appending, reading and retention."""

import pytest

from perdure_checkpoint.errors import Fenced, NotFound, ThreadBusy, ThreadMoved
from perdure_checkpoint.storage.checksums import identity_checksum, usage_checksum
from perdure_checkpoint.storage.rows import CANCELLED, Appended, Release, Snapshot, checksum
from perdure_session.testing.suite import IDS, TEXT

from .driver import EVERY_BYTE, NOW, Driver, ids, question

EVERYTHING = 2**62


def test_an_owner_lives_until_it_leaves(backend):
    with Driver(backend) as one, Driver(backend) as other:
        assert [backend.is_alive(one.owner), backend.has_lease(one.owner)] == [True, True], "a new owner's standing"
        backend.unregister_owner(one.owner)
        lives = [backend.is_alive(owner) for owner in (one.owner, other.owner, None, "nobody")]
        assert lives == [False, True, False, False], "who lives"


def test_a_transaction_that_raises_leaves_nothing(backend):
    with Driver(backend) as engine:
        opening = engine.opening("a")

        def work() -> None:
            backend.append(engine.owner, [opening], NOW)
            assert engine.row("a").head == 1, "the head inside the transaction"
            raise ZeroDivisionError

        with pytest.raises(ZeroDivisionError):
            backend.transact(work)
        assert (backend.run("a"), engine.bodies()) == (None, []), "what is left"


def test_what_is_appended_comes_back_exactly(backend):
    with Driver(backend) as engine:
        engine.open("a", TEXT)
        batch = engine.batch("a", EVERY_BYTE, b"", usage='{"b": 1,  "a": 2.50}', signature="2-other")
        batch.release = Release("failed", NOW + 0.1, TEXT)
        tree = engine.commit(batch).tree
        run, snapshot, records = backend.read("a")
        assert (tree and tree.runs, snapshot) == ([run], None), "the tree and the snapshot"
        assert [(r.run_id, r.seq, r.at) for r in records] == [("a", seq, NOW) for seq in (1, 2, 3)], "the places"
        assert [(record.body, record.digest) for record in records[1:]] == batch.records, "the records"
        assert (run.head, run.digest, run.usage) == (3, records[-1].digest, batch.usage), "the end of the run"
        assert (run.thread, run.signature, run.owner) == (TEXT, "2-other", None), "its thread, signature and owner"
        assert (run.status, run.wake_at, run.error, run.holds) == batch.release, "its release"
        seals = identity_checksum(run), usage_checksum("a", batch.usage)
        assert (run.checksum, run.usage_checksum) == seals, "its checksums"


def test_only_the_owner_writes_and_a_refusal_spares_the_rest_of_the_group(backend):
    with Driver(backend) as engine, Driver(backend) as other:
        other.open("theirs")
        engine.open("ours")
        engine.open("moved")
        stale = engine.batch("moved", b"stale")
        engine.write("moved", b"first")
        orphan = engine.opening("orphan", parent="theirs")
        outcomes = engine.send(engine.batch("theirs", b"x"), stale, orphan, engine.batch("ours", b"kept"))
        assert list(map(type, outcomes)) == [Fenced, Fenced, Fenced, Appended], "the outcomes"
        assert engine.bodies() == [b"theirs", b"ours", b"moved", b"first", b"kept"], "the journal"
        with pytest.raises(Fenced):
            engine.release("theirs", "completed")


def test_the_shortcut_writes_what_append_would_and_only_for_the_owner(backend):
    with Driver(backend) as engine, Driver(backend) as other:
        engine.open("a")
        batch = engine.batch("a", EVERY_BYTE, b"2", usage='{"steps": 1}')
        assert backend.extend(other.owner, batch, NOW + 1) is False, "the shortcut for another's run"
        if not backend.extend(engine.owner, batch, NOW):
            engine.commit(batch)
        assert backend.extend(engine.owner, batch, NOW + 1) is False, "the shortcut a second time"
        run, _, records = backend.read("a")
        assert [(record.seq, record.at) for record in records[1:]] == [(2, NOW), (3, NOW)], "the places"
        assert [(record.body, record.digest) for record in records[1:]] == batch.records, "the records"
        end = (run.head, run.digest, run.usage, run.usage_checksum)
        assert end == (3, records[-1].digest, batch.usage, usage_checksum("a", batch.usage)), "the end of the run"


def test_a_thread_has_one_unfinished_run(backend):
    with Driver(backend) as engine:
        late = engine.opening("late", "t")
        outcomes = engine.send(engine.opening("a", "t"), engine.opening("b", "t"))
        assert list(map(type, outcomes)) == [Appended, ThreadBusy], "two openings in one group"
        engine.release("a", "completed")
        with pytest.raises(ThreadMoved):
            engine.commit(late)
        engine.open("c", "t")
        assert [(r.run_id, r.seq) for r in backend.read("c").records] == [("a", 1), ("c", 2)], "the thread"
        assert len(backend.read("a").records) == 1, "the records up to the end of the first run"


def test_a_run_is_taken_only_from_the_dead(backend):
    with Driver(backend) as first, Driver(backend) as second:
        first.open("a")
        assert (second.due(), second.claim_due()) == ([], []), "what is due while its owner lives"
        with pytest.raises(ThreadBusy):
            second.claim("a")
        backend.unregister_owner(first.owner)
        assert (second.due(), second.claim("a", ["waiting"])) == (["a"], None), "an orphan"
        before = second.row("a")
        assert second.claim("a") == (before, []), "the claim"
        assert backend.owned(second.owner) == {"a": False}, "what the new owner has"
        with pytest.raises(Fenced):
            first.write("a", b"late")
        with pytest.raises(NotFound):
            second.claim("nothing")


def test_cancel_ends_a_tree_and_fences_its_owner(backend):
    with Driver(backend) as engine:
        engine.open("root")
        engine.open("done", parent="root", release=Release("completed"))
        engine.open("child", parent="root")
        engine.open("leaf", parent="child", asked=[question("q", "leaf")], release=Release("waiting"))
        before = engine.row("root")
        engine.do(backend.cancel, "root", NOW)
        runs, questions, _ = backend.tree("root")
        statuses = {"root": "cancelled", "done": "completed", "child": "cancelled", "leaf": "cancelled"}
        assert ({run.id: run.status for run in runs}, runs[0].id, questions) == (statuses, "root", []), "the tree"
        assert (runs[0].head, runs[0].digest) == (2, checksum(before.digest, CANCELLED)), "the root's end"
        assert engine.bodies("leaf") == [b"leaf", CANCELLED], "a descendant's records"
        with pytest.raises(Fenced):
            engine.write("child", b"late")


def test_abandoning_a_call_cancels_its_child_even_in_the_same_group(backend):
    with Driver(backend) as engine:
        engine.open("root", asked=[question("q", "root"), question("stays", "root")])
        engine.open("child", parent="root")
        waits = engine.batch("child", b"waits", release=Release("waiting"))
        engine.send(engine.batch("root", b"done", abandoned=["1/child", "1/q"]), waits)
        assert (engine.row("child").status, engine.bodies("child")[-1]) == ("cancelled", CANCELLED), "the child"
        assert ids(backend.questions()) == ["stays"], "the open questions"


def test_lists_are_newest_first_and_names_are_exact(backend):
    with Driver(backend) as engine:
        for name in IDS:
            engine.enqueue(name, graph="other" if name == "A" else "graph")
        engine.open("root")
        engine.open("child", parent="root")
        everything = ["child", "root", *reversed(IDS)]
        assert ids(backend.runs()) == everything, "all runs"
        assert ids(backend.runs(before="root", limit=3)) == everything[2:5], "a page"
        assert ids(backend.runs(statuses=["running"], roots_only=True)) == ["root"], "the running roots"
        assert backend.runs_by_id(["A", "nothing"]) == {"A": engine.row("A")}, "some runs by their ids"
        assert ids(backend.runs(graph="other")) == ["A"], "the runs of a graph"
        assert [ids(backend.runs(thread=name)) for name in IDS] == [[name] for name in IDS], "each thread's runs"
        assert backend.threads("A", 4) == [name for name in sorted(everything) if name > "A"][:4], "some threads"
        with pytest.raises(NotFound):
            backend.tree("nothing")


def test_follow_pages_through_one_tree_or_all(backend):
    with Driver(backend) as engine:
        engine.open("root")
        engine.open("other")
        engine.open("child", parent="root")
        engine.write("root", b"1", b"2")
        assert engine.bodies() == [b"root", b"other", b"child", b"1", b"2"], "all records"
        page = backend.follow(backend.follow(0, 1)[0].offset, 2, "root")
        assert [record.body for record in page] == [b"child", b"1"], "a page of a tree"


def test_reading_starts_at_the_newest_snapshot_allowed(backend):
    with Driver(backend) as engine:
        first, second = Snapshot(2, b"d", b"first", b"c"), Snapshot(3, b"d", EVERY_BYTE, b"c")
        engine.open("a")
        engine.write("a", b"2", snapshot=first)
        engine.write("a", b"3", snapshot=second)
        engine.write("a", b"4")
        for position, snapshot, rest in ((None, second, [4]), (2, first, [3, 4]), (1, None, [1, 2, 3, 4])):
            stored = backend.read("a", position)
            assert (stored.snapshot, [r.seq for r in stored.records]) == (snapshot, rest), f"a read at {position}"
        engine.do(backend.prune, "a", base := second._replace(body=b"base", base=True))
        engine.do(backend.prune, "a", first._replace(base=True))
        assert (backend.snapshots("a"), engine.bodies()) == ([base], [b"4"]), "what pruning leaves"
        assert backend.read("a", 0).snapshot == base, "the start of a pruned thread"


def test_delete_takes_a_finished_thread_and_its_offsets_are_not_reused(backend):
    with Driver(backend) as engine:
        engine.open("root", "t")
        engine.open("named", "kept", parent="root", release=Release("completed"))
        engine.open("child", parent="root", release=Release("completed"))
        with pytest.raises(ThreadBusy):
            engine.do(backend.delete, "child", EVERYTHING)
        engine.release("root", "completed")
        last = backend.follow(0, 10)[-1].offset
        assert engine.do(backend.delete, "t", last - 1) is None, "a deletion past the offset"
        assert (engine.do(backend.delete, "t", last), ids(backend.runs())) == (2, ["named"]), "the deletion"
        with pytest.raises(NotFound):
            engine.do(backend.delete, "t", EVERYTHING)
        backend.shrink()
        engine.open("new", "t")
        assert [record.body for record in backend.follow(last, 10)] == [b"new"], "the records past the old end"
        assert backend.damage() == [], "the damage"
