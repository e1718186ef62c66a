"""An agent that continues a conversation which a graph keeps in its own state.

The child run stores only the messages that it adds. Copying the others into each run would make storage quadratic,
and there is no need: a child executes only inside its parent's task, which sees the same state on every try.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from perdure_graph._builder import NodeFunction, Update
from perdure_graph._context import Context
from perdure_graph._errors import GraphError
from perdure_graph._outputs import into
from perdure_graph._routing import Command

from ._messages import Compaction, Message
from ._state import AgentState, Continuation, as_messages, read_input
from ._window import Window

if TYPE_CHECKING:
    from ._agent import Agent

_LENT: ContextVar[list[Message]] = ContextVar("perdure_conversation")


def continuing(agent: "Agent[Any]", field: str, prompt: Callable[[Any], Any] | None, output: Any) -> NodeFunction:
    async def node(state: Any, ctx: Context) -> Update:
        stored = state.get(field, []) if isinstance(state, Mapping) else getattr(state, field, None)
        reducers = {name: known.reducer for name, known in ctx._attempt.execution.plan.schema.fields.items()}
        if not isinstance(stored, list) or field not in reducers:
            raise GraphError(f"as_node(messages={field!r}) needs a field `{field}: Annotated[list[Message], append]`.")
        asked = read_input(prompt(state))["incoming"] if prompt else []
        if not stored and not asked:
            raise GraphError(f"{field!r} is empty, so {agent.name!r} has nothing to answer. Add a message first.")
        earlier = stored if all(type(item) is Message for item in stored) else as_messages(stored)
        lent = _LENT.set(earlier)
        try:
            run = await ctx.run(agent, Continuation(asked))
        finally:
            _LENT.reset(lent)
        added = _marked(run.state, len(earlier))
        update = {field: added if reducers[field] else [*stored, *added]}
        more = into(ctx, output, run.output) if isinstance(output, str) else output(run) if output else None
        if isinstance(more, Command):
            return replace(more, update=update | dict(more.update or {}))
        return update | dict(more or {})

    return node


def whole_conversation(state: AgentState[Any]) -> Window:
    """The conversation of an agent's thread, after any messages that its parent lends it."""
    if not state.continues:
        return Window(state.messages, state.sent_from, state.summary, state.run_from)
    if (earlier := _LENT.get(None)) is None:
        raise GraphError("This agent continues a conversation in its parent's state. Fork the parent's thread instead.")
    start, summary = state.sent_from, state.summary
    for index in () if start else reversed(range(len(earlier))):
        if (mark := earlier[index].compaction) and earlier[index].agent == state.agent:
            # The graph may have removed messages since, or merged others in. Neither may hide one from the model.
            start, summary = max(0, min(mark.sent_from, index - mark.kept)), mark.summary
            break
    return Window([*earlier, *state.messages], start, summary, len(earlier) + state.run_from)


def _marked(state: AgentState[Any], offset: int) -> list[Message]:
    """The run's messages. If it shortened the conversation, the last says how, so that the next run need not."""
    *others, last = state.messages
    if state.sent_from:
        kept = offset + len(others) - state.sent_from
        mark = Compaction(sent_from=state.sent_from, kept=kept, summary=state.summary)
        last = last.model_copy(update={"compaction": mark})
    return [*others, last]
