"""A deleted thread leaves nothing in history or in the files, apart from what it spent."""

import random
import shutil
from contextlib import closing
from itertools import product

import apsw
import pytest

import perdure_session as session
from perdure import Agent, NotFound, Runtime
from perdure.runtime.recorder import eraser, recorder
from perdure.testing import ScriptedModel, call
from perdure_session import db_path
from tests.postgres import switch
from tests.support import chain, eventually, says

from .history_support import TALK, clerk, contents, on_both, place, refund, roles, warnings

SECRET = "zebrafever"


def desk():
    """Passes what it is told to a child, which calls a tool."""

    def reply(request):
        last = request.messages[-1]
        return call("clerk", task=last.content) if last.role == "user" else "Noted."

    return Agent("desk", ScriptedModel(reply, price=2000), tools=[clerk()])


def holding(workspace, word):
    """The files that have a word in them, or in PostgreSQL the tables."""
    if switch.is_on():
        tables = switch.sql(workspace, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema")
        has = "strpos(t::text, ?) + strpos(t::text, ?) > 0"
        query = " UNION ".join(f"SELECT '{table}' FROM {table} t WHERE {has}" for (table,) in tables)
        return switch.sql(workspace, query, *[word, word.encode().hex()] * len(tables))
    return [path.name for path in workspace.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


def costs(history):
    return [history.cost_by(group) for group in ("agent", "model", "day")]


@on_both
def test_only_the_spending_stays(rt, workspace):
    history = rt.history
    kept = rt.run(desk(), "hello", thread="kept")
    history.list_sessions()
    rows = contents(workspace)
    first = rt.run(desk(), f"I have {SECRET}", thread=SECRET)
    rt.cancel(rt.run(clerk(refund, name="desk"), SECRET, thread=SECRET).id)
    rt.cancel(rt.submit(desk(), SECRET, thread=SECRET).id)
    rt.signal(SECRET, "unheard", SECRET)
    history.record_session_start(f"{SECRET} note", "me", "Me", "key", parent_session_id=first.id)
    history.record_message(f"{SECRET} note", "assistant", SECRET, model="mine", input_tokens=7, cost_usd=0.5)
    history.upsert_agent_run("helper", kind="subagent", parent_run_id=first.id, summary=SECRET)
    history.append_run_event("helper", "said", SECRET)
    history.upsert_agent_team("crew", lead_agent_id="me", parent_thread_id=SECRET)
    history.upsert_agent_team_member("member", team_id="crew", name=SECRET)
    history.upsert_agent_team_task("task", team_id="crew", title=SECRET)
    history.send_agent_team_message("crew", "member", SECRET)
    spent = costs(history)
    assert holding(workspace, SECRET)

    assert rt.delete_thread(SECRET) == 4
    assert (holding(workspace, SECRET), contents(workspace), costs(history)) == ([], rows, spent)
    assert [found.id for found in history.search_sessions("hello desk").sessions] == [kept.id]
    assert rt.rebuild_history() == 2
    assert (contents(workspace), costs(history), rt.verify()) == (rows, spent, [])


@pytest.mark.sqlite_only
def test_no_copy_of_a_row_is_left_between_those_that_stay(rt, workspace):
    rng, agent = random.Random(1), Agent("chat", ScriptedModel(lambda request: "Noted."))
    # The index stores only what a word does not share with the one before it.
    words = [f"{letter}{SECRET}{letter}" for letter in "abcdefgh"]
    for word in words * 3:
        rt.wait(rt.submit(agent, f"{word} " * rng.choice([1, 40, 900]), thread=word).id)
        rt.history.list_sessions()
    rt.prune(keep_last=1)
    for word in rng.sample(words, len(words)):
        assert holding(workspace, word)
        rt.delete_thread(word)
        assert holding(workspace, word) == []


def test_a_thread_of_signals_alone_is_overwritten(rt, workspace):
    rt.signal("typo", "go", SECRET)
    assert (rt.delete_thread("typo"), holding(workspace, SECRET), rt.history.cost_by("agent")) == (0, [], [])


def test_a_name_that_is_used_again_starts_a_new_conversation(rt):
    agent = Agent("chat", ScriptedModel(lambda request: "Noted."))
    rt.run(agent, SECRET, thread="t")
    rt.delete_thread("t")
    later = rt.run(agent, "Hello", thread="t")
    said = session.load_conversation(rt.history, later.id, earlier=True)
    assert [message.content for message in said] == ["Hello", "Noted."]


@on_both
def test_a_fork_and_a_child_on_a_named_thread_stay(rt):
    run = rt.run(chain(says("a"), lambda state, ctx: ctx.run(clerk(), "Hi", thread="named") and None), {}, thread="t")
    [child] = rt.history.list_children(run.id)
    fork = rt.fork(rt.checkpoints("t")[-1].id)
    assert rt.delete_thread("t") == 1
    assert {found.id for found in rt.history.list_sessions().sessions} == {child.id, fork.id}
    assert roles(rt.history, child.id) == TALK


def test_a_deleted_child_still_counts_in_its_ancestors_totals(rt):
    middle = chain(lambda state, ctx: ctx.run(desk(), "Hi", thread="inner") and None, name="middle")
    run = rt.run(chain(lambda state, ctx: ctx.run(middle, {}, thread="middle") and None), {})
    total = rt.history.get_session_tree(run.id).total
    assert (total.sessions, total.cost_usd) == (4, pytest.approx(run.usage.cost_usd))
    for thread in ("inner", "middle"):
        rt.delete_thread(thread)
        after = rt.history.get_session_tree(run.id).total
        assert (after.sessions, after.input_tokens) == (4, total.input_tokens)
        assert after.cost_usd == pytest.approx(total.cost_usd)


@pytest.mark.sqlite_only
def test_a_history_that_is_made_anew_has_the_spending(workspace):
    with Runtime(workspace) as rt:
        rt.run(desk(), "Hi", thread="t")
        spent = rt.history.cost_by("agent")
        rt.delete_thread("t")
    shutil.rmtree(db_path(workspace).parent)
    with Runtime(workspace) as rt:
        assert [(line.key, line.input_tokens, pytest.approx(line.cost_usd)) for line in spent] == [
            (line.key, line.input_tokens, line.cost_usd) for line in rt.history.cost_by("agent")
        ]


@pytest.mark.sqlite_only
def test_a_thread_that_only_history_has_can_be_deleted(workspace):
    with Runtime(workspace) as rt:
        rt.run(desk(), SECRET, thread="t")
    (workspace / "checkpoints.db").unlink()
    with Runtime(workspace) as rt:
        spent = costs(rt.history)
        assert rt.delete_thread("t") == 0
        assert (contents(workspace), holding(workspace, SECRET), costs(rt.history)) == ([[]] * 7, [], spent)
        with pytest.raises(NotFound):
            rt.delete_thread("t")


@pytest.mark.sqlite_only
def test_a_run_that_a_restored_journal_brings_back_is_counted_once(workspace, tmp_path):
    with Runtime(workspace) as rt:
        rt.run(desk(), "Hi", thread="t")
        spent = costs(rt.history)
        rt.backup(tmp_path / "backup")
        rt.delete_thread("t")
    shutil.copy(tmp_path / "backup" / "checkpoints.db", workspace)
    with Runtime(workspace) as rt:
        assert costs(rt.history) == spent
        assert (rt.delete_thread("t"), rt.history.list_sessions().total, costs(rt.history)) == (2, 0, spent)


@on_both
def test_a_process_that_was_copying_the_thread_does_not_bring_it_back(rt, workspace, monkeypatch):
    monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
    rt.run(desk(), SECRET, thread="t")
    backend, left = rt._async._open.backend, ["t"]

    def follow(*args, real=backend.follow):
        records = real(*args)
        if left:
            with Runtime(workspace) as other:
                other.delete_thread(left.pop())
        return records

    monkeypatch.setattr(backend, "follow", follow)
    assert (rt.history.list_sessions().total, left, holding(workspace, SECRET)) == (0, [], [])


@pytest.mark.parametrize(
    ("database_kind", "stage", "then"),
    [*product(["sqlite"], ["erase", "compact_index"], ["close", "recover"]), ("postgres", "erase", "recover")],
    indirect=["database_kind"],
)
def test_the_next_runtime_finishes_after_a_kill(app, workspace, stage, then):
    with Runtime(workspace) as rt:
        rt.run(desk(), SECRET, thread="t"), rt.run(desk(), "hello")
        spent = costs(rt.history)
    dying = f"from perdure_session.mirror.mirror import Mirror\nMirror.{stage} = lambda *args: die_once()"
    app(dying, runtime="Runtime('workspace')").killed("rt.delete_thread('t')")
    assert holding(workspace, SECRET)
    with Runtime(workspace) as rt:
        getattr(rt, then)()
        assert holding(workspace, SECRET) == []
    with session.History(place(workspace)) as history:
        assert (history.list_sessions().total, costs(history)) == (2, spent)


def test_a_late_erasure_spares_the_new_runs_of_that_name(rt, monkeypatch):
    rt.run(clerk(), SECRET, thread="t")
    with monkeypatch.context() as patch:
        patch.setattr(eraser.Eraser, "follow_journal", lambda self: None)
        patch.setattr(eraser.Eraser, "erase_thread", lambda self, thread: False)
        rt.delete_thread("t")
        new = rt.run(clerk(), "Hello", thread="t")
        assert rt.history.list_sessions().total == 2
    assert [found.id for found in rt.history.list_sessions().sessions] == [new.id]
    assert roles(rt.history, new.id) == TALK


@pytest.mark.sqlite_only
def test_bytes_that_a_reader_holds_go_once_it_lets_go(rt, workspace, caplog, monkeypatch):
    monkeypatch.setattr("perdure_checkpoint.sqlite.deletions._CHECKPOINT_TRIES", 1)
    monkeypatch.setattr(eraser, "_SHORTEST_REST", 0)
    rt.run(clerk(), SECRET, thread="t")
    rt.history.list_sessions()
    with closing(apsw.Connection(str(db_path(workspace)))) as reader:
        reader.execute("BEGIN; SELECT count(*) FROM messages").fetchall()
        assert (rt.delete_thread("t"), rt.history.list_sessions().total) == (1, 0)
    eventually(lambda: not holding(workspace, SECRET))
    [warning] = warnings(caplog)
    assert "A reader holds" in warning


@pytest.mark.sqlite_only
def test_deletions_from_large_files_share_a_rewrite(workspace, monkeypatch):
    monkeypatch.setattr(eraser, "SMALL_BYTES", 0)
    monkeypatch.setattr(eraser, "_SHORTEST_REST", 600)
    words = ["aardvark", "bandicoot", "capybara"]
    with Runtime(workspace) as rt:
        for word in words:
            rt.run(clerk(), word, thread=word)
        for word in words:
            rt.delete_thread(word)
        assert rt.history.list_sessions().total == 0
        assert [bool(holding(workspace, word)) for word in words] == [False, True, True]
    assert [holding(workspace, word) for word in words] == [[], [], []]
