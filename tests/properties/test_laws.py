"""Laws that hold for any input. The round trips are in checkpoint/test_codec.py and session/test_jsonl.py."""

from functools import reduce
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import CorruptJournal
from perdure_checkpoint.codec.fingerprints import canonical_bytes
from perdure_checkpoint.codec.patches import apply, diff, same
from perdure_checkpoint.codec.values import dumps
from perdure_session import History, read_messages, rewrite_messages
from tests.checkpoint.codec.test_codec import codec, round_trip, through_disk, values
from tests.session.jsonl.test_jsonl import messages

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

# So few leaves that two values often share parts, and often differ only in a type.
leaves = st.sampled_from([0, 0.0, False, 1, "1", b"1", None, "x" * 70, "x" * 71])
alike = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=4) | st.tuples(inner) | st.dictionaries(leaves, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(st.lists(alike, min_size=2, max_size=4))
def test_a_patch_leads_from_any_value_to_any_other(stops):
    current = first = round_trip(stops[0], frozen=True)
    ops = []
    for stop in stops[1:]:
        ops.append(through_disk(diff(codec, current, stop, "field")))
        current = apply(codec, current, ops[-1:])
        assert same(current, stop)
    assert same(apply(codec, first, ops), stops[-1])
    assert same(first, stops[0])


@seeded
@given(
    st.lists(st.lists(leaves, max_size=3), min_size=1),
    st.lists(st.dictionaries(leaves, leaves, max_size=3), min_size=1),
)
def test_reducing_operations_do_what_their_reducers_do_and_leave_the_old_value(lists, dicts):
    for kind, parts, reducer in (("append", lists, list.__add__), ("merge", dicts, dict.__or__)):
        old = round_trip(parts[0], frozen=True)
        new = apply(codec, old, [through_disk([kind, codec.encode(part)]) for part in parts[1:]])
        assert same(new, reduce(reducer, parts))
        assert same(old, parts[0])


@seeded
@given(values)
def test_a_stored_value_keeps_its_sketch_and_its_bytes(value):
    assert canonical_bytes(round_trip(value, frozen=True)) == canonical_bytes(value)
    assert dumps(codec.encode(round_trip(value))) == dumps(codec.encode(value))


@seeded
@given(alike, alike)
def test_arguments_that_differ_have_different_sketches(a, b):
    assert a == b or canonical_bytes(a) != canonical_bytes(b)


def test_a_time_zone_that_this_machine_lacks_is_named():
    with pytest.raises(CorruptJournal, match="Mars/Olympus"):
        codec.decode({"$": "datetime", "v": ["2026-01-01T00:00:00", "Mars/Olympus", 0]})


def test_a_file_reads_the_same_however_its_lines_are_spaced_and_ended(tmp_path):
    ends = st.lists(st.sampled_from([b"\n", b"\r\n", b"\r", b" \n\n", b"\n\xef\xbb\xbf"]), min_size=4, max_size=4)

    @settings(seeded, max_examples=20)
    @given(st.lists(messages, max_size=3), ends)
    def check(given_messages, chosen):
        stored = rewrite_messages(path := tmp_path / "t.jsonl", given_messages)
        path.write_bytes(b"".join(map(bytes.__add__, chosen, path.read_bytes().split(b"\n"))))
        assert read_messages(path) == stored

    check()


def test_search_finds_exactly_the_sessions_that_have_every_term(tmp_path):
    spellings = {"cafe": ["cafe", "Café", "CAFÉ"], "or": ["OR", "or"], "near": ["NEAR", "near"], "7": ["7", "７"]}
    word = st.sampled_from([(plain, spelt) for plain, forms in spellings.items() for spelt in forms])
    phrases, threads = st.lists(st.lists(word, min_size=1, max_size=3), min_size=1, max_size=3), count()

    def written(phrase, between):
        return between.join(spelt for _, spelt in phrase)

    def holds(message, term):
        return f" {' '.join(plain for plain, _ in term)} " in f" {' '.join(plain for plain, _ in message)} "

    @seeded
    @given(st.lists(phrases, max_size=4), phrases.map(lambda terms: terms[:2]), st.sampled_from('-:"*('))
    def check(sessions, terms, between):
        thread = str(next(threads))
        ids = [f"{thread}/{number}" for number in range(len(sessions))]
        for session_id, said in zip(ids, sessions, strict=True):
            history.record_session_start(session_id, "agent", "Agent", "key", thread_id=thread)
            for message in said:
                history.record_message(session_id, "user", written(message, ", "))
        found = history.search_sessions(" ".join(written(term, between) for term in terms), thread_id=thread)
        assert {session.id for session in found.sessions} == {
            session_id
            for session_id, said in zip(ids, sessions, strict=True)
            if all(any(holds(message, term) for message in said) for term in terms)
        }

    with History(tmp_path, fsync=False) as history:
        check()
