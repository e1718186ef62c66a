"""One run of another framework's agent, as steps of the node that it runs in. Every adapter is built on this.

The run begins with a step that is known by the agent's name and its prompt, and whose result is a random token. Each
later call has a call id made of that token and the call's place in the conversation. So no request is compared or
stored, and instructions, tools and settings may differ on a replay.
"""

import asyncio
import functools
import hashlib
import inspect
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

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
from perdure_graph.runs import Deny, Usage

from ..agents import (
    CallingNode,
    Message,
    TokenUsage,
    ToolUse,
    as_text,
    check_approval_rule,
    context_for,
    for_model,
    plain,
    rule_arguments,
    step_is_repeated,
    tool_step,
    without_secrets,
)
from .bodies import INSIDE, delegating, guarded
from .calls import Call, Reply, Result, values_of
from .changes import ContextChanges
from .crossing import Back, from_coroutine, from_thread
from .settings import OWN_RESULT, ToolSettings
from .trails import Place, Trail

# The names of steps. No tool's name has a space.
_RUN, _MODEL, _HELD, _TAKEN = "agent run", "model call", "call held back", "run taken over"

_NOT_MADE = Result("The call was not allowed, and the tool did not run.", is_error=True)

# What a run keeps while its framework has paused it.
_PROGRESS = ("_token", "_replies", "_occurrences", "_received", "_asked_for", "_may_be_a_repeat", "_trail")

NOT_FOR_A_MODEL = (GraphError, LimitExceeded, NotStorable, ReplayMismatch)  # they are to fail the run


