import pytest

from tests.provider_server import APIS, ProviderServer


@pytest.fixture
def server(monkeypatch):
    """Also points the environment at the server, so that no client here can reach a provider."""
    with ProviderServer() as serving:
        monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
        for name, value in serving.environment.items():
            monkeypatch.setenv(name, value)
        yield serving


@pytest.fixture(params=APIS)
def api(request):
    return request.param
