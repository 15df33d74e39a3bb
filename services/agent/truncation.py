"""Notices a server that cuts its input without a word, as Ollama does. Only the tokens that it reports show that."""

import json
import re
from collections.abc import Iterable, Iterator

from deadreckon.projections.state import memory
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.services.agent.model import Message, PastReply, Request

_SMALLEST_WINDOW = 2000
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
    texts, tools = list(_texts(messages)), [json.dumps([tool.description, tool.parameters]) for tool in request.tools]
    fixed = _fewest_tokens([request.system]) + _fewest_tokens(tools) // 2  # templates word a schema their own way
    fewest, before = fixed + _fewest_tokens(texts), 0
    last = memory.last_reply(task) if request.turn is not None and task.memory.only_grew else None
    if last is not None and (last.model, last.form) == (task.setup.model, request.form):
        before = last.usage.input_tokens
        newest = max(index for index, message in enumerate(messages) if isinstance(message, PastReply))
        grown = before + _fewest_tokens(_texts(messages[newest:])) * 9 // 10
        fewest = max(fewest, grown - (_reasoning_tokens(task) if newest < len(messages) - 1 else 0))
    # A server that cuts keeps the tools and the newest message. One that reports less counts only what is not cached.
    kept_enough = counted >= _SMALLEST_WINDOW or before > counted >= fixed + _fewest_tokens(texts[-1:])
    long_enough = counted < sum(len(text.encode()) for text in (request.system, *texts, *tools)) // 3
    is_short = counted < fewest or (before > 0 and is_usual_window(counted))
    return max(counted, before) if is_short and kept_enough and long_enough else None


def is_usual_window(tokens: int) -> bool:
    """A power of two, or one less."""
    return tokens >= _SMALLEST_WINDOW and 1 in (tokens.bit_count(), (tokens + 1).bit_count())


def _reasoning_tokens(task: Task) -> int:
    """At most this much leaves the context at a user's message, when chat templates drop earlier reasoning."""
    kept = task.memory.entries[task.memory.compaction.keep_from if task.memory.compaction else 0 :]
    return sum(entry.usage.output_tokens for entry in kept if isinstance(entry, ev.ModelReplied))
