"""Tools: functions that a model may call, each call a recorded step."""

import copy
import functools
import hashlib
import inspect
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from types import GenericAlias
from typing import (
    Any,
    Generic,
    Literal,
    NoReturn,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    Unpack,
    overload,
)

from perdure_checkpoint.codec import MAX_BYTES, Codec, canonical_bytes
from perdure_checkpoint.errors import InvalidInput, NotFound, NotStorable, PerdureError
from perdure_graph.calls import Recover
from perdure_graph.definition import END, Command, NodeFunction, Retry, Undo, Update, into, is_async, writing
from perdure_graph.errors import GraphError, OutcomeUnknown, storable_text
from perdure_graph.functions import StepFunction, Workflow
from perdure_graph.runs import Approve, Deny, schema_of
from perdure_session.tools import ToolSpec

from ...context import Context, SyncContext
from ...display import DEFAULTS
from ..conversation import Message, ToolCall, result_of
from ..engine import (
    ToolUse,
    approve_with_check,
    can_store,
    has_asked_approval,
    options_of_step,
    pure_step,
    sync_context,
    tool_step,
    without_secrets,
)
from .defaults import Default, defaults_in, repeatable, values_with
from .input_requests import InputRequired, Resumed, ask_for_input
from .iterators import read_iterators
from .lost_replies import detect_lost_reply
from .model_json import parse_arguments, with_plain_numbers
from .options import DEFAULT_OPTIONS, ToolOptions, option_error
from .parameters import (
    Approval,
    FromSchema,
    FromSignature,
    Parameters,
    check_approval_rule,
    innermost,
    layers,
    rule_arguments,
)
from .results import (
    converting,
    converting_recovered,
    fitted_plain,
    for_model,
    message_fields,
    pictures_of,
    plain,
    was_not_kept,
)
from .undos import declare_undo, result_type

P = ParamSpec("P")
R = TypeVar("R")

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every provider accepts

ApprovalMode: TypeAlias = Literal["never", "always", "sometimes"]


class Toolset(Protocol):
    """A source of tools that are known only once something is running, such as an MCP server.

    It may also have `reminder(left_out)`, which is given the messages that trimming has left out, and returns text to
    send in their place, or None.
    """

    async def list_tools(self) -> Sequence[Callable[..., Any]]:
        """The tools on offer. It is asked before each model call and each tool call, so it should keep its list."""
        ...


