"""A loopback server that speaks Chat Completions, Responses and Messages, and rejects what the providers reject.

    with ProviderServer(Reply(calls=[("add", {"a": 1})]), Fault(429), "Done.") as server:
        model = server.model("anthropic")  # or put `server.environment` in os.environ, and use "anthropic:NAME"

Each request takes the next entry of `script`: text, a `Reply`, a `Fault`, or a function from the request's body to
one of those. When the script is used up, `default` answers. A request that breaks a rule gets a 400 and takes no
entry; leaving the `with` block fails if there was one that the test has not cleared from `violations`.
"""

import json
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from perdure import Retry
from perdure.agents.providers.anthropic import AnthropicModel
from perdure.agents.providers.chat import OpenAIChatModel
from perdure.agents.providers.responses import OpenAIModel
from tests.harness.agents.providers import provider_rules, provider_streams

APIS = ["openai-chat", "openai", "anthropic"]
PATHS = {"/v1/chat/completions": "openai-chat", "/v1/responses": "openai", "/v1/messages": "anthropic"}
MODELS = {
    "openai-chat": (OpenAIChatModel, "local"),
    "openai": (OpenAIModel, "gpt-5"),
    "anthropic": (AnthropicModel, "claude-sonnet-4-5"),
}


@dataclass
class Reply:
    """`calls` are (name, arguments) pairs, and `stop` is "end", "truncated", "refusal" or the API's own word.

    `cut` ends the stream after its text: "drop" closes the socket, "end" ends the body as if all were well, "error"
    sends an error event, and "hang" sends nothing more. `usage` is input (with cached), output and cached tokens.
    """

    text: str = ""
    calls: Any = ()
    thinking: str = ""
    stop: str = "end"
    usage: tuple[int, int, int] | None = (100, 20, 0)
    cut: str | None = None


@dataclass
class Fault:
    status: int
    message: str = "Something went wrong."
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Verbatim:
    """A 200 with exactly this body."""

    body: str | bytes
    content_type: str = "text/event-stream"


def overflow(api):
    if api == "anthropic":
        return Fault(400, "prompt is too long: 200534 tokens > 200000 maximum")
    return Fault(400, "Your input is too large for this model.", "context_length_exceeded")


@dataclass
class Request:
    api: str
    body: dict
    headers: dict
    at: float


class ProviderServer:
    def __init__(self, *script, default=None):
        self.script, self.default = list(script), default
        self.requests, self.violations = [], []
        self.tokens = []  # given in turn to workloads that exchange their identity for one
        self.connections, self.connections_made = set(), 0
        self._issued = {}  # the thinking of each reply, by the ids of its tool calls and by its signature
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.provider = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        assert not self.violations, self.violations

    @property
    def environment(self):
        keys = {"OPENAI_API_KEY": "test-key", "ANTHROPIC_API_KEY": "test-key"}
        return {"OPENAI_BASE_URL": self.base_url("openai"), "ANTHROPIC_BASE_URL": self.base_url("anthropic"), **keys}

    @property
    def bodies(self):
        return [request.body for request in self.requests]

    def base_url(self, api):
        return self.url if api == "anthropic" else f"{self.url}/v1"

    def model(self, api, name=None, **options):
        """A model that calls this server, and retries without delay."""
        cls, usual = MODELS[api]
        return cls(name or usual, **{"base_url": self.base_url(api), "retry": Retry(3, delay=0), **options})

    def _answer(self, api, body, headers):
        with self._lock:
            self.requests.append(Request(api, body, headers, time.monotonic()))
            number = len(self.requests)
            try:
                provider_rules.RULES[api](body, self._issued)
                provider_rules.require(self.script or self.default is not None, "The script has no reply left.")
            except provider_rules.Rejected as error:
                self.violations.append(str(error))
                return Fault(400, str(error)), number
            entry = self.script.pop(0) if self.script else self.default
        entry = entry(body) if callable(entry) else entry
        return Reply(entry) if isinstance(entry, str) else entry, number


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        provider = self.server.provider
        with provider._lock:
            provider.connections.add(self.connection)
            provider.connections_made += 1
        with suppress(ConnectionError):
            super().handle()
        provider.connections.discard(self.connection)

    def do_POST(self):
        provider, api = self.server.provider, PATHS.get(self.path)
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/v1/oauth/token":
            grant = {"access_token": provider.tokens.pop(0), "expires_in": 3600} if provider.tokens else {}
            return self._whole(200 if grant else 403, "application/json", json.dumps(grant))
        if api is None:
            return self._whole(404, "text/plain", "Not Found")
        entry, number = provider._answer(api, body, {name.lower(): value for name, value in self.headers.items()})
        if isinstance(entry, Fault):
            error = provider_streams.error_body(api, entry.status, entry.message, entry.code)
            return self._whole(entry.status, "application/json", json.dumps(error), entry.headers)
        if isinstance(entry, Verbatim):
            return self._whole(200, entry.content_type, entry.body)
        events = provider_streams.STREAMS[api](entry, body, number, provider._issued)
        if not body.get("stream"):
            return self._whole(200, "application/json", json.dumps(provider_streams.WHOLE[api](events)))
        self._stream(api, entry, events)

    def _whole(self, status, content_type, text, headers=None):
        data = text.encode() if isinstance(text, str) else text
        self._head(status, {"content-type": content_type, "content-length": len(data), **(headers or {})})
        self.wfile.write(data)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stream(self, api, reply, events):
        self._head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in events:
            if event is not provider_streams.AFTER_TEXT:
                self._event(event)
            elif reply.cut:
                break
        if reply.cut == "error":
            self._event(provider_streams.ERROR_EVENTS[api])
        if reply.cut == "hang":
            self.server.provider._stopped.wait()
        if reply.cut in ("drop", "hang"):
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _event(self, event):
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
