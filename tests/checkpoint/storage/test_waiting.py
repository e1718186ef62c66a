"""Tests of the queue, timers, questions and signals."""

from perdure_checkpoint.storage.checksums import listener_is_intact, mail_is_intact, signal_is_intact
from perdure_checkpoint.storage.rows import Listener, Release, Returned
from perdure_session.testing.suite import TEXT

from .driver import EVERY_BYTE, NOW, Driver, ids, new_run, question


def test_queued_runs_of_a_thread_take_turns(backend):
    with Driver(backend) as engine:
        for run_id in "abc":
            engine.enqueue(run_id, "t")
        assert (engine.due(), engine.claim("b")) == (["a"], None), "the head of the queue"
        [(run, [request])] = engine.claim_due()
        assert (run.status, request.kind, request.payload) == ("pending", "request", b"a"), "what was claimed"
        assert (mail_is_intact("a", request), engine.row("a").status) == (True, "running"), "it, afterwards"
        engine.write("a", b"1", delivered=[request.id], release=Release("waiting"))
        assert engine.due() == [], "what is due behind a run that waits"
        engine.claim("a")
        engine.release("a", "completed")
        assert engine.due() == ["b"], "what is due once it has ended"
        engine.do(backend.cancel, "b", NOW)
        assert (engine.due(), engine.bodies()) == (["c"], [b"1"]), "what a cancelled one leaves"


def test_an_id_is_queued_once(backend):
    with Driver(backend) as engine:
        for thread in ("first", "first", "second"):
            engine.enqueue("a", thread)
        assert ([run.thread for run in backend.runs()], len(engine.mail("a"))) == (["first"], 1), "what is queued"


def test_a_thread_can_be_deleted_and_used_again_in_one_group(backend):
    def both() -> None:
        backend.delete("t", 2**62)
        backend.enqueue(new_run("new", "t", "pending"), b"")

    with Driver(backend) as engine:
        engine.open("old", "t", release=Release("completed"))
        backend.transact(both)
        assert [claimed.run.id for claimed in engine.claim_due()] == ["new"], "what a worker finds"


def test_due_runs_are_chosen_by_time_graph_and_version(backend):
    with Driver(backend) as engine:
        engine.open("timer", release=Release("waiting", NOW + 5))
        engine.open("idle", release=Release("waiting"))
        engine.enqueue("newer", signature="10-shape", created_at=NOW - 1)
        engine.enqueue("other", graph="other", created_at=NOW - 2)
        engine.enqueue("plain", created_at=NOW - 3)
        assert engine.due(NOW + 4) == ["plain", "other", "newer"], "what is due"
        assert ids(backend.due(NOW + 5, graphs={"graph": 9})) == ["plain", "timer"], "what version 9 can run"
        found = backend.due(NOW + 5, graphs={"graph": 10}, skip=["plain"], limit=1)
        assert (ids(found), backend.due(NOW, graphs={})) == (["newer"], []), "a narrower choice"
        assert [claimed.run.id for claimed in engine.claim_due()] == ["plain"], "what version 1 claims"


def test_an_answer_is_taken_once_and_wakes_the_root(backend):
    with Driver(backend) as engine:
        engine.open("root")
        asked = [question("q", "child"), question("r", "child")]
        engine.open("child", parent="root", asked=asked, release=Release("waiting"))
        tree = engine.release("root", "waiting").tree
        assert (tree and tree.questions, engine.due()) == (asked[::-1], []), "the questions, and what is due"
        assert backend.questions(before="r", limit=5) == asked[:1], "a page of questions"
        taken = [engine.do(backend.answer, name, EVERY_BYTE, TEXT, NOW) for name in ("q", "q", "nothing")]
        assert taken == [True, False, False], "which answers were taken"
        answered = asked[0]._replace(status="answered", answer=EVERY_BYTE, answered_by=TEXT)
        assert backend.question("q") == answered, "the question"
        assert engine.mail("child") == [("1/q", "answer", EVERY_BYTE)], "the child's mail"
        assert (engine.mail("root"), engine.due()) == ([("1/child", "wake", b"null")], ["root"]), "the root"
        engine.claim("child")
        engine.write("child", asked=asked[:1])
        assert backend.questions() == asked, "the questions after one is asked again"


