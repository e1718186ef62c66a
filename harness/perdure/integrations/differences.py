"""Shows a person what a run of an agent was given, and how that differs from another run, with no secret in it."""

import re

from perdure_checkpoint.system import escape_surrogates

from ..agents import CallingNode, without_secrets
from .jobs import ID, values_in
from .origins import Origin

MOST_SHOWN = 5
_LONGEST_PROMPT, _LONGEST_NAME = 200, 80
_LIKE_A_KEY = re.compile(r"[\w+/=-]{20,}")


def differences(node: CallingNode, origin: Origin, earlier: Origin) -> str:
    """A sentence on two runs of this try of the node."""
    pairs = [(f"the agent {origin.agent!r}", f"the agent {earlier.agent!r}")] * (origin.agent != earlier.agent)
    if origin.said != earlier.said:
        pairs.append((f"the prompt {shown_prompt(node, origin)!r}", f"the prompt {shown_prompt(node, earlier)!r}"))
    ours, theirs = _given(origin), _given(earlier)
    for path in [path for path in ours | theirs if ours.get(path) != theirs.get(path)][:MOST_SHOWN]:
        place = shown_place(node, path)
        now, then = (
            f"{place} = {shown_name(node, path, each[path])}" if path in each else f"no {place}"
            for each in (ours, theirs)
        )
        pairs.append((now, then))
    if pairs:
        now, then = (" and ".join(side) for side in zip(*pairs, strict=True))
        return escape_surrogates(f"This run has {now}, where that one had {then}.")
    if not origin.has_same_instructions(earlier):
        return "This run has the same prompt, and other instructions."
    if not origin.has_same_agent(earlier):
        return escape_surrogates(f"This run has the same prompt, and {_other_agent(origin, earlier)}.")
    if origin.conversation != earlier.conversation:
        return "This run has the same prompt, in another conversation or after other messages."
    return "This run has the same prompt, and no value that differs."


def shown_prompt(node: CallingNode, origin: Origin) -> str:
    said = escape_surrogates(without_secrets(node.ctx, origin.said))
    return said if len(said) <= _LONGEST_PROMPT else f"{said[:_LONGEST_PROMPT]}…"


def shown_place(node: CallingNode, path: str) -> str:
    return without_secrets(node.ctx, path if path[:1].isalpha() else f"context{path}")


def shown_name(node: CallingNode, path: str, name: str) -> str:
    """The name goes with its place, by which a secret may be known."""
    line = f"{path}={name}"
    if without_secrets(node.ctx, line) != line:
        return "(hidden)"
    text = name if ID.search(path) else _LIKE_A_KEY.sub("…", name)
    return repr(text if len(text) <= _LONGEST_NAME else f"{text[:_LONGEST_NAME]}…")


def _other_agent(origin: Origin, earlier: Origin) -> str:
    if not (origin.makeup and earlier.makeup):
        return "its agent is another object"
    if variables := origin.makeup.other_variables(earlier.makeup):
        return f"its agent's tools close over another value of {', '.join(map(repr, variables[:MOST_SHOWN]))}"
    tools = origin.makeup.other_tools(earlier.makeup)
    return f"its agent is another object, which differs in {', '.join(map(repr, tools[:MOST_SHOWN]))}"


def _given(origin: Origin) -> dict[str, str]:
    ids = {path[1:]: str(value) for path, value in values_in(origin.ids.picture)}
    return ids | {path: str(value) for path, value in values_in(origin.contexts[0])}
