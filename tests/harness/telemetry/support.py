from typing import NamedTuple


class Span(NamedTuple):
    """A span from the SDK or from the wire."""

    name: str
    trace: int
    id: int
    parent: int
    attributes: dict
    failed: bool
    start: int


def outline(spans):
    """Each span as the path to it, in order. A parent that was never sent raises KeyError."""
    by_id = {span.id: span for span in spans}
    assert len(by_id) == len(spans), "a span was sent twice"

    def path(span):
        return f"{path(by_id[span.parent])} > {span.name}" if span.parent else span.name

    return [path(span) for span in sorted(spans, key=lambda span: span.start)]


def named(spans, name):
    return [span for span in sorted(spans, key=lambda span: span.start) if span.name == name]


def statuses(spans, name):
    return [span.attributes["perdure.status"] for span in named(spans, name)]
