"""Turns values into vectors with the user's function, and keeps the stored vectors complete."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, SupportsFloat, TypeAlias

from perdure_checkpoint.codec import Json
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import ItemRow, StoreBackend, StoreWriter, Vector

from .arguments import shown
from .items import data_of
from .untyped import FieldPath, as_json, field, steps_of

Embed: TypeAlias = Callable[[list[str]], Iterable[Iterable[SupportsFloat]]]

MAX_DIMENSIONS = 8192
_TEXTS_PER_CALL = 64


@dataclass(frozen=True)
class Embeddings:
    """How a store searches by meaning.

    `embed` takes a list of texts and returns a vector for each. `fields` names the parts of a value whose text is
    embedded; by default, all of it is. `model` is any name: the store remembers it, so that a change to another model
    is caught even when its vectors have the same size. `embed_query` is for models that treat questions differently.
    """

    embed: Embed
    _: KW_ONLY
    fields: Sequence[FieldPath] | None = None
    model: str | None = None
    embed_query: Embed | None = None

    def __post_init__(self) -> None:
        for function in (self.embed, self.embed_query or self.embed):
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise InvalidInput(
                    f"Embeddings takes a plain function from a list of texts to their vectors, not {shown(function)}. "
                    "Use a blocking client: async code calls it on a thread."
                )
        if self.fields is not None and not (isinstance(self.fields, list | tuple) and self.fields):
            raise InvalidInput(f"fields is a list of fields, like ['title', 'body'], not {shown(self.fields)}.")
        for path in self.fields or ():
            steps_of(path)
        if not isinstance(self.model, str | None):
            raise InvalidInput(f"model is the model's name as a string, not {shown(self.model)}.")


class Index:
    """A store's vectors. The user's function is never called while the database is locked."""

    def __init__(self, embeddings: Embeddings, backend: StoreBackend) -> None:
        if not isinstance(embeddings, Embeddings):
            raise InvalidInput(f"embeddings takes Embeddings(your_function), not {shown(embeddings)}.")
        backend.require_vectors()
        self._embeddings = embeddings
        self._backend = backend
        self._fields = [steps_of(path) for path in embeddings.fields or [()]]

    def vectors(self, values: Iterable[Json]) -> list[Vector | None]:
        """A vector for each encoded value that has text."""
        texts = [self._text(data) for data in values]
        distinct = list(dict.fromkeys(filter(None, texts)))
        vectors: dict[str, Vector] = {}
        for start in range(0, len(distinct), _TEXTS_PER_CALL):
            some = distinct[start : start + _TEXTS_PER_CALL]
            vectors.update(zip(some, self._call(self._embeddings.embed, some), strict=True))
        return [vectors.get(text) for text in texts]

    def query(self, text: str) -> Vector:
        if not isinstance(text, str) or not text.strip():
            raise InvalidInput(f"query is the text to search for, not {shown(text)}. Leave it out to list items.")
        return self._call(self._embeddings.embed_query or self._embeddings.embed, [as_json(text)])[0]

    def catch_up(self, prefix: bytes, now: float) -> int:
        """Embed the items that were written without embeddings, and count them."""
        count, after = 0, None
        while rows := self._backend.scan(
            prefix, now, self._has_text, after=after, limit=_TEXTS_PER_CALL, without_vector=True
        ):
            vectors = self.vectors(map(data_of, rows))
            self._backend.write([row.address for row in rows], partial(_set_vectors, rows, vectors))
            count, after = count + len(rows), rows[-1].address
        return count

    def rebuild(self, now: float) -> int:
        # The trial tells the new size, and shows that the function works before the old vectors go.
        space = self._call(self._embeddings.embed, ["A trial."])[0].space
        self._backend.write((), lambda writer: writer.reset_vectors(space))
        return self.catch_up(b"", now)

    def _has_text(self, row: ItemRow) -> bool:
        return bool(self._text(data_of(row)))

    def _text(self, data: Json) -> str:
        return "\n".join(text for steps in self._fields for text in _strings(field(data, steps))).strip()

    def _call(self, function: Embed, texts: list[str]) -> list[Vector]:
        answer = function(list(texts))
        try:
            vectors = [[float(number) for number in vector] for vector in answer]
        except (TypeError, ValueError) as error:
            raise InvalidInput(
                f"The embedding function returned {shown(answer)}. It must return a list of numbers for each text."
            ) from error
        if len(vectors) != len(texts):
            raise InvalidInput(
                f"The embedding function returned {len(vectors)} vectors for {len(texts)} texts. Return one for each."
            )
        sizes = sorted({len(vector) for vector in vectors})
        if len(sizes) > 1 or not 0 < sizes[0] <= MAX_DIMENSIONS:
            raise InvalidInput(
                f"The embedding function returned vectors of size {' and '.join(map(str, sizes))}. "
                f"All must have one size, from 1 to {MAX_DIMENSIONS}."
            )
        space = json.dumps({"size": sizes[0], "model": self._embeddings.model, "fields": self._fields})
        return [Vector(space, _unit(vector)) for vector in vectors]


def _set_vectors(rows: list[ItemRow], vectors: list[Vector | None], writer: StoreWriter) -> None:
    for row, vector in zip(rows, vectors, strict=True):
        if vector:
            writer.set_vector(row.address, row.version, vector)


def _unit(vector: list[float]) -> list[float]:
    """Only the direction counts, and at length 1 no number is too large or small for 32 bits."""
    length = math.hypot(*vector)
    if not math.isfinite(length):
        raise InvalidInput("The embedding function returned NaN or infinity. Every number must be finite.")
    return [number / length for number in vector] if length else vector


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield as_json(value)  # which escapes the lone surrogates that tokenizers refuse
    elif isinstance(value, set | frozenset):
        yield from sorted(text for item in value for text in _strings(item))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
