"""Verifies an audit bundle from its bytes alone. It raises nothing but `NotABundle`."""

import codecs
import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, takewhile
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from msgspec import Struct
from msgspec.structs import replace

from deadreckon.projections.audit import ties
from deadreckon.projections.audit.examination import Problem, Replay, Tampering
from deadreckon.projections.decide import status
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import traffic
from deadreckon.schemas import bundle, envelope, limits
from deadreckon.schemas.bundle import Attestation, Header, Listed, Part, Signed
from deadreckon.schemas.values import Status, shorten

T = TypeVar("T")

ReadLine = Callable[[int], bytes]
"""A binary file's `readline`."""

_BAD_LINES = 1000
_REPORTED = 100


class NotABundle(ValueError):
    """The bytes are not a bundle that this release reads, or are past a limit."""


class Action(Struct, frozen=True):
    id: str
    tool: str
    state: str
    attempts: int
    external: bool
    approver: str | None
    owner: str | None
    parent: str | None = None
    request: traffic.Request | None = None
    cut_off: bool = False
    partly: bool = False
    """It has ended, and only a part of it happened."""


class Verdict(Struct, frozen=True):
    ok: bool
    task: str
    key: str
    key_checked: bool
    signer: str
    exported: datetime
    exported_by: str
    problems: list[Problem]
    notes: list[str] = []
    events: int | None = None
    """This and what follows are given only if the bundle is as it was signed."""
    head: str | None = None
    values: int | None = None
    status: Status | None = None
    operations: list[Action] = []
    parent: str | None = None
    descendants: list["Verdict"] = []
    """Each before its own children. Their problems and notes are among this one's too."""


def verify(readline: ReadLine, trusted: Collection[str] = ()) -> Verdict:
    """With no trusted key, the bundle is checked against the one that it names."""
    opening = readline(len(bundle.FIRST_LINE) + 32).removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
    if opening not in (bundle.FIRST_LINE, bundle.TREE_LINE):
        name, _, version = opening.partition(b" ")
        if bundle.FIRST_LINE.startswith(name + b" ") and version.isdigit():
            raise NotABundle(
                f"it has format {int(version)}, and this release reads up to {bundle.TREE_VERSION}. Upgrade"
            )
        raise NotABundle(f"it does not begin with {bundle.FIRST_LINE.decode()!r}. If it is compressed, unpack it")
    lines = enumerate(_lines(readline), 2)
    if opening == bundle.FIRST_LINE:
        return _of_tree([_of_task(lines, trusted)])
    if not _begins_bundle(next(lines, (2, b""))[1]):
        raise NotABundle("its second line does not begin a task's bundle. Get a new copy")
    return _of_tree(list(_each_task(lines, trusted)))


def _begins_bundle(line: bytes) -> bool:
    return line.rstrip(b"\r\n") == bundle.FIRST_LINE


def _each_task(lines: Iterator[tuple[int, bytes]], trusted: Collection[str]) -> Iterator[tuple[Verdict, ties.Place]]:
    for count, first in enumerate(lines):
        if count > limits.BUNDLE_TASKS:
            raise NotABundle(f"it is past the limit of {limits.BUNDLE_TASKS} tasks below its first")
        own = takewhile(lambda numbered: not _begins_bundle(numbered[1]), chain([first], lines))
        yield _of_task(own, trusted)
        deque(own, 0)  # what is left of one that has another's key


def _of_tree(checked: list[tuple[Verdict, ties.Place]]) -> Verdict:
    if not checked:
        raise NotABundle("it ends before its first header. Get a new copy")
    root, *below = (verdict for verdict, _ in checked)
    problems, notes = ties.check([place for _, place in checked])
    problems += [replace(p, text=f"{each.task}: {p.text}", task=each.task) for each in below for p in each.problems]
    notes += [f"{each.task}: {note}" for each in below for note in each.notes]
    if root.parent is not None:
        notes.insert(0, f"it is a child of {root.parent}, whose bundle has the operation that started it")
    problems, notes = [*root.problems, *problems[:_REPORTED]], [*root.notes, *_cut(notes)]
    return replace(root, ok=not problems, problems=problems, notes=notes, descendants=below)


def _cut(notes: list[str]) -> list[str]:
    if len(notes) > _REPORTED:
        notes = [*notes[: _REPORTED - 1], f"{len(notes) - _REPORTED} more notes are left out", notes[-1]]
    return [*map(shorten, notes)]


