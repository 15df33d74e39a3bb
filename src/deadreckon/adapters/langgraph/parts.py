"""LangGraph's MessagePack as JSON, in which what was stored before is only named.

JSON, because secrets are masked in the log's text, and would slip through in an opaque encoding. An object with the
key "$" is one of these, and any other value stands for itself:

    {"$": "part", "v": NAME}                 a large value, kept once under the digest of its bytes
    {"$": "more", "v": [NAME, [ITEM, ...]]}  the list of that part, and further items
    {"$": "map", "v": PAIRS}   {"$": "ext", "v": [CODE, VALUE]}
    {"$": "bytes", "v": BASE64}   {"$": "float", "v": "nan"}
"""

import base64
import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from blake3 import blake3
from msgspec import Raw, msgpack

_PART_BYTES = 160
_NAME_BYTES = 16
# A map with more entries may be one that grows, so it is kept as a list.
_RECORD_ENTRIES = 24

_ARRAYS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_items = msgpack.Decoder(list[Raw]).decode
_entries = msgpack.Decoder(dict[Any, Raw]).decode


def _tagged(tag: str, value: Any) -> dict[str, Any]:
    return {"$": tag, "v": value}


class Packer:
    """Packs against the parts that are stored. `new` has those that must be stored with the result."""

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        """With no `stored`, the result stands alone."""
        self.new: dict[str, Any] = {}
        self._shares, self._known = stored is not None, ChainMap(self.new, stored or {})  # type: ignore[arg-type]

    def pack(self, data: bytes) -> Any:
        if not self._shares or len(data) < _PART_BYTES:
            return self._spell_out(data)
        if data[0] in _ARRAYS:
            return self._list([bytes(item) for item in _items(data)])
        if (name := blake3(data).hexdigest(_NAME_BYTES)) not in self._known:
            self.new[name] = self._spell_out(data)
        return _tagged("part", name)

    def _list(self, items: list[bytes]) -> Any:
        """Named by a running digest, so that the longest stored prefix is found in one pass."""
        running, base, shared, name = blake3(b"\xc1"), None, 0, ""  # no MessagePack value starts with that byte
        for count, item in enumerate(items, 1):
            if (name := running.update(item).hexdigest(_NAME_BYTES)) in self._known:
                base, shared = name, count
        if rest := [self.pack(item) for item in items[shared:]]:
            self.new[name] = _tagged("more", [base, rest]) if base else rest
        return _tagged("part", name)

    def _spell_out(self, data: bytes) -> Any:
        if data[0] in _ARRAYS:
            return [self.pack(bytes(item)) for item in _items(data)]
        if data[0] in _MAPS:
            entries = _entries(data)
            grows = self._shares and len(entries) > _RECORD_ENTRIES
            if grows or "$" in entries or not all(isinstance(key, str) for key in entries):
                return _tagged("map", self.pack(msgpack.encode(list(entries.items()))))
            return {key: self.pack(bytes(value)) for key, value in entries.items()}
        match value := msgpack.decode(data):
            case msgpack.Ext():
                return _tagged("ext", [value.code, self._spell_out(bytes(value.data))])
            case bytes():
                return _tagged("bytes", base64.b64encode(value).decode())
            case float() if not math.isfinite(value):
                return _tagged("float", str(value))
        return value


def unpack(packed: Any, parts: Mapping[str, Any]) -> bytes:
    """Each part is visited once for each place that it has in the result."""

    def hashable(key: Any) -> Any:
        return tuple(map(hashable, key)) if isinstance(key, list) else key

    def joined(node: Any) -> list[Any]:
        pieces = []
        while isinstance(node, dict):  # a loop, since a long thread is deeper than the stack
            base, rest = node["v"]
            pieces.append(rest)
            node = parts[base]
        return [plain(item) for piece in (node, *reversed(pieces)) for item in piece]

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(item) for item in node]
        if not isinstance(node, dict):
            return node
        match node.get("$"), node.get("v", ""):
            case "part", name:
                return plain(parts[name])
            case "more", _:
                return joined(node)
            case "map", pairs:
                return {hashable(key): value for key, value in plain(pairs)}
            case "ext", [code, value]:
                return msgpack.Ext(code, msgpack.encode(plain(value)))
            case "bytes", text:
                return base64.b64decode(text)
            case "float", text:
                return float(text)
        return {key: plain(value) for key, value in node.items()}

    return msgpack.encode(plain(packed))
