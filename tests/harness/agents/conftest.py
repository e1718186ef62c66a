import pytest

from tests.provider_server import APIS, ProviderServer


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Also points the environment at the server, so that no client here can reach a provider."""
    with ProviderServer() as serving:
        monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
        # Nothing here uses TLS, and loading the certificates for each new client would take most of the time.
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
        for name, value in serving.environment.items():
            monkeypatch.setenv(name, value)
        yield serving


@pytest.fixture(params=APIS)
def api(request):
    return request.param
