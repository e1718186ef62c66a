"""Pictures of the inspector: `python -m tests.harness.server.inspector.screenshots [FOLDER]`.

With no folder it makes the README's picture. With one, it fills that with every page, light, dark and on a phone.
"""

import sys
import tempfile
from pathlib import Path

from tests.harness.server.inspector import showcase
from tests.harness.server.support import ROOT, TOKEN, Served, chromium, client_of
from tests.support import eventually

SCREENS = {
    "light": {"viewport": {"width": 1280, "height": 800}},
    "dark": {"viewport": {"width": 1280, "height": 800}, "color_scheme": "dark"},
    "phone": {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True},
}


def refund_through_a_crash(server, thread):
    server.kill()
    server.env["SHOWCASE_CRASH"] = "yes"
    with client_of(server.start().url) as http:
        http.headers["authorization"] = f"Bearer {TOKEN}"
        run = http.post("/api/runs", json={"graph": "refund", "input": {"order": "A-1042"}, "thread": thread}).json()
        server.process.wait()
        del server.env["SHOWCASE_CRASH"]
        server.start()
        eventually(lambda: http.get(f"/api/runs/{run['id']}").json()["questions"])
        return run["id"]


def pages(ids):
    yield from {"runs": "", "inbox": "inbox", "start": "start?graph=refund", "store": "store", "costs": "costs"}.items()
    yield from {"search": "search?query=kettle", "no-runs": "?graph=none", "not-found": "runs/none"}.items()
    yield from {"schedules": "schedules", "erase": "erase?label=tenant=acme", "tenants": "costs?group=tenant"}.items()
    yield "answered", f"questions/{ids['answered']}"
    for name, run in {
        "run": "refund",
        "30-nodes": "release",
        "fan-out": "crawl",
        "failed": "ledger",
        "resume": "ledger",
        "agent": "support",
        "steer": "analyst",
        "signal": "parcel",
        "form-errors": "trip",
    }.items():
        yield name, f"runs/{ids[run]}"
    for tab, run in {"conversation": "analyst", "children": "digest", "checkpoints": "refund"}.items():
        yield tab, f"runs/{ids[run]}/{tab}"
    yield from {"hit": "search?query=dented", "imported": "session?id=old-helpdesk"}.items()
    yield from {"task": f"runs/{ids['digest']}/tasks/2", "background": f"runs/{ids['parcel']}/children"}.items()
    yield "model-calls", f"runs/{ids['analyst']}/model-calls"
    yield "model-call", f"runs/{ids['analyst']}/model-calls/4"


def act_on(page, name):
    """Bring out what a page shows only after a click."""
    if name == "checkpoints":
        page.get_by_role("link", name="assess").click()
    elif name in ("store", "inbox", "resume", "steer", "signal"):
        page.locator("main summary").first.click()
    elif name == "hit":
        page.get_by_role("link", name="support").first.click()
    elif name == "form-errors":
        page.get_by_label("Nights").fill("0")
        page.get_by_role("button", name="Answer").click()
        page.locator(".error").first.wait_for()


def sign_in(page):
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()


def main(folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        ids = showcase.fill(Path(scratch, ".perdure")) if folder else {}
        with Served(scratch, "--app", showcase.__name__, "--token", TOKEN) as server, chromium() as browser:
            ids["refund"] = refund_through_a_crash(server, "ticket-312")
            if not folder:
                page = browser.new_page(viewport={"width": 1180, "height": 806})
                page.goto(f"{server.url}/runs/{ids['refund']}")
                sign_in(page)
                page.get_by_role("button", name="Approve").click()
                page.locator("#status .completed").wait_for()
                page.reload()
                page.screenshot(path=ROOT / "docs" / "inspector.png")
                return
            for screen, options in SCREENS.items():
                page = browser.new_page(**options)
                page.goto(server.url)
                page.screenshot(path=Path(folder, f"sign-in-{screen}.png"))
                sign_in(page)
                for name, path in pages(ids):
                    page.goto(f"{server.url}/{path}")
                    act_on(page, name)
                    page.screenshot(path=Path(folder, f"{name}-{screen}.png"), full_page=True, animations="disabled")
                    if page.evaluate("document.documentElement.scrollWidth") > options["viewport"]["width"]:
                        print(f"{name} is too wide for the {screen} screen")
                page.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
