"""All that programs may rely on. `python -m tests.release.surface` writes it to surface.txt and docs/api.md."""

import ast
import asyncio
import dataclasses
import functools
import importlib
import inspect
import re
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import typer
from pydantic import BaseModel

from perdure import AsyncRuntime
from perdure.cli.app import cli
from perdure.server import create_app

MODULES = [
    "perdure",
    "perdure.store",
    "perdure.testing",
    "perdure.server",
    "perdure.backends",
    "perdure_session",
    "perdure_session.testing",
]
PINNED = Path(__file__).with_name("surface.txt")
REFERENCE = Path(__file__).parents[2] / "docs" / "api.md"
# Programs are given these, and never make them.
_NOT_CONSTRUCTED = re.compile(
    r"Run|(Sync)?Context|Checkpoint|StepInfo|StepInDoubt|Question|\w+Event|Problem|Item|CrashReport"
)
# The reference describes each of these by its twin.
_TWINS = {
    "Runtime": "`AsyncRuntime`, blocking, for use under `with`.",
    "SyncContext": "`Context`, blocking, for plain nodes.",
    "AsyncStore": "`Store`, awaitable.",
    "History": "A workspace's history on one open connection. Its methods are the functions here, less `workspace`.",
}
_HEADING = """# API reference

Every public name, from its docstring. Whatever is not here is private. A class that is shown without arguments is one
that Perdure makes for you, or a pydantic model, which takes its fields by keyword. `<` gives a class's bases. The
[command line](cli.md) and the [HTTP API](http-api.md) have their own pages.
"""
_PROTOCOL_METHODS = {"__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__len__", "__add__"}


class Entry(NamedTuple):
    name: str
    form: str  # a signature, or the bases of a class
    summary: str = ""
    members: tuple = ()


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("perdure")


@functools.cache
def exported():
    """Each public object's first name."""
    names = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if inspect.isclass(thing := getattr(module, name)):
                names.setdefault(thing, f"{module.__name__}.{name}")
    return names


def signature(function, *, bound=False):
    """Without annotations, whose spelling changes with Python's version."""

    class Shown(str):
        __repr__ = str.__str__

    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | bytes | int | float | tuple | None):
            default = Shown(getattr(default, "__name__", "..."))
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = list(inspect.signature(function).parameters.values())[bound:]
    return str(inspect.Signature(list(map(bare, parameters))))


def summary(doc):
    return " ".join(inspect.cleandoc(doc or "").partition("\n\n")[0].split())


def attributes(cls):
    if issubclass(cls, BaseModel):
        return list(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    names = []
    for base in filter(is_ours, reversed(cls.__mro__)):
        names += inspect.get_annotations(base)
        if inspect.isfunction(init := vars(base).get("__init__")) and is_ours(init) and not hasattr(base, "_fields"):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names += [node.attr] if ast.unparse(node.value) == "self" else []
    return list(dict.fromkeys(names))


def members(cls):
    found = {name: Entry(name, "") for name in attributes(cls)}
    for base in filter(is_ours, reversed(cls.__mro__)):
        if base is not cls and base in exported():
            found = {name: entry for name, entry in found.items() if not hasattr(base, name)}
            continue
        for name, member in list(vars(base).items()):
            function = getattr(member, "__func__", member)
            if isinstance(member, property | functools.cached_property):
                found[name] = Entry(name, "", summary(member.__doc__))
            elif inspect.isfunction(function) and is_ours(function):
                form = signature(function, bound=not isinstance(member, staticmethod))
                form += " async" * inspect.iscoroutinefunction(inspect.unwrap(function))
                found[name] = Entry(name, form, summary(function.__doc__))
    return tuple(
        entry for name, entry in found.items() if not name.startswith(("_", "test_")) or name in _PROTOCOL_METHODS
    )


def describe(name, thing):
    if inspect.isclass(thing):
        bases = [base for base in thing.__mro__[1:-1] if base in exported() or base.__module__ == "builtins"]
        nearest = [base.__name__ for base in bases if not any(base in other.__mro__[1:] for other in bases)]
        made_by_us = is_ours(thing.__init__) or dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")
        given = _NOT_CONSTRUCTED.fullmatch(name) or issubclass(thing, Exception) or vars(thing).get("_is_protocol")
        form = signature(thing) if made_by_us and not given else ""
        doc = vars(thing).get("__doc__") or ""
        doc = "" if doc.startswith(f"{thing.__name__}(") else doc
        return Entry(name, form + f" < {', '.join(nearest)}" * bool(nearest), summary(doc), members(thing))
    if inspect.isfunction(thing):
        return Entry(name, signature(thing) + " async" * inspect.iscoroutinefunction(thing), summary(thing.__doc__))
    return Entry(name, f" = {thing!r}" if isinstance(thing, str | int) else "")


def entries(module_name):
    module = importlib.import_module(module_name)
    return [describe(name, getattr(module, name)) for name in sorted(module.__all__, key=str.lower)]


def commands(command, path="perdure"):
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        yield f"{path} {' '.join(names) if names[0].startswith('-') else names[0].upper()}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from commands(subcommand, f"{path} {name}")


def routes():
    with tempfile.TemporaryDirectory() as folder:

        async def spec():
            async with AsyncRuntime(folder) as rt:
                return create_app(rt).openapi()

        document = asyncio.run(spec())
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} {given['name']}" for given in operation.get("parameters", ()))
    for name, schema in document["components"]["schemas"].items():
        yield from (f"JSON {name}.{field}" for field in schema.get("properties", ()))


def pinned():
    lines = []
    for module in MODULES:
        for entry in entries(module):
            lines.append(f"{module}.{entry.name}{entry.form}")
            lines += (f"{module}.{entry.name}.{member.name}{member.form}" for member in entry.members)
    return [*lines, *commands(typer.main.get_command(cli)), *routes()]


def reference():
    def item(entry, indent=""):
        form, awaited = entry.form.removesuffix(" async"), "await " * entry.form.endswith(" async")
        return f"{indent}- `{awaited}{entry.name}{form}` {_TWINS.get(entry.name) or entry.summary}".rstrip()

    lines = [_HEADING.rstrip()]
    for module in MODULES:
        lines += ["", f"## `{module}`", "", summary(importlib.import_module(module).__doc__), ""]
        for entry in entries(module):
            lines.append(item(entry))
            shown = [member for member in entry.members if entry.name not in _TWINS and member.name[0] != "_"]
            if bare := [f"`{member.name}`" for member in shown if not member.form and not member.summary]:
                lines.append(f"  - Attributes: {', '.join(bare)}")
            lines += (item(member, "  ") for member in shown if member.form or member.summary)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PINNED.write_text("\n".join(pinned()) + "\n")
    REFERENCE.write_text(reference())
