"""Puts a model's text into a file's bytes, keeping the file's encoding, byte order mark and line endings."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice

from deadreckon.tools.definition import Rejected

_ENDING = re.compile(rb"(\r?\n)")
_ANY_ENDING = re.compile(rb"(\r\n|\r|\n)")
# How read_file shows a byte that is not UTF-8.
_ESCAPE = re.compile(rb"\\x[89a-f][0-9a-f]")
_COUNTED_PLACES = 100


def edited(data: bytes, old: bytes, new: bytes) -> bytes:
    """`data` with `new` in the one place where `old` stands. Any line ending in `old` matches any in the file."""
    _require_text(data, "Change it with the shell.")
    mark = BOM_UTF8 if data.startswith(BOM_UTF8) else b""
    data, old, new = (each.removeprefix(mark) for each in (data, old, new))
    ending, is_utf8 = _ending_in(data), _is_utf8(data)
    if not is_utf8 and not (new.isascii() and set(_ESCAPE.findall(new)) <= set(_ESCAPE.findall(old))):
        raise Rejected(
            "the file is not UTF-8, so `new` may hold only ASCII and the \\xNN escapes that `old` has. "
            "For other characters, use the shell: convert the file, or the new text, with iconv."
        )
    flat = ending.sub(b"\n", data)
    if old.endswith(b"\r") and ending.sub(b"\n", old) not in flat:  # it stops in the middle of a CRLF
        old, new = old + b"\n", new.removesuffix(b"\r") + b"\n"
    wanted = ending.sub(b"\n", old)
    at, found = _only_place(flat, {wanted} if is_utf8 else {wanted, _unescaped(wanted)})
    if found != wanted:
        new = _unescaped(new)
    start, end = (_unflattened(data, flat, position, ending) for position in (at, at + len(found)))
    if ending is _ENDING and ending.match(data, end):
        new = new.removesuffix(b"\r")
    if nearby := ending.search(data, start) or ending.search(data, max(0, data.rfind(b"\n") - 1)):
        new = _with_endings_of(data[start:end], new, ending, nearby[0])
    if new == data[start:end]:
        raise Rejected("that changes nothing. The file keeps its line endings; to convert them, use the shell.")
    return mark + data[:start] + new + data[end:]


def rewritten(data: bytes, content: bytes) -> bytes:
    """`content` in the form of `data`, which it replaces."""
    _require_text(data, "Change it with the shell, or delete it first.")
    if not _is_utf8(data) and (not content.isascii() or _ESCAPE.search(content)):
        raise Rejected(
            "the file is not UTF-8, and this would garble its characters outside ASCII. "
            "Use edit_file, or first convert the file with iconv or delete it."
        )
    mark = BOM_UTF8 if content and data.startswith(BOM_UTF8) else b""
    data, content, ending = data.removeprefix(mark), content.removeprefix(mark), _ending_in(data)
    # A model leaves CRs out by habit, but adds them to a file that has none only on purpose.
    if b"\r" in data and (first := ending.search(data)):
        content = _with_endings_of(data, content, ending, first[0])
    return mark + content


def _require_text(data: bytes, remedy: str) -> None:
    if b"\0" in data or data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise Rejected(f"the file is binary or UTF-16, and UTF-8 text would corrupt it. {remedy}")


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _unescaped(text: bytes) -> bytes:
    return _ESCAPE.sub(lambda escape: bytes([int(escape[0][2:], 16)]), text)


def _ending_in(data: bytes) -> re.Pattern[bytes]:
    """A CR by itself ends a line only in a file that has no LF."""
    return _ENDING if b"\n" in data else _ANY_ENDING


def _places(flat: bytes, text: bytes) -> Iterator[int]:
    """Those that overlap too, which `count` misses."""
    at = -1
    while text and (at := flat.find(text, at + 1)) >= 0:
        yield at


def _only_place(flat: bytes, readings: set[bytes]) -> tuple[int, bytes]:
    places = list(islice(((at, text) for text in readings for at in _places(flat, text)), _COUNTED_PLACES))
    if not places:
        raise Rejected("`old` is not in the file. Read the file, and copy the text exactly.")
    if len(places) > 1:
        count = f"{len(places)} or more" if len(places) == _COUNTED_PLACES else len(places)
        raise Rejected(f"`old` stands in {count} places. Add lines around it until it stands in one.")
    return places[0]


def _unflattened(data: bytes, flat: bytes, position: int, ending: re.Pattern[bytes]) -> int:
    """Where a position in `flat`, whose lines all end in LF, is in `data`."""
    return position + sum(len(each[0]) - 1 for each in islice(ending.finditer(data), flat.count(b"\n", 0, position)))


def _with_endings_of(before: bytes, text: bytes, ending: re.Pattern[bytes], usual: bytes) -> bytes:
    """A line that `before` has too keeps its ending. A new one ends like the line above it, or else as usual."""
    old, parts = ending.split(before), ending.split(text)  # lines, with their endings between them
    if set(old[1::2]) <= {usual}:
        return usual.join(parts[::2])
    shorter = min(len(old), len(parts)) // 2
    same_start = next((i for i in range(shorter) if old[2 * i] != parts[2 * i]), shorter)
    same_end = next((i for i in range(shorter - same_start) if old[-3 - 2 * i] != parts[-3 - 2 * i]), None)
    tail = 2 * (shorter - same_start if same_end is None else same_end) + 1
    # The common end is paired from behind, so that a repeated line does not take its twin's ending.
    parts[-tail:-1] = old[-tail:-1]
    endings: defaultdict[bytes, deque[bytes]] = defaultdict(deque)
    for i in range(0, len(old) - tail, 2):
        endings[old[i]].append(old[i + 1])
    for i in range(0, len(parts) - tail, 2):
        usual = parts[i + 1] = endings[parts[i]].popleft() if endings[parts[i]] else usual
    return b"".join(parts)
