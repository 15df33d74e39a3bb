"""What LangGraph keeps in a task: entries in its log, and the threads that they fold into."""

import threading
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, proxy

from langgraph._internal._constants import NULL_TASK_ID, RESUME
from langgraph.checkpoint.base import WRITES_IDX_MAP

from deadreckon.adapters.ledgered import VERSION, checked_version
from deadreckon.client.bridge import blocked_on
from deadreckon.client.program.blocking_task import BlockingTask
from deadreckon.client.program.steps import StepKind
from deadreckon.client.program.task import Task
from deadreckon.client.program.task_base import Tokens
from deadreckon.errors import UsageError

PREFIX = "langgraph/"

JournalRecord = dict[str, Any]
Place = tuple[str, str]
"""A namespace and a checkpoint's id."""


class Write(NamedTuple):
    path: str
    task: str
    position: int
    channel: str
    value: Any


@dataclass
class GraphCall:
    """One call of `invoke`, `stream` or `update_state`, over all the runs of the program."""

    checkpointed: bool = False
    wrote: bool = False
    took_answer: bool = False
    superseded: bool = False
    end: JournalRecord | None = None


@dataclass
class Thread:
    checkpoints: defaultdict[str, dict[str, JournalRecord]] = field(default_factory=lambda: defaultdict(dict))
    writes: defaultdict[Place, dict[tuple[str, int], Write]] = field(default_factory=lambda: defaultdict(dict))
    invocations: dict[str, GraphCall] = field(default_factory=dict)
    current: GraphCall = field(default_factory=GraphCall)
    answer_at: Place | None = None
    made: Counter[str] = field(default_factory=Counter)
    """How often this run of the program has got through an invocation with a given input."""

    def apply(self, entry: JournalRecord) -> None:
        match entry["op"]:
            case "checkpoint":
                self.checkpoints[entry["ns"]][entry["id"]] = entry
                self.current.checkpointed |= not entry["ns"]
            case "writes":
                held = self.writes[entry["ns"], entry["id"]]
                for position, channel, value in entry["writes"]:
                    # Errors, interrupts and resumes have negative positions, and the newest stands.
                    if position < 0 or (entry["task"], position) not in held:
                        held[entry["task"], position] = Write(entry["path"], entry["task"], position, channel, value)
                    if channel == RESUME:
                        self._note_answer(entry)
                self.current.wrote |= not entry["ns"]
            case "begin":
                if entry["has_input"]:
                    for earlier in self.invocations.values():
                        earlier.superseded = True
                self.current = self.invocations[entry["name"]] = GraphCall()
            case "end":
                self.invocations.setdefault(entry["name"], GraphCall()).end = entry
            case "drop":
                for ns, checkpoint_id in entry["places"]:
                    self.checkpoints[ns].pop(checkpoint_id, None)
                    self.writes.pop((ns, checkpoint_id), None)

    def _note_answer(self, entry: JournalRecord) -> None:
        """An answer that a node has taken is withdrawn, or after a crash the next interrupt() would take it too."""
        if entry["task"] == NULL_TASK_ID:
            self.answer_at = entry["ns"], entry["id"]
        else:
            self.current.took_answer = True
        # LangGraph stores the two from threads of its own, in either order.
        if self.answer_at is not None and self.current.took_answer:
            self.writes[self.answer_at].pop((NULL_TASK_ID, WRITES_IDX_MAP[RESUME]), None)


class Journal:
    """Every method blocks, and may be called from any thread, with either form of the task."""

    def __init__(self, task: Task | BlockingTask) -> None:
        self.task = task
        self.parts: dict[str, Any] = {}
        self.threads: defaultdict[str, Thread] = defaultdict(Thread)
        self.lock = threading.RLock()
        self._loaded = False

    def load(self) -> "Journal":
        with self.lock:
            if not self._loaded:
                reads = [self.task._start_recall(name) for name in blocked_on(self.task._start_names(PREFIX))]
                for entry in [blocked_on(read)[1] for read in reads]:
                    self._apply(entry)
                self._loaded = True
        return self

    def append(self, op: str, thread: str, **fields: Any) -> None:
        self.load().check_loaded()
        entry = self.record(f"{PREFIX}{uuid.uuid4().hex}", {"version": VERSION, "op": op, "thread": thread} | fields)
        with self.lock:
            self._apply(entry)

    def check_loaded(self) -> None:
        """LangGraph takes the unloading of a program for a node's error. It must not be stored or caught as one."""
        self.task._running.branches.check()

    def record(self, name: str, value: Any, kind: StepKind = "state", tokens: Tokens = (0, 0)) -> Any:
        return blocked_on(self.task._start_record(name, value, kind, tokens))

    def recall_turn(self, name: str) -> Any:
        return blocked_on(self.task._start_recall(name, "turn"))[1]

    def _apply(self, entry: JournalRecord) -> None:
        checked_version(f"{self.task.id}'s LangGraph state", entry)
        self.parts |= entry.pop("parts", {})
        match entry["op"]:
            case "delete":
                self.threads.pop(entry["thread"], None)
            case "copy":
                source, target = self.threads[entry["source"]], self.threads[entry["thread"]]
                for ns, checkpoints in source.checkpoints.items():
                    target.checkpoints[ns] |= checkpoints
                for place, writes in source.writes.items():
                    target.writes[place] |= writes
            case _:
                self.threads[entry["thread"]].apply(entry)


_journals: WeakKeyDictionary[Task | BlockingTask, Journal] = WeakKeyDictionary()


def journal_of(task: Task | BlockingTask) -> Journal:
    """Graphs in one task share a journal, so that each sees what the others wrote."""
    if not isinstance(task, Task | BlockingTask):
        raise UsageError(f"expected the task of `with client.task(...) as task`, not a {type(task).__name__}")
    return _journals.setdefault(task, Journal(proxy(task)))  # a proxy, or the key would never die
