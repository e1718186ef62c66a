"""Reads the tokens of a reply from the usage that its server reported."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

# What genai-prices' extractors do not read: other servers' names for the tokens of the prompt cache.
_CACHE_NAMES = {
    "cache_read_tokens": ("cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens"),
    "cache_write_tokens": ("cache_creation_input_tokens",),
}
# Anthropic lists these steps of a reply under `iterations`, and bills them on top of the reply's own counts.
_BILLED_APART = ("compaction", "advisor_message")


class UsageFormat(NamedTuple):
    """How an API reports usage. `provider` and the two flavors are genai-prices' names for its extractors."""

    provider: str
    flavor: str
    flavor_elsewhere: str
    required: tuple[str, str]


@dataclass(frozen=True)
class TokenCounts:
    """Tokens that are billed together. `input` includes those read from and written to the cache.

    `details` has finer counts, such as of audio, under genai-prices' names. `model` is set if it is not the reply's.
    """

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    model: str | None = None


def counts_in(usage: dict[str, Any], api: UsageFormat, url: str) -> list[TokenCounts]:
    """The reply's own counts, and then those of any steps that are billed apart. A count that is missing is zero."""
    steps = [step for step in usage.get("iterations") or () if step.get("type") in _BILLED_APART]
    return [_counts(usage, api, url), *(replace(_counts(step, api, url), model=step.get("model")) for step in steps)]


def _counts(usage: dict[str, Any], api: UsageFormat, url: str) -> TokenCounts:
    from genai_prices import extract_usage

    reply = {"usage": usage | {key: usage.get(key) or 0 for key in api.required}}
    found = {name: usage[key] for name, keys in _CACHE_NAMES.items() for key in keys if usage.get(key)}
    found |= _given(extract_usage(reply, provider_id=api.provider, api_flavor=api.flavor).usage)
    with suppress(LookupError, ValueError):  # a host that it does not know, or not with this API
        found |= _given(extract_usage(reply, provider_api_url=url, api_flavor=api.flavor_elsewhere).usage)
    taken, given, read, written = (
        _whole_number(found.pop(f"{name}_tokens", 0)) for name in ("input", "output", "cache_read", "cache_write")
    )
    # Some servers count a part only in the total: Gemini its thinking, and gateways to Claude the cache.
    rest = _whole_number(usage.get("total_tokens") or 0) - taken - given
    if rest > 0 and rest == read + written:
        taken += rest
    elif rest > 0 and taken:
        given += rest
    return TokenCounts(taken, given, read, written, found)


def _given(usage: object) -> dict[str, Any]:
    return {name: count for name, count in vars(usage).items() if count}


def _whole_number(count: Any) -> int:
    if not (isinstance(count, int | float) and 0 <= count < 2**53 and count == int(count)):
        raise ValueError(f"{count!r:.60} is not a number of tokens")
    return int(count)
