"""One run of another framework's agent, as steps of the node that it runs in. Every adapter is built on this.

The run begins with a step that is known by the agent's name and its prompt, and whose result is a random token. Each
later call has a call id made of that token and the call's place in the conversation. So no request is compared or
stored, and instructions, tools and settings may differ on a replay.
"""

import asyncio
import functools
import hashlib
import inspect
import json
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from perdure_checkpoint.codec import canonical_bytes
from perdure_checkpoint.errors import NotStorable
from perdure_checkpoint.system import escape_surrogates
from perdure_graph.definition import is_async
from perdure_graph.errors import (
    GraphError,
    LimitExceeded,
    OutcomeUnknown,
    ReplayMismatch,
    StepFailed,
    storable_text,
    summary,
)
from perdure_graph.redaction import scrubbed
from perdure_graph.runs import Deny, Usage

from ..agents import (
    CallingNode,
    Message,
    ModelError,
    TokenUsage,
    ToolUse,
    as_text,
    check_approval_rule,
    context_for,
    for_model,
    plain,
    raise_if_lost,
    rule_arguments,
    tool_step,
    without_secrets,
)
from .changes import ContextChanges
from .crossing import Back, from_coroutine, from_thread
from .settings import OWN_RESULT, ToolSettings

# The names of steps. No tool's name has a space.
_RUN, _MODEL = "agent run", "model call"

NOT_FOR_A_MODEL = (GraphError, LimitExceeded, NotStorable, ReplayMismatch)  # they are to fail the run


@dataclass(frozen=True)
class Reply:
    """What a model's call gave. `data` is recorded, and must be storable. `message` is for history and `Limits`."""

    data: Any
    message: Message


@dataclass(frozen=True)
class Call:
    """A model's call of a tool. `arguments` are as the model wrote them, and `schema` is what edited ones must fit.

    `values` are the arguments once they are validated, for an approval rule or an undo. `timeout` is the framework's.
    A call that only `runs_an_agent` is not a step, so that the calls of that agent can be.
    """

    id: str
    name: str
    arguments: Mapping[str, Any]
    schema: Mapping[str, Any] = field(default_factory=dict)
    values: Mapping[str, Any] | None = None
    timeout: float | None = None
    runs_an_agent: bool = False

    def validated_by(self, model: type[BaseModel]) -> "Call":
        """With the `values` that a pydantic model of its parameters gives, unless the arguments do not fit that."""
        try:
            return replace(self, values=dict(model.model_validate(self.arguments)))
        except ValidationError:
            return self


@dataclass(frozen=True)
class Result:
    """What a tool's call gave. `value` is what the model reads, and `data` is anything else that the adapter must keep.

    A denial, or an outcome that a person reported, has no `data`. `edited` has an approver's arguments.
    """

    value: Any
    data: Any = None
    is_error: bool = False
    edited: Mapping[str, Any] | None = None

    @property
    def text(self) -> str:
        """`value` as text, after a note of any edit."""
        note = f"It ran with other arguments, which whoever approved it gave: {json.dumps(self.edited)}\n"
        return note * (self.edited is not None) + as_text(self.value)


@dataclass
class _ToolBody:
    options: Mapping[str, Any]
    around: "_ToolBody | None"
    # Of the agents that it runs:
    lost: OutcomeUnknown | None = None  # what a tool raised
    effect: str | None = None  # the last tool that may have had one


_INSIDE: ContextVar[_ToolBody | None] = ContextVar("perdure_tool_body", default=None)


class _Lost(BaseException):
    """Carries a lost reply from a tool to its step, past the framework's `except Exception`."""


def stop_if_lost(error: BaseException) -> None:
    """Call this with a tool's exception where the framework is about to catch it, and to tell the model or try again.

    If it stands for a lost reply, this raises a `BaseException` that ends the step with an unknown outcome.
    """
    if (body := _INSIDE.get()) and body.options.get("step", True) and isinstance(error, Exception):
        try:
            _raise_if_lost(error, body)
        except OutcomeUnknown as unknown:
            raise _Lost(unknown) from None


