"""Replaces older turns by a summary in what the model is sent. The log keeps them all."""

from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec.structs import replace

from deadreckon.projections.state import memory
from deadreckon.projections.state.task import Said, Task
from deadreckon.schemas.events import MemoryCompacted
from deadreckon.schemas.values import Payload, RequestForm, Setup, shorten
from deadreckon.services.agent.model import Answer, BadRequest, Message, Overflow, Request
from deadreckon.storage.payloads import excerpt

Cause = Literal["threshold", "overflow"]

_INSTRUCTION = (
    "Summarize this record of an agent's work, so that the agent can go on from the summary alone. "
    "Keep what was learnt, decided and changed, with exact names and paths, and what remains to be done."
)
_SMALLEST_TRANSCRIPT_BYTES = 2000
_UNKNOWN_WINDOW_THRESHOLD = 100_000
_SUMMARY_CHARS = 16_000
_BYTES_PER_TOKEN = 3
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")


def threshold(task: Task, form: RequestForm | None) -> int:
    """The last quarter of a window is left for the results of one turn, and for the reply."""
    return task.setup.compact_at or (form.window * 3 // 4 if form and form.window else _UNKNOWN_WINDOW_THRESHOLD)


def due(task: Task, threshold: int) -> int | None:
    """Once a turn: a long prompt may keep the context past the threshold whatever is summarized."""
    too_long = task.memory.context_tokens > threshold and not task.memory.asking.compacted
    return cut(task, threshold, overflowed=False) if too_long else None


def cut(task: Task, threshold: int, *, overflowed: bool) -> int | None:
    """The index in memory from which entries are kept, or None if there is nothing to compact."""
    start = task.memory.compaction.keep_from if task.memory.compaction else 0
    budget = min(threshold, task.memory.context_tokens) // 4
    sizes = [memory.entry_tokens(entry) for entry in memory.entries(task, start)]
    keep, kept_size = 1, sum(sizes[-1:])  # the model has not yet seen the last turn's results
    while keep < len(sizes) - 1 and (kept_size := kept_size + sizes[-keep - 1]) <= budget:
        keep += 1
    if keep < len(sizes):
        return len(task.memory.entries) - keep
    return len(task.memory.entries) if overflowed and sizes else None


def _transcript(task: Task, keep_from: int) -> bytes:
    lines = [f"Task: {shorten(task.prompt.text)}"]
    if task.memory.compaction is not None:
        lines.append(task.memory.compaction.recap.text)
    for entry in memory.entries(task, task.memory.compaction.keep_from if task.memory.compaction else 0, keep_from):
        if isinstance(entry, Said):
            lines.append(f"{'User' if entry.by_person else 'Runtime'}: {shorten(entry.content.text)}")
            continue
        lines += [f"Agent: {shorten(entry.reply.text.text)}"] if entry.reply.text.text else []
        for intent, result in zip(entry.reply.intents, entry.results, strict=True):
            call = f"{intent.op} {intent.tool}({shorten(intent.args.text, 1000)})"
            lines.append(f"{call} -> {shorten(result.text, 2000)}")
    return "\n".join(lines).encode()


def _uncached(form: RequestForm | None) -> RequestForm | None:
    """Nothing would read what a summary's request wrote to the cache."""
    return form and replace(form, cached=False)


def _request(setup: Setup, transcript: bytes, size: int, form: RequestForm | None) -> Request:
    async def messages() -> list[Message]:
        return [excerpt(transcript, max(size, _SMALLEST_TRANSCRIPT_BYTES))]

    options = {name: value for name, value in setup.model_options.items() if name not in _TOOL_OPTIONS}
    return Request(None, _INSTRUCTION, messages, options=options, form=form or RequestForm())


def first_request(task: Task, keep_from: int, threshold: int, form: RequestForm | None) -> Request:
    """What `summarize` asks first."""
    return _request(task.setup, _transcript(task, keep_from), _BYTES_PER_TOKEN * threshold, _uncached(form))


def answered_request(task: Task, compacted: MemoryCompacted, form: RequestForm) -> Request:
    size = compacted.record_bytes or _BYTES_PER_TOKEN * threshold(task, form)
    return _request(task.setup, _transcript(task, compacted.keep_from), size, form)


async def summarize(
    task: Task,
    keep_from: int,
    cause: Cause,
    threshold: int,
    form: RequestForm | None,
    ask: Callable[[Request], Awaitable[Answer]],
) -> MemoryCompacted:
    """With the model's summary; if it cannot give a whole one, with the head and tail of the record."""
    seen, setup, transcript, form = task.chain.n, task.setup, _transcript(task, keep_from), _uncached(form)
    longest, size = min(_SUMMARY_CHARS, threshold), min(len(transcript), _BYTES_PER_TOKEN * threshold)
    answer = None
    while answer is None:
        try:
            answer = await ask(_request(setup, transcript, asked := size, form))
        except (Overflow, BadRequest) as error:
            size //= 2
            if size < _SMALLEST_TRANSCRIPT_BYTES:
                if isinstance(error, BadRequest):  # so it was not about the size
                    raise
                answer = Answer("")
    text = answer.text.strip() if answer.ending == "whole" else ""
    fallback = excerpt(transcript, max(2, min(longest, size)))
    summary = shorten(text or fallback, max(longest, 2 * _SMALLEST_TRANSCRIPT_BYTES))
    return MemoryCompacted(keep_from, Payload(summary), cause, answer.usage, seen, asked, answer.request_digest, form)
