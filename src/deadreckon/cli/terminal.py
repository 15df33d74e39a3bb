"""Printing. Text from models and tools is never allowed to steer the terminal."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from deadreckon.schemas.wording import clean, one_line

_LEFT_BY_JSON = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_results: TextIO | None = None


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


def print_result(value: object, text: str, as_json: bool) -> None:
    print_json(value) if as_json else print_text(text)


def inform(text: str, end: str = "\n") -> None:
    """Progress, on stderr. A reader that has gone away must not end the task."""
    try:
        print(clean(text), end=end, file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _column(cells: Sequence[object], width: int) -> list[str]:
    """Each distinct text is fitted once, since a table may have many thousands of rows."""
    texts = ["" if cell is None else str(cell) for cell in cells]
    fitted = {text: one_line(text, width) for text in set(texts)}
    widest = max(map(len, fitted.values()))
    return [fitted[text].ljust(widest) for text in texts]


def table(header: Sequence[str], rows: Sequence[Sequence[object]], width: int = 80) -> str:
    columns = [_column(cells, width) for cells in zip(header, *rows, strict=True)]
    return "\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True))))


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, float], None]]:
    """Gives a function to call with how much is done, and of how much. It draws only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # With no thread of its own, since `simulate` forks.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bars:
        bar = bars.add_task(title, total=None)
        yield lambda done, total: bars.update(bar, completed=done, total=total or None, refresh=True)
