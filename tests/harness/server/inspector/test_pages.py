"""The inspector's pages as a browser without scripts gets them."""

import html
import itertools
import re
from decimal import Decimal
from html.parser import HTMLParser
from unittest.mock import ANY
from urllib.parse import urldefrag

import pytest
from pydantic import BaseModel, Field

from perdure import START, Agent, Graph, Runtime, Send, tool
from perdure.testing import ScriptedModel, call
from perdure_session import Message, Session
from tests.harness.server import shop
from tests.harness.server.inspector import desk
from tests.harness.server.shop import MARKUP
from tests.harness.server.support import once, refusal, serving, start
from tests.support import State, chain, failure, stored

NASTY = f"'\"></title></textarea>{MARKUP}/../?&#%\u202e"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def values(self, tag, attribute):
        return [found[attribute] for name, found in self.elements if name == tag and attribute in found]


def words(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", response.text)).split())


def test_every_link_leads_to_a_page_on_which_text_stays_text(workspace):
    def node(state, ctx):
        ctx.store.put((NASTY, ""), NASTY, {NASTY: NASTY})
        ctx.step(NASTY, str)
        ctx.run(shop.clerk, NASTY)
        if state.total:
            raise ValueError(NASTY)
        ctx.approve(NASTY, {NASTY: f"{NASTY}\n"}, prompt=NASTY)

    graph = Graph(NASTY, State)
    graph.add_node(NASTY, node)
    graph.add_edge(START, NASTY)
    with Runtime(workspace) as rt:
        run = rt.run(graph, {"value": {NASTY: NASTY}}, thread=NASTY)
        failure(rt.run, graph, {"total": 1})
        rt.submit(graph, {})
        imported = dict.fromkeys(["id", "agent_definition_id", "agent_definition_name", "session_key"], NASTY)
        session = Session(**imported, status="completed", started_at=run.created_at)
        rt.history.import_session(session, [Message(role=NASTY, content=f"zeppelin {NASTY}")])
    with serving(workspace, [graph], work=False, prefix="/a b") as http:
        queue = ["/a%20b/", "/a%20b/search?query=zeppelin+script"]
        for address in queue:
            response = http.get(http.base_url.join(address))
            assert response.status_code == 200, address
            if "html" not in response.headers["content-type"]:
                continue
            page = Page(response.text)
            [icon] = page.values("img", "src")
            assert re.fullmatch(r"/a%20b/static/icon\.svg\?v=\w+", icon) and "\u202e" not in response.text
            assert [tag for tag, _ in page.elements if tag in ("script", "style")] == ["script"]
            assert not [
                name for _, found in page.elements for name in found if name == "style" or name.startswith("on")
            ]
            links = [urldefrag(link)[0] for tag in ("a", "link") for link in page.values(tag, "href")]
            assert all(link.startswith("/a%20b/") for link in [*filter(None, links), *page.values("form", "action")])
            # The run list links to every mix of its filters.
            queue += [
                link
                for link in dict.fromkeys(links)
                if link and link not in queue and "&status" not in link and not re.search("status=.*&", link)
            ]
    for kind in (
        "session?",
        "/questions/",
        "/children",
        "/tasks/",
        "?at=",
        "?node=",
        "store?namespace",
        "/costs",
        "/start",
    ):
        assert any(kind in address for address in queue), kind


def test_forms_work_without_scripts_and_keep_what_was_typed(shared):
    run = start(shared, "delivery")
    path = f"/questions/{run['questions'][0]['id']}"
    refused = shared.post(path, data={"v.0": "Nowhere", "by": "désk 1"})
    assert refused.status_code == 422 and "we do not deliver there" in words(refused)
    assert {"Nowhere", "désk 1"} <= set(Page(refused.text).values("input", "value"))
    assert "désk 1 answered" in words(shared.post(path, data={"v.0": "Elm", "by": "désk 1"}, follow_redirects=True))
    late = shared.post(path, data={"v.0": "Oak"})
    assert late.status_code == 409 and 'désk 1 was first, and answered: {"street": "Elm"}' in words(late)
    following = shared.get(f"/runs/{start(shared, 'billing')['id']}")
    assert "désk 1" in Page(following.text).values("input", "value")


def test_an_unknown_outcome_is_settled_and_an_approval_denied(shared):
    for graph, form, note in [
        ("billing", {"action": "done", "v": "ch_1", "reason": "unused"}, "ch_1"),
        ("billing", {"action": "retry", "v": "unused"}, "second try"),
        ("approval", {"action": "deny", "reason": "too dear", "v.1": "not a number"}, "denied: too dear"),
    ]:
        run = start(shared, graph)
        assert shared.post(f"/questions/{run['questions'][0]['id']}", data=form).status_code == 303
        assert once(shared, run, "completed")["state"]["notes"] == [note]


def test_runs_are_started_once_resumed_signalled_and_cancelled(shared):
    form = {"key": "one click", "v.1": "0"}
    [location] = {shared.post("/start?graph=division", data=form).headers["location"] for _ in range(2)}
    failed = once(shared, {"id": location.rpartition("/")[2]}, "failed")
    assert "not valid JSON" in words(shared.post(f"/runs/{failed['id']}/resume", data={"v": "{"}))
    shared.post(f"/runs/{failed['id']}/resume", data={"v": '{"cents": 5}', "v.0": "50"})
    assert once(shared, failed, "completed")["state"]["notes"] == [20]

    listening = once(shared, start(shared, "listener", wait=0), "waiting")
    path = f"/runs/{listening['id']}"
    assert "kept for later" in words(shared.post(f"{path}/signal", data={"name": "other"}, follow_redirects=True))
    shared.post(f"{path}/signal", data={"name": "paid", "v": "in full"})
    assert once(shared, listening, "completed")["state"]["notes"] == ["in full"]

    page = shared.post(f"/runs/{start(shared, 'billing')['id']}/cancel", follow_redirects=True)
    assert "Cancelled" in words(page) and "card may have taken effect" in words(page)


def test_an_unchanged_run_is_not_read_again(workspace):
    with serving(workspace, shop.graphs, clock=lambda: 1e9) as http:
        path = f"/runs/{start(http, 'approval')['id']}"
        seen = {"if-none-match": http.get(path).headers["etag"]}
        assert http.get(path, headers=seen).status_code == 304
        http.post(f"{path}/cancel")
        assert "Cancelled" in words(http.get(path, headers=seen))


def test_a_wide_fan_out_makes_a_small_page_and_a_pruned_one_still_opens(workspace):
    async def item(n):
        if n == 777:
            raise ValueError("the odd one")

    graph = Graph("fan", State)
    graph.add_node("item", item)
    graph.add_conditional_edges(START, lambda state: [Send("item", n) for n in range(state.total)], ["item"])
    with Runtime(workspace) as rt, serving(workspace) as http:
        run = failure(rt.run, graph, {"total": 1000}).run
        page = http.get(f"/runs/{run.id}")
        assert len(page.content) < 60_000 and "the odd one" in words(page).partition("Steps and errors")[2][:100]
        assert "Next Last" in words(http.get(f"/runs/{run.id}/checkpoints"))
        assert "of 20 First Previous" in words(last := http.get(f"/runs/{run.id}?page=99")) and "Next" not in last.text
        assert "#779" not in last.text and "#779" in http.get(f"/runs/{run.id}?status=failed").text
        first, last = (rt.run(graph, {"total": 3}, thread="t") for _ in range(2))
        assert rt.prune(keep_last=2)
        for tab in ("", "/checkpoints", "/conversation", "/children"):
            assert {http.get(f"/runs/{each.id}{tab}").status_code for each in (run, first, last)} == {200}
        assert "pruned" in words(http.get(f"/runs/{first.id}"))


def test_costs_are_totalled_and_rolled_up_the_tree(workspace):
    with Runtime(workspace) as rt:
        runs = [rt.run(shop.order, {}) for _ in range(2)]
    with serving(workspace) as http:
        each, total = runs[0].usage.cost_usd, sum(run.usage.cost_usd for run in runs)
        costs = words(http.get("/costs"))
        for key in ("clerk 2", "scripted 2", r"\d-\d\d 4"):
            assert re.search(rf"{key} \d+ \${total:.4f}", costs), costs
        tree = words(http.get(f"/runs/{runs[0].id}/children"))
        assert re.search(
            rf"order \w+ Waiting \d+ \d+ – \${each:.4f} clerk \w+ Completed \d+ \d+ \${each:.4f} \${each:.4f}", tree
        )


def test_odd_addresses_and_forms_get_an_answer_and_not_a_crash(shared):
    run = start(shared, "approval")
    here, question = f"/runs/{run['id']}", f"/questions/{run['questions'][0]['id']}"
    reads = ["/?graph=", "/?cursor=", "/search?query=", "/session?id=", "/store?namespace=", "/store?where="]
    reads += ["/store?cursor=", "/start?graph=", "/costs?days=", "/inbox?cursor=", "/runs/", "/questions/", "/static/"]
    reads += [f"{here}?node=", f"{here}?page=", f"{here}/checkpoints?at=", f"{here}/children?page="]
    reads += [f"{here}/tasks/", "/store?key=", "/store?after=", "/search?query=a&page=", "/search?thread="]
    reads += [f"{here}/conversation?at=0&mark=", f"{here}/conversation?at=", f"{here}/model-calls/"]
    writes = [
        (question, "action"),
        (f"{here}/signal", "name"),
        (f"{here}/resume", "v.0"),
        ("/start?graph=order", "thread"),
    ]
    for odd in ("%00", "%ff", "-1", "9" * 5000, "%5B" * 3000):
        responses = [shared.get(address + odd) for address in reads]
        responses += [shared.post(address, content=f"{name}={odd}") for address, name in writes]
        responses.append(shared.post(f"{here}/fork?at={odd}"))
        assert [each.url.path[:80] for each in responses if each.status_code >= 500] == []


@pytest.mark.sqlite_only
def test_a_damaged_journal_is_reported_and_other_runs_still_open(workspace):
    with Runtime(workspace) as rt:
        damaged = rt.run(shop.division, {"cents": 1, "item": "marked"})
        sound = rt.run(shop.division, {"cents": 1})
    path = workspace / "checkpoints.db"
    path.write_bytes(path.read_bytes().replace(b"marked", b"MARKED"))
    with serving(workspace) as http:
        assert "is damaged at position" in words(http.get(f"/runs/{damaged.id}"))
        refusal(http.get(f"/api/runs/{damaged.id}"), 500, "corrupt")
        assert [http.get(address).status_code for address in ("/", f"/runs/{sound.id}")] == [200, 200]


def test_an_approval_shows_invisible_characters_and_passes_them_on(workspace):
    arguments = {"t\u2060o": "ada\u200b@example.com", "copies": ["bo\U000e0041"]}
    graph = Graph("mail", State)
    graph.add_node(
        "mail", lambda state, ctx: {"log": [ascii(ctx.approve("se\xadnd", arguments, prompt="Go\u200f?").arguments)]}
    )
    graph.add_edge(START, "mail")
    with Runtime(workspace) as rt:
        waiting = rt.run(graph, {})
    with serving(workspace, [graph]) as http:
        shown = words(http.get("/inbox"))
        for escaped in (r"Go\u200f?", r"se\xadnd", r"t\u2060o", r"ada\u200b@example.com", r"bo\U000e0041"):
            assert escaped in shown
        http.post(f"/questions/{waiting.questions[0].id}", data={"action": "approve"})
        assert once(http, {"id": waiting.id}, "completed")["state"]["log"] == [ascii(arguments)]


def test_a_nested_model_left_blank_keeps_what_the_thread_has(workspace):
    class Customer(BaseModel):
        name: str
        tier: int = 1

    class Account(BaseModel):
        customer: Customer
        note: str = ""

    with serving(workspace, [chain(lambda state: None, state=Account)]) as http:
        for name, tier, note in [("Ada", "7", "first"), ("", "", "second")]:
            form = {"v.0.0": name, "v.0.1": tier, "v.1": note, "thread": "ada"}
            run_id = http.post("/start?graph=chain", data=form).headers["location"].rpartition("/")[2]
            state = once(http, {"id": run_id}, "completed")["state"]
            assert state == {"customer": {"name": "Ada", "tier": 7}, "note": note}


def test_only_the_button_that_says_so_applies_edits(shared):
    for action, cents in (("approve", 900), ("approve_edited", 9000)):
        run = start(shared, "approval", item="pen", cents=900)
        shared.post(f"/questions/{run['questions'][0]['id']}", data={"action": action, "v.1": "9000"})
        assert once(shared, run, "completed")["state"]["notes"] == [{"item": "pen", "cents": cents}]


def test_a_start_that_is_refused_for_any_reason_comes_back_as_it_was_typed(workspace):
    with serving(workspace, [desk.trip, shop.division]) as http:
        typed = {"v.1": "2030-01-02", "v.3.0": "Nowhere", "v.5.0.0": "Ada", "labels": "tenant", "priority": "high"}
        more = http.post("/start?graph=trip", data=typed | {"more": "v.5"})
        assert more.status_code == 200 and "v.5.1.0" in Page(more.text).values("input", "name")

        def errors(form):
            response = http.post("/start?graph=trip", data=form)
            assert response.status_code == 422 and "Nowhere" in Page(response.text).values("input", "value")
            return [found["name"] for _, found in Page(response.text).elements if "aria-invalid" in found]

        assert errors(typed) == ["v.0", "labels", "priority"]
        assert errors(typed | {"v.0": "Oslo", "labels": "", "priority": ""}) == ["v.3.0"]
        start(http, "division", thread="taken", cents=1)
        assert errors({"v.3.0": "Nowhere", "thread": "taken"}) == []


def test_resume_is_offered_only_where_it_will_work(shared):
    first, last = (start(shared, "division", thread="twice failed") for _ in range(2))
    assert "Resume…" in words(shared.get(f"/runs/{last['id']}"))
    assert shared.get(f"/api/runs/{last['id']}").json()["why_not_resumable"] is None
    page, why = words(shared.get(f"/runs/{first['id']}")), shared.get(f"/api/runs/{first['id']}").json()
    assert "Resume…" not in page and why["why_not_resumable"] in page
    assert refusal(shared.post(f"/api/runs/{first['id']}/resume"), 422, "invalid_input") == why["why_not_resumable"]


@pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)
def test_a_damaged_item_is_named_and_the_rest_of_the_store_is_shown(rt, workspace):
    for key in "abc":
        rt.store.put(("n",), key, {"is": key})
    stored(workspace, "UPDATE store_items SET body = ? WHERE key = ?", b"1", b"b")
    with serving(workspace) as http:
        for query in ("", '?where={"is": {"$ne": 1}}'):
            page, listed = words(http.get(f"/store{query}")), http.get(f"/api/store/items{query}").json()
            assert "n / b is damaged" in page and "n / a" in page and "n / c" in page
            assert [item["key"] for item in listed["items"]] == ["a", "c"]
            assert listed["damaged"] == [{"namespace": ["n"], "key": "b"}]


