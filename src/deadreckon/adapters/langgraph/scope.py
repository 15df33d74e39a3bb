"""How a model or a tool finds its task, and a name that is the same when its node starts over."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_RUNTIME

from deadreckon.adapters.langgraph.checkpointer import Checkpointer
from deadreckon.adapters.odd_text import escaped
from deadreckon.errors import UsageError
from deadreckon.schemas.envelope import digest
from deadreckon.tools.arguments import canonical_json

SCOPE = "__deadreckon"


def fingerprint(*values: object) -> str:
    return digest(canonical_json(escaped(values)))[:24]


@dataclass
class Scope:
    """Lasts for one `invoke` or `stream`."""

    saver: Checkpointer
    used: Counter[str] = field(default_factory=Counter)
    lock: threading.RLock = field(default_factory=threading.RLock)
    _standing: defaultdict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """By stem, the calls that have not failed, each with the last pass through its node that made it."""

    def next_name(self, stem: str) -> str:
        with self.lock:
            self.used[stem] += 1
            return f"{stem}/{self.used[stem]}"

    def call_name(self, stem: str, config: RunnableConfig) -> str:
        """A node that a RetryPolicy starts over makes the same calls, but for those that did not happen."""
        this_pass = config["configurable"][CONFIG_KEY_RUNTIME].execution_info.node_attempt
        with self.lock:
            calls = self._standing[stem]
            name = next((name for name, made_in in calls.items() if made_in != this_pass), None) or self.next_name(stem)
            calls[name] = this_pass
        return name

    def give_up(self, name: str) -> None:
        with self.lock:
            self._standing[name.rpartition("/")[0]].pop(name, None)


def locate(config: RunnableConfig, what: str) -> tuple[Scope, tuple[str, str]]:
    """The scope, and the running node. Its namespace ends in an id that derives from the stored checkpoint."""
    given = config.get("configurable", {})
    if SCOPE not in given:
        raise UsageError(f"{what} runs only in a node of a durable graph. Write durable(graph, task).invoke(...)")
    return given[SCOPE], (str(given["thread_id"]), given["checkpoint_ns"])
