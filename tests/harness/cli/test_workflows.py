import pytest

from tests.harness import checkout


@pytest.fixture
def with_app(cli):
    return lambda *args: cli("--app", checkout.__name__, *args)


def test_a_workflow_is_drawn_and_run_and_its_output_is_shown(cli, with_app):
    assert with_app("draw", "checkout").out.split("\n    ")[-2:] == ["n0 --> n1", "n1 --> n2\n"]
    assert with_app("run", "checkout").is_refusal("needs 'order'")
    run = with_app("run", "checkout", '{"order": "A1"}', "--json").json
    assert "receipt for 500" in with_app("answer", run["questions"][0]["id"], "Oslo").out
    assert cli("show", run["id"], "--json").json["output"] == "receipt for 500"
    refused = with_app("cancel", run["id"], "--undo")
    assert refused.status == 1 and "nothing was undone" in refused.err


def test_a_failure_that_was_undone_suggests_no_resume(cli, with_app):
    run = with_app("run", "checkout", '{"order": "A1"}', "--json").json
    failed = with_app("answer", run["questions"][0]["id"], "")
    assert failed.status == 1 and "undone: charge, reserve" in failed.err and "resume" not in failed.err
    assert "charge, reserve" in cli("show", run["id"]).out


def test_cancel_undoes_here_with_an_app_and_otherwise_leaves_that_to_a_worker(cli, with_app):
    for thread in ("a", "b"):
        with_app("run", "checkout", '{"order": "A1"}', "--thread", thread)
    here = with_app("cancel", "a", "--undo", "--json")
    assert (here.status, here.json["status"], here.json["undone"]) == (0, "cancelled", ["charge", "reserve"])
    left = cli("cancel", "b", "--undo")
    assert left.status == 3 and "to be undone. A worker" in left.err and "to be undone" in cli("show", "b").err
    with_app("worker", "--until-idle")
    assert cli("show", "b", "--json").json["undone"] == ["charge", "reserve"]
