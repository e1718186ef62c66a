"""The suites of the two stores of messages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TypeVar

from perdure_checkpoint.errors import NotStorable

from ..message import Message, TokenUsage, ToolRequest
from ..stores import MessageStore, SimpleMessageStore, ToolLogEntry
from .suite import IDS, MOMENT, TEXT, WRITERS, Suite, at_once, expect, json_value, refused

S = TypeVar("S", bound=MessageStore | SimpleMessageStore)


def _said(*texts: str) -> list[Message]:
    return [Message(role="user", content=text) for text in texts]


def _full() -> list[Message]:
    request = ToolRequest(id="c1", name="look", arguments='{"unclosed": ')
    usage = TokenUsage(input=3, output=2, cached_input=1, context_window=8192, cost_usd=0.1)
    return [
        Message(role="assistant", id="m1", timestamp=MOMENT, tool_calls=(request,), model="small", usage=usage),
        Message(role="tool", content=TEXT, tool_call_id="c1", tool_name="look", tool_args="{}", tool_is_error=True),
        Message(role="user", extra=json_value()),
    ]


class _Conversations(Suite[S], ABC):
    """What is asked of both protocols, which read by different names."""

    @abstractmethod
    def _read(self, store: S, key: str) -> list[Message]: ...

    def test_an_unknown_id_has_no_messages(self, store: S) -> None:
        store.clear("unknown")
        expect(self._read(store, "unknown"), [], "The messages of an unknown id")

    def test_messages_keep_their_order_and_repeats(self, store: S) -> None:
        messages = _said(*"zzyxwvutsrqp")
        for message in messages:
            store.append("t", message)
        expect(self._read(store, "t"), messages, "The messages")

    def test_every_field_of_a_message_comes_back(self, store: S) -> None:
        for message in _full():
            store.append("t", message)
        expect(self._read(store, "t"), _full(), "The messages")

    def test_ids_are_kept_apart(self, store: S) -> None:
        for key in IDS:
            store.append(key, *_said(key))
        store.clear(IDS[0])
        expect([self._read(store, key) for key in IDS], [[], *(_said(key) for key in IDS[1:])], "Each id's messages")

    def test_the_caller_shares_nothing_with_the_store(self, store: S) -> None:
        message = _full()[-1]
        store.append("t", message)
        message.extra["list"].clear()
        self._read(store, "t")[0].extra.clear()
        self._read(store, "t").clear()
        expect(self._read(store, "t"), _full()[-1:], "The messages, after the caller changed its copies,")

    def test_what_cannot_come_back_is_refused(self, store: S) -> None:
        with refused(NotStorable, "Appending a message that holds an arbitrary object"):
            store.append("t", Message(role="user", extra={"value": object()}))
        expect(self._read(store, "t"), [], "The messages after a refusal")

    def test_threads_that_append_at_once_lose_nothing(self, store: S) -> None:
        def write(writer: int) -> None:
            for number in range(10):
                store.append("t", Message(role=str(writer), content=str(number)))

        at_once(write)
        messages = self._read(store, "t")
        by_writer = [[int(each.content) for each in messages if each.role == str(writer)] for writer in range(WRITERS)]
        expect(by_writer, [list(range(10))] * WRITERS, "Each writer's messages")


class SimpleMessageStoreSuite(_Conversations[SimpleMessageStore]):
    """Checks a `SimpleMessageStore`."""

    def _read(self, store: SimpleMessageStore, key: str) -> list[Message]:
        return store.load(key)

    def test_tool_calls_are_logged_in_order_and_are_not_messages(self, store: SimpleMessageStore) -> None:
        entries = [
            ToolLogEntry(name="write", args=json_value(), result=TEXT, duration_us=2**40),
            ToolLogEntry(name="read", args="{}", result=None, duration_us=0),
        ]
        for entry in entries:
            store.log_tool("t", entry.name, entry.args, entry.result, entry.duration_us)
        expect(store.load_tool_log("t"), entries, "The tool log")
        expect(store.load("t"), [], "The messages")

    def test_clear_removes_the_tool_log_of_that_session_alone(self, store: SimpleMessageStore) -> None:
        for key in ("t", "other"):
            store.log_tool(key, "read", {}, "", 1)
        store.clear("t")
        expect([len(store.load_tool_log(key)) for key in ("t", "other")], [0, 1], "The lengths of the logs")


class MessageStoreSuite(_Conversations[MessageStore]):
    """Checks a `MessageStore`."""

    def _read(self, store: MessageStore, key: str) -> list[Message]:
        return store.get_history(key)

    def test_count_follows_every_change(self, store: MessageStore) -> None:
        expect(store.count("t"), 0, "The count of an unknown thread")
        store.replace_history("t", _said("a", "b"))
        store.append("t", *_said("c"))
        store.append("other", *_said("d"))
        expect(store.count("t"), 3, "The count")
        store.clear("t")
        expect(store.count("t"), 0, "The count after clear")

    def test_replace_history_replaces_that_thread_alone(self, store: MessageStore) -> None:
        for key in ("t", "other"):
            store.append(key, *_said("old"))
        store.replace_history("t", _said("b", "a"))
        store.append("t", *_said("c"))
        expect(store.get_history("t"), _said("b", "a", "c"), "The history")
        store.replace_history("t", [])
        expect([store.get_history("t"), store.get_history("other")], [[], _said("old")], "The two histories")

    def test_a_replacement_that_fails_leaves_the_old_history(self, store: MessageStore) -> None:
        def failing() -> Iterator[Message]:
            yield from _said("new")
            raise ZeroDivisionError

        store.append("t", *_said("old"))
        with refused(ZeroDivisionError, "Replacing from an iterable that fails"):
            store.replace_history("t", failing())
        with refused(NotStorable, "Replacing with a message that holds an arbitrary object"):
            store.replace_history("t", [*_said("new"), Message(role="user", extra={"value": object()})])
        expect(store.get_history("t"), _said("old"), "The history")

    def test_a_reader_never_sees_half_a_replacement(self, store: MessageStore) -> None:
        histories = [_said(*str(writer) * 8) for writer in range(WRITERS)]
        store.replace_history("t", histories[0])

        def replace_and_read(writer: int) -> None:
            for _ in range(10):
                store.replace_history("t", histories[writer])
                seen = store.get_history("t")
                expect(seen in histories, True, f"That {[each.content for each in seen]} is one writer's history")

        at_once(replace_and_read)
