"""Writes docs/api.md from the signatures and docstrings of the public names. `make api` runs it."""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

MODULES = [
    "perdure",
    "perdure.store",
    "perdure.testing",
    "perdure.toolsets",
    "perdure.server",
    "perdure.integrations",
    "perdure_session",
    "perdure_session.testing",
]
PAGE = Path(__file__).parents[1] / "docs" / "api.md"
# Perdure makes these for a program, so their constructors are not shown.
_NOT_CONSTRUCTED = re.compile(
    r"(Agent)?Run|(Sync)?Context|Checkpoint|StepInfo|StepInDoubt|Question|\w+Event|Problem|Item|CrashReport"
)
# These have the same methods as another class, so the page points to that one.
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


class Entry(NamedTuple):
    name: str
    form: str  # a signature, or the bases of a class
    summary: str = ""
    members: tuple = ()


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("perdure")


@functools.cache
def public_classes():
    modules = map(importlib.import_module, MODULES)
    return {thing for module in modules for name in module.__all__ if inspect.isclass(thing := getattr(module, name))}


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
        if base is not cls and base in public_classes():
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
    return tuple(entry for name, entry in found.items() if not name.startswith(("_", "test_")))


def describe(name, thing):
    if inspect.isclass(thing):
        bases = [base for base in thing.__mro__[1:-1] if base in public_classes() or base.__module__ == "builtins"]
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


def reference():
    def item(entry, indent=""):
        form, awaited = entry.form.removesuffix(" async"), "await " * entry.form.endswith(" async")
        return f"{indent}- `{awaited}{entry.name}{form}` {_TWINS.get(entry.name) or entry.summary}".rstrip()

    lines = [_HEADING.rstrip()]
    for module in MODULES:
        lines += ["", f"## `{module}`", "", summary(importlib.import_module(module).__doc__), ""]
        for entry in entries(module):
            lines.append(item(entry))
            shown = () if entry.name in _TWINS else entry.members
            if bare := [f"`{member.name}`" for member in shown if not member.form and not member.summary]:
                lines.append(f"  - Attributes: {', '.join(bare)}")
            lines += (item(member, "  ") for member in shown if member.form or member.summary)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
