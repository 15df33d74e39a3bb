"""Many simulated runs, shared among processes."""

import gc
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deadreckon.testing.simulator.deployment import RunResult
from deadreckon.testing.simulator.simulation import simulate

# Homes are synced to disk as ever, which in memory costs nothing.
_FAST_FOLDER = "/dev/shm"
_SEEDS_AT_A_TIME = 20


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=_FAST_FOLDER if os.access(_FAST_FOLDER, os.W_OK) else None) as root:
        yield Path(root).resolve()


def run_one(seed: int, *, trace: bool = False) -> RunResult:
    with scratch_folder() as root:
        return simulate(seed, root, trace=trace)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    gc.set_threshold(50_000)


def run_many(seeds: range, jobs: int) -> Iterator[RunResult]:
    """In the order of their seeds."""
    if jobs == 1 or len(seeds) <= _SEEDS_AT_A_TIME:
        yield from map(run_one, seeds)
        return
    with multiprocessing.get_context("spawn").Pool(jobs, _prepare_worker) as pool:
        yield from pool.imap(run_one, seeds, _SEEDS_AT_A_TIME)
