import random
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perdure_session as session
from perdure_session import History, ToolRequest

from .history_support import add_messages, at, found, ids, index_size, start


def marked(snippet):
    return [snippet.text[left:right] for left, right in snippet.matches]


class TestMatching:
    def test_terms_may_match_anywhere_in_one_session(self, history):
        start(history, "ticket-42", "refund my order", "it arrived broken", name="Support Desk")
        history.record_tool_call("ticket-42", "issue_credit", "some input", "some output")
        start(history, "other", "refund policy")
        assert found(history, "ticket-42 DESK issue_credit input output Refund\tbroken") == ["ticket-42"]
        assert found(history, "refund") == ["other", "ticket-42"]
        assert found(history, "broken policy") == []

    @pytest.mark.parametrize(
        ("text", "query", "shown"),
        [
            ("I like C++ a lot", "c++", "C"),
            ("see foo-bar here", "foo-bar", "foo-bar"),
            ('he said "hello"', 'hello "', "hello"),
            ("ba a a", "a-a", "a a"),
            (f"sum {'a1' * 64} ok", f"{'a1' * 64}-ok", f"{'a1' * 64} ok"),
            ("cats AND dogs", "AND", "AND"),
            ("near the words", "NEAR(the", "near the"),
            ("ПРИВЕТ мир", "привет", "ПРИВЕТ"),
            ("Große Straße", "STRASSE", "Straße"),
            ("un cafe\u0301 noir", "CAFÉ", "café"),
            ("un café noir", "cafe", "café"),
            ("明日は東京に行きます", "東京", "東京"),
            ("ﬁne ＡＢＣ", "abc", "ＡＢＣ"),
            ("यह किताब है", "किताब", "किताब"),
            ("내일 서울 간다", "서울", "서울"),
            ("ฉันชอบกินข้าว", "ข้าว", "ข้าว"),
            ("from Łódź today", "lodz", "Łódź"),
            ("in Đà Nẵng", "da-nang", "Đà Nẵng"),
            ("ένας καφές", "καφες", "καφές"),
            ("赤いﾊﾞｯｸﾞです", "バッグ", "ﾊﾞｯｸﾞ"),
            ("환불을 원해요", "환불", "환불"),
            ('{"note": "first\\nsecond \\u0141\\u00f3d\\u017a"}', "second-lodz", "second Łódź"),
            ("[saved] C:\\new", "new", "new"),
            ("die Rück\xaderstattung", "rückerstattung", "Rück\xaderstattung"),
            ("ශ්\u200dරී ලංකා", "ශ්රී", "ශ්\u200dරී"),
            ("می\u200cخواهم", "میخواهم", "می\u200cخواهم"),
            ("کتاب\u200cها", "کتاب", "کتاب"),
            ("one\u200btwo", "two", "two"),
            ("\u0643تاب\u064a", "\u06a9تاب\u06cc", "\u0643تاب\u064a"),
            ("رقم ١٢٣٤", "1234", "١٢٣٤"),
            ("ORD7788 is late", "7788", "7788"),
            ("🦀rust❤️it", "rust", "rust"),
        ],
    )
    def test_finds_and_marks(self, history, text, query, shown):
        start(history, "s", text)
        assert marked(history.search_sessions(query).snippets["s"][0]) == [shown]

    @pytest.mark.parametrize(
        "query",
        ["repo", "repo*", "sitory", "repository OR absent", "words:repository", "bar-foo", "京東", "क", "*", '"'],
    )
    def test_only_whole_words_and_no_syntax(self, history, query):
        start(history, "s", "repository foo-bar 東京 किताब")
        assert found(history, query) == []

    @pytest.mark.parametrize("query", [None, "", " \t\n"])
    def test_blank_is_no_filter(self, history, query):
        start(history, "s")
        assert found(history, query) == ["s"]

    def test_huge_queries(self, history):
        start(history, "s", "a b")
        assert found(history, "a-b-" * 20_000) == found(history, " ".join(map(str, range(20_000)))) == []
        assert (found(history, "x" * 100_000), found(history, "a " * 20_000)) == ([], ["s"])

    def test_no_query_can_raise_and_text_finds_itself(self, history):
        syntax = st.sampled_from([*"\"'*^:(){}-+,. \0\ud800\u0301", "AND", "OR", "NOT", "NEAR", "words", "a", "語"])

        @settings(derandomize=True, max_examples=100 if history.workspace else 25, deadline=None, database=None)
        @given(st.lists(syntax | st.text(max_size=4), max_size=12).map("".join))
        def check(text):
            id = f"s{history.list_sessions().total}"
            start(history, id, f"anchor {text}", thread_id=id)
            assert set(found(history, text, thread_id=id)) <= {id}
            page = history.search_sessions(f"anchor {text}", thread_id=id)
            assert marked(page.snippets[id][0])[0] == "anchor"

        check()


