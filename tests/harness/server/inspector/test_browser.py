"""The inspector in real Chromium."""

import html
import json
import re
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from perdure import Image, Message, Runtime
from perdure.store import Batch
from perdure_session import Session
from tests.forked import Forked
from tests.harness import checkout
from tests.harness.server import shop
from tests.harness.server.inspector import desk
from tests.harness.server.shop import MARKUP, TOOL
from tests.harness.server.support import CHROMIUM, ROOT, TOKEN, Served, chromium, once, serving, start

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on PATH, so the inspector was not driven.")
expect.set_options(timeout=30_000)

WORKER = """
from perdure import Runtime
from tests.harness.server.inspector import desk
with Runtime({folder!r}, [*desk.graphs, desk.remote], database={database!r}, deps=desk.deps) as rt:
    rt.work()
"""


@pytest.fixture(scope="module")
def browser():
    # For this module alone: while Playwright is up, its event loop counts as running, and no test can start another.
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def tab(browser):
    return open_page(browser, viewport={"width": 920, "height": 480})


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def http(request, tmp_path_factory):
    """A client of a server that leaves its queue to a worker in another process. `http.rt` is a third party."""
    folder = tmp_path_factory.mktemp("desk")
    database = request.getfixturevalue("postgres").url(schema="desk") if request.param == "postgres" else None
    with (
        Runtime(folder, database=database, deps=desk.deps) as rt,
        serving(folder, desk.graphs, work=False, database=database, deps=desk.deps, prefix="/ops") as client,
    ):
        worker = Forked(WORKER.format(folder=str(folder), database=database), ROOT)
        client.rt = rt
        yield client
        worker.kill()
        worker.communicate()


@pytest.fixture
def blank(tab):
    """The one tab that the tests share, since a new one costs as much as several pages."""
    yield tab
    tab.unroute_all()
    tab.goto("about:blank")
    tab.troubles.clear()


@pytest.fixture
def page(blank, http):
    """The test fails if the browser had anything to complain of."""

    def visit(address, *links):
        """Follows the links with these texts over HTTP, since a page in the browser costs five times as much."""
        url = http.base_url.join(address)
        for text in links:
            found = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', http.get(url).text, re.S)
            url = url.join(html.unescape(next(href for href, inside in found if text in inside)))
        blank.goto(str(url))

    blank.visit = visit
    yield blank
    assert [line for line in blank.troubles if not re.search("status of (409|422)", line)] == []


def open_page(browser, **options):
    """A page that keeps its `troubles`: script errors, policy violations, and the console's other complaints."""
    page = browser.new_page(reduced_motion="reduce", **options)
    page.troubles = []
    page.on("pageerror", lambda error: page.troubles.append(str(error)))

    def note(line):
        # The browser may still be fetching a page's icon when the tab has gone blank.
        if line.type in ("error", "warning") and "icon.svg" not in line.text + line.location["url"]:
            page.troubles.append(line.text)

    page.on("console", note)
    return page


def submitted(http, graph, status, *, limits=None, **fields):
    """A run that the worker has taken as far as this status."""
    return once(http, http.post("/api/runs", json={"graph": graph, "input": fields, "limits": limits}).json(), status)


def press(place, name):
    """Only a button that can be seen has a role. This draws no frames, which a click of the mouse waits for."""
    place.get_by_role("button", name=name, exact=True).dispatch_event("click")


def shows_as_text(place, *texts):
    for text in texts:
        expect(place).to_contain_text(text)
    assert place.locator("img, script, i, b:text-is('pay')").count() == 0


def test_a_run_is_started_watched_approved_after_a_restart_forked_and_found(blank, tmp_path, gate):
    with Served(tmp_path, "--app", shop.__name__, env={"PERDURE_TOKEN": TOKEN}) as server:
        page = blank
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
    # It asks for changes three times as often, so that the test waits less.
    page.add_init_script("{ const later = setTimeout; window.setTimeout = (fn, ms) => later(fn, ms / 3); }")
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
    page.close()


def test_a_workflow_is_started_and_cancelled_with_undo(blank, workspace):
    with serving(workspace, checkout.graphs) as http:
        page = blank
        page.goto(f"{http.base_url}/start?graph=checkout")
        page.get_by_label("Order").fill("A1")
        page.get_by_role("button", name="Start checkout").click()
        expect(page.locator("#status")).to_have_text("Waiting")
        page.get_by_text("Cancel…").click()
        page.get_by_role("button", name="Cancel with undo").click()
        expect(page.locator("#status")).to_have_text("Cancelled")
        expect(page.locator("#timeline rect.undone")).to_have_count(2)
        assert page.troubles == []


