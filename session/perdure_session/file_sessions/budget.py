"""The end of a conversation that fits a budget of tokens."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from ..atomic import StrPath
from ..message import AnyMessage, Message
from .messages import read_messages

_SUMMARY = "[COMPACTION SUMMARY]"
_PLANS = ("## Active Plan (preserved across compression)", "## Active Session Tasks")

# The Script property of Unicode 18, which the standard library does not offer. Shared marks such as ー are in none.
_HAN = (
    "\u2e80-\u2e99\u2e9b-\u2ef3\u2f00-\u2fd5\u3005\u3007\u3021-\u3029\u3038-\u303b\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufa6d\ufa70-\ufad9\U00016fe2-\U00016fe3\U00016ff0-\U00016ff6\U00020000-\U0002a6df\U0002a700-\U0002b81e"
    "\U0002b820-\U0002cead\U0002ceb0-\U0002ebe0\U0002ebf0-\U0002ee5d\U0002f800-\U0002fa1d\U00030000-\U0003134a"
    "\U00031350-\U00033479"
)
_HANGUL = (
    "\u1100-\u11ff\u302e-\u302f\u3131-\u318e\u3200-\u321e\u3260-\u327e\ua960-\ua97c\uac00-\ud7a3\ud7b0-\ud7c6"
    "\ud7cb-\ud7fb\uffa0-\uffbe\uffc2-\uffc7\uffca-\uffcf\uffd2-\uffd7\uffda-\uffdc"
)
_HIRAGANA = "\u3041-\u3096\u309d-\u309f\U0001b001-\U0001b11f\U0001b123\U0001b132\U0001b150-\U0001b152\U0001f200"
_KATAKANA = (
    "\u30a1-\u30fa\u30fd-\u30ff\u31f0-\u31ff\u32d0-\u32fe\u3300-\u3357\uff66-\uff6f\uff71-\uff9d"
    "\U0001aff0-\U0001aff3\U0001aff5-\U0001affb\U0001affd-\U0001affe\U0001b000\U0001b120-\U0001b122"
    "\U0001b124-\U0001b128\U0001b155\U0001b164-\U0001b168"
)
# Left for `re` to compile on first use, which takes milliseconds.
_DENSE = f"[{_HAN}{_HANGUL}{_HIRAGANA}{_KATAKANA}]+"


class HistorySnapshot(NamedTuple):
    """`tokens` can exceed the budget, because a summary and its plans are kept whatever they cost."""

    messages: list[Message]
    tokens: int
    compaction_used: bool


def estimate_message_token_cost(message: AnyMessage) -> int:
    """A rough cost of the content: a token for four characters, where Chinese, Japanese and Korean ones count six."""
    text = message.content
    dense = 0 if text.isascii() else sum(map(len, re.findall(_DENSE, text)))
    return max(1, (len(text) + 5 * dense) // 4)


def load_history_snapshot(path: StrPath, max_tokens: int) -> HistorySnapshot:
    """The newest messages that fit, oldest first, starting from the last compaction summary if there is one."""
    messages = read_messages(path)
    start = _window_start(messages, max_tokens)
    if start == len(messages):
        return HistorySnapshot([], 0, False)
    summary = next((at for at in reversed(range(len(messages))) if _system_says(messages[at], _SUMMARY)), None)
    if summary is None:
        kept = messages[start:]
    elif summary >= start:
        kept = messages[summary:]
    else:
        plans = takewhile(lambda message: _system_says(message, *_PLANS), messages[summary + 1 : start])
        kept = [messages[summary], *plans, *messages[start:]]
    return HistorySnapshot(kept, sum(map(estimate_message_token_cost, kept)), summary is not None)


def load_history(path: StrPath, max_tokens: int) -> list[Message]:
    """The messages of `load_history_snapshot`."""
    return load_history_snapshot(path, max_tokens).messages


def _window_start(messages: Sequence[Message], budget: int) -> int:
    for at in reversed(range(len(messages))):
        budget -= estimate_message_token_cost(messages[at])
        if budget < 0:
            return at + 1
    return 0


def _system_says(message: Message, *marks: str) -> bool:
    return message.role == "system" and any(mark in message.content for mark in marks)
