"""What an agent's model is told when its conversation goes on."""

from deadreckon.projections.state import memory
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.services.executor.lease import Lease

HOW_TO_REPEAT = (
    f"To run a command with {REPEAT_ARGUMENT}, make it the only call of your reply, and begin it with that assignment: "
    f'{REPEAT_ARGUMENT}="ID"; COMMAND'
)
_INTERRUPTED = (
    "You were interrupted, and now go on where you were. A call that has no result was cut off, and whatever you had "
    "running has ended. Finish the task."
)


async def for_the_model(lease: Lease) -> str:
    state = lease.state
    earlier = [run for run in state.wrapping.runs if run.attempts and run.state != "attempted"]
    is_answered = earlier[-1].state == "confirmed" and "" in state.mail
    notes = [] if is_answered else [_INTERRUPTED]
    notes += [memory.result_text(run) for run in earlier[-1:] if run.state == "unknown" and run.connections]
    for said in state.memory.unread:
        reply = f"\n{await lease.unpack(said.content)}" if said.content.blob else ""
        notes.append(said.content.text + reply)
    notes += [HOW_TO_REPEAT] if state.ledger.unheard else []
    notes += [f"The user has written:\n{mail.content.text}" for mail in state.mail.get("", ())]
    return "\n\n".join(memory.NOTE_PREFIX + note for note in notes)
