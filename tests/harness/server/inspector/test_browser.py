"""The inspector in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness import checkout
from tests.harness.server import shop
from tests.harness.server.shop import MARKUP, TOOL
from tests.harness.server.support import CHROMIUM, TOKEN, Served, chromium, once, serving, start

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on PATH, so the inspector was not driven.")
expect.set_options(timeout=60_000)


@pytest.fixture
def browser():
    # Not shared: while Playwright is up, its event loop counts as running, and other tests could not start one.
    with chromium() as launched:
        yield launched


def open_page(browser, **options):
    """A page that keeps its `troubles`: script errors, policy violations, and the console's other complaints."""
    page = browser.new_page(**options)
    page.set_default_timeout(60_000)
    page.troubles = []
    page.on("pageerror", lambda error: page.troubles.append(str(error)))
    page.on("console", lambda line: line.type in ("error", "warning") and page.troubles.append(line.text))
    return page


def shows_as_text(place, *texts):
    for text in texts:
        expect(place).to_contain_text(text)
    assert place.locator("img, script, i, b:text-is('pay')").count() == 0


def test_a_run_is_started_watched_approved_after_a_restart_forked_and_found(browser, tmp_path, gate):
    with Served(tmp_path, "--app", shop.__name__, env={"PERDURE_TOKEN": TOKEN}) as server:
        page = open_page(browser)
        main, node = page.locator("main"), lambda name: page.locator(".node", has_text=name)
        page.goto(f"{server.url}/start?graph=order")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        page.get_by_label("Item").fill(MARKUP)
        page.get_by_label("Cents").fill("900")
        page.get_by_label("Gate").fill(str(gate))
        page.get_by_role("button", name="Start order").click()

        expect(node("gated")).to_have_class("node running")
        expect(node("pay")).to_have_class("node idle")
        source = page.url
        page.evaluate("window.sameDocument = true")
        server.kill()
        expect(page.get_by_text("Reconnecting")).to_be_visible()
        server.start()
        gate.touch()
        expect(node("pay")).to_have_class("node waiting")
        expect(page.locator("#timeline")).to_contain_text("The process ended once")
        shows_as_text(page.locator(".question"), TOOL, MARKUP)
        shows_as_text(page.locator("#state"), MARKUP)

        page.get_by_label("Your name").fill("day desk")
        server.kill()
        server.start()
        page.get_by_role("button", name="Approve").click()
        expect(page.locator(".verdict")).to_contain_text("day desk approved it")
        expect(page.locator("#status")).to_have_text("Completed")
        expect(page.locator("#offline")).to_be_hidden()
        assert page.evaluate("window.sameDocument")

        page.get_by_role("link", name="Checkpoints").click()
        page.get_by_role("link", name="consult").click()
        expect(page.locator("#changes ins")).to_contain_text("One zeppelin")
        page.get_by_label("Change the state").fill('{"cents": 450}')
        page.get_by_role("button", name="Fork and run").click()
        expect(page.locator(".question dl")).to_contain_text("450")
        assert page.url != source

        page.keyboard.press("/")
        page.keyboard.type("zeppelin onerror\n")
        expect(page.locator("mark", has_text="zeppelin")).to_be_visible()
        shows_as_text(main, "<script>")
        page.get_by_role("link", name="clerk").click()
        shows_as_text(main, f"Do we have {MARKUP}?", f"Looking {MARKUP}", f"In stock {MARKUP}", "<i>unknown</i>")
        page.locator(".crumbs").get_by_role("link", name="order").click()
        expect(page).to_have_url(source)
        expect(page).to_have_title("order · Perdure")

        assert [
            line for line in page.troubles if not re.search(r"ERR_(CONNECTION_RE|EMPTY_RESP|CONTENT_LEN)", line)
        ] == []
        assert TOKEN not in server.log.read_text() and page.evaluate("document.cookie") == ""