class AgentRun:
    """Records the calls of one run of an agent. Its methods may be called from any thread or event loop of the node.

    Inside a step, as in a tool that runs another agent, nothing can be recorded. Calls are then made directly, and only
    counted, and a lost reply leaves the step around them in doubt.
    """

    def __init__(
        self,
        node: CallingNode,
        agent: str,
        prompt: Any,
        said: str,
        tools: ToolSettings,
        context: Any,
        conversation: Any,
    ) -> None:
        self._node, self._ctx, self._agent, self._said, self.tools = node, node.ctx, agent, said, tools
        self._prompt = hashlib.blake2b(canonical_bytes(prompt), digest_size=8).hexdigest()
        self._changes = ContextChanges(context, node.ctx.deps)
        self._around, self._lost = INSIDE.get(), list[OutcomeUnknown]()
        self._lock, self._token, self._note = asyncio.Lock(), "", None
        self._replies, self._occurrences = 0, Counter[tuple[int, str]]()
        self._received, self._asked_for = 0, set[str]()  # how many replies came, and the ids of the last one's calls
        self._may_be_a_repeat = False
        if self._around:
            self.tools = tools.within(self._around.tools)
        self._kind = (agent, self._prompt, conversation, node.is_inside_step)
        self._trail = self._failed_before() or Trail([self._changes.picture()])
        self._inherited, self._undos = dict(self._trail.steps), node.undos

    @classmethod
    def begin(
        cls, agent: str, prompt: Any, said: str, tools: ToolSettings, context: Any = None, conversation: Hashable = None
    ) -> Self | None:
        """A run of the node that is calling, or None outside a node.

        `prompt` is the user's input, which must be the same on every try, and `said` is its text, for history. What
        tools change in `context` is changed again on a replay. `conversation` tells apart runs that have equal
        prompts and different earlier messages, so that neither is taken for a retry of the other.
        """
        node = CallingNode.find()
        return cls(node, agent, prompt, said, tools, context, conversation) if node else None

    def fail(self) -> None:
        """Call this if the run ends in an exception or a cancel. The next run like it then takes over its calls."""
        if self._trail.trim():
            self._trail.contexts.append(self._changes.picture())
            self._node.memory.setdefault(self._kind, []).append((self._undos, self._trail))

    def pause(self, thread: Hashable) -> None:
        """Call this if the framework has stopped the run, and may go on with it later under the name `thread`."""
        self._node.memory[thread] = [getattr(self, name) for name in _PROGRESS]

    def resume(self, thread: Hashable) -> bool:
        """Become the run that was paused under this name. False if there is none in this try of the task."""
        progress = self._node.memory.pop(thread, ())
        for name, value in zip(_PROGRESS, progress, strict=False):
            setattr(self, name, value)
        return bool(progress)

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
            place, call_id = self._next(f"approval of {call.id}")
            if self.is_on_record(call.name, call.id) and not self._node.has_approval(call_id):
                return call.arguments  # it needed none when it was made
            decision = await self._decision(call, call_id, place)
            return self._told(call, decision) if isinstance(decision, Result) else decision

        return await from_coroutine(self._node, work)

    async def hold(self, call_id: str) -> None:
        """Record that the framework holds a call back for an approval of its own."""

        async def work(_: Back) -> None:
            await self._start()
            if not self._node.is_inside_step:
                await self._node.spending_step(_HELD, self._id(self._replies, call_id, 0), _given)

        await from_coroutine(self._node, work)

    def was_held(self, name: str, call_id: str) -> bool:
        """Whether an earlier try held this call back at this point. Do so again, whatever the tool's flags now say."""
        if not (self._node.has_records and (held := self._node.position(_HELD, self._id(self._replies, call_id, 0)))):
            return False
        return not 0 < self._node.position(name, self._coming_id(call_id)) < held

    async def step(self, name: str, place: str, call: Callable[[], Awaitable[Any]], *, idempotent: bool) -> Any:
        """Record any other work of the framework's. Calls with one `name` and `place` must come in the same order."""

        async def work(back: Back) -> Any:
            async def body() -> Any:
                return await back(call)

            await self._start()
            _, call_id = self._next(f"{name} at {place}")
            if self._node.is_inside_step:
                return await body()
            if idempotent:
                return await self._node.spending_step(name, call_id, body)
            return await self._ctx.step(name, body, call_id=call_id)

        return await from_coroutine(self._node, work)

    def count(self, message: Message) -> None:
        """Count a model's reply that came inside a step, as to a tool, and did not pass through `model`."""
        used = message.usage or TokenUsage()
        spent = Usage(0, used.input, used.output, used.cached_input, used.cost_usd)
        self._ctx.spend(spent, model=message.model, agent=message.agent)
        self._log(message, in_step=True)

    def notice_tool(self, name: str) -> None:
        """Call this inside a tool's step, before an agent with no adapter calls a tool of its own there."""
        if self.tools.of(name).get("approval"):
            raise _cannot_ask("An agent with no adapter", name)
        if (body := INSIDE.get()) and not self.tools.of(name).get("idempotent"):
            body.note_effect(name)

    def check_tools(self, offered: Collection[str]) -> None:
        """Call this with the names of the agent's tools, before each call of the model."""
        self.tools.warn_of_misspellings(offered)
        for name in offered if self._node.is_inside_step else ():
            if self.tools.of(name).get("approval"):  # said now, before the agent has done anything
                raise _cannot_ask(f"Agent {self._agent!r}", name)

    async def removed_tools(self, offered: Collection[str], handoffs: Collection[str] | None = None) -> list[str]:
        """The tools that the next reply may call, because it is on record, but that the agent no longer has.

        Offer a stand-in for each, or the framework would tell the model that a call which was made is unknown. A
        framework that has `handoffs` gives their names, and those that are gone are then among the result.
        """
        if not self._token:  # on the first try too, so that the same coroutine begins the run on every try
            await self.start()
        if not self._node.has_records:
            return []
        turn = self._replies + 1
        calls, _ = self._node.result_to_replay(_MODEL, f"{self._token}/{turn}") or ([], None)
        made = {name for call_id, name in calls if name not in offered and self._has(name, self._id(turn, call_id, 1))}
        if handoffs is not None and self._node.has_step(_MODEL, f"{self._token}/{turn + 1}"):
            made |= {name for _, name in calls if name not in offered and name not in handoffs}
        return sorted(made)

    def is_on_record(self, name: str, call_id: str) -> bool:
        """Whether an earlier try began this call of a tool, or asked for its approval."""
        return self._node.has_records and self._has(name, self._coming_id(call_id))

    def _failed_before(self) -> Trail | None:
        """The trail of a failed run that this one repeats, unless the workflow has since undone what that one did."""
        failed: list[tuple[int, Trail]] = self._node.memory.get(self._kind, [])
        for index, (undos, trail) in enumerate(failed):
            if undos == self._node.undos and self._changes.picture() in trail.contexts:
                return failed.pop(index)[1]
        return None

    def _catch_up(self, is_recorded: Callable[[], bool]) -> None:
        """If a replay gets past where this run once failed, go on with the records of the run that took it over."""
        while self._node.has_records and (later := self._node.result_to_replay(_TAKEN, self._token)):
            if is_recorded():
                return
            self._token, self._replies = later, self._received

    def _coming_id(self, call_id: str) -> str:
        return self._id(self._replies, call_id, self._occurrences[self._replies, call_id] + 1)

    def _has(self, name: str, call_id: str) -> bool:
        return self._node.has_step(name, call_id) or self._node.has_approval(call_id)

    def _id(self, turn: int, what: str, occurrence: int) -> str:
        return f"{self._token}/{turn}/{storable_text(what)[-300:]}/{occurrence}"

    def _next(self, what: str) -> tuple[Place, str]:
        """A framework may make a call again, as after an approval of its own, and some models repeat their ids."""
        self._occurrences[self._replies, what] += 1
        occurrence = self._occurrences[self._replies, what]
        return (self._received, what, occurrence), self._id(self._replies, what, occurrence)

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
                    match await self._node.naming_step(_RUN, known_by):
                        case [str(token), first_note]:
                            self._token, self._note = token, first_note
                        case _:  # a person has said that this may be an earlier run, whose calls it cannot find
                            self._token, self._may_be_a_repeat = str(await self._ctx.uuid()), True
                if (earlier := self._trail.token) and not self._node.is_inside_step:
                    await self._node.spending_step(_TAKEN, earlier, functools.partial(_given, self._token))
                self._trail.token, self._trail.note = self._token, self._trail.note or self._note
        return self._trail.note

    async def _model(self, call: Callable[[], Any], back: Back) -> Any:
        async def body() -> Any:
            reply: Reply = await back(call)
            self.count(message := reply.message)
            return [[[each.id, each.name] for each in message.tool_calls], reply.data]

        await self._start()
        self._catch_up(lambda: self._node.has_step(_MODEL, f"{self._token}/{self._replies + 1}"))
        self._replies += 1
        if self._received >= len(self._trail.replies):
            call_id, node = f"{self._token}/{self._replies}", self._node
            self._trail.add_reply(await (body() if node.is_inside_step else node.spending_step(_MODEL, call_id, body)))
        calls, data = self._trail.replies[self._received]
        self._received, self._asked_for = self._received + 1, {call_id for call_id, _ in calls}
        return data

    async def _tool(self, call: Call, invoke: Callable[..., Any], back: Back) -> Result:
        await self._start()
        if self.tools.of(call.name).get("step", True) and not call.runs_an_agent:
            self._catch_up(lambda: self.is_on_record(call.name, call.id))
        (place, call_id), trail = self._next(call.id), self._trail
        if place in trail.results:
            self._changes.apply(trail.changes.get(place, []))
            return trail.results[place]
        try:
            result = trail.results[place] = await self._new_call(call, place, call_id, invoke, back)
        except Exception as error:
            trail.errors[place] = Result(without_secrets(self._ctx, summary(error)), is_error=True)
            raise
        return result

    async def _new_call(self, call: Call, place: Place, call_id: str, invoke: Callable[..., Any], back: Back) -> Result:
        options, edited = self.tools.of(call.name), None
        options = {**options, "step": False} if call.runs_an_agent else options
        rule = options.get("approval", False)
        if options.get("step", True) and self._was_passed_over(call, place, call_id):
            if self._node.has_step(_MODEL, f"{self._token}/{self._replies + 1}"):
                return self._told(call, _NOT_MADE)  # and the recorded conversation goes on from that
            # The workflow may have been asking about this very call, for a flag that has since been dropped.
            is_held = self._node.has_step(_HELD, self._id(self._replies, call.id, 0))
            if not is_held and self._node.waited_after(_MODEL, f"{self._token}/{self._replies}"):
                rule = True
        if self._may_be_a_repeat and options.get("step", True) and not options.get("idempotent"):
            rule = True
        if place in self._trail.decisions or await self._needs_approval(call, call_id, rule):
            if isinstance(decision := await self._decision(call, call_id, place), Result):
                return self._told(call, decision)
            if decision != call.arguments:
                call, edited = replace(call, arguments=decision, values=None), decision
        body = functools.partial(back, functools.partial(invoke, edited))
        if not options.get("step", True):
            return self._told(call, replace(await delegating(call, body, self.tools), edited=edited))
        if self._around and not options.get("idempotent"):
            self._around.note_effect(call.name)
        if self._node.is_inside_step:
            return await self._unrecorded(call, body, options)
        with self._changes:
            return replace(await self._recorded(call, place, call_id, body, options), edited=edited)

    def _was_passed_over(self, call: Call, place: Place, call_id: str) -> bool:
        """Whether this is a replay, and no earlier try began this call of the last reply."""
        is_first = place[2] == 1 and call.id in self._asked_for and place not in self._inherited
        return self._node.has_records and is_first and not self._has(call.name, call_id)

    async def _needs_approval(self, call: Call, call_id: str, rule: Any) -> bool:
        """The records say what an earlier try decided, so a rule that has changed since cannot overturn a denial."""
        if self._node.has_records and self._node.has_approval(call_id):
            return True
        if not rule or self._node.has_step(call.name, call_id):
            return False
        if rule is True:
            return True
        if "properties" in call.schema:
            check_approval_rule(rule, call.name, [*call.schema["properties"], *values_of(call)])
        named = rule_arguments(rule, values_of(call), context_for(rule, self._ctx))
        decision = rule(**named) if is_async(rule) else await asyncio.to_thread(rule, **named)
        return bool(await decision if inspect.isawaitable(decision) else decision)

    async def _decision(self, call: Call, call_id: str, place: Place) -> Mapping[str, Any] | Result:
        if place not in self._trail.decisions:
            self._trail.decisions[place] = await self._ask(call, call_id)
        decision: Mapping[str, Any] | Result = self._trail.decisions[place]
        return decision

    async def _ask(self, call: Call, call_id: str) -> Mapping[str, Any] | Result:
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
        self, call: Call, place: Place, call_id: str, body: Callable[[], Awaitable[Result]], options: Mapping[str, Any]
    ) -> Result:
        own_options, earlier_id, made_here = options, self._inherited.get(place), False
        self._trail.steps[place] = call_id
        if earlier_id and self._node.has_step(call.name, earlier_id):
            options = {"timeout": options.get("timeout")}  # the key, and what there is to undo, are the earlier step's
        timeout, idempotent = options.get("timeout") or call.timeout, options.get("idempotent", False)

        async def step(**_: Any) -> Any:
            nonlocal made_here
            began = time.monotonic()
            if earlier_id and (earlier := await self._node.settled(call.name, earlier_id)):
                if earlier.result:
                    return self._node.decoded(earlier.result[0])
                is_safe = own_options.get("idempotent") and not earlier.keyed
                if not (is_safe or step_is_repeated()):
                    key = self._node.idempotency_key(call.name, earlier_id)
                    raise OutcomeUnknown(f"An earlier run of the agent made this call with the key {key}.")
            result = await guarded(body, options, self.tools)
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
                undo_arguments={"arguments": plain(values_of(call))} if options.get("undo") else None,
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
        changes = self._trail.changes[place] = stored.get("changes", [])
        if not made_here:
            self._changes.apply(changes)
        return Result(stored[OWN_RESULT], stored.get("data"), stored.get("is_error", False))

    async def _unrecorded(
        self, call: Call, body: Callable[[], Awaitable[Result]], options: Mapping[str, Any]
    ) -> Result:
        try:
            return self._told(call, await guarded(body, options, self.tools))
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


def _cannot_ask(who: str, tool: str) -> GraphError:
    return GraphError(
        f"{who} runs inside a step or tool, where nobody can be asked to approve {tool!r}. With an adapter, "
        'run it from the workflow, or give the tool that runs it the option "step": False.'
    )


async def _given(value: Any = None) -> Any:
    return value