PAYEES = [{"name": "Ada", "age": 36}, {"name": "Bo", "age": 7}]


def test_edits_count_only_while_they_can_be_seen(page, http):
    run = submitted(http, "payout", "waiting")
    page.visit(f"questions/{run['questions'][0]['id']}")
    page.get_by_text("Edit the arguments").click()
    page.get_by_label("Amount").fill("895")
    expect(page.get_by_role("button", name="Approve")).to_have_text("Approve with edits")
    page.get_by_role("link", name="payout").click()
    page.go_back()
    page.locator(".edits").evaluate("edits => { edits.open = false; edits.querySelector('input').value = '895'; }")
    press(page, "Approve")
    assert once(http, run, "completed")["state"]["notes"] == [{"amount": 89.5, "payees": PAYEES}]

    run = submitted(http, "payout", "waiting")
    page.visit(f"runs/{run['id']}")
    page.get_by_text("Edit the arguments").click()
    page.get_by_label("Amount").fill("8.95")
    page.get_by_label("Remove Payees 1").check()
    page.get_by_role("group", name="Payees 3").get_by_label("Name").fill("Cy")
    press(page, "Approve with edits")
    assert once(http, run, "completed")["state"]["notes"] == [{"amount": 8.95, "payees": [PAYEES[1], {"name": "Cy"}]}]


def test_a_form_has_fields_for_nested_models_and_comes_back_as_typed_with_its_errors(page, http):
    run = once(http, {"id": http.rt.submit(desk.remote, {}).id}, "waiting")
    page.visit(f"runs/{run['id']}")

    def field(group, label):
        return page.get_by_role("group", name=group).get_by_label(label)

    expect(page.get_by_label("City")).to_have_attribute("aria-required", "true")
    field("Guests 1", "Name").fill(MARKUP)
    press(page, "Add another")
    expect(field("Guests 2", "Name")).to_be_focused()
    field("Guests 2", "Age").fill("-1")
    page.get_by_label("City").fill(" ")
    page.get_by_label("Arrival").fill("Friday")
    page.get_by_label("Nights").fill("15")
    press(page, "Answer")
    expect(page.locator(".field:has([aria-invalid]) .error")).to_have_text(
        [
            "City needs a value.",
            "Arrival is not a valid date, like 2030-12-31.",
            "Nights must be at most 14.",
            "Name needs a value.",
            "Age must be at least 0.",
        ]
    )
    for label, text in {"City": "Oslo", "Arrival": "2030-01-02", "Nights": ""}.items():
        page.get_by_label(label).fill(text)
    field("Guests 2", "Age").fill("")
    field("Billing", "Street").fill("Nowhere")
    field("Pickup", "Floor").fill("3")
    press(page, "Answer")

    # Only the worker has the validator that rejects this, after the server has taken the answer.
    expect(page.locator(".error")).to_have_text(["Street: we do not deliver there."])
    page.reload()
    expect(field("Guests 1", "Name")).to_have_value(MARKUP)
    field("Billing", "Street").fill("")
    press(page, "Answer")
    [stay] = once(http, run, "completed")["state"]["notes"]
    assert stay == {"city": "Oslo", "arrival": "2030-01-02", "nights": 2, "billing": None} | {
        "pickup": {"street": "Station Road", "floor": 3},
        "guests": [{"name": MARKUP, "age": 30}],
    }


def test_a_failed_task_of_a_fan_out_is_explained_and_mended_by_a_fork(page, http):
    invoices = [{"cents": 1}, {"cent": MARKUP}, {"cents": 3}, {"cents": 4}]
    run = submitted(http, "books", "failed", invoices=invoices, limits={"concurrency": 1})
    page.visit(f"runs/{run['id']}")
    expect(page.locator("#traceback")).to_contain_text('return invoice["cents"] * times')
    shows_as_text(page.locator("#argument"), MARKUP, "a change to the state does not reach this task")
    expect(page.locator("#calls .call")).to_have_text(
        [re.compile(r"rate.*EUR.*Result\s*2", re.S), re.compile(r"convert.*cent.*times\s*2.*KeyError: 'cents'", re.S)]
    )
    expect(page.locator("#seen")).to_contain_text('"cents": 4')
    expect(page.locator("#tasks .status")).to_have_text(["Completed", "Failed", "Not started", "Not started"])
    assert "Cut short" not in page.content() and desk.SECRET not in page.content()

    page.get_by_role("link", name="fork from before it was sent").click()
    expect(page.locator("#fork")).to_contain_text("Values for total are added to the number")
    page.locator("#fork").get_by_label("Change the state").fill('{"invoices": [{"cents": 21}]}')
    press(page, "Fork and run")
    expect(page.locator("#status")).to_have_text("Completed")
    expect(page.locator("#state")).to_contain_text("42")
    source = page.locator(".facts").get_by_role("link", name="books")
    expect(source).to_have_attribute("href", re.compile(f"{run['id']}/checkpoints"))
    page.go_back()
    expect(page.locator("#fork").get_by_label("Change the state")).to_have_value("")


