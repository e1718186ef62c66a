import functools

import pytest


@pytest.fixture
def app(app):
    """These tests are about how a whole interpreter starts, forks and exits."""
    return functools.partial(app, fresh=True)
