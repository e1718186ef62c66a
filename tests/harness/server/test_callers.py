"""Roles and labels. The walk takes its routes from the app, and what to expect of each from the table here."""

import re
from collections import Counter
from typing import NamedTuple
from urllib.parse import quote

import pytest
from fastapi import APIRouter, routing
from fastapi.testclient import TestClient

from perdure import InvalidInput, Runtime
from perdure.server import Caller, create_app
from perdure.server.core.permissions import Permissions, needs
from tests.harness.server import shop
from tests.harness.server.support import refusal, serving

both_databases = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)

ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "globex"}
ALL, ADMIN = ("viewer", "approver", "user", "admin"), ("admin",)
USERS, APPROVERS, ANSWERERS = ("user", "admin"), ("approver", "admin"), ("approver", "user", "admin")


def authenticate(request):
    role, _, tenant = request.headers.get("x-caller", "").partition(" of ")
    return role and Caller(f"the {role}", role=role, labels={"tenant": tenant} if tenant else None)


def as_(caller):
    return {"x-caller": caller}


class Case(NamedTuple):
    """One use of a route. A name in braces stands for an object of whichever tenant the request is aimed at."""

    route: str
    roles: tuple[str, ...]
    query: str = ""
    body: dict | None = None
    shared: bool = False
    ids: dict | None = None  # what stands in the path, if not the usual
    foreign: int = 404  # the status when it is aimed at another tenant's