def _of_task(lines: Iterator[tuple[int, bytes]], trusted: Collection[str]) -> tuple[Verdict, ties.Place]:
    number, line = next(lines, (2, b""))
    first = bundle.parse_line(line.rstrip(b"\r\n"))
    if not isinstance(first, Signed) or first.kind != "header" or (header := _decode(first, Header)) is None:
        raise NotABundle(
            f"{'its second line' if number == 2 else f'line {number}'} is not a whole header. Get a new copy"
        )
    place = ties.Place(header, first.signature)
    known = (header.task, header.key, bool(trusted), header.signer, header.exported, header.by)
    if trusted and header.key not in trusted:
        return Verdict(
            False, *known, [Problem("key", None, f"it names the key {header.key}, which is not yours")]
        ), place
    reading = _Reading(header, first)
    for number, line in lines:
        reading.take(number, line)
    if problems := reading.tampering():
        return Verdict(False, *known, problems), place
    problems, notes, task = *reading.judgement(), reading.replay.task
    actions = [_action(task, op) for op in task.ledger.operations.values()]
    problems = [Problem(each.kind, each.n, shorten(each.text)) for each in problems[:_REPORTED]]
    found = task.chain.n, task.chain.hash, len(reading.values), reading.status, actions, task.family.parent
    place = replace(place, family=task.family, events=task.chain.n, is_erased=task.life.erasure is not None)
    return Verdict(not problems, *known, problems, _cut(notes), *found), place


def _action(task: Task, op: Operation) -> Action:
    approver = op.approval.approver if op.approval else None
    is_outside = op.external and not op.starts_child
    of_commands = op.parent, traffic.request(op), traffic.is_cut_off(task, op)
    partly = op.has_acted and op.state != "confirmed"
    return Action(op.id, op.tool, op.state, len(op.attempts), is_outside, approver, op.owner, *of_commands, partly)


def _lines(readline: ReadLine) -> Iterator[bytes]:
    for number in range(2, limits.BUNDLE_LINES + 1):
        if not (line := readline(limits.BUNDLE_LINE_BYTES + 1)):
            return
        if len(line) > limits.BUNDLE_LINE_BYTES:
            raise NotABundle(f"line {number} is past the limit of {limits.BUNDLE_LINE_BYTES} bytes")
        yield line
    if readline(1):
        raise NotABundle(f"it is past the limit of {limits.BUNDLE_LINES} lines")


def _decode(signed: Signed, kind: type[T]) -> T | None:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        return msgspec.json.decode(signed.content, type=kind)
    return None


def _names(data: bytes) -> set[str]:
    """What a message is known by. Its id outlasts a forger's renumbering."""
    with suppress(envelope.Unreadable):
        return {envelope.digest(data), envelope.decode(data).envelope.id}
    return {envelope.digest(data)}


def _is(entry: Attestation, names: set[str]) -> bool:
    return entry.sha256 in names or entry.id in names


class _Departure(Struct):
    """Where the messages first differ from what was signed."""

    place: int
    names: set[str]
    """Of the message that stands there."""
    comes_later: bool = False
    """The one that belongs there is further on."""


