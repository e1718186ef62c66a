import re
from pathlib import Path

import pytest
import typer

from perdure.cli.app import cli

MANUAL = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()


def commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def flags(command):
    return {flag for param in command.params for flag in param.opts if flag.startswith("--")}


ROOT = typer.main.get_command(cli)
COMMANDS = dict(commands(ROOT))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_and_a_row_in_the_manual_with_exactly_its_flags(name):
    command = COMMANDS[name]
    assert command.help and all(param.help for param in command.params)
    row = re.search(rf"^\| `{name}[ `].*", MANUAL, re.MULTILINE)
    assert row, f"docs/cli.md has no row for {name}"
    limits = flags(COMMANDS["run"]) & flags(COMMANDS["resume"]) - {"--json"} if "[limits]" in row[0] else set()
    assert set(re.findall(r"--[a-z][a-z-]*", row[0])) | limits == flags(command) - {"--json"}


def test_every_flag_is_in_the_manual():
    every = flags(ROOT).union(*map(flags, COMMANDS.values()))
    assert every <= set(re.findall(r"--[a-z][a-z-]*", MANUAL))
