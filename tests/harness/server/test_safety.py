import asyncio
import os
import re
import socket
import subprocess
import sys

import httpx2
import pytest
from fastapi import HTTPException

from perdure import AsyncRuntime, InvalidInput, Runtime
from perdure.server import create_app
from perdure.server.core import access
from perdure.server.core.internals import Internals
from perdure_checkpoint.system.threads import running_loop
from tests.harness.server import shop
from tests.harness.server.support import TOKEN, refusal, serving, start

JSON = {"content-type": "application/json"}
BEARER = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def server_with_token(tmp_path_factory):
    options = {"token": TOKEN, "hosts": ["runs.example"], "max_body": 2000, "prefix": "/p"}
    with serving(tmp_path_factory.mktemp("locked"), shop.graphs, work=False, **options) as client:
        yield client


@pytest.fixture
def locked(server_with_token):
    server_with_token.cookies.clear()
    return server_with_token


def routes(http, headers=None):
    """Each method and path of the API, with made-up ids."""
    paths = http.get("/openapi.json", headers=headers).json()["paths"]
    del paths["/health"]
    return [(method.upper(), re.sub(r"\{\w+\}", "x", path)) for path, methods in paths.items() for method in methods]


def test_every_route_needs_the_token(locked):
    for method, path in [*routes(locked, BEARER), ("GET", "/openapi.json")]:
        refusal(locked.request(method, path), 401, "unauthorized")
        assert locked.request(method, path, headers=BEARER).status_code != 401
    for wrong in (f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer", TOKEN, b"Bearer \xe9"):
        refusal(locked.get("/api/runs", headers={"authorization": wrong}), 401, "unauthorized")
    refusal(locked.get("/api/runs", params={"token": TOKEN}), 401, "unauthorized")
    for method, path in [("GET", "/"), ("GET", "/inbox"), ("GET", "/runs/x"), ("POST", "/runs/x/cancel")]:
        assert locked.request(method, path).headers["location"].startswith("/p/sign-in")
    assert "Inbox" not in locked.get("/sign-in").text


def test_signing_in_sets_a_cookie_that_is_not_the_token(locked, monkeypatch):
    assert locked.get("/runs/x?node=a+b").headers["location"] == "/p/sign-in?next=%2Fruns%2Fx%3Fnode%3Da%2Bb"
    assert locked.post("/sign-in", data={"token": "wrong"}).status_code == 401 and not locked.cookies
    response = locked.post("/sign-in", data={"token": TOKEN, "next": "/runs/x?node=a+b"})
    cookie = response.headers["set-cookie"]
    assert response.headers["location"] == "/p/runs/x?node=a+b" and TOKEN not in cookie
    assert {"HttpOnly", "SameSite=lax", "Path=/p"} <= set(cookie.split("; ")) and "Secure" not in cookie
    assert locked.get("/api/runs").status_code == 200
    [(name, value)] = locked.cookies.items()
    assert locked.post("/sign-out").status_code == 303 and not locked.cookies
    for forged in (f"9{value}", value[:-1], "", "x.y"):
        refusal(locked.get("/api/runs", headers={"cookie": f"{name}={forged}"}), 401, "unauthorized")
    monkeypatch.setattr(access, "SESSION_SECONDS", -1)
    expired = locked.post("/sign-in", data={"token": TOKEN}).headers["set-cookie"].partition(";")[0]
    refusal(locked.get("/api/runs", headers={"cookie": expired}), 401, "unauthorized")


def test_behind_https_the_cookie_is_secure(locked):
    response = locked.post("/sign-in", data={"token": TOKEN}, headers={"origin": "https://runs.example"})
    assert "; Secure" in response.headers["set-cookie"]


@pytest.mark.parametrize("target", ["//other.example", "/\\other.example", "https://other.example", "/a\r\nb: c"])
def test_signing_in_leads_only_to_the_inspector(locked, target):
    assert locked.post("/sign-in", data={"token": TOKEN, "next": target}).headers["location"] == "/p/"


def test_only_the_servers_own_names_are_served(shared, locked):
    def served(http, host):
        return http.get("/api/graphs", headers={"host": host} | BEARER).status_code == 200

    assert all(served(shared, host) for host in ("localhost:8000", "LOCALHOST", "127.0.0.1", "[::1]:80"))
    assert not any(
        served(shared, host) for host in ("runs.example", "localhost.other.example", "192.0.2.1", "a@localhost")
    )
    assert all(served(locked, host) for host in ("runs.example:8443", "192.0.2.1:8000", "localhost"))
    assert not any(served(locked, host) for host in ("other.example", "a.runs.example"))


def test_another_sites_page_can_change_nothing(shared):
    run, own = start(shared, "approval"), f"http://{shared.base_url.netloc.decode()}"
    forged = [{"origin": origin} for origin in ("https://other.example", "null", "http://127.0.0.1:1", f"{own}0")]
    for headers in [*forged, {"sec-fetch-site": "same-site", "sec-fetch-mode": "navigate"}]:
        refusal(shared.post(f"/api/runs/{run['id']}/cancel", headers=headers), 403, "forbidden")
        assert (
            shared.post(
                f"/questions/{run['questions'][0]['id']}", data={"action": "approve"}, headers=headers
            ).status_code
            == 403
        )
    embedded, linked = ({"sec-fetch-site": "cross-site", "sec-fetch-mode": mode} for mode in ("no-cors", "navigate"))
    assert [shared.get("/inbox", headers=headers).status_code for headers in (embedded, linked)] == [403, 200]
    assert shared.get(f"/api/runs/{run['id']}").json()["questions"] == run["questions"]
    assert shared.post(f"/api/runs/{run['id']}/cancel", headers={"origin": own}).json()["status"] == "cancelled"


def test_without_a_token_only_this_machine_is_served(workspace, shared):
    refusal(shared.get("/api/runs", headers={"x-forwarded-for": "127.0.0.1"}), 403, "forbidden")

    async def status(peer, **options):
        async with AsyncRuntime(workspace) as rt:
            transport = httpx2.ASGITransport(create_app(rt, **options), client=(peer, 1))  # no socket is opened
            async with httpx2.AsyncClient(transport=transport) as http:
                return (await http.get("http://localhost/static/icon.svg")).status_code

    assert [asyncio.run(status("192.0.2.1")), asyncio.run(status("192.0.2.1", token=TOKEN))] == [403, 200]


def test_without_a_token_a_proxy_that_adds_no_header_is_refused(shared):
    with socket.create_connection((shared.base_url.host, shared.base_url.port)) as proxy:
        proxy.sendall(b"GET /ops/perdure/api/runs HTTP/1.0\r\nHost: localhost\r\n\r\n")
        assert proxy.recv(12).endswith(b"403")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says whose a connection is")
def test_without_a_token_only_the_servers_own_user_is_served(shared, locked, monkeypatch):
    def status(http):
        code = (
            "import http.client, os, sys; ''.encode('idna'); os.getuid() or os.setuid(65534)\n"
            f"con = http.client.HTTPConnection('127.0.0.1', {http.base_url.port})\n"
            f"con.request('GET', '{http.base_url.path}api/runs', headers={BEARER}); print(con.getresponse().status)"
        )
        return int(subprocess.check_output([sys.executable, "-c", code]))

    if os.getuid():  # then the client cannot become another user, so the server passes for one
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert [status(shared), status(locked)] == [403, 200]


def test_the_hosts_own_sign_in_names_who_answers(workspace):
    async def authenticate(request):
        return request.headers.get("x-user")

    with serving(workspace, shop.graphs, authenticate=authenticate) as http:
        refusal(http.get("/api/runs"), 401, "unauthorized")
        assert http.get("/inbox").status_code == 401
        http.headers["x-user"] = "day desk"
        path = f"/api/questions/{start(http, 'approval')['questions'][0]['id']}"
        http.post(f"{path}/answer", json={"action": "approve", "by": "someone else"})
        assert http.get(path).json()["error"]["first_answer"]["by"] == "day desk"


def test_a_plain_authenticate_may_block_and_may_refuse_as_fastapi_does(workspace):
    loops = []

    def authenticate(request):
        loops.append(running_loop())
        raise HTTPException(int(request.headers["x-status"]), "Ask the day desk")

    with serving(workspace, authenticate=authenticate) as http:
        for status, code in ((401, "unauthorized"), (403, "forbidden")):
            assert "day desk" in refusal(http.get("/api/runs", headers={"x-status": str(status)}), status, code)
    assert loops == [None, None]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"token": ""}, "16 or more"),
        ({"token": "short"}, "16 or more"),
        ({"hosts": ["runs.example"]}, "needs a token"),
        ({"token": TOKEN, "hosts": ["https://runs.example"]}, "no scheme"),
        ({"token": TOKEN, "authenticate": bool}, "not both"),
        ({"max_body": 0}, "from 1 up"),
    ],
)
def test_unsafe_settings_are_refused(rt, options, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        create_app(rt._async, **options)


def test_a_body_past_the_limit_is_refused_without_being_read(locked):
    def put(content):
        return locked.put("/api/store/item?key=k", content=content, headers=JSON | BEARER)

    exact = b'{"value": "%b"}' % (b"x" * 1987)
    assert (len(exact), put(exact).status_code, put(iter([exact[:9], exact[9:]])).status_code) == (2000, 200, 200)
    assert "2,000 bytes" in refusal(put(exact + b" "), 413, "too_large")
    for framing, begun in (
        ("Content-Length: 9999999999", ""),
        ("Transfer-Encoding: chunked", f"7d1\r\n{'x' * 2001}\r\n"),
    ):
        with socket.create_connection((locked.base_url.host, locked.base_url.port), timeout=60) as client:
            client.sendall(f"POST /p/sign-in HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n{begun}".encode())
            assert client.recv(12) == b"HTTP/1.1 413"


def test_json_is_read_strictly_and_within_a_depth(shared):
    def put(value, headers=JSON, prefix=b""):
        return shared.put("/api/store/item?key=k", content=prefix + b'{"value": %b}' % value, headers=headers)

    assert put(b"[" * 63 + b"]" * 63).status_code == put(b"1", prefix=b"\xef\xbb\xbf").status_code == 200
    assert put(b'"%b"' % (b"[" * 500)).status_code == 200
    for depth in (64, 400_000):
        assert "more than 64 deep" in refusal(put(b"[" * depth + b"]" * depth), 422, "invalid_input")
    for value in (b"NaN", b"1e999", b"9" * 5000, b'"\xff"', b'"\\ud800"', b"{"):
        refusal(put(value), 422, "invalid_input")
    assert "not marked as JSON" in refusal(put(b"1", {"content-type": "text/plain"}), 422, "invalid_input")


def test_a_read_only_server_changes_nothing_and_offers_nothing(workspace):
    with Runtime(workspace) as rt:
        run = rt.run(shop.order, {})
    with serving(workspace, shop.graphs, work=False, read_only=True) as http:
        for method, path in routes(http):
            if method != "GET":
                refusal(http.request(method, path), 403, "read_only")
        assert http.post(f"/questions/{run.questions[0].id}", data={"action": "approve"}).status_code == 403
        for path in ("/", "/start", "/inbox", f"/runs/{run.id}", f"/runs/{run.id}/checkpoints"):
            page = http.get(path)
            assert page.status_code == 200 and 'method="post"' not in page.text
    with Runtime(workspace) as rt:
        assert rt.get(run.id) == run


def test_every_response_forbids_framing_and_inline_code(shared, monkeypatch, caplog):
    monkeypatch.setattr(Internals, "graphs", lambda self: {}["a secret"])
    crash = shared.get("/api/graphs")
    assert "a secret" not in refusal(crash, 500, "internal") and "a secret" in caplog.text
    others = [shared.get(path) for path in ("/inbox", "/nothing", "/api/runs", "/static/base.css", "/docs", "/redoc")]
    assert [response.status_code for response in others] == [200, 404, 200, 200, 404, 404]
    for response in (crash, shared.get("/", headers={"host": "other.example"}), *others):
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert (response.headers["x-frame-options"], response.headers["x-content-type-options"]) == ("DENY", "nosniff")
