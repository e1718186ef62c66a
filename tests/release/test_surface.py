"""A program written against a release keeps working, so the surface only ever grows."""

import inspect
import sys

from . import surface

REMEDY = "If this only adds to the surface, run `python -m tests.release.surface`. Anything else is a break."


def test_names_signatures_commands_flags_and_routes_are_as_pinned():
    now, pinned = set(surface.pinned()), set(surface.PINNED.read_text().splitlines())
    assert (sorted(pinned - now), sorted(now - pinned)) == ([], []), REMEDY


def test_the_reference_is_current():
    assert surface.REFERENCE.read_text() == surface.reference(), REMEDY


def test_every_class_and_function_says_what_it_is():
    silent = [
        f"{module}.{entry.name}"
        for module in surface.MODULES
        for entry in surface.entries(module)
        if not entry.summary
        and (inspect.isclass(thing := getattr(sys.modules[module], entry.name)) or inspect.isfunction(thing))
    ]
    assert silent == []