def test_a_failed_child_is_mended_from_its_page_or_the_page_says_why_not(page, http):
    run = submitted(http, "parent", "failed")
    page.visit(f"runs/{run['id']}", "See why it failed")
    expect(page.locator("#traceback")).to_contain_text("100 // state.cents")
    page.get_by_text("Resume…").click()
    (update := page.get_by_label("Change the state")).fill('{"cents": "five"}')
    press(page, "Resume the run")
    expect(page.get_by_role("alert")).to_contain_text("valid integer")
    expect(update).to_have_value('{"cents": "five"}')
    update.fill('{"cents": 5}')
    press(page, "Resume the run")
    assert once(http, run, "completed")["state"]["notes"] == [20]
    expect(page.locator("#status")).to_have_text("Completed")
    expect(page.locator("#timeline .legend")).to_have_text("Worked Failed")
    page.visit(page.url, "Checkpoints", "Edit on resuming")
    expect(page.locator("#changes ins")).to_have_text("5")

    submitted(http, "forgiving", "completed")
    page.visit(f"runs/{http.rt.runs(graph='division', limit=1)[0].id}")
    expect(page.locator("#past-resuming")).to_contain_text("Its parent went on without it")
    expect(page.locator("#resume")).to_have_count(0)


def test_a_background_run_says_what_it_waits_for_and_a_signal_after_its_end_is_said_to_be_kept(page, http):
    starter = submitted(http, "starter", "completed")
    run = once(http, {"id": http.rt.runs(graph="listener", children=True, limit=1)[0].id}, "waiting")
    assert (run["parent_id"], run["waiting_for"]) == (starter["id"], ["paid"])
    assert "Background" in http.get(f"/runs/{starter['id']}/children").text
    page.visit(f"runs/{starter['id']}/children", "listener")
    expect(page.locator("#waiting-for")).to_have_text("This run waits for the signal paid.")
    page.get_by_text("Signal…").click()
    expect(page.get_by_label("Name")).to_have_value("paid")
    page.get_by_label("Value").fill("sent")
    # As when Back brings the page out of the browser's cache.
    page.locator("#signal form").evaluate("form => { form.ariaBusy = 'true'; }")
    page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', {persisted: true}))")
    expect(page.get_by_label("Value")).to_have_value("")
    page.get_by_label("Value").fill("late")
    http.post("/api/signals", json={"thread": run["thread"], "name": "paid"})
    expect(page.locator("#status")).to_have_text("Completed")
    press(page, "Send the signal")
    expect(page.locator("#notices")).to_contain_text("kept for later. This run has ended.")


def test_a_busy_agent_is_steered_and_a_repeated_answer_is_not_called_unused(page, http):
    run = once(http, http.post("/api/runs", json={"graph": "helper", "input": "Refund me."}).json(), "waiting")
    page.visit(f"runs/{run['id']}")
    page.get_by_text("Steer…").click()
    page.get_by_label("Message").fill(f"Any news? {MARKUP}")
    press(page, "Send the message")
    shows_as_text(page.locator(".talk"), f"Any news? {MARKUP}", "It waits for approval.")

    def lose_the_reply(route):
        route.fetch()
        route.fulfill(status=409, body="")

    page.get_by_role("link", name="See the question").click()
    page.route("**/questions/*", lose_the_reply, times=1)
    page.route(page.url, lambda route: route.fulfill(status=304))  # or the card would learn of its answer
    page.get_by_label("Your name").fill("Ada")
    press(page, "Approve")
    expect(page.get_by_role("alert")).not_to_be_empty()
    press(page, "Approve")
    expect(page.locator(".verdict")).to_have_text("Ada approved it.")
    page.unroute(page.url)
    expect(page.locator("#answers")).to_contain_text("Ada approved it.")
    assert once(http, run, "completed")["output"] == "It is paid."


def test_the_store_is_paged_and_looked_into_by_key(page, http):
    batch = Batch()
    for n in range(250):
        batch.put(("users", f"u{n:03}"), f"key {n}", {"name": MARKUP})
    http.rt.store.apply(batch)
    page.visit("store?namespace=users", "More namespaces")
    expect(page.locator(".chips .button").first).to_have_text("u060")
    page.get_by_placeholder("Key or namespace").fill("key 249")
    page.keyboard.press("Enter")
    shows_as_text(page.locator(".items [open]"), "u249 / key 249", MARKUP)


