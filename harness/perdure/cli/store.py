"""`perdure store`: the key-value store, read as plain JSON so that none of the user's classes are needed."""

import shlex
from typing import Annotated, Any

import typer

from perdure_checkpoint.errors import InvalidInput, NotFound

from ..display import json_text, one_line
from .reading import Limit
from .settings import open_runtime, settings_of
from .terminal import AsJson, note, print_json, print_result, print_table
from .values import parse_namespace, parse_seconds, read_json_or_text, read_object

Namespace = Annotated[str, typer.Argument(metavar="NAMESPACE", help='Like users/ada, or ["users", "ada"].')]
Prefix = Annotated[str, typer.Argument(metavar="PREFIX", help="A namespace; by default, everything.")]
Key = Annotated[str, typer.Argument(metavar="KEY", help="The item's key.")]
IfVersion = Annotated[
    int | None, typer.Option("--if-version", metavar="N", min=0, help="Only at this version; 0 means no item.")
]
After = Annotated[
    tuple[str, str] | None, typer.Option("--after", metavar="NAMESPACE KEY", help="The next page: after this item.")
]

store = typer.Typer(no_args_is_help=True, help="Read and write the key-value store.")


@store.command("list")
def list_items(
    ctx: typer.Context, prefix: Prefix = "", limit: Limit = 50, after: After = None, as_json: AsJson = False
) -> None:
    """List the items under a prefix."""
    search(ctx, prefix, limit=limit, after=after, as_json=as_json)


@store.command()
def get(ctx: typer.Context, namespace: Namespace, key: Key, as_json: AsJson = False) -> None:
    """Print an item's value; with --json, the whole item."""
    with open_runtime(ctx) as rt:
        item = rt.store.item(parse_namespace(namespace), key, plain=True)
    if item is None:
        raise NotFound(f"There is no item {key!r} in {namespace!r}. `perdure store list` lists them.")
    print_result(as_json, item, item.value if isinstance(item.value, str) else json_text(item.value, indent=2))


@store.command()
def put(
    ctx: typer.Context,
    namespace: Namespace,
    key: Key,
    value: Annotated[str, typer.Argument(metavar="VALUE", help="JSON or text; @FILE; - for stdin.")],
    ttl: Annotated[str | None, typer.Option("--ttl", metavar="TIME", help="Expire after this: 90s, 30d.")] = None,
    if_version: IfVersion = None,
    as_json: AsJson = False,
) -> None:
    """Store a value."""
    parts, data = parse_namespace(namespace), read_json_or_text(value, "VALUE")
    seconds = None if ttl is None else parse_seconds(ttl, "--ttl")
    with open_runtime(ctx, create=True) as rt:
        version = rt.store.put(parts, key, data, ttl=seconds, if_version=if_version)
    print_result(as_json, {"version": version}, f"Stored as version {version}.")


@store.command()
def delete(
    ctx: typer.Context, namespace: Namespace, key: Key, if_version: IfVersion = None, as_json: AsJson = False
) -> None:
    """Delete an item."""
    with open_runtime(ctx) as rt:
        existed = rt.store.delete(parse_namespace(namespace), key, if_version=if_version)
    print_result(as_json, {"deleted": existed}, "Deleted." if existed else "There was no such item.")


@store.command()
def search(
    ctx: typer.Context,
    prefix: Prefix = "",
    where: Annotated[
        str | None, typer.Option("--where", metavar="JSON", help='Conditions on fields: {"total": {"$gt": 10}}.')
    ] = None,
    query: Annotated[
        str | None, typer.Option("--query", metavar="TEXT", help="Rank by meaning, with the app's `embeddings`.")
    ] = None,
    limit: Limit = 50,
    after: After = None,
    as_json: AsJson = False,
) -> None:
    """Find items by their fields, or by meaning."""
    conditions: Any = None if where is None else read_object(where, "--where")
    if query is not None and settings_of(ctx).app.embeddings is None:
        raise InvalidInput("--query needs an --app that defines `embeddings = Embeddings(your_function)`.")
    start = after and (parse_namespace(after[0]), after[1])
    with open_runtime(ctx, embeddings=query is not None) as rt:
        found = rt.store.search(
            parse_namespace(prefix), where=conditions, query=query, after=start, limit=limit + 1, plain=True
        )
    page = found[:limit]
    if as_json:
        print_json(page)
    elif page:
        rows = (
            [_path(item.namespace), item.key, str(item.version), one_line(json_text(item.value), 80)] for item in page
        )
        print_table(["namespace", "key", "version", "value"], rows)
    else:
        note("No items.")
    if len(found) > limit and query is None:
        note(f"There are more. For the next page, add --after {shlex.join([_path(page[-1].namespace), page[-1].key])}")


def _path(parts: tuple[str, ...]) -> str:
    """A namespace as it can be typed back in."""
    path = "/".join(parts)
    return path if path and not path.startswith("[") and parse_namespace(one_line(path)) == parts else json_text(parts)
