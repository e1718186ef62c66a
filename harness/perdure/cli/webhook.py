"""Posts notices to a URL, signed as the Standard Webhooks specification says."""

import base64
import hmac
import http.client
import json
import os
import re
import time
import urllib.request
from contextlib import suppress
from urllib.parse import unquote_to_bytes, urlsplit

from perdure_checkpoint.errors import InvalidInput, PerdureError

from ..display import plain
from ..runtime import Notice
from .views import run_json

_SECRET_VARIABLE = "PERDURE_WEBHOOK_SECRET"
_LEAST_KEY_BYTES = 24
_TYPES = {"asked": "question.asked", "expired": "question.expired", "failed": "run.failed"}


class Webhook:
    """A `notify` function. No error of its quotes the URL or the reply, since any part of a URL may be a credential."""

    def __init__(self, url: str, timeout: float = 15) -> None:
        self._url, self._authorization = _split_credentials(url)
        self._key, self._timeout = _signing_key(), timeout
        # With no handler for redirects or errors, every reply comes back as it is.
        self._opener = urllib.request.OpenerDirector()
        for handler in (urllib.request.ProxyHandler, urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
            self._opener.add_handler(handler())

    def __call__(self, notice: Notice) -> None:
        body, id, now = _payload(notice), f"msg_{notice.id}", str(int(time.time()))
        signature = hmac.digest(self._key, f"{id}.{now}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "user-agent": "perdure",
            "webhook-id": id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        request = urllib.request.Request(self._url, body, headers | self._authorization)
        try:
            with self._opener.open(request, timeout=self._timeout) as reply:
                status = reply.status
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.__context__ or error
            why = getattr(cause, "strerror", None) or type(cause).__name__
            raise PerdureError(f"The webhook gave no answer: {why}. Check its server.") from None
        if not 200 <= status < 300:
            remedy = "A redirect is not followed, so give the final URL." if status // 100 == 3 else "Check its server."
            raise PerdureError(f"The webhook answered with status {status}. {remedy}")


def _payload(notice: Notice) -> bytes:
    run, question = notice.run, notice.question
    at = question and (question.expires_at if notice.kind == "expired" else question.created_at)
    # Each of a run's questions has a notice of its own, so listing them all in each would be quadratic.
    summary = {name: value for name, value in run_json(run, contents=False).items() if name != "questions"}
    event = {"type": _TYPES[notice.kind], "timestamp": at or run.updated_at}
    return json.dumps(plain(event | {"data": {"run": summary, "question": question}}), separators=(",", ":")).encode()


def _split_credentials(url: str) -> tuple[str, dict[str, str]]:
    """The URL without its user and password, and the header that carries those."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if re.fullmatch(r"[!-~]+", url) and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            user, _, address = parts.netloc.rpartition("@")
            pair = base64.b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode()
            return parts._replace(netloc=address).geturl(), {"authorization": f"Basic {pair}"} if user else {}
    raise InvalidInput("--webhook takes an http or https URL, in ASCII and with no spaces. Percent-encode the rest.")


def _signing_key() -> bytes:
    encoded = os.environ.get(_SECRET_VARIABLE, "").strip().removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):
        if len(key := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= _LEAST_KEY_BYTES:
            return key
    raise InvalidInput(
        f"--webhook needs a secret in {_SECRET_VARIABLE}: whsec_ and then at least {_LEAST_KEY_BYTES} random bytes in "
        'base64. To make one: echo "whsec_$(openssl rand -base64 32)"'
    )
