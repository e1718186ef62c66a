"""How a step is to be called, as its caller and `@step` say."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...definition import Retry, Undo
from ...progress import Effect
from ..mismatches import Naming
from .recovery import Recover


class Options(NamedTuple):
    idempotent: bool = False
    recover: Recover | None = None
    retry: Retry | None = None
    returns: Any = None
    timeout: float | None = None
    call_id: str | None = None
    undoes_nothing: bool = False
    last: bool = False  # the task ends right after it, with none of the user's code in between
    # Asked once it has returned: whether the node goes straight on to another step, whose commit can take this result.
    leads_to_step: Callable[[], bool] | None = None
    stable: bool = False  # its name and arguments are the same on every try
    naming: Naming | None = None
    outlasts_timeouts: bool = False  # it may ask a person under an asyncio timeout
    harmless: bool = False  # it is a pure function, so repeating it does no harm
    untyped: bool = False  # its result goes to a model as text, so what `recover` finds need not be of its type
    resend: Retry | None = None  # how often an idempotent step is sent again after a lost reply, before it is in doubt
    # With one of these the function hands its work on to a later step. So it is not retried, and has nothing to undo.
    hands_on: tuple[type[Exception], ...] = ()
    about: Any = None  # passed to telemetry
    undo: Undo | None = None
    undo_arguments: Mapping[str, Any] | None = None  # by name, if they are not those of the step's function
    undoes: Effect | None = None  # it is the undo of this, so it ignores limits, and asks a person if it fails

    @property
    def is_users(self) -> bool:
        """Whether the node's own code makes the call. Agents and undos know their retries by other means."""
        return not (self.stable or self.harmless or self.undoes or self.resend or self.outlasts_timeouts)


class Declared:
    """A function that has the options of a step with it, as one under `@step` does."""

    _fn: Any
    _options: Options


def with_declared(fn: Any, given: Options) -> tuple[Any, Options]:
    """The function behind a `@step`, with its options wherever none is given."""
    is_partial = isinstance(fn, functools.partial)
    declared = outer = fn.func if is_partial else fn
    if hasattr(outer, "__wrapped__"):  # another decorator, which stays, may be above it
        declared = inspect.unwrap(outer, stop=lambda each: isinstance(each, Declared))
    if not isinstance(declared, Declared):
        return fn, given
    chosen = {name: value for name, value in given._asdict().items() if value is not Options._field_defaults[name]}
    plain = functools.partial(declared._fn, *fn.args, **fn.keywords) if is_partial else declared._fn
    return plain if declared is outer else fn, declared._options._replace(**chosen)
