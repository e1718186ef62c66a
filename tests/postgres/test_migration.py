"""Machines bring their old history files into a fleet's database.

Each file is written by a SQLite workspace and put back to version 1. The journal alone is then copied.
"""

import os
import shutil
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta

import apsw
import pytest

import perdure_session as session
from perdure import Agent, NotFound, Runtime, Usage
from perdure.cli.app import main
from perdure.testing import ScriptedModel, call
from perdure_checkpoint.postgres.copy import copy_workspace
from perdure_session import History, db_path
from perdure_session.mirror import merging
from tests.harness.runtime.recorder.history_support import as_released
from tests.support import chain

pytestmark = pytest.mark.sqlite_only

LATER = datetime.now(UTC) + timedelta(days=1)


def track(order: str) -> str:
    """Say where an order is."""
    return "in Leeds"


def reply(request):
    return "Found." if request.messages[-1].role == "tool" else [call(track, order="A1")]


clerk = Agent("clerk", ScriptedModel(reply, price=2), tools=[track])
spends = chain(lambda state, ctx: ctx.spend(Usage(input_tokens=7, cost_usd=0.5), model="abacus"), name="spends")


def sql(path, statements):
    with closing(apsw.Connection(str(path))) as con:
        return con.execute(statements).fetchall()


def as_if_exited(workspace):
    """What this process began in a workspace is its own for as long as it lives, which `copy` refuses."""
    shutil.rmtree(workspace / "owners")


@pytest.fixture
def upgrade(workspace, url):
    """Puts the workspace's journal in PostgreSQL, and leaves it nothing but its history."""

    def upgrade():
        as_released(workspace)
        as_if_exited(workspace)
        copy_workspace(workspace, url(), lambda: None)
        for name in ("checkpoints.db", "moved-to-postgresql"):
            (workspace / name).unlink()

    return upgrade


@pytest.fixture
def machine(tmp_path, url):
    return lambda name="new": Runtime(tmp_path / name, database=url())


def clone(workspace, name):
    return shutil.copytree(workspace / "session_db", workspace.parent / name / "session_db").parent


def note(history, id, *said, **fields):
    history.record_session_start(id, "notes", "Notes", id, **fields)
    for text in said:
        history.record_message(id, "user", text, input_tokens=3, cost_usd=0.25)


def said(history, id):
    return [message.content for message in history.list_messages(id)]


def board(history, team="team"):
    history.upsert_agent_team(team, lead_agent_id="lead")
    history.upsert_agent_team_member("cook", team_id=team, name="cook")
    history.upsert_agent_team_task("mix", team_id=team, title="Mix")
    history.upsert_agent_team_task("bake", team_id=team, title="Bake", depends_on=["mix"])


def everything(history):
    """All that the operations show, apart from the numbers of rows."""
    found = [history.cost_by("model"), history.fts_snippet_bytes(), history.list_agent_runs()]
    found += history.list_workflow_runs(), history.search_sessions("parcel").total
    for each in sorted(history.list_sessions().sessions, key=lambda each: each.id):
        messages = history.list_messages(each.id)
        places = {message.id: place for place, message in enumerate(messages)}
        calls = [vars(c) | {"id": 0, "message_id": places.get(c.message_id)} for c in history.list_tool_calls(each.id)]
        found += each, [vars(message) | {"id": 0} for message in messages], calls
        found += history.list_recent_run_events(each.id), history.get_run_telemetry(each.id)
    for team in history.list_agent_teams().teams:
        found += team, history.list_agent_team_members(team.id), history.list_agent_team_tasks(team.id)
        found.append(history.list_agent_team_messages(team.id))
    return found


def fill(workspace):
    with Runtime(workspace) as rt:
        history = rt.history
        history.set_fts_snippet_bytes(5000)
        first = rt.run(clerk, "my parcel", thread="t")
        history.record_message(first.id, "user", "a remark")
        history.append_run_event(first.id, "reviewed", {"by": "me"})
        history.upsert_workflow_run(first.id, summary="went well")
        history.upsert_agent_run(first.id, metadata={"stars": 5})
        rt.run(clerk, "another parcel", thread="t")
        rt.run(spends, {}, thread="u")
        assert rt.prune(keep_last=2)
        note(history, "own", "same", "same", "x " * 1500 + "parcel", parent_session_id=first.id)
        board(history)
        history.send_agent_team_message("team", "lead", "hello")
        return everything(history)


