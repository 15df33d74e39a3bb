"""What the model is told: results, notes, and the conversation that a request is built from."""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from deadreckon.projections.state import batches
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Foretold, Said, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.values import Image, Payload, shorten

DIGEST_CONFIRMED = 40
IMAGE_TOKENS = 1600
KEPT = ", kept)"
"""Ends the line of a changed path that a rollback left alone."""
NOTE_PREFIX = "[deadreckon] "


class Result(Struct, frozen=True):
    call_id: str
    text: str
    error: bool
    images: tuple[Image, ...] = ()


class Turn(Struct, frozen=True):
    reply: ev.ModelReplied
    results: tuple[Result, ...]


def shown(op: Operation, payload: Payload) -> str:
    if payload.blob is None or payload.blob.kind == "reply":
        return payload.text
    return f'{payload.text}\n[{payload.blob.size} bytes in all; read more with read_result(op="{op.id}", offset=...)]'


def remark_on(op: Operation) -> str | None:
    """What the receipt of a confirmed operation does not say."""
    if op.reason:
        return f"[{op.id} happened: {op.reason}]"
    if op.was_sent_in_parts:
        return f"[All {op.size} items of {op.id} happened. That result is only of those that had to be sent again.]"
    return None


def result_text(op: Operation) -> str:
    """What there is to say about an operation that is not going to change soon."""
    if op.state == "confirmed" and op.receipt is not None:
        receipt = shown(op, op.receipt)
        return f"{receipt}\n{remark}" if op.reason != receipt and (remark := remark_on(op)) else receipt
    if op.has_acted:
        return f"Error: {op.id} happened only in part. {batches.account(op)}. Do not send that part again. {op.reason}"
    printed = f"\nIt had printed:\n{shown(op, op.printed)}" if op.printed is not None else ""
    if op.state == "failed":
        return f"Error: {op.reason}" + (printed if op.attempts[-1].contract.accounted else "")
    if op.state == "cancelled":
        return f"Not run: {op.reason}"
    if op.took_no_message:
        return "Not run: it was cut off, and has taken no message."
    # The tool's own error text stays out: a model that reads "failed" sends it again.
    text = f"{op.id}: outcome unknown. It may or may not have taken effect."
    text += " Do not repeat it, and do not report it as done."
    if op.attempts[-1].contract.repeatable:
        text += f" It was cut off{_connected(op)}. Go on with other work, and say in your answer what is unknown."
    return text + (f" {batches.account(op)}." if op.partly else "") + printed


def _connected(command: Operation) -> str:
    names = shorten(", ".join(filter(None, (address.name for address in command.connections))), 500)
    return f" after it had connected to {names}. Another connection there waits for a person" if names else ""


def repeat_refusal(earlier: Operation) -> str:
    if earlier.state == "confirmed" and earlier.receipt is not None:
        return (
            f"this exact action already happened as {earlier.id}. If you mean to do it a second time, call again with "
            f'{REPEAT_ARGUMENT}="{earlier.id}". Its receipt: {shorten(shown(earlier, earlier.receipt), 3000)}'
            + (f" {remark_on(earlier)}" if earlier.was_sent_in_parts else "")
        )
    if earlier.has_acted:
        return (
            f"this exact action happened in part as {earlier.id}. {batches.account(earlier)}. Send only the rest. "
            f'If you mean to do all of it anew, call again with {REPEAT_ARGUMENT}="{earlier.id}".'
        )
    return f"this exact action was tried as {earlier.id}, outcome unknown. Only a person can have it repeated."


def twin_refusal(earlier: Operation) -> str:
    """For a call that may be an earlier one in other words, made before the model knew that that one had happened."""
    result = shown(earlier, earlier.receipt) if earlier.receipt else batches.account(earlier)
    return (
        f"{call_text(earlier)} has turned out to have happened{'' if earlier.receipt else ' in part'}. If this call is "
        "the same action in other words, do not send it. If it is another action, call again with "
        f'{REPEAT_ARGUMENT}="{earlier.id}". The receipt of {earlier.id}: {shorten(result, 3000)}'
    )


