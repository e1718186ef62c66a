"""`@workflow`: a function as a graph of one node, whose state is the function's arguments and its result."""

import dataclasses
import inspect
from collections.abc import Callable, Coroutine, Mapping
from functools import wraps
from typing import Any, Protocol, TypeVar, overload

from pydantic import SkipValidation

from perdure_checkpoint.codec import brief, hints_of
from perdure_checkpoint.errors import InvalidInput, did_you_mean

from ..calls import Attempt, BaseContext, BaseSyncContext, ContinuedAsNew
from ..current import CURRENT
from ..definition import START, Command, Graph, OnFailure, Retry, is_async, unwrapped
from ..errors import GraphError

T = TypeVar("T")
R = TypeVar("R", covariant=True)

_OF_A_NODE = inspect.signature(lambda state, ctx: None)


class Workflow(Graph[Any, R]):
    """What `@workflow` makes of a function. Its input is a dict of the function's arguments."""

    _kind = "workflow"

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        version: int,
        retry: Retry | None,
        timeout: float | None,
        on_failure: OnFailure,
    ) -> None:
        hints, parameters = hints_of(unwrapped(fn)), inspect.signature(fn).parameters
        for parameter in parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise GraphError(f"Workflow {name!r} takes its input by name, so `{parameter}` cannot be part of it.")
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise GraphError(f"Workflow {name!r} yields. Return its result, and send what comes before with ctx.emit.")
        self._ctx = [each for each in parameters if each == "ctx" or _is_context(hints.get(each))]
        self._parameters = {each: parameters[each].default for each in parameters if each not in self._ctx}
        output = "output_" if "output" in self._parameters else "output"
        fields = [(each, hints.get(each, Any), _field(default)) for each, default in self._parameters.items()]
        # Like Python, it takes the function's word for what it returns.
        fields.append((output, SkipValidation[hints.get("return", Any)], _field(None)))  # type: ignore[misc]
        state = dataclasses.make_dataclass("Arguments", fields, kw_only=True, namespace={"_is_generated": True})
        super().__init__(name, state, version, input=self._arguments, output=output, on_failure=on_failure)
        self.fn, self.__doc__ = fn, fn.__doc__
        self.add_node(name, self._node(fn), retry=retry, timeout=timeout, to=[name])
        self.add_edge(START, name)

    def _arguments(self, given: Any) -> dict[str, Any]:
        """All of them, so that a run has nothing left over from the one before it on its thread."""
        given = vars(given) if isinstance(given, self.State) else {} if given is None else given
        if not isinstance(given, Mapping):
            example = ", ".join(f"{name!r}: ..." for name in self._parameters)
            raise InvalidInput(f"Workflow {self.name!r} takes a dict, as in {{{example}}}, not {brief(given)}.")
        for name in given.keys() - self._parameters.keys() - {self._output}:
            hint = did_you_mean(str(name), self._parameters) if self._parameters else "It takes none."
            raise InvalidInput(f"Workflow {self.name!r} has no parameter {name!r}. {hint}")
        arguments = {name: given.get(name, default) for name, default in self._parameters.items()}
        if missing := [repr(name) for name, value in arguments.items() if value is inspect.Parameter.empty]:
            raise InvalidInput(f"Workflow {self.name!r} needs {' and '.join(missing)}. Add that to its input.")
        return arguments | {str(self._output): None}

    def _node(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(state: Any, ctx: Any) -> Any:
            thaw = CURRENT.get().host.codec.thaw  # a function may change its arguments, as any other does
            return fn(
                **{name: thaw(getattr(state, name)) for name in self._parameters}, **dict.fromkeys(self._ctx, ctx)
            )

        def update(result: Any) -> Command | dict[str, Any]:
            attempt: Attempt = CURRENT.get()
            if attempt.continuation is None:
                return {str(self._output): result}
            return Command(update=attempt.continuation, goto=self.name)

        async def finish(work: Any) -> Command | dict[str, Any]:
            result = None
            try:
                result = await work
            except* ContinuedAsNew:
                pass
            return update(result)

        async def async_node(state: Any, ctx: Any) -> Any:
            return await finish(call(state, ctx))

        def plain_node(state: Any, ctx: Any) -> Any:
            result = None
            try:
                result = call(state, ctx)
            except* ContinuedAsNew:
                pass
            return finish(result) if inspect.isawaitable(result) else update(result)  # async, behind a decorator

        # So that the graphs and steps which the function mentions are found.
        node = wraps(fn, updated=())(async_node if is_async(fn) else plain_node)
        vars(node)["__signature__"] = _OF_A_NODE
        return node


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[..., Coroutine[Any, Any, T]], /) -> Workflow[T]: ...
    @overload
    def __call__(self, fn: Callable[..., T], /) -> Workflow[T]: ...


@overload
def workflow(fn: Callable[..., Coroutine[Any, Any, T]], /) -> Workflow[T]: ...
@overload
def workflow(fn: Callable[..., T], /) -> Workflow[T]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    version: int = 1,
    retry: Retry | None = None,
    timeout: float | None = None,
    on_failure: OnFailure = "stop",
) -> _Decorator: ...
def workflow(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    version: int = 1,
    retry: Retry | None = None,
    timeout: float | None = None,
    on_failure: OnFailure = "stop",
) -> Any:
    """Make a `Graph` of a function. Its parameters, less `ctx`, are the input, and what it returns is `Run.output`.

    With `on_failure="undo"`, a run that fails takes back its steps, newest first.
    """

    def decorate(fn: Any) -> Workflow[Any]:
        if not callable(fn):
            raise GraphError(f"@workflow goes on a function, and takes its options by name, not {fn!r:.60}.")
        return Workflow(fn, name or getattr(fn, "__name__", ""), version, retry, timeout, on_failure)

    return decorate if fn is None else decorate(fn)


def _is_context(annotation: Any) -> bool:
    return type(annotation) is type and issubclass(annotation, BaseContext | BaseSyncContext)


def _field(default: Any) -> Any:
    if default is inspect.Parameter.empty:
        return dataclasses.field()
    is_mutable = type(default).__hash__ is None
    return dataclasses.field(default_factory=lambda: default) if is_mutable else dataclasses.field(default=default)
