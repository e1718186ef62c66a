"""Labels, delays, schedules, erasing and the inbox's filters, through the routes and the pages."""

import html
import re

import pytest

from perdure import Runtime
from tests.harness.server import shop
from tests.harness.server.support import every_page, refusal, serving


@pytest.fixture
def http(workspace):
    with serving(workspace, shop.graphs) as client:
        yield client


def submit(http, graph, wait=30, **body):
    return http.post("/api/runs", params={"wait": wait}, json={"graph": graph} | body)


def test_lists_are_filtered_by_label_and_costs_grouped_by_one(http):
    labels = {"tenant": "a=b", shop.MARKUP.replace("=", "")[:60]: shop.MARKUP}
    ours = submit(http, "order", labels=labels, context=shop.MARKUP).json()
    submit(http, "order", labels={"tenant": "globex"})
    only = {"label": [f"{name}={value}" for name, value in labels.items()]}
    assert [run["id"] for run in every_page(http, "/api/runs", **only)] == [ours["id"]]
    assert [each["labels"] for each in every_page(http, "/api/questions", **only)] == [labels]
    assert [each["labels"] for each in every_page(http, "/api/search", query="zeppelin", **only)] == [labels]
    assert {line["key"] for line in every_page(http, "/api/costs", by="label:tenant")} == {"a=b", "globex"}
    assert [line["key"] for line in every_page(http, "/api/costs", by="label:tenant", **only)] == ["a=b"]
    for path in ("/", "/inbox", "/search", "/costs", "/erase", f"/runs/{ours['id']}"):
        text = http.get(path, params=only | {"group": "tenant"}).text
        assert "a=b" in text and "&lt;script" in text and "globex" not in text and "<script>" not in text, path
    assert "name=value" in refusal(http.get("/api/runs?label=acme"), 422, "invalid_input")
    assert "two values" in refusal(http.get("/api/runs?label=a=1&label=a=2"), 422, "invalid_input")


def test_a_run_is_submitted_for_later(http):
    run = submit(http, "delivery", 0, at="2999-01-01T10:00:00+01:00", priority=5).json()
    assert (run["status"], run["wake_at"], run["priority"]) == ("pending", "2999-01-01T09:00:00Z", 5)
    form = {"at": "2999-01-01T09:00", "priority": "5", "labels": "a=1\r\n b=2", "context": '{"language": "fr"}'}
    page = http.post("/start?graph=delivery", data=form).headers["location"]
    by_form = http.get(f"/api{page}").json()
    assert (by_form["wake_at"], by_form["priority"]) == (run["wake_at"], 5)
    assert (by_form["labels"], by_form["context"]) == ({"a": "1", "b": "2"}, {"language": "fr"})
    assert "2999-01-01 09:00:00 UTC" in http.get(page).text and "language" in http.get(page).text
    for body in ({"at": "2999-01-01T09:00"}, {"at": 60}, {"at": "soon"}, {"priority": 1001}, {"labels": {"a": ""}}):
        refusal(submit(http, "delivery", **body), 422, "invalid_input")
    assert len(every_page(http, "/api/runs")) == 2


def test_a_schedule_is_stored_replaced_and_removed(http):
    path, body = "/api/schedules/reports/daily", {"graph": "delivery", "cron": "0 3 29 2 *", "labels": {"a": "1"}}
    assert http.put(path, json=body).json()["next_at"].endswith("-02-29T03:00:00Z")
    kept = http.put(path, json=body | {"tz": "Asia/Tokyo", "input": {"item": shop.MARKUP}, "context": "12"}).json()
    for bad in ({"cron": "nightly"}, {"tz": "Mars/Olympus"}, {"input": {"cents": "many"}}):
        refusal(http.put(path, json=body | bad), 422, "invalid_input")
    assert every_page(http, "/api/schedules") == [kept] and kept["name"] == "reports/daily"

    page = http.get("/schedules?edit=reports/daily").text
    fields = re.findall(r'name="(name|cron|tz)" value="(.*?)"', page) + re.findall(
        r'(?s)name="(\w+)" rows.*?>\n(.*?)<', page
    )
    form = {name: html.unescape(value) for name, value in fields} | {"graph": "delivery"}
    assert http.post("/schedules", data=form | {"cron": "nightly"}).status_code == 422
    assert http.post("/schedules", data=form).status_code == 303
    assert every_page(http, "/api/schedules") == [kept] and "<script>" not in page
    assert [http.delete(path).json()["deleted"] for _ in range(2)] == [True, False]


def test_the_page_erases_only_once_that_is_confirmed(http):
    for user in ("u7", "u8"):
        submit(http, "order", labels={"user": user}, thread=f"of-{user}")
        http.put(f"/api/store/item?namespace=memories&namespace={user}&key=k", json={"value": user})
    address = "/erase?label=user=u7&label=&namespace=memories&namespace=u7&namespace="
    assert "of-u7" in http.get(address).text
    assert http.post(address, data={"confirm": "no"}).status_code == 422 and len(every_page(http, "/api/runs")) == 2
    assert "Erased 2 runs" in http.post(address, data={"confirm": "erase"}, follow_redirects=True).text
    assert [run["thread"] for run in every_page(http, "/api/runs")] == ["of-u8"]
    assert [item["value"] for item in every_page(http, "/api/store/items")] == ["u8"]


def test_one_question_among_300_is_found_and_the_inbox_is_paged_both_ways(workspace):
    with Runtime(workspace) as rt:
        for number in range(299):
            rt.submit(shop.approval, {"item": f"ORD{7000001000 + number}"})  # a thread's random name may have "1042"
        rt.submit(shop.delivery, {})
        rt.work(until_idle=True)
        ids = [each.id for each in rt.questions()]

    def shown(text):
        return re.findall(r'id="question-(\w+)"', text)

    def turn(text, way):
        link = re.search(f'rel="{way}" href="(.*?)"', text)
        return link and http.get(html.unescape(link[1])).text

    with serving(workspace) as http:
        found = http.get("/inbox?text=7000001042").text
        assert len(shown(found)) == 1 and "ORD7000001042" in found and ">1 question<" in found
        assert ">299 questions<" in http.get("/inbox?kind=approval").text
        assert http.get("/api/questions/count?graph=delivery&kind=ask").json() == {"count": 1}
        pages = [http.get("/inbox").text]
        while following := turn(pages[-1], "next"):
            pages.append(following)
        assert [each for page in pages for each in shown(page)] == ids and ">300 questions<" in pages[-1]
        assert [shown(turn(page, "prev")) for page in pages[1:]] == [shown(page) for page in pages[:-1]]
        assert not turn(pages[0], "prev") and not turn(turn(pages[1], "prev"), "prev")
