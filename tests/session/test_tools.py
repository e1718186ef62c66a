import copy
import pickle
from collections import namedtuple
from dataclasses import FrozenInstanceError

import pytest

from perdure_checkpoint.codec.classes import name_of
from perdure_checkpoint.errors import InvalidInput
from perdure_session.tools import (
    ToolSnapshot,
    ToolSpec,
    frozen_prefix_change,
    prefix_length,
    tools_after_turn,
    tools_to_send,
)

Said = namedtuple("Said", "role content")
A, B, C = (ToolSpec(name, f"Does {name}.") for name in "abc")


def test_a_snapshot_is_sorted_and_identical_duplicates_collapse():
    assert ToolSnapshot([C, A, B, A.to_json()]).names == ("a", "b", "c")


def test_conflicting_duplicates_raise():
    with pytest.raises(InvalidInput, match="Two different tools are named 'a'"):
        ToolSnapshot([A, ToolSpec("a", "Does something else.")])
    with pytest.raises(InvalidInput):
        ToolSnapshot([ToolSpec("a", "", {"default": 1}), ToolSpec("a", "", {"default": True})])


def test_key_order_is_kept_but_makes_no_difference():
    one, other = ToolSpec("a", "", {"z": 1, "y": 2}), ToolSpec("a", "", {"y": 2, "z": 1})
    assert one == other and hash(one) == hash(other)
    assert list(one.parameters) == ["z", "y"]


def test_nothing_can_alter_a_snapshot():
    schema = {"properties": {"town": {}}}
    given = [ToolSpec("a", "", schema)]
    snapshot = ToolSnapshot(given)
    given.clear()
    schema["properties"].clear()
    snapshot.tools[0].parameters["properties"].clear()
    snapshot.to_json()[0]["parameters"].clear()
    with pytest.raises(FrozenInstanceError):
        snapshot.exact = True
    with pytest.raises(FrozenInstanceError):
        snapshot.tools[0].name = "b"
    assert snapshot.tools[0].parameters == {"properties": {"town": {}}}
    assert copy.deepcopy(snapshot) == pickle.loads(pickle.dumps(snapshot)) == snapshot


def test_unknown_fields_of_a_tool_survive():
    fields = {"name": "a", "description": "", "parameters": {}, "strict": True}
    assert ToolSnapshot([fields]).to_json() == [fields]


@pytest.mark.parametrize("tool", [{}, {"name": 3}, "a", {"name": "a", "parameters": {"x": {1}}}])
def test_what_is_not_a_tool_is_refused(tool):
    with pytest.raises(InvalidInput):
        ToolSnapshot([tool])


def test_recorded_tools_are_left_out_by_default():
    assert tools_to_send([C], ToolSnapshot([A, B])) == ToolSnapshot([C])


def test_retention_merges_and_the_host_wins_a_clash():
    new_b = ToolSpec("b", "Does b better.")
    sent = tools_to_send([new_b, C], ToolSnapshot([A, B]), retain=True)
    assert (sent.tools, sent.retained) == ((A, new_b, C), ("a",))
    assert tools_after_turn(sent, None).retained == ()


@pytest.mark.parametrize("tools", [[], [C]])
def test_an_exact_set_is_never_merged_or_recorded(tools):
    exact, recorded = ToolSnapshot(tools, exact=True), ToolSnapshot([A])
    sent = tools_to_send(exact, recorded, retain=True)
    assert sent is exact and sent.exact and sent.retained == ()
    assert tools_after_turn(sent, recorded) is recorded
    assert tools_after_turn(sent, None) is None
    assert recorded.merge(exact) == recorded


def test_an_empty_ordinary_set_is_recorded():
    assert tools_after_turn(ToolSnapshot(), ToolSnapshot([A])) == ToolSnapshot()


@pytest.mark.parametrize(("count", "length"), [(None, 2), (0, 0), (1, 1), (3, 3), (9, 4)])
def test_the_prefix_is_the_recorded_count_or_else_the_leading_system_messages(count, length):
    assert prefix_length([Said(role, "") for role in ("system", "system", "user", "system")], count) == length


def test_a_committed_turn_freezes_the_prefix():
    stored, other = [Said("system", "Be brief.")], [Said("system", "Be long.")]
    assert frozen_prefix_change(stored, other, 0) is None
    assert frozen_prefix_change(stored, list(stored), 5) is None
    assert "message 1 differs" in frozen_prefix_change(stored, other, 1)
    assert "has 0 messages" in frozen_prefix_change(stored, [], 1)
    assert "has 1 messages" in frozen_prefix_change([], other, 1)


def test_specs_are_stored_under_the_names_that_the_release_gave_them():
    assert [name_of(cls) for cls in (ToolSpec, ToolSnapshot)] == ["perdure.ToolSpec", "perdure.ToolSnapshot"]
