"""The part of the fold that follows the model: its replies, its failures to give one, and compactions."""

from deadreckon.projections.decide import circles
from deadreckon.projections.state import memory
from deadreckon.projections.state.fold.ledger import add, evolve_operation
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Asking, Compaction, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Usage

Events = ev.ReplyDiscarded | ev.ModelUnavailable | ev.ModelCircled | ev.MemoryCompacted


def start_afresh(task: Task) -> None:
    task.memory.asking = Asking(since=len(task.memory.entries), unpriced=task.memory.asking.unpriced)


def _pay(task: Task, usage: Usage) -> None:
    task.memory.spent += usage
    task.memory.outage, task.leases.stall = None, None


def take_reply(task: Task, body: ev.ModelReplied, event: Event) -> None:
    at = event.at
    # Words that arrived while the model was answering belong after its reply.
    task.memory.entries += [said for said in task.memory.unread if said.n <= body.seen]
    task.memory.unread = [said for said in task.memory.unread if said.n > body.seen]
    task.memory.entries.append(body)
    task.memory.turns, task.memory.only_grew = body.turn, True
    _pay(task, body.usage)
    counted = body.usage.input_tokens + body.usage.output_tokens
    task.memory.context_tokens = counted or task.memory.context_tokens + memory.reply_tokens(body)
    asking = task.memory.asking
    asking.cut_short_turns = asking.cut_short_turns + 1 if body.cut_short else 0
    asking.discarded, asking.compacted, asking.unpriced = [], False, body.usage.cost is None
    task.ledger.batch = []
    for intent in body.intents:
        op = Operation(intent.op, intent.key, intent.tool, intent.args, task.owner, at, body.turn, intent.repeat_of)
        add(task, op)
        task.ledger.batch.append(op)
        if intent.problem is not None:
            evolve_operation(task, ev.OperationCancelled(op.id, intent.problem), at, "")
    if body.cut_short:
        calls = " None of its tool calls was run." if body.dropped_calls else ""
        task.note(f"Your last reply was cut off at the output limit.{calls} Go on, in smaller steps.")
    elif not body.intents and not _has_more_to_hear(task):
        task.life.finish(body.text)


def _has_more_to_hear(task: Task) -> bool:
    return any(said.by_person or said.n <= task.memory.must_see_n for said in task.memory.unread)


def evolve(task: Task, body: Events, _: Event) -> None:
    match body:
        case ev.ReplyDiscarded():
            _pay(task, body.usage)
            task.memory.asking.discarded += [body] if body.cause != "overflow" else []  # a compaction answers that
            if body.cause in ("empty", "broken"):  # the same request would often get the same reply
                task.note(f"Your last reply was not used: {body.reason}. Call a tool, or give your answer.")
        case ev.ModelUnavailable():
            task.memory.outage = body
        case ev.ModelCircled():
            task.memory.asking.circled, task.memory.asking.circled_at = body, len(task.memory.entries)
            if not body.ask:
                task.note(circles.warning(body))
        case ev.MemoryCompacted():
            task.memory.compaction, task.memory.only_grew = Compaction(body.keep_from, memory.recap(task, body)), False
            _pay(task, body.usage)
            task.memory.asking.compacted = True
            task.memory.context_tokens = sum(map(memory.entry_tokens, memory.conversation(task)))
