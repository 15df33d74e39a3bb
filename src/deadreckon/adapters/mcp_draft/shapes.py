"""What a tool's name and schemas suggest. A server may put anything in them, so every step checks what it gets."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from mcp import types

Schema = dict[str, Any]


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


LISTING = _set("list search find query lookup history")
READING = LISTING | _set("get read fetch show describe view count status head info inspect")
MAKING = _set("create add send post publish insert append submit schedule book charge pay upload open invite reply")
REMOVING = _set("delete remove cancel close recall retract refund archive revoke unpublish void drop")
SETTING = _set("set update put upsert replace mark assign enable disable write")
BULK = _set("many batch bulk multiple")
_CHANGING = MAKING | REMOVING | SETTING | _set("edit move rename run execute merge push start stop reset clear")
_NO_NOUNS = READING | _CHANGING | BULK | _set("a all and by for from in new of or the to with")
_MOST_REFERENCES = 8


def words(name: str) -> list[str]:
    """Of a name in any style, each in the singular."""
    parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    return [re.sub(r"(?<=\w\w)(?<![su])s$", "", re.sub(r"ies$", "y", part.lower())) for part in parts]


def is_plain(name: str) -> bool:
    """Whether it can stand in a path and in a placeholder."""
    return re.fullmatch(r"[\w-]+", name) is not None


class Field:
    """A place in a schema, past references and the choice of null."""

    def __init__(self, schema: object, root: Schema) -> None:
        self.root = root
        self.schema: Schema = schema if isinstance(schema, dict) else {}
        for _ in range(_MOST_REFERENCES):
            if (inner := self._inner()) is None:
                break
            self.schema = {name: each for name, each in self.schema.items() if name == "description"} | inner

    def _inner(self) -> Schema | None:
        if isinstance(reference := self.schema.get("$ref"), str):
            found: Any = self.root
            for step in reference.split("/")[1:]:
                found = found.get(step) if isinstance(found, dict) else None
            return found if isinstance(found, dict) else None
        choices = [each for each in self._list("anyOf") if isinstance(each, dict) and each.get("type") != "null"]
        return choices[0] if len(choices) == 1 else None

    def _list(self, keyword: str) -> list[Any]:
        return found if isinstance(found := self.schema.get(keyword), list) else []

    def is_a(self, kind: str) -> bool:
        return kind in (self.schema.get("type"), *self._list("type"))

    @property
    def is_scalar(self) -> bool:
        """Also if it has no type."""
        return not (self.is_a("array") or self.is_a("object") or self.is_a("boolean"))

    @property
    def description(self) -> str:
        return str(self.schema.get("description") or "")

    @property
    def choices(self) -> list[str]:
        return [each for each in self._list("enum") if isinstance(each, str)]

    @property
    def fields(self) -> dict[str, "Field"]:
        properties = self.schema.get("properties")
        named = properties.items() if isinstance(properties, dict) else ()
        return {name: Field(each, self.root) for name, each in named if is_plain(name)}

    @property
    def required(self) -> list[str]:
        return [name for name in self._list("required") if isinstance(name, str)]

    @property
    def item(self) -> "Field":
        return Field(self.schema.get("items"), self.root)

    def below(self) -> Iterator[tuple[str, "Field"]]:
        """Its fields and theirs, by path."""
        yield from (own := self.fields).items()
        yield from ((f"{name}.{inner}", each) for name, field in own.items() for inner, each in field.fields.items())


class Shape:
    def __init__(self, tool: types.Tool, prefix: set[str]) -> None:
        self.name, self.description = tool.name, tool.description or ""
        self.hints = tool.annotations or types.ToolAnnotations()
        self.input = Field(tool.input_schema, tool.input_schema)
        self.output = Field(tool.output_schema, tool.output_schema or {})
        self.arguments, self.words = self.input.fields, words(tool.name)
        self.nouns = set(self.words) - _NO_NOUNS - prefix
        named = (word for word in (*self.words, *words(self.description)[:1]) if word in READING | _CHANGING)
        self.verb = next(named, "")

    @property
    def says_it_reads(self) -> bool:
        return bool(self.hints.read_only_hint and not self.hints.destructive_hint)

    @property
    def sounds_like_a_change(self) -> bool:
        """`get_post` does not, and `get_or_create_post` does."""
        is_joined = not {"or", "and"}.isdisjoint(self.words) and not _CHANGING.isdisjoint(self.words)
        return is_joined or self.verb in _CHANGING - {"open"}

    @property
    def may_read(self) -> bool:
        is_denied = self.hints.read_only_hint is False or self.hints.destructive_hint
        return self.says_it_reads or (self.verb in READING and not (is_denied or self.sounds_like_a_change))


def of_tools(tools: Sequence[types.Tool]) -> list[Shape]:
    """A word that opens most names, as in `slack_post_message`, does not show which tools belong together."""
    openings = Counter(word for tool in tools for word in words(tool.name)[:1])
    prefix = {word for word, count in openings.items() if count > len(tools) / 2}
    return [Shape(tool, prefix) for tool in tools]
