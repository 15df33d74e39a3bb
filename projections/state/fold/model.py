"""The part of the fold that follows the model: its replies, its failures to give one, and compactions."""

from deadreckon.projections.state import circles, memory
from deadreckon.projections.state.fold.ledger import add, evolve_operation
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Asking, Compaction, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Usage


def start_afresh(task: Task) -> None:
    task.asking = Asking(since=len(task.memory), unpriced=task.asking.unpriced)


def _pay(task: Task, usage: Usage) -> None:
    task.spent.add(usage)
    task.outage, task.stall = None, None


def take_reply(task: Task, body: ev.ModelReplied, at: float) -> None:
    # Words that arrived while the model was answering belong after its reply.
    task.memory += [said for said in task.unread if said.n <= body.seen]
    task.unread = [said for said in task.unread if said.n > body.seen]
    task.memory.append(body)
    task.turns, task.only_grew = body.turn, True
    _pay(task, body.usage)
    counted = body.usage.input_tokens + body.usage.output_tokens
    task.context_tokens = counted or task.context_tokens + memory.reply_tokens(body)
    asking = task.asking
    asking.cut_short_turns = asking.cut_short_turns + 1 if body.cut_short else 0
    asking.discarded, asking.compacted, asking.unpriced = [], False, body.usage.cost is None
    task.batch = []
    for intent in body.intents:
        op = Operation(intent.op, intent.key, intent.tool, intent.args, task.owner, at, body.turn, intent.repeat_of)
        add(task, op)
        task.batch.append(op)
        if intent.problem is not None:
            evolve_operation(task, ev.OperationCancelled(op.id, intent.problem), at, "")
    if body.cut_short:
        calls = " None of its tool calls was run." if body.dropped_calls else ""
        task.note(f"Your last reply was cut off at the output limit.{calls} Go on, in smaller steps.")
    elif not body.intents and not any(said.by_person for said in task.unread):
        task.answer = body.text


def evolve_asking(
    task: Task, body: ev.ReplyDiscarded | ev.ModelUnavailable | ev.ModelCircled | ev.MemoryCompacted
) -> None:
    match body:
        case ev.ReplyDiscarded():
            _pay(task, body.usage)
            task.asking.discarded += [body] if body.cause != "overflow" else []  # a compaction answers that
            if body.cause in ("empty", "broken"):  # the same request would often get the same reply
                task.note(f"Your last reply was not used: {body.reason}. Call a tool, or give your answer.")
        case ev.ModelUnavailable():
            task.outage = body
        case ev.ModelCircled():
            task.asking.circled, task.asking.circled_at = body, len(task.memory)
            if not body.ask:
                task.note(circles.warning(body))
        case ev.MemoryCompacted():
            task.compaction, task.only_grew = Compaction(body.keep_from, memory.recap(task, body)), False
            _pay(task, body.usage)
            task.asking.compacted = True
            task.context_tokens = sum(map(memory.entry_tokens, memory.conversation(task)))
