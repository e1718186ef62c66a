"""Tools: functions that a model may call, each call a recorded step."""

import copy
import functools
import hashlib
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import GenericAlias
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeAlias, TypedDict, TypeVar, Unpack, overload

from perdure_checkpoint._bounds import MAX_BYTES, brief, showable
from perdure_checkpoint._codec import Codec, sketch, to_plain_json
from perdure_checkpoint._errors import InvalidInput, NotStorable, PerdureError, did_you_mean
from perdure_checkpoint._tools import ToolSpec
from perdure_graph._builder import NodeFunction, Update
from perdure_graph._context import Context, SyncContext
from perdure_graph._errors import GraphError
from perdure_graph._outputs import into, writing
from perdure_graph._plan import is_async, unwrapped
from perdure_graph._questions import Deny, Outcome, schema_of
from perdure_graph._retry import Retry
from perdure_graph._routing import END, Command
from perdure_graph._steps import Options, Recover

from ._arguments import FromSchema, FromSignature, Parameters
from ._messages import storable

P = ParamSpec("P")
R = TypeVar("R")

Approval: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class OutcomeUnknown(PerdureError):
    """A tool raises this when it cannot tell whether it took effect, as when a connection drops after the request.

    Unless the tool is idempotent, the model is told nothing: the tool's `recover` is asked, and then a person.
    """


class ToolOptions(TypedDict, total=False):
    approval: Approval
    idempotent: bool
    recover: Recover | None
    retry: Retry | None
    timeout: float | None


class Toolset(Protocol):
    """A source of tools that are known only once something is running, such as an MCP server."""

    async def list_tools(self) -> "Sequence[Tool[..., Any]]":
        """The tools on offer. It is asked before each model call and each tool call, so it should keep its list."""
        ...