APPROVAL, CHILD = {"question_id": "{approval}"}, {"run_id": "{child}"}
NIGHTLY = {"graph": "delivery", "cron": "0 3 * * *"}
CHAT, HURRY = {"threadId": "{chat}", "runId": "1"}, {"id": "1", "role": "user", "content": "Hurry."}
RUN_READS = ["/api/runs/{run_id}" + tail for tail in ("", "/events", "/graph", "/checkpoints", "/messages")]
RUN_READS += ["/api/runs/{run_id}/tasks", "/api/runs/{run_id}/tasks/{task_id}", "/runs/{run_id}/tasks/{task_id}"]
RUN_READS += ["/runs/{run_id}" + tail for tail in ("", "/conversation", "/children", "/checkpoints")]
RUN_READS += [f"{api}/runs/{{run_id}}/model-calls{one}" for api in ("/api", "") for one in ("", "/{number}")]
LISTS = ["/api/runs", "/api/questions", "/api/questions/count", "/api/search", "/api/costs"]
LISTS += ["/", "/inbox", "/search", "/costs"]
CASES = [
    *(Case(f"GET {path}", ALL, ids=ids) for path in RUN_READS for ids in (None, CHILD)),
    *(Case(f"GET {path}", ALL) for path in [*LISTS, "/api/graphs", "/openapi.json"]),
    *(Case(f"GET {path}", ALL, "label=tenant={tenant}", foreign=403) for path in LISTS),
    *(Case(f"GET {path}", ALL, "cursor={run_id}", foreign=422) for path in ("/api/runs", "/")),
    *(
        Case(f"GET {path}", ALL, f"cursor={way}{{question_id}}", foreign=422)
        for path in ("/api/questions", "/inbox")
        for way in ("", "newer:")
    ),
    Case("GET /api/runs", ALL, "children=true&thread={thread}", foreign=200),
    Case("GET /api/questions", ALL, "thread={thread}", foreign=200),
    Case("GET /api/search", ALL, "query=zeppelin"),
    Case("GET /api/search", ALL, "thread={thread}", foreign=200),
    Case("GET /api/costs", ALL, "by=label:tenant"),
    Case("GET /costs", ALL, "group=tenant"),
    Case("GET /search", ALL, "query=zeppelin"),
    Case("GET /search", ALL, "query={thread}", foreign=200),
    Case("GET /search", ALL, "query={run_id}", foreign=200),
    *(Case(f"GET {path}", ALL, "id={child}") for path in ("/session", "/api/session/messages")),
    Case("GET /search", ALL, "thread={thread}", foreign=200),
    Case("GET /runs/{run_id}/checkpoints", ALL, "at={checkpoint_id}", ids={"run_id": "{own_run}"}),
    Case("GET /api/checkpoints/{checkpoint_id}", ALL),
    Case("GET /api/questions/{question_id}", ALL),
    Case("GET /questions/{question_id}", ALL, ids=APPROVAL),
    Case("GET /start", USERS),
    Case("GET /erase", ADMIN, "label=plan=free"),
    *(Case(f"GET {path}", ALL, shared=True) for path in ("/store", "/api/store/items", "/api/store/namespaces")),
    *(Case(f"GET {path}", ALL, shared=True) for path in ("/schedules", "/api/schedules")),
    Case("GET /api/store/item", ALL, "key=k", shared=True),
    Case("PUT /api/store/item", ADMIN, "key=k", {"value": 2}, shared=True),
    Case("DELETE /api/store/item", ADMIN, "key=k", shared=True),
    Case("PUT /api/schedules/{name}", ADMIN, body=NIGHTLY, shared=True),
    Case("DELETE /api/schedules/{name}", ADMIN, shared=True),
    Case("POST /schedules", ADMIN, body=NIGHTLY | {"name": "nightly"}, shared=True),
    Case("POST /unschedule", ADMIN, "name=nightly", shared=True),
    Case("POST /api/runs", USERS, body={"graph": "order", "thread": "{thread}"}),
    Case("POST /start", USERS, "graph=order", {"thread": "{thread}"}),
    Case("POST /api/agui/{graph}", USERS, body=CHAT | {"messages": [HURRY]}, ids={"graph": "clerk"}),
    Case("POST /api/agui/{graph}", ALL, body=CHAT, ids={"graph": "clerk"}, foreign=200),
    Case("POST /api/signals", USERS, body={"thread": "{thread}", "name": "paid"}),
    Case("POST /runs/{run_id}/signal", USERS, body={"name": "paid"}),
    Case("POST /runs/{run_id}/steer", USERS, body={"message": "Hurry."}, ids={"run_id": "{chat}"}),
    Case("POST /api/runs/{run_id}/resume", ADMIN),
    Case("POST /runs/{run_id}/resume", ADMIN),
    Case("POST /api/checkpoints/{checkpoint_id}/fork", ADMIN),
    Case("POST /runs/{run_id}/fork", ADMIN, "at={checkpoint_id}", ids={"run_id": "{own_run}"}),
    Case("POST /api/questions/{question_id}/answer", ANSWERERS, body={"value": {"street": "High St"}}),
    Case("POST /questions/{question_id}", ANSWERERS, body={"v.0": "High St"}),
    Case("POST /api/questions/{question_id}/answer", APPROVERS, body={"action": "deny"}, ids=APPROVAL),
    Case("POST /questions/{question_id}", APPROVERS, body={"action": "deny"}, ids=APPROVAL),
    Case("POST /api/runs/{run_id}/cancel", ADMIN, body={"undo": True}),
    *(Case(f"POST {path}/runs/{{run_id}}/cancel", ADMIN, "undo=true") for path in ("", "/api")),
    Case("POST /api/runs/{run_id}/cancel", USERS),
    Case("POST /runs/{run_id}/cancel", USERS),
    *(Case(f"POST {path}", ADMIN, shared=True) for path in ("/confirm-restore", "/api/confirm-restore")),
    Case("POST /api/recover", ADMIN, shared=True),
    Case("POST /api/erase", ADMIN, body={"labels": {"tenant": "{tenant}"}}, foreign=403),
    Case("POST /erase", ADMIN, "label=tenant={tenant}", {"confirm": "erase"}, foreign=403),
]
OPEN_TO_ALL = {"GET /health", "GET /sign-in", "POST /sign-in", "POST /sign-out", "GET /static"}


def routes_of(app):
    """Each route of the app's own table and of its description. Newer FastAPIs nest the routers that they include."""
    table = getattr(routing, "iter_route_contexts", iter)(app.routes)
    found = {(method, route.path) for route in table for method in getattr(route, "methods", None) or ["GET"]}
    found |= {(method.upper(), path) for path, methods in app.openapi()["paths"].items() for method in methods}
    return {f"{method} {path.replace(':path', '')}" for method, path in found if method != "HEAD"}


def unwalked(app):
    return routes_of(app) ^ ({case.route for case in CASES} | OPEN_TO_ALL)