@pytest.fixture
def two_servers(workspace):
    with serving(workspace, shop.graphs) as one, serving(workspace, shop.graphs, work=False) as other:
        yield one, other


def test_one_rendering_of_a_form_acts_once_whichever_server_gets_it(two_servers):
    shared, other = two_servers

    def keys_in(response):
        elements = [found for tag, found in Page(response.text).elements if tag == "form" or found.get("name") == "key"]
        pairs = [(form, key) for form, key in itertools.pairwise(elements) if "value" in key]
        assert all(form["autocomplete"] == "off" for form, _ in pairs)  # or Back would fill them in again
        return {urldefrag(form["action"])[0]: key["value"] for form, key in pairs}

    failed, waiting = start(shared, "division"), start(shared, "approval")
    for page, form in [
        (f"/runs/{waiting['id']}", {"name": "paid", "v": "1.25"}),
        (f"/runs/{failed['id']}", {"v": '{"notes": ["once"]}'}),
        (f"/runs/{waiting['id']}/checkpoints", {"v": '{"item": "forked once"}'}),
    ]:
        action, key = keys_in(shared.get(page)).popitem()
        first, second = (each.post(action, data=form | {"key": key}) for each in (shared, other))
        assert (first.status_code, second.status_code) == (303, 422)
        assert "has been sent already, so nothing was done" in words(second) and form["v"] in words(second)
        assert keys_in(second)[action] != key
    assert once(shared, failed, "failed")["state"]["notes"] == ["once"]
    assert shared.post(action, data=form | {"key": keys_in(second)[action]}).status_code == 303


