"""One outline, written for a terminal or as Markdown. Whatever it holds stays text, on the line that it was given."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from deadreckon.schemas.wording import escaped_line

Form = Literal["text", "markdown"]

# Inline syntax, what GitHub would turn into a link or a formula, and what would open a block.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]", re.IGNORECASE)
_NUMBERED = re.compile(r"^(\d+)([.)])")


class Line(NamedTuple):
    text: str = ""
    code: str = ""
    """Follows the text, word for word."""


class Bullet(NamedTuple):
    title: str
    lines: Sequence[Line] = ()
    events: Sequence[int] = ()


class Section(NamedTuple):
    title: str
    entries: Sequence[Bullet]
    otherwise: str = ""


class Document(NamedTuple):
    title: str
    lines: Sequence[str]
    sections: Sequence[Section]


def _evidence(events: Sequence[int], most: int = 12) -> str:
    more = f" and {len(events) - most} more" if len(events) > most else ""
    return f" (event{'s' if events[1:] else ''} {', '.join(map(str, events[:most]))}{more})" if events else ""


def _text(document: Document) -> Iterator[str]:
    yield from map(escaped_line, (document.title, *document.lines))
    for section in document.sections:
        yield f"\n{section.title}"
        for entry in section.entries or [Bullet(section.otherwise)]:
            yield f"  {escaped_line(entry.title)}{_evidence(entry.events)}"
            yield from (f"      {escaped_line(' '.join(filter(None, line)))}" for line in entry.lines)


def _inert(text: str) -> str:
    return _NUMBERED.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", escaped_line(text).strip()))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if text[0] in "` " or text[-1] in "` " else ""
    return f"{fence}{gap}{escaped_line(text)}{gap}{fence}"


def _markdown(document: Document) -> Iterator[str]:
    yield f"# {_inert(document.title)}"
    yield from (f"\n{_inert(line)}" for line in document.lines)
    for section in document.sections:
        yield f"\n## {section.title}\n"
        if not section.entries:
            yield _inert(section.otherwise)
        for entry in section.entries:
            yield f"- {_inert(entry.title)}{_evidence(entry.events)}"
            for line in entry.lines:
                yield "  - " + " ".join(filter(None, (_inert(line.text), line.code and _code(line.code))))


def render(document: Document, form: Form) -> str:
    return "\n".join(_markdown(document) if form == "markdown" else _text(document))
