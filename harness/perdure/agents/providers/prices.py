"""What a reply cost. An unknown price is None, never zero."""

import math
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from itertools import product
from typing import Any

from perdure_checkpoint.errors import InvalidInput

from .usage import TokenCounts


@dataclass(frozen=True)
class Price:
    """A model's price, in US dollars for a million tokens. The prompt cache costs as `input` does, unless given."""

    input: float
    output: float
    _: KW_ONLY
    cached_input: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and name.startswith("cache"):
                continue
            if not is_amount(value):
                raise InvalidInput(f"Price({name}={value!r}) must be a number of dollars from 0 up.")


def is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def own_cost(price: Price, counts: TokenCounts) -> float:
    parts = [
        (max(counts.input - counts.cache_read - counts.cache_write, 0), price.input),
        (counts.cache_read, price.cached_input),
        (counts.cache_write, price.cache_write),
        (counts.output, price.output),
    ]
    return sum(tokens * (price.input if rate is None else rate) for tokens, rate in parts) / 1e6


def listed_cost(model: str, counts: TokenCounts, tier: dict[str, str], url: str, provider: str | None) -> float | None:
    """The list price of whoever serves `url`, or else that of `provider`, to whom a gateway is taken to forward."""
    from genai_prices import Usage, calc_price

    totals = {
        "input_tokens": counts.input,
        "output_tokens": counts.output,
        "cache_read_tokens": counts.cache_read,
        "cache_write_tokens": counts.cache_write,
    }
    sellers: list[dict[str, Any]] = [{"provider_api_url": url}, *([{"provider_id": provider}] if provider else [])]
    # ValueError is for counts that contradict each other, which must not lose a reply that was paid for.
    for seller, details in product(sellers, (counts.details, {})):
        with suppress(LookupError, ValueError):
            return float(calc_price(Usage(**totals, **details), model, price_context=tier, **seller).total_price)
    return None