class _Reading:
    """One pass over the lines after the header. Only what bears a valid signature is replayed."""

    def __init__(self, header: Header, signed: Signed) -> None:
        self._header, self._header_signature = header, signed.signature
        self._key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(header.key.removeprefix(bundle.KEY_PREFIX)))
        self._header_holds = self._holds(signed, "")
        self._entries: dict[int, Attestation] = {}
        self._listed: dict[str, Listed] = {}
        self._referred: dict[str, int] = {}
        self._messages = self._size = self._last_n = self._bad_lines = self._signed_lines = 0
        self._departure: _Departure | None = None
        self._flaw: str | None = None
        self._cut_short = False
        self._unplayable: Problem | None = None
        self.replay = Replay(header.task)
        self.values: dict[str, hashlib._Hash] = {}
        self.status: Status | None = None

    def _holds(self, signed: Signed, header_signature: str) -> bool:
        with suppress(InvalidSignature):
            over = bundle.signed_bytes(signed.kind, signed.content, header_signature)
            self._key.verify(bytes.fromhex(signed.signature), over)
            return True
        return False

    def take(self, number: int, line: bytes) -> None:
        self._cut_short = not line.endswith(b"\n")
        if not (line := line.rstrip(b"\r\n")):
            return
        match record := bundle.parse_line(line):
            case Signed() if not self._messages:
                if not self._index(record):
                    self._flaw = self._flaw or f"line {number} has no valid signature, or is out of its place"
            case bytes():
                self._message(record)
            case Part() if record.id in self._listed:
                self.values.setdefault(record.id, hashlib.sha256()).update(record.data)
            case _:
                self._flaw, self._bad_lines = self._flaw or f"line {number} does not belong", self._bad_lines + 1
                if self._bad_lines > _BAD_LINES:
                    raise NotABundle(f"{self._flaw}, and nor do {_BAD_LINES} more. Get a new copy")
        if max(self._signed_lines, self._messages) > limits.BUNDLE_RECORDS or self._size > limits.BUNDLE_EVENT_BYTES:
            raise NotABundle(
                f"it is past the limit of {limits.BUNDLE_RECORDS} events and values, "
                f"or {limits.BUNDLE_EVENT_BYTES} bytes of events"
            )

    def _index(self, signed: Signed) -> bool:
        self._signed_lines += 1
        if not self._holds(signed, self._header_signature):
            return False
        if signed.kind == "entry" and (entry := _decode(signed, Attestation)) is not None:
            self._entries[entry.place] = entry
            return entry.place == self._signed_lines
        if signed.kind == "listed" and (listed := _decode(signed, Listed)) is not None:
            return self._listed.setdefault(listed.id, listed) is listed
        return False

    def _message(self, data: bytes) -> None:
        self._messages, self._size = self._messages + 1, self._size + len(data)
        if (departure := self._departure) is not None:
            if not departure.comes_later and (due := self._entries.get(departure.place)) is not None:
                departure.comes_later = _is(due, _names(data))
        elif (entry := self._entries.get(self._messages)) is None or entry.sha256 != envelope.digest(data):
            self._departure = _Departure(self._messages, _names(data))
        else:
            self._last_n = entry.n or self._last_n
            if self._header_holds and self._unplayable is None:
                self._play(data)

    def _play(self, data: bytes) -> None:
        n = self.replay.task.chain.n + 1
        try:
            if (event := self.replay.add(data)) is not None:
                self._referred |= dict.fromkeys(bundle.references(event.body), event.envelope.n)
        except Exception as error:  # whoever has a key can sign events that no deployment would write
            self._unplayable = Problem("chain", n, f"event {n} cannot be replayed ({type(error).__name__})")

    def tampering(self) -> list[Problem]:
        """How the file differs from what was signed."""
        problems = [first] if (first := self._first_departure() or self._bad_value()) else []
        if not self._header_holds:
            problems.append(Problem("signature", None, "the header's signature is not valid: it was altered"))
        if problems and self._cut_short:
            problems.append(Problem("file", None, "the file ends within a line, as if a transfer was cut off"))
        return problems or ([Problem("file", None, self._flaw)] if self._flaw else [])

    def _first_departure(self) -> Problem | None:
        total = max((entry.of for entry in self._entries.values()), default=None)
        departure = self._departure or _Departure(self._messages + 1, set())
        if total is not None and departure.place > total:
            text = f"an event was added after event {self._last_n}, the last that was signed"
            return Problem("added", self._last_n + 1, text) if self._departure else None
        due, names = self._entries.get(departure.place), departure.names
        n = due.n if due is not None and due.n is not None else self._last_n + 1
        name = f"event {n}" if due is None else f"event {n} ({due.type})" if due.n else f"a stray before event {n}"
        kind: Tampering
        if due is not None and _is(due, names):
            kind, text = "altered", f"{name} was altered"
        elif not names:
            kind, text = "dropped", f"{name} was dropped, with all that followed it"
        elif any(_is(entry, names) for place, entry in self._entries.items() if place > departure.place):
            kind = "reordered" if departure.comes_later else "dropped"
            text = f"{name} was {kind}: a later event stands in its place"
        elif departure.comes_later:
            kind, text = "added", f"an event was added before {name}"
        else:
            kind, text = "altered", f"{name} was altered" + ("" if due else ", or its signature was")
        return Problem(kind, n, text)

    def _bad_value(self) -> Problem | None:
        for listed in self._listed.values():
            found = self.values[listed.id].hexdigest() if listed.id in self.values else None
            if found != listed.sha256:
                how = "dropped" if found is None else "altered" if listed.sha256 else "added"
                return Problem("value", listed.n, f"the value {listed.id} of event {listed.n} was {how}")
        if len(self._listed) != self._header.values:
            n = next((n for blob_id, n in self._referred.items() if blob_id not in self._listed), None)
            whose = f": event {n}'s" if n else ""
            return Problem("value", n, f"a value was dropped, or its signature altered{whose}")
        return None

    def judgement(self) -> tuple[list[Problem], list[str]]:
        """What is wrong with the log that was signed, and what an auditor should know about it."""
        if self._unplayable is not None:
            return [self._unplayable], []
        try:
            problems = self.replay.finish()
            self.status = status.standing(self.replay.task, self._header.exported.timestamp()).status
        except Exception as error:  # as in _play
            return [Problem("chain", None, f"the events cannot be replayed ({type(error).__name__})")], []
        lacking = [
            f"event {n} has only an excerpt of the value {blob_id}: it could not be read from the store at the export"
            for blob_id, n in self._referred.items()
            if blob_id not in self.values
        ]
        return problems, [*self.replay.notes, *lacking]  # the gaps first, since a long list is cut
