"""Records the call of an output function as that of a tool, since it may have an effect as well."""

import inspect
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.exceptions import ModelRetry, ToolRetryError
from pydantic_ai.output import OutputContext

from perdure_checkpoint.codec import Codec, hints_of
from perdure_checkpoint.errors import NotStorable
from perdure_graph.functions import StepFunction
from perdure_graph.reach import reach_of

from ...agents import as_text, plain
from ..bodies import stop_if_lost
from ..calls import Call, Result
from ..runs import AgentRun
from .inner_runs import watching_inner_runs

log = logging.getLogger("perdure")

_RUNS = {"run", "run_sync", "run_stream", "run_stream_events", "iter"}
_NOT_EDITED = Result("The call was not made, since those of an output function cannot be edited.", is_error=True)


def output_functions(output_type: Any) -> Iterator[Any]:
    if isinstance(output_type, list | tuple):
        for member in output_type:
            yield from output_functions(member)
    elif inspect.isroutine(output_type):
        yield output_type
    elif not isinstance(output_type, type):  # a marker, such as `ToolOutput`
        parts = getattr(output_type, "__dict__", {})
        yield from output_functions([parts[name] for name in ("output", "outputs", "output_function") if name in parts])


async def recorded_output(
    run: AgentRun,
    ctx: RunContext[Any],
    about: OutputContext,
    output: Any,
    handler: Callable[[Any], Awaitable[Any]],
    is_adapted: Callable[[AbstractAgent[Any, Any]], Any],
) -> Any:
    known = output_functions(ctx.agent.output_type) if ctx.agent else ()
    functions = [fn for fn in known if about.function_name in (fn.__name__, None)]
    name = about.function_name or (functions[0].__name__ if len(functions) == 1 else "final_result")
    arguments = about.tool_call.args_as_dict() if about.tool_call else {"output": plain(output)}
    call = Call(
        about.tool_call.tool_call_id if about.tool_call else name, name, arguments, function=next(iter(functions), None)
    )
    hints = [hints_of(fn).get("return", Any) for fn in functions]
    if any(_makes_steps(fn, ctx.deps, is_adapted) for fn in functions):
        call = replace(call, runs_an_agent=True)
    live: list[Any] = []

    async def invoke(edited: Mapping[str, Any] | None) -> Result:
        if edited is not None:
            return _NOT_EDITED
        try:
            with watching_inner_runs(ctx):
                live.append(value := await handler(output))
        except (ModelRetry, ToolRetryError, ValidationError) as error:
            stop_if_lost(error)
            live.append(error)
            return Result(str(error), is_error=True)
        try:
            classes = [[cls.__module__, cls.__qualname__] for cls in dict.fromkeys(_classes_in(value))]
            stored = _codec(hints, classes).encode(value)
        except NotStorable:
            return Result(f"A {type(value).__name__}, which cannot be stored.", {"classes": []})
        return Result(plain(value), {"classes": classes, "value": stored})

    result = await run.tool(call, invoke)
    if result.is_error:
        raise live[-1] if live and isinstance(live[-1], Exception) else ModelRetry(as_text(result.value))
    if not result.data:  # as a person or `recover` has reported it
        return result.value
    if live:
        return live[-1]
    if "value" in result.data:
        return _codec(hints, result.data["classes"]).decode_plainly(result.data["value"])
    log.warning("The result of output function %r cannot be stored, so a replay calls it again.", name)
    return await handler(output)


def _makes_steps(fn: Any, deps: Any, is_adapted: Callable[[AbstractAgent[Any, Any]], Any]) -> bool:
    """Whether its code has a step, a question or an agent with an adapter. Those need to be outside a step."""
    names, values, _ = reach_of(fn)
    if names & {"current_context", "PerdureDurability"} or any(isinstance(each, StepFunction) for each in values):
        return True
    values += [deps, getattr(fn, "__self__", None)]
    holders = [each if isinstance(each, dict) else getattr(each, "__dict__", {}) for each in values]
    values += [part for holder in holders for part in list(holder.values())] if names & _RUNS else ()
    return bool(names & _RUNS) and any(issubclass(type(each), AbstractAgent) and is_adapted(each) for each in values)


def _classes_in(value: Any) -> Iterator[type]:
    if type(value) in (list, tuple, dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _classes_in(member)
    elif type(value).__module__ != "builtins":
        yield type(value)


def _codec(hints: list[Any], classes: Sequence[Sequence[str]]) -> Codec:
    """A function need not say what it returns. Its classes are then looked for, in modules that are loaded already."""
    found = (
        reduce(lambda holder, name: getattr(holder, "__dict__", {}).get(name), path.split("."), sys.modules.get(module))
        for module, path in classes
    )
    return Codec([*hints, *(each for each in found if isinstance(each, type))])
