import json
from pathlib import Path

import pytest

from perdure import START, Graph, Runtime
from tests.support import State


def question_of(result):
    assert result.status == 3, result
    return result.json["questions"][0]["id"]


def ask(shop, kind):
    return question_of(shop("run", "asks", json.dumps({"text": kind}), "--json"))


def log_of(result):
    assert result.status == 0, result
    return result.json["state"]["log"]


@pytest.mark.parametrize(
    ("kind", "typed", "received"),
    [
        ("bool", "Yes", "True"),
        ("bool", "n", "False"),
        ("bool", "false", "False"),
        ("str", "yes", "'yes'"),
        ("str", "007", "'007'"),
        ("str", "42", "'42'"),
        ("str", "null", "'null'"),
        ("str", '"quoted"', "'\"quoted\"'"),
        ("str", "{not json", "'{not json'"),
        ("str", "", "''"),
        ("int", "-5", "-5"),
        ("optional", "null", "None"),
        ("optional", "42", "'42'"),
        ("choice", "yes", "'yes'"),
        ("size", "2", "<Size.LARGE: '2'>"),
        ("decimal", "19.90", "Decimal('19.90')"),
        ("model", '{"city": "Oslo"}', "Address(city='Oslo')"),
        ("any", "[1]", "[1]"),
        ("any", "words", "'words'"),
    ],
)
def test_an_answer_is_read_as_the_type_that_was_asked_for(shop, kind, typed, received):
    assert log_of(shop("answer", "--json", ask(shop, kind), "--", typed)) == [received]


def test_a_wrong_answer_leaves_the_question_open_and_a_second_is_refused(shop):
    question = ask(shop, "bool")
    assert shop("answer", question, "maybe").is_refusal("still open")
    assert shop("answer", question, "no", "--reason", "why").is_refusal("--reason")
    assert shop("answer", question, "yes", "--by", "ops").status == 0
    assert shop("answer", question, "no").is_refusal("already answered by ops", status=1)
    assert shop("answer", "nope", "no").is_refusal("no question 'nope'")


def test_an_answer_from_a_file(shop):
    Path("reply.txt").write_bytes("\ufeffone\r\ntwo\r\n".encode())
    assert log_of(shop("answer", ask(shop, "str"), "@reply.txt", "--json")) == [repr("one\ntwo")]


def test_answering_needs_no_app_even_for_a_child_run(shop, cli):
    question = question_of(shop("run", "parent", "--json"))
    assert f"perdure answer {question} yes|no" in cli("questions").out
    stored = cli("answer", question, "yes")
    assert stored.status == 3 and "stored" in stored.err
    assert cli("questions", "--json").json == []
    assert shop("recover", "--json").json[0]["state"]["log"] == ["True"]


@pytest.mark.parametrize(
    ("args", "received"),
    [
        (["yes"], "Approve(arguments={'order': 'A1', 'cents': 900})"),
        (["approve", "--arguments", '{"cents": 5}'], "Approve(arguments={'order': 'A1', 'cents': 5})"),
        (["no"], "Deny(reason='')"),
        (["deny", "--reason", "too much"], "Deny(reason='too much')"),
    ],
)
def test_approvals(shop, args, received):
    question = question_of(shop("run", "approves", "--json"))
    assert log_of(shop("answer", question, *args, "--json")) == [received]


def test_an_unclear_approval_approves_nothing(shop):
    question = question_of(shop("run", "approves", "--json"))
    assert shop("answer", question, '{"cents": 5}').is_refusal("yes or no")
    assert shop("answer", question, "yes", "--result", '{"cents": 5}').is_refusal("--result")
    assert shop("answer", question, "no", "--arguments", "{}").is_refusal("--arguments")
    assert [each["id"] for each in shop("questions", "--json").json] == [question]


@pytest.mark.parametrize(
    ("args", "status", "ending", "payments"),
    [
        (["done", "--result", "1001"], 0, "1001", 1),
        (["retry"], 0, "second receipt", 2),
        (["failed", "--reason", "declined"], 1, "declined", 1),
    ],
)
def test_settling_an_unknown_outcome(shop, args, status, ending, payments):
    question = question_of(shop("resume", shop("run", "times_out", "--json").json["id"], "--json"))
    assert shop("answer", question, "yes").is_refusal("done", "failed", "retry")
    result = shop("answer", question, *args, "--json")
    assert result.status == status
    assert ending in (result.json["error"] or result.json["state"]["log"])
    assert Path("effects").read_text().count("paid") == payments


def test_the_inbox_pages_from_an_answered_question_but_not_from_a_mistyped_one(shop):
    older, newer = ask(shop, "bool"), ask(shop, "bool")
    assert shop("answer", newer, "yes", "--json").json["limits"]["steps"] == 10_000
    assert [question["id"] for question in shop("questions", "--before", newer, "--json").json] == [older]
    assert shop("questions", "--before", "nope").is_refusal("nope")


@pytest.mark.parametrize(
    ("text", "in_prompt"),
    [
        ("ada\u200b\u200e\U000e0041", r"ada\u200b\u200e\U000e0041"),
        ("a\u200db\ufe0f", r"a\u200db\ufe0f"),
        ("\u26a0\ufe0f\ufe0f", "\u26a0\ufe0f" + r"\ufe0f"),
        ("\U0001f469\u200d\U0001f4bb", "\U0001f469\u200d\U0001f4bb"),
        ("\u0645\u06cc\u200c\u0631\u0648\u0645", "\u0645\u06cc\u200c\u0631\u0648\u0645"),
    ],
    ids=ascii,
)
def test_a_question_shows_invisible_characters_but_for_those_that_spell_its_prompt(cli, text, in_prompt):
    graph = Graph("mail", State)
    graph.add_node("mail", lambda state, ctx: ctx.approve("send", {"to": text}, prompt=text))
    graph.add_edge(START, "mail")
    with Runtime(".perdure") as rt:
        rt.run(graph, {})
    lines = dict(line.split(maxsplit=1) for line in cli("questions").out.splitlines())
    assert lines["question"] == in_prompt
    assert lines["call"].isprintable() and "\ufe0f" not in lines["call"] and "\\u" in lines["call"]


def test_done_names_the_option_for_a_result_that_is_needed(shop):
    question = question_of(shop("resume", shop("run", "times_out", "--json").json["id"], "--json"))
    assert shop("answer", question, "done").is_refusal("--result")
