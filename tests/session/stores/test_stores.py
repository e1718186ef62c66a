import subprocess
import sys

import apsw
import pytest

from perdure_session import (
    CannotOpenStore,
    EventEnvelope,
    InvalidInput,
    MemoryStores,
    NewerFormat,
    NotStorable,
    SqliteStores,
    StorageError,
    StoredState,
    ToolExecution,
    TurnFinished,
)
from perdure_session.testing import (
    EventStoreSuite,
    MessageStoreSuite,
    SimpleMessageStoreSuite,
    StateStoreSuite,
    ToolExecutionStoreSuite,
)
from tests.session.files_support import kill, race, release, start, user


@pytest.fixture(params=["sqlite", "memory"])
def stores(request, tmp_path):
    if request.param == "memory":
        yield MemoryStores()
    else:
        with SqliteStores(tmp_path / "stores.db") as opened:
            yield opened


@pytest.fixture
def store(request, stores):
    return getattr(stores, request.cls.which)


class TestSimple(SimpleMessageStoreSuite):
    which = "simple"


class TestEvents(EventStoreSuite):
    which = "events"


class TestMessages(MessageStoreSuite):
    which = "messages"


class TestStates(StateStoreSuite):
    which = "states"


class TestToolExecutions(ToolExecutionStoreSuite):
    which = "tool_executions"


def finish_forgivingly(real, thread, turn):
    try:
        real.finish_turn(thread, turn)
    except TurnFinished:
        return


def replace_in_steps(real, thread, messages):
    real.clear(thread)
    for message in messages:
        real.append(thread, message)


@pytest.mark.parametrize(
    ("suite", "method", "broken", "caught_by"),
    [
        (TestSimple, "clear", lambda real, key: None, "clear_removes_the_tool_log"),
        (TestSimple, "append", lambda real, key, it: real.append(key, user(it.content)), "every_field"),
        (TestEvents, "finish_turn", finish_forgivingly, "finished_turn_takes_nothing_more"),
        (TestEvents, "get_events", lambda real, key: [e for t in real.get_turns(key) for e in t.events], "flat_reads"),
        (TestMessages, "replace_history", replace_in_steps, "replacement_that_fails"),
        (TestMessages, "append", lambda real, key, it: real.append(key.lower(), it), "ids_are_kept_apart"),
        (TestStates, "save", lambda real, state: real.load(state.thread_id) or real.save(state), "latest_save_wins"),
        (TestToolExecutions, "record_execution", lambda real, call: real.update_execution(call), "never_reverts"),
    ],
)
def test_the_suites_fail_a_broken_store(suite, method, broken, caught_by):
    class Broken:
        def __init__(self):
            self.real = getattr(MemoryStores(), suite.which)

        def __getattr__(self, name):
            return (lambda *args: broken(self.real, *args)) if name == method else getattr(self.real, name)

    with pytest.raises(AssertionError, match=caught_by):
        suite.run(Broken)


def test_the_suites_need_no_pytest_and_importing_builds_no_schema():
    code = """
import sys
import perdure_session, perdure_session.testing
exported = [getattr(perdure_session, name) for name in perdure_session.__all__]
models = [each for each in exported if hasattr(each, "__pydantic_complete__")]
print(len(models) > 10, [each.__name__ for each in models if each.__pydantic_complete__])
perdure_session.testing.EventStoreSuite.run(lambda: perdure_session.MemoryStores().events)
print(sorted({"pytest", "perdure", "perdure_graph"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() == ["True []", "[]"]


@pytest.mark.parametrize("value", [(1,), {1: 2}, {1}, float("nan"), b"x", "\ud800", object()], ids=type)
def test_a_value_that_would_change_is_refused(stores, value):
    for write in (
        lambda: stores.simple.log_tool("s", "look", value, None, 1),
        lambda: stores.events.append("t", 1, EventEnvelope(event_id="e", sequence=1, event=value)),
        lambda: stores.states.save(StoredState(thread_id="t", metadata={"x": value})),
        lambda: stores.tool_executions.record_execution(
            ToolExecution(tool_call_id="c", thread_id="t", tool_name="look", input=value)
        ),
    ):
        with pytest.raises(NotStorable):
            write()
    assert stores.events.get_turns("t") == []


def test_unusable_arguments_are_named(stores):
    for call in (
        lambda: stores.events.get_events_since("t", -1),
        lambda: stores.events.finish_turn("t", 2**63),
        lambda: stores.messages.append(7, user("hi")),
        lambda: stores.messages.append("t", {"role": "user"}),
        lambda: stores.states.load("\ud800"),
    ):
        with pytest.raises(InvalidInput):
            call()


def test_the_two_message_stores_are_separate(stores):
    stores.simple.append("t", user("hi"))
    assert stores.messages.count("t") == 0


def test_a_newer_file_is_refused_untouched(tmp_path):
    SqliteStores(path := tmp_path / "stores.db").close()
    con = apsw.Connection(str(path))
    con.pragma("user_version", 9)
    con.close()
    before = path.read_bytes()
    with pytest.raises(NewerFormat, match=r"version 9.*version 1"):
        SqliteStores(path)
    assert path.read_bytes() == before


def test_a_failure_to_open_differs_from_one_in_use(tmp_path):
    (path := tmp_path / "notes.db").write_text("Not a database. " * 20)
    with pytest.raises(CannotOpenStore):
        SqliteStores(path)
    with SqliteStores(path := tmp_path / "stores.db") as stores:
        stores.messages.append("t", user("hi"))
        apsw.Connection(str(path)).execute("UPDATE messages SET record = '{'")
        with pytest.raises(StorageError, match="damaged") as raised:
            stores.messages.get_history("t")
    assert not isinstance(raised.value, CannotOpenStore)


def test_processes_create_and_share_one_file(tmp_path):
    code = """
        events = SqliteStores(sys.argv[1]).events
        for number in range(15):
            events.append("t", int(sys.argv[2]), EventEnvelope(event_id="e", sequence=number, event=None))
        try:
            events.finish_turn("t", 99)
            print("won")
        except TurnFinished:
            pass
    """
    assert race(code, 4, tmp_path / "stores.db").count("won") == 1
    with SqliteStores(tmp_path / "stores.db") as stores:
        assert [len(turn.events) for turn in stores.events.get_turns("t")] == [15, 15, 15, 15, 0]


def test_a_kill_leaves_a_started_call_in_flight_and_a_history_whole(tmp_path):
    code = """
        stores = SqliteStores(sys.argv[1])
        stores.tool_executions.record_execution(ToolExecution(tool_call_id="c", thread_id="t", tool_name="pay"))
        for number in range(10**9):
            stores.messages.replace_history("t", [Message(role="user", content=str(number))] * 200)
            print(flush=True)
    """
    release(writer := start(code, tmp_path / "stores.db"))
    for _ in range(3):
        writer.stdout.readline()
    kill(writer)
    with SqliteStores(tmp_path / "stores.db") as stores:
        history = stores.messages.get_history("t")
        assert history == history[:1] * 200 != []
        assert stores.tool_executions.get_execution("c").status == "in_flight"
