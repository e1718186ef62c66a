import pytest

from tests.provider_server import ProviderServer

from .kits import FRAMEWORKS, KITS


@pytest.fixture(scope="package")
def shared_server():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.script, shared_server.default, shared_server.requests = [], None, []
    yield shared_server
    violations, shared_server.violations = shared_server.violations, []
    assert not violations and not shared_server.script


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    """Before it suspends, a task gives a framework's idle coroutines two seconds in which to make a call."""
    monkeypatch.setattr("perdure_graph.calls.pacing.PATIENCE_SECONDS", 0.2)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def make(framework, server):
    """Makes an agent of the framework, on the local server."""
    return lambda *args, **options: KITS[framework](server.url, *args, **options)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(cents: int) -> str:
        paid.append(cents)
        return f"receipt {len(paid)}"

    return pay
