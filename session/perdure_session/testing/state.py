"""The suites of the stores that keep one record for each id."""

from typing import Any

from ..message import TokenUsage
from ..stores import StateStore, StoredState, ToolExecution, ToolExecutionStore
from .suite import IDS, MOMENT, TEXT, WRITERS, Suite, at_once, expect, json_value


def _state(thread_id: str, turn_count: int = 1) -> StoredState:
    usage = TokenUsage(input=turn_count, output=2, cached_input=1, cost_usd=0.1)
    return StoredState(
        thread_id=thread_id, turn_count=turn_count, total_usage=usage, metadata=json_value(), created_at=MOMENT
    )


def _started(call_id: str, **changes: Any) -> ToolExecution:
    fields = {"thread_id": "t", "tool_name": "pay", "display_name": TEXT, "input": json_value(), "started_at": MOMENT}
    return ToolExecution.model_validate({"tool_call_id": call_id} | fields | changes)


def _completed(call_id: str, **changes: Any) -> ToolExecution:
    return _started(call_id, **{"status": "completed", "result": json_value(), "completed_at": MOMENT} | changes)


class StateStoreSuite(Suite[StateStore]):
    """Checks a `StateStore`."""

    def test_an_unknown_thread_has_no_state(self, store: StateStore) -> None:
        expect(store.load("t"), None, "The state of an unknown thread")

    def test_the_latest_save_wins_whole(self, store: StateStore) -> None:
        store.save(_state("t", 5))
        expect(store.load("t"), _state("t", 5), "The state")
        store.save(plain := StoredState(thread_id="t"))
        expect(store.load("t"), plain, "The state after a second save")

    def test_delete_removes_that_thread_alone_and_may_be_repeated(self, store: StateStore) -> None:
        for key in IDS:
            store.save(_state(key))
        store.delete(IDS[0])
        store.delete(IDS[0])
        expect([store.load(key) for key in IDS], [None, *map(_state, IDS[1:])], "Each thread's state")

    def test_the_caller_shares_nothing_with_the_store(self, store: StateStore) -> None:
        store.save(state := _state("t"))
        state.metadata["list"].clear()
        if loaded := store.load("t"):
            loaded.metadata.clear()
        expect(store.load("t"), _state("t"), "The state, after the caller changed its copies,")

    def test_saves_at_once_leave_one_of_them(self, store: StateStore) -> None:
        at_once(lambda writer: store.save(_state("t", writer)))
        saved = [_state("t", writer) for writer in range(WRITERS)]
        expect(store.load("t") in saved, True, "That the state is one of those saved")


class ToolExecutionStoreSuite(Suite[ToolExecutionStore]):
    """Checks a `ToolExecutionStore`."""

    def test_an_unknown_call_is_none(self, store: ToolExecutionStore) -> None:
        store.record_execution(_started("c"))
        expect(store.get_execution("unknown"), None, "An unknown call")
        expect([store.get_execution_by_operation_id(key) for key in ("c", "")], [None] * 2, "Unknown operations")

    def test_a_call_is_recorded_and_then_completed(self, store: ToolExecutionStore) -> None:
        for key in IDS:
            store.record_execution(_started(key))
        store.update_execution(_completed(IDS[0]))
        expect([store.get_execution(key) for key in IDS], [_completed(IDS[0]), *map(_started, IDS[1:])], "The calls")

    def test_both_writes_add_or_replace(self, store: ToolExecutionStore) -> None:
        store.record_execution(_started("c"))
        store.record_execution(_started("c", input="again"))
        expect(store.get_execution("c"), _started("c", input="again"), "A call recorded twice")
        store.update_execution(_completed("d"))
        store.update_execution(_completed("d", result="corrected"))
        expect(store.get_execution("d"), _completed("d", result="corrected"), "A call updated twice")

    def test_recording_never_reverts_a_completed_call(self, store: ToolExecutionStore) -> None:
        store.update_execution(done := _completed("c", operation_id="op"))
        store.record_execution(_started("c"))
        expect([store.get_execution("c"), store.get_execution_by_operation_id("op")], [done] * 2, "The call")

    def test_a_call_is_found_by_its_current_operation_id(self, store: ToolExecutionStore) -> None:
        store.record_execution(_started("c", operation_id="old"))
        store.update_execution(moved := _started("c", operation_id="new"))
        found = [store.get_execution_by_operation_id(key) for key in ("old", "new")]
        expect(found, [None, moved], "The calls of the old and new operation ids")

    def test_of_calls_that_share_an_operation_the_last_added_is_found(self, store: ToolExecutionStore) -> None:
        for key in "ba":
            store.record_execution(_started(key, operation_id="op"))
        store.update_execution(_completed("b", operation_id="op"))
        expect(store.get_execution_by_operation_id("op"), _started("a", operation_id="op"), "The call")

    def test_the_caller_shares_nothing_with_the_store(self, store: ToolExecutionStore) -> None:
        store.record_execution(call := _started("c"))
        call.input["list"].clear()
        if loaded := store.get_execution("c"):
            loaded.input.clear()
        expect(store.get_execution("c"), _started("c"), "The call, after the caller changed its copies,")

    def test_a_completion_survives_recording_at_the_same_time(self, store: ToolExecutionStore) -> None:
        def write(writer: int) -> None:
            for key in IDS:
                if writer == 0:
                    store.update_execution(_completed(key))
                else:
                    store.record_execution(_started(key))

        at_once(write)
        expect([store.get_execution(key) for key in IDS], [*map(_completed, IDS)], "The calls")
