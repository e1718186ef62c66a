"""As in `tests.calls`, every test runs on both databases."""

from tests.calls.conftest import boot, clock, pytest_generate_tests, rt, world

__all__ = ["boot", "clock", "pytest_generate_tests", "rt", "world"]