def test_an_approval_shows_all_that_will_run(workspace):
    numbers, paid = itertools.count(1000), []

    class Credit(BaseModel, validate_by_name=True):
        amount_cents: int = Field(100, alias="amountCents")
        bonus: Decimal = Field(default_factory=lambda: Decimal("7.00"))
        serial: int = Field(default_factory=lambda: next(numbers))
        currency: str = "USD"

    @tool(approval=True)
    def credit(c: Credit, fee: Decimal = Decimal("2.50")) -> None:
        paid.append((c.amount_cents, str(c.bonus), c.serial, str(fee)))

    given = {"c": {"amount_cents": 5}}
    agent = Agent("desk", ScriptedModel([call(credit, **given), "Done."]), tools=[credit])
    with serving(workspace, [agent, chain(credit.as_node(lambda state: given))]) as http:
        for graph, input in (("desk", "Pay."), ("chain", {})):
            for edit, cents, fee in [({}, 5, "2.50"), ({"v.1": "1"}, 5, "1"), ({"v.0.0": "8"}, 8, "2.50")]:
                run = http.post("/api/runs?wait=30", json={"graph": graph, "input": input}).json()
                card, _, form = words(http.get(path := f"/questions/{run['questions'][0]['id']}")).partition("Edit the")
                shown = dict(re.findall(r"(\S+) Default(\S+)", card))
                serial = int(shown.pop("c.serial"))
                assert shown == {"fee": "2.50", "c.bonus": "7.00", "c.currency": "USD"} and "Allow credit?" in card
                assert form.lower().count("cents") == 1
                assert http.post(path, data={"action": "approve_edited", "v.1": "1_0"}).status_code == 422
                http.post(path, data={"action": "approve_edited"} | edit)
                once(http, run, "completed")
                assert paid.pop() == (cents, "7.00", serial if cents == 5 else ANY, fee)
