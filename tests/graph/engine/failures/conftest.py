"""As in `tests.graph.calls.replay`, every test runs on both databases."""

from tests.graph.calls.replay.conftest import boot, clock, pytest_generate_tests, rt, world

__all__ = ["boot", "clock", "pytest_generate_tests", "rt", "world"]
