"""One simulated run, all of it from one seed."""

import logging
import random
from pathlib import Path

import anyio

from deadreckon.errors import describe
from deadreckon.projections.views import timeline
from deadreckon.testing.simulator import clock
from deadreckon.testing.simulator.deployment import RECOVERY_SECONDS, Deployment, RunResult
from deadreckon.testing.simulator.faults import FaultyNetwork
from deadreckon.testing.simulator.registered.scenario import PoolScenario
from deadreckon.testing.simulator.scenario import Scenario, has_commands
from deadreckon.testing.simulator.world import world

PROGRAMS_EVERY = 4
_COUNTED = (
    "operation_unknown",
    "lease_expired",
    "evidence_recorded",
    "workspace_pending",
    "workspace_recovered",
    "workspace_questioned",
    "lease_regained",
    "path_left",
    "task_held",
    "request_intended",
    "command_reached",
    "reply_missed",
    "hold_met",
    "job_started",
    "wait_ended",
    "child_changed",
    "schedule_fired",
    "schedule_skipped",
)


def has_registered_programs(seed: int) -> bool:
    return seed % PROGRAMS_EVERY == PROGRAMS_EVERY - 1 and not has_commands(seed)


class _BugCollector(logging.Handler):
    def __init__(self, result: RunResult) -> None:
        super().__init__()
        self._result = result

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self._result.breaches.append(f"a service hit a bug: {self.format(record)}")


def simulate(seed: int, root: Path, *, trace: bool = False) -> RunResult:
    """`root` is an empty folder for the hosts' homes."""
    result, network = RunResult(seed), FaultyNetwork(random.Random(seed))
    runs: list[Deployment] = []

    async def main() -> None:
        async with world(seed, network) as fleet:
            runs.append((PoolScenario if has_registered_programs(seed) else Scenario)(fleet, network, root, result))
            with anyio.fail_after(10 * RECOVERY_SECONDS):
                await runs[0].play()
            result.counts["seconds"] += round(anyio.current_time())

    logger, bugs = logging.getLogger("deadreckon"), _BugCollector(result)
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(bugs)
    try:
        clock.run(main)
    except Exception as error:
        result.breaches.append(f"the run ended with {describe(error)}")
        if trace:
            logging.getLogger().exception("the run ended")
    finally:
        logger.removeHandler(bugs)
        logger.propagate = propagated
    oracle = runs[0].oracle
    result.breaches[:0] = oracle.breaches
    result.counts.update(network.injected, events=len(oracle.stored), effects=len(runs[0].service.effects))
    result.counts.update(event.envelope.type for *_, event in oracle.stored if event.envelope.type in _COUNTED)
    result.counts.update(oracle.files.counts)
    for at, task, event in oracle.stored if trace else ():
        head = event.envelope
        line = f"{head.task} {head.n:>3} {head.type:<21}{timeline.describe(task, event)}"
        result.trace.append((at, line.replace(str(root), "").rstrip()))
    result.trace = sorted(result.trace, key=lambda each: each[0]) if trace else []
    return result
