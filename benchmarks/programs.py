"""Registered programs: calls side by side, a large map, many that wait, and a message beside DBOS. Linux only.

uv run --group bench python benchmarks/programs.py [--only together,map,waiting,wake] [--scale 1]
See docs/how-it-works/benchmarks.md.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from parked import IDLE_SECONDS, QUIET_SHARE, megabytes, row, shares

import deadreckon
from comparison import engines, options
from comparison.processes import Process, running
from comparison.workers import programs
from measuring import compile_our_source, spread

REPEATS = 5
STARTS_AT_ONCE = 32
# A program is unloaded after a second. Each pause has this many messages, for each engine in turn.
PAUSES = {0.1: 60, 1.6: 30}


@contextmanager
def pool(area: Path) -> Iterator[tuple[Process, dict[str, object]]]:
    """A worker apart from the shared services, and what a client needs."""
    environment = {"DEADRECKON_HOME": str(area / "home"), "DEADRECKON_RATE_LIMIT": "1000000"}

    @contextmanager
    def serving(name: str, *arguments: str) -> Iterator[Process]:
        command = [sys.executable, "-m", "deadreckon", "serve", *arguments]
        with running(command, area / f"{name}.log", environment, stdout=subprocess.DEVNULL) as process:
            process.await_ready(lambda: "ready: serving" in process.log.read_text())
            yield process

    with (
        serving("hub", "nats", "control", "reconciler", "projector"),
        serving("worker", "agent", "executor", "snapshotter", "--tools", programs.__name__) as worker,
    ):
        yield worker, {"home": area / "home"}


def together(area: Path, scale: float) -> None:
    with pool(area) as (_, settings), deadreckon.connect(**settings) as client:
        seconds = [client.start(programs.eight, pool="default").result() for _ in range(REPEATS)]
    row("Eight keyed calls of 1 s, seconds", spread(seconds))


def large_map(area: Path, scale: float) -> None:
    sizes = round(1000 * scale), round(10_000 * scale)
    with pool(area) as (_, settings), deadreckon.connect(**settings) as client:
        rounds = [[client.start(programs.many, pool="default", count=n).result() / n for n in sizes] for _ in range(3)]
    for size, seconds in zip(sizes, zip(*rounds, strict=True), strict=True):
        row(f"A map of {size:,}, ms an item", spread([each * 1000 for each in seconds]))
    row("The large to the small, round by round", spread([large / small for small, large in rounds]))


def waiting(area: Path, scale: float) -> None:
    count = round(10_000 * scale)

    async def start_all(settings: dict[str, object]) -> None:
        numbers = iter(range(count))
        async with deadreckon.connect(**settings) as client:

            async def start() -> None:
                for n in numbers:
                    handle = await client.start(programs.patient, id=f"w{n}", pool="default", days=n % 2 * 30)
                    async for event in handle.events():  # so that the queue's limit is not reached
                        if event.type == "wait_started":
                            break

            await asyncio.gather(*(start() for _ in range(STARTS_AT_ONCE)))

    with pool(area) as (worker, settings):
        began, pids = time.perf_counter(), {"worker": worker.pid}
        asyncio.run(start_all(settings))
        while shares(pids, 2.0)["worker"] > QUIET_SHARE:
            pass
        seconds, share = time.perf_counter() - began - 2, shares(pids, IDLE_SECONDS)["worker"]
        with deadreckon.connect(**settings) as client:
            assert sum("'go'" in (task.reason or "") for task in client.tasks()) == count
            client.get("w0").send("green", "ci")
            assert client.get("w0").result() == "green"
        row(f"{count:,} programs are started and wait, seconds", f"{seconds:.0f}")
        row(
            "Their worker's memory, and its peak, MB",
            ", ".join(f"{megabytes(worker.pid, of):.0f}" for of in ("VmRSS", "VmHWM")),
        )
        row("Its share of a core", f"{share:.1%}")


def wake(area: Path, scale: float) -> None:
    """From just before the sender's call until the line after the receiver's, which is in another process."""
    from dbos import DBOSClient

    woken = area / "woken"
    os.mkfifo(woken)
    (area / "dbos").mkdir()
    area.chmod(0o711)
    with (
        open(os.open(woken, os.O_RDWR)) as times,
        pool(area) as (_, settings),
        deadreckon.connect(**settings) as ours,
        engines.Dbos.started(area / "dbos") as dbos,
    ):
        peer = dbos.serve("worker", [sys.executable, "-m", "comparison.workers.dbos_receiver", str(woken)])
        peer.await_ready(lambda: "receiving" in peer.log.read_text())
        theirs = DBOSClient(system_database_url=dbos.environment["POSTGRES_URL"])
        numbers = iter(range(10**6))

        def with_ours() -> Callable[[], object]:
            handle = ours.start(programs.receiver, pool="default", path=str(woken))
            return lambda: handle.send("go", "ci")

        def with_theirs() -> Callable[[], object]:
            name = f"w{next(numbers)}"
            theirs.send("starter", name, "start")
            return lambda: theirs.send(name, "go", "ci")

        for pause, count in PAUSES.items():
            samples: dict[object, list[float]] = {with_ours: [], with_theirs: []}
            for _ in range(max(2, round(count * scale)) + 1):
                for start, milliseconds in samples.items():
                    send = start()
                    times.readline()  # it is about to wait
                    time.sleep(pause)
                    began = time.monotonic()
                    send()
                    milliseconds.append((float(times.readline()) - began) * 1000)
            mine, peers = (each[1:] for each in samples.values())
            ratio = statistics.median(mine) / statistics.median(peers)
            row(
                f"A message after {pause:g} s of waiting, ms",
                f"{spread(mine)}; DBOS {spread(peers)}; ratio {ratio:.2f}",
            )


CASES = {"together": together, "map": large_map, "waiting": waiting, "wake": wake}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=options.some_of(CASES), default=list(CASES))
    parser.add_argument("--scale", type=float, default=1.0, help="of the numbers of items, tasks and messages")
    arguments = parser.parse_args()
    if "wake" in arguments.only and (lack := engines.Dbos.lacks()):
        parser.error(f"wake cannot run: {lack}")
    compile_our_source()
    print("| Median (range) | |\n|---|---|")
    for name in arguments.only:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as area:
            CASES[name](Path(area).resolve(), arguments.scale)


if __name__ == "__main__":
    main()
