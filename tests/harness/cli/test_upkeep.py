import shlex
from decimal import Decimal
from pathlib import Path

import apsw
from pydantic import BaseModel

from perdure.store import Store


class Order(BaseModel):
    total: Decimal


def test_check_reports_a_run_that_new_code_would_strand(shop):
    run_id = shop("run", "asks", "--json").json["id"]
    assert shop("check").status == shop("check", "--replay").status == 0
    app = Path("shop.py")
    app.write_text(
        app.read_text().replace("add_node(fn.__name__", "add_node('new'").replace("T, fn.__name__", "T, 'new'")
    )
    result = shop("check", "--json")
    assert (result.status, [problem["run_id"] for problem in result.json]) == (1, [run_id])
    assert "'asks'" in shop("check").out


def test_verify_finds_damage_that_a_backup_does_not_have(shop, cli):
    shop("run", "echo", '{"text": "precious"}', "--thread", "t")
    assert cli("backup", "copy", "--json").json == {"path": str(Path("copy").absolute())}
    assert cli("backup", "copy").is_refusal("exists already")
    database = apsw.Connection(".perdure/checkpoints.db")
    database.execute("UPDATE records SET body = CAST(replace(body, 'precious', 'precocious') AS BLOB)")
    database.close()
    damaged = cli("verify", "--json")
    assert (damaged.status, damaged.json[0]["thread"]) == (1, "t")
    assert cli("--workspace", "copy", "verify")[:2] == (0, "Nothing is damaged.\n")
    assert "precious" in cli("--workspace", "copy", "show", "t").out


def test_prune_and_delete(shop, cli):
    shop("run", "fan", "--thread", "t")
    shop("run", "asks", "--thread", "open")
    assert cli("prune").is_refusal("--older-than", "--keep-last")
    assert cli("prune", "--older-than", "30").is_refusal("30d")
    assert cli("prune", "--older-than", "1.5").is_refusal("1.5d")
    assert cli("prune", "--older-than", "30d", "--json").json == {"pruned": 0}
    assert cli("prune", "--keep-last", 2).out == "Pruned 4 checkpoints.\n"
    assert cli("delete", "open").is_refusal("open", status=1)
    assert cli("delete", "t", "--json").json == {"deleted": 1}
    assert [run["thread"] for run in cli("runs", "--json").json] == ["open"]


def test_store_put_get_and_delete(cli):
    version = cli("store", "put", "users/ada", "language", "en", "--ttl", "1h", "--json").json["version"]
    assert cli("store", "get", '["users", "ada"]', "language").out == "en\n"
    item = cli("store", "get", "users/ada", "language", "--json").json
    assert (item["namespace"], item["version"], bool(item["expires_at"])) == (["users", "ada"], version, True)
    assert cli("store", "put", "users/ada", "language", "fr", "--if-version", 0).is_refusal("version", status=1)
    assert cli("store", "put", "users/ada", "language", "{broken").is_refusal("not valid JSON")
    assert cli("store", "delete", "users/ada", "language", "--json").json == {"deleted": True}
    assert cli("store", "get", "users/ada", "language").is_refusal("no item")


def test_store_lists_and_searches_without_the_classes(cli):
    with Store(".perdure", types=[Order]) as store:
        store.put(("orders", "a/b"), "A 1", Order(total="19.99"))
        store.put(("orders", "c"), "A2", Order(total="5"))
        store.put(("other",), "x", 1)
    found = cli("store", "search", "orders", "--where", '{"total": {"$gt": 10}}', "--json").json
    assert [item["value"] for item in found] == [{"total": "19.99"}]
    page = cli("store", "list", "orders", "--limit", 1)
    assert '["orders", "a/b"]' in page.out
    rest = cli("store", "list", "orders", "--json", *shlex.split(page.err.partition("add ")[2]))
    assert [item["key"] for item in rest.json] == ["A2"]


def test_store_searches_by_meaning_with_the_embeddings_of_the_app(shop):
    shop("store", "put", "notes", "1", "soup")
    shop("store", "put", "notes", "2", "dog")
    assert shop("store", "search", "--query", "a dog").is_refusal("--app", "embeddings")
    with open("shop.py", "a") as app:
        app.write("from perdure.store import Embeddings\n")
        app.write("embeddings = Embeddings(lambda texts: [[1.0, float('dog' in text)] for text in texts])\n")
    assert [item["key"] for item in shop("store", "search", "--query", "a dog", "--json").json] == ["2", "1"]
