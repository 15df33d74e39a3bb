"""How far a run has come along the path that earlier runs recorded. Any thread may use it."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from deadreckon.projections.decide.authority import is_promised
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev

_LONGEST_OUTER_TIMEOUT_SECONDS = 3600.0


@dataclass(eq=False)
class Step:
    """One that is under way, or that has failed in this run."""

    name: str
    began_n: int
    began: float
    inner: list[str] = field(default_factory=list)
    """The names of the calls and steps that it has made."""


@dataclass(frozen=True)
class Failure:
    step: Step
    reason: str
    error: dict[str, Any] | None
    cancelled_after: float | None


_within: ContextVar[tuple[Step, ...] | None] = ContextVar("within", default=None)


class PathProgress:
    def __init__(self, state: Task, monotonic: Callable[[], float]) -> None:
        self._state, self._monotonic, self._lock = state, monotonic, threading.Lock()
        self._ahead = OrderedDict[str, int]()
        for n, name in sorted(state.program.path.items()):
            self._ahead.setdefault(name, n)  # a call that is made anew after a stop keeps its place
        self._earlier_failures = {name: list(each) for name, each in state.program.failures.items()}
        self._failures_met = Counter[str]()
        self._reached: set[str] = set()
        self._under_way: list[Step] = []
        self._unrecorded: list[Failure] = []
        self._began = self._monotonic()
        self.is_unloading: Callable[[], bool] = bool

    def reach(self, name: str, *, has_context: bool = True) -> None:
        """Without its context, as in a new thread, a call may belong to any step that is under way."""
        with self._lock:
            self._reached.add(name)
            self._ahead.pop(name, None)
            for step in _within.get() or (() if has_context else self._under_way):
                step.inner.append(name)

    def resume_from(self, name: str) -> None:
        """The program has read this value, and may rightly skip all that came before it."""
        n = self._state.program.positions.get(name, 0)
        with self._lock:
            while self._ahead and next(iter(self._ahead.values())) <= n:
                self._ahead.popitem(last=False)

    def is_reached(self, op: Operation) -> bool:
        return op.name in self._reached

    @property
    def progress(self) -> int | None:
        """It changes as the run comes on. None while a step is under way, after which it may."""
        return None if self._under_way else len(self._reached)

    @property
    def has_step_under_way(self) -> bool:
        return bool(self._under_way)

    def missed_before(self, op: Operation) -> str | None:
        """The first name that an earlier run recorded before this call, and that this run has not come to."""
        with self._lock:
            missed = next((name for name, n in islice(self._ahead.items(), 1) if n < op.intended_n), None)
        if missed is not None or op.epoch == self._state.leases.epoch or op.claimed_n or is_promised(op):
            return missed
        # It was recorded and never made, so a later run was free to take another action in its place.
        return self.missed_action(after_epoch=op.epoch)

    def missed_action(self, after_epoch: int = -1) -> str | None:
        with self._lock:
            calls = filter(None, map(self._state.program.calls.get, self._ahead))
            return next((op.name for op in calls if op.external and op.epoch > after_epoch), None)

    def begin(self, name: str) -> Step:
        return Step(name, self._state.chain.n, self._monotonic())

    @contextmanager
    def step(self, name: str) -> Iterator[Step]:
        step = self.begin(name)
        token = _within.set((*(_within.get() or ()), step))
        with self._lock:
            self._under_way.append(step)
        try:
            yield step
        finally:
            _within.reset(token)
            with self._lock:
                self._under_way.remove(step)

    def covered_by(self, step: Step) -> tuple[int, ...]:
        calls, positions = self._state.program.calls, self._state.program.positions
        return tuple({calls[name].intended_n if name in calls else positions.get(name, 0): 0 for name in step.inner})

    def earlier_failure(self, name: str) -> ev.StepFailed | None:
        """How this try at the step ended in an earlier run, if that run went on after a failure."""
        with self._lock:
            self._failures_met[name] += 1
            return next(iter(self._earlier_failures.get(name, [])[self._failures_met[name] - 1 :]), None)

    def note_failure(self, failure: Failure) -> None:
        """It is recorded only if the program goes on to something else. Until then the step can be tried again."""
        if self.is_unloading():  # which is the cause, and no part of the program's path
            return
        with self._lock:
            self._unrecorded.append(failure)

    def note_cancellation(self, step: Step) -> None:
        """The timeout may be around earlier steps too, which a later run skips in no time."""
        now = self._monotonic()
        seconds = min(now - self._began, now - step.began + _LONGEST_OUTER_TIMEOUT_SECONDS)
        self.note_failure(Failure(step, "a timeout or another cancellation", None, round(seconds, 3)))

    def note_success(self, name: str) -> None:
        """A later run need not meet the failures of its earlier tries, if the program did nothing in between."""
        with self._lock:
            self._unrecorded = [each for each in self._unrecorded if each.step.name != name]

    def take_failures(self, next_name: str) -> list[Failure]:
        with self._lock:
            taken = [each for each in self._unrecorded if each.step.name != next_name]
            self._unrecorded = [each for each in self._unrecorded if each.step.name == next_name]
        return taken
