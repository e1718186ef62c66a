"""Keeps credentials out of the changes that a step's record has. Nobody asked for those to be stored."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...redaction import SHORTEST_CREDENTIAL, Secrets, names_a_credential, texts_in
from ..matching import is_credential

_OF_A_LOGIN_OR_CARD = re.compile(r"(^|_)(sid|session_?(id|key)|card_?n(umber|o)|cv[cv]2?|pin|pass)$", re.I)
_SURELY = re.compile(r"(^|_)(bearer|creds|pwd?|oauth2?|login_cache)$", re.I)
_IN_TEXT = re.compile(  # a credential, or a card's number
    r"(pass(word)?|token|secret|api_?key)['\"]? ?[=:] ?\S|(?-i:Bearer) \S|\b[3-6]\d{14,15}\b", re.I
)
_OF_OTHER_DATA = re.compile(r"^keys?$|next|page|cursor|continuation|sync", re.IGNORECASE)


def may_name_a_secret(name: Any) -> bool:
    """Outside of a request's headers, an `authorization` is a card's."""
    if type(name) is not str or "authorization" in name:
        return False
    is_likely = _OF_A_LOGIN_OR_CARD.search(name) or (names_a_credential(name) and not _OF_OTHER_DATA.search(name))
    return bool(is_likely or _SURELY.search(name)) or is_credential(name)


def surely_names_a_secret(name: str) -> bool:
    """A `session_id` or a `card_token` may be data that the node needs."""
    is_sure = is_credential(name) or name.startswith(("_", "token")) or bool(_SURELY.search(name))
    return is_sure and may_name_a_secret(name)


def have_a_secret(new: list[Any], others: Iterable[Any], secrets: Secrets) -> bool:
    """Both are shallow copies: of the new containers and objects, and of those whose secrets they may quote."""
    if any(True for _ in _secrets_in(new)):
        return True
    if not (texts := list(texts_in([[*each.values()] if type(each) is dict else [*each] for each in new]))):
        return False
    known = (each for each in _secrets_in(others) if type(each) is str and len(each) >= SHORTEST_CREDENTIAL)
    is_quoted = any(secret in text for secret in known for text in texts) or any(map(_IN_TEXT.search, texts))
    return is_quoted or Secrets(None).scrubbed(secrets.scrubbed(texts, only_credentials=True)) != texts


def _secrets_in(copies: Iterable[Any]) -> Iterator[Any]:
    members = (member for each in copies if type(each) is dict for member in each.items())
    return (value for name, value in members if may_name_a_secret(name) and value is not None)
