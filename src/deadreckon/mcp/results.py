"""What a server's result comes to, for a model and for the ledger."""

from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from mcp import MCPError, types
from pydantic import ValidationError

from deadreckon.mcp.rounds import Unfinished
from deadreckon.projections.decide import error_meanings
from deadreckon.projections.decide.attempts import Illustrated
from deadreckon.projections.decide.error_meanings import Reply, parsed
from deadreckon.schemas.values import Payload


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[link to {block.name}: {block.uri}]"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _left_out(f"{blob.uri}, {blob.mime_type or 'binary'}", blob.blob)
        case types.ImageContent() | types.AudioContent():
            return _left_out(block.mime_type, block.data)
    return f"[{block.type}, not shown]"


def _left_out(what: str, base64: str) -> str:
    return f"[{what}, {len(base64.rstrip('=')) * 3 // 4} bytes, not shown]"


def text_of(result: types.CallToolResult) -> str:
    return "\n".join(map(_block_text, result.content))


def data_of(result: types.CallToolResult) -> Any:
    """The structured result; else the text, as JSON if it is an object or a list."""
    return parsed(text_of(result)) if result.structured_content is None else result.structured_content


def reply_of(result: types.CallToolResult) -> Reply:
    """For a contract's rules."""
    text, data = text_of(result), data_of(result)
    if isinstance(data, str):
        data = error_meanings.data_in(data)
    return Reply(text or (Payload(data).text if data else ""), data)


def is_answer(error: MCPError) -> bool:
    """Otherwise our own side made it up, for want of one."""
    return not isinstance(error, Unfinished) and error.code not in (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT)


def reply_of_error(error: MCPError) -> Reply:
    return Reply(error.message, {"code": error.code, "message": error.message, "data": error.data})


def _image_in(block: types.ContentBlock) -> bytes | None:
    resource = block.resource if isinstance(block, types.EmbeddedResource) else None
    if isinstance(block, types.ImageContent):
        encoded = block.data
    elif isinstance(resource, types.BlobResourceContents) and (resource.mime_type or "").startswith("image/"):
        encoded = resource.blob
    else:
        return None
    try:
        return b64decode(encoded + "==")  # some servers leave the padding out
    except ValueError:
        return b""  # reported as a damaged image


def receipt_of(result: types.CallToolResult) -> Any:
    """The receipt, with the result's images if it has any. Each has a caption in its place."""
    images = {at: data for at, block in enumerate(result.content) if (data := _image_in(block)) is not None}

    def receipt(captions: Sequence[str]) -> Any:
        texts = list(map(_block_text, result.content))
        for at, caption in zip(images, captions, strict=True):
            block = result.content[at]
            texts[at] = f"[{block.resource.uri}]\n{caption}" if isinstance(block, types.EmbeddedResource) else caption
        return _receipt(result.structured_content, texts)

    return Illustrated(tuple(images.values()), receipt) if images else receipt(())


def _receipt(data: Any, texts: list[str]) -> Any:
    """Text as it is. A structured result, with whatever else the server said beside it."""
    if data is None:
        return "\n".join(texts)
    # Servers repeat a structured result as text, and Python's wrap a bare value in {"result": ...}.
    bare = data.get("result", data) if isinstance(data, dict) else data
    copies = [data, bare, *(bare if isinstance(bare, list) else ())]
    copies += [msgspec.json.encode(each).decode() for each in copies if isinstance(each, int | float)]
    rest = [text for text in texts if text not in copies and parsed(text) not in copies]
    if not rest:
        return data
    return (data if isinstance(data, dict) and "_text" not in data else {"result": data}) | {"_text": "\n".join(rest)}


def is_result(receipt: object) -> bool:
    """A lookup's receipts, and a person's, are plain data even among verbatim ones, and may have a "content" too."""
    with suppress(ValidationError):
        return isinstance(receipt, dict) and "content" in receipt and bool(types.CallToolResult.model_validate(receipt))
    return False


def data_in(receipt: Any, verbatim: bool) -> Any:
    """What "{receipt.X}" reads."""
    if verbatim and is_result(receipt):
        return data_of(types.CallToolResult.model_validate(receipt))
    return parsed(receipt) if isinstance(receipt, str) else receipt
