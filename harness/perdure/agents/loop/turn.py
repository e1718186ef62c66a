"""One call of an agent's model, and what follows from its reply."""

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import bound, escape_surrogates
from perdure_graph.definition import END, Command, Send
from perdure_graph.runs import Limits
from perdure_graph.state import Validated

from ...context import Context
from ..conversation import (
    FAILED_ATTEMPTS,
    READ_RESULT,
    ContextOverflow,
    InvalidOutput,
    Message,
    Model,
    ModelError,
    ModelRefused,
    ModelReply,
    ModelRequest,
    ReplyStream,
    ReplyTruncated,
    Settled,
    Tally,
    TokenUsage,
    Window,
    cut_middle,
    fixed_tokens,
    instructions_with,
    is_priced,
    request_tokens,
    stop_reason_of,
    tokens_in,
    with_unique_ids,
)
from ..engine import STAND_IN, observe_model_call
from ..requests import CallLog, LastRequest, Sources, instructions_of
from ..tools import Offer, Tool
from .jobs import jobs_for
from .long_results import read_result_tool
from .members import Member
from .middleware import with_middleware
from .output import OutputType
from .parent_conversation import parent_field, whole_conversation
from .state import AgentState
from .task_marks import task_reminders
from .withdrawal import WITHDRAW_TOOL, waiting_calls, waiting_reminders

_REMEMBERED_THREADS = 32
_MOST_FOR_READING = 0.25  # of the budget, that the description of `read_result` may take
_SUMMARIZE = (
    "Summarize this conversation for the assistant who will continue it and will see nothing else of it. Keep every "
    "request, decision, name, number and identifier, and say which actions were taken and how they ended. "
    "Reply with the summary alone, in at most {words} words."
)


class Answering(NamedTuple):
    """The type of the answer, and how often one that does not fit is sent back."""

    type: OutputType
    repairs: int


@dataclass
class _Prepared:
    settled: Settled | None = None
    tally: Tally = field(default_factory=Tally)
    request: LastRequest = field(default_factory=LastRequest)
    reminders: list[str] = field(default_factory=list)
    reminded_of: object = None


class RecentTurns:
    """What the last turn on each of a few threads has worked out, so that the next one works only on what is new."""

    def __init__(self) -> None:
        self._threads: OrderedDict[str, _Prepared] = OrderedDict()  # least recently used first

    def of(self, thread: str) -> _Prepared:
        prepared = self._threads.setdefault(thread, _Prepared())
        self._threads.move_to_end(thread)
        if len(self._threads) > _REMEMBERED_THREADS:
            self._threads.popitem(last=False)
        return prepared


