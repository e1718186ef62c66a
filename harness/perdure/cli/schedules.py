"""Commands on schedules. Workers submit their runs."""

from typing import Annotated, cast

import typer

from perdure_checkpoint.errors import NotFound
from perdure_checkpoint.storage import Overlap

from .running import Context, GraphName, Input, Labels, input_for
from .settings import open_runtime, settings_of
from .terminal import AsJson, note, print_json, print_result, print_table, when
from .values import parse_context, parse_labels
from .views import labels_text

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]


def schedule(
    ctx: typer.Context,
    name: Name,
    graph_name: GraphName,
    cron: Annotated[str, typer.Option("--cron", metavar="LINE", help="When, as a cron line: '0 3 * * *'.")],
    given: Input = None,
    tz: Annotated[str, typer.Option("--tz", metavar="ZONE", help="The cron line's zone: Europe/Paris.")] = "UTC",
    overlap: Annotated[
        str, typer.Option("--overlap", metavar="WHAT", help="If the last run is unfinished: skip or allow.")
    ] = "skip",
    labels: Labels = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Have workers submit a run for each tick of a cron line. It replaces a schedule of that name."""
    graph = settings_of(ctx).app.graph(graph_name)
    value, whose, shared = input_for(graph, given), parse_labels(labels), parse_context(context)
    with open_runtime(ctx, app=True, create=True, notify=False) as rt:
        made = rt.schedule(
            name, graph, value, cron=cron, tz=tz, overlap=cast(Overlap, overlap), labels=whose, context=shared
        )
    print_result(as_json, made, f"The next tick of {name!r} is at {when(made.next_at) if made.next_at else '-'}.")


def schedules(ctx: typer.Context, as_json: AsJson = False) -> None:
    """List the schedules, each with its next tick and its last run."""
    with open_runtime(ctx) as rt:
        found = rt.schedules()
    if as_json:
        print_json(found)
    elif found:
        rows = (
            [
                *(each.name, each.graph, each.cron, each.tz, when(each.next_at) if each.next_at else "-"),
                *(each.last_run_id or "-", str(each.skipped), labels_text(each.labels)),
            ]
            for each in found
        )
        print_table(["schedule", "graph", "cron", "zone", "next", "last run", "skipped", "labels"], rows)
    else:
        note("No schedules.")


def unschedule(ctx: typer.Context, name: Name, as_json: AsJson = False) -> None:
    """Remove a schedule. The runs that it has submitted go on."""
    with open_runtime(ctx) as rt:
        if not rt.unschedule(name):
            raise NotFound(f"There is no schedule {name!r}. `perdure schedules` lists them.")
    print_result(as_json, {"removed": name}, f"Removed the schedule {name!r}.")
