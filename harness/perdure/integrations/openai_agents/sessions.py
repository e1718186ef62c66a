"""Keeps a replay from adding a run's items to the SDK's `Session` again, or reading them as earlier ones."""

from typing import Any

from ..runs import AgentRun

_ALL = 10**9


class RecordedSession:
    """Only the session's length is recorded, before each read and write.

    So a replay fills a session that lost its items with the process, and leaves alone one that kept them.
    """

    def __init__(self, wrapped: Any, run: AgentRun) -> None:
        self._wrapped: Any = wrapped._wrapped if type(wrapped) is RecordedSession else wrapped
        self._run = run

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # the SDK prepares items by the session's class
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # the SDK has private ways round `get_items` and `add_items`
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    async def get_items(self, limit: int | None = None) -> list[Any]:
        items, length, _ = await self._items()
        limit = self._own_limit() if limit is None else limit
        return items[:length] if limit is None else items[max(length - limit, 0) : length]

    async def add_items(self, items: list[Any]) -> None:
        present, length, is_new = await self._items()
        if is_new or len(present) <= length:
            await self._wrapped.add_items(items)

    async def pop_item(self) -> Any:
        return await self._run.step("session pop", "", self._wrapped.pop_item, idempotent=False)

    async def clear_session(self) -> None:
        await self._run.step("session clear", "", self._wrapped.clear_session, idempotent=True)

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
        return items, length, is_new
