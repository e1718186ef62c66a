"""`--webhook`, against a local server."""

import base64
import hashlib
import hmac
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from perdure import Notice, PerdureError
from perdure.cli.webhook import Webhook
from tests.support import chain

KEY = bytes(range(32))
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"


@pytest.fixture
def receiver(cli, monkeypatch):
    """It answers with each of `statuses` and then with 204. None stands for no answer."""
    monkeypatch.setenv("PERDURE_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status = server.statuses.pop(0) if server.statuses else 204
            server.requests.put((self.path, self.headers, self.rfile.read(int(self.headers["content-length"] or 0))))
            if status is None:
                over.wait()
                return
            self.send_response(status)
            self.send_header("location", "/moved")
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *args): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.requests = [], queue.Queue()
        server.url = f"http://ada:hunter%402@127.0.0.1:{server.server_port}/hook?token=hunter3"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        over.set()
        server.shutdown()


def next_event(receiver):
    path, headers, body = receiver.requests.get(timeout=60)
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.{body.decode()}".encode()
    assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(KEY, signed, hashlib.sha256)).decode()
    assert (path, base64.b64decode(headers["authorization"][6:])) == ("/hook?token=hunter3", b"ada:hunter@2")
    return headers["webhook-id"], json.loads(body)


def test_a_notice_outlasts_errors_a_redirect_and_a_kill(shop, spawn, receiver):
    run_id = shop("submit", "asks", '{"text": "thé"}', "--label", "tenant=acme").out.strip()
    receiver.statuses += [500, 302, None]
    worker = spawn("worker", "--webhook", receiver.url)
    tries = [next_event(receiver) for _ in range(3)]
    worker.kill()
    log = worker.communicate()[1]
    assert "status 500" in log and "redirect" in log and "hunter" not in log and SECRET[6:] not in log

    Path("url").write_text(receiver.url + "\n")
    server = spawn("serve", "--port", "0", "--webhook", "@url")
    assert "Serving" in server.stderr.readline()
    id, event = next_event(receiver)
    assert tries == [(id, event)] * 3
    run, question = event["data"]["run"], event["data"]["question"]
    assert (event["type"], event["timestamp"]) == ("question.asked", question["created_at"])
    assert (run["id"], run["labels"], question["prompt"]) == (run_id, {"tenant": "acme"}, "Which thé?")

    shop("run", "picky")  # in a process that has no webhook
    other_id, event = next_event(receiver)
    assert (event["type"], event["data"]["question"]) == ("run.failed", None) and other_id != id
    server.terminate()
    assert server.wait() == 0 and receiver.requests.empty()


def test_silence_is_a_failure_that_does_not_quote_the_url(rt, receiver):
    receiver.statuses.append(None)
    with pytest.raises(PerdureError, match="no answer: TimeoutError") as caught:
        Webhook(receiver.url, timeout=0.05)(Notice("1", "failed", rt.run(chain(lambda state: None), {}), None))
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("secret", ["", "hunter2!", "whsec_aHVudGVy"])
@pytest.mark.parametrize("command", ["worker", "serve"])
def test_it_is_refused_without_a_good_secret(shop, receiver, monkeypatch, command, secret):
    monkeypatch.setenv("PERDURE_WEBHOOK_SECRET", secret)
    result = shop(command, "--webhook", receiver.url)
    assert result.is_refusal("PERDURE_WEBHOOK_SECRET") and "hunter" not in result.err
    assert not Path(".perdure").exists()


def test_it_is_refused_with_a_bad_url_or_where_notices_would_go_astray(shop, receiver):
    for url in (receiver.url.replace("http", "ftp"), f"{receiver.url} ", receiver.url.replace("/hook", "x/hook")):
        result = shop("worker", "--until-idle", "--webhook", f"{url}x")
        assert result.is_refusal("http or https URL") and "hunter" not in result.err
    assert shop("serve", "--read-only", "--webhook", receiver.url).is_refusal("--read-only")
    with open("shop.py", "a") as file:
        file.write("from perdure import Notice\ndef notify(notice: Notice): ...\n")
    assert shop("worker", "--webhook", receiver.url).is_refusal("notify")