def test_a_file_comes_in_whole_and_once(workspace, upgrade, machine, caplog):
    before = fill(workspace)
    upgrade()
    copy, content = clone(workspace, "copy"), db_path(workspace).read_bytes()
    with machine() as rt:
        assert everything(rt.history) != before
    for _ in range(2):
        with machine("workspace") as rt:
            assert everything(rt.history) == before
    assert (caplog.text.count("can be deleted"), db_path(workspace).read_bytes() == content) == (1, True)
    with machine() as rt:
        assert (rt.rebuild_history(), said(rt.history, "own")[:2]) == (3, ["same", "same"])
        rt.history.trim_session_messages("own", 0)
        rt.history.upsert_agent_team_task("mix", title="Stir", updated_at=datetime(2000, 1, 1, tzinfo=UTC))
        assert rt.history.apply_retention(LATER).sessions == 3
        after = everything(rt.history)
    with machine(copy.name) as rt:
        assert everything(rt.history) == after


def test_machines_that_come_at_once_and_are_killed(workspace, upgrade, machine, url, app):
    fill(workspace)
    with History(workspace) as history:
        with history.with_transaction():
            for number in range(6):
                note(history, f"s{number}", "one", "two")
        before = everything(history)
    upgrade()
    source = """
        from perdure.runtime.recorder import migration
        from perdure_session.mirror import merging
        migration._BATCH, merge, calls = 2, merging._Conversations.merge, []
        def merge_then_die(*args):
            calls.append(merge(*args))
            if len(calls) == 3:
                die_once(f"died-{NAME}")
            return calls[-1]
        merging._Conversations.merge = merge_then_die
    """
    apps = [
        app(f"        NAME = {name!r}{source}", runtime=f"Runtime(NAME, database={url()!r})")
        for name in (clone(workspace, name).name for name in "ab")
    ]
    for ending in (-9, 0):
        processes = [each.start("rt.history.list_sessions().total") for each in apps]
        assert [(process.communicate(timeout=100), process.returncode)[1] for process in processes] == [ending] * 2
    with machine() as rt:
        assert everything(rt.history) == before


def test_no_run_waits_for_it(workspace, upgrade, machine, monkeypatch):
    with Runtime(workspace) as rt:
        board(rt.history)
        rt.history.claim_agent_team_task("team", "mix", "cook", "token")
    upgrade()
    gate, steps = threading.Event(), merging.Merge.steps
    monkeypatch.setattr(merging.Merge, "steps", lambda self: gate.wait(60) and steps(self))
    with machine("workspace") as rt:
        assert (rt.recover(), rt.run(spends, {}).status) == ([], "completed")
        gate.set()
        assert rt.history.get_agent_team_task("mix").status == "todo"  # its owner has no lease


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_different_rows_under_one_id(tmp_path, machine, order):
    with History(tmp_path / "a") as history:
        note(history, "chat", "from a")
        board(history)
        history.claim_agent_team_task("team", "mix", "cook", "token")
        history.complete_agent_team_task("team", "mix", "cook", "token", ["mixed"])
        history.upsert_agent_run("job", kind="subagent", summary="begun", metadata={"a": 1})
        history.append_run_event("job", "a")
    with History(tmp_path / "b") as history:
        note(history, "chat", "from b")
        note(history, "below", parent_session_id="chat")
        board(history)
        history.upsert_agent_run("job", kind="subagent", status="completed", metadata={"b": 2})
        history.append_run_event("job", "b")
    with History(tmp_path / "c") as history:
        board(history, "other")
    for name in f"{order}c":
        with machine(name) as rt:
            rt.history.list_sessions()
    with machine() as rt:
        history = rt.history
        chats = {said(history, s.id)[0]: s.id for s in history.list_sessions().sessions if s.id != "below"}
        assert (chats[f"from {order[0]}"], chats[f"from {order[1]}"][:5]) == ("chat", "chat~")
        assert history.get_session("below").parent_session_id == chats["from b"]
        mix, job = history.get_agent_team_task("mix"), history.get_agent_run("job")
        assert (mix.status, mix.evidence) == ("done", ["mixed"])
        assert (job.status, job.summary, job.metadata) == ("completed", "begun", {"a": 1, "b": 2})
        assert [(e.sequence, e.event_type) for e in history.list_recent_run_events("job")] == [(1, "a"), (2, "b")]
        assert history.append_run_event("job", "c").sequence == 3
        first, second = history.list_agent_team_tasks("other")
        assert (first.id[:4], second.depends_on) == ("mix~", [first.id])


