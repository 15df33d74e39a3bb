"""Replaces older turns by a summary in what the model is sent. The log keeps them all."""

from collections.abc import Awaitable, Callable
from typing import Literal

from deadreckon.projections import memory
from deadreckon.projections.task import Said, Task
from deadreckon.schemas.events import MemoryCompacted
from deadreckon.schemas.values import Payload, Setup, shorten
from deadreckon.services.agent.model import Answer, Message, Overflow, Request
from deadreckon.storage.payloads import excerpt

Cause = Literal["threshold", "overflow"]

_INSTRUCTION = (
    "Summarize this record of an agent's work, so that the agent can go on from the summary alone. "
    "Keep what was learnt, decided and changed, with exact names and paths, and what remains to be done."
)
_SMALLEST_TRANSCRIPT_BYTES = 2000
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")


def cut(task: Task, *, overflowed: bool) -> int | None:
    """The index in memory from which entries are kept, or None if there is nothing to compact."""
    start = task.compaction.keep_from if task.compaction else 0
    budget = min(task.setup.compact_at, task.context_tokens) // 4
    sizes = [memory.entry_tokens(entry) for entry in memory.entries(task, start)]
    keep = 1  # the model has not yet seen the last turn's results
    while keep < len(sizes) - 1 and sum(sizes[-keep - 1 :]) <= budget:
        keep += 1
    if keep < len(sizes):
        return len(task.memory) - keep
    return len(task.memory) if overflowed and sizes else None


def _transcript(task: Task, keep_from: int) -> bytes:
    lines = [f"Task: {shorten(task.prompt.text)}"]
    if task.compaction is not None:
        lines.append(task.compaction.recap.text)
    for entry in memory.entries(task, task.compaction.keep_from if task.compaction else 0, keep_from):
        if isinstance(entry, Said):
            lines.append(f"{'User' if entry.by_person else 'Runtime'}: {shorten(entry.content.text)}")
            continue
        lines += [f"Agent: {shorten(entry.reply.text.text)}"] if entry.reply.text.text else []
        for intent, result in zip(entry.reply.intents, entry.results, strict=True):
            lines.append(
                f"{intent.op} {intent.tool}({shorten(intent.args.text, 1000)}) -> {shorten(result.text, 2000)}"
            )
    return "\n".join(lines).encode()


def _first_size(task: Task, transcript: bytes) -> int:
    return min(len(transcript), 3 * task.setup.compact_at)


def _request(setup: Setup, transcript: bytes, size: int) -> Request:
    async def messages() -> list[Message]:
        return [excerpt(transcript, max(size, _SMALLEST_TRANSCRIPT_BYTES))]

    options = {name: value for name, value in setup.model_options.items() if name not in _TOOL_OPTIONS}
    return Request(None, _INSTRUCTION, messages, options=options)


def request(task: Task, keep_from: int, size: int | None = None) -> Request:
    """What `summarize` asks first, or once overflows have brought the record down to `size` bytes."""
    transcript = _transcript(task, keep_from)
    return _request(task.setup, transcript, size or _first_size(task, transcript))


async def summarize(
    task: Task, keep_from: int, cause: Cause, ask: Callable[[Request], Awaitable[Answer]]
) -> MemoryCompacted:
    """With the model's summary; if it cannot give one, with the head and tail of the record."""
    seen, setup, transcript = task.n, task.setup, _transcript(task, keep_from)
    longest, size = min(8000, setup.compact_at), _first_size(task, transcript)
    while True:
        try:
            answer = await ask(_request(setup, transcript, asked := size))
            break
        except Overflow:
            size //= 2
            if size < _SMALLEST_TRANSCRIPT_BYTES:
                answer = Answer("")
                break
    fallback = excerpt(transcript, max(2, min(longest, size)))
    summary = shorten(answer.text.strip() or fallback, max(longest, 2 * _SMALLEST_TRANSCRIPT_BYTES))
    return MemoryCompacted(keep_from, Payload(summary), cause, answer.usage, seen, asked, answer.request_digest)
