"""Checks of owners, appending, reading and retention."""

from perdure_checkpoint.errors import Fenced, NotFound, ThreadBusy, ThreadMoved
from perdure_checkpoint.storage import (
    CANCELLED,
    Appended,
    Backend,
    Release,
    Snapshot,
    checksum,
    identity_checksum,
    usage_checksum,
)
from perdure_session.testing import IDS, TEXT, Suite, expect, refused

from .driver import EVERY_BYTE, NOW, Driver, ids, question

EVERYTHING = 2**62


class JournalChecks(Suite[Backend]):
    def test_an_owner_lives_until_it_leaves(self, backend: Backend) -> None:
        with Driver(backend) as one, Driver(backend) as other:
            expect([backend.is_alive(one.owner), backend.has_lease(one.owner)], [True, True], "a new owner's standing")
            backend.unregister_owner(one.owner)
            lives = [backend.is_alive(owner) for owner in (one.owner, other.owner, None, "nobody")]
            expect(lives, [False, True, False, False], "who lives")

    def test_a_transaction_that_raises_leaves_nothing(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            opening = engine.opening("a")

            def work() -> None:
                backend.append(engine.owner, [opening], NOW)
                expect(engine.row("a").head, 1, "the head inside the transaction")
                raise ZeroDivisionError

            with refused(ZeroDivisionError, "the transaction"):
                backend.transact(work)
            expect((backend.run("a"), engine.bodies()), (None, []), "what is left")

    def test_what_is_appended_comes_back_exactly(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            engine.open("a", TEXT)
            batch = engine.batch("a", EVERY_BYTE, b"", usage='{"b": 1,  "a": 2.50}', signature="2-other")
            batch.release = Release("failed", NOW + 0.1, TEXT)
            tree = engine.commit(batch).tree
            run, snapshot, records = backend.read("a")
            expect((tree and tree.runs, snapshot), ([run], None), "the tree and the snapshot")
            expect([(r.run_id, r.seq, r.at) for r in records], [("a", seq, NOW) for seq in (1, 2, 3)], "the places")
            expect([(record.body, record.digest) for record in records[1:]], batch.records, "the records")
            expect((run.head, run.digest, run.usage), (3, records[-1].digest, batch.usage), "the end of the run")
            expect((run.thread, run.signature, run.owner), (TEXT, "2-other", None), "its thread, signature and owner")
            expect((run.status, run.wake_at, run.error, run.holds), batch.release, "its release")
            seals = identity_checksum(run), usage_checksum("a", batch.usage)
            expect((run.checksum, run.usage_checksum), seals, "its checksums")

    def test_only_the_owner_writes_and_a_refusal_spares_the_rest_of_the_group(self, backend: Backend) -> None:
        with Driver(backend) as engine, Driver(backend) as other:
            other.open("theirs")
            engine.open("ours")
            engine.open("moved")
            stale = engine.batch("moved", b"stale")
            engine.write("moved", b"first")
            orphan = engine.opening("orphan", parent="theirs")
            outcomes = engine.send(engine.batch("theirs", b"x"), stale, orphan, engine.batch("ours", b"kept"))
            expect(list(map(type, outcomes)), [Fenced, Fenced, Fenced, Appended], "the outcomes")
            expect(engine.bodies(), [b"theirs", b"ours", b"moved", b"first", b"kept"], "the journal")
            with refused(Fenced, "an empty batch for another's run"):
                engine.release("theirs", "completed")

    def test_the_shortcut_writes_what_append_would_and_only_for_the_owner(self, backend: Backend) -> None:
        with Driver(backend) as engine, Driver(backend) as other:
            engine.open("a")
            batch = engine.batch("a", EVERY_BYTE, b"2", usage='{"steps": 1}')
            expect(backend.extend(other.owner, batch, NOW + 1), False, "the shortcut for another's run")
            if not backend.extend(engine.owner, batch, NOW):
                engine.commit(batch)
            expect(backend.extend(engine.owner, batch, NOW + 1), False, "the shortcut a second time")
            run, _, records = backend.read("a")
            expect([(record.seq, record.at) for record in records[1:]], [(2, NOW), (3, NOW)], "the places")
            expect([(record.body, record.digest) for record in records[1:]], batch.records, "the records")
            end = (run.head, run.digest, run.usage, run.usage_checksum)
            expect(end, (3, records[-1].digest, batch.usage, usage_checksum("a", batch.usage)), "the end of the run")

    def test_a_thread_has_one_unfinished_run(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            late = engine.opening("late", "t")
            outcomes = engine.send(engine.opening("a", "t"), engine.opening("b", "t"))
            expect(list(map(type, outcomes)), [Appended, ThreadBusy], "two openings in one group")
            engine.release("a", "completed")
            with refused(ThreadMoved, "an opening that has not seen the last run"):
                engine.commit(late)
            engine.open("c", "t")
            expect([(r.run_id, r.seq) for r in backend.read("c").records], [("a", 1), ("c", 2)], "the thread")
            expect(len(backend.read("a").records), 1, "the records up to the end of the first run")

    def test_a_run_is_taken_only_from_the_dead(self, backend: Backend) -> None:
        with Driver(backend) as first, Driver(backend) as second:
            first.open("a")
            expect((second.due(), second.claim_due()), ([], []), "what is due while its owner lives")
            with refused(ThreadBusy, "a claim while its owner lives"):
                second.claim("a")
            backend.unregister_owner(first.owner)
            expect((second.due(), second.claim("a", ["waiting"])), (["a"], None), "an orphan")
            before = second.row("a")
            expect(second.claim("a"), (before, []), "the claim")
            expect(backend.owned(second.owner), {"a": False}, "what the new owner has")
            with refused(Fenced, "a commit of the old owner"):
                first.write("a", b"late")
            with refused(NotFound, "a claim of no run"):
                second.claim("nothing")

    def test_cancel_ends_a_tree_and_fences_its_owner(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            engine.open("root")
            engine.open("done", parent="root", release=Release("completed"))
            engine.open("child", parent="root")
            engine.open("leaf", parent="child", asked=[question("q", "leaf")], release=Release("waiting"))
            before = engine.row("root")
            engine.do(backend.cancel, "root", NOW)
            runs, questions = backend.tree("root")
            statuses = {"root": "cancelled", "done": "completed", "child": "cancelled", "leaf": "cancelled"}
            expect(({run.id: run.status for run in runs}, runs[0].id, questions), (statuses, "root", []), "the tree")
            expect((runs[0].head, runs[0].digest), (2, checksum(before.digest, CANCELLED)), "the root's end")
            expect(engine.bodies("leaf"), [b"leaf", CANCELLED], "a descendant's records")
            with refused(Fenced, "a commit after the cancellation"):
                engine.write("child", b"late")

    def test_abandoning_a_call_cancels_its_child_even_in_the_same_group(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            engine.open("root", asked=[question("q", "root"), question("stays", "root")])
            engine.open("child", parent="root")
            waits = engine.batch("child", b"waits", release=Release("waiting"))
            engine.send(engine.batch("root", b"done", abandoned=["1/child", "1/q"]), waits)
            expect((engine.row("child").status, engine.bodies("child")[-1]), ("cancelled", CANCELLED), "the child")
            expect(ids(backend.questions()), ["stays"], "the open questions")

    def test_lists_are_newest_first_and_names_are_exact(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            for name in IDS:
                engine.enqueue(name, graph="other" if name == "A" else "graph")
            engine.open("root")
            engine.open("child", parent="root")
            everything = ["child", "root", *reversed(IDS)]
            expect(ids(backend.runs()), everything, "all runs")
            expect(ids(backend.runs(before="root", limit=3)), everything[2:5], "a page")
            expect(ids(backend.runs(statuses=["running"], roots_only=True)), ["root"], "the running roots")
            expect(backend.runs_by_id(["A", "nothing"]), {"A": engine.row("A")}, "some runs by their ids")
            expect(ids(backend.runs(graph="other")), ["A"], "the runs of a graph")
            expect([ids(backend.runs(thread=name)) for name in IDS], [[name] for name in IDS], "each thread's runs")
            expect(backend.threads("A", 4), [name for name in sorted(everything) if name > "A"][:4], "some threads")
            with refused(NotFound, "the tree of no run"):
                backend.tree("nothing")

    def test_follow_pages_through_one_tree_or_all(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            engine.open("root")
            engine.open("other")
            engine.open("child", parent="root")
            engine.write("root", b"1", b"2")
            expect(engine.bodies(), [b"root", b"other", b"child", b"1", b"2"], "all records")
            page = backend.follow(backend.follow(0, 1)[0].offset, 2, "root")
            expect([record.body for record in page], [b"child", b"1"], "a page of a tree")

    def test_reading_starts_at_the_newest_snapshot_allowed(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            first, second = Snapshot(2, b"d", b"first", b"c"), Snapshot(3, b"d", EVERY_BYTE, b"c")
            engine.open("a")
            engine.write("a", b"2", snapshot=first)
            engine.write("a", b"3", snapshot=second)
            engine.write("a", b"4")
            for position, snapshot, rest in ((None, second, [4]), (2, first, [3, 4]), (1, None, [1, 2, 3, 4])):
                stored = backend.read("a", position)
                expect((stored.snapshot, [r.seq for r in stored.records]), (snapshot, rest), f"a read at {position}")
            engine.do(backend.prune, "a", base := second._replace(body=b"base", base=True))
            engine.do(backend.prune, "a", first._replace(base=True))
            expect((backend.snapshots("a"), engine.bodies()), ([base], [b"4"]), "what pruning leaves")
            expect(backend.read("a", 0).snapshot, base, "the start of a pruned thread")

    def test_delete_takes_a_finished_thread_and_its_offsets_are_not_reused(self, backend: Backend) -> None:
        with Driver(backend) as engine:
            engine.open("root", "t")
            engine.open("named", "kept", parent="root", release=Release("completed"))
            engine.open("child", parent="root", release=Release("completed"))
            with refused(ThreadBusy, "deleting a thread that an unfinished run needs"):
                engine.do(backend.delete, "child", EVERYTHING)
            engine.release("root", "completed")
            last = backend.follow(0, 10)[-1].offset
            expect(engine.do(backend.delete, "t", last - 1), None, "a deletion past the offset")
            expect((engine.do(backend.delete, "t", last), ids(backend.runs())), (2, ["named"]), "the deletion")
            with refused(NotFound, "deleting it again"):
                engine.do(backend.delete, "t", EVERYTHING)
            backend.shrink()
            engine.open("new", "t")
            expect([record.body for record in backend.follow(last, 10)], [b"new"], "the records past the old end")
            expect(backend.damage(), [], "the damage")

    def test_a_shared_backend_knows_its_slowest_reader(self, backend: Backend) -> None:
        expect(backend.slowest_reader(), None, "the slowest of no readers")
        for name, offset in (("a", 1), ("b", 5), ("a", 9)):
            backend.note_reader(name, offset)
        expect(backend.slowest_reader(), ("b", 5) if backend.shared else None, "the slowest reader")
