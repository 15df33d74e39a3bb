"""Keeps one task's marks, and tells from them what its log has lost."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from deadreckon.bus.ports import LogRefused
from deadreckon.log.marks import Mark, mark_of
from deadreckon.projections.state import chain, losses
from deadreckon.projections.state.task import Task
from deadreckon.schemas import envelope
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.events import ChainRepaired, LostAttempt, TaskHeld, TaskSubmitted

if TYPE_CHECKING:
    from deadreckon.log.stream_view import Log


class Witness:
    def __init__(self, log: "Log", state: Task) -> None:
        self._log, self._marks, self._state = log, log.marks, state
        self._mark: Mark | None = None
        self._kept: Event | None = None
        self._name_is_synced = False

    def _position(self, attempt: LostAttempt | None = None) -> Mark:
        at = self._state.chain
        return mark_of(at.era, at.n, at.seq, at.hash, attempt)

    def recall(self) -> None:
        """Before the log is read: a mark that is newer than the state would look like a loss."""
        if self._marks is not None:
            self._mark, self._kept = self._marks.furthest(self._state.id), self._marks.kept(self._state.id)

    async def is_borne_out(self) -> bool:
        """Whether the stream still has all that this process has folded."""
        log, state = self._log, self._state
        if state.chain.strays:
            return False
        mark, messages = self._position(), state.chain.messages
        if not await log.has(state.id, mark):
            return False
        async for page in log.history(state.id, mark.seq):  # or these could make up for earlier ones that are lost
            messages += len(page)
        count = (await log.until_answered(partial(log.stream.tasks, state.id))).get(state.id, 0)
        return count >= messages

    async def remedy(self, seal: Callable[[TaskHeld], Event]) -> Event | None:
        """What the log needs next, if it has lost events: its first event or its tombstone back, or a hold."""
        state, mark, kept = self._state, self._mark, self._kept
        if self._marks is None or state.life.erasure is not None or state.chain.foreign is not None:
            return None
        if kept is not None and chain.break_in_chain(state, kept) is None:
            return kept
        if mark is None or state.chain.strays or not state.prompt_hash:
            return None
        seen, lacks = state.chain.seq, await self._lacks(mark)
        if state.chain.seq != seen:
            return await self.remedy(seal)
        # Another home's hold, or a repair, knows nothing of the claims that were made here.
        in_doubt = lacks or state.chain.hold or state.chain.skipped or state.chain.era != mark.era
        lost = losses.missing(state, self._marks.attempts(state.id)) if in_doubt else []
        if not (lacks or lost):
            return None
        reached = max(mark.n, (state.chain.hold and state.chain.hold.reached) or 0)
        return seal(losses.hold(state, mark.era, reached, lost, self._log.machine.now()))

    async def _lacks(self, mark: Mark) -> bool:
        log, state = self._log, self._state
        if state.chain.era != mark.era or state.chain.n < mark.n:
            return state.chain.era <= mark.era
        if state.chain.hash.startswith(mark.digest) or await log.has(state.id, mark):
            return False
        async for page in log.history(state.id):  # a restore gives other sequences, and a repair answers for a break
            for stored in page:
                with suppress(envelope.Unreadable):
                    event = envelope.decode(stored.data)
                    if mark.names(stored.data) or (isinstance(event.body, ChainRepaired) and event.envelope.n > mark.n):
                        return False
        return True

    def note_if_new(self) -> None:
        if self._mark is None or self._mark.era < self._state.chain.era or self._state.life.erasure is not None:
            self.note()

    def note(self, own: Event | None = None) -> None:
        """Mark how far the state has come. `own` is its last event, if we have just appended that."""
        state, marks, hold = self._state, self._marks, self._state.chain.hold
        if marks is None or not state.chain.n:
            return
        mark = self._position()
        with suppress(OSError):  # only a claim waits for room
            if state.life.erasure is not None:
                marks.erase(state.id, state.life.erasure.data)
            elif hold is None or hold.reached is None:  # a backup may yet bring back what is lost
                marks.add(state.id, mark)
            if own is not None:
                marks.set_newest(mark)
                if isinstance(own.body, TaskSubmitted):
                    marks.keep(state.id, own.data)

    async def note_claim(self, op_id: str) -> None:
        """Before a tool that changes anything is invoked. A loss of its claim is then noticed after a power cut too."""
        log, state, marks = self._log, self._state, self._marks
        op = state.ledger.operations.get(op_id)
        if marks is None or op is None or op.attempts[-1].contract.effect == "none":
            return
        mark = self._position(losses.attempt_of(op) if op.external else None)

        async def write() -> None:
            try:
                marks.add(state.id, mark)
                await marks.sync(state.id, with_name=not self._name_is_synced)
            except OSError as error:
                raise LogRefused(f"cannot write a mark in DEADRECKON_HOME: {error.strerror}. Make room.") from error

        await log.until_answered(write)
        self._name_is_synced = True
