"""What becomes of `deps`: its secrets stay out of a recording, and a replay that is given none has a stand-in."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from perdure_checkpoint.codec import can_take_apart
from perdure_graph.errors import GraphError
from perdure_graph.redaction import HIDDEN, Secrets, names_a_credential


class AbsentDeps:
    """Stands for `deps` and each of its parts, which is enough for code that only hands them to steps."""

    __slots__ = ("__dict__", "_path")

    def __init__(self, path: str = "ctx.deps") -> None:
        self._path = path

    def __getattr__(self, name: str) -> "AbsentDeps":
        if name.startswith("_"):  # code that inspects an object must not take it for a wrapper or a coroutine
            raise AttributeError(name)
        return self._part(name, f".{name}")

    def __getitem__(self, key: object) -> "AbsentDeps":
        return self._part(repr(key), f"[{key!r}]")

    def __call__(self, *_: Any, **__: Any) -> "AbsentDeps":
        return AbsentDeps(f"{self._path}(...)")

    def __repr__(self) -> str:
        return f"<{self._path}>"

    def _part(self, name: str, written: str) -> "AbsentDeps":
        # Kept as an attribute, which is how the engine knows that an argument comes from `deps`.
        part: AbsentDeps = vars(self).setdefault(name, AbsentDeps(self._path + written))
        return part

    def _refuse(self, *_: Any) -> NoReturn:
        raise GraphError(f"The code uses {self._path} outside a step, and a recording has no deps. Pass deps=.")

    __str__ = __format__ = __iter__ = __contains__ = __await__ = __int__ = __float__ = __index__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = _refuse


def hider(secrets: Secrets, texts: list[str]) -> Callable[[str], str] | None:
    """A function that hides the credentials of `deps` which are in these texts, if there are any."""
    search = secrets.search(texts, None)
    found = sorted((text for text in search.sources if search.without_credentials(text) != text), key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in found:
            text = text.replace(secret, HIDDEN)
        return text

    return hide if found else None


def is_credential(part: AbsentDeps) -> bool:
    """By its name, which is all that there is to go by."""
    return names_a_credential(re.findall(r"\w+", repr(part))[-1])


def texts_of(deps: Any, depth: int = 2) -> Iterator[str | bytes]:
    """Those near the top, which a node may hand to a step."""
    if isinstance(deps, str | bytes):
        yield from [deps] if len(deps) > 1 else ()
    elif depth:
        for part in list((deps if isinstance(deps, Mapping) else getattr(deps, "__dict__", {})).values()):
            yield from texts_of(part, depth - 1)


def leaves(value: Any, depth: int = 6) -> Iterator[Any]:
    """The values inside containers, and inside the objects that a fingerprint covers."""
    inner = getattr(value, "__dict__", value) if can_take_apart(type(value)) else value
    if depth and isinstance(inner, Mapping | list | tuple | set | frozenset):
        for item in list(inner.values() if isinstance(inner, Mapping) else inner):
            yield from leaves(item, depth - 1)
    else:
        yield value
