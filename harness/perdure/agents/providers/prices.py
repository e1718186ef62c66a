"""What a reply cost. An unknown price is None, never zero."""

import math
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field

from perdure_checkpoint.errors import InvalidInput


@dataclass(frozen=True)
class TokenCounts:
    """A reply's tokens. `input` includes those read from and written to the cache. `tier` selects among list prices."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    tier: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for count in (self.input, self.output, self.cache_read, self.cache_write, self.cache_write_1h):
            if not (isinstance(count, int | float) and 0 <= count < 2**53 and count == int(count)):
                raise ValueError(f"{count!r:.60} is not a number of tokens")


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


def listed_cost(model: str, counts: TokenCounts, url: str, provider: str | None) -> float | None:
    """The list price of whoever serves `url`, or else that of `provider`, to whom a gateway is taken to forward."""
    from genai_prices import Usage, calc_price

    usage = Usage(
        input_tokens=counts.input,
        output_tokens=counts.output,
        cache_read_tokens=counts.cache_read,
        cache_write_tokens=counts.cache_write,
        cache_write_1h_tokens=counts.cache_write_1h,
    )
    # ValueError is for counts that contradict each other, which must not lose a reply that was paid for.
    with suppress(LookupError, ValueError):
        return float(calc_price(usage, model, provider_api_url=url, price_context=counts.tier).total_price)
    if provider:
        with suppress(LookupError, ValueError):
            return float(calc_price(usage, model, provider_id=provider, price_context=counts.tier).total_price)
    return None
