"""Where a model is served, with what key, and the SDK client that reaches it."""

import asyncio
import importlib
import inspect
import os
import re
import weakref
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from perdure_checkpoint.errors import InvalidInput, MissingExtra
from perdure_checkpoint.system import per_loop
from perdure_graph.engine import Engine

_NO_KEY = "no-key-given"  # the SDKs insist on a key, which local servers ignore
_CONNECT_TIMEOUT = 10.0


@dataclass(frozen=True)
class Vendor:
    """`package` names the SDK and the extra. `keys` maps each variable that may hold a key to the SDK's argument."""

    package: str
    client_class: str
    error_class: str
    url: str
    url_variable: str
    keys: dict[str, str]
    headers_variable: str  # which the SDK reads by itself
    account_headers: tuple[str, ...] = ()  # which the SDK fills in from the environment


OPENAI = Vendor(
    "openai",
    "AsyncOpenAI",
    "OpenAIError",
    "https://api.openai.com/v1",
    "OPENAI_BASE_URL",
    {"OPENAI_API_KEY": "api_key"},
    "OPENAI_CUSTOM_HEADERS",
    ("OpenAI-Organization", "OpenAI-Project"),
)
ANTHROPIC = Vendor(
    "anthropic",
    "AsyncAnthropic",
    "AnthropicError",
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    {"ANTHROPIC_API_KEY": "api_key", "ANTHROPIC_AUTH_TOKEN": "auth_token"},
    "ANTHROPIC_CUSTOM_HEADERS",
)