def test_on_a_phone_live_updates_keep_the_focus_and_what_is_typed(browser, shared):
    mine, taken, asked = (
        start(shared, graph, item="a\r\nb", cents=900) for graph in ("approval", "approval", "delivery")
    )
    page = open_page(browser, viewport={"width": 360, "height": 700}, is_mobile=True, color_scheme="dark")
    page.goto(f"{shared.base_url}inbox")

    def card(run):
        return page.locator(f"#question-{run['questions'][0]['id']}")

    card(taken).get_by_label("Reason to deny").fill("half a thought")
    card(mine).get_by_text("Edit the arguments").click()
    (cents := card(mine).get_by_label("Cents")).fill("4")
    cents.press("Enter")  # which must not approve
    place = cents.bounding_box()
    newer = start(shared, "approval")
    expect(card(newer)).to_be_attached()
    expect(cents).to_be_focused()
    assert cents.bounding_box() == place
    page.keyboard.type("50")
    card(mine).get_by_role("button", name="Approve with edits").click()
    assert once(shared, mine, "completed")["state"]["notes"] == [{"item": "a\r\nb", "cents": 450}]

    def someone_is_quicker(route):
        if route.request.method == "POST":
            shared.post(
                f"/api/questions/{taken['questions'][0]['id']}/answer", json={"action": "approve", "by": MARKUP}
            )
        route.continue_()

    page.route(f"**/{taken['questions'][0]['id']}", someone_is_quicker)
    card(taken).get_by_role("button", name="Deny").click()
    shows_as_text(card(taken), f"Your answer was not used. {MARKUP} was first, and approved it")
    expect(card(taken).get_by_label("Reason to deny")).to_have_value("half a thought")

    card(asked).get_by_label("Street").fill("Elm")
    card(asked).get_by_label("Floor").fill("two")
    card(asked).get_by_role("button", name="Answer").click()
    expect(card(asked).get_by_role("alert")).to_contain_text("Floor takes a number")
    card(asked).get_by_label("Floor").fill("2")
    page.keyboard.press("Enter")
    assert once(shared, asked, "completed")["state"]["notes"] == [{"street": "Elm", "floor": 2}]

    shared.post(f"/api/runs/{newer['id']}/cancel")
    expect(card(newer)).to_contain_text("withdrawn")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert [line for line in page.troubles if not re.search("status of (409|422)", line)] == []

    run = start(shared, "approval")
    page.goto(f"{shared.base_url}runs/{run['id']}/checkpoints")
    (update := page.get_by_label("Change the state")).fill('{"cents": ')
    shared.post(f"/api/questions/{run['questions'][0]['id']}/answer", json={"action": "approve"})
    expect(page.get_by_role("link", name="gated")).to_be_visible()
    expect(update).to_be_focused()
    expect(update).to_have_value('{"cents": ')

    page.goto(str(shared.base_url))
    (link := page.locator(f"#run-{run['id']} a")).focus()
    expect(page.locator(f"#run-{start(shared, 'approval')['id']} + #run-{run['id']}")).to_be_visible()
    expect(link).to_be_focused()

    # A violation would have been seen.
    with page.expect_console_message(lambda line: "Content Security Policy" in line.text):
        page.evaluate("html => document.body.insertAdjacentHTML('beforeend', html)", '<p style="color: red">')


def test_a_workflow_is_started_and_cancelled_with_undo(browser, workspace):
    with serving(workspace, checkout.graphs) as http:
        page = open_page(browser)
        page.goto(f"{http.base_url}/start?graph=checkout")
        page.get_by_label("Order").fill("A1")
        page.get_by_role("button", name="Start checkout").click()
        expect(page.locator("#status")).to_have_text("Waiting")
        page.get_by_text("Cancel…").click()
        page.get_by_role("button", name="Cancel with undo").click()
        expect(page.locator("#status")).to_have_text("Cancelled")
        expect(page.locator("#timeline rect.undone")).to_have_count(2)
        assert page.troubles == []
