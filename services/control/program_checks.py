"""Refuses a task whose program no worker of its pool has, or whose arguments do not fit."""

import msgspec

from deadreckon.bus.roster import BEAT_SECONDS, Roster
from deadreckon.errors import Overloaded, UsageError
from deadreckon.runtime.context import Context
from deadreckon.schemas.commands import Submit
from deadreckon.schemas.work import CheckProgram


async def check_program(context: Context, roster: Roster, command: Submit) -> None:
    program, pool = command.setup.program, command.setup.pool
    if program is None or command.checked:
        return None
    if pool is None:
        raise UsageError(f"name the pool whose workers serve {program}")
    workers = roster.members("executor", pool)
    if (worker := next((each.worker for each in workers if program in each.programs), None)) is not None:
        request = CheckProgram(program, msgspec.json.encode(command.args))
        return await context.calls.call("executor", worker, request, type(None))
    if not workers and not roster.is_complete:
        raise Overloaded(f"control has just started, and has yet to hear from the pool {pool}", BEAT_SECONDS / 2)
    served = ", ".join(sorted({name for each in workers for name in each.programs})) or "none"
    raise UsageError(
        f"no worker of the pool {pool} serves a program {program}. They serve: {served}. "
        f"Start one that does: deadreckon up --tools FILE --pool {pool}"
    )
