"""`perdure draw`: a graph as Mermaid or DOT. Nodes get made-up ids, so a name is only ever a label."""

import re
from typing import Annotated

import typer

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.definition import END, START, Shape

from ..display import safe, shape_json
from .internals import shape_of
from .running import GraphName
from .settings import settings_of
from .terminal import AsJson, print_result

_ENDS = {START: "START", END: "END"}


def draw(
    ctx: typer.Context,
    name: GraphName,
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="mermaid or dot.")] = "mermaid",
    as_json: AsJson = False,
) -> None:
    """Print a graph as a diagram. Dashed edges are chosen at run time."""
    writer = {"mermaid": mermaid, "dot": dot}.get(form.lower())
    if writer is None:
        raise InvalidInput(f"--format is mermaid or dot, not {form!r:.60}.")
    shape = shape_of(settings_of(ctx).app.graph(name))
    print_result(as_json, shape_json(shape), writer(shape))


def mermaid(shape: Shape) -> str:
    ids, edges = _layout(shape)
    lines = [
        f'{id}(["{_ENDS[node]}"])' if node in _ENDS else f'{id}["{_mermaid_text(node)}"]' for node, id in ids.items()
    ]
    lines += [f"{source} {'-.->' if chosen else '-->'} {target}" for source, target, chosen in edges]
    return "\n    ".join(["flowchart TD", *lines])


def dot(shape: Shape) -> str:
    ids, edges = _layout(shape)
    lines = ["node [shape=box, style=rounded];"]
    lines += [
        f'{id} [label="{_ENDS[node]}", shape=oval];' if node in _ENDS else f'{id} [label="{_dot_text(node)}"];'
        for node, id in ids.items()
    ]
    lines += [f"{source} -> {target}{' [style=dashed]' if chosen else ''};" for source, target, chosen in edges]
    return "\n    ".join([f'digraph "{_dot_text(shape.name)}" {{', *lines]) + "\n}"


def _layout(shape: Shape) -> tuple[dict[str, str], list[tuple[str, str, bool]]]:
    """Each node's id, and the edges between ids."""
    nodes, edges = shape.outline()
    ids = {node: f"n{index}" for index, node in enumerate(nodes)}
    return ids, [(ids[source], ids[target], chosen) for source, target, chosen in edges]


def _mermaid_text(name: str) -> str:
    """Mermaid reads HTML and Markdown even inside quotes, so all punctuation that could matter becomes an entity."""
    return re.sub(r"[^\w ]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", safe(name))


def _dot_text(name: str) -> str:
    return safe(name).translate(str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"}))
