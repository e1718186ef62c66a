"""The `perdure` command. Each subcommand calls the public API; this module gathers them and reports their errors."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from perdure_checkpoint.errors import InvalidInput, NotFound, PerdureError
from perdure_graph import GraphError

from . import answering, demo, drawing, history, reading, running, serving, store, upkeep
from .output import BAD_INPUT, FAILED, complain, logging_to_stderr, printing_results
from .passwords import MaskingGroup
from .settings import Settings, global_options_first

RUN, LOOK, KEEP = "Run", "Look", "Maintain"

cli = typer.Typer(cls=MaskingGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

cli.command(rich_help_panel=RUN)(demo.demo)
cli.command(rich_help_panel=RUN)(running.run)
cli.command(rich_help_panel=RUN)(answering.answer)
cli.command(rich_help_panel=RUN)(running.resume)
cli.command(rich_help_panel=RUN)(running.recover)
cli.command(rich_help_panel=RUN)(running.submit)
cli.command(rich_help_panel=RUN)(running.wait)
cli.command(rich_help_panel=RUN)(running.worker)
cli.command(rich_help_panel=RUN)(running.signal)
cli.command(rich_help_panel=RUN)(running.cancel)
cli.command(rich_help_panel=RUN)(running.fork)
cli.command(rich_help_panel=LOOK)(serving.serve)
cli.command(rich_help_panel=LOOK)(reading.runs)
cli.command(rich_help_panel=LOOK)(reading.show)
cli.command(rich_help_panel=LOOK)(reading.questions)
cli.command(rich_help_panel=LOOK)(reading.events)
cli.command(rich_help_panel=LOOK)(reading.checkpoints)
cli.command(rich_help_panel=LOOK)(drawing.draw)
cli.command(rich_help_panel=LOOK)(history.search)
cli.command(rich_help_panel=LOOK)(history.export)
cli.command("import", rich_help_panel=KEEP)(history.import_)
cli.command("rebuild-history", rich_help_panel=KEEP)(history.rebuild_history)
cli.command(rich_help_panel=KEEP)(upkeep.check)
cli.command(rich_help_panel=KEEP)(upkeep.verify)
cli.command(rich_help_panel=KEEP)(upkeep.backup)
cli.command("confirm-restore", rich_help_panel=KEEP)(upkeep.confirm_restore)
cli.command(rich_help_panel=KEEP)(upkeep.copy)
cli.command(rich_help_panel=KEEP)(upkeep.prune)
cli.command(rich_help_panel=KEEP)(upkeep.delete)
cli.add_typer(store.store, name="store", rich_help_panel=KEEP)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"perdure {version('perdure')}")
        raise typer.Exit


@cli.callback()
def _options(
    ctx: typer.Context,
    workspace: Annotated[
        str | None,
        typer.Option("--workspace", metavar="DIR", envvar="PERDURE_WORKSPACE", help="Where runs are kept: .perdure."),
    ] = None,
    database: Annotated[
        str | None, typer.Option("--database", metavar="URL", envvar="PERDURE_DATABASE", help="A PostgreSQL URL.")
    ] = None,
    app: Annotated[
        str | None,
        typer.Option("--app", metavar="FILE_OR_MODULE", envvar="PERDURE_APP", help="Your graphs and agents."),
    ] = None,
    max_crashes: Annotated[
        int,
        typer.Option(
            "--max-crashes",
            metavar="N",
            min=0,
            envvar="PERDURE_MAX_CRASHES",
            help="Fail a run that kills its process this often; 0 never does.",
        ),
    ] = 5,
    traceback: Annotated[bool, typer.Option("--traceback", help="Print the traceback when your code raises.")] = False,
    telemetry: Annotated[
        bool, typer.Option("--telemetry", envvar="PERDURE_TELEMETRY", help="Send traces of runs by OpenTelemetry.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Durable multi-agent workflows. New here? Try `perdure demo`.

    Exit status: 0 done, 1 failed, 2 bad usage or input, 3 waiting.
    """
    ctx.obj = Settings(workspace, database, app, max_crashes or None, traceback, telemetry)


def main(args: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    owns_process, args = args is None, sys.argv[1:] if args is None else args
    try:
        with logging_to_stderr(), printing_results(owns_process=owns_process):
            cli(global_options_first(args), prog_name="perdure")
    except UnicodeEncodeError as error:
        if error.object not in args:
            raise
        complain(f"The argument {error.object!r:.60} is not UTF-8 text. Check the terminal's encoding.")
        return BAD_INPUT
    except SystemExit as end:
        return end.code if isinstance(end.code, int) else FAILED
    except PerdureError as error:
        complain(str(error))
        return BAD_INPUT if isinstance(error, InvalidInput | NotFound | GraphError) else FAILED
    return 0
