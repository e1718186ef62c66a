"""The first release stored no index of questions, and no notices. Its open questions are found and told of anyway."""

from perdure import Runtime

from .test_kept_v1 import files, kept  # noqa: F401


def test_each_filter_finds_them(kept):  # noqa: F811
    with kept() as rt:
        questions = rt.questions()
        assert len(questions) > 5
        for question in questions:
            run = rt.get(question.run_id)
            for wanted in ({"thread": run.thread}, {"graph": run.graph}, {"text": question.prompt[:30]}):
                assert question in rt.questions(kind=question.kind, **wanted), wanted
        kinds = {question.kind for question in questions}
        assert sum(rt.count_questions(kind=kind) for kind in kinds) == len(questions)
        assert rt.questions(thread="parent") == rt.runs(thread="parent")[0].questions != []
        assert (rt.questions(labels={"tenant": "acme"}), rt.questions(), rt.verify()) == ([], questions, [])
        rt.cancel(rt.runs(thread="parent")[0].id)
        assert rt.questions(thread="parent") == []


def test_notify_is_told_of_them(files):  # noqa: F811
    told = []
    with Runtime(files, notify=told.append) as rt:
        questions = rt.questions()
    assert sorted(each.question.id for each in told if each.kind == "asked") == sorted(each.id for each in questions)