def test_an_import_is_still_known(workspace, machine, tmp_path):
    talk = [session.Message(role="user", content=text) for text in ("one", "two", "three")]
    with History(tmp_path / "source") as history:
        note(history, "imported")
        record = history.get_session("imported")
    for name, count in ("a", 1), ("b", 2):
        with History(tmp_path / name) as history:
            history.import_session(record, talk[:count])
        with machine(name) as rt:
            assert said(rt.history, "imported") == ["one", "two"][:count]
    with machine() as rt:
        assert rt.history.import_session(record, talk).messages == 1


class TestDeletedThreads:
    def spent(self, rt):
        return {line.key: (line.input_tokens, line.cost_usd) for line in rt.history.cost_by("agent")}

    def ids(self, rt):
        return {each.id for each in rt.history.list_sessions().sessions}

    def test_one_that_version_1_deleted(self, workspace, upgrade, machine):
        with Runtime(workspace) as rt:
            rt.run(spends, {}, thread="ann")
            note(rt.history, "old", "secret", thread_id="ann")
        # Version 1 took the thread out of the journal alone.
        sql(workspace / "checkpoints.db", "DELETE FROM records; DELETE FROM snapshots; DELETE FROM runs")
        with Runtime(workspace) as rt:
            again = rt.run(spends, {}, thread="ann")
            note(rt.history, "new", "kept", thread_id="ann")
            before = self.spent(rt)
        upgrade()
        for name in ("workspace", clone(workspace, "copy").name):
            with machine(name) as rt:
                assert (self.ids(rt), self.spent(rt)) == ({again.id, "new"}, before)
                assert rt.history.list_workflow_runs().total == 1

    def test_one_whose_run_id_version_1_gave_out_again(self, workspace, upgrade, machine):
        with Runtime(workspace) as rt:
            rt.wait(rt.submit(clerk, "secret", key="k", thread="ann").id)
        behind = clone(workspace, "behind")
        sql(workspace / "checkpoints.db", "DELETE FROM records; DELETE FROM snapshots; DELETE FROM runs")
        with Runtime(workspace) as rt:
            rt.wait(rt.submit(clerk, "kept", key="k", thread="ann").id)
            assert rt.history.search_sessions("secret kept").total == 1
            before = self.spent(rt)
        upgrade()
        for name in ("workspace", behind.name):
            with machine(name) as rt:
                found = [rt.history.search_sessions(word).total for word in ("secret", "kept")]
                assert (found, self.spent(rt)) == ([0, 1], before)

    def test_one_that_was_deleted_before_the_machine_came(self, workspace, upgrade, machine, postgres, schema):
        with Runtime(workspace) as rt:
            rt.run(spends, {}, thread="annabel")
            note(rt.history, "annabel-note", "secret", thread_id="annabel")
            note(rt.history, "below", "secret", parent_session_id="annabel-note")
            note(rt.history, "no run", "secret", thread_id="bob")
            rt.history.upsert_agent_team("team", lead_agent_id="lead", parent_thread_id="bob")
            before = self.spent(rt)
        upgrade()
        with machine() as rt:
            rt.delete_thread("annabel")
            with pytest.raises(NotFound):
                rt.delete_thread("bob")
            assert "annabel" not in str(postgres.sql(f"SELECT * FROM {schema}.cursors"))
            note(rt.history, "new", thread_id="annabel")
        for name in ("workspace", clone(workspace, "copy").name):
            with machine(name) as rt:
                assert (self.ids(rt), self.spent(rt), rt.history.list_agent_teams().total) == ({"new"}, before, 0)

    def test_one_that_is_deleted_midway(self, workspace, upgrade, machine, monkeypatch):
        with Runtime(workspace) as rt:
            note(rt.history, "note", "secret", parent_session_id=rt.run(spends, {}, thread="ann").id)
            before = self.spent(rt)
        upgrade()

        def steps(merge, steps=merging.Merge.steps):
            for number, step in enumerate(steps(merge)):
                if number == 4:
                    with machine() as other:
                        other.delete_thread("ann")
                yield step

        monkeypatch.setattr(merging.Merge, "steps", steps)
        with machine("workspace") as rt:
            assert (self.ids(rt), self.spent(rt), rt.history.list_workflow_runs().total) == (set(), before, 0)