class TestFilters:
    @pytest.mark.parametrize("query", [None, "shared"])
    def test_each_is_exact_and_they_combine(self, history, query):
        start(history, "root", "shared")
        start(history, "s", "shared", agent="a", parent_session_id="root", thread_id="t", source_channel="web")
        start(history, "near", "shared", agent="ab", thread_id="tt", source_channel="WEB")
        for id, tool in [("s", "read"), ("s", "read"), ("near", "read_file")]:
            history.record_tool_call(id, tool)
        history.record_session_end("s", "failed")
        filters = {"agent_id": "a", "tool_name": "read", "source_channel": "web", "parent_session_id": "root"}
        filters |= {"status": "failed", "thread_id": "t"}
        assert found(history, query, **filters) == ["s"]
        for name, value in filters.items():
            page = history.search_sessions(query, **{name: value})
            assert (ids(page.sessions), page.total) == (["s"], 1)
            assert found(history, query, **filters | {name: "completed"}) == []

    def test_pages_like_a_listing(self, history):
        for id, second in [("b", 5), ("z", 1), ("a", 5), ("c", 5)]:
            start(history, id, "word", "word", started_at=at(second))
        page = history.search_sessions("word", limit=2, offset=1)
        assert (ids(page.sessions), list(page.snippets), page.total) == (["a", "b"], ["a", "b"], 4)

    def test_agrees_with_brute_force_on_rare_and_common_terms(self, history):
        rng = random.Random(1)
        odds = {"always": 1, "often": 0.6, "seldom": 0.02, "rare": 0.002}
        words = {f"s{n}": set() for n in range(1200)}
        with history.with_transaction():
            for n, id in enumerate(words):
                start(history, id, thread_id=f"t{n % 300}")
        said = []
        for id in rng.choices(list(words), k=3000):
            text = [word for word, chance in odds.items() if rng.random() < chance]
            said.append((id, " ".join(text)))
            words[id].update(text)
        add_messages(history, said)
        for query in [f"{one} {other}" for one in odds for other in odds]:
            terms, threads = set(query.split()), [list(words)[n::300] for n in range(300)]
            by_thread = [[id for id in turns if words[id] >= terms] for turns in threads]
            for turns, results in zip(threads, by_thread, strict=True):
                if not results and set().union(*map(words.get, turns)) >= terms:
                    results.append(next(id for id in reversed(turns) if words[id] & terms))
            expected = sorted(chain(*by_thread), key=lambda id: -int(id[1:]))
            page = history.search_sessions(query, status="running", limit=5)
            assert (ids(page.sessions), page.total) == (expected[:5], len(expected))
            assert found(history, query, thread_id="t7") == by_thread[7][::-1]

    def test_words_from_different_turns_find_their_thread_once(self, history):
        for id, text in [("1", "my parcel"), ("2", "it is late"), ("3", "a refund"), ("4", "thanks")]:
            start(history, id, text, thread_id="desk-9", labels={"tenant": "acme"})
        start(history, "other", "zebra", thread_id="desk-9", labels={"tenant": "zenith"})
        start(history, "alone", "parcel")
        page = history.search_sessions("parcel refund", order="relevance", labels={"tenant": "acme"})
        assert (ids(page.sessions), page.total) == (["3"], 1)
        assert {(each.session_id, *marked(each)) for each in page.snippets["3"]} == {("1", "parcel"), ("3", "refund")}
        assert found(history, "parcel zebra", labels={"tenant": "acme"}) == []
        assert found(history, "desk-9 late") == ["2"]

    def test_imported_sessions_are_listed_and_found_by_thread(self, history):
        own = start(history, "own", "beans", thread_id="garden")
        for id, thread in [("one", "garden"), ("two", "shed")]:
            history.import_session(own.model_copy(update={"id": id, "thread_id": thread}), [], details={"of": id})
        assert ids(history.list_sessions(imported=True).sessions) == ["two", "one"]
        assert ids(history.list_sessions(imported=False, limit=1).sessions) == ["own"]
        assert history.list_sessions(imported=True, thread_id="garden", limit=1).total == 1
        assert found(history, "garden", imported=True) == ["one"]
        history.import_session(own.model_copy(update={"id": "one", "thread_id": "attic"}), [])
        assert (found(history, "attic"), found(history, "garden")) == (["one"], ["own"])
        assert [history.get_import_details(id) for id in ("one", "own")] == [{"of": "one"}, {}]


