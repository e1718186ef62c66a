"""Every way in which a request can fail, as one kind of error with a code, a cause and a remedy."""

from typing import Any, Literal, TypeAlias

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from perdure_checkpoint.errors import AlreadyAnswered, CorruptJournal, InvalidInput, NotFound, StorageError, ThreadBusy
from perdure_graph.errors import GraphError, IncompatibleGraph, Interrupted

from ...store import VersionConflict

Code: TypeAlias = Literal[
    "unauthorized",
    "forbidden",
    "read_only",
    "not_found",
    "method_not_allowed",
    "already_answered",
    "busy",
    "graph_not_loaded",
    "incompatible_graph",
    "version_conflict",
    "too_large",
    "invalid_input",
    "corrupt",
    "internal",
    "unavailable",
]

KINDS: dict[Code, tuple[int, str]] = {
    "unauthorized": (401, "Send the server's token as `Authorization: Bearer TOKEN`."),
    "forbidden": (403, "Use the server's own address."),
    "read_only": (403, "Use a server that was started without --read-only."),
    "not_found": (404, "Check the address and the id in it."),
    "method_not_allowed": (405, "The Allow header lists the methods of this address."),
    "already_answered": (409, "There is nothing to do. This answer was not stored."),
    "busy": (409, "Wait for the run that is under way, or cancel it."),
    "graph_not_loaded": (409, "Start the server with --app, naming the file or module that has the graph."),
    "incompatible_graph": (409, "Serve the code that the run began with, or add a migration."),
    "version_conflict": (409, "Read the item again, and decide anew."),
    "too_large": (413, "Send less, or start the server with a higher --max-body."),
    "invalid_input": (422, "Correct the request and send it again."),
    "corrupt": (500, "`perdure verify` says what is damaged."),
    "internal": (500, "The server's log has the details."),
    "unavailable": (503, "Try again in a moment."),
}

_CODES: list[tuple[Any, Code]] = [
    (AlreadyAnswered, "already_answered"),
    (ThreadBusy, "busy"),
    (IncompatibleGraph | GraphError, "incompatible_graph"),
    (VersionConflict, "version_conflict"),
    (NotFound, "not_found"),
    (InvalidInput, "invalid_input"),
    (CorruptJournal, "corrupt"),
    (StorageError | Interrupted, "unavailable"),
]


class RepeatedAnswer(AlreadyAnswered):
    """The answer that stands is the very one that came again, from the same person, as after a reply that was lost."""

    def __init__(self, closed: AlreadyAnswered) -> None:
        super().__init__(*closed.args)
        vars(self).update(vars(closed))


class Problem(Exception):
    def __init__(self, code: Code, message: str, remedy: str | None = None) -> None:
        super().__init__(message)
        self.code: Code = code
        self.message = message
        self.status, usual = KINDS[code]
        self.remedy = remedy or usual


def problem_of(error: BaseException) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, RepeatedAnswer):
        return Problem("already_answered", str(error), "There is nothing to do. That is the answer that you sent.")
    if isinstance(error, RequestValidationError):
        found = [f"{'.'.join(map(str, each['loc'])):.100}: {each['msg']}" for each in error.errors()[:5]]
        return Problem("invalid_input", f"The request does not fit this route. {'; '.join(found)}.")
    if isinstance(error, HTTPException):
        if error.status_code in (401, 403):  # from the user's `authenticate`
            refusal: Code = "unauthorized" if error.status_code == 401 else "forbidden"
            return Problem(refusal, str(error.detail), "Sign in to the app that this is part of.")
        if error.status_code == 405:
            return Problem("method_not_allowed", "This address does not take that method.")
        if error.status_code == 404:
            return Problem("not_found", "There is nothing at this address.")
        return Problem("invalid_input", f"The request could not be read. {error.detail}.")
    code = next((code for kind, code in _CODES if isinstance(error, kind)), None)
    return Problem(code, str(error)) if code else Problem("internal", "The server failed on this request.")
