"""What a failed call means: whether to try again, when, and what to tell the user."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from ..conversation import ContextOverflow, ModelError, ModelRefused

# Only OpenAI and llama.cpp give an overflow a code. Anthropic, vLLM and the others say it in words.
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt is too long|maximum context length"
    r"|exceeds? (the )?(\w+ )?context (limit|window|size|length)|maximum model length",
    re.IGNORECASE,
)
_REFUSAL = re.compile(r"content_filter|\w+_policy_violation|(bio|cyber)_policy")
# An error inside a stream has no status of its own, so these codes mark one that no retry would cure. Groq also calls
# a request invalid when its model wrote a bad call, which the next try may not.
_PERMANENT = re.compile(r"invalid|authentication|permission|not_found|billing|insufficient_quota|policy|mismatch|image")


class Failure(Exception):
    """One attempt's failure. `wait` is how many seconds the server asked for."""

    def __init__(
        self,
        reason: str,
        *,
        transient: bool = False,
        kind: type[ModelError] = ModelError,
        status: int | None = None,
        wait: float | None = None,
    ) -> None:
        super().__init__(reason)
        self.transient, self.kind, self.status, self.wait = transient, kind, status, wait


def stream_ended_early() -> Failure:
    return Failure("the stream ended before the reply did", transient=True)


@contextmanager
def reading_events() -> Iterator[None]:
    """Report an event of the wrong shape as the server's failure. The SDKs pass events on without checking them."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = f"the stream was not in this API's format ({type(error).__name__}: {error})"
        raise Failure(reason, transient=True) from None


def from_sdk(error: Any) -> Failure:
    """From either SDK's errors, which are alike."""
    if not hasattr(error, "request"):  # it came before the request, from getting a token
        status = getattr(error, "status_code", None) or 401
        passing = status == 429 or status >= 500
        return Failure(str(error).rstrip("."), transient=passing, status=status if passing else 401)
    response = getattr(error, "response", None)
    if response is not None and response.status_code >= 300:
        return from_body(error.body, response.status_code, response.headers)
    if getattr(error, "body", None) is not None:
        return from_body(error.body)
    cause = error.__cause__
    detail = f" ({type(cause).__name__}{f': {cause}' if str(cause) else ''})" if cause else ""
    return Failure(f"{error.message.rstrip('.').lower()}{detail}", transient=True)


def from_body(body: object, status: int | None = None, headers: Mapping[str, str] | None = None) -> Failure:
    """From an error as the server sent it, with a status or in the middle of a stream."""
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    fields = body if isinstance(body, dict) else {"message": body}
    message = " ".join(str(fields.get("message") or body or "no reason given").split()).rstrip(".")
    codes = [str(fields[key]) for key in ("code", "type") if fields.get(key)]
    reason = f"HTTP {status}: {message}" if status else message

    # A 429 may also speak of too many tokens, but means too many in a minute.
    if status == 413 or (status != 429 and _OVERFLOW.search(" ".join([*codes, message]))):
        return Failure(reason, kind=ContextOverflow, status=status)
    if any(map(_REFUSAL.fullmatch, codes)):
        return Failure(reason, kind=ModelRefused, status=status)
    if status is None and isinstance(code := fields.get("code"), int) and 400 <= code < 600:
        status = code  # as OpenRouter and llama.cpp give it inside a stream
    if status is None:
        return Failure(reason, transient="tool_use_failed" in codes or not _PERMANENT.search(" ".join(codes)))
    transient = (status in (408, 409, 429) or status >= 500) and "insufficient_quota" not in codes
    headers = headers or {}
    transient = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), transient)
    return Failure(reason, transient=transient, status=status, wait=_retry_after(headers))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) / per_second) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
