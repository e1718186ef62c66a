"""Keeps a replay or a retry from adding a run's items to the SDK's `Session` again, or reading them as earlier ones."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ...agents import CallingNode
from ..runs import AgentRun, records_of

_ALL = 10**9


def id_of(session: Any) -> Any:
    """None if the caller gave it no id. One that a server gives it later is new on each try."""
    if (node := CallingNode.find()) is None:
        return None
    unnamed: dict[int, Any] = node.memory.setdefault("sessions with no id", {})
    try:
        return None if id(session) in unnamed else getattr(session, "session_id", None)
    except ValueError:  # as an `OpenAIConversationsSession` raises until it is used
        unnamed[id(session)] = session
        return None


@dataclass
class _Added:
    """What a run has added to its session, together with the failed runs that it took over."""

    start: int  # how many items the session had before
    keys: Counter[Hashable] = field(default_factory=Counter)


class RecordedSession:
    """Only the session's length is recorded, before each read and write.

    So a replay fills a session that lost its items with the process, and leaves alone one that kept them. A run that
    takes a failed one over comes to that one's items again. Until it does, it is not shown them.
    """

    def __init__(self, wrapped: Any, run: AgentRun) -> None:
        self._wrapped: Any = wrapped._wrapped if type(wrapped) is RecordedSession else wrapped
        self._run = run
        self._added: _Added | None = None
        self._ahead: dict[int, Hashable] = {}  # the failed run's items that this one has yet to come to, by index

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # the SDK prepares items by the session's class
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # the SDK has private ways round `get_items` and `add_items`
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    async def get_items(self, limit: int | None = None) -> list[Any]:
        items, length, _ = await self._items()
        items = [item for index, item in enumerate(items[:length]) if index not in self._ahead]
        limit = self._own_limit() if limit is None else limit
        return items if limit is None else items[max(len(items) - limit, 0) :]

    async def add_items(self, items: list[Any]) -> None:
        present, length, is_new = await self._items()
        items = [item for item in items if not self._comes_to(_key(item))]
        if self._added:
            self._added.keys.update(map(_key, items))
        if items and (is_new or len(present) <= length):
            await self._wrapped.add_items(items)

    async def pop_item(self) -> Any:
        return await self._run.step("session pop", "", self._wrapped.pop_item, idempotent=False)

    async def clear_session(self) -> None:
        await self._run.step("session clear", "", self._wrapped.clear_session, idempotent=True)

    def _comes_to(self, key: Hashable) -> bool:
        """Whether the failed run has added this item already."""
        index = next((index for index, each in self._ahead.items() if each == key), None)
        return index is not None and bool(self._ahead.pop(index))

    def _take_over(self, items: list[Any]) -> None:
        """The items are looked for, since the workflow may have removed them before it tried again."""
        kept = records_of(self._run).trail.kept
        if self._added is None:
            self._added = _Added(len(items))
            if earlier := kept.get("session"):
                for index, item in enumerate(items[earlier.start :], earlier.start):
                    if self._added.keys[key := _key(item)] < earlier.keys[key]:
                        self._added.keys[key] += 1
                        self._ahead[index] = key
                self._added.start = min(self._ahead, default=len(items))
        kept["session"] = self._added

    def _own_limit(self) -> int | None:
        return getattr(getattr(self._wrapped, "session_settings", None), "limit", None)

    async def _items(self) -> tuple[list[Any], int, bool]:
        """What the session has now, how many it had at this point of the first try, and whether this is that try."""
        items, is_new = await self._wrapped.get_items(None if self._own_limit() is None else _ALL), False

        async def count() -> int:
            nonlocal is_new
            is_new = True
            return len(items)

        length = await self._run.step("session length", "", count, idempotent=True)
        self._take_over(items[:length])
        return items, length, is_new


def _key(item: Any) -> Hashable:
    """The same for an item as it was added, as a store gives it back, and as a recorded reply has it."""
    if call_id := item.get("call_id"):
        return item.get("type"), call_id
    content = item.get("content") or item.get("summary") or ""
    texts = [content] if isinstance(content, str) else [part.get("text") or "" for part in content]
    return item.get("role") or item.get("type"), "".join(texts)
