"""The suite of the event store."""

from ..errors import TurnFinished
from ..stores import EventEnvelope, EventStore, StoredTurn
from .suite import IDS, MOMENT, WRITERS, Suite, at_once, expect, json_value, refused


def _event(name: object, sequence: int = 0) -> EventEnvelope:
    return EventEnvelope(event_id=str(name), sequence=sequence, timestamp=MOMENT, event=json_value())


class EventStoreSuite(Suite[EventStore]):
    """Checks an `EventStore`."""

    def test_an_unknown_thread_is_empty(self, store: EventStore) -> None:
        store.clear("t")
        expect(store.get_turn("t", 1), None, "An unknown turn")
        expect([store.get_turns("t"), store.get_events("t"), store.get_events_since("t", 0)], [[]] * 3, "The lists")
        expect(store.event_count("t"), 0, "The count")

    def test_turns_ascend_and_hold_their_own_events(self, store: EventStore) -> None:
        for turn, name in [(10, "c"), (2, "b"), (10, "a")]:
            store.append("t", turn, _event(name))
        store.finish_turn("t", 2)
        turns = [
            StoredTurn(turn=2, events=(_event("b"),), finished=True),
            StoredTurn(turn=10, events=(_event("c"), _event("a")), finished=False),
        ]
        expect(store.get_turns("t"), turns, "The turns")
        expect([store.get_turn("t", turn) for turn in (2, 10, 3)], [*turns, None], "The turns, one by one,")

    def test_flat_reads_keep_the_order_of_appending(self, store: EventStore) -> None:
        events = [_event(9 - number, 9 - number) for number in range(6)]
        for number, event in enumerate(events):
            store.append("other", 1, event)
            store.append("t", 2 - number % 2, event)
            expect(store.get_events_since("t", number), [event], "The events from the last offset on")
        expect(store.get_events("t"), events, "The events")
        expect(store.event_count("t"), 6, "The count")
        for offset in (0, 3, 6, 99):
            expect(store.get_events_since("t", offset), events[offset:], f"The events from offset {offset} on")

    def test_a_finished_turn_takes_nothing_more(self, store: EventStore) -> None:
        store.append("t", 1, _event("a"))
        store.finish_turn("t", 1)
        with refused(TurnFinished, "Appending to a finished turn"):
            store.append("t", 1, _event("b"))
        with refused(TurnFinished, "Finishing a turn twice"):
            store.finish_turn("t", 1)
        store.append("t", 2, _event("c"))
        expect(store.get_events("t"), [_event("a"), _event("c")], "The events")

    def test_finishing_an_unseen_turn_creates_it_empty(self, store: EventStore) -> None:
        store.finish_turn("t", 0)
        expect(store.get_turns("t"), [StoredTurn(turn=0, events=(), finished=True)], "The turns")

    def test_clear_forgets_the_events_and_turns_of_that_thread_alone(self, store: EventStore) -> None:
        for key in IDS:
            store.append(key, 1, _event(key))
            store.finish_turn(key, 1)
        store.clear(IDS[0])
        expect(store.get_turns(IDS[0]), [], "The turns after clear")
        store.append(IDS[0], 1, _event(IDS[0]))
        expect([store.get_events_since(key, 0) for key in IDS], [[_event(key)] for key in IDS], "Each thread's events")
        expect(store.event_count(IDS[0]), 1, "The count after clear and one append")

    def test_the_caller_shares_nothing_with_the_store(self, store: EventStore) -> None:
        event = _event("a")
        store.append("t", 1, event)
        event.event["list"].clear()
        store.get_events("t")[0].event.clear()
        expect(store.get_events("t"), [_event("a")], "The events, after the caller changed its copies,")

    def test_of_threads_that_finish_a_turn_at_once_one_succeeds(self, store: EventStore) -> None:
        def finish(writer: int) -> bool:
            try:
                store.finish_turn("t", 1)
            except TurnFinished:
                return False
            return True

        expect(sum(at_once(finish)), 1, "The number that succeeded")

    def test_nothing_joins_a_turn_once_it_has_finished(self, store: EventStore) -> None:
        at_finish = []

        def append_until_refused(writer: int) -> int:
            for number in range(20):
                if (writer, number) == (0, 5):
                    store.finish_turn("t", 1)
                    at_finish.append(store.event_count("t"))
                try:
                    store.append("t", 1, _event((writer, number)))
                except TurnFinished:
                    return number
            return 20

        accepted = sum(at_once(append_until_refused))
        expect([store.event_count("t"), *at_finish], [accepted] * 2, "The counts at the end and at the finish")

    def test_threads_that_append_at_once_lose_nothing(self, store: EventStore) -> None:
        def write(writer: int) -> None:
            for number in range(10):
                store.append("t", writer, _event((writer, number), number))

        at_once(write)
        sequences = [[event.sequence for event in turn.events] for turn in store.get_turns("t")]
        expect(sequences, [list(range(10))] * WRITERS, "Each writer's events")
        expect(len(store.get_events_since("t", 10)), 10 * (WRITERS - 1), "The number of events from offset 10 on")