class AgentRun:
    """Records the calls of one run of an agent. Its methods may be called from any thread or event loop of the node.

    Inside a step, as in a tool that runs another agent, nothing can be recorded. Calls are then made directly, and only
    counted, and a lost reply leaves the step around them in doubt.
    """

    def __init__(
        self, node: CallingNode, agent: str, prompt: Any, said: str, tools: ToolSettings, context: Any
    ) -> None:
        self._node, self._ctx, self._agent, self._said, self.tools = node, node.ctx, agent, said, tools
        self._prompt = hashlib.blake2b(canonical_bytes(prompt), digest_size=8).hexdigest()
        self._changes = ContextChanges(context, node.ctx.deps)
        self._around, self._lost = _INSIDE.get(), list[OutcomeUnknown]()
        self._lock, self._token, self._note = asyncio.Lock(), "", None
        self._replies, self._occurrences = 0, Counter[tuple[int, str]]()

    @classmethod
    def begin(cls, agent: str, prompt: Any, said: str, tools: ToolSettings, context: Any = None) -> Self | None:
        """A run of the node that is calling, or None outside a node.

        `prompt` is the user's input, which must be the same on every try, and `said` is its text, for history. What
        tools change in `context` is changed again on a replay.
        """
        node = CallingNode.find()
        return cls(node, agent, prompt, said, tools, context) if node else None

    async def start(self, note: Any = None) -> Any:
        """Record that the run has begun, which its first call otherwise does. Returns the `note` of the first try."""
        return await from_coroutine(self._node, lambda _: self._start(note))

    def start_sync(self, note: Any = None) -> Any:
        """As `start`, blocking."""
        return from_thread(self._node, lambda _: self._start(note))

    async def model(self, call: Callable[[], Awaitable[Reply]]) -> Any:
        """Call the model, unless this reply is on record. Returns the reply's `data`."""
        return await from_coroutine(self._node, functools.partial(self._model, call))

    def model_sync(self, call: Callable[[], Reply]) -> Any:
        """As `model`, blocking."""
        return from_thread(self._node, functools.partial(self._model, call))

    async def tool(self, call: Call, invoke: Callable[[Mapping[str, Any] | None], Awaitable[Result]]) -> Result:
        """Get any approval, and make the call as a step. `invoke` is given the arguments if they were edited."""
        return await from_coroutine(self._node, functools.partial(self._tool, call, invoke))

    def tool_sync(self, call: Call, invoke: Callable[[Mapping[str, Any] | None], Result]) -> Result:
        """As `tool`, blocking."""
        timeout = self.tools.of(call.name).get("timeout") or call.timeout
        return from_thread(self._node, functools.partial(self._tool, call, invoke), may_time_out=bool(timeout))

    async def approve(self, call: Call) -> Mapping[str, Any] | Result:
        """Ask about a call that the framework wants approved. Returns the arguments to use, or the denial."""

        async def work(_: Back) -> Mapping[str, Any] | Result:
            await self._start()
            decision = await self._decision(call, self._next_id(f"approval of {call.id}"))
            return self._told(call, decision) if isinstance(decision, Result) else decision

        return await from_coroutine(self._node, work)

    async def step(self, name: str, place: str, call: Callable[[], Awaitable[Any]], *, idempotent: bool) -> Any:
        """Record any other work of the framework's. Calls with one `name` and `place` must come in the same order."""

        async def work(back: Back) -> Any:
            async def body() -> Any:
                return await back(call)

            await self._start()
            call_id = self._next_id(f"{name} at {place}")
            if self._node.is_inside_step:
                return await body()
            if idempotent:
                return await self._node.spending_step(name, call_id, body)
            return await self._ctx.step(name, body, call_id=call_id)

        return await from_coroutine(self._node, work)

    def check_tools(self, offered: Collection[str]) -> None:
        """Call this with the names of the agent's tools, before each call of the model."""
        self.tools.warn_of_misspellings(offered)
        for name in offered if self._node.is_inside_step else ():
            if self.tools.of(name).get("approval"):  # said now, before the agent has done anything
                raise GraphError(
                    f"Agent {self._agent!r} runs inside a step or tool, where nobody can be asked to approve {name!r}. "
                    'Run it from the workflow, or give the tool that runs it the option "step": False.'
                )

    async def removed_tools(self, offered: Collection[str]) -> list[str]:
        """The tools that the next reply may call, because it is on record, but that the agent no longer has.

        Offer a stand-in for each, or the framework would tell the model that a call which was made is unknown.
        """
        if not self._token:  # on the first try too, so that the same coroutine begins the run on every try
            await self.start()
        if not self._node.has_records:
            return []
        turn = self._replies + 1
        calls, _ = self._node.result_to_replay(_MODEL, f"{self._token}/{turn}") or ([], None)
        made = {name for call_id, name in calls if name not in offered and self._has(name, self._id(turn, call_id, 1))}
        return sorted(made)

    def is_on_record(self, name: str, call_id: str) -> bool:
        """Whether an earlier try began this call of a tool, or asked for its approval."""
        return self._has(name, self._id(self._replies, call_id, self._occurrences[self._replies, call_id] + 1))

    def _has(self, name: str, call_id: str) -> bool:
        return self._node.has_step(name, call_id) or self._node.has_approval(call_id)

    def _id(self, turn: int, what: str, occurrence: int) -> str:
        return f"{self._token}/{turn}/{storable_text(what)[-300:]}/{occurrence}"

    def _next_id(self, what: str) -> str:
        """A framework may make a call again, as after an approval of its own, and some models repeat their ids."""
        self._occurrences[self._replies, what] += 1
        return self._id(self._replies, what, self._occurrences[self._replies, what])

    async def _start(self, note: Any = None) -> Any:
        async def begin(agent: str, prompt: str) -> Any:
            if self._said:
                self._log(Message(role="user", content=escape_surrogates(self._said)), in_step=True)
            return [secrets.token_hex(6), note]

        if self._lost:
            raise self._lost[0]
        if not self._token:
            async with self._lock:
                if not self._token and self._node.is_inside_step:
                    self._token, self._note = await begin(self._agent, self._prompt)
                elif not self._token:
                    known_by = functools.partial(begin, agent=self._agent, prompt=self._prompt)
                    self._token, self._note = await self._node.naming_step(_RUN, known_by)
        return self._note

    async def _model(self, call: Callable[[], Any], back: Back) -> Any:
        async def body() -> Any:
            reply: Reply = await back(call)
            message = reply.message
            used = message.usage or TokenUsage()
            spent = Usage(0, used.input, used.output, used.cached_input, used.cost_usd)
            self._ctx.spend(spent, model=message.model, agent=message.agent)
            self._log(message, in_step=True)
            return [[[each.id, each.name] for each in message.tool_calls], reply.data]

        await self._start()
        self._replies += 1
        if self._node.is_inside_step:
            return (await body())[1]
        return (await self._node.spending_step(_MODEL, f"{self._token}/{self._replies}", body))[1]

    async def _tool(self, call: Call, invoke: Callable[..., Any], back: Back) -> Result:
        await self._start()
        call_id, options, edited = self._next_id(call.id), self.tools.of(call.name), None
        options = {**options, "step": False} if call.runs_an_agent else options
        if await self._needs_approval(call, call_id, options.get("approval", False)):
            if isinstance(decision := await self._decision(call, call_id), Result):
                return self._told(call, decision)
            if decision != call.arguments:
                call, edited = replace(call, arguments=decision, values=None), decision
        body = functools.partial(back, functools.partial(invoke, edited))
        if not options.get("step", True):
            return self._told(call, replace(await _delegating(call, body), edited=edited))
        around = None if options.get("idempotent") else self._around
        while around:
            around.effect, around = call.name, around.around
        if self._node.is_inside_step:
            return await self._unrecorded(call, body, options)
        with self._changes:
            return replace(await self._recorded(call, call_id, body, options), edited=edited)

    async def _needs_approval(self, call: Call, call_id: str, rule: Any) -> bool:
        """The records say what an earlier try decided, so a rule that has changed since cannot overturn a denial."""
        if self._node.has_records and self._node.has_approval(call_id):
            return True
        if not rule or self._node.has_step(call.name, call_id):
            return False
        if rule is True:
            return True
        if "properties" in call.schema:
            check_approval_rule(rule, call.name, [*call.schema["properties"], *_values(call)])
        named = rule_arguments(rule, _values(call), context_for(rule, self._ctx))
        decision = rule(**named) if is_async(rule) else await asyncio.to_thread(rule, **named)
        return bool(await decision if inspect.isawaitable(decision) else decision)

    async def _decision(self, call: Call, call_id: str) -> Mapping[str, Any] | Result:
        timeout, schema = self.tools.of(call.name).get("approval_timeout"), call.schema or None
        try:
            decision = await self._ctx.approve(
                call.name, call.arguments, schema=schema, timeout=timeout, call_id=call_id
            )
        except TimeoutError:
            decision = Deny("Nobody approved it in time.")
        if isinstance(decision, Deny):
            reason = f" The reason given: {decision.reason}" if decision.reason else ""
            return Result(f"The call was denied, and the tool did not run.{reason}", is_error=True)
        arguments: Mapping[str, Any] = plain(decision.arguments)
        return arguments

    async def _recorded(
        self, call: Call, call_id: str, body: Callable[[], Awaitable[Result]], options: Mapping[str, Any]
    ) -> Result:
        timeout, idempotent = options.get("timeout") or call.timeout, options.get("idempotent", False)
        made_here = False

        async def step(**_: Any) -> Any:
            nonlocal made_here
            began = time.monotonic()
            result = await _guarded(body, options)
            result, made_here = replace(result, value=for_model(result.value)), True
            self._told(call, result, round((time.monotonic() - began) * 1000))
            more = {"data": result.data, "is_error": result.is_error, "changes": self._changes.take()}
            return {OWN_RESULT: result.value} | {name: value for name, value in more.items() if value}

        try:
            stored = await tool_step(
                self._ctx,
                call.name,
                functools.partial(step, **call.arguments),
                ToolUse(call.id, call.arguments),
                ends_task=False,
                call_id=call_id,
                returns=Any,
                idempotent=idempotent,
                timeout=timeout,
                undo_arguments={"arguments": plain(_values(call))} if options.get("undo") else None,
                **{name: options.get(name) for name in ("recover", "retry", "undo")},
            )
        except NOT_FOR_A_MODEL:
            raise
        except Exception as error:
            text = str(error)
            if isinstance(error, OutcomeUnknown) and not idempotent:  # it gets here only once `recover` has said so
                text = f"{text.rstrip('.')}. A check has since shown that the call did not take effect."
            elif type(error) is not StepFailed and not (type(error) is TimeoutError and options.get("timeout")):
                self._told(call, Result(without_secrets(self._ctx, f"{type(error).__name__}: {error}"), is_error=True))
                raise  # the tool's own, which is the framework's to handle
            return self._told(call, Result(without_secrets(self._ctx, text), is_error=True))
        if not (isinstance(stored, dict) and OWN_RESULT in stored):
            return self._told(call, Result(for_model(stored)))
        if not made_here:
            self._changes.apply(stored.get("changes", []))
        return Result(stored[OWN_RESULT], stored.get("data"), stored.get("is_error", False))

    async def _unrecorded(
        self, call: Call, body: Callable[[], Awaitable[Result]], options: Mapping[str, Any]
    ) -> Result:
        try:
            return self._told(call, await _guarded(body, options))
        except OutcomeUnknown as unknown:
            if not options.get("idempotent"):
                # Whatever catches it on the way, this agent makes no more calls, and the tool around it is in doubt.
                self._lost.append(unknown)
                if self._around:
                    self._around.lost = unknown
            raise

    def _told(self, call: Call, result: Result, duration_ms: int | None = None) -> Result:
        """Only the call's own step knows its duration."""
        fields: dict[str, Any] = {"tool_call_id": call.id, "tool_name": call.name, "tool_is_error": result.is_error}
        message = Message(role="tool", content=as_text(result.value), duration_ms=duration_ms, **fields)
        self._log(message, in_step=duration_ms is not None)
        return result

    def _log(self, message: Message, *, in_step: bool) -> None:
        with suppress(ValueError):  # one that is too large for history must not fail a call that has been made
            emit = self._node.emit_now if in_step else self._ctx.emit
            emit({"message": message.model_dump(mode="json", exclude_defaults=True)})