class Tool(Generic[P, R]):
    """A function with what a model needs to call it. Calling the tool itself just calls the function."""

    def __init__(
        self,
        fn: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        approval: Approval = False,
        idempotent: bool = False,
        recover: Recover | None = None,
        retry: Retry | None = None,
        timeout: float | None = None,
    ) -> None:
        if not callable(fn):
            hint = f" To name one, write @tool(name={fn!r:.60})." if isinstance(fn, str) else ""
            raise GraphError(f"A tool is a function, an Agent or a toolset, not {fn!r:.60}.{hint}")
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.name: str = name or unwrapped(fn).__name__
        self.approval, self.idempotent, self.recover = approval, idempotent, recover
        self.retry, self.timeout = retry, timeout
        self._description = description
        if not _NAME.fullmatch(self.name):
            raise GraphError(
                f"Providers take a tool's name of 1 to 64 letters, digits, '_' and '-', not {self.name!r:.80}. "
                "Give it one: tool(fn, name=...)."
            )
        if not isinstance(approval, bool) and not callable(approval):
            raise GraphError(f"The approval of tool {self.name!r} is True, False or a function, not {approval!r}.")
        if not isinstance(retry, Retry | None):
            raise GraphError(f"The retry of tool {self.name!r} must be a Retry, as in Retry(3), not {retry!r}.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise GraphError(f"The timeout of tool {self.name!r} must be a number of seconds above 0, not {timeout!r}.")

    @staticmethod
    def from_schema(
        fn: Callable[[dict[str, Any]], Any],
        *,
        name: str,
        description: str = "",
        parameters: Mapping[str, Any],
        **options: Unpack[ToolOptions],
    ) -> "Tool[..., Any]":
        """A tool whose arguments a JSON Schema describes. `fn` gets them as one dict, once they fit it."""
        made = Tool(fn, name=name, **options)
        made._parameters = FromSchema(fn, description, parameters)
        return made

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """A method that is a tool binds as any method does."""
        if instance is None or not inspect.isfunction(self.fn):
            return self
        bound = copy.copy(self)
        bound.fn = vars(bound)["__wrapped__"] = self.fn.__get__(instance)
        for cached in ("_parameters", "spec"):
            vars(bound).pop(cached, None)
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"

    @functools.cached_property
    def spec(self) -> ToolSpec:
        """The name, description and parameters that a model is shown."""
        known = [*self._parameters.schema.get("properties", ()), "ctx"]
        for wanted in _keywords(self.approval) or ():
            if wanted not in known:
                raise GraphError(
                    f"The approval function of tool {self.name!r} takes {wanted!r}, but it is given the tool's "
                    f"arguments by name. {did_you_mean(wanted, known)}"
                )
        return ToolSpec(self.name, self._description or self._parameters.description, self._parameters.schema)

    def as_node(
        self,
        arguments: Callable[[Any], Mapping[str, Any]] | None = None,
        *,
        output: str | Callable[[Any], Update] | None = None,
        denied: Callable[[Deny], Update] | None = None,
    ) -> NodeFunction:
        """A node that calls this tool with `arguments(state)`, or else the state's fields of the same names.

        `output` is the field that takes the result, or a function from the result to an update. A call that is denied
        ends its branch, unless `denied` gives an update to go on with.
        """
        names, codec = self.spec.parameters.get("properties", {}), Codec([self._parameters.returns])

        def keep(result: Any) -> Any:
            try:
                codec.encode(result)
            except NotStorable:  # of a class that no annotation names; the field that takes it rebuilds it
                return plain(result)
            return result

        async def node(state: Any, ctx: Context) -> Update:
            given = arguments(state) if arguments else _fields(state, names)
            values = self._checked(given, from_json=False)
            if await self._needs_approval(ctx, given, values):
                decision = await ctx.approve(self.name, given, schema=self.spec.parameters)
                if isinstance(decision, Deny):
                    return denied(decision) if denied else Command(goto=END)
                given = decision.arguments or {}
                values = self._checked(given, from_json=False)
            result = await self._perform(ctx, given, values, keep)
            # For history and streams: the journal holds only a fingerprint of a step's arguments.
            ctx.emit({"tool_call": {"name": self.name, "arguments": plain(given), "result": plain(result)}})
            if isinstance(output, str):
                return into(ctx, output, result)
            return output(result) if output else None

        return storing(writing(node, output, arguments=arguments, denied=denied), self._parameters.returns)

    @functools.cached_property
    def _parameters(self) -> Parameters:
        # Worked out on first use, when the classes that the annotations name have been defined.
        return FromSignature(self.fn, self.name)

    @functools.cached_property
    def _returns(self) -> Any:
        """What an `Outcome.done` must be: of the return type, if a person could give one."""
        return self._parameters.returns if schema_of(self._parameters.returns) is not None else Any

    def _checked(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        try:
            return self._parameters.check(arguments, from_json=from_json)
        except InvalidInput as error:
            raise InvalidInput(f"The arguments do not fit tool {self.name!r}: {error}.") from error

    async def _needs_approval(
        self, ctx: Context, shown: Mapping[str, Any], values: Mapping[str, Any], had_rule: bool = False
    ) -> bool:
        if self.approval is True or not (self.approval or had_rule):
            return self.approval
        decide: Callable[..., Any] = self.approval or (lambda: False)
        wanted = _keywords(decide)
        offered = {**values, "ctx": _context_for(decide, ctx)}
        named = values if wanted is None else {name: offered.get(name) for name in wanted}
        # Recorded, so that a rule that has changed by the time of the answer cannot overturn a denial. The arguments
        # are in the name, so that a run resumed with others is decided anew.
        name = f"{self.name} needs approval? {hashlib.blake2b(sketch(shown), digest_size=8).hexdigest()}"
        return bool(await ctx.step(name, _then(lambda: decide(**named), bool, is_async(decide)), idempotent=True))

    async def _perform(
        self,
        ctx: Context,
        shown: Mapping[str, Any],
        values: Mapping[str, Any],
        keep: Callable[[Any], Any],
        last: bool = False,
    ) -> Any:
        """Make the call as a step. `shown` identifies it and appears in questions; `keep` makes its result storable."""
        call = _then(lambda: self._parameters.call(values, _context_for(self.fn, ctx)), keep, is_async(self.fn))
        recover = self.recover and _keeping(self.recover, keep)
        options = Options(self.idempotent, recover, self.retry, self._returns, self.timeout, last)
        return await ctx._step(self.name, functools.partial(call, **shown), (), options)


@overload
def tool(
    fn: Callable[P, R], /, *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Any = None, /, **options: Any) -> Any:
    """Make a tool of a function, plain or async. Its signature and docstring tell the model how to call it.

    `approval` is True, or a function of any of the arguments that says whether a person must approve the call.
    `idempotent`, `recover`, `retry` and `timeout` are those of `ctx.step`.
    """
    if fn is None:
        return functools.partial(tool, **options)
    inner = fn
    while inner is not None and not isinstance(inner, Tool):
        inner = inner.func if isinstance(inner, functools.partial) else getattr(inner, "__wrapped__", None)
    if inner is None:
        return Tool(fn, **options)
    # A tool inside a partial or another decorator keeps its options. Above all, it keeps its need for approval.
    kept = {name: getattr(inner, name) for name in ("name", *ToolOptions.__annotations__)}
    options = kept | {"description": inner._description} | options
    if inner is not fn:
        return Tool(fn, **options)
    changed = copy.copy(inner)
    Tool.__init__(changed, inner.fn, **options)
    vars(changed).pop("spec", None)
    return changed


def name_of_tool(given: Any) -> str:
    """For a name, a tool, an agent or a function: the name that a model calls it by."""
    name = given if isinstance(given, str) else getattr(given, "name", None) or getattr(given, "__name__", repr(given))
    return name if isinstance(given, str) else re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def storing(node: NodeFunction, *types: Any) -> NodeFunction:
    """Let a node put these types in a field that does not name them. A graph knows the types that its nodes take."""
    node.__annotations__["state"] = GenericAlias(tuple, types)
    return node


def plain(result: Any) -> Any:
    """A result as JSON's own values. It cannot fail: the tool has had its effect, and must not seem to have failed."""
    if isinstance(result, str):
        return storable(str.__str__(result))
    try:
        converted = to_plain_json(showable(result, "the result"))
        Codec().encode(converted)
    except ValueError:
        return storable(brief(result, MAX_BYTES))
    return converted


def _then(call: Callable[..., Any], convert: Callable[[Any], Any], on_loop: bool) -> Callable[..., Any]:
    """`convert(call(...))`, as async as `call` is, so that plain code still gets a thread. Keywords are dropped."""

    async def later(result: Awaitable[Any]) -> Any:
        return convert(await result)

    def blocking(*args: Any, **_: Any) -> Any:
        result = call(*args)
        return later(result) if inspect.isawaitable(result) else convert(result)

    async def awaiting(*args: Any, **_: Any) -> Any:
        return await later(call(*args))

    return awaiting if on_loop else blocking


def _keeping(recover: Recover, keep: Callable[[Any], Any]) -> Recover:
    def convert(outcome: Any) -> Any:
        return Outcome.done(keep(outcome.value)) if isinstance(outcome, Outcome) and outcome.kind == "done" else outcome

    return functools.wraps(recover)(_then(recover, convert, is_async(recover)))


def _context_for(fn: Any, ctx: Context) -> Context | SyncContext:
    return ctx if is_async(fn) or is_async(unwrapped(fn)) else SyncContext(ctx._attempt)


def _keywords(fn: Approval) -> list[str] | None:
    """The names that a function takes, or None if it takes any."""
    parameters = inspect.signature(fn).parameters.values() if callable(fn) else ()
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]


def _fields(state: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(state, Mapping):
        return {name: state[name] for name in names if name in state}
    return {name: getattr(state, name) for name in names if hasattr(state, name)}
