"""Shortens the parts of a long run for a terminal. A short run is printed whole."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from perdure_checkpoint.codec import Json

from ..display import counted, json_text

T = TypeVar("T")

_LINES, _WIDTH = 40, 120  # what one field may fill
_ROWS = 10
_MESSAGES, _LINES_OF_A_MESSAGE = 10, 5
_DEEPEST = 3


class Summary:
    """With `everything` it shortens nothing. With `last` it keeps so many messages, whole."""

    def __init__(self, *, everything: bool = False, last: int | None = None) -> None:
        self._everything, self._last = everything, last
        self.has_left_out = False

    def text(self, text: str, *, lines: int = _LINES) -> str:
        """Its beginning and its end."""
        if self._fits(text, lines):
            return text
        self.has_left_out, half = True, max(lines // 2, 1)
        start = "\n".join(text[: half * _WIDTH].split("\n")[:half])
        end = "\n".join(text[-half * _WIDTH :].split("\n")[-half:])
        return f"{start}\n[{counted(len(text) - len(start) - len(end), 'character')} left out]\n{end}"

    def data(self, data: Json) -> str:
        """As JSON. If that is long, each field has a share of the room, so that a big one hides no other."""
        if self._fits(whole := json_text(data, indent=2), _LINES):
            return whole
        self.has_left_out = True
        return self.text(json_text(_shrunk(data, 0), indent=2), lines=2 * _LINES)

    def messages(self, messages: Sequence[list[str]]) -> str:
        """The first and the last few. Each is given as its text and its calls."""
        whole = ["\n".join(parts) for parts in messages]
        if not self._last and self._fits(text := "\n".join(whole), _LINES):
            return text
        shown = whole if self._last else [self.text(each, lines=_LINES_OF_A_MESSAGE) for each in whole]
        first, last = (0, self._last) if self._last else (1, _MESSAGES)
        if (skipped := len(shown) - first - last) > 0:
            self.has_left_out = True
            shown[first:-last] = [f"[{counted(skipped, 'message')} left out; --last N prints more]"]
        return "\n".join(shown)

    def rows(self, lines: Sequence[str]) -> str:
        """The last few."""
        if self._everything or len(lines) <= _ROWS:
            return "\n".join(lines)
        self.has_left_out = True
        return "\n".join([f"[{len(lines) - _ROWS:,} more left out]", *lines[-_ROWS:]])

    def first(self, items: Sequence[T]) -> Sequence[T]:
        self.has_left_out |= not self._everything and len(items) > _ROWS
        return items if self._everything else items[:_ROWS]

    def fields(self, fields: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        """The first few of each label."""
        fields = list(fields)
        totals, seen = Counter(label for label, _ in fields), Counter[str]()
        for label, line in fields:
            seen[label] += 1
            if self._everything or seen[label] <= _ROWS:
                yield label, self.text(line, lines=_ROWS * 2)
            elif seen[label] == totals[label]:
                self.has_left_out = True
                yield label, f"[{totals[label] - _ROWS:,} more left out]"

    def _fits(self, text: str, lines: int) -> bool:
        return self._everything or (text.count("\n") < lines and len(text) <= lines * _WIDTH)


def _shrunk(data: Json, depth: int) -> Json:
    """A list keeps its last items, which are usually its newest."""
    if isinstance(data, str):
        return data if len(data) <= _WIDTH else f"{data[:_WIDTH]}… [{counted(len(data), 'character')}]"
    if not isinstance(data, dict | list) or not data:
        return data
    if depth == _DEEPEST:
        return f"[{counted(len(data), 'item')}]"
    if isinstance(data, list):
        return [f"[{len(data) - 3:,} more]"] * (len(data) > 3) + [_shrunk(item, depth + 1) for item in data[-3:]]
    most = 8 if depth else len(data)
    kept = {name: _shrunk(data[name], depth + 1) for name in list(data)[:most]}
    return kept | ({"…": f"[{len(data) - most:,} more]"} if len(data) > most else {})
