"""Takes the secrets out of an exception's encoded values, and puts them back for the node.

`{"$": "hidden", "v": pieces}` is a text, and "hidden bytes" is bytes read as Latin-1. Every second piece is a
reference to a secret, and the others are as they were.
"""

import base64
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from perdure_checkpoint.codec import Codec, Json
from perdure_checkpoint.errors import CorruptJournal

from ..errors import ReplayMismatch
from .secrets import HIDDEN, Search, Secrets, texts_in


class Withheld:
    """Stands for a value with a secret that this process cannot restore. It can be printed, but not compared."""

    def __init__(self, shown: str) -> None:
        self._shown = shown

    def __str__(self) -> str:
        return WithheldText(self._shown)

    def __repr__(self) -> str:
        return repr(self._shown)

    def __format__(self, spec: str) -> str:
        return format(self._shown, spec)

    def __contains__(self, part: object) -> bool:
        return (isinstance(part, str) and part in self._shown) or self._refuse()

    def __getattribute__(self, name: str) -> Any:
        # Whatever prints a text may need to encode it, or to break it into lines.
        return super().__getattribute__(name) if name[0] == "_" or name in ("encode", "splitlines") else self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise ReplayMismatch(
            f"A step's exception held {self._shown!r:.200}. Its hidden part was not stored, and deps does not have it "
            "where it was, so the node cannot decide by it. Restore that part of deps and resume, or catch the "
            "exception inside the step and return what the node needs."
        )

    __eq__ = __ne__ = __hash__ = __lt__ = __gt__ = __le__ = __ge__ = __iter__ = _refuse


class WithheldText(Withheld, str):
    """What `str()` gives of such a value, or of an exception whose message has one."""

    def __init__(self, _: object) -> None:
        self._shown = self[:]  # `str(error)` calls this once more, with the error


def searchable(data: Json) -> Iterator[str]:
    """The text in an encoded value, and in its bytes."""
    if isinstance(data, dict) and data.get("$") == "bytes":
        yield base64.b64decode(data["v"]).decode("latin-1")
    elif isinstance(data, dict | list):
        for part in (*data, *data.values()) if isinstance(data, dict) else data:
            yield from searchable(part)
    else:
        yield from texts_in(data)


def take_out(data: Json, secrets: Secrets, search: Search) -> Json:
    def text(whole: str, tag: str, otherwise: Json) -> Json:
        pieces = search.pieces(whole)
        pieces[1::2] = [secrets.reference(secret, search.sources.get(secret)) for secret in pieces[1::2]]
        return {"$": tag, "v": pieces} if len(pieces) > 1 else otherwise

    def value(item: Json) -> Json:
        if isinstance(item, str):
            return text(item, "hidden", item)
        if isinstance(item, list):
            return list(map(value, item))
        if not isinstance(item, dict):
            return item
        if item.get("$") == "bytes":
            return text(next(searchable(item)), "hidden bytes", item)
        if "$" in item or "@" in item:
            return {key: part if key in ("$", "@") else value(part) for key, part in item.items()}
        pairs = [(value(key), value(part)) for key, part in item.items()]
        if all(isinstance(key, str) for key, _ in pairs):
            return dict(pairs)
        return {"$": "dict", "v": [each for pair in pairs for each in pair]}

    return value(data)


def put_back(codec: Codec, data: Json, resolve: Callable[[str], str | None]) -> Any:
    """Reverse `take_out`. Each part whose secret cannot be found becomes a `Withheld`."""
    withheld = []

    def value(item: Json) -> Any:
        if isinstance(item, list):
            return list(map(value, item))
        if not isinstance(item, dict):
            return item
        if item.get("$") not in ("hidden", "hidden bytes"):
            return {key: value(part) for key, part in item.items()}
        pieces = list(item["v"])
        pieces[1::2] = map(resolve, pieces[1::2])
        if None in pieces:
            withheld.append(Withheld(HIDDEN.join(pieces[::2])))
            return withheld[-1]
        return "".join(pieces) if item["$"] == "hidden" else "".join(pieces).encode("latin-1")

    try:
        return codec.decode_plainly(value(data))
    except (CorruptJournal, ReplayMismatch):  # it is the key of a dict, say, or the text of a path
        if not withheld:
            raise
        return Withheld(HIDDEN)