@pytest.mark.parametrize(
    ("fault", "warning", "is_in"),
    [
        ("newer", "Upgrade Perdure", False),
        ("garbage", "is damaged", False),
        ("index", "is damaged", True),
        ("value", "is damaged", True),
        ("own table", "your own tables: mine", True),
        ("read-only", "can be deleted", True),
    ],
)
def test_a_file_with_a_fault_is_left_as_it_is(workspace, machine, caplog, fault, warning, is_in):
    with History(workspace) as history:
        note(history, "own", "kept")
        board(history)
    as_released(workspace)
    file = db_path(workspace)
    if fault == "garbage":
        file.write_bytes(b"garbage" * 1000)
    elif fault == "index":
        [(page,)] = sql(file, "SELECT rootpage FROM sqlite_schema WHERE name = 'sessions_by_start'")
        with file.open("r+b") as pages:
            os.pwrite(pages.fileno(), b"\xff" * 4096, (page - 1) * 4096)
    elif fault == "read-only":
        file.chmod(0o400)
        file.parent.chmod(0o500)
    else:
        changes = {"newer": "PRAGMA user_version = 99", "value": "UPDATE team_tasks SET depends_on = '['"}
        sql(file, changes.get(fault, "CREATE TABLE mine (a)"))
    content = file.read_bytes()
    with machine("workspace") as rt:
        assert (rt.run(spends, {}).status, rt.history.search_sessions("kept").total) == ("completed", is_in)
    file.parent.chmod(0o700)
    assert (len(caplog.records), warning in caplog.text, file.read_bytes() == content) == (1, True, True)


def test_a_sqlite_workspace_that_is_in_use_keeps_its_history_to_itself(workspace, machine):
    fill(workspace)
    with machine("workspace") as rt:
        assert rt.history.list_sessions().total == 0


class TestCopyAndBackup:
    def test_they_carry_every_row(self, workspace, url, machine, tmp_path):
        def numbers(history):
            return [message.id for message in history.list_messages("own")]

        fill(workspace)
        with History(workspace) as history:
            note(history, "gone", "the highest id", thread_id="gone")
            [highest], ids = history.list_messages("gone"), numbers(history)
        with Runtime(workspace) as rt:
            rt.delete_thread("gone")
            rt.history.claim_agent_team_task("team", "mix", "cook", "token")
            before = everything(rt.history)
        as_if_exited(workspace)
        assert main(["--workspace", str(workspace), "copy", url()]) == 0
        with machine() as rt:
            assert (everything(rt.history), numbers(rt.history)) == (before, ids)
            rt.history.upsert_agent_run("live", kind="subagent", status="running")
            before = everything(rt.history)
            rt.backup(tmp_path / "backup")
            assert (rt.history.record_message("own", "user", "next") > highest.id, rt.verify()) == (True, [])
            report = rt.history.recover_orphans()
            assert (report.tasks, report.agent_runs) == (["mix"], [])
        with Runtime(tmp_path / "backup") as rt:
            assert (everything(rt.history), numbers(rt.history)) == (before, ids)
            assert (rt.history.record_message("own", "user", "next") > highest.id, rt.verify()) == (True, [])
            report = rt.history.recover_orphans()
            assert (report.tasks, report.agent_runs) == (["mix"], ["live"])

    @pytest.mark.parametrize("then", ["copy", "work, then copy", "open"])
    @pytest.mark.parametrize("at", ["copy._add_line", "migration.copy_tables"])
    def test_a_copy_that_is_killed_between_the_journal_and_history(self, workspace, url, machine, app, at, then):
        before, arguments = fill(workspace), ["--workspace", str(workspace), "copy", url()]
        as_if_exited(workspace)
        source = f"""
            from perdure.cli.app import main
            from perdure.runtime.recorder import migration
            from perdure_checkpoint.postgres import copy
            {at} = lambda *args: die_once()
        """
        killed = app(source, runtime="Runtime('unused')").start(f"main({arguments!r})")
        assert (killed.communicate(timeout=100), killed.returncode)[1] == -9
        if then != "copy":
            with machine("workspace" if then == "open" else "new") as rt:
                rt.history.list_sessions()
        if then != "open" or at == "copy._add_line":
            assert main(arguments) == 0
        with machine() as rt:
            assert everything(rt.history) == before
