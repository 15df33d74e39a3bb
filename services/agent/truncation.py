"""Notices a server that cuts its input without a word, as Ollama does. Only the tokens that it reports show that."""

import json
import re
from collections.abc import Iterable, Iterator

from deadreckon.projections import memory
from deadreckon.projections.task import Task
from deadreckon.schemas import events as ev
from deadreckon.services.agent.model import Message, PastReply, Request

# No window is smaller, so a lower count is that of a server that does not count.
_SMALLEST_WINDOW = 1024
# Tokenizers split text at least this finely before they merge anything.
_PIECE = re.compile(r"[^\w\n]?[^\W\d]+|\d{1,3}| ?[^\s\w]+")


def _fewest_tokens(texts: Iterable[str]) -> int:
    return sum(min(len(_PIECE.findall(text)), len(text) // 5) for text in texts)


def _texts(messages: list[Message]) -> Iterator[str]:
    for message in messages:
        if isinstance(message, str):
            yield message
            continue
        yield message.text
        for call in message.calls:
            yield from (json.dumps(call.arguments, ensure_ascii=False), call.result)


def window_if_cut(task: Task, request: Request, messages: list[Message], counted: int) -> int | None:
    """About how many tokens the server reads, if it counted fewer than this request must have."""
    texts = [request.system, *_texts(messages)]
    tools = [json.dumps([tool.description, tool.parameters]) for tool in request.tools]
    fewest, before = _fewest_tokens(texts) + _fewest_tokens(tools) // 2, 0  # templates word a schema their own way
    last = memory.last_reply(task) if request.turn is not None and task.only_grew else None
    if last is not None and last.form == request.form:
        before = last.usage.input_tokens
        newest = max(index for index, message in enumerate(messages) if isinstance(message, PastReply))
        grown = before + _fewest_tokens(_texts(messages[newest:])) * 9 // 10
        fewest = max(fewest, grown - (_reasoning_tokens(task) if newest < len(messages) - 1 else 0))
    # A count that is exactly a usual window is no chance, if the request is about that long.
    is_clamped = 1 in (counted.bit_count(), (counted + 1).bit_count()) and counted > _SMALLEST_WINDOW
    is_short = 0 < counted < (sum(map(len, [*texts, *tools])) // 3 if is_clamped else 0) or 0 < counted < fewest
    return max(counted, before) if is_short and max(counted, before) >= _SMALLEST_WINDOW else None


def _reasoning_tokens(task: Task) -> int:
    """At most this much leaves the context at a user's message, when chat templates drop earlier reasoning."""
    kept = task.memory[task.compaction.keep_from if task.compaction else 0 :]
    return sum(entry.usage.output_tokens for entry in kept if isinstance(entry, ev.ModelReplied))
