"""One call of an agent's model, and what follows from its reply."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter, countOf
from typing import Any, NamedTuple

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import escape_surrogates
from perdure_graph.definition import END, Command, Send
from perdure_graph.runs import Limits, Usage
from perdure_graph.state import Validated

from ...context import Context
from ..conversation import (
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
    ToolCall,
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
from ..engine import STAND_IN, observe_model_call, spend_on_every_try
from ..tools import Offer
from .middleware import Middleware, with_middleware
from .output import OutputType
from .parent_conversation import whole_conversation
from .state import AgentState

_REMEMBERED_THREADS = 32
_SUMMARIZE = (
    "Summarize this conversation for the assistant who will continue it and will see nothing else of it. Keep every "
    "request, decision, name, number and identifier, and say which actions were taken and how they ended. "
    "Reply with the summary alone, in at most {words} words."
)


class Speaker(NamedTuple):
    """What a turn needs of the agent that has the conversation."""

    name: str
    model: Model
    summarizer: Model | None
    middleware: list[Middleware]
    context_tokens: int | None
    max_result_chars: int | None
    output_type: OutputType
    output_repairs: int


class Turn:
    """`settled` has the messages that earlier turns prepared, by thread. This turn updates it."""

    def __init__(
        self, agent: Speaker, offer: Offer, state: AgentState[Any], ctx: Context, settled: OrderedDict[str, Settled]
    ) -> None:
        self._agent, self._offer, self._state, self._ctx, self._settled = agent, offer, state, ctx, settled

    async def take(self, jobs_for: Callable[[Sequence[ToolCall]], Iterable[object]]) -> Command:
        """Call the model, and say what runs next. `jobs_for` gives the argument of each call's tool task."""
        agent, state, offer = self._agent, self._state, self._offer
        window, given = whole_conversation(state), state.internal.get("given_instructions", "")
        instructions = instructions_with(state.instructions or "", window.messages, given)
        budget = self._budget(instructions)
        window = replace(window, budget=budget, max_result_chars=agent.max_result_chars)
        messages = self._messages_to_send(window)
        if budget is not None and tokens_in(messages) > budget and (shorter := await self._shorten(window, budget)):
            return shorter
        turn = countOf(map(attrgetter("agent"), window.messages), agent.name)
        schema = self._agent.output_type.schema
        try:
            with ReplyStream(self._ctx) as stream:
                request = ModelRequest(
                    instructions,
                    messages,
                    tools=offer.sent.tools,
                    output_schema=schema,
                    on_delta=stream.add,
                    turn=turn,
                )
                reply = await self._complete(agent.model, request)
        except ContextOverflow as overflow:
            if budget is None:
                overflow.add_note(f"Give agent {agent.name!r} a budget with context_tokens=, and resume the run.")
            elif shorter := await self._shorten(window, tokens_in(messages)):  # the estimate was too low
                return shorter
            raise
        message = self._message_to_store(reply)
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
            return Command(update, [Send("tool", job) for job in jobs_for(message.tool_calls)])
        return self._conclude(message, update)

    def _messages_to_send(self, window: Window) -> list[Message]:
        recent, thread = self._settled, self._ctx.thread
        settled = window.settle(recent.pop(thread, None))
        messages = window.sent(settled)
        recent[thread] = settled
        if len(recent) > _REMEMBERED_THREADS:
            recent.popitem(last=False)
        return messages

    def _budget(self, instructions: str) -> int | None:
        """The tokens that are left for messages."""
        if self._agent.context_tokens is None:
            return None
        taken = fixed_tokens(instructions, self._agent.output_type.schema, *self._offer.sent)
        if taken >= self._agent.context_tokens:
            raise InvalidInput(
                f"The instructions and tools of agent {self._agent.name!r} take about {taken:,} tokens, which leaves "
                f"none of its context_tokens={self._agent.context_tokens:,} for messages. Raise it, and resume."
            )
        return self._agent.context_tokens - taken

    async def _complete(self, model: Model, request: ModelRequest) -> ModelReply:
        layers = [middleware.model for middleware in self._agent.middleware]
        reply = await with_middleware(partial(self._call, model), layers, self._ctx)(request)
        if not isinstance(reply, ModelReply):
            raise ModelError(f"A middleware's `model` returns a ModelReply, not {reply!r:.80}.")
        return reply

    async def _call(self, model: Model, request: ModelRequest) -> ModelReply:
        if stand_in := STAND_IN.get():
            model = stand_in.model()
        require_price(self._agent.name, model, self._ctx.limits)
        with observe_model_call(self._ctx, model, request) as report:
            report(reply := _with_usage(await model.complete(request), request))
        if not isinstance(reply, ModelReply):
            raise ModelError(f"A model returns a ModelReply, not {reply!r:.80}.")
        used = reply.usage
        spent = Usage(
            input_tokens=used.input,
            output_tokens=used.output,
            cached_input_tokens=used.cached_input,
            cost_usd=used.cost_usd,
        )
        spend_on_every_try(self._ctx, spent, reply.message.model, self._agent.name)
        return reply

    def _message_to_store(self, reply: ModelReply) -> Message:
        message = with_unique_ids(reply.message, set())
        facts = {"agent": self._agent.name, "usage": reply.usage, "stop_reason": stop_reason_of(reply)}
        return message.model_copy(update=facts | {"content": escape_surrogates(message.content)})

    def _rejected(self, message: Message, error: type[ModelError], what: str) -> ModelError:
        """The reply stays out of the conversation, so that `resume` asks again. An event keeps it."""
        self._ctx.emit({"rejected": message.model_dump(mode="json", exclude_defaults=True)})
        return error(f"The model of agent {self._agent.name!r} {what}.")

    def _conclude(self, message: Message, update: dict[str, Any]) -> Command:
        try:
            return Command(update | {"output": Validated(self._agent.output_type.read(message.content))}, END)
        except InvalidInput as error:
            if (repairs := self._state.internal.get("repairs", 0)) >= self._agent.output_repairs:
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
