"""Spells out the lone surrogates in MCP's JSON, as in any receipt.

A server in JavaScript sends one whenever it cuts a string inside an emoji. The SDK's parser refuses the whole message,
which would leave unknown a call that was answered. So this comes before the parser: for stdio as a codec, which is the
only hook there, and for HTTP on each response.
"""

import codecs
import json
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import httpx2

ENCODING = "deadreckon_mcp_json"
ALTERED = "deadreckon/altered"

_ESCAPE = re.compile(rb"\\\\|\\u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2})|(\\u(?i:d[89a-f][\da-f]{2}))")
_IN_ESCAPES = b"\\u0123456789abcdefABCDEF"


def _spelled_out(data: bytes) -> bytes:
    return _ESCAPE.sub(lambda escape: b"\\" + escape[0] if escape[1] else escape[0], data)


def readable_request(message: bytes) -> bytes:
    """An agent's message, as the SDK can parse it. A call whose arguments had to change is marked, and never sent."""
    if (mended := _spelled_out(message)) == message:
        return message
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        sent, read = json.loads(message), json.loads(mended)
        if sent["method"] == "tools/call" and sent["params"]["arguments"] != read["params"]["arguments"]:
            read["params"][ALTERED] = True
            return json.dumps(read).encode() + b"\n"
    return mended


class _Mender:
    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, data: bytes, final: bool = False) -> bytes:
        """Holds back an end that may be inside an escape. No message ends so."""
        cut = len(data if final else data.rstrip(_IN_ESCAPES))
        if not cut and not final:
            self._held += data
            return b""
        whole, self._held = bytes(self._held) + data[:cut], bytearray(data[cut:])
        return _spelled_out(whole)


class _Decoder(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "strict") -> None:
        self._mender, self._utf8 = _Mender(), codecs.getincrementaldecoder("utf-8")(errors)

    def decode(self, input: Any, final: bool = False) -> str:
        return self._utf8.decode(self._mender.feed(bytes(input), final), final)


_UTF8 = codecs.lookup("utf-8")
codecs.register({ENCODING: codecs.CodecInfo(_UTF8.encode, _UTF8.decode, incrementaldecoder=_Decoder)}.get)


async def mend_response(response: httpx2.Response) -> None:
    chunks = response.aiter_bytes

    async def mended(chunk_size: int | None = None) -> AsyncGenerator[bytes]:
        mender = _Mender()
        async for chunk in chunks(chunk_size):
            yield mender.feed(chunk)
        yield mender.feed(b"", final=True)

    response.aiter_bytes = mended  # type: ignore[method-assign]
