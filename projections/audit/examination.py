"""Replays a task's stored messages for an auditor: what is wrong with them, and what they leave open."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from deadreckon.projections.audit import promises
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Stray, Task
from deadreckon.schemas import envelope
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

Tampering = Literal["altered", "dropped", "added", "reordered"]
Kind = Literal["key", "signature", "file", "value", "chain", "child"] | Tampering | promises.Promise


class Problem(Struct, frozen=True):
    kind: Kind
    n: int | None
    """The position of the event that it is about."""
    text: str
    task: str | None = None
    """If it is about a task below the one that was exported."""


class Replay:
    def __init__(self, task_id: str) -> None:
        self.task = Task(task_id)
        self.notes: list[str] = []
        self._checker = promises.Checker()
        self._strays: list[Stray] = []

    def add(self, data: bytes) -> Event | None:
        """Returns the event, if it continues the chain."""
        before = self.task.chain.n
        if (event := chain.accept(self.task, self.task.chain.seq + 1, data)) is None:
            self._strays.append(self.task.chain.strays[-1])
            return None
        if isinstance(event.body, ev.ChainRepaired):
            for orphan in self._stray_events():
                if orphan.envelope.n > before:
                    self._checker.salvage(orphan)
        self.notes += self._remarks(event, before)
        self._strays.clear()
        self._checker.see(event)
        return event

    def _stray_events(self) -> list[Event]:
        return [stray.event for stray in self._strays if stray.event and stray.event.envelope.task == self.task.id]

    def _remarks(self, event: Event, before: int) -> Iterator[str]:
        n, actor, when = event.envelope.n, event.envelope.actor, event.envelope.time.isoformat(timespec="seconds")
        match body := event.body:
            case ev.TaskErased():
                yield (
                    f"event {n}: {actor} erased the task at {when} ({body.note}). The {n - 1} events before it, with "
                    f"{body.outside_actions} confirmed and {body.unknown} unknown outside actions, ended in the hash "
                    f"{event.envelope.prev}"
                    + (". The erasure was cut off: some of them are still here" if self.task.chain.seq > 1 else "")
                )
                return
            case ev.ChainRepaired():
                yield (
                    f"event {n}: {actor} repaired a break after event {before} ({body.note}). "
                    f"Events may be missing there, and the {len(self._strays)} messages past it were not judged"
                )
                return
            case ev.TaskHeld():
                since = body.since.isoformat(timespec="seconds")
                cause = "came back from a backup" if body.reached is None else "lost events"
                yield f"event {n}: the log {cause}, and lacks whatever the task did after {since}"
            case ev.TaskForked() if self.task.origin is not None:
                yield (
                    f"event {n}: this is a fork. The claims and approvals of what it inherited are in the log of "
                    f"{self.task.origin.task}, whose event {body.parent_n} has the hash {body.parent_hash}"
                )
            case None if self._checker.blind_from is None:
                yield (
                    f"event {n} (type {event.envelope.type!r}, format {event.envelope.v}) is from a later release. "
                    "From there on the signatures and the chain were checked, but not the promises, and the ledger "
                    "may be incomplete. Upgrade to check them"
                )
        if self._strays:
            yield f"{len(self._strays)} stray messages before event {n} were skipped. First: {self._strays[0].reason}"

    def finish(self) -> list[Problem]:
        """The fold stops at an event that it objects to. The checker goes on for as long as the hashes link."""
        n, digest = self.task.chain.n, self.task.chain.hash
        for event in self._stray_events():
            if (event.envelope.n, event.envelope.prev) == (n + 1, digest):
                n, digest = n + 1, envelope.digest(event.data)
                self._checker.see(event)
        breaches = self._checker.breaches
        problems = [Problem(b.promise, b.n, f"event {b.n} breaks {b.promise}: {b.text}") for b in breaches]
        broken = self.task.chain.n + 1
        if self._strays and all(problem.n != broken for problem in problems):
            text = f"the log was signed with a break where event {broken} belongs, and no repair: "
            problems.append(Problem("chain", broken, text + self._strays[0].reason))
        return sorted(problems, key=lambda problem: problem.n or 0)