def test_a_reply_shows_as_it_comes_under_its_plan_and_its_events_give_it_once(page, http, gate):
    run = http.post("/api/runs", json={"graph": "writer", "input": str(gate)}).json()
    page.visit(f"runs/{run['id']}/conversation")
    shows_as_text(page.locator(".draft"), desk.BEGINNING)
    shows_as_text(page.locator("#plan"), "A report", "1 of 2 done", f"Doing: {MARKUP}")

    def next_event(last_id):
        """Each comes over a connection of its own."""
        with http.stream("GET", f"/api/runs/{run['id']}/events", headers={"last-event-id": last_id}) as stream:
            data = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))
            return next(data, None)

    pieces, event = [], {"offset": 0}
    while event := next_event(str(event["offset"])):
        if event["kind"] == "custom" and "draft" in event["value"]:
            pieces.append(event["value"]["text"])
            gate.touch()
    assert pieces == [desk.BEGINNING, desk.ENDING]
    expect(page.locator(".said", has_text="First")).to_have_text([desk.BEGINNING + desk.ENDING])
    assert http.get(f"/api/runs/{run['id']}").json()["plan"] == {"goal": "A report", "steps": desk.steps}


def test_each_model_call_is_shown_as_it_was_sent_and_known_dollars_beside_unpriced_tokens(page, http):
    asked = Message(role="user", content="What is this?", images=[Image(url=desk.PIXEL)])
    run = once(http, {"id": http.rt.submit(desk.chief, [asked], labels={"team": "red"}).id}, "completed")
    known, unpriced = run["spending"]["known_cost_usd"], run["spending"]["unpriced_tokens"]
    assert run["usage"]["cost_usd"] is None and known and unpriced
    cost = f"${known:.4f} and {unpriced} unpriced tokens"

    page.visit(f"runs/{run['id']}/model-calls")
    expect(page.locator(".facts")).to_contain_text(cost)
    expect(page.locator(".model-calls a")).to_have_text(["1 chief", "2 scout", "3 chief"])
    page.get_by_role("link", name="3 chief").click()
    shows_as_text(page.locator("#instructions"), f"Lead {MARKUP}")
    expect(page.locator("#tools")).to_contain_text("scout")
    expect(page.locator("#sent img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator("#reply")).to_contain_text("Done.")
    scouting = page.get_by_role("link", name="Open the run of scout").get_attribute("href")
    assert "Look around." in http.get(http.base_url.join(scouting)).text
    page.visit("costs?label=team=red")
    expect(page.locator(".facts")).to_contain_text(re.compile(rf"{known:.4f}\s*And unpriced tokens\s*{unpriced}"))

    listed = http.get(f"/api/runs/{run['id']}/model-calls").json()["items"]
    assert sum(each["usage"]["cost_usd"] or 0 for each in listed) == pytest.approx(known)
    request = http.get(f"/api/runs/{run['id']}/model-calls/3").json()["request"]
    assert request["messages"][0]["images"][0]["url"] == desk.PIXEL and request["tools"][0]["name"] == "scout"


def test_a_hit_in_an_imported_session_opens_at_its_message_which_can_be_read_to_its_end(page, http):
    names = dict.fromkeys(["id", "agent_definition_id", "agent_definition_name", "session_key"], "old/bot")
    session = Session(**names, thread_id="ticket 7", status="completed", started_at=datetime(2030, 1, 1, tzinfo=UTC))
    said = [f"Line {n}" for n in range(400)]
    said[230] = f"{'Much is said here. ' * 1500}It ends in Łódź {MARKUP}"
    http.rt.history.import_session(session, [Message(role="user", content=text) for text in said])

    page.visit("search?query=lodz", "<mark>Łódź</mark>")
    expect(page.locator("#chosen mark")).to_have_text("Łódź")
    expect(page.locator("#chosen mark")).to_be_in_viewport()

    page.visit("?thread=ticket+7", "Imported sessions", "old/bot", "Latest")
    expect(page.locator(".said").last).to_have_text("Line 399")
    assert "It ends in" not in http.get("/session?id=old/bot&cursor=200").text
    page.visit("session?id=old/bot&cursor=200", "Read it to its end")
    shows_as_text(page.locator("#chosen"), f"It ends in Łódź {MARKUP}")

    [match] = http.get("/api/search?query=lodz&imported=true&thread=ticket+7").json()["items"]
    where = {"id": match["snippets"][0]["session_id"], "cursor": match["snippets"][0]["offset"], "limit": 1}
    assert http.get("/api/session/messages", params=where).json()["items"][0]["content"] == said[230]
