"""`perdure demo`."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from perdure_checkpoint.errors import InvalidInput

from .output import say
from .running import sigterm_as_interrupt


def demo(
    yes: Annotated[bool, typer.Option("--yes", help="Approve the refund without asking.")] = False,
    keep: Annotated[
        Path | None, typer.Option("--keep", metavar="DIR", help="Keep the workspace in this new folder.")
    ] = None,
) -> None:
    """Watch a refund workflow get killed, recover, and pay once."""
    from .demo_story import tell

    with sigterm_as_interrupt():
        if keep is None:
            with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder:
                tell(Path(folder), approve_itself=yes)
            return
        if keep.is_file() or (keep.is_dir() and any(keep.iterdir())):
            raise InvalidInput(f"{keep} exists already. --keep needs a new or empty folder.")
        tell(keep, approve_itself=yes)
        say(f"\nTo look inside: perdure --workspace {shlex.quote(str(keep))} runs --children")
