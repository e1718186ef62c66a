"""What the caller gave one invocation of a LangChain agent: its prompt, and the ids that say whose job it is."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import HumanMessage, convert_to_messages
from langgraph.config import get_config

_NOT_THE_CALLERS = ("__", "checkpoint_", "langgraph_", "lc_", "ls_", "perdure_")


def prompt_of(messages: Sequence[Any], given: Any) -> HumanMessage | None:
    """It is the thread's last human message, unless it has an id of its own, and so has replaced an earlier try's."""
    added = given.get("messages") if isinstance(given, Mapping) else None
    last = added[-1] if added and isinstance(added, list) else added
    own_id = last.get("id") if isinstance(last, Mapping) else getattr(last, "id", None)
    human = [each for each in reversed(messages) if isinstance(each, HumanMessage)]
    return next((each for each in human if own_id and each.id == own_id), human[0] if human else None)


def said_before(given: Any) -> list[str]:
    """The input's human messages but the last. Those that a checkpointer adds are known by their thread's id."""
    added = given.get("messages") if isinstance(given, Mapping) else None
    with suppress(ValueError, NotImplementedError):  # a state with a reducer of its own may take other things
        messages = convert_to_messages(added) if isinstance(added, list) else []
        return [str(each.text) for each in messages if isinstance(each, HumanMessage)][:-1]
    return []


def ids_of(given: Any) -> dict[str, Any]:
    """`given` is the invocation's input, which may have fields beside its messages."""
    config = get_config()
    configurable = _callers(config.get("configurable"))
    metadata = {
        key: each for key, each in _callers(config.get("metadata")).items() if configurable.get(key) is not each
    }
    fields = {key: each for key, each in _callers(given).items() if key != "messages"}
    return {"configurable": configurable, "metadata": metadata, "input": fields}


def _callers(values: Any) -> dict[str, Any]:
    items = values.items() if isinstance(values, Mapping) else ()
    return {key: each for key, each in items if not str(key).startswith(_NOT_THE_CALLERS)}
