"""Tools whose every call is a child run, and what a model is told when that run does not complete."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.definition import Graph
from perdure_graph.errors import GraphError
from perdure_graph.functions import Workflow
from perdure_graph.runs import RunFailed, is_resumable

from ...context import Context
from ..conversation import InvalidOutput, ModelRefused, ReplyTruncated
from ..engine import StoredRuns, failed_with, was_undone
from ..tools import Tool, name_of_tool
from .members import AgentTool, AnAgent, has_tool_middleware
from .stopped_runs import Report, report_on_child

# The model of a parent is told of these errors of a child agent. Any other, such as an outage, fails the parent too:
# `resume` then continues the child, whereas a model that was told of it would start the work again.
_CHILD_ERRORS = (InvalidOutput, ModelRefused, ReplyTruncated)


class ChildRunTool(Tool[..., Any]):
    """Runs `graph` on a thread of its own. `fn` only describes the tool to the model."""

    def __init__(self, graph: Graph[Any], fn: Callable[..., Any], **options: Any) -> None:
        super().__init__(fn, **options)
        self.graph = graph

    def _input(self, values: Mapping[str, Any]) -> Any:
        return dict(values)

    def _is_for_model(self, error: RunFailed, report: Report) -> bool:
        """Whether the model is told of a failure that could be resumed, and that left no call in doubt."""
        raise NotImplementedError

    def _change(self, name: str | None, description: str | None, options: Mapping[str, Any]) -> None:
        if unusable := options.keys() - {"approval", "approval_timeout"}:
            raise GraphError(f"An agent's call is a child run, which takes no {min(unusable)}. Set that on its tools.")
        super()._change(name, description, options)

    async def _perform(
        self,
        ctx: Context,
        shown: Mapping[str, Any],
        values: Mapping[str, Any],
        keep: Callable[[Any], Any],
        ends_task: bool = False,
        call_id: str | None = None,
    ) -> Any:
        return keep((await ctx.run(self.graph, self._input(values))).output)

    async def _describe_failure(self, error: Exception, ctx: Context) -> str | None:
        if not isinstance(error, RunFailed):
            return str(error) if isinstance(error, InvalidInput) else None
        run = error.run
        report = await report_on_child(run.id, ctx, has_tool_middleware=has_tool_middleware(self.graph))
        is_final = run.status == "cancelled" or was_undone(run)
        if not is_final and (report.is_in_doubt or not self._is_for_model(error, report)):
            return None
        undone = await StoredRuns(ctx).in_thread(lambda: run.undone)
        return f"{error}\n{report.text}" + f"\nThese calls have been undone: {', '.join(undone)}." * bool(undone)


class WorkflowTool(ChildRunTool):
    def __init__(self, workflow: Workflow[Any]) -> None:
        super().__init__(workflow, workflow.fn, name=name_of_tool(workflow))

    def _is_for_model(self, error: RunFailed, report: Report) -> bool:
        """A model can only call the whole workflow again, so one that a step stopped half way is left to `resume`."""
        return not (report.is_half_done or is_resumable(error))


class Delegate(ChildRunTool, AgentTool):
    """An agent as a tool. Each call is a child run on a thread of its own."""

    def __init__(self, agent: AnAgent, name: str | None = None, description: str | None = None, **options: Any) -> None:
        def delegate(task: str) -> NoReturn:
            """
            Args:
                task: What to do, with all that is needed to do it. The agent sees nothing else of this conversation.
            """
            raise TypeError("An agent cannot be called. Run it: rt.run(agent, task).")

        description = description or agent.description or f"Give a task to the agent {agent.name}."
        graph = cast(Graph[Any], agent)
        super().__init__(graph, delegate, name=name or name_of_tool(agent), description=description, **options)
        self.agent = agent

    def _input(self, values: Mapping[str, Any]) -> Any:
        return values["task"]

    def _is_for_model(self, error: RunFailed, report: Report) -> bool:
        return failed_with(error.run, *_CHILD_ERRORS)


class BackgroundDelegate(Delegate):
    """Its call only starts the agent's run, and gives the run's id."""

    def __init__(self, agent: AnAgent, name: str | None = None, description: str | None = None, **options: Any) -> None:
        super().__init__(agent, name, description, **options)
        self._description = (
            f"{self._description}\nIt works in the background, and you get the id of its task at once. A later message "
            "will give its result. Meanwhile go on with other work, or call wait_for_task."
        )

    async def _perform(
        self, ctx: Context, shown: Mapping[str, Any], values: Mapping[str, Any], *_: Any, **__: Any
    ) -> Any:
        return await ctx.start(self.graph, self._input(values))