class Turn:
    _offer: Offer

    def __init__(
        self, agent: Member, answering: Answering, state: AgentState[Any], ctx: Context, recent: RecentTurns
    ) -> None:
        self._agent, self._answering, self._state, self._ctx = agent, answering, state, ctx
        self._prepared, self._conversation = recent.of(ctx.thread), whole_conversation(state)
        self.tally = self._prepared.tally = self._prepared.tally.after(self._conversation.messages)
        self._log = CallLog(ctx, agent.name, self._prepared.request)
        self._rejected_reply: Message | None = None
        messages, run_from = self._conversation.messages, self._conversation.run_from
        self._waiting = waiting_calls(messages, run_from) if state.internal.get("has_detached") else {}

    async def take(self) -> Command:
        """Call the model, and say what runs next."""
        update: Mapping[str, Any] = {}
        try:
            command = await self._take()
            update = cast(Mapping[str, Any], command.update)
            return command
        finally:
            kept = update["messages"][0] if "messages" in update else self._rejected_reply
            self._log.close(kept, update)

    async def _take(self) -> Command:
        agent, state = self._agent, self._state
        given = state.internal.get("given_instructions", "")
        instructions = instructions_with(state.instructions or "", self.tally.system, given)
        # Once it has been offered it stays, since a change of the tools empties a provider's cache.
        had_reader = any(recorded["name"] == READ_RESULT for recorded in state.tools or ())
        window, messages = await self._prepare(instructions, with_reader=had_reader)
        if window.cut and not had_reader and self._has_room_for_reader(window.budget):
            window, messages = await self._prepare(instructions, with_reader=True)
        offer, budget = self._offer, window.budget
        if budget is not None and tokens_in(messages) > budget and (shorter := await self._shorten(window, budget)):
            return shorter
        schema = self._answering.type.schema
        try:
            with ReplyStream(self._ctx) as stream:
                request = ModelRequest(
                    instructions,
                    messages,
                    tools=offer.sent.tools,
                    output_schema=schema,
                    on_delta=stream.add,
                    turn=self.tally.turns.get(agent.name, 0),
                )
                reply = await self._complete(agent.model, request)
        except ContextOverflow as overflow:
            if budget is None:
                overflow.add_note(f"Give agent {agent.name!r} a budget with context_tokens=, and resume the run.")
            elif shorter := await self._shorten(window, tokens_in(messages)):  # the estimate was too low
                return shorter
            raise
        message = self._message_to_store(reply)
        if not self._log.has_replies:
            stream.store_whole(message.content)
        if reply.stop_reason == "refusal":
            raise self._rejected(message, ModelRefused, f"refused to answer: {message.content!r:.300}")
        if reply.stop_reason == "truncated":
            what = (
                f"stopped before the end of its reply, after {reply.usage.output:,} output tokens. If that is its "
                "limit, allow it more; if not, its provider ended the reply early. Resume the run to ask again"
            )
            raise self._rejected(message, ReplyTruncated, what)
        update = offer.update | {"messages": [message]}
        if message.tool_calls:
            jobs = await jobs_for(message.tool_calls, offer, agent.name, self._ctx)
            return Command(update, [Send("tool", job) for job in jobs])
        return self._conclude(message, update)

    async def _prepare(self, instructions: str, *, with_reader: bool) -> tuple[Window, list[Message]]:
        """Choose the tools, and then the messages that there is room for."""
        agent, state, prepared = self._agent, self._state, self._prepared
        extra = [self._reader()] if with_reader else []
        extra += [WITHDRAW_TOOL] if self._waiting else []
        exact = state.internal.get("exact_tools")
        self._offer = await agent.toolbox.offer(state.tools, exact, extra, retain=agent.retains_tools)
        out_of_view = [call for index, call in self._waiting.items() if index < self._conversation.start]
        window = replace(
            self._conversation,
            budget=self._budget(instructions),
            max_result_chars=agent.max_result_chars,
            can_read=self._offer.runnable.get(READ_RESULT) in extra,
            reminders=[*self._reminders(), *waiting_reminders(out_of_view)],
        )
        prepared.settled = window.settle(prepared.settled)
        return window, window.sent(prepared.settled)

    def _reader(self) -> Tool[..., Any]:
        return read_result_tool(self._agent.max_result_chars, self._agent.context_tokens)

    def _has_room_for_reader(self, budget: int | None) -> bool:
        return budget is None or fixed_tokens(self._reader().spec) <= budget * _MOST_FOR_READING

    def _reminders(self) -> list[str]:
        """They change only when more is left out, or another agent speaks."""
        prepared, messages, start = self._prepared, self._conversation.messages, self._conversation.start
        if not start:
            return []
        if prepared.reminded_of != (occasion := (self._agent.name, start, messages[start - 1 : start])):
            left_out, prepared.reminded_of = messages[:start], occasion
            prepared.reminders = [*self._agent.toolbox.reminders(left_out), *task_reminders(left_out)]
        return prepared.reminders

    def _budget(self, instructions: str) -> int | None:
        """The tokens that are left for messages."""
        if self._agent.context_tokens is None:
            return None
        taken = fixed_tokens(instructions, self._answering.type.schema, *self._offer.sent)
        if taken >= self._agent.context_tokens:
            raise InvalidInput(
                f"The instructions and tools of agent {self._agent.name!r} take about {taken:,} tokens, which leaves "
                f"none of its context_tokens={self._agent.context_tokens:,} for messages. Raise it, and resume."
            )
        return self._agent.context_tokens - taken

    async def _complete(self, model: Model, request: ModelRequest) -> ModelReply:
        layers = [middleware.model for middleware in self._agent.middleware]
        given = _copy_of(request) if layers else request
        reply = await with_middleware(partial(self._call, model, given), layers, self._ctx)(request)
        if not isinstance(reply, ModelReply):
            raise ModelError(f"A middleware's `model` returns a ModelReply, not {reply!r:.80}.")
        return reply

    async def _call(self, model: Model, given: ModelRequest, request: ModelRequest) -> ModelReply:
        """`given` is what `request` was before middleware."""
        if stand_in := STAND_IN.get():
            model = stand_in.model()
        require_price(self._agent.name, model, self._ctx.limits)
        log = partial(self._log.add, given, _copy_of(request), self._sources(), model)
        failed: list[tuple[str, TokenUsage]] = []
        try:
            with observe_model_call(self._ctx, model, request) as report, bound(FAILED_ATTEMPTS, failed):
                report(reply := _with_usage(await model.complete(request), request))
            if not isinstance(reply, ModelReply):
                raise ModelError(f"A model returns a ModelReply, not {reply!r:.80}.")
        except Exception as error:
            log(error)
            raise
        finally:
            for name, usage in failed:
                self._log.add_failed_attempt(name, usage)
        log(self._message_to_store(reply))
        return reply

    def _sources(self) -> Sources:
        state, offer, parent = self._state, self._offer, parent_field(self._state)
        return Sources(
            self._conversation.messages if parent else state.messages,
            instructions_of(state.instructions, state.internal),
            () if offer.sent.exact else offer.sent.tools,
            "tools" in offer.update,
            parent,
        )

    def _message_to_store(self, reply: ModelReply) -> Message:
        message = with_unique_ids(reply.message, set())
        facts = {"agent": self._agent.name, "usage": reply.usage, "stop_reason": stop_reason_of(reply)}
        return message.model_copy(update=facts | {"content": escape_surrogates(message.content)})

    def _rejected(self, message: Message, error: type[ModelError], what: str) -> ModelError:
        """The reply stays out of the conversation, so that `resume` asks again. An event keeps it."""
        self._rejected_reply = message
        self._ctx.emit({"rejected": message.model_dump(mode="json", exclude_defaults=True)})
        return error(f"The model of agent {self._agent.name!r} {what}.")

    def _conclude(self, message: Message, update: dict[str, Any]) -> Command:
        try:
            return Command(update | {"output": Validated(self._answering.type.read(message.content))}, END)
        except InvalidInput as error:
            if (repairs := self._state.internal.get("repairs", 0)) >= self._answering.repairs:
                what = f"gave no answer that fits its output in {repairs + 1} tries. The last: {error}"
                raise self._rejected(message, InvalidOutput, what) from error
            repair = f"That answer does not fit the schema: {error}. Reply with the corrected JSON and nothing else."
            messages = [message, Message(role="user", content=repair)]
            return Command(update | {"messages": messages, "internal": {"repairs": repairs + 1}}, "model")

    async def _shorten(self, window: Window, budget: int) -> Command | None:
        """Leave out the oldest messages, as a task of its own. None if there are none to leave out."""
        summarizer = self._agent.summarizer
        # A long backlog is summarized a part at a time, since the summarizer has a limit too.
        start, dropped = window.next_start(budget, most=budget // 2 if summarizer else None)
        if not dropped:
            return None
        if summarizer is None:
            return Command({"internal": {"sent_from": start}, "summary": window.summary}, "model")
        length = budget  # in characters, so about a quarter of the budget
        text = cut_middle(_transcript(window.summary, dropped), 3 * length)
        request = ModelRequest(_SUMMARIZE.format(words=max(length // 8, 1)), [Message(role="user", content=text)])
        reply = await self._complete(summarizer, request)
        summary = self._message_to_store(reply)
        if reply.stop_reason == "refusal" or not summary.content.strip():
            raise self._rejected(summary, ModelRefused, "gave no summary of the conversation. Resume to ask again")
        return Command({"internal": {"sent_from": start}, "summary": cut_middle(summary.content, length)}, "model")


def require_price(agent: str, model: Model, limits: Limits) -> None:
    if limits.cost_usd is not None and not is_priced(model):
        raise InvalidInput(
            f"The price of agent {agent!r}'s model is unknown, so Limits(cost_usd=...) could not be kept. "
            "Give the model a price, or limit its tokens."
        )


def _copy_of(request: ModelRequest) -> ModelRequest:
    """A middleware or a model may change the list of messages in place."""
    copied = copy.copy(request)
    vars(copied).update(messages=list(request.messages))
    return copied


def _with_usage(reply: Any, request: ModelRequest) -> Any:
    """The reply, with estimated tokens if the model counted none, since a limit on tokens could not hold otherwise."""
    if not isinstance(reply, ModelReply) or reply.usage.input or reply.usage.output:
        return reply
    estimate = {"input": request_tokens(request), "output": tokens_in([reply.message])}
    return replace(reply, usage=reply.usage.model_copy(update=estimate))


def _transcript(summary: str, messages: Sequence[Message]) -> str:
    lines = [f"summary of what came before: {summary}"] if summary else []
    for message in messages:
        who = message.role if message.role != "tool" else "tool's error" if message.tool_is_error else "tool's result"
        if message.content or not message.tool_calls:
            lines.append(f"{who}: {message.content}{' (with a picture)' * len(message.images)}")
        lines += (f"assistant calls {call.name}: {call.arguments}" for call in message.tool_calls)
    return "\n\n".join(lines)
