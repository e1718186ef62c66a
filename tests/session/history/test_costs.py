import random
from collections import defaultdict
from datetime import date

import pytest

from perdure_session import InvalidInput

from .history_support import T0, at, start

DAY = 86_400


def spent(history, id, tokens, cost, **more):
    start(history, id, **more)
    history.record_session_end(id, input_tokens=tokens, output_tokens=1, cost_usd=cost)


def lines(history, group, **period):
    return [(line.key, line.input_tokens, line.cost_usd) for line in history.cost_by(group, **period)]


class TestTree:
    def test_rolls_up_descendants_only(self, history):
        spent(history, "root", 1, 1.0)
        spent(history, "b", 10, 0.5, parent_session_id="root", started_at=at(2))
        spent(history, "a", 100, 0.25, parent_session_id="root", started_at=at(1))
        spent(history, "a1", 1000, 0.125, parent_session_id="a")
        spent(history, "stranger", 5, 5.0)
        tree = history.get_session_tree("root")
        shape = [(depth, node.session.id, node.total.input_tokens) for depth, node in tree.walk()]
        assert shape == [(0, "root", 1111), (1, "a", 1100), (2, "a1", 1000), (1, "b", 10)]
        assert (tree.own.cost_usd, tree.total.cost_usd, tree.total.sessions, tree.total.output_tokens) == (
            1,
            1.875,
            4,
            4,
        )
        assert history.get_session_tree("a") == tree.children[0]

    def test_unknown_cost_spreads_upwards(self, history):
        spent(history, "root", 1, 1.0)
        spent(history, "unpriced", 1, None, parent_session_id="root")
        spent(history, "priced", 1, 0.5, parent_session_id="root")
        tree = history.get_session_tree("root")
        assert [node.total.cost_usd for _, node in tree.walk()] == [None, None, 0.5]
        assert tree.total.known_cost_usd == 1.5

    def test_running_session_counts_its_messages(self, history):
        start(history, "s")
        history.record_message("s", "assistant", "", input_tokens=7, cost_usd=0.5)
        assert history.get_session_tree("s").total.cost_usd == 0.5
        history.record_message("s", "assistant", "", input_tokens=3)
        total = history.get_session_tree("s").total
        assert (total.input_tokens, total.cost_usd, total.known_cost_usd) == (10, None, 0.5)

    def test_lineage_deeper_than_the_stack(self, history):
        with history.with_transaction():
            for n in range(1200):
                start(history, f"s{n}", parent_session_id=f"s{n - 1}" if n else None)
        tree = history.get_session_tree("s0")
        assert (tree.total.sessions, max(depth for depth, _ in tree.walk())) == (1200, 1199)


class TestCostBy:
    def test_agent_model_and_day(self, history):
        spent(history, "1", 1, 0.25, agent="a", model="small")
        spent(history, "2", 10, 2.0, agent="b", model="big", started_at=at(DAY))
        spent(history, "3", 100, 0.5, agent="a", model="big", started_at=at(DAY))
        spent(history, "4", 1000, None, agent="c", started_at=at(2 * DAY))
        assert lines(history, "agent") == [("b", 10, 2.0), ("a", 101, 0.75), ("c", 1000, None)]
        assert lines(history, "model") == [("big", 110, 2.5), ("small", 1, 0.25), (None, 1000, None)]
        assert lines(history, "day") == [("2026-03-01", 1, 0.25), ("2026-03-02", 110, 2.5), ("2026-03-03", 1000, None)]
        assert lines(history, "model", since=date(2026, 3, 2), until=date(2026, 3, 2)) == [("big", 110, 2.5)]

    def test_messages_split_a_session_and_are_not_counted_twice(self, history):
        start(history, "s", model="usual")
        history.record_message("s", "assistant", "", model=None, input_tokens=10, output_tokens=1, cost_usd=0.1)
        history.record_message(
            "s", "assistant", "", model="big", input_tokens=20, output_tokens=1, cost_usd=0.7, created_at=at(DAY)
        )
        history.record_session_end(
            "s", "completed", turn_count=2, input_tokens=30, output_tokens=2, cached_input_tokens=0, cost_usd=0.8
        )
        assert lines(history, "model") == [("big", 20, 0.7), ("usual", 10, 0.1)]
        assert lines(history, "day") == [("2026-03-01", 10, 0.1), ("2026-03-02", 20, 0.7)]
        history.trim_session_messages("s", 1)
        assert lines(history, "model") == [("usual", 30, 0.8)]

    def test_total_prices_unpriced_messages(self, history):
        start(history, "s")
        history.record_message("s", "assistant", "", input_tokens=10)
        history.record_session_end("s", input_tokens=10, cost_usd=0.5)
        assert lines(history, "agent") == [("helper", 10, 0.5)]

    def test_known_dollars_stand_beside_unpriced_tokens(self, history):
        start(history, "s")
        history.record_message("s", "assistant", "", model="big", input_tokens=10, cost_usd=6)
        history.record_message("s", "assistant", "", model="local", input_tokens=1000, output_tokens=200)
        for total in (*history.cost_by("agent"), history.get_session_tree("s").total):
            assert (total.sessions, total.cost_usd, total.known_cost_usd, total.unpriced_tokens) == (1, None, 6, 1200)

    def test_the_sums_follow_every_change_whether_or_not_it_has_been_counted_yet(self, history):
        rng, labels, paid = random.Random(1), {}, []
        for _ in range(3):  # the second leaves too few changes to be counted
            with history.with_transaction():
                for id in map(str, range(len(labels), len(labels) + (5 if len(labels) == 60 else 60))):
                    labels[id] = {name: rng.choice("xy") for name in rng.sample("abc", rng.randrange(4))}
                    start(history, id, agent=f"a{int(id) % 3}", labels=labels[id])
                    paid.append(self.pay(history, rng, id))
                paid += [self.pay(history, rng, id) for id in rng.choices(list(labels), k=30)]
                history.trim_session_messages(trimmed := paid[-1]["id"], 1)
                paid = [each for each in paid if each["id"] != trimmed or each is paid[-1]]
            for group in ("agent", "model", "day", "label:a"):
                for having in ({}, {"a": "x"}, {"b": "x"}, {"b": "y", "c": "x"}):
                    since, expected = at(rng.randrange(3) * DAY).date(), defaultdict(list)
                    for each in paid:
                        if having.items() <= (own := labels[each["id"]]).items() and each["day"] >= str(since):
                            expected[each.get(group, own.get("a"))].append(each)
                    assert {
                        line.key: (line.sessions, line.known_cost_usd, line.unpriced_tokens, line.cost_usd is None)
                        for line in history.cost_by(group, since=since, labels=having)
                    } == {
                        key: (
                            len({each["id"] for each in own}),
                            round(sum(each["cost"] or 0 for each in own), 9),
                            *(unpriced := sum(each["cost"] is None for each in own), bool(unpriced)),
                        )
                        for key, own in expected.items()
                    }

    @staticmethod
    def pay(history, rng, id):
        model, cost, when = rng.choice("mn"), rng.choice([0.1, 0.07, 0.003, None]), at(rng.randrange(4) * DAY)
        history.record_message(id, "assistant", "", model=model, input_tokens=1, cost_usd=cost, created_at=when)
        return {"id": id, "agent": f"a{int(id) % 3}", "model": model, "day": str(when.date()), "cost": cost}

    def test_bad_group_or_day(self, history):
        with pytest.raises(InvalidInput, match="Did you mean 'model'"):
            history.cost_by("models")
        with pytest.raises(InvalidInput, match="whole UTC days"):
            history.cost_by("day", since=T0)
