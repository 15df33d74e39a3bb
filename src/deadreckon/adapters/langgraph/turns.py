"""Model turns, recorded through LangChain's cache hook, which also sees the turns that a graph streams."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.caches import BaseCache
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, Callbacks
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.runnables import ensure_config

from deadreckon.adapters.langgraph.parts import Packer
from deadreckon.adapters.langgraph.scope import Scope, fingerprint, locate
from deadreckon.adapters.ledgered import VERSION, checked_version, taking_turn
from deadreckon.adapters.odd_text import escaped
from deadreckon.errors import UsageError

Model = TypeVar("Model", bound=BaseChatModel)


def _question(prompt: str, model: str) -> tuple[Scope, str]:
    scope, node = locate(ensure_config(), "a recorded model")
    # Only what is said: a replayed reply has other usage figures, and may be part of the next prompt.
    said = [[each["kwargs"].get(key) or None for key in ("content", "tool_calls")] for each in json.loads(prompt)]
    return scope, f"turn/{fingerprint(node, said, model)}"


class _Turns(BaseCache):
    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        scope, stem = _question(prompt, llm_string)
        with scope.lock:
            if (turn := scope.saver.journal.recall_turn(f"{stem}/{scope.used[stem] + 1}")) is None:
                return None
            scope.used[stem] += 1
        replies = scope.saver.unpack(checked_version(stem, turn)["replies"])
        return [ChatGeneration(message=message, generation_info=info) for message, info in replies]

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        scope, stem = _question(prompt, llm_string)
        replies = [(each.message, each.generation_info) for each in return_val if isinstance(each, ChatGeneration)]
        usage = getattr(replies[0][0], "usage_metadata", None) or {}
        turn = {"version": VERSION, "replies": scope.saver.pack(replies, Packer())}
        tokens = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
        scope.saver.journal.record(scope.next_name(stem), turn, "turn", tokens)

    def clear(self, **kwargs: Any) -> None:
        raise UsageError("recorded turns cannot be cleared. Use another thread or another task.")


class _UnderWay(BaseCallbackHandler):
    """The cache does not hear of a request that fails."""

    run_inline = True

    def __init__(self) -> None:
        self._turns: dict[UUID, ExitStack] = {}

    def on_chat_model_start(self, *_: Any, run_id: UUID, **__: Any) -> None:
        with suppress(UsageError):  # the cache raises it too, and LangChain would only log it here
            task = locate(ensure_config(), "a recorded model")[0].saver.task
            self._turns.setdefault(run_id, ExitStack()).enter_context(taking_turn(task))

    def on_llm_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._turns.pop(run_id, ExitStack()).close()

    def on_llm_error(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self.on_llm_end(run_id=run_id)


def _with_ours(callbacks: Callbacks) -> Callbacks:
    if not isinstance(callbacks, BaseCallbackManager):
        return [*(callbacks or ()), _UnderWay()]
    manager = callbacks.copy()
    manager.add_handler(_UnderWay(), inherit=False)
    return manager


def recorded(model: Model) -> Model:
    """A copy of the chat model whose answers are kept, so that a node that starts over does not ask again."""
    if not isinstance(model, BaseChatModel):
        raise UsageError(
            f"recorded() takes a chat model, not a {type(model).__name__}. "
            "Write recorded(ChatOpenAI(...)), and bind tools to the result."
        )

    def should_stream(**options: Any) -> bool:
        """`model.stream()` asks with no run manager. Told no, it calls `invoke`; else it would pass by the cache."""
        return "run_manager" in options and model._should_stream(**options)

    def sendable(given: Any) -> Any:
        return escaped(model._convert_input(given))

    hooks = {"cache": _Turns(), "callbacks": _with_ours(model.callbacks)}
    return model.model_copy(update=hooks | {"_should_stream": should_stream, "_convert_input": sendable})