def questions_of(rt, tenant):
    options = {"labels": {"tenant": tenant, "plan": "free"}, "context": f"{tenant}-secret"}
    ask, approval = (rt.run(graph, {"item": f"{tenant}-secret"}, **options) for graph in (shop.delivery, shop.approval))
    return {"question_id": ask.questions[0].id, "approval": approval.questions[0].id}


def objects_of(rt, tenant):
    labels = {"tenant": tenant, "plan": "free"}
    run = rt.run(shop.order, {"item": f"{tenant}-secret"}, thread=f"{tenant}-ticket", labels=labels)
    ids = {"run_id": run.id, "thread": run.thread, "checkpoint_id": rt.checkpoints(run.thread)[0].id}
    child = rt.runs(graph="clerk", labels=labels)[0].id
    ids["chat"] = rt.run(shop.clerk, f"{tenant}-secret", labels=labels).id
    return ids | questions_of(rt, tenant) | {"child": child, "tenant": tenant, "name": "nightly"}


def stored(rt, labels):
    """All that a request could change of the threads with these labels."""
    runs = rt.runs(labels=labels)
    threads = [*rt._async._backend.signalled_threads(labels), *(run.thread for run in runs)]
    signals = [each for each in rt._async._backend.signals(0, 1000) if not labels or each.thread in threads]
    return [(run.id, run.status, run.updated_at) for run in runs], rt.questions(labels=labels), signals


def send(http, case, caller, objects):
    def filled(value):
        if isinstance(value, dict):
            return {name: filled(inner) for name, inner in value.items()}
        return value.format_map(objects) if isinstance(value, str) else value

    method, path = case.route.split()
    address = f"{path.format_map(objects | filled(case.ids or {}))}?{filled(case.query)}".removesuffix("?")
    body = {"json" if path.startswith("/api/") else "data": filled(case.body)}
    return http.request(method, address, headers=as_(caller), **body)


def without(objects, response):
    """A response, less the names that its request gave, which it may repeat."""
    text = response.text
    for name in sorted(objects.values(), key=len, reverse=True):
        text = text.replace(name, "_").replace(quote(name, safe=""), "_")
    return response.status_code, text


@both_databases
def test_every_route_and_page_with_each_role_and_with_another_tenants_caller(workspace, database_kind):
    # A role is checked before any query, so one role is enough to try the other database's queries.
    walked = ALL if database_kind == "sqlite" else ADMIN
    with (
        Runtime(workspace, shop.graphs) as rt,
        serving(workspace, [*shop.graphs, shop.clerk], work=False, authenticate=authenticate) as http,
    ):
        assert not unwalked(create_app(rt._async))
        ours, theirs = objects_of(rt, "acme"), objects_of(rt, "globex")
        missing = {
            name: re.sub("[0-9a-f]{20}", "0" * 20, value).replace("globex", "nobody") for name, value in theirs.items()
        }
        own, asked = {"own_run": ours["run_id"], "task_id": "2", "number": "1"}, Counter()
        rt.store.put((), "k", "globex-secret")
        rt.schedule("nightly", shop.delivery, {"item": "globex-secret"}, cron="0 4 * * *")

        def everything():
            return stored(rt, {}), rt.store.item((), "k"), rt.schedules()

        def check(case, caller, objects, statuses):
            response = send(http, case, caller, objects | own)
            assert response.status_code in statuses, (case, caller, response.text)
            if " of " in caller:
                given = {name: value for name, value in objects.items() if f"{{{name}}}" in repr(case)}
                _, text = without(given, response)
                assert not [value for name, value in theirs.items() if name != "name" and value in text], (case, caller)
            asked[response.status_code] += 1
            return response

        def roles_for(case):
            """Those that are tried where they are allowed. All roles read by one right, so they take turns at that."""
            if case.roles == ALL:
                return [walked[CASES.index(case) % len(walked)]]
            return [role for role in case.roles if role in walked]

        def callers(case, *, allowed):
            for role in roles_for(case) if allowed else walked:
                for caller in (role, f"{role} of acme"):
                    if allowed == (role in case.roles and not (case.shared and caller != role)):
                        yield caller

        before = everything()
        for case in CASES:
            check(case, "", ours, [401])
            for caller in callers(case, allowed=False):
                check(case, caller, ours, [403])
            is_aimed = re.search(r"{\w+}", repr(case)) and not case.shared
            for caller in (f"{role} of acme" for role in roles_for(case) if is_aimed):
                foreign = check(case, caller, theirs, [case.foreign])
                if "{thread}" not in repr(case.body):  # a write to a thread that is missing starts it
                    assert without(theirs, foreign) == without(missing, send(http, case, caller, missing | own)), case
        assert everything() == before

        before = stored(rt, GLOBEX)
        for case in CASES:
            for caller in callers(case, allowed=True):
                is_answer = case.route.startswith("POST") and "question" in case.route
                objects = ours | (questions_of(rt, "acme") if is_answer else {})
                check(case, caller, objects, [200, 202, 303])
        assert stored(rt, GLOBEX) == before and not rt.runs(labels=ACME)
    print(f"{len(CASES)} cases, {asked.total()} requests: {sorted(asked.items())}")


