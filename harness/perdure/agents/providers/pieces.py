"""Joins the parts of a Chat Completions message that servers stream in pieces, beyond OpenAI's own format.

A signature covers the whole of a block of reasoning, so the block must go back as one, as if it had not been streamed.
"""

from collections.abc import Iterator
from typing import Any

from ..conversation import Delta
from .wire import Json

# The fields whose pieces add up. Any other, such as an id, is repeated or given once.
_TEXTS = {"text", "thinking", "summary", "content", "reasoning", "reasoning_content", "reasoning_text"}
# The blocks that come in pieces. Any other, such as an encrypted one, comes whole.
_STREAMED = {"text", "thinking", "reasoning", "summary_text", "reasoning.text", "reasoning.summary"}
_OPENS, _CLOSES = "<think>", "</think>"


def add_piece(whole: Json, piece: Json) -> None:
    """Add a piece to what has come so far."""
    for key, value in piece.items():
        known = whole.get(key)
        if isinstance(value, list) and isinstance(known or [], list):
            blocks = whole[key] = known or []
            for block in value:
                add_block(blocks, block)
        elif not known:
            whole[key] = known if value is None else value
        elif isinstance(known, dict) and isinstance(value, dict):
            add_piece(known, value)
        elif key in _TEXTS and value:
            if not (piece.get("signature") and value == known):  # LiteLLM repeats the whole text beside its signature
                whole[key] = known + value
        elif value:
            whole[key] = value


def add_block(blocks: list[Any], block: Any) -> None:
    """Add a block to a list, as the rest of the last one if it is that."""
    if blocks and isinstance(block, dict) and isinstance(blocks[-1], dict) and _continues(blocks[-1], block):
        add_piece(blocks[-1], block)
    else:
        blocks.append(block)


def text_in(value: Any) -> str:
    """The readable text in a block or a list of them, at any depth."""
    if isinstance(value, list):
        return "".join(map(text_in, value))
    if isinstance(value, dict):
        return "".join(text_in(part) for key, part in value.items() if key in _TEXTS)
    return value if isinstance(value, str) else ""


def answer_in(text: str) -> str:
    """A reply without the thinking that open models write at its start, where their server does not set it apart."""
    _, closes, answer = text.partition(_CLOSES)
    return answer.lstrip() if closes and text.lstrip().startswith(_OPENS) else text


class InlineThinking:
    """Divides a reply's pieces as `answer_in` divides the whole. It holds back what may be half of a tag."""

    def __init__(self) -> None:
        self._held, self._place = "", "start"

    def feed(self, text: str) -> Iterator[Delta]:
        if self._place == "answer":
            yield Delta(text)
            return
        self._held += text
        if self._place == "start":
            if self._held.lstrip().startswith(_OPENS):
                self._held, self._place = self._held.lstrip().removeprefix(_OPENS), "thinking"
            elif not _OPENS.startswith(self._held.lstrip()):
                self._place = "answer"
        if self._place == "thinking":
            thought, closes, rest = self._held.partition(_CLOSES)
            shown = len(thought) if closes else max(len(thought) - len(_CLOSES), 0)
            self._held, self._place = (rest, "between") if closes else (thought[shown:], "thinking")
            yield Delta(thought[:shown], kind="thinking")
        if self._place == "between" and self._held.strip():
            self._held, self._place = self._held.lstrip(), "answer"
        if self._place == "answer":
            yield Delta(self._held)

    def rest(self, whole: str) -> Delta:
        """At the reply's end: all of it, if it never began to think or never stopped."""
        return Delta(whole if self._place in ("start", "thinking") else "")


def _continues(last: Json, piece: Json) -> bool:
    """An index alone does not tell, since OpenRouter gives the same one to blocks that follow each other."""
    if last.get("type") not in _STREAMED or piece.get("type", last["type"]) != last["type"]:
        return False
    if last.get("signature") and text_in(piece):  # a signature ends its block
        return False
    named = (key for key in ("index", "id", "signature") if {last.get(key), piece.get(key)}.isdisjoint((None, "")))
    return all(last[key] == piece[key] for key in named)
