"""Makes one rendering of a form act once, where the Runtime has no key of its own to do that with."""

import time

from fastapi import Request

from perdure_graph.engine import new_id

from ..core import Problem
from .fields import Typed

_MOST_REMEMBERED = 10_000


def new_form_key() -> str:
    return f"{time.time_ns():020}-{new_id()}"


class SentForms:
    """The keys that this server has been sent. Each begins with the time at which its form was rendered."""

    def __init__(self) -> None:
        self._keys: dict[str, None] = {}
        self._known_after = new_form_key()  # an older form may have been sent before a restart, or been forgotten

    def claim(self, key: str) -> None:
        if key in self._keys:
            raise _not_again("This form has been sent already")
        if key <= self._known_after:
            raise _not_again("This form is too old for the server to know whether it has been sent already")
        self._keys[key] = None
        if len(self._keys) > _MOST_REMEMBERED:
            del self._keys[oldest := next(iter(self._keys))]
            self._known_after = max(self._known_after, min(oldest, new_form_key()))


def send_once(request: Request, form: Typed) -> None:
    """Refuse a form that has come before. One that is refused, for any reason, is shown again with a new key."""
    if key := form.get("key"):
        request.app.state.sent_forms.claim(key[:100])


def _not_again(why: str) -> Problem:
    return Problem("invalid_input", f"{why}, so nothing was done this time. If you mean it, send it again.")