class TestRanking:
    def test_snippets_put_more_and_rarer_terms_first(self, history):
        start(history, "s", *["an order"] * 10, "a refund", "refund this order")
        snippets = history.search_sessions("order refund").snippets["s"]
        assert [snippet.text for snippet in snippets] == ["refund this order", "a refund", "an order"]
        assert (marked(snippets[0]), snippets[0].source_id) == (["refund", "order"], 12)

    def test_snippets_name_their_source(self, history):
        start(history, "s", "grep it", name="Grep Bot")
        history.record_tool_call("s", "ls")
        history.record_tool_call("s", "grep")
        sources = {(snippet.source, snippet.source_id) for snippet in history.search_sessions("grep").snippets["s"]}
        assert sources == {("session", None), ("message", 1), ("tool_call", 2)}

    def test_a_hit_says_where_to_open_it_and_a_long_message_is_read_to_its_end(self, history):
        start(history, "before", "hello")
        start(history, "s", "hello", long := "Dear all, " * 4000 + "order ORD-7731")
        request = ToolRequest(id="c", name="pay", arguments="quince")
        asked = history.record_message("s", "assistant", "", tool_calls=[request])
        for arguments, message in [("quince", asked), ("damson", None)]:
            history.record_tool_call("s", "pay", arguments, message_id=message)
        [[hit], [call], [lone]] = (history.search_sessions(word).snippets["s"] for word in ("7731", "quince", "damson"))
        assert history.list_messages("s", offset=hit.offset)[0] == history.get_message("s", hit.message_id)
        assert history.get_message(hit.session_id, hit.message_id).content == long
        assert [(each.source, each.message_id, each.offset) for each in (call, lone)] == [
            ("tool_call", asked, 2),
            ("tool_call", None, 1),
        ]
        with pytest.raises(session.NotFound):
            history.get_message("before", hit.message_id)

    def test_matches_are_marked_in_a_text_as_it_was_given(self):
        text = '{"a": "cafe\u0301\\nnoir \\u0141\\u00f3d\\u017a cafes ﾊﾞｯｸﾞ"}'
        spans = session.find_matches("café noir lodz バッグ ッ", text)
        assert [text[start:end] for start, end in spans] == ["cafe\u0301", "noir", "\\u0141\\u00f3d\\u017a", "ﾊﾞｯｸﾞ"]

    def test_long_text_is_cut_around_the_match(self, history):
        start(history, "s", "naïve " * 100 + "<b>needle</b> " + "after " * 100)
        (snippet,) = history.search_sessions("needle").snippets["s"]
        assert snippet.text.startswith("…naïve") and snippet.text.endswith("after…") and len(snippet.text) < 210
        assert marked(snippet) == ["needle"]

    def test_order_by_relevance(self, history):
        start(history, "about", "refund", "refund again", "the refund")
        start(history, "mentions", "refund")
        assert found(history, "refund") == ["mentions", "about"]
        assert found(history, "refund", order="relevance") == ["about", "mentions"]


class TestSnippetSize:
    def test_text_past_the_limit_is_stored_but_not_indexed(self, history):
        assert history.fts_snippet_bytes() == session.DEFAULT_FTS_SNIPPET_BYTES
        history.set_fts_snippet_bytes(2000)
        text = "é" * 996 + "  inside outside"
        start(history, "s", text)
        assert (found(history, "inside"), found(history, "outside")) == (["s"], [])
        assert history.list_messages("s")[0].content == text

    def test_limit_never_splits_a_character(self, history):
        history.set_fts_snippet_bytes(8)
        start(history, "s", "東京都")
        assert (found(history, "東京"), found(history, "都")) == (["s"], [])

    def test_size_governs_later_indexing_until_a_reindex(self, history, place):
        with history.with_transaction():
            start(history, "early", "alpha omega")
            history.set_fts_snippet_bytes(5)
            start(history, "late", "alpha omega")
        history.record_tool_call("late", "a_long_tool_name")
        with History(place) as other:
            assert other.fts_snippet_bytes() == 5
        page = history.search_sessions("omega")
        assert (ids(page.sessions), marked(page.snippets["early"][0])) == (["early"], ["omega"])
        assert history.reindex_fts() == history.reindex_fts() == index_size(history) == 5
        assert (found(history, "omega"), found(history, "a_long_tool_name")) == ([], ["late"])
        history.set_fts_snippet_bytes(10**12)
        history.reindex_fts()
        assert found(history, "omega") == ["late", "early"]
