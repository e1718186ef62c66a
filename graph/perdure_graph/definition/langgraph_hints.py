"""What to write in place of the names that people bring from LangGraph."""

from collections.abc import Mapping

_RUN = "A Runtime runs it: rt.run(graph, input, thread=...), or rt.stream(...)."
_STATE = "rt.runs(thread=..., limit=1) has a thread's latest run, and rt.checkpoints(thread) its past."
_MESSAGES = "Give the state a field `messages: Annotated[list[Message], append]`."
_STORAGE = 'Runtime("workspace") keeps the checkpoints and the store, in that folder.'
_AGENT = "Use Agent(name, model, instructions, tools)."

OF_THE_PACKAGE = {
    "StateGraph": 'Use Graph("name", State).',
    "interrupt": "In a node that takes (state, ctx), use ctx.ask(prompt, type) or ctx.approve(tool, arguments).",
    **dict.fromkeys(["add_messages", "MessagesState"], _MESSAGES),
    **dict.fromkeys(["MemorySaver", "InMemorySaver", "SqliteSaver", "InMemoryStore"], _STORAGE),
    **dict.fromkeys(["create_agent", "create_react_agent", "ToolNode"], _AGENT),
    "RetryPolicy": "Use add_node(..., retry=Retry(attempts=3)).",
}
OF_A_GRAPH = {
    "compile": f"There is nothing to compile. {_RUN}",
    **dict.fromkeys(["invoke", "ainvoke", "stream", "astream", "run"], _RUN),
    **dict.fromkeys(["get_state", "get_state_history"], _STATE),
    "update_state": "Use rt.resume(run_id, update=...) or rt.fork(checkpoint_id, update).",
    "set_entry_point": "Use add_edge(START, node).",
    "set_finish_point": "A node with no edge out ends its branch.",
    "get_graph": "`perdure draw GRAPH` prints a diagram.",
}
OF_A_NODES_PARAMETER = {
    "config": "ctx.thread and ctx.deps",
    "runtime": "ctx.deps and ctx.store",
    "store": "ctx.store",
    "writer": "ctx.emit",
}


def no_attribute(owner: object, name: str, advice: Mapping[str, str]) -> AttributeError:
    message = f"{type(owner).__name__!r} object has no attribute {name!r}"
    return AttributeError(f"{message}. {advice[name]}" if name in advice else message, name=name, obj=owner)
