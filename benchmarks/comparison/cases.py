"""What is measured. Each case runs a job on a started engine, and gives its figure."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from comparison.effects import action_times, edit_times, lay_out_files, seconds_apart
from comparison.engines import ENGINES, Engine
from comparison.work import Job


@dataclass(frozen=True)
class Sample:
    value: float
    parts: dict[str, float] = field(default_factory=dict)


def _after_warm_up(times: list[float]) -> list[float]:
    return times[max(1, len(times) // 10) :]


def turn(engine: Engine, job: Job) -> Sample:
    engine.run(job)
    return Sample(1000 * seconds_apart(_after_warm_up(action_times(job))))


def throughput(engine: Engine, job: Job) -> Sample:
    engine.run(job)
    times = action_times(job)[job.tasks :]  # the first turns wait for each other
    return Sample(1 / seconds_apart(times[len(times) // 10 : len(times) * 9 // 10]))


def restart(engine: Engine, job: Job) -> Sample:
    engine.run(replace(job, kill_at=job.turns - 2))
    started, ended = engine.run(job)
    action_times(job)
    return Sample(ended - started)


def edit(engine: Engine, job: Job) -> Sample:
    lay_out_files(job)
    os.sync()
    engine.run(job)
    return Sample(1000 * seconds_apart(_after_warm_up(edit_times(job))))


def stored(engine: Engine, job: Job) -> Sample:
    engine.run(job)
    action_times(job)
    parts = {name: size / 1e6 for name, size in engine.stored().items()}
    return Sample(next(iter(parts.values())), parts)


@dataclass(frozen=True)
class Case:
    title: str
    measure: Callable[[Engine, Job], Sample]
    turns: int
    quick_turns: int
    tasks: int = 1
    engines: tuple[str, ...] = tuple(ENGINES)
    on_request: tuple[str, ...] = ()
    """Engines that take minutes or gigabytes here, and run only if they are named."""
    fewer_turns: dict[str, int] = field(default_factory=dict)
    """For an engine that is slow, and whose turns cost no less in a longer task."""
    more_is_better: bool = False
    repeated: bool = True
    by_command: bool = False

    @property
    def has_workspace(self) -> bool:
        return self.measure is edit

    def turns_for(self, engine: str, quick: bool) -> int:
        return min(self.quick_turns if quick else self.turns, self.fewer_turns.get(engine, self.turns))


_FILE = Case(
    "A turn that edits a file with a file tool, ms",
    edit,
    turns=400,
    quick_turns=4,
    engines=("agent", "own-loop", "dbos"),
    fewer_turns={"own-loop": 100, "dbos": 5},
)
# Our runs last for seconds, so that the projector, which gathers events before it writes, has its share in them.
CASES = {
    "turn": Case(
        "One task, ms a turn",
        turn,
        turns=1000,
        quick_turns=20,
        fewer_turns={"temporal": 100, "langgraph": 300, "langgraph-delta": 300},
    ),
    "many": Case(
        "64 tasks at once, turns a second",
        throughput,
        turns=60,
        quick_turns=3,
        tasks=64,
        fewer_turns={"temporal": 5, "langgraph": 12, "langgraph-delta": 12},
        more_is_better=True,
    ),
    "restart": Case("From a restart after kill -9 to the task's end, s", restart, turns=50, quick_turns=5),
    "file": _FILE,
    "command": replace(_FILE, title="A turn that edits a file with a command, ms", turns=100, by_command=True),
    "bytes": Case(
        "Stored in the log, MB",
        stored,
        turns=1000,
        quick_turns=20,
        on_request=("langgraph", "temporal"),
        repeated=False,
    ),
}
