"""Keeps an agent's conversation in the task's store, piece by piece, and brings it back."""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from deadreckon.adapters.wrap.agent import Agent
from deadreckon.errors import Damaged
from deadreckon.host.processes import ENDED_BY_FORCE
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import Blob
from deadreckon.services.executor.lease import Lease
from deadreckon.storage import files
from deadreckon.storage.repository import Repository

_ENDING = re.compile(r"(?i)timed out|aborted|(?:exited with code|exit code:) (-?\d{1,3})")


def _entries(lines: Iterable[bytes]) -> Iterator[object]:
    for line in lines:
        with suppress(ValueError):
            yield json.loads(line)


class Change(NamedTuple):
    path: Path
    data: bytes
    """All of the file, up to its last whole line."""
    start: int
    """Where the new part begins. It is 0 also if the agent has rewritten the file."""

    @property
    def added(self) -> bytes:
        return self.data[self.start :]


class ConversationFiles:
    """Its methods run one at a time."""

    def __init__(self, lease: Lease, agent: Agent) -> None:
        self._lease, self._agent, self._mask = lease, agent, lease.context.log.mask
        self._committed: dict[Path, bytes] = {}
        """How each file read at the last commit. The main one is first."""

    @property
    def main(self) -> Path | None:
        return next(iter(self._committed), None)

    def follow(self, path: Path) -> None:
        if path.suffix == ".jsonl":  # whoever calls a hook must not get a login stored
            self._committed.setdefault(Path(os.path.realpath(path)), b"")

    def _name(self, path: Path) -> str:
        sessions = os.path.realpath(self._agent.sessions)
        return str(path.relative_to(sessions)) if path.is_relative_to(sessions) else path.name

    def read(self) -> list[Change]:
        changed = []
        for path, committed in self._committed.items():
            with suppress(FileNotFoundError):  # an agent writes it only once there is something to keep
                data = path.read_bytes()
                if (data := data[: data.rfind(b"\n") + 1]) and data != committed:
                    changed.append(Change(path, data, len(committed) if data.startswith(committed) else 0))
        return changed

    async def store(self, changed: list[Change]) -> tuple[ev.ConversationPiece, ...]:
        def put(repository: Repository) -> Iterator[ev.ConversationPiece]:
            for change in changed:
                masked: bytes = self._mask.value(change.added)
                for at in range(0, len(masked), limits.VALUE_BYTES):
                    data = masked[at : at + limits.VALUE_BYTES]
                    blob = Blob(repository.put_blob(data), len(data), "reply")
                    yield ev.ConversationPiece(self._name(change.path), blob, change.start == at == 0)

        return await self._lease.with_repository(lambda repository: tuple(put(repository))) if changed else ()

    def note_committed(self, changed: list[Change]) -> None:
        self._committed |= {change.path: change.data for change in changed}

    async def bring_back(self) -> None:
        """As of the last commit, since the workspace may be no newer than that."""
        conversation = self._lease.state.wrapping.conversation

        def restore(repository: Repository) -> None:
            for name, blobs in conversation.files.items() if conversation else ():
                self._put_back(name, b"".join(repository.get_blob(blob.id) for blob in blobs))

        await self._lease.with_repository(restore)

    def _put_back(self, name: str, data: bytes) -> None:
        sessions = os.path.realpath(self._agent.sessions)
        path = Path(os.path.realpath(Path(sessions, name)))
        if not path.is_relative_to(sessions) or path.suffix != ".jsonl":
            raise Damaged(f"the log names {name!r} as a conversation, and that is no file of {sessions}")
        if (found := path.read_bytes() if path.exists() else b"") != data:
            if not data.startswith(found):  # NOTHING-DESTROYED
                path.rename(f"{path}.replaced-{time.time_ns()}")
            files.write_file(path, data)
        self._committed[path] = data

    def shows_a_cut_off_call(self, added: bytes) -> bool:
        endings = (_ENDING.search(each) for each in map(self._agent.result_in, _entries(added.splitlines())) if each)
        return any(not found[1] or int(found[1]) in ENDED_BY_FORCE for found in endings if found)

    def _latest_first(self) -> Iterator[object]:
        return _entries(reversed(self._committed[self.main].splitlines() if self.main else []))

    def last_words(self) -> str | None:
        return next(filter(None, map(self._agent.answer_in, self._latest_first())), None)

    def failure(self) -> str | None:
        """Of the model's last reply."""
        for entry in self._latest_first():
            if (failure := self._agent.failure_in(entry)) or self._agent.answer_in(entry) is not None:
                return failure
        return None
