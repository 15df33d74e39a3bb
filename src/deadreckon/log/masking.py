"""Replaces the values of secrets with their names, in whatever is about to be recorded."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from deadreckon.config import notify
from deadreckon.config.settings import Settings
from deadreckon.errors import UsageError
from deadreckon.schemas import limits
from deadreckon.schemas.values import Payload

T = TypeVar("T")

_ALWAYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_COLLECTOR_LOGINS = "OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"
# Shorter ones are placeholders for local servers, such as "not-needed".
_REAL_KEY_CHARS = 16
# Names, ids and hashes are left alone: other events refer to them.
_PROSE = frozenset(
    {"reason", "note", "error", "evidence", "command", "details", "changed", "left_out", "skipped", "unstable"}
)
_LABEL = re.compile(rb"\[secret ([^\s\]]{1,128})\]")


def _spellings(value: str) -> set[str]:
    return {value, json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1], quote(value, safe="")}


class Mask:
    def __init__(self, secrets: Mapping[str, str] = {}) -> None:
        self._labels: dict[bytes, bytes] = {}
        self._pattern: re.Pattern[bytes] | None = None
        self._add(secrets)

    def _add(self, secrets: Mapping[str, str]) -> None:
        self._labels = {
            spelling.encode(errors="surrogatepass"): f"[secret {name}]".encode()
            for name, value in secrets.items()
            for spelling in _spellings(value)
        } | self._labels
        longest_first = sorted(self._labels, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first))) if self._labels else None

    def learn_logins(self, text: str) -> None:
        """From now on, also mask the logins in these addresses. A name alone counts if it is as long as a key."""
        for login in re.findall(r"(?i)\bhttps?://([^\s/]+)@", text):
            if len(login) >= (limits.SHORTEST_SECRET_CHARS if ":" in login else _REAL_KEY_CHARS):
                self._add({"GIT_LOGIN": login})

    @classmethod
    def of(cls, settings: Settings, environ: Mapping[str, str]) -> "Mask":
        ours = {name: environ.get(name, "") for name in (*_ALWAYS, *_COLLECTOR_LOGINS)}
        ours["DEADRECKON_TOKEN"] = settings.token or ""
        secrets = {name: value for name, value in ours.items() if len(value) >= _REAL_KEY_CHARS}
        urls = enumerate(settings.notify.urls, 1)
        secrets |= {f"NOTIFY_URL_{number}": url for number, url in urls if notify.may_hold_key(url)}
        for name in settings.secrets:
            if 0 < len(value := environ.get(name, "").strip()) < limits.SHORTEST_SECRET_CHARS:
                raise UsageError(
                    f"the secret {name} has fewer than {limits.SHORTEST_SECRET_CHARS} characters, and masking it "
                    "would garble other text. Use a longer value, or take it off the list of secrets."
                )
            secrets |= {name: value} if value else {}
        return cls({name: value.encode(errors="replace").decode() for name, value in secrets.items()})

    def refuse_in_call(self, name: str, tool: str, arguments: object) -> None:
        if self.finds_in((name, arguments)):
            raise UsageError(f"the call {tool} holds a secret, which would be masked. Have the tool read it itself.")

    def finds_in(self, value: object) -> bool:
        return self._pattern is not None and self._pattern.search(msgspec.json.encode(value)) is not None

    def label_in(self, data: bytes) -> str | None:
        return next((label.decode() for label in self._labels.values() if label in data), None)

    def put_back(self, text: bytes, original: bytes) -> bytes:
        """`text` with each mask replaced by what it hid in `original`. Raises LookupError if that is not one text."""
        hidden = set(self._pattern.findall(original)) if self._pattern else set()

        def meant(match: re.Match[bytes]) -> bytes:
            label = match[0]
            texts = {secret for secret in hidden if self._labels[secret] == label}
            texts |= {label} if label in original else set()
            # An earlier process may have known a secret that this one does not.
            is_mask = label in self._labels.values() or (match[1].isupper() and bool(original))
            if len(texts) > 1 or (is_mask and not texts):
                raise LookupError(label.decode(errors="replace"))
            return texts.pop() if texts else label

        return _LABEL.sub(meant, text)

    def value(self, value: Any) -> Any:
        """`value` is JSON or bytes."""
        if self._pattern is None:
            return value
        if isinstance(value, bytes):
            return self._pattern.sub(lambda match: self._labels[match[0]], value)
        if isinstance(value, str):
            return self.value(value.encode(errors="surrogatepass")).decode(errors="surrogatepass")
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return type(value)(map(self.value, value)) if type(value) in (list, tuple) else value

    def body(self, body: T) -> T:
        """An event with its payloads and its prose masked."""
        return self._within("", body) if self.finds_in(body) else body

    def _within(self, name: str, part: Any) -> Any:
        if isinstance(part, Payload):
            return Payload(self.value(part.value), part.blob)
        if isinstance(part, Struct):
            fields = {field: self._within(field, getattr(part, field)) for field in part.__struct_fields__}
            return msgspec.structs.replace(part, **fields)
        if isinstance(part, tuple):
            return tuple(map(partial(self._within, name), part))
        return self.value(part) if name in _PROSE else part