def test_mail_for_an_owner_comes_back_with_its_commits(backend):
    with Driver(backend) as engine:
        engine.open("a", asked=[question("q", "a")])
        engine.do(backend.post, "a", "1/q", "late", b"1", NOW)
        engine.do(backend.post, "a", "1/r", "late", b"2", NOW)
        assert (backend.owned(engine.owner), backend.questions()) == ({"a": True}, []), "the effects of mail"
        first, second = engine.write("a", wants_mail=True).mail
        assert list(engine.release("a", "waiting", delivered=[first.id]).mail) == [second], "the mail at release"
        assert engine.due() == ["a"], "a run that was let go with mail"
        engine.claim("a")
        engine.release("a", "completed")
        engine.do(backend.post, "a", "1/s", "late", b"3", NOW)
        assert (engine.mail("a"), engine.due()) == ([], []), "a completed run's mail"


def test_a_signal_goes_to_the_longest_listener_or_is_kept(backend):
    with Driver(backend) as engine:
        late, first, second = ((f"1/{n}", ["t", "u"], "go", until) for n, until in enumerate((NOW, None, NOW + 1)))
        engine.open("a", "t", listeners=[Listener(*call) for call in (late, first, second)])
        assert [listener_is_intact(row) for row in backend.listeners("a")] == [True] * 6, "the listeners' checksums"
        sent = [("u", "go"), ("t", "other"), ("t", "go"), ("u", "go"), ("t", "go")]
        takers = [engine.do(backend.signal, *to, b"%d" % n, NOW) for n, to in enumerate(sent)]
        assert takers == ["a", None, "a", None, None], "who took each"
        assert engine.mail("a") == [("1/1", "signal", b"0"), ("1/2", "signal", b"2")], "the mail"
        mail = engine.write("a", listeners=[Listener("1/3", ["t", "u"], "go", None)], wants_mail=True).mail[-1]
        assert (mail.address, mail.payload, mail_is_intact("a", mail)) == ("1/3", b"3", True), "an early signal"
        kept = [(signal.payload, signal_is_intact(signal)) for signal in backend.signals(0, 10)]
        assert kept == [(b"1", True), (b"4", True)], "the kept signals"


def test_a_returned_signal_goes_to_a_listener_or_ahead_of_the_kept_ones(backend):
    with Driver(backend) as engine:
        engine.open("a", "t", listeners=[Listener("1/0", ["t"], "go", None)])
        engine.write("a", returned=[Returned("t", "go", b"heard")])
        engine.do(backend.signal, "t", "go", b"kept", NOW)
        later = [Listener(f"1/{n}", ["t"], "go", None) for n in (1, 2)]
        engine.write("a", returned=[Returned("t", "go", b"returned")], listeners=later)
        assert [payload for *_, payload in engine.mail("a")] == [b"heard", b"returned", b"kept"], "the mail"


def test_an_expired_question_is_not_listed_and_takes_no_answer(backend):
    with Driver(backend) as engine:
        engine.open("a", asked=[asked := question("q", "a")._replace(expires_at=NOW + 5)])
        assert [backend.questions(now=NOW + late) for late in (4, 5)] == [[asked], []], "the open questions"
        taken = [engine.do(backend.answer, "q", b"1", None, NOW + late) for late in (5, 4)]
        assert taken == [False, True], "which answers were taken"


def test_a_failed_run_can_be_claimed_until_the_next_starts(backend):
    with Driver(backend) as engine:
        for thread in ("opened", "claimed"):
            engine.open(thread, asked=[question(thread, thread)], release=Release("failed"))
            assert (engine.due(), bool(engine.claim(thread, ["failed"]))) == ([], True), "a failed run"
            engine.release(thread, "failed")
        engine.open("next", "opened", release=Release("completed"))
        engine.enqueue("queued", "claimed")
        claims = [engine.claim(run_id, ["failed"]) for run_id in ("opened", "claimed")]
        assert (claims, ids(backend.questions())) == ([None, None], ["claimed"]), "once others follow"
        engine.claim_due()
        engine.do(backend.cancel, "queued", NOW)
        assert ids(backend.questions()) == ["claimed"], "once the next has ended with no record"
        engine.enqueue("last", "claimed")
        engine.claim_due()
        engine.write("last", b"1", supersedes=engine.row("claimed"))
        assert backend.questions() == [], "the questions once both have been superseded"
