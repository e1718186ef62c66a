from datetime import date

import pytest

from perdure_session import InvalidInput

from .history_support import at, found, ids, start

ACME, ZENITH = {"tenant": "acme"}, {"tenant": "zenith"}


def spent(history, id, tokens, labels, **more):
    start(history, id, labels=labels, **more)
    history.record_session_end(id, input_tokens=tokens, cost_usd=tokens / 4)


def bill(history, group="label:tenant", **options):
    return {line.key: line.input_tokens for line in history.cost_by(group, **options)}


def test_listings_have_those_with_all_of_the_labels_whichever_filter_is_rarest(history):
    with history.with_transaction():
        made = [
            start(
                history,
                f"s{n}",
                labels={"tenant": f"t{n % 2}", "user": f"u{n % 7}"},
                agent=f"a{n % 9}",
                started_at=at(-n),
            )
            for n in range(200)
        ]
        start(history, "bare")
    for labels in ({"tenant": "t1"}, {"tenant": "t1", "user": "u3"}, {"user": "t1"}):
        having = [each for each in made if labels.items() <= each.labels.items()]
        page = history.list_sessions(labels=labels, limit=5, offset=2, status="running")
        assert (page.sessions, page.total) == (having[2:7], len(having))
        assert history.list_sessions(labels=labels, limit=1).total == len(having)
        by_agent = [each.id for each in having if each.agent_definition_id == "a4"]
        assert found(history, labels=labels, agent_id="a4") == found(history, "helper", labels=labels, agent_id="a4")
        assert found(history, labels=labels, agent_id="a4") == by_agent
    assert history.list_sessions(labels={}).total == 201
    assert len({*made, history.get_session("s0")}) == 200


@pytest.mark.parametrize("value", ["a\"b\\c'?+", "\uffff\n", "中" * 256, "123"])
def test_any_label_is_found_as_it_was_given(history, value):
    spent(history, "s", 1, labels := {value[:64]: value})
    assert [each.labels for each in history.list_sessions(labels=labels).sessions] == [labels]
    history.prune_sessions_before(at(1))
    assert bill(history, f"label:{value[:64]}", labels=labels) == {value: 1}


def test_a_search_is_the_same_whatever_other_tenants_have_said(history):
    start(history, "a", "merger merger talks", labels=ACME)
    start(history, "b", "merger talks", "talks " + "and so on " * 40 + "merger", "talks", labels=ACME)
    alone = history.search_sessions("talks merger", labels=ACME, order="relevance")
    for word in ("merger", "talks"):
        start(history, f"about {word}", "merger talks", *[word] * 30, labels=ZENITH)
        assert history.search_sessions("talks merger", labels=ACME, order="relevance") == alone
    assert ids(alone.sessions) == ["b", "a"]


def test_a_tenant_can_be_billed_after_retention(history):
    spent(history, "a", 1, ACME | {"user": "u1"}, model="small")
    spent(history, "b", 10, ACME | {"user": "u2"}, model="large", parent_session_id="a")
    spent(history, "z", 100, ZENITH | {"user": "u1"})
    spent(history, "bare", 1000, None)
    for unlabelled in ({None: 1000}, {}):
        assert bill(history) == {"acme": 11, "zenith": 100} | unlabelled
        assert bill(history, "model", labels=ACME) == {"small": 1, "large": 10}
        assert bill(history, "day", labels=ACME | {"user": "u1"}) == {"2026-03-01": 1}
        assert bill(history, labels=ACME, since=date(2026, 3, 2)) == {}
        history.apply_retention(at(1))


def test_importing_again_changes_the_labels(history):
    session = start(history, "model", labels=ACME).model_copy(update={"id": "imported"})
    history.import_session(session, [])
    history.import_session(session.model_copy(update={"labels": ZENITH}), [])
    assert (found(history, labels=ACME), found(history, labels=ZENITH)) == (["model"], ["imported"])


@pytest.mark.parametrize("labels", ["acme", [], {"tenant": 7}, {"tenant": None}, {"": "acme"}])
def test_malformed_labels_are_refused(history, labels):
    for use in (history.list_sessions, history.search_sessions, lambda **given: history.cost_by("day", **given)):
        with pytest.raises(InvalidInput):
            use(labels=labels)
    with pytest.raises(InvalidInput):
        start(history, "s", labels=labels)


@pytest.mark.parametrize("group", ["label", "label:", "tenant"])
def test_a_group_must_name_its_label(history, group):
    with pytest.raises(InvalidInput):
        history.cost_by(group)
