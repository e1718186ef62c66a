"""What an approval's call leaves out, which will run as surely as what it gives."""

from typing import Any

from perdure_graph.runs import Question
from perdure_graph.state import left_out

DEFAULTS = "x-defaults"  # in an approval's schema: the values that a tool has worked out for this call, by their paths


def defaults_of(question: Question) -> dict[str, Any]:
    """The default of each argument or field that is left out, by a path such as `lines.0.quantity`."""
    if question.kind != "approval":
        return {}
    if isinstance(worked_out := question.schema.get(DEFAULTS), dict):
        return worked_out
    absent = left_out(question.schema, question.arguments or {})
    return {".".join(map(str, path)): default for path, default in absent if default is not None}
