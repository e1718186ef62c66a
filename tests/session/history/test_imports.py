import pytest

from perdure_session import ImportReport, InvalidInput, Message, Session, SessionNotFound, TokenUsage, ToolRequest

from .history_support import at, found, index_size, start

TALK = [
    Message(role="user", content="ok", id="m1", timestamp=at(-90), extra={"mood": ["calm"]}),
    Message(
        role="assistant",
        timestamp=at(-80),
        model="m",
        tool_calls=(ToolRequest(id="c1", name="frost_dates", arguments="{}"),),
        usage=TokenUsage(input=10, output=2, cached_input=4, cost_usd=0.5),
    ),
    Message(role="tool", content="no such bed", timestamp=at(-70), tool_call_id="c1", tool_is_error=True),
    Message(role="tool", content="3 packets", timestamp=at(-60), tool_name="seed_stock", tool_args='{"n": 1}'),
]


def foreign(id="s", **more):
    fields = {"agent_definition_id": "g", "agent_definition_name": "Gardener", "status": "completed", **more}
    return Session(id=id, session_key=id, started_at=at(-100), ended_at=at(-50), **fields)


def said(*texts):
    return [Message(role="user", content=text) for text in texts]


def contents(history):
    return [message.content for message in history.list_messages("s")]


class TestImport:
    def test_keeps_times_and_every_field(self, history):
        assert history.import_session(foreign(), TALK) == ImportReport(sessions=1, messages=4, tool_calls=2)
        assert history.get_session("s") == foreign()
        rows = history.list_messages("s")
        assert [row.to_message() for row in rows] == TALK
        calls = [
            (c.message_id, c.tool_name, c.tool_input, c.tool_output, c.status) for c in history.list_tool_calls("s")
        ]
        assert calls == [
            (rows[1].id, "frost_dates", "{}", "no such bed", "error"),
            (None, "seed_stock", '{"n": 1}', "3 packets", "ok"),
        ]
        assert found(history, "gardener frost_dates packets") == ["s"]

    def test_twice_adds_nothing(self, history):
        history.import_session(foreign(), TALK)
        assert history.import_session(foreign(), TALK) == ImportReport()
        assert (len(contents(history)), index_size(history)) == (4, 7)

    def test_grown_source_adds_the_new_part(self, history):
        history.import_session(foreign(), TALK[:2])
        grown = foreign(turn_count=2, agent_definition_name="Farmer")
        assert history.import_session(grown, TALK) == ImportReport(messages=2, tool_calls=2)
        assert history.get_session("s") == grown
        assert history.list_tool_calls("s")[0].message_id == history.list_messages("s")[1].id
        assert (found(history, "farmer"), found(history, "gardener"), index_size(history)) == (["s"], [], 7)

    def test_repeated_and_compacted_messages(self, history):
        history.import_session(foreign(), said("yes", "yes", "old"))
        history.import_session(foreign(), said("yes", "yes", "old", "yes"))
        history.import_session(foreign(), said("summary", "yes", "new"))
        assert contents(history) == ["yes", "yes", "old", "yes", "summary", "new"]

    def test_trimmed_messages_stay_gone_but_a_pruned_session_can_return(self, history):
        history.import_session(foreign(), TALK[:2])
        history.trim_session_messages("s", 0)
        assert history.import_session(foreign(), TALK).messages == 2
        assert history.list_tool_calls("s")[0].message_id is None
        history.prune_sessions_before(at(0))
        assert history.import_session(foreign(), TALK).messages == 4

    def test_untimed_message_takes_the_time_before_it(self, history):
        history.import_session(foreign(), [*said("a"), TALK[0], *said("b")])
        assert [row.created_at for row in history.list_messages("s")] == [at(-100), at(-90), at(-90)]

    def test_usage_with_no_cost_is_unknown(self, history):
        history.import_session(foreign(), [Message(role="assistant", usage=TokenUsage(input=5))])
        assert history.get_session_tree("s").total.cost_usd is None

    def test_failing_source_adds_nothing(self, history):
        def damaged():
            yield from TALK
            raise OSError

        with history.with_transaction(), pytest.raises(OSError):
            history.import_session(foreign(), damaged())
        assert history.list_sessions().total == index_size(history) == 0

    def test_never_overwrites_a_recorded_session(self, history):
        own = start(history, "s")
        with pytest.raises(InvalidInput, match="not imported"):
            history.import_session(foreign(), TALK)
        assert history.get_session("s") == own

    def test_parents_must_exist_and_form_no_loop(self, history):
        with pytest.raises(SessionNotFound):
            history.import_session(foreign("child", parent_session_id="s"), [])
        history.import_session(foreign(), [])
        history.import_session(foreign("child", parent_session_id="s"), [])
        with pytest.raises(InvalidInput, match="own ancestor"):
            history.import_session(foreign(parent_session_id="child"), [])
