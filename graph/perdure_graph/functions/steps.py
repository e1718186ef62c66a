"""`@step`: a function whose every call from a node or workflow is recorded."""

import asyncio
import gc
import inspect
import sys
from collections.abc import Callable, Coroutine
from copy import copy
from functools import partial, update_wrapper
from types import FrameType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, cast, overload

from perdure_checkpoint.system import running_loop

from ..calls import Attempt, Declared, Options, Recover, Runner, call_step, on_loop, tracked
from ..definition import Retry, Undo, is_async, unwrapped
from ..errors import GraphError, check_name
from .nested import NestedStep, is_same_step
from .threads import calling_attempt, calling_step, follow_threads

P = ParamSpec("P")
Rest = ParamSpec("Rest")
T = TypeVar("T")
R = TypeVar("R", covariant=True)


class StepFunction(Declared, Generic[P, R]):
    """What `@step` makes of a function. It keeps the function's signature."""

    def __init__(self, fn: Callable[P, R], name: str, options: Options, *, is_decorated: bool = False) -> None:
        """`is_decorated` says that it is defined in a function, under another decorator."""
        update_wrapper(self, fn)
        self._is_decorated = is_decorated
        self._fn, self._options, self._name, self._is_async = fn, options, name, is_async(fn)
        # With these, `inspect` takes it for a function, and so tells whether it is async.
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            if hasattr(fn, attribute):
                setattr(self, attribute, getattr(fn, attribute))

    def __repr__(self) -> str:
        return f"<step {self._name!r}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if (attempt := calling_attempt()) is None:
            return cast(R, self._ordinary_call(*args, **kwargs))
        if self._is_async or self._wraps_async_on_loop():
            return cast(R, tracked(partial(self._record, attempt, args, kwargs), f"{self._name}(...)", attempt))
        if running_loop() is attempt.loop:
            attempt.fail(
                GraphError(
                    f"Step {self._name!r} is a plain function, which would block async code. "
                    f"Write `await {self._name}.aio(...)`, or make it async. Under a decorator that has no `aio`, "
                    f"write `await asyncio.to_thread({self._name}, ...)`."
                )
            )
        return cast(R, on_loop(attempt, partial(self._begin, attempt, args, kwargs)))

    @overload
    def aio(
        self: "StepFunction[P, Coroutine[Any, Any, T]]", *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def aio(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...
    def aio(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        """Call it from async code. A plain function runs on a thread."""
        if (outer := self._proxy_above()) is not None:
            called = outer(*args, **kwargs) if self._is_async else asyncio.to_thread(outer, *args, **kwargs)
            return cast(Coroutine[Any, Any, Any], called)
        if (attempt := calling_attempt()) is not None:
            return tracked(partial(self._record, attempt, args, kwargs), f"{self._name}.aio(...)", attempt)
        return cast(
            Coroutine[Any, Any, Any],
            self._ordinary_call(*args, **kwargs)
            if self._is_async
            else asyncio.to_thread(self._ordinary_call, *args, **kwargs),
        )

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "StepFunction[Concatenate[Any, Rest], R]", instance: object, owner: type | None = None
    ) -> "StepFunction[Rest, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not inspect.isfunction(self._fn):
            return self
        bound = copy(self)
        bound._fn = vars(bound)["__wrapped__"] = self._fn.__get__(instance, owner)
        return bound

    def _proxy_above(self) -> Callable[..., Any] | None:
        """The decorator above this step, if it hands on attributes as those of `wrapt` do.

        Such a decorator gives its caller this step's own `aio`, which would leave the decorator out. It is found under
        the function's name, or by what refers to the step if that name is a local variable.
        """
        if self._is_decorated and not inspect.ismethod(self._fn):
            if "__proxy__" not in vars(self):  # a name that is left out of the digest of what a graph is bound to
                self.__proxy__ = self._find_local_proxy()
            return self.__proxy__
        *path, name = getattr(self, "__qualname__", "").split(".")
        owner = self._fn.__self__ if inspect.ismethod(self._fn) else sys.modules.get(self.__module__)
        for part in () if inspect.ismethod(self._fn) else path:
            owner = getattr(owner, part, None)
        outer: Any = getattr(owner, name, None)
        return outer if self._is_proxy(outer) else None

    def _find_local_proxy(self) -> Callable[..., Any] | None:
        """The outermost one. This reads the whole heap, so it is done once, and only under a decorator."""
        chain: list[Any] = [self]
        while True:
            holders = gc.get_referrers(chain[-1])
            holders += gc.get_referrers(*(each for each in holders if type(each) is dict))  # an object's attributes
            above = (each for each in holders if all(each is not below for below in chain) and self._is_proxy(each))
            if (outer := next(above, None)) is None:
                return chain[-1] if len(chain) > 1 else None
            chain.append(outer)

    def _is_proxy(self, outer: Any) -> bool:
        """One whose call is async does not count, since it may itself be calling `aio`."""
        if not callable(outer) or type(outer) is StepFunction or inspect.iscoroutinefunction(type(outer).__call__):
            return False
        inner = getattr(getattr(outer, "aio", None), "__self__", None)
        return type(inner) is StepFunction and inner._fn == self._fn

    def _ordinary_call(self, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._fn, *args, **kwargs)
        if (outer := calling_step()) is None or is_same_step(outer, self._name, self._options):
            return call()
        nested = NestedStep(outer, self._name, self._options, call)
        return nested.call_async() if self._is_async or self._wraps_async_on_loop() else nested.call()

    def _wraps_async_on_loop(self) -> bool:
        """Whether async code calls an async function that is under a plain decorator, and so will await the result."""
        return running_loop() is not None and is_async(unwrapped(self._fn))

    def _record(self, attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Coroutine[Any, Any, Any]:
        if running_loop() is attempt.loop:
            return self._begin(attempt, args, kwargs, None)

        async def on_a_loop_of_its_own() -> Any:  # as with asyncio.run in a plain node
            return on_loop(attempt, partial(self._begin, attempt, args, kwargs))

        return on_a_loop_of_its_own()

    def _begin(
        self, attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any], runner: Runner | None
    ) -> Coroutine[Any, Any, Any]:
        fn = self._fn
        if kwargs:  # so that an argument is the same whether or not it is named
            bound = inspect.signature(fn).bind(*args, **kwargs)
            args, fn = bound.args, partial(fn, **bound.kwargs) if bound.kwargs else fn
        return call_step(attempt, self._name, fn, args, self._options, runner)


def _is_local_and_decorated(fn: Any, caller: FrameType) -> bool:
    """Whether `caller` is applying a decorator other than the topmost to a function that is defined in another.

    A function's first line is that of its topmost decorator, and the caller is at the line of the one that it applies.
    """
    code = getattr(unwrapped(fn), "__code__", None)
    if code is None or "<locals>" not in code.co_qualname or code.co_filename != caller.f_code.co_filename:
        return False
    return code.co_firstlineno < caller.f_lineno < max(line or 0 for _, _, line in code.co_lines())


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, T], /) -> StepFunction[P, T]: ...