async def _guarded(body: Callable[[], Awaitable[Result]], options: Mapping[str, Any]) -> Result:
    """The tool's result, or `OutcomeUnknown` for a lost reply."""
    token = _INSIDE.set(inside := _ToolBody(options, _INSIDE.get()))
    try:
        result = await body()
    except _Lost as lost:
        raise lost.args[0] from lost.args[0].__cause__
    except Exception as error:
        _raise_if_lost(error, inside)
        raise
    finally:
        with suppress(ValueError):  # a coroutine that is collected unfinished is closed in another context
            _INSIDE.reset(token)
    if inside.lost:
        raise inside.lost
    return result


async def _delegating(call: Call, body: Callable[[], Awaitable[Result]]) -> Result:
    """A model that was told of its agent's failure could only start that again, and repeat its calls."""
    token = _INSIDE.set(inside := _ToolBody({"step": False}, _INSIDE.get()))
    try:
        return await body()
    except Exception as error:
        if inside.effect is None:
            raise
        raise ModelError(
            f"The agent of {call.name!r} called {inside.effect!r}, then failed: {summary(error)}"
        ) from error
    finally:
        with suppress(ValueError):
            _INSIDE.reset(token)


def _raise_if_lost(error: Exception, body: _ToolBody) -> None:
    if unknown := body.lost or next(
        (each for each in (error, error.__cause__) if isinstance(each, OutcomeUnknown)), None
    ):
        raise unknown
    raise_if_lost(error, body.options.get("retry"), body.options.get("idempotent", False), None)
    if body.effect and not body.options.get("idempotent"):
        raise OutcomeUnknown(scrubbed(f"Its agent called {body.effect!r}, and then came {summary(error)}")) from error


def _values(call: Call) -> Mapping[str, Any]:
    if call.values is not None:
        return call.values
    parameters = call.schema.get("properties", {}).items()
    return {name: each["default"] for name, each in parameters if isinstance(each, dict) and "default" in each} | dict(
        call.arguments
    )
