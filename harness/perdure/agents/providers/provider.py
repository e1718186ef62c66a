"""All that the providers' models share: settings, streaming, retries, the rate limit and pricing."""

import asyncio
import json
import logging
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.definition import Retry, retry_at
from perdure_graph.redaction import scrubbed

from ..conversation import (
    FAILED_ATTEMPTS,
    ContextOverflow,
    Delta,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    RawBlocks,
    TokenUsage,
    ToolCall,
    request_tokens,
    text_tokens,
)
from .calls import without_repeats
from .endpoint import Endpoint, Vendor
from .failures import Failure, from_sdk, reading_events
from .prices import Price, is_amount, listed_cost, own_cost
from .rate_limit import RateLimit
from .rejections import Change, changed, changes_for
from .usage import TokenCounts, UsageFormat, counts_in
from .wire import Json, RawReply, Reader, well_formed

log = logging.getLogger("perdure")

# Seconds, as in the SDKs. If a server asks for more, a fallback or a later resume is better than a run that waits.
_LONGEST_WAIT = 120.0
_RETRY = Retry(attempts=4)
_RESERVED = {"model", "messages", "input", "system", "instructions", "tools", "stream", "n"}


class ProviderModel(ABC):
    """A subclass writes one API's requests and reads its streams."""

    _prefix: ClassVar[str]
    _vendor: ClassVar[Vendor]
    _list_prices: ClassVar[str | None]  # whose prices apply at a host that genai-prices does not know
    _usage_format: ClassVar[UsageFormat]

    def __init__(
        self,
        name: str,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        settings: Mapping[str, Any] | None = None,
        cache: bool = True,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        timeout: float = 600.0,
        retry: Retry | None = _RETRY,
        rate_limit: RateLimit | None = None,
        price: Price | None = None,
    ) -> None:
        """Nothing is imported or sent until the model is checked or called.

        `settings` are more fields for the request's body, in the API's own names. `cache` marks the prompt for
        Anthropic's cache. `base_url` and `api_key` default to the environment's; `client` is your own SDK client, or a
        function that makes one. `timeout` is the seconds of silence after which an attempt fails.
        """
        self._require(isinstance(name, str) and name.strip(), "name", "the provider's name for the model")
        self._require(max_tokens is None or (type(max_tokens) is int and max_tokens > 0), "max_tokens", "1 or more")
        self._require(temperature is None or is_amount(temperature), "temperature", "a number from 0 up")
        self._require(is_amount(timeout) and timeout, "timeout", "a number of seconds above 0")
        self._require(isinstance(base_url, str | None), "base_url", "text")
        self._require(isinstance(api_key, str | None), "api_key", "text")
        self._require(isinstance(retry, Retry | None), "retry", "a Retry, or None for one attempt")
        self._require(isinstance(rate_limit, RateLimit | None), "rate_limit", "a RateLimit")
        self._require(isinstance(price, Price | None), "price", "a Price")
        self._require(_is_json_object(settings or {}), "settings", "a dict of plain JSON")
        if taken := _RESERVED.intersection(settings or ()):
            raise InvalidInput(f"settings cannot hold {min(taken)!r}, which Perdure fills in. Leave it out.")
        self.name = name.strip()
        self._spec = f"{self._prefix}:{self.name}"
        self._endpoint = Endpoint(self._vendor, self._spec, base_url, api_key, client)
        self._settings = {"temperature": temperature, **(settings or {})}
        self._max_tokens, self._cache, self._timeout = max_tokens, cache, timeout
        self._retry, self._rate_limit, self._price = retry, rate_limit, price

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def check(self) -> None:
        """Raise if the SDK or the key is missing. Nothing is sent."""
        self._endpoint.check()

    def has_price(self) -> bool:
        """Whether replies will carry a cost, from `price` or from a list."""
        self.check()
        return self._cost([self.name], TokenCounts(1, 1), {}) is not None

    async def complete(self, request: ModelRequest) -> ModelReply:
        """The next reply, or `ModelError` once the retries are used up."""
        self.check()
        client = await self._endpoint.client(self._timeout)
        changes: list[Change] = []
        body = self._whole_body(request)
        attempts, may_renew = 0, self._endpoint.renews_token(client)
        while True:
            attempts += 1
            outcome = await self._attempt(client, body, request)
            if isinstance(outcome, ModelReply):
                return outcome
            error = self._error(outcome, attempts, client)
            if outcome.status == 401 and may_renew:
                may_renew = False
                continue
            # A change that leaves the body as it is, as when it was made before, is not worth a request.
            bodies = {each: self._whole_body(changed(request, [*changes, each])) for each in changes_for(outcome)}
            if change := next((each for each in bodies if bodies[each] != body), None):
                log.log(change.level, "Trying again %s. %s", change.how, error)
                changes.append(change)
                body = bodies[change]
                continue
            delay = self._delay(outcome, error, attempts)
            if delay is None:
                raise error  # with no cause, as the SDK's exceptions hold the request and may quote the key
            log.info("Trying again in %.1f seconds. %s", delay, error)
            await asyncio.sleep(delay)

    @abstractmethod
    def _body(self, request: ModelRequest) -> Json:
        """The request's fields. Those that are None are left out."""

    @abstractmethod
    async def _open(self, client: Any, body: Json) -> Any:
        """The SDK's stream of events."""

    @abstractmethod
    def _reader(self, request: ModelRequest, response: Any) -> Reader:
        """A reader of the events in this HTTP response."""

    def _whole_body(self, request: ModelRequest) -> Json:
        return well_formed(_merged(self._body(request), self._settings))

    def _own_blocks(self, message: Message) -> list[Json]:
        """Signed and encrypted blocks go back only to the model that wrote them."""
        return list(message.raw.blocks) if message.raw and message.raw.provider == self._spec else []

    async def _attempt(self, client: Any, body: Json, request: ModelRequest) -> ModelReply | Failure:
        limit, show, shown = self._rate_limit, request.on_delta, False
        thinking: list[str] = []

        def emit(delta: Delta) -> None:
            nonlocal shown
            if delta.kind == "thinking":
                thinking.append(delta.text)
            if show and (delta.text or delta.kind == "restart"):
                shown = True
                show(Delta(well_formed(delta.text), kind=delta.kind))

        ticket = await limit._admit(request_tokens(request)) if limit else None
        readers: list[Reader] = []
        try:
            raw = await self._read(client, body, request, emit, readers.append)
            with reading_events():
                own, *others = counts_in(raw.usage, self._usage_format, self._endpoint.url)
        except Failure as failure:
            if readers:
                self._count_failed(readers[0])
            if limit and failure.status == 429 and failure.wait:
                limit._pause(min(failure.wait, _LONGEST_WAIT))
            if show and shown:
                show(Delta(kind="restart"))
            return failure
        reply = self._reply(raw, [_counts_or_estimates(own, raw, request, thinking), *others])
        if ticket:
            ticket.tokens = reply.usage.input + reply.usage.output
        return reply

    def _count_failed(self, reader: Reader) -> None:
        """Only what the server reported counts, since an attempt that it says nothing of may not be billed."""
        if (failed := FAILED_ATTEMPTS.get()) is None:
            return
        with suppress(Failure), reading_events():
            raw = RawReply("", [], "truncated", *reader.reported())
            usage = self._usage(raw, counts_in(raw.usage, self._usage_format, self._endpoint.url))
            if usage.input or usage.output:
                failed.append((raw.model or self.name, usage))

    async def _read(
        self,
        client: Any,
        body: Json,
        request: ModelRequest,
        emit: Callable[[Delta], None],
        on_open: Callable[[Reader], None],
    ) -> RawReply:
        try:
            async with await self._open(client, dict(body)) as stream:
                kind = stream.response.headers.get("content-type", "")
                if kind.startswith(("text/html", "application/json")):
                    raise Failure(f"it sent {kind} instead of a stream", status=404)
                on_open(reader := self._reader(request, stream.response))
                async for event in stream:
                    with reading_events():
                        deltas = list(reader.feed(event.to_dict(warnings=False)))
                    for delta in deltas:
                        emit(delta)
        except self._endpoint.sdk_error as error:
            raise from_sdk(error) from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise Failure("the stream held an event that is not JSON", transient=True) from None
        with reading_events():
            raw = reader.finish()
        for delta in reader.last_pieces():
            emit(delta)
        return raw

    def _delay(self, failure: Failure, error: ModelError, attempts: int) -> float | None:
        if not failure.transient or (failure.wait or 0) > _LONGEST_WAIT:
            return None
        backoff = retry_at(self._retry, error, attempts, 0, random.random())
        return None if backoff is None else max(backoff, failure.wait or 0)

    def _error(self, failure: Failure, attempts: int, client: Any) -> ModelError:
        endpoint = self._endpoint
        if failure.kind is ContextOverflow:
            remedy = "Shorten the conversation, or use a model with a larger context window."
        elif failure.status in (401, 403):
            remedy = f"Check {endpoint.key_source}."
        elif failure.status == 404:
            remedy = "Check the model's name and the base URL."
        elif failure.transient and failure.wait:
            remedy = f"The server asks for a wait of {math.ceil(failure.wait):,} s. Resume the run after that."
        else:
            remedy = "Resume the run when the server is back." if failure.transient else ""
        reason = well_formed(scrubbed(endpoint.without_secrets(str(failure), client))[:1000])
        times = f" {attempts} times" if attempts > 1 else ""
        return failure.kind(f"The model {self._spec!r} at {endpoint.address} failed{times}: {reason}. {remedy}".strip())

    def _reply(self, raw: RawReply, counts: list[TokenCounts]) -> ModelReply:
        whole = raw.stop_reason == "end"  # the calls of a reply that was cut off or refused must not run
        calls = [ToolCall(**well_formed(call.model_dump())) for call in without_repeats(raw.calls)]
        message = Message(
            role="assistant",
            content=well_formed(raw.text),
            tool_calls=tuple(calls) if whole else (),
            model=raw.model or self.name,
            raw=RawBlocks(provider=self._spec, blocks=well_formed(raw.blocks)) if whole and raw.blocks else None,
        )
        stop_reason = "tool_calls" if message.tool_calls else raw.stop_reason
        return ModelReply(message, self._usage(raw, counts), stop_reason=stop_reason)

    def _usage(self, raw: RawReply, counts: list[TokenCounts]) -> TokenUsage:
        names = [raw.model or self.name, self.name]
        costs = [self._cost([each.model] if each.model else names, each, raw.tier) for each in counts]
        return TokenUsage(
            input=sum(each.input for each in counts),
            output=sum(each.output for each in counts),
            cached_input=sum(each.cache_read for each in counts),
            cost_usd=None if None in costs else sum(filter(None, costs)),
        )

    def _cost(self, names: list[str], counts: TokenCounts, tier: dict[str, str]) -> float | None:
        """The cost at the model's own price, or else at the list price of the first of these names that has one."""
        if self._price:
            return own_cost(self._price, counts)
        costs = (listed_cost(name, counts, tier, self._endpoint.url, self._list_prices) for name in names)
        return next((cost for cost in costs if cost is not None), None)

    def _require(self, holds: object, name: str, wanted: str) -> None:
        if not holds:
            raise InvalidInput(f"{type(self).__name__}({name}=...) must be {wanted}.")


class CallSettings(NamedTuple):
    provider: str
    url: str
    max_tokens: int | None
    temperature: float | None


def settings_of(model: ProviderModel) -> CallSettings:
    """What telemetry reports of a model."""
    provider = model._prefix.partition("-")[0]
    return CallSettings(provider, model._endpoint.url, model._max_tokens, model._settings["temperature"])


def _merged(body: Mapping[str, Any], settings: Mapping[str, Any]) -> Json:
    """Settings add to an object that the request already has, as `effort` does to `output_config`."""
    merged = dict(body)
    for key, value in settings.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both else value
    return {key: value for key, value in merged.items() if value is not None}


def _counts_or_estimates(counts: TokenCounts, raw: RawReply, request: ModelRequest, thinking: list[str]) -> TokenCounts:
    """The server's counts, with an estimate for each that it left out or gave as zero, so that limits hold."""
    if counts.input and counts.output:
        return counts
    written = "".join([*thinking, raw.text, *(call.name + call.arguments for call in raw.calls)])
    return replace(counts, input=counts.input or request_tokens(request), output=counts.output or text_tokens(written))


def _is_json_object(value: Any) -> bool:
    try:
        return bool(json.dumps({**value}, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return False
