"""The `perdure` command. Each subcommand calls the public API; this module gathers them and reports their errors."""

import io
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from perdure_checkpoint.errors import InvalidInput, NotFound, PerdureError
from perdure_graph.errors import GraphError

from .answering import answer
from .demo import demo
from .drawing import draw
from .history import costs, export, import_, rebuild_history, search
from .reading import checkpoints, events, questions, runs, show
from .running import cancel, fork, recover, resume, run, signal, submit, wait, worker
from .schedules import schedule, schedules, unschedule
from .serving import serve
from .settings import Settings, global_options_first
from .store import store
from .terminal import BAD_INPUT, FAILED, MaskingGroup, complain, logging_to_stderr, printing_results
from .upkeep import backup, check, confirm_restore, copy, delete, erase, prune, record, verify

# The headings of `perdure --help`, each with its commands in order.
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Run": [demo, run, answer, resume, recover, submit, wait, worker, signal, cancel, fork, schedule, unschedule],
    "Look": [serve, runs, show, questions, events, checkpoints, schedules, draw, search, costs, export, record],
    "Maintain": [import_, rebuild_history, check, verify, backup, confirm_restore, copy, prune, delete, erase],
}

cli = typer.Typer(cls=MaskingGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for heading, commands in _COMMANDS.items():
    for command in commands:
        cli.command(command.__name__.rstrip("_").replace("_", "-"), rich_help_panel=heading)(command)
cli.add_typer(store, name="store", rich_help_panel="Maintain")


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
        bool, typer.Option("--telemetry", envvar="PERDURE_TELEMETRY", help="Send OpenTelemetry traces and metrics.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Durable multi-agent workflows. New here? Try `perdure demo`.

    Exit status: 0 done, 1 failed, 2 bad usage or input, 3 waiting.
    """
    given = {"workspace": workspace or None, "database": database, "app": app}
    ctx.obj = Settings(given, max_crashes or None, traceback, telemetry)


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
