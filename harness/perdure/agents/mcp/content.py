"""An MCP tool's result as text and pictures."""

import json
from contextlib import suppress
from typing import Any

from mcp import types

from ..conversation import Image


def parts_in(result: types.CallToolResult) -> list[str | Image]:
    """The result's blocks in order, and then its structured content, unless the text already says the same."""
    parts = [_part(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _is_repeated(structured, [part for part in parts if isinstance(part, str)]):
        parts.append(json.dumps(structured, ensure_ascii=False))
    return parts


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ImageContent():
            return _picture(block.mime_type, block.data)
        case types.EmbeddedResource(resource=types.BlobResourceContents(mime_type=kind, blob=data, uri=uri)):
            return _picture(kind, data) if kind and kind.startswith("image/") else f"[binary data at {uri}, not shown]"
        case types.ResourceLink():
            return f"[{block.name}]({block.uri}) {block.description or ''}".rstrip()
    return f"[{getattr(block, 'mime_type', block.type)} data, not shown]"


def _picture(media_type: str, data: str) -> Image:
    """Some servers send a whole `data:` URL, and some break their base 64 into lines."""
    return Image(url=data if data.startswith("data:") else f"data:{media_type};base64,{''.join(data.split())}")


def _is_repeated(structured: Any, texts: list[str]) -> bool:
    """The SDKs put a value that is no object under one key, and give each item of a list a text of its own."""
    is_wrapped = isinstance(structured, dict) and list(structured) in (["result"], ["content"])
    values = [structured, *structured.values()] if is_wrapped else [structured]
    if any(_says(text, value) for text in texts for value in values):
        return True
    items = values[-1]
    return isinstance(items, list) and 0 < len(items) == len(texts) and all(map(_says, texts, items))


def _says(text: str, value: Any) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(text == value or json.loads(text) == value)
    return False