class TestANewRoute:
    def test_is_missed_by_the_walk_and_is_served_only_to_an_admin_of_everything(self, rt):
        app = create_app(rt._async, authenticate=authenticate)
        app.get("/api/new")(lambda: "new")
        app.get("/new", include_in_schema=False)(lambda: "new")
        assert unwalked(app) == {"GET /api/new", "GET /new"}
        with TestClient(app, "http://localhost") as http:
            statuses = [http.get("/api/new", headers=as_(each)).status_code for each in (*ALL, "admin of acme")]
        assert statuses == [404, 404, 404, 200, 404]

    @pytest.mark.parametrize(
        ("path", "declare", "complaint"),
        [("/new", lambda fn: fn, "who may use it"), ("/threads/{thread}", needs("read"), "whose thread")],
    )
    def test_stops_the_start_unless_it_says_who_may_use_it(self, path, declare, complaint):
        router = APIRouter()
        router.get(path)(declare(lambda: "new"))
        with pytest.raises(TypeError, match=complaint):
            Permissions([router])


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("ada", {"role": "owner"}, "no role 'owner'. Use one of 'viewer', 'approver', 'user', 'admin'"),
        ("ada", {"role": "user", "labels": {}}, "everyone's runs"),
        ("ada", {"role": "user", "labels": {"tenant": None}}, "must be text"),
        ("", {"role": "user"}, "name is text"),
    ],
)
def test_a_bad_caller_is_refused(name, options, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        Caller(name, **options)


@pytest.fixture
def http(workspace):
    with serving(workspace, shop.graphs, authenticate=authenticate) as client:
        yield client


def submit(http, caller, graph="delivery", **body):
    return http.post("/api/runs?wait=30", json={"graph": graph} | body, headers=as_(caller))


@both_databases
def test_what_a_caller_writes_gets_their_labels(http):
    ours = ACME | {"user": "u7"}
    assert submit(http, "user of acme").json()["labels"] == ACME
    for labels in ({"user": "u7"}, None, ours):
        run = submit(http, "user of acme", "division", input={"cents": 1}, thread="t", labels=labels).json()
        assert run["labels"] == ours
    refusal(submit(http, "user of acme", thread="t", labels={"user": "u8"}), 422, "invalid_input")
    refusal(submit(http, "admin of acme", labels=GLOBEX), 403, "forbidden")

    for caller, thread in (("user of globex", "signalled"), ("admin", "unlabelled")):
        signal = {"thread": thread, "name": "paid", "value": caller}
        assert http.post("/api/signals", json=signal, headers=as_(caller)).json() == {"run": None}
    checkpoint = http.get(f"/api/runs/{run['id']}/checkpoints", headers=as_("admin")).json()["items"][0]["id"]

    def fork(thread):
        return http.post(f"/api/checkpoints/{checkpoint}/fork", json={"thread": thread}, headers=as_("admin of acme"))

    for thread in ("signalled", "unlabelled", "0123456789abcdef0123"):
        refusal(submit(http, "user of acme", "listener", thread=thread), 404, "not_found")
        refusal(fork(thread), 404, "not_found")
    assert fork("new").json()["labels"] == ours
    assert submit(http, "user of globex", "listener", thread="signalled").json()["state"]["notes"] == ["user of globex"]


def test_a_key_is_the_callers_own(http):
    ids = [
        submit(http, each, key="k").json()["id"] for each in ("user of acme", "admin of acme", "user of globex", "user")
    ]
    assert ids[0] == ids[1] and len(set(ids)) == 3
    assert f"key 'k' belongs to run {ids[0]}" in refusal(
        submit(http, "user of acme", "approval", key="k"), 422, "invalid_input"
    )


def test_only_an_admin_gives_a_context_or_takes_more_than_others_get(http):
    for body in ({"context": {"is_staff": True}}, {"priority": 1}, {"limits": {"steps": None}}):
        assert "Only an admin" in refusal(submit(http, "user of acme", **body), 403, "forbidden")
    for form in ({"context": "staff"}, {"priority": "1"}):
        assert http.post("/start?graph=delivery", data=form, headers=as_("user")).status_code == 403
    assert http.get("/api/runs", headers=as_("admin")).json()["items"] == []
    assert submit(http, "user of acme", priority=-1, limits={"tokens": 5}).json()["priority"] == -1
    run = submit(http, "admin of acme", priority=3, context={"language": "fr"}).json()
    assert (run["priority"], run["context"]) == (3, {"language": "fr"})


def test_an_unknown_outcome_is_settled_by_an_approver_under_their_own_name(http):
    path = f"/api/questions/{submit(http, 'user of acme', 'billing').json()['questions'][0]['id']}"
    answer = {"action": "failed", "reason": "no", "by": "the boss"}
    assert "only an ask" in refusal(
        http.post(f"{path}/answer", json=answer, headers=as_("user of acme")), 403, "forbidden"
    )
    assert http.post(f"{path}/answer", json=answer, headers=as_("approver of acme")).status_code == 200
    assert http.get(path, headers=as_("user of acme")).json()["error"]["first_answer"]["by"] == "the approver"


def test_counts_and_costs_are_the_callers_own(http):
    for tenant in ("acme", "globex", "globex"):
        submit(http, f"user of {tenant}", "order")
    for caller, count in (("viewer of acme", 1), ("viewer of globex", 2), ("viewer", 3)):
        http.headers.update(as_(caller))
        assert http.get("/api/questions/count").json() == {"count": count}
        assert f'<span class="count due">{count}</span>' in http.get("/").text
        assert f">{count} result" in http.get("/search?query=zeppelin").text
        assert (
            sum(line["sessions"] for line in http.get("/api/costs").json()["items"] if line["key"] == "clerk") == count
        )


def test_an_admin_with_labels_erases_only_within_them(http):
    for tenant, user in (("acme", "u7"), ("acme", "u8"), ("globex", "u7")):
        submit(http, f"user of {tenant}", labels={"user": user})
    http.headers.update(as_("admin of acme"))
    refusal(http.post("/api/erase", json={"labels": {"user": "u7"}, "namespace": ["a"]}), 403, "forbidden")
    refusal(http.post("/api/erase", json={"labels": {}}), 422, "invalid_input")
    assert http.post("/api/erase", json={"labels": {"user": "u7"}}).json() == {"runs": 1}
    left = http.get("/api/runs", headers=as_("admin")).json()["items"]
    assert [run["labels"] for run in left] == [GLOBEX | {"user": "u7"}, ACME | {"user": "u8"}]


def test_pages_offer_only_what_the_caller_may_do(http):
    runs = {graph: submit(http, "user of acme", graph).json() for graph in ("approval", "delivery", "division")}
    kinds = {each["id"]: each["kind"] for run in runs.values() for each in run["questions"]}
    pages = [
        "/",
        "/inbox",
        "/schedules",
        *(f"/runs/{run['id']}{tab}" for run in runs.values() for tab in ("", "/checkpoints")),
    ]

    def offered(caller):
        text = "".join(http.get(page, headers=as_(caller)).text for page in pages)
        found = re.findall(r'method="post" action="[^"?#]*/([\w-]+)', text) + re.findall(
            r'href="/(start|erase|store)"', text
        )
        return {kinds.get(name, name) for name in found}

    assert offered("viewer of acme") == set()
    assert offered("viewer") == {"store"}
    assert offered("approver of acme") == {"ask", "approval"}
    assert offered("user of acme") == (of_user := {"ask", "start", "signal", "cancel"})
    assert offered("admin of acme") == (of_admin := of_user | {"approval", "resume", "fork", "erase"})
    assert offered("admin") == of_admin | {"store", "schedules"}
