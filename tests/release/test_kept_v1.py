"""Opens what the first release wrote, by the public API alone.

EVERY LATER VERSION MUST PASS THESE TESTS AS THEY ARE. A failure here means that users would lose work by upgrading:
add a migration or keep the old reader (docs/formats.md), and change neither this file nor anything in `v1`.
"""

import lzma
import subprocess
import sys
import tarfile
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

import perdure_session as session
from perdure import AlreadyAnswered, Limits, Outcome

from .v1 import program
from .v1.program import COMPLAINT, CONVERSATION, HOUR, SYSTEM, TEA, VALUES, WRITTEN, Line, Order, State, effects

KEPT = Path(program.__file__).parent


@pytest.fixture
def files(workspace):
    with tarfile.open(KEPT / "workspace.tar.xz") as archive:
        for member in archive:
            (workspace / member.name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / member.name).write_bytes(archive.extractfile(member).read())
    return workspace


@pytest.fixture(params=[pytest.param("sqlite", marks=pytest.mark.sqlite_only), "postgres"])
def kept(request, workspace):
    """Opens a Runtime on a fresh copy."""
    effects.clear()
    if request.param == "sqlite":
        request.getfixturevalue("files")
        return lambda **options: program.runtime(workspace, **options)
    request.getfixturevalue("pgvector")
    server = request.getfixturevalue("postgres")
    server.sql("DROP SCHEMA IF EXISTS kept CASCADE")
    server.sql(lzma.decompress((KEPT / "postgres.sql.xz").read_bytes()).decode())
    return lambda **options: program.runtime(workspace, server.url(schema="kept"), **options)


def last(rt, thread):
    return rt.runs(thread=thread, limit=1)[0]


def exactly(found, expected):
    """Equality alone would take 1 for True, and one time zone for another."""
    return found == expected and repr(found) == repr(expected)


def test_everything_reads_back(kept):
    with kept() as rt:
        assert rt.verify() == []
        statuses = {run.thread: run.status for run in reversed(rt.runs(children=False))}
        waiting = ["question", "edited", "answered", "parent", "parallel", "snapshot", "sleeping", "listening"]
        assert statuses == {
            **dict.fromkeys(["pruned", "values", "fork"], "completed"),
            **dict.fromkeys([*waiting, "veteran", "agent", "desk"], "waiting"),
            "queued": "pending",
            "failed": "failed",
            "killed": "running",
        }

        state, order = last(rt, "values").state, Order(lines=[Line("tea", 2), Line("cake")])
        assert exactly(state.facts, VALUES)
        assert state == State(facts=VALUES, text="tea " * 20 + "and cake", order=order, tags={"a", "b"})
        assert last(rt, "fork").state == state.model_copy(update={"text": "coffee " * 10 + "and cake"})
        assert [point.state.text for point in rt.checkpoints("values")] == ["", "tea " * 20, state.text]
        assert [run.state and run.state.count for run in rt.runs(thread="pruned")] == [3, None, None]
        assert [run.usage.cost_usd for run in rt.runs(thread="pruned")] == [0.5] * 3
        assert len(rt.checkpoints("snapshot")) == 41
        assert last(rt, "parallel").state.facts == {"1": True, "3": True}
        assert last(rt, "sleeping").wake_at == WRITTEN + timedelta(hours=1)
        assert "ZeroDivisionError" in last(rt, "failed").error

        run = last(rt, "question")
        assert (run.created_at, run.limits) == (WRITTEN, Limits(steps=50, cost_usd=2.5))
        assert [(q.kind, q.prompt, q.schema) for q in run.questions] == [
            ("ask", "How many cents back?", {"type": "integer"})
        ]
        assert [event.value for event in rt.events(run.id) if event.kind == "custom"] == [{"charged": Decimal("9.99")}]

        agent = last(rt, "agent")
        assert [m.content for m in agent.state.messages[:13]] == [*[TEA, "Quite so."] * 6, COMPLAINT]
        assert (agent.state.summary, agent.state.instructions) == ("They discussed tea.", "Be brief.")
        assert [(q.tool, q.arguments) for q in agent.questions] == [("pay_back", {"order": "A1", "amount": 90.5})]

        assert exactly(rt.store.get(("odd", "a\x00b"), "values"), VALUES)
        assert rt.store.item(("cache",), "brief").expires_at == WRITTEN + timedelta(hours=1)
        visits = rt.store.item(("stats",), "visits")
        assert (visits.value, visits.version, visits.created_at) == (5, 2, WRITTEN)
        assert [item.key for item in rt.store.search(("notes",), query="a dog")] == ["pet", "food"]

        found = rt.history.search_sessions("marmalade", thread_id="agent")
        assert [each.id for each in found.sessions] == [agent.id]
        assert len(rt.history.get_session_tree(last(rt, "parent").id).children) == 2
        assert rt.history.get_agent_run(agent.id).status == "awaiting_user"
    assert effects == ["embed a dog"]