@overload
def step(fn: Callable[P, T], /) -> StepFunction[P, T]: ...
@overload
def step(
    *,
    name: str | None = None,
    idempotent: bool = False,
    recover: Recover | None = None,
    retry: Retry | None = None,
    timeout: float | None = None,
    undo: Callable[..., object] | None = None,
    undoes_nothing: bool = False,
) -> _Decorator: ...
def step(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    recover: Recover | None = None,
    retry: Retry | None = None,
    timeout: float | None = None,
    undo: Callable[..., object] | None = None,
    undoes_nothing: bool = False,
) -> Any:
    """Make each call of a function from a node or workflow a step, with the options of `ctx.step`.

    `undo` takes back its effect, and is given any of the step's parameters by name, its `result`, and `ctx`.
    """

    def decorate(fn: Any, depth: int = 1) -> StepFunction[..., Any]:
        if not callable(fn):
            raise GraphError(f"@step goes on a function, and takes its options by name, as in name=, not {fn!r:.60}.")
        check_name("A step's name", step_name := name or getattr(fn, "__name__", ""), GraphError)
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise GraphError(f"Step {step_name!r} yields, and a step has one result. Return a list.")
        if not isinstance(retry, Retry | None):
            raise GraphError(
                f"The retry of step {step_name!r} must be a Retry, as in Retry(attempts=3), not {retry!r}."
            )
        declared = None if undo is None else Undo(step_name, fn, undo, recover)
        options = Options(idempotent, recover, retry, None, timeout, None, undoes_nothing, undo=declared)
        follow_threads()
        caller = sys._getframe(depth)
        return StepFunction(fn, step_name, options, is_decorated=_is_local_and_decorated(fn, caller))

    return decorate if fn is None else decorate(fn, depth=2)
