"""A run's waits for a time, a message or a child. This runs on our loop."""

import math
from typing import Any

import anyio
from msgspec.structs import replace

from deadreckon.client.program import outcomes
from deadreckon.client.program.tenure import Tenure
from deadreckon.errors import DeadreckonError
from deadreckon.projections.decide import wants
from deadreckon.services.executor.lease import Lease

# For a run to come back to a wait that its last run had open beside this one.
_CATCH_UP_SECONDS = 1.0
_POLL_SECONDS = 5.0


class Waits:
    def __init__(self, tenure: Tenure, lease: Lease) -> None:
        self._tenure, self._lease, self._state = tenure, lease, lease.state
        self._expected = set(self._state.program.waits)
        self.open: dict[str, None] = {}

    async def wait(self, wanted: wants.Wait) -> tuple[Any, DeadreckonError | None]:
        """Its value, or the error that the program is to get in its turn."""
        name, program = wanted.name, self._state.program
        if name not in program.ended_waits:
            await self._tenure.record_failures(name)
        self._expected.discard(name)
        self.open[name] = None
        try:
            await self._until_ended(wanted)
        finally:
            self.open.pop(name, None)
        error = outcomes.of_wait(self._state, self._state.program.ended_waits[name])
        return await self._lease.unpack(self._state.program.steps[name].value), error

    def _beside_others(self, wanted: wants.Wait) -> wants.Wait:
        return replace(
            wanted, beside=[name for name in (*self.open, *self._expected) if name in self._state.program.waits]
        )

    async def _until_ended(self, wanted: wants.Wait) -> None:
        lease, behind_since = self._lease, math.inf
        while True:
            seen, ready = self._state.chain.seq, lease.advance(self._beside_others(wanted))
            if ready.append is not None:
                await self._tenure.append(lambda _: lease.advance(self._beside_others(wanted)).append)
                continue
            assert ready.answer is not None
            if ready.answer.kind == "done":
                return
            if ready.answer.kind not in ("waits", "behind"):
                raise outcomes.error_for(ready.answer)
            self._tenure.check()
            pause = min(_POLL_SECONDS, (ready.wake_at or math.inf) - lease.context.machine.now())
            if ready.answer.kind == "behind":
                behind_since, pause = min(behind_since, anyio.current_time()), _CATCH_UP_SECONDS / 10
                if anyio.current_time() > behind_since + _CATCH_UP_SECONDS:
                    self._expected.clear()
            await lease.task.changed(seen, max(pause, 0.001))
