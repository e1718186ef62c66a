"""An agent that continues a conversation which a graph keeps in its own state.

The child run stores only the messages that it adds. Copying the others into each run would make storage quadratic,
and there is no need: a child executes only inside its parent's task, which sees the same state on every try.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from perdure_checkpoint.codec import shared_prefix
from perdure_checkpoint.system import bound
from perdure_graph.definition import Command, Graph, NodeFunction, Update, into
from perdure_graph.errors import GraphError

from ...context import Context
from ..conversation import Message, Window, as_messages
from ..engine import has_reducer, is_detached, state_field
from .input import Continuation, messages_in
from .state import AgentState

# The messages, and the field of the parent's state that has them, unless its node was given something else.
_PARENT_MESSAGES: ContextVar[tuple[list[Message], str | None]] = ContextVar("perdure_conversation")


def continuing_node(agent: Graph[Any], field: str, prompt: Callable[[Any], Any] | None, output: Any) -> NodeFunction:
    async def node(state: Any, ctx: Context) -> Update:
        stored = state.get(field, []) if isinstance(state, Mapping) else getattr(state, field, None)
        is_reduced = has_reducer(ctx, field)
        if not isinstance(stored, list) or is_reduced is None:
            raise GraphError(f"as_node(messages={field!r}) needs a field `{field}: Annotated[list[Message], append]`.")
        asked = messages_in(prompt(state)) if prompt else []
        if not stored and not asked:
            raise GraphError(f"{field!r} is empty, so {agent.name!r} has nothing to answer. Add a message first.")
        earlier = stored if all(type(item) is Message for item in stored) else as_messages(stored)
        in_state = state_field(ctx, field) or ()
        is_stored = shared_prefix(stored, in_state) == len(stored) == len(in_state)
        with bound(_PARENT_MESSAGES, (earlier, field if is_stored else None)):
            run = await ctx.run(agent, Continuation(asked))
        added = _with_trim_mark(run.state, len(earlier))
        update = {field: added if is_reduced else [*stored, *added]}
        more = into(ctx, output, run.output) if isinstance(output, str) else output(run) if output else None
        if isinstance(more, Command):
            return replace(more, update=update | dict(more.update or {}))
        return update | dict(more or {})

    return node


def whole_conversation(state: AgentState[Any]) -> Window:
    """The conversation of an agent's thread, after its parent's messages if it continues those."""
    start, summary, run_from = state.internal.get("sent_from", 0), state.summary, state.internal.get("run_from", 0)
    if not state.internal.get("continues"):
        return Window(state.messages, start, summary, run_from)
    if (parents := _PARENT_MESSAGES.get(None)) is None:
        raise GraphError("This agent continues a conversation in its parent's state. Fork the parent's thread instead.")
    earlier = parents[0]
    for index in () if start else reversed(range(len(earlier))):
        match earlier[index].internal:
            case {"sent_from": int(sent_from), "kept": int(kept), "summary": str(text)} if (
                earlier[index].agent == state.agent
            ):
                # The graph may have removed messages since, or merged others in. Neither may hide one from the model.
                start, summary = max(0, min(sent_from, index - kept)), text
                break
    return Window([*earlier, *state.messages], start, summary, len(earlier) + run_from)


def conversation_of(ctx: Context) -> Sequence[Message]:
    """The same messages, for a tool's task, which is not given the state. A detached one has none."""
    if is_detached(ctx):
        return []
    own: list[Message] = state_field(ctx, "messages")
    return [*_PARENT_MESSAGES.get()[0], *own] if state_field(ctx, "internal").get("continues") else own


def parent_field(state: AgentState[Any]) -> str | None:
    """The field of the parent's state in which the first messages of the conversation are stored."""
    return _PARENT_MESSAGES.get()[1] if state.internal.get("continues") else None


def _with_trim_mark(state: AgentState[Any], offset: int) -> list[Message]:
    """The run's messages. If the run trimmed the conversation, the last records how, for the next run to reuse."""
    *others, last = state.messages
    if sent_from := state.internal.get("sent_from"):
        mark = {"sent_from": sent_from, "kept": offset + len(others) - sent_from, "summary": state.summary}
        last = last.model_copy(update={"internal": mark})
    return [*others, last]
