"""The actions by which a person answers a question, and what the library takes for each."""

from typing import Any

from perdure_graph.runs import Approve, Deny, Outcome

# For each kind of question, its actions, and the one detail that may go with each.
ACTIONS: dict[str, dict[str, str | None]] = {
    "ask": {"answer": "value"},
    "approval": {"approve": "arguments", "deny": "reason"},
    "unknown_outcome": {"done": "value", "failed": "reason", "retry": None},
}


def reply_for(action: str, detail: Any) -> Any:
    match action:
        case "approve":
            return Approve(detail)
        case "deny":
            return Deny(detail or "")
        case "done":
            return Outcome.done(detail)
        case "failed":
            return Outcome.failed(detail or "It was reported as failed.")
        case "retry":
            return Outcome.retry()
    return detail
