"""What a model remembers from one thread to another, in the store."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.calls import current_step
from perdure_graph.errors import GraphError

from ..agents import tool
from ..context import Context
from ..store import AsyncStore, Batch, Item, VersionConflict

_Namespace: TypeAlias = tuple[str, ...]
_Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=200)]

# A write leaves its step's key here in the same commit, so that a try after a crash does not undo a later write.
# It never expires, since a run may be recovered at any time.
_RECEIPTS = ("perdure", "memory receipts")
_MOST_RECALLED = 20


class Memory:
    """A toolset with `remember`, `recall` and `forget`, which keep items `{"text": ...}` in one namespace of the store.

    `namespace` is a tuple, or a function of `ctx` such as `lambda ctx: ("memories", ctx.labels["user"])`. `recall`
    searches by meaning if the store has embeddings, and otherwise by words.
    """

    def __init__(self, namespace: _Namespace | Callable[[Context], _Namespace | Awaitable[_Namespace]]) -> None:
        self._namespace = namespace if callable(namespace) else _checked(namespace)
        self._tools = [tool(method, idempotent=True) for method in (self.remember, self.recall, self.forget)]

    async def list_tools(self) -> Sequence[Callable[..., Any]]:
        return self._tools

    async def remember(self, ctx: Context, name: _Name, text: str) -> str:
        """Remember something for later conversations.

        Args:
            name: A few words that say what it is about. A memory of the same name is replaced.
            text: What to remember, so that it can be understood by itself.
        """
        await _write_once(ctx.store, Batch().put(await self._namespace_for(ctx), name, {"text": text}))
        return "Remembered."

    async def recall(self, ctx: Context, query: str = "") -> dict[str, Any] | str:
        """Look up what you have remembered, and get each memory with its name.

        Args:
            query: What to look for. Without it, you get the latest memories.
        """
        namespace = await self._namespace_for(ctx)
        found = (query and await _by_meaning(ctx.store, namespace, query)) or await _by_words(
            ctx.store, namespace, query
        )
        return {item.key: _text_of(item) for item in found[:_MOST_RECALLED]} or "Nothing was found."

    async def forget(self, ctx: Context, name: _Name) -> str:
        """Forget the memory of this name."""
        namespace = await self._namespace_for(ctx)
        existed = await _write_once(ctx.store, Batch().delete(namespace, name))
        return "Forgotten." if existed else "There is no memory of that name."

    async def _namespace_for(self, ctx: Context) -> _Namespace:
        given = self._namespace(ctx) if callable(self._namespace) else self._namespace
        return _checked(await given if inspect.isawaitable(given) else given)


def _checked(namespace: object) -> _Namespace:
    """An empty part is most likely a user's name that is missing, which all such users would share."""
    if not (isinstance(namespace, tuple) and namespace and all(isinstance(part, str) and part for part in namespace)):
        raise GraphError(
            f"The namespace of a Memory is a tuple of texts, none of them empty, not {namespace!r:.80}. "
            'Give one such as ("memories", "ada").'
        )
    return namespace


async def _write_once(store: AsyncStore, write: Batch) -> object:
    """The result of a batch's one write, or True if an earlier try of this step has made it."""
    try:
        return (await store.apply(write.put(_RECEIPTS, current_step().key, True, if_version=0)))[0]
    except VersionConflict:
        return True


async def _by_meaning(store: AsyncStore, namespace: _Namespace, query: str) -> list[Item]:
    """A search covers the namespaces under this one too, which may be other users'."""
    with suppress(InvalidInput):  # the store has no embeddings
        found = await store.search(namespace, query=query, limit=10 * _MOST_RECALLED, plain=True)
        return [item for item in found if item.namespace == namespace]
    return []


async def _by_words(store: AsyncStore, namespace: _Namespace, query: str) -> list[Item]:
    """Those with the most of the query's words first, and then the latest."""
    items = (await store.items(namespace, await store.keys(namespace), plain=True)).values()
    words = set(re.findall(r"\w+", query.casefold()))
    scored = [(sum(map(f"{item.key} {_text_of(item)}".casefold().__contains__, words)), item) for item in items]
    scored.sort(key=lambda each: (each[0], each[1].updated_at), reverse=True)
    return [item for score, item in scored if score or not words]


def _text_of(item: Item) -> Any:
    return item.value["text"] if isinstance(item.value, dict) and item.value.keys() == {"text"} else item.value
