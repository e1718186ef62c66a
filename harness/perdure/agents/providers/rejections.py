"""Changes a request that a server rejected for a part that can be left out or put another way.

No list says which model takes what, and servers say what they object to only in words.
"""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from ..conversation import Message, ModelError, ModelRequest
from .failures import Failure
from .pictures import with_pictures_apart, with_text_for_pictures
from .schemas import with_schema_request


def _without_thinking(request: ModelRequest) -> ModelRequest:
    """Thinking is bound to the account and to all that came before it, which a summary or an edit changes."""
    return replace(request, messages=[message.model_copy(update={"raw": None}) for message in request.messages])


def _asking_for_schema(request: ModelRequest) -> ModelRequest:
    """Some limits on a schema are not published, and some models enforce none. The answer is validated anyway."""
    if not request.output_schema:
        return request
    return replace(
        request, instructions=with_schema_request(request.instructions, request.output_schema), output_schema=None
    )


def _with_replies_to_results(request: ModelRequest) -> ModelRequest:
    """Mistral's models take no user's message straight after a tool's result."""
    messages = with_pictures_apart(request.messages, lambda message: message.role == "user")
    sent = messages[:1]
    for before, message in pairwise(messages):
        if (before.role, message.role) == ("tool", "user"):
            sent.append(Message(role="assistant", content="OK."))
        sent.append(message)
    return replace(request, messages=sent)


def _without_pictures_of_tools(request: ModelRequest) -> ModelRequest:
    """A result stays in the conversation, so its picture would fail every later turn. A user's is never left out."""
    note = "[A picture is left out here, because the model's server did not accept it.]"
    messages = [with_text_for_pictures(m, lambda _: note) if m.role == "tool" else m for m in request.messages]
    return replace(request, messages=messages)


class Change(NamedTuple):
    words: str  # a pattern, for the server's error
    make: Callable[[ModelRequest], ModelRequest]
    how: str  # for the log
    level: int = logging.INFO


_CHANGES = [
    Change(r"thinking\W+block|signature|encrypted.content", _without_thinking, "without the model's earlier thinking"),
    Change(r"schema|grammar|(response|output).format", _asking_for_schema, "with the schema in the instructions"),
    Change(r"image|multi.?modal", _without_pictures_of_tools, "without the tools' pictures", logging.WARNING),
    Change(r"role 'user' after role 'tool'", _with_replies_to_results, "with a reply after the tools' results"),
]


def changes_for(failure: Failure) -> list[Change]:
    """The changes that may get a request past this failure."""
    lasting = not failure.transient or "not supported" in str(failure)  # which llama.cpp says with a 500
    if failure.kind is not ModelError or not lasting:
        return []
    return [change for change in _CHANGES if re.search(change.words, str(failure), re.IGNORECASE)]


def changed(request: ModelRequest, changes: Collection[Change]) -> ModelRequest:
    """They are made in the table's order, since the last one moves the pictures that an earlier one looks for."""
    for change in _CHANGES:
        request = change.make(request) if change in changes else request
    return request
