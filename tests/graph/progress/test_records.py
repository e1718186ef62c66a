import re
from pathlib import Path
from typing import get_args

import pytest

from perdure_checkpoint.codec.payloads import to_payload
from perdure_checkpoint.storage.rows import CANCELLED
from perdure_graph.progress import records


def test_the_record_that_the_database_writes_for_a_cancel_is_a_status():
    assert to_payload(records.Status("cancelled")) == CANCELLED


def test_every_kind_of_record_is_in_the_union_and_in_the_manual():
    kinds = {cls for cls in vars(records).values() if isinstance(cls, type) and hasattr(cls, "__struct_config__")}
    kinds = {cls for cls in kinds if cls.__struct_config__.tag_field == "k"} - {records._Record, records.OfCall}
    assert kinds == set(get_args(records.Record))
    page = (Path(__file__).parents[3] / "docs" / "formats.md").read_text()
    listed = {name for cell in re.findall(r"^\| (`[^|]*) \|", page, re.M) for name in re.findall(r"`(\w+)`", cell)}
    assert {cls.__name__.lower() for cls in kinds} <= listed


def test_a_record_of_format_1_with_a_number_that_json_lacks_is_read():
    record = records.decode(b'{"k":"spend","task":2,"model":null,"usage":{"cost_usd":Infinity}}', "t")
    assert record == records.Spend(None, {"cost_usd": float("inf")}, task=2)


@pytest.mark.parametrize("body", [b"", b"[]", b'{"k":"unheard of"}', b'{"k":"due"}', b'{"k":"due","task":"2"}'])
def test_what_is_no_record_is_refused(body):
    with pytest.raises(ValueError):
        records.decode(body, "t")