class Endpoint:
    """The environment is read at each call, so a model may be built before it is set."""

    def __init__(self, vendor: Vendor, model: str, base_url: str | None, api_key: str | None, client: Any) -> None:
        if client is not None and (base_url or api_key):
            raise InvalidInput(f"The model {model!r} was given a client, so set base_url and api_key on that client.")
        self._vendor, self._model, self._base_url, self._own = vendor, model, base_url, client
        self._api_key = SecretStr(api_key) if api_key else None
        self._own_loop: weakref.ref[asyncio.AbstractEventLoop] | None = None

    @cached_property
    def sdk(self) -> ModuleType:
        try:
            importlib.import_module("genai_prices")
            return importlib.import_module(self._vendor.package)
        except ImportError as error:
            raise MissingExtra(f"The model {self._model!r}", self._vendor.package) from error

    @property
    def sdk_error(self) -> type[Exception]:
        error: type[Exception] = getattr(self.sdk, self._vendor.error_class)
        return error

    @property
    def url(self) -> str:
        if self._own is not None:
            return self._own_url
        return self._given_url or getattr(self._login(), "base_url", None) or self._vendor.url

    @property
    def address(self) -> str:
        """The host and port alone, as a URL's other parts may hold secrets."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    @property
    def is_at_vendor(self) -> bool:
        return f".{urlsplit(self.url).hostname}".endswith(f".{urlsplit(self._vendor.url).hostname}")

    @property
    def key_source(self) -> str:
        if self._own is not None:
            return "the client's credentials"
        if self._login():
            return "the profile or the identity token that the SDK found"
        return next(iter(self._vendor.keys)) if self._reads_environment else "api_key="

    def check(self) -> None:
        vendor, _ = self._vendor, self.sdk
        if not _is_web_address(self.url):
            source = "base_url=" if self._base_url else vendor.url_variable
            raise InvalidInput(f"For the model {self._model!r}, {source} must be a URL, like http://localhost:8080/v1.")
        if self._own is not None:
            return
        _, key = self._key()
        if not key and not self._login() and self.is_at_vendor:
            raise InvalidInput(
                f"The model {self._model!r} needs an API key. Set {self.key_source}, "
                f"or point {vendor.url_variable} at a local server."
            )
        if not re.fullmatch(r"[ -~]*", key):
            raise InvalidInput(f"The key in {self.key_source} has a character that no key has. Copy it again.")

    async def client(self, timeout: float) -> Any:
        """A client for this event loop that never retries: the SDKs' retries do not cover a stream cut short."""
        sdk = self.sdk
        options = {"max_retries": 0, "timeout": sdk.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT))}
        if self._own is not None:
            return (await self._own_client()).with_options(**options)
        # All models share the loop's connections, so a model that is thrown away leaves none behind.
        pool = await per_loop(sdk, sdk.DefaultAsyncHttpxClient, lambda pool: pool.aclose())
        client_class = getattr(sdk, self._vendor.client_class)
        if self._login():
            # The client holds the token, so it is kept for as long as the settings that it was made from are the same.
            settings = frozenset(item for item in os.environ.items() if item[0].startswith(sdk.__name__.upper()))
            make = partial(client_class, base_url=self.url, http_client=pool)
            kept = await per_loop((sdk, self.url, settings), make, lambda made: made.close())
            client = kept.with_options(**options)
        else:
            argument, key = self._key()
            options |= {argument: key or _NO_KEY, "base_url": self.url, "http_client": pool}
            if self._is_at_named_host:
                options["default_headers"] = self._without_environments_headers(key or _NO_KEY)
            client = client_class(**options)
        if Engine.observer and hasattr(client, "open_telemetry"):
            return client.with_options(open_telemetry=False)  # its spans beside ours would count each token twice
        return client

    def renews_token(self, client: Any) -> bool:
        """Whether the client drops a token that is rejected, and gets another for the next request."""
        return getattr(client, "credentials", None) is not None

    def without_secrets(self, text: str, client: Any) -> str:
        """Servers quote the key that they reject, and the text of an error is stored."""
        for secret in (getattr(client, "api_key", None), getattr(client, "auth_token", None), client.base_url.password):
            if isinstance(secret, str) and len(secret) >= 4 and secret != _NO_KEY:
                text = text.replace(secret, "[key]")
        return re.sub(r"\bsk-[\w*.-]{8,}", "[key]", text)

    @property
    def _given_url(self) -> str:
        return (self._base_url or os.environ.get(self._vendor.url_variable, "")).strip()

    @property
    def _is_at_named_host(self) -> bool:
        """The environment's secrets are not for a host that one model names, such as a spare at another provider."""
        return bool(self._base_url) and not self.is_at_vendor

    @property
    def _reads_environment(self) -> bool:
        return not self._api_key and not self._is_at_named_host

    def _without_environments_headers(self, key: str) -> dict[str, Any]:
        lines = os.environ.get(self._vendor.headers_variable, "").split("\n")
        names = [line.partition(":")[0].strip() for line in lines if ":" in line]
        own = {"authorization": f"Bearer {key}", "x-api-key": key}
        return {name: own.get(name.lower(), self.sdk.Omit()) for name in (*names, *self._vendor.account_headers)}

    def _login(self) -> Any:
        """What the SDK finds where there is no key: a profile on disk, or the identity of a workload. Or None."""
        if not self._reads_environment or self._key()[1] or not hasattr(self.sdk, "default_credentials"):
            return None
        try:
            return self.sdk.default_credentials(base_url=self._given_url or self._vendor.url)
        except self.sdk_error as error:
            if self._given_url.startswith("http:"):  # a local server, to which the SDK will not send a token in clear
                return None
            raise InvalidInput(f"The model {self._model!r} cannot use its credentials. {error}") from None

    def _key(self) -> tuple[str, str]:
        if self._reads_environment:
            for variable, argument in self._vendor.keys.items():
                if key := os.environ.get(variable, "").strip():
                    return argument, key
        return "api_key", self._api_key.get_secret_value().strip() if self._api_key else ""

    @cached_property
    def _own_url(self) -> str:
        client = self._own() if callable(self._own) else self._own
        if not inspect.iscoroutinefunction(getattr(client, "close", None)) or not hasattr(client, "with_options"):
            wanted = f"{self._vendor.package}.{self._vendor.client_class}"
            raise InvalidInput(f"client= takes an {wanted} or a function that makes one, not {type(client).__name__}.")
        return str(client.base_url)

    async def _own_client(self) -> Any:
        if callable(self._own):
            return await per_loop(self._own, self._own, lambda client: client.close())
        loop = asyncio.get_running_loop()
        self._own_loop = self._own_loop or weakref.ref(loop)
        if self._own_loop() is not loop:
            raise InvalidInput(
                f"The client of the model {self._model!r} holds connections of another event loop. To use the model "
                f"in several Runtimes, pass a function: client=lambda: {self._vendor.client_class}(...)."
            )
        return self._own


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False