def ledger_digest(task: Task) -> str:
    """Every open outside action and the latest confirmed ones. A summary cannot contradict this."""
    outside = [op for op in task.ledger.operations.values() if op.external]
    confirmed = [op for op in outside if op.state == "confirmed" and not op.attempts[-1].contract.repeatable]
    lines = [f"{call_text(op)}: outcome unknown; do not repeat it" for op in outside if op.state == "unknown"]
    lines += [f"{call_text(op)}: {batches.account(op)}" for op in outside if op.state == "failed" and op.partly]
    for op in confirmed[-DIGEST_CONFIRMED:]:
        undone = f", undone by {op.undone_by}" if op.undone_by else ""
        lines.append(f"{call_text(op)}: DONE{undone}, receipt {receipt_text(op)}")
    if len(confirmed) > DIGEST_CONFIRMED:
        lines.append(f"and {len(confirmed) - DIGEST_CONFIRMED} earlier outside actions that are done")
    lines += [f"{job.id} is still running: {shorten(job.command, 200)}" for job in task.ledger.running_jobs]
    lines += [f"the child {child} has not ended" for child in task.family.unfinished]
    return "\n".join(f"- {line}" for line in lines) or "- no outside actions so far"


def receipt_text(op: Operation) -> str:
    return shorten(op.receipt.text if op.receipt else "", 200)


def call_text(op: Operation) -> str:
    if op.write is not None:
        return f"{op.id} {op.title}"
    return f"{op.id} undo of {op.undoes}" if op.undoes else f"{op.id} {op.title}({shorten(op.args.text, 200)})"


def entries(task: Task, start: int, stop: int | None = None) -> Iterator[Said | Turn]:
    for entry in task.memory.entries[start:stop]:
        if isinstance(entry, Said):
            yield entry
        else:
            yield Turn(entry, tuple(_result(task, intent) for intent in entry.intents))


def _result(task: Task, intent: ev.Intent) -> Result:
    if intent.op in task.memory.retold:
        return Result(intent.call_id, task.memory.retold[intent.op], error=False)
    op = task.ledger.operations[intent.op]
    return Result(intent.call_id, op.result_text or "outcome unknown", op.result_is_error, op.images)


def conversation(task: Task) -> list[Said | Turn]:
    """What the next request holds. Between compactions it only grows, which keeps providers' caches valid."""
    opening, start = [Said(1, task.prompt, by_person=True)], 0
    if (compaction := task.memory.compaction) is not None:
        opening.append(Said(1, compaction.recap, by_person=False))
        start = compaction.keep_from
    return [*opening, *entries(task, start), *task.memory.unread]


def conversation_later(task: Task) -> Callable[[], list[Said | Turn]]:
    """The conversation as it is now, for whoever asks later. Memory only grows, so its length is enough to note."""
    then, length = replace(task.memory, unread=task.memory.unread[:]), len(task.memory.entries)
    return lambda: conversation(replace(task, memory=replace(then, entries=then.entries[:length])))


def recap(task: Task, body: ev.MemoryCompacted) -> Payload:
    """What stands in for the compacted turns. Whatever happens after it shows as a result or a note."""
    replaced = task.memory.entries[: body.keep_from]
    said = [entry.content.text for entry in replaced if isinstance(entry, Said) and entry.by_person]
    parts = [f"Earlier turns were replaced by this summary:\n{body.summary.text}"]
    if said:
        parts.append("The user had also written:\n" + "\n".join(f"- {shorten(text, 1000)}" for text in said[-10:]))
    parts.append(f"The ledger of outside actions, which overrides the summary:\n{ledger_digest(task)}")
    return Payload("\n\n".join(parts))


def tokens(text: str) -> int:
    """A rough count."""
    return len(text) // 4 + 1


def result_tokens(text: str, images: tuple[Image, ...]) -> int:
    return tokens(text) + IMAGE_TOKENS * len(images)


def last_reply(task: Task) -> ev.ModelReplied | None:
    return next((entry for entry in reversed(task.memory.entries) if isinstance(entry, ev.ModelReplied)), None)


