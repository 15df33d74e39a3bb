"""How a model or a tool finds its task, and a name that is the same when its node starts over."""

import threading
from collections import Counter
from dataclasses import dataclass, field

import msgspec
from langchain_core.runnables import RunnableConfig

from deadreckon.adapters.langgraph.checkpointer import Checkpointer
from deadreckon.errors import UsageError
from deadreckon.schemas.envelope import digest

SCOPE = "__deadreckon"


def fingerprint(*values: object) -> str:
    return digest(msgspec.json.encode(values, enc_hook=str, order="sorted"))[:24]


@dataclass
class Scope:
    """Lasts for one `invoke` or `stream`."""

    saver: Checkpointer
    used: Counter[str] = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def next_name(self, stem: str) -> str:
        with self.lock:
            self.used[stem] += 1
            return f"{stem}/{self.used[stem]}"


def locate(config: RunnableConfig, what: str) -> tuple[Scope, tuple[str, str]]:
    """The scope, and the running node. Its namespace ends in an id that derives from the stored checkpoint."""
    given = config.get("configurable", {})
    if SCOPE not in given:
        raise UsageError(f"{what} runs only in a node of a durable graph. Write durable(graph, task).invoke(...)")
    return given[SCOPE], (str(given["thread_id"]), given["checkpoint_ns"])