def test_every_run_goes_on_and_no_effect_is_repeated(kept):
    def answer(thread, value):
        [question] = last(rt, thread).questions
        run = rt.answer(question.id, value)
        assert run.status == "completed"
        return run

    def new_effects():
        new, effects[:] = sorted(effects), []
        return new

    with kept(later=2 * HOUR) as rt:
        recovered = {run.thread: run for run in rt.recover()}
        assert recovered.keys() == {"answered", "sleeping", "queued", "killed"}
        assert recovered["answered"].state == State(log=["charge done", "refund done"], count=70)
        assert recovered["sleeping"].state == State(log=["woke"])
        assert recovered["queued"].state == State(count=7, facts={"rate": 1e16})
        again = rt.submit(program.counting, {"count": 6, "facts": {"rate": 1e16}}, thread="queued", key="order-7")
        assert again.id == recovered["queued"].id
        assert new_effects() == ["refund"]

        [doubt] = recovered["killed"].questions
        assert (doubt.kind, doubt.tool) == ("unknown_outcome", "wire")
        assert doubt.key == doubt.operation_id  # where the step noted the idempotency key that it was given
        assert answer("killed", Outcome.done("found")).state.log == ["debit done", "found"]
        with pytest.raises(AlreadyAnswered):
            rt.answer(doubt.id, Outcome.retry())

        failed = rt.resume(last(rt, "failed").id, update={"count": 4})
        assert failed.state == State(log=["rate", "reserve done"], count=4, highest=25)
        assert rt.signal("listening", "first", "sent now").state.log == ["sent now", "kept for later"]
        assert rt.run(program.counting, {}, thread="pruned").state.count == 4
        assert answer("snapshot", "me").state == State(log=["me"], count=40, text="0039" * 300)
        lived = ["flaky done", "went", "charge done", "refund done", "sea", "3", "no"]
        assert answer("veteran", "no").state == State(log=lived, count=2)
        assert answer("parallel", "!").state == State(
            log=["check 1 done", "check 2 done!", "check 3 done", "beside", "joined 6"],
            count=6,
            highest=9,
            facts=dict.fromkeys("123", True),
            text="kept",
        )
        assert new_effects() == []

        assert answer("question", 5).state == State(log=["charge done", "refund done"], count=5)
        assert answer("edited", 6).state == State(log=["charge done", "refund done"], count=6, text="edited")
        parent = answer("parent", 7)
        assert (parent.state, parent.usage.cost_usd) == (State(log=["charge done", "refund done"], count=12), 0.5)
        assert new_effects() == ["refund"] * 3

        agent = answer("agent", True)
        assert (agent.output, len(agent.state.messages)) == ("Settled: pay back done.", 17)
        sent = program.model.requests[-1]
        assert len(sent.messages) < 16
        assert "They discussed tea." in sent.instructions + sent.messages[0].content
        said = [message.content for message in answer("desk", True).state.messages]
        assert said == [COMPLAINT, "", "track done", "pay back done", "Settled: pay back done."]
        assert new_effects() == ["pay back", "pay back", "reply", "reply"]

        assert {run.status for run in rt.runs()} == {"completed"}
        assert rt.store.get(("cache",), "brief") is None
        assert [call.tool_name for call in rt.history.list_tool_calls(agent.id)] == ["track", "pay_back"]
        assert rt.history.search_sessions("settled marmalade", thread_id="agent").total == 1
        assert rt.verify() == []


def test_history_and_the_ledger(files):
    with session.History(files) as history:
        assert [found.id for found in history.search_sessions("creme 漢").sessions] == ["own"]
        [imported] = history.search_sessions("quince").sessions
        assert CONVERSATION[1] in session.load_conversation(history, imported.id)
        again = session.import_path(history, files / "session_raw")
        assert (imported.id in again.session_ids, again.sessions, again.messages) == (True, 0, 0)
        assert history.get_agent_run("job").metadata == {"n": 1}
        assert [event.payload for event in history.list_recent_run_events("job")] == [{"by": "cron"}]
        assert history.append_run_event("job", "seen").sequence == 2
        report = history.recover_orphans()
        assert (report.sessions, report.agent_runs, report.tasks) == (["own"], ["job"], ["bake"])


def test_the_transcript(files):
    transcript = session.TranscriptSession(files, "chat", agent="finder", prefix=[SYSTEM])
    assert (transcript.path.name, transcript.committed_turns) == ("chat.g1.jsonl", 2)
    assert (list(transcript.history), transcript.recorded_tools.to_json()) == (CONVERSATION, program.TOOLS)
    assert session.read_transcript(transcript.path).display[-1].message.content == "It is in"
    transcript.commit_turn([*CONVERSATION, session.Message(role="user", content="Thanks")], tools=program.TOOLS)
    stored = session.read_transcript(files / "session_raw" / "chat.g1.jsonl")
    assert (len(stored.messages), stored.meta.input_tokens, stored.skipped) == (5, 5, ())


def test_the_file_backed_session(files):
    store = session.FileSessionStore(files)
    [main] = store.list()
    assert (main.id, main.goal.description) == (store.ensure_main().id, "Stock the larder")
    assert session.read_messages(store.transcript_path(main.id)) == CONVERSATION


def test_the_stores_for_other_loops(files):
    with session.SqliteStores(files / "stores.db") as stores:
        assert stores.messages.get_history("t") == CONVERSATION
        assert stores.events.get_turns("t") == [session.StoredTurn(turn=1, events=(program.EVENT,), finished=True)]
        assert stores.states.load("t") == program.LOOP_STATE
        assert stores.tool_executions.get_execution_by_operation_id("op") == program.EXECUTION
        assert stores.simple.load("s") == [SYSTEM]
        assert [(entry.args, entry.result) for entry in stores.simple.load_tool_log("s")] == [({"n": 1}, "Aisle 4")]


def test_the_kept_files_are_not_written_again_by_accident():
    command = [sys.executable, "-m", "tests.release.keep", "v1"]
    done = subprocess.run(command, cwd=KEPT.parents[2], capture_output=True, text=True)
    assert (done.returncode, "already kept" in done.stderr) == (1, True)
