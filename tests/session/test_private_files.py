"""What the session package and backups create is for its owner alone."""

import os

import pytest

import perdure_session as session
from perdure import Agent, Runtime
from perdure.testing import ScriptedModel

HELLO = session.Message(role="user", content="Hello")


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    return {(path.is_dir(), path.stat().st_mode & 0o777) for path in folder.rglob("*")}


PRIVATE = {(True, 0o700), (False, 0o600)}


def test_transcripts_and_their_generations(tmp_path):
    transcript = session.TranscriptSession(tmp_path / "new" / "workspace", "chat", agent="me")
    transcript.commit_turn([HELLO], tools=session.ToolSnapshot())
    transcript.commit_turn([session.Message(role="system", content="Summary")], tools=session.ToolSnapshot())
    assert (transcript.path.name, modes(tmp_path)) == ("chat.g1.jsonl", PRIVATE)


def test_file_sessions_and_their_artifacts(tmp_path):
    store = session.FileSessionStore(tmp_path / "new" / "chats")
    session.append_message(store.transcript_path(store.create("One").id), HELLO)
    session.rewrite_messages(store.transcript_path(store.ensure_main().id), [HELLO])
    assert modes(tmp_path) == PRIVATE


@pytest.mark.parametrize("format", ["tinyagents", "tars", "markdown"])
def test_history_and_its_exports(tmp_path, workspace, format):
    session.record_session_start(workspace, "s", "me", "Me", "s")
    session.record_message(workspace, "s", "user", "Hello")
    session.export_session(workspace, "s", tmp_path / "new" / "export", format)
    assert modes(tmp_path) == PRIVATE


def test_a_backup_and_a_rebuilt_history(tmp_path, workspace):
    with Runtime(workspace) as rt:
        rt.run(Agent("chat", ScriptedModel(["Hello."])), "Hi")
        rt.backup(tmp_path / "new" / "backup")
    session.db_path(workspace).write_bytes(b"not a database" * 500)
    with Runtime(workspace) as rt:
        assert (rt.rebuild_history(), modes(tmp_path)) == (1, PRIVATE)


def test_what_the_owner_has_shared_stays_shared(tmp_path):
    path = tmp_path / "chats" / "chat.jsonl"
    session.append_message(path, HELLO)
    path.chmod(0o640), path.parent.chmod(0o750)
    session.rewrite_messages(path, [HELLO, HELLO])
    assert modes(tmp_path) == {(True, 0o750), (False, 0o640)}
