"""The options that say how a tool is called, and the check of their values."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from perdure_checkpoint.errors import did_you_mean
from perdure_graph.calls import Recover
from perdure_graph.definition import Retry

from .parameters import Approval


class ToolOptions(TypedDict, total=False):
    """The options of `@tool` that say how a call is made, as a dict."""

    approval: Approval
    approval_timeout: float | None
    idempotent: bool
    recover: Recover | None
    retry: Retry | None
    timeout: float | None
    undo: Callable[..., object] | None


# Each option's default, a test of a value, and the words for a value that passes.
_OPTIONS: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "approval": (False, lambda value: isinstance(value, bool) or callable(value), "True, False or a function"),
    "idempotent": (False, lambda value: isinstance(value, bool), "True or False"),
    "retry": (None, lambda value: isinstance(value, Retry), "a Retry, as in Retry(3)"),
    **dict.fromkeys(("recover", "undo"), (None, callable, "a function")),
    **dict.fromkeys(
        ("timeout", "approval_timeout"),
        (None, lambda value: isinstance(value, int | float) and value > 0, "a number of seconds above 0"),
    ),
}
DEFAULT_OPTIONS = {name: default for name, (default, _, _) in _OPTIONS.items()}


def option_error(options: Mapping[str, Any]) -> str | None:
    """What is wrong with a tool's options, if anything."""
    for name, value in options.items():
        if name not in _OPTIONS:
            return f"there is no option {name!r}. {did_you_mean(name, _OPTIONS)}"
        default, fits, wanted = _OPTIONS[name]
        if value is not default and not fits(value):
            return f"{name} must be {wanted}, not {value!r:.60}."
    return None
