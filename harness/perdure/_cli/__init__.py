"""The `perdure` command. Each subcommand calls the public API; this module gathers them and reports their errors."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from perdure_checkpoint._errors import InvalidInput, NotFound, PerdureError
from perdure_graph._errors import GraphError

from . import _answering, _demo, _drawing, _history, _reading, _running, _serving, _store, _upkeep
from ._output import BAD_INPUT, FAILED, complain, logging_to_stderr, printing_results
from ._passwords import MaskingGroup
from ._settings import Settings, global_options_first

RUN, LOOK, KEEP = "Run", "Look", "Maintain"

cli = typer.Typer(cls=MaskingGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

cli.command(rich_help_panel=RUN)(_demo.demo)
cli.command(rich_help_panel=RUN)(_running.run)
cli.command(rich_help_panel=RUN)(_answering.answer)
cli.command(rich_help_panel=RUN)(_running.resume)
cli.command(rich_help_panel=RUN)(_running.recover)
cli.command(rich_help_panel=RUN)(_running.submit)
cli.command(rich_help_panel=RUN)(_running.wait)
cli.command(rich_help_panel=RUN)(_running.worker)
cli.command(rich_help_panel=RUN)(_running.signal)
cli.command(rich_help_panel=RUN)(_running.cancel)
cli.command(rich_help_panel=RUN)(_running.fork)
cli.command(rich_help_panel=LOOK)(_serving.serve)
cli.command(rich_help_panel=LOOK)(_reading.runs)
cli.command(rich_help_panel=LOOK)(_reading.show)
cli.command(rich_help_panel=LOOK)(_reading.questions)
cli.command(rich_help_panel=LOOK)(_reading.events)
cli.command(rich_help_panel=LOOK)(_reading.checkpoints)
cli.command(rich_help_panel=LOOK)(_drawing.draw)
cli.command(rich_help_panel=LOOK)(_history.search)
cli.command(rich_help_panel=LOOK)(_history.export)
cli.command("import", rich_help_panel=KEEP)(_history.import_)
cli.command("rebuild-history", rich_help_panel=KEEP)(_history.rebuild_history)
cli.command(rich_help_panel=KEEP)(_upkeep.check)
cli.command(rich_help_panel=KEEP)(_upkeep.verify)
cli.command(rich_help_panel=KEEP)(_upkeep.backup)
cli.command("confirm-restore", rich_help_panel=KEEP)(_upkeep.confirm_restore)
cli.command(rich_help_panel=KEEP)(_upkeep.copy)
cli.command(rich_help_panel=KEEP)(_upkeep.prune)
cli.command(rich_help_panel=KEEP)(_upkeep.delete)
cli.add_typer(_store.store, name="store", rich_help_panel=KEEP)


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
