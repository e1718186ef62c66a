"""Each decoder and reader as a function of some bytes and an empty folder, with good inputs to start from.

A target may raise `PerdureError`. Anything else is a defect.
"""

import json
import uuid
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_network
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx2
from pydantic_core import from_json

import perdure_session as session
from perdure import ModelRequest, PerdureError
from perdure.agents.providers.anthropic import AnthropicModel
from perdure.agents.providers.chat import OpenAIChatModel
from perdure.agents.providers.failures import Failure, reading_events
from perdure.agents.providers.prices import Price
from perdure.agents.providers.responses import OpenAIModel
from perdure.agents.providers.usage import counts_in
from perdure.cli.values.arguments import decoded, read_for_agent, read_for_schema
from perdure.cli.values.options import parse_seconds
from perdure.store import Store
from perdure_checkpoint.codec.patches import apply, diff, same
from perdure_checkpoint.codec.values import Codec, dumps, find_unknown, loads
from tests.checkpoint.codec.test_codec import Animal, Colour, Dog, Parcel, Point, Slotted, codec
from tests.harness.agents.providers import provider_streams
from tests.provider_server import Reply
from tests.session.files_support import SAMPLES

TARGETS = {}


def target(*seeds):
    def register(read):
        TARGETS[read.__name__] = read, [s if isinstance(s, bytes) else json.dumps(s).encode() for s in seeds]

    return register


def json_in(data):
    """What is no JSON never reaches these targets, so it stands for null."""
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        return None


def samples(pattern):
    return [path.read_bytes() for path in sorted(SAMPLES.glob(pattern))]


VALUES = [
    [1, 2**70, float("inf"), "a", "\ud800", b"b", 1j, Decimal("1.50"), Fraction(1, 3), uuid.UUID(int=1), Path("a/b")],
    [datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Paris")), timedelta(1, 2)],
    {"a": (1, 2), 1: {3}, Colour.RED: frozenset([Point(1, 2)]), "n": ip_network("10.0.0.0/8")},
    Dog(name="Rex", things=[Parcel("p"), Slotted(1), Animal(name="a")], colour="brown"),
]
CHANGES = [
    ([1, 2, [3]], [1, 2, [3, 4]]),
    ({"a": "x" * 70, "b": {1}, "c": 1}, {"a": "x" * 71, "b": {1, 2}, "d": (1,)}),
    (Animal(name="a", things=[Parcel(1)]), Animal(name="b", things=[Parcel(2), 3])),
]


@target(*map(codec.encode, VALUES))
def values(data, folder):
    for reader in (codec, Codec()):
        value = reader.decode(json_in(data), frozen=True)
        find_unknown(value)
        assert same(reader.decode(loads(dumps(reader.encode(value))), frozen=True), value)
        reader.decode_plainly(json_in(data))


@target(
    *({"old": codec.encode(old), "ops": [diff(codec, old, new, "field")]} for old, new in CHANGES),
    {"old": [1], "ops": [["append", [2]], ["set", {}], ["merge", {"a": 1}], ["set", 1], ["add", 2]]},
)
def patches(data, folder):
    match json_in(data):
        case {"old": stored, "ops": list(ops)}:
            old = codec.decode(stored, frozen=True)
            new = apply(codec, old, ops)
            assert same(old, codec.decode(stored, frozen=True))
            new = codec.decode(codec.encode(new), frozen=True)
            assert same(apply(codec, old, [loads(dumps(diff(codec, old, new, "field")))]), new)


def imported(folder, path):
    with session.History(folder, fsync=False) as history:
        first = session.import_path(history, path)
        again = session.import_path(history, path)
        assert (again.session_ids, again.sessions, again.messages) == (first.session_ids, 0, 0)
        for session_id in first.session_ids:
            session.render_markdown(history, session_id)
            history.get_session_tree(session_id)
            with suppress(PerdureError):
                session.export_session(history, session_id, folder / "exported", "tinyagents")
        history.cost_by("day")


@target(*samples("tinyagents/*/*.jsonl"))
def transcripts(data, folder):
    (path := folder / "session_raw" / "t.jsonl").parent.mkdir()
    path.write_bytes(data)
    session.read_transcript(path)
    imported(folder, path)


@target(*samples("tars/*/*.jsonl"))
def session_files(data, folder):
    (path := folder / "t.jsonl").write_bytes(data)
    session.read_messages(path)
    imported(folder, path)


@target(*samples("tars/*/sessions.json"))
def session_index(data, folder):
    (path := folder / "tars" / "sessions" / "sessions.json").parent.mkdir(parents=True)
    path.write_bytes(data)
    with suppress(PerdureError):
        session.FileSessionStore(folder / "tars").list(include_hidden=True)
    imported(folder, folder / "tars")


@target(b'refund "A-1" OR NEAR(a b) words:x*', "Café 東京 किताब ﬁ 🦀rust".encode())
def search(data, folder):
    text = data.decode(errors="surrogateescape")
    with session.History(folder, fsync=False) as history:
        history.record_session_start("s", "a", "A", "k")
        history.record_message("s", "user", f"anchor {text[:400]}")
        history.search_sessions(text, order="relevance")
        assert history.search_sessions(f"anchor {text[:400]}").snippets["s"]


@target({"total": {"$gt": 5, "$in": [1, 7.5]}, "at": {"$lt": "2027-01-01T00:00:00Z"}, "tags": {"$contains": "a"}})
def filters(data, folder):
    with Store(folder) as store:
        order = {"total": Decimal("7.5"), "at": datetime(2026, 1, 1, tzinfo=UTC), "tags": {"a"}, "x": VALUES[:2]}
        store.put(("orders",), "1", order)
        store.search(("orders",), where=json_in(data))


@target(b'{"a": [1, 2.50, "x", null]}', b"yes", "42\r\n".encode("utf-16"), b"90m")
def command_line(data, folder):
    folder.mkdir(exist_ok=True)
    (file := folder / "value.txt").write_bytes(data)
    for kinds in (["string"], ["boolean", "number"], ["string", "object", "number"]):
        with suppress(PerdureError):
            codec.encode(read_for_schema(f"@{file}", "The value", {"type": kinds}))
    with suppress(PerdureError):
        read_for_agent(f"@{file}")
    parse_seconds(decoded(data, "The file"), "--grace")


def stream_of(api):
    reply = Reply("Two words", calls=[("pay", '{"cents": 1}')], thinking="Hmm", usage=(9, 5, 2))
    body = {"model": "m", "stream_options": {"include_usage": True}}
    return b"\n".join(json.dumps(event).encode() for event in api(reply, body, 1, {}) if isinstance(event, dict))


@target(*map(stream_of, (provider_streams.chat, provider_streams.responses, provider_streams.messages)))
def model_streams(data, folder):
    for kind in (OpenAIChatModel, OpenAIModel, AnthropicModel):
        model = kind("m", price=Price(1, 1))
        reader = model._reader(ModelRequest("", []), httpx2.Response(200))
        with suppress(Failure):
            with reading_events():
                for event in map(json_in, data.split(b"\n")):
                    list(reader.feed(event))
                draft = reader.finish()
                counts = counts_in(draft.usage, model._usage_format, model._endpoint.url)
            model._reply(draft, counts)
