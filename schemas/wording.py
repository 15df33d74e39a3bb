"""Phrases that messages share. It imports nothing, so that `--help` stays quick."""

import json
import re
from collections.abc import Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def counted(number: int, thing: str, things: str = "") -> str:
    return f"{number} {thing if number == 1 else things or thing + 's'}"


def some_of(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def noted(words: str, note: str | None) -> str:
    return f"{words}: {note}" if note else words


def dollars(amount: float) -> str:
    return f"${amount:.2f}" if amount >= 1 else f"${amount:.4f}"


def clean(text: str) -> str:
    """With nothing that could steer a terminal."""
    if text.replace("\n", "").isprintable():  # far quicker than the pattern
        return text
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def escaped_line(text: str) -> str:
    """Word for word, and unable to begin a line that reads as ours."""
    return clean(text).replace("\n", "\\n").replace("\t", "\\t")


def one_line(text: str, width: int) -> str:
    flat = clean(" ".join(text.split(None, width + 1)[: width + 1]))
    return flat if len(flat) <= width else flat[: width - 1] + "…"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def call_line(name: str, arguments: dict[str, Any]) -> str:
    """What stands for a program's task in place of a prompt."""
    listed = ", ".join(f"{key}={json.dumps(arguments[key], ensure_ascii=False)}" for key in sorted(arguments))
    return f"{name}({listed[:500]}{'…' if listed[500:] else ''})"