def echoed_whole(intent: ev.Intent) -> bool:
    return intent.args.blob is None or intent.args.blob.size <= limits.ECHOED_ARGUMENT_BYTES


def reply_tokens(reply: ev.ModelReplied) -> int:
    whole = [reply.text, *(intent.args for intent in reply.intents if echoed_whole(intent))]
    return sum(payload.blob.size // 4 if payload.blob else tokens(payload.text) for payload in whole)


def entry_tokens(entry: Said | Turn) -> int:
    if isinstance(entry, Said):
        blob = entry.content.blob
        return tokens(entry.content.text) + (blob.size // 4 if blob and blob.kind == "reply" else 0)
    return reply_tokens(entry.reply) + sum(result_tokens(result.text, result.images) for result in entry.results)


def changed_files_since(task: Task, n: int) -> list[Operation]:
    claimed = (op for op in task.ledger.operations.values() if op.claimed_n > max(n, 0) and op.write is None)
    return [op for op in claimed if op.attempts[-1].contract.effect != "none"]


def named(ops: list[Operation]) -> str:
    more = len(ops) - limits.LISTED_PATHS
    listed = ", ".join(f"{op.id} ({op.tool})" for op in ops[: limits.LISTED_PATHS])
    return f"{listed} and {more} more" if more > 0 else listed


def _has_read_unsaved_files(task: Task) -> bool:
    """Under an earlier lease, which never stored them."""
    attempts = (each for op in task.ledger.operations.values() for each in op.attempts)
    is_unsaved = task.files.snapshot is None and task.files.foretold is not None
    return is_unsaved and any(0 < each.epoch < task.leases.epoch for each in attempts)


def workspace_news(task: Task, body: ev.WorkspaceRecovered) -> list[str]:
    """What the model is to hear of these files, less what it heard before they were there."""
    told = task.files.foretold or Foretold(task.files.path)
    sentences = []
    kept = [line for line in body.changed if body.action == "kept" or line.endswith(KEPT)]
    if kept or body.action == "kept":
        sentences.append("These paths changed outside any recorded result, and were kept: " + ", ".join(kept))
    if body.action == "rebuilt":
        sentences.append(
            "The workspace was rebuilt from Git: the commit and the uncommitted changes are back. Ignored files such "
            "as dependencies and build output, stashes, other local branches and Git's own settings are not."
        )
    lost = [op for op in task.files.uncommitted if op.external] if body.action in ("restored", "rebuilt") else []
    if body.as_of is not None:
        sentences.append("The last commit of the workspace could not be read, and a person accepted an older one.")
        lost = changed_files_since(task, body.as_of)
    if lost and task.setup.wrapped and body.as_of is None:
        sentences.append("The workspace was brought back. Files written by a call that has no result may be lost.")
    elif lost:
        sentences.append(f"The workspace was brought back. Any files written by {named(lost)} are lost.")
    if _has_read_unsaved_files(task):
        sentences.append("The first snapshot was cut off. Files that you read may have changed or gone.")
    if body.left_out:
        sentences.append(f"Not brought back: {'; '.join(body.left_out)}.")
    if told.path not in (None, body.path) and not body.sandboxed:
        sentences.append(
            f"The workspace moved from {told.path} to {body.path}. "
            "Files that hold the old path, such as a venv, may need to be made again."
        )
    return [each for each in sentences if each not in told.sentences]


def child_ending(op: Operation, news: ev.ChildChanged) -> str:
    doubts = f" The outcome of {news.doubts} of its outside actions is in doubt. Say so." if news.doubts else ""
    if news.answer is None:
        why = f": {news.reason}" if news.reason else "."
        return f"The child {news.child} {'was stopped' if news.status == 'stopped' else 'failed'}{why}{doubts}"
    return f"The child {news.child} has answered.{doubts}\n{shown(op, news.answer)}"


def job_started(job_id: str) -> str:
    return f"Started {job_id}."


def job_ending(ended: ev.JobEnded) -> str:
    if ended.how == "exited":
        return f"exited with status {ended.exit_code}"
    return "was stopped" if ended.how == "stopped" else "is gone: it was lost with its host or its workspace"