class Tool(Generic[P, R]):
    """A function with what a model needs to call it, usually made by `@tool`. Calling it just calls the function.

    `fn`, `name` and the options can be read as attributes. To change one, make another tool: `tool(old, timeout=5)`.
    """

    approval: Approval
    approval_timeout: float | None
    idempotent: bool
    recover: Recover | None
    retry: Retry | None
    timeout: float | None
    undo: Callable[..., object] | None

    _applies_timeout = False  # whether `_invoke` keeps to `timeout` itself, in place of its step

    def __init__(
        self,
        fn: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        if isinstance(fn, Workflow):
            raise GraphError(f"{fn!r} goes in an agent's tools as it is. For an approval, call ctx.approve in it.")
        if hasattr(fn, "as_tool"):
            raise GraphError(f"To give {fn!r} the options of a tool, call its as_tool(...).")
        if not callable(fn):
            hint = f" To name one, write @tool(name={fn!r:.60})." if isinstance(fn, str) else ""
            raise GraphError(f"A tool is a function, an Agent or a toolset, not {fn!r:.60}.{hint}")
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        # A tool inside a partial or another decorator keeps its options. Above all, it keeps its need for approval.
        inner, target = _tool_inside(fn), innermost(fn)
        self.name: str = inner.name if inner else target.__name__
        self._description: str | None = inner._description if inner else None
        self._undo: Undo | None = None
        vars(self).update(DEFAULT_OPTIONS)
        for layer in reversed(list(layers(fn))):
            is_tool = isinstance(layer, Tool)
            vars(self).update(
                {key: getattr(layer, key) for key in DEFAULT_OPTIONS} if is_tool else options_of_step(layer)
            )
        self._change(name, description, options)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise GraphError(f"Tool {self.name!r} yields, but a call has one result. Return a list.")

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
        fn: Any = self.fn
        if instance is None or not (inspect.isfunction(self.fn) or isinstance(self.fn, StepFunction)):
            return self
        bound = copy.copy(self)
        bound.fn = vars(bound)["__wrapped__"] = fn.__get__(instance)
        for cached in ("_parameters", "spec"):
            vars(bound).pop(cached, None)
        bound._undo = declare_undo(self.name, bound.fn, self.undo, self.recover)
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"

    @functools.cached_property
    def spec(self) -> ToolSpec:
        """The name, description and parameters that a model is shown."""
        check_approval_rule(self.approval, self.name, self._parameters.names)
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
            except NotStorable:  # no annotation names its class, so the field that takes it rebuilds it
                result = fitted_plain(result)
            if output and self.idempotent and was_not_kept(result):
                raise too_large()  # inside the step, so that `resume` calls the mended tool
            return result

        def too_large() -> NotStorable:
            return NotStorable(
                f"Tool {self.name!r} ran, but its result is larger than {MAX_BYTES >> 20} MiB or has no end, and was "
                "not kept. Have the tool keep it in a file, and return the file's name."
            )

        async def node(state: Any, ctx: Context) -> Update:
            given = arguments(state) if arguments else _fields(state, names)
            values = self._checked(given, from_json=False)
            # An approval that earlier code asked for is still waited for, so that a denial stands.
            if has_asked_approval(ctx, self.name, given) or await self._needs_approval(ctx, given, values):
                decision, made = await self._decision(ctx, given, values, from_json=False)
                if isinstance(decision, Deny):
                    return denied(decision) if denied else Command(goto=END)
                given = decision.arguments or {}
                values = self._as_approved(given, self._checked(given, from_json=False), made, from_json=False)
            result = await self._perform(ctx, given, values, keep)
            # For history and streams: the journal holds only a fingerprint of a step's arguments.
            ctx.emit({"tool_call": {"name": self.name, "arguments": plain(given), "result": fitted_plain(result)}})
            if output and was_not_kept(result):
                raise too_large()
            if isinstance(output, str):
                return into(ctx, output, result)
            return output(result) if output else None

        return declare_stored_types(writing(node, output, arguments=arguments, denied=denied), self._parameters.returns)

    def _change(self, name: str | None, description: str | None, options: Mapping[str, Any]) -> None:
        self.name, self._description = name or self.name, description or self._description
        if not isinstance(self.name, str) or not TOOL_NAME.fullmatch(self.name):
            raise GraphError(
                f"Providers take a tool's name of 1 to 64 letters, digits, '_' and '-', not {self.name!r:.80}. "
                "Give it another with name=, as in tool(fn, name=...)."
            )
        if wrong := option_error(options):
            raise GraphError(f"In tool {self.name!r}, {wrong}")
        vars(self).update(options)
        vars(self).pop("spec", None)
        if not self._undo or name or options.keys() & {"undo", "recover"}:
            self._undo = declare_undo(self.name, self.fn, self.undo, self.recover)

    @functools.cached_property
    def _parameters(self) -> Parameters:
        # Worked out on first use, when the classes that the annotations name have been defined.
        return FromSignature(self.fn, self.name)

    @functools.cached_property
    def _returns(self) -> Any:
        """The type that an `Outcome.done` must have: the return type, if a person could write a value of it."""
        return self._parameters.returns if schema_of(self._parameters.returns) is not None else Any

    def _checked(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        try:
            return self._parameters.check(arguments, from_json=from_json)
        except InvalidInput as error:
            raise InvalidInput(f"The arguments do not fit tool {self.name!r}: {error}.") from error

    async def _needs_approval(
        self, ctx: Context, shown: Mapping[str, Any], values: Mapping[str, Any], had_rule: bool = False
    ) -> bool:
        """`had_rule` says that the tool had a rule when the call was made, so its decision may be on record."""
        if self.approval is True or not (self.approval or had_rule):
            return self.approval
        decide: Callable[..., Any] = self.approval or (lambda: False)
        named = rule_arguments(decide, {**self._parameters.presets, **values}, context_for(decide, ctx))
        # Recorded, so that a rule that has changed by the time of the answer cannot overturn a denial. The arguments
        # are in the name, so that a run resumed with others is decided anew.
        name = f"{self.name} needs approval? {_digest(shown)}"
        rule = converting(lambda: decide(**named), bool, is_async(decide))
        return bool(await pure_step(ctx, name, rule))

    async def _decision(
        self, ctx: Context, shown: Mapping[str, Any], values: dict[str, Any], *, from_json: bool
    ) -> tuple[Approve | Deny, list[Default]]:
        """With the defaults that factories made for the approver to see, in the arguments that were not edited."""

        def check(edited: Mapping[str, Any]) -> dict[str, Any]:
            return self._checked(plain(edited) if from_json else edited, from_json=from_json)

        form = self._parameters.form_for(as_json := plain(shown))
        defaults = list(defaults_in(form, as_json, values))
        if made := [each for each in defaults if each.is_made]:
            kept = [[list(each.place), each.value] for each in repeatable(made, shown, values, check)]
            recorded = await pure_step(ctx, f"{self.name} has defaults {_digest(shown)}", lambda: kept)
            made = [Default(tuple(place), value) for place, value in recorded]
        if defaults:
            known = [*(each for each in defaults if not each.is_made), *made]
            form = form | {DEFAULTS: {".".join(map(str, each.place)): each.value for each in known}}
        try:
            decision = await approve_with_check(ctx, self.name, shown, form, self.approval_timeout, check)
        except TimeoutError:
            return Deny("Nobody approved it in time."), []
        approved = plain(decision.arguments) if made and isinstance(decision, Approve) else {}
        return decision, [each for each in made if approved.get(each.place[0]) == as_json.get(each.place[0])]

    def _as_approved(
        self, arguments: Mapping[str, Any], values: dict[str, Any], made: list[Default], *, from_json: bool
    ) -> dict[str, Any]:
        if not made:
            return values
        now = list(defaults_in(self._parameters.form_for(as_json := plain(arguments)), as_json, values))
        return values_with(made, now, arguments, values, functools.partial(self._checked, from_json=from_json))

    async def _perform(
        self,
        ctx: Context,
        shown: Mapping[str, Any],
        values: Mapping[str, Any],
        keep: Callable[[Any], Any],
        ends_task: bool = False,
        call_id: str | None = None,
    ) -> Any:
        """Make the call as a step. `shown` identifies it and appears in questions; `keep` makes its result storable.

        A call that asks for input takes one more step after each answer.
        """
        resumed: Resumed | None = None

        def run() -> Any:
            return read_iterators(self._invoke(values, ctx, resumed))

        undo = self._undo
        needs_result = undo is not None and "result" in undo.parameters
        returns = result_type(undo) if undo and needs_result else self._returns

        def stored(result: Any) -> Any:
            """An undo is given what the function returned, so that is recorded in place of what a model reads."""
            return result if needs_result and can_store(ctx, result, returns) else keep(result)

        call = converting(lambda: detect_lost_reply(run, self.retry, self.idempotent), stored, is_async(self.fn))
        while True:
            try:
                return await tool_step(
                    ctx,
                    self.name,
                    functools.partial(call, **shown),
                    ToolUse(call_id, shown),
                    ends_task=ends_task,
                    idempotent=self.idempotent,
                    recover=self.recover and converting_recovered(self.recover, stored),
                    retry=self.retry,
                    returns=returns,
                    timeout=None if self._applies_timeout else self.timeout,
                    undo=undo,
                    undo_arguments=undo and self._parameters.by_name(values),
                    hands_on=(InputRequired,),
                )
            except InputRequired as error:
                required = error
            # Outside the handler, where a call would count as a clean-up.
            resumed = await ask_for_input(ctx, required, self.approval_timeout)

    def _invoke(self, values: Mapping[str, Any], ctx: Context, resumed: Resumed | None) -> Any:
        return self._parameters.call(values, context_for(self.fn, ctx))

    async def _describe_failure(self, error: Exception, ctx: Context) -> str | None:
        """What the model is told of a call that raised. None if the error is to fail the run."""
        if isinstance(error, OutcomeUnknown) and not self.idempotent:  # it gets here only once `recover` has said so
            text = storable_text(str(error)).rstrip(".")
            return f"{text}. A check has since shown that the call did not take effect."
        return str(error) if isinstance(error, PerdureError) else f"{type(error).__name__}: {error}".removesuffix(": ")


@overload
def tool(
    fn: Callable[P, R], /, *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Any = None, /, *, name: str | None = None, description: str | None = None, **options: Any) -> Any:
    """Make a tool of a function, plain or async. Its signature and docstring tell the model how to call it.

    `approval` is True, or a function of any of the arguments that says whether a person must approve the call. One that
    nobody has approved after `approval_timeout` seconds is denied.
    `idempotent`, `recover`, `retry` and `timeout` are those of `ctx.step`. A timeout, a lost connection or a server's
    error leaves the call's outcome unknown. An idempotent tool that has read its key is first tried again under that
    key, and one that has not reports the error to the model.
    `undo` takes back a call's effect, and is given any of the tool's parameters by name, its `result`, and `ctx`.
    """
    if fn is None:
        return functools.partial(tool, name=name, description=description, **options)
    if not isinstance(fn, Tool):
        return Tool(fn, name=name, description=description, **options)
    changed = copy.copy(fn)
    changed._change(name, description, options)
    return changed


async def answer_call(
    tool: Tool[..., Any] | None, call: ToolCall, approval: ApprovalMode, ctx: Context, *, ends_task: bool
) -> Message:
    """Check, approve and make a model's call. An error that the model could act on becomes the result.

    `tool` is None if it has been removed since the model called it. `approval` is what the tool needed at that time.
    """
    tool = tool or _failing(call.name, NotFound(f"The tool {call.name!r} is no longer available."))
    edited = None
    try:
        written = parse_arguments(call.arguments)
    except InvalidInput as error:
        return result_of(call, str(error), tool_is_error=True)
    arguments = with_plain_numbers(written)
    callee, values = _prepared(tool, written)
    had_rule = approval == "sometimes"
    if callee is tool and (approval == "always" or await tool._needs_approval(ctx, arguments, values, had_rule)):
        decision, made = await tool._decision(ctx, arguments, values, from_json=True)
        if isinstance(decision, Deny):
            reason = f" The reason given: {decision.reason}" if decision.reason else ""
            return result_of(call, f"The call was denied, and the tool did not run.{reason}", tool_is_error=True)
        if (approved := plain(decision.arguments)) != arguments:
            untouched = {key: written[key] for key in approved if repr(written.get(key, ...)) == repr(approved[key])}
            arguments, edited, written = approved, json.dumps(approved, ensure_ascii=False), approved | untouched
            callee, values = _prepared(tool, written)
        if callee is tool:
            values = tool._as_approved(written, values, made, from_json=True)
    began = time.monotonic()
    try:
        result = await callee._perform(ctx, arguments, values, for_model, ends_task, call.id)
        fields, failed = message_fields(result), False
    except Exception as error:
        if (description := await callee._describe_failure(error, ctx)) is None:
            raise
        fields, failed = {"content": without_secrets(ctx, description)} | pictures_of(error), True
    duration = round((time.monotonic() - began) * 1000)
    return result_of(call, tool_args=edited, tool_is_error=failed, duration_ms=duration, **fields)


def _digest(arguments: Mapping[str, Any]) -> str:
    return hashlib.blake2b(canonical_bytes(arguments), digest_size=8).hexdigest()


def _prepared(tool: Tool[..., Any], arguments: Mapping[str, Any]) -> tuple[Tool[..., Any], dict[str, Any]]:
    try:
        return tool, tool._checked(arguments, from_json=True)
    except InvalidInput as error:
        return _failing(tool.name, error, idempotent=tool.idempotent, recover=tool.recover), {}


def _failing(name: str, error: Exception, **options: Unpack[ToolOptions]) -> Tool[..., Any]:
    """A stand-in for a tool that cannot be called now, though an earlier try may have called it.

    The tool may have been removed since, or a validator may have changed its mind. The stand-in has the same
    records, so a result is replayed, and a call that was cut short is still asked about.
    """

    async def fail(arguments: dict[str, Any]) -> NoReturn:
        raise error

    return Tool.from_schema(fail, name=name, parameters={"type": "object"}, **options)


def name_of_tool(given: Any) -> str:
    """For a name, a tool, an agent or a function: the name that a model calls it by."""
    name = given if isinstance(given, str) else getattr(given, "name", None) or getattr(given, "__name__", repr(given))
    return name if isinstance(given, str) else re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def declare_stored_types(node: NodeFunction, *types: Any) -> NodeFunction:
    """Let a node store these types in a field that does not name them. A graph reads them from its annotations."""
    node.__annotations__["state"] = GenericAlias(tuple, types)
    return node


def _tool_inside(fn: Any) -> Tool[..., Any] | None:
    return next((layer for layer in layers(fn) if isinstance(layer, Tool)), None)


def context_for(fn: Any, ctx: Context) -> Context | SyncContext:
    return ctx if is_async(fn) or is_async(innermost(fn)) else sync_context(ctx)


def _fields(state: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(state, Mapping):
        return {name: state[name] for name in names if name in state}
    return {name: getattr(state, name) for name in names if hasattr(state, name)}
