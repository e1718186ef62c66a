"""The sample files, their ordinary variants, and real processes."""

import codecs
import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest

from perdure_session import Message
from tests.forked import Piped

SAMPLES = Path(__file__).with_name("samples")
MAIN, WORKER = "3f9c1a7be2d04c58", "a41d77c09b6e2f13"
FIRST, SECOND = "1775037600_gardener", "1775124000_gardener"


def _redump(data, **options):
    lines = []
    for line in data.split(b"\n"):
        try:
            lines.append(json.dumps(json.loads(line), **options).encode())
        except ValueError:
            lines.append(line)
    return b"\n".join(lines)


# For a test of how files are read or written, in which the kind of database plays no part.
on_one_database = pytest.mark.parametrize("new_place", ["folder"], indirect=True)

# Each leaves every record on the line where it was.
VARIANTS = {
    "clean": lambda data: data,
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom and crlf": lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
    "no final newline": lambda data: data.rstrip(b"\n"),
    "blank lines at the end": lambda data: data + b"\n \n\n",
    "padded": lambda data: b" " + data.replace(b"\n", b" \t\n  "),
    "spaced and escaped": lambda data: _redump(data, separators=(" , ", " : ")),
    "sorted and unescaped": lambda data: _redump(data, sort_keys=True, ensure_ascii=False),
}


def copy_sample(name, folder, variant="clean"):
    copy = Path(shutil.copytree(SAMPLES / name, folder / name))
    for path in copy.rglob("*.json*"):
        path.write_bytes(VARIANTS[variant](path.read_bytes()))
    return copy


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def user(content, **fields):
    return Message(role="user", content=content, **fields)


def assistant(content, **fields):
    return Message(role="assistant", content=content, **fields)


def system(content):
    return Message(role="system", content=content)


def contents(messages):
    return [message.content for message in messages]


def start(code, *args):
    """A process that has imported the package, and runs `code` once it is sent a line."""
    opening = f"import sys\nsys.argv[1:] = {[*map(str, args)]}\nfrom perdure_session import *\nprint()\ninput()\n"
    return Piped(opening + textwrap.dedent(code), os.getcwd())


def release(*processes):
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)


def race(code, count, *args):
    """What each of several processes prints, having started together. Each gets its number as its last argument."""
    processes = [start(code, *args, number) for number in range(count)]
    release(*processes)
    printed = []
    for process in processes:
        with process:
            printed.append(process.stdout.read().strip())
    assert [process.returncode for process in processes] == [0] * count
    return printed


def kill(process):
    with process:
        process.kill()
