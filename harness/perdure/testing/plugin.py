"""Fixtures for pytest. Put `pytest_plugins = ["perdure.testing.plugin"]` in your top conftest.py."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from ..runtime import Runtime
from .clock import Clock


@pytest.fixture
def perdure_clock() -> Clock:
    """The clock of `perdure_runtime`. It stands still until you call `advance`."""
    return Clock()


@pytest.fixture
def perdure_deps() -> object:
    """The `deps` of `perdure_runtime`. Override this fixture to supply your own."""
    return None


@pytest.fixture
def perdure_runtime(tmp_path: Path, perdure_clock: Clock, perdure_deps: object) -> Iterator[Runtime]:
    """A Runtime on a temporary workspace."""
    with Runtime(tmp_path / "perdure", deps=perdure_deps, clock=perdure_clock, grace=1) as runtime:
        yield runtime
