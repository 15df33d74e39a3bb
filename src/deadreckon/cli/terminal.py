"""Printing. Text from models and tools is never allowed to steer the terminal."""

import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LEFT_BY_JSON = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_results: TextIO | None = None


def clean(text: str) -> str:
    if text.replace("\n", "").isprintable():  # far quicker than the pattern
        return text
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def escaped_line(text: str) -> str:
    """Word for word, and unable to begin a line that reads as ours."""
    return clean(text).replace("\n", "\\n").replace("\t", "\\t")


def reserve_stdout() -> None:
    """From here on, whatever a user's tool prints goes to stderr, and stdout holds only our result."""
    global _results
    if _results is None:
        sys.stdout.flush()
        _results = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
        os.dup2(2, 1)


def results() -> TextIO:
    return _results or sys.stdout


def print_bytes(data: bytes) -> None:
    results().buffer.write(data)
    results().buffer.flush()


def json_line(value: object) -> bytes:
    import msgspec

    text = _LEFT_BY_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(value).decode())
    return text.encode() + b"\n"


def print_json(value: object) -> None:
    print_bytes(json_line(value))


def print_text(text: str) -> None:
    print_bytes(clean(text).encode(results().encoding, "backslashreplace") + b"\n")


def inform(text: str, end: str = "\n") -> None:
    """Progress, on stderr. A reader that has gone away must not end the task."""
    try:
        print(clean(text), end=end, file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def one_line(text: str, width: int) -> str:
    flat = clean(" ".join(text.split(None, width + 1)[: width + 1]))
    return flat if len(flat) <= width else flat[: width - 1] + "…"


def _column(cells: Sequence[object], width: int) -> list[str]:
    """Each distinct text is fitted once, since a table may have many thousands of rows."""
    texts = ["" if cell is None else str(cell) for cell in cells]
    fitted = {text: one_line(text, width) for text in set(texts)}
    widest = max(map(len, fitted.values()))
    return [fitted[text].ljust(widest) for text in texts]


def table(header: Sequence[str], rows: Sequence[Sequence[object]], width: int = 80) -> str:
    columns = [_column(cells, width) for cells in zip(header, *rows, strict=True)]
    return "\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True))))


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
