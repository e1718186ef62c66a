"""What is stored must not vary with Python, with pydantic, or with where Perdure keeps its classes."""

import enum
import typing
from collections.abc import Callable
from ipaddress import ip_address, ip_interface
from typing import Annotated, Any, Generic, Literal, TypeVar

import pytest
from pydantic import BaseModel, Field, StringConstraints

import perdure
import perdure_session
from perdure import START, Graph, NewerFormat, Runtime
from perdure_checkpoint import _reading
from perdure_checkpoint._codec import encode_any, sketch
from perdure_checkpoint._journal import Journal
from perdure_checkpoint._types import describe_type, name_of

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
    assert sketch([1e16, 1e-7]) == b'[{"$":"float","v":"1e+16"},{"$":"float","v":"1e-07"}]'
    assert sketch(ip_address("::ffff:1.2.3.4")) == b'{"$":"ipv6address","v":"::ffff:102:304"}'
    assert sketch(ip_interface("::ffff:1.2.3.4/64")) == b'{"$":"ipv6interface","v":"::ffff:102:304/64"}'
    assert sketch(Box[int | str](item="é\n\x1f")) == '{"@":"Box","v":{"v":["\\"item\\"","é\\n\\u001f"]}}'.encode()


def test_a_fingerprint_does_not_depend_on_how_deep_pydantic_can_write():
    value, expected = "é", '"é"'
    for _ in range(95):
        value, expected = Box(item=value), '{"@":"Box","v":{"v":["\\"item\\"",' + expected + "]}}"
    assert sketch(value) == expected.encode()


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
        later.setattr(_reading, "FORMAT", 2)
        later.setattr(Journal, "append", lambda journal, record: append(journal, record | {"format": 2}))
        with Runtime(workspace) as rt:
            run = rt.run(graph, {"item": ""})
            [question], events = run.questions, list(rt.events(run.id))

    with Runtime(workspace, [graph]) as rt:
        for attempt in (lambda: rt.answer(question.id, "lost"), lambda: rt.resume(run.id, update={"item": "x"})):
            with pytest.raises(NewerFormat, match="format version 2, and this Perdure reads up to version 1"):
                attempt()
        assert rt.run(graph, {"item": ""}).status == "waiting"

    monkeypatch.setattr(_reading, "FORMAT", 2)
    with Runtime(workspace, [graph]) as rt:
        assert list(rt.events(run.id)) == events
        assert rt.answer(question.id, "kept").state.item == "kept"


def test_a_queued_request_of_a_later_format_stays_queued(workspace, monkeypatch):
    with Runtime(workspace) as rt:
        queued = rt.submit(asking_graph(), {"item": ""})
        with monkeypatch.context() as earlier:
            earlier.setattr(_reading, "FORMAT", 0)
            with pytest.raises(NewerFormat):
                rt.wait(queued.id, timeout=30)
        assert rt.get(queued.id).status == "pending"
        assert rt.wait(queued.id, timeout=30).status == "waiting"
