from pydantic import BaseModel

from perdure_checkpoint.codec.values import to_plain_json


class Upload(BaseModel):
    data: bytes


def test_a_models_bytes_that_are_not_text_are_shown_in_base_64():
    assert to_plain_json({"files": [Upload(data=b"\xff")]}) == {"files": [{"data": "_w=="}]}
