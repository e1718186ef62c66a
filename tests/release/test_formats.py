"""What is stored must not vary with Python, with pydantic, or with where Perdure keeps its classes."""

import asyncio
import enum
import shutil
import typing
from collections.abc import Callable
from ipaddress import ip_address, ip_interface
from typing import Annotated, Any, Generic, Literal, TypeVar

import pytest
from msgspec.structs import replace
from pydantic import BaseModel, Field, StringConstraints

import perdure
import perdure_session
from perdure import START, AsyncRuntime, Graph, NewerFormat, Runtime
from perdure_checkpoint.codec.classes import describe_type, name_of
from perdure_checkpoint.codec.fingerprints import canonical_bytes
from perdure_checkpoint.codec.payloads import to_payload
from perdure_checkpoint.codec.values import encode_any
from perdure_checkpoint.journal.writer import Journal
from perdure_graph.engine import engine
from perdure_graph.progress import records
from tests.support import chain, says, stored

T = TypeVar("T")


class Box(BaseModel, Generic[T]):
    item: T


class Size(enum.Enum):
    SMALL = 1


@pytest.mark.parametrize(
    ("words", "spellings"),
    [
        ("list[int] | None", [list[int] | None, typing.Optional[typing.List[int]], None | list[int]]),  # noqa: UP006, UP045
        ("list[int]", [list[Annotated[int, Field(gt=0)]]]),
        ("dict[str, Any]", [dict[Annotated[str, StringConstraints(min_length=1)], Any]]),
        ("Box[int | str]", [Box[int | str], Box[typing.Union[str, int]]]),  # noqa: UP007
        ("Literal['a.b', 1, Size.SMALL]", [Literal[Size.SMALL, "a.b", 1]]),
        ("tuple[Box, ...]", [tuple[Box, ...], tuple["Box", ...], tuple[typing.ForwardRef("Box"), ...]]),
        ("Callable[[int], None]", [Callable[[int], None]]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_type_is_stored_in_the_same_words_however_it_is_spelled(words, spellings):
    assert {describe_type(spelling) for spelling in spellings} == {words}


def test_the_bytes_behind_a_fingerprint_never_change():
    assert canonical_bytes([1e16, 1e-7]) == b'[{"$":"float","v":"1e+16"},{"$":"float","v":"1e-07"}]'
    assert canonical_bytes(ip_address("::ffff:1.2.3.4")) == b'{"$":"ipv6address","v":"::ffff:102:304"}'
    assert canonical_bytes(ip_interface("::ffff:1.2.3.4/64")) == b'{"$":"ipv6interface","v":"::ffff:102:304/64"}'
    assert (
        canonical_bytes(Box[int | str](item="é\n\x1f")) == '{"@":"Box","v":{"v":["\\"item\\"","é\\n\\u001f"]}}'.encode()
    )


def test_a_fingerprint_does_not_depend_on_how_deep_pydantic_can_write():
    value, expected = "é", '"é"'
    for _ in range(95):
        value, expected = Box(item=value), '{"@":"Box","v":{"v":["\\"item\\"",' + expected + "]}}"
    assert canonical_bytes(value) == expected.encode()


def test_no_public_class_is_stored_under_a_private_module():
    exported = [getattr(package, name) for package in (perdure, perdure_session) for name in package.__all__]
    assert [name_of(cls) for cls in exported if isinstance(cls, type) and "._" in name_of(cls)] == []
    assert encode_any(perdure_session.Message(role="user"), "")["@"] == "perdure_session.Message"


def asking_graph():
    graph = Graph("asking", Box[str])
    graph.add_node("ask", lambda state, ctx: {"item": ctx.ask("What?")})
    graph.add_edge(START, "ask")
    return graph


def test_a_thread_with_a_record_of_a_later_format_is_refused_untouched(workspace, monkeypatch):
    graph, append = asking_graph(), Journal.append
    with monkeypatch.context() as later:
        later.setattr(records, "FORMAT", 3)
        later.setattr(Journal, "append", lambda journal, record: append(journal, replace(record, format=3)))
        with Runtime(workspace) as rt:
            run = rt.run(graph, {"item": ""})
            [question], events = run.questions, list(rt.events(run.id))

    with Runtime(workspace, [graph]) as rt:
        for attempt in (lambda: rt.answer(question.id, "lost"), lambda: rt.resume(run.id, update={"item": "x"})):
            with pytest.raises(NewerFormat, match="format version 3, and this Perdure reads up to version 2"):
                attempt()
        assert rt.run(graph, {"item": ""}).status == "waiting"

    monkeypatch.setattr(records, "FORMAT", 3)
    with Runtime(workspace, [graph]) as rt:
        assert list(rt.events(run.id)) == events
        assert rt.answer(question.id, "kept").state.item == "kept"


def test_a_queued_request_of_a_later_format_stays_queued(workspace, monkeypatch):
    with Runtime(workspace) as rt:
        queued = rt.submit(asking_graph(), {"item": ""})
        with monkeypatch.context() as earlier:
            earlier.setattr(records, "FORMAT", 0)
            with pytest.raises(NewerFormat):
                rt.wait(queued.id, timeout=30)
        assert rt.get(queued.id).status == "pending"
        assert rt.wait(queued.id, timeout=30).status == "waiting"


def listening_graph():
    return chain(says("before"), lambda state, ctx: {"value": ctx.wait_for("go")})


@pytest.fixture(params=["record", "request"])
def later_run(request, workspace, monkeypatch):
    """A run that can go on, which a later Perdure stored."""
    append = Journal.append
    with monkeypatch.context() as later:
        later.setattr(records, "FORMAT", 3)
        later.setattr(Journal, "append", lambda journal, record: append(journal, replace(record, format=3)))
        later.setattr(engine, "to_payload", lambda request: to_payload(replace(request, format=3)))
        with Runtime(workspace) as rt:
            run = (rt.run if request.param == "record" else rt.submit)(listening_graph(), {}, thread="later")
        with Runtime(workspace) as rt:
            rt.signal("later", "go", "kept")
    return run


def rows_of(workspace, run):
    return [
        stored(workspace, "SELECT status, owner, head, digest, updated_at FROM runs WHERE id = ?", run.id),
        stored(workspace, "SELECT * FROM records WHERE run = (SELECT n FROM runs WHERE id = ?) ORDER BY id", run.id),
        stored(workspace, "SELECT * FROM mail WHERE run_id = ?", run.id),
    ]


@pytest.mark.parametrize(
    "serve", [lambda rt: rt.work(1, until_idle=True), AsyncRuntime.recover], ids=["work", "recover"]
)
def test_a_worker_leaves_a_run_of_a_later_format_and_serves_the_others(
    workspace, later_run, serve, monkeypatch, caplog
):
    before = rows_of(workspace, later_run)

    async def main():
        async with AsyncRuntime(workspace, [listening_graph()]) as rt:
            others = [await rt.submit(chain(says("ours"), name="ours"), {}) for _ in range(3)]
            await asyncio.wait_for(serve(rt), 20)
            return [(await rt.get(run.id)).status for run in others]

    assert asyncio.run(main()) == ["completed"] * 3
    [logged] = [message for message in caplog.messages if later_run.id in message]
    assert "left as it is" in logged and "format version 3" in logged
    assert rows_of(workspace, later_run) == before

    monkeypatch.setattr(records, "FORMAT", 3)
    with Runtime(workspace, [listening_graph()]) as rt:
        assert [run.state.value for run in rt.recover()] == ["kept"]


def test_check_names_a_run_of_a_later_format_and_prune_passes_over_it(workspace, later_run):
    before = rows_of(workspace, later_run)
    with Runtime(workspace, [listening_graph()]) as rt:
        rt.run(chain(says("ours"), name="ours"), {}, thread="ours")
        [problem] = rt.check()
        assert problem.run_id == later_run.id and "format version 3" in problem.message
        assert rt.prune(keep_last=1) == 1
    assert rows_of(workspace, later_run) == before


def test_a_signal_to_a_run_of_a_later_format_says_that_it_is_stored(rt, monkeypatch):
    run = rt.run(listening_graph(), {}, thread="later")
    with monkeypatch.context() as earlier:
        earlier.setattr(records, "FORMAT", 0)
        with pytest.raises(NewerFormat, match="do not send it again"):
            rt.signal("later", "go", "kept")
    assert rt.wait(run.id, timeout=30).state.value == "kept"


@pytest.mark.parametrize("later_run", ["record"], indirect=True)
def test_history_and_streams_do_not_read_records_of_a_later_format(workspace, later_run, monkeypatch):
    shutil.rmtree(workspace / "session_db", ignore_errors=True)  # on PostgreSQL there is none until it is read
    with Runtime(workspace) as rt:
        with pytest.raises(NewerFormat):
            next(iter(rt.events(later_run.id)))
        ours = rt.run(chain(says("ours")), {})
        assert [session.id for session in rt.history.list_sessions().sessions] == [ours.id]

    monkeypatch.setattr(records, "FORMAT", 3)
    with Runtime(workspace) as rt:
        assert {session.id for session in rt.history.list_sessions().sessions} == {ours.id, later_run.id}
