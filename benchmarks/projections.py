"""How fast the projection is rebuilt from NATS, and answers. See docs/how-it-works/benchmarks.md.

uv run python benchmarks/projections.py [--events 1000000] [--repeats 3]
"""

import argparse
import hashlib
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from pathlib import Path

import anyio
import nats

from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.host.nats_server import find_binary
from deadreckon.runtime.connection import connect
from deadreckon.schemas import envelope, subjects, work
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.values import Payload, Setup, Snapshot, Usage
from deadreckon.services.projector import shipped
from deadreckon.services.projector.service import Projector

TASKS_AT_ONCE = 50
TURNS = 160
READ_ALONE_EVENTS = 100_000
START = datetime(2030, 1, 1, tzinfo=UTC)
TOOLS = {"read_file": Contract("none"), "edit_file": Contract("workspace"), "open_ticket": Contract(key_ttl=86_400)}
QUERIES = {
    "Events by type": "SELECT type, count(*) FROM events GROUP BY 1",
    "Operations by tool and state": "SELECT tool, state, count(*) FROM operations GROUP BY ALL",
    "One task's messages": "FROM messages WHERE task = 'task-7' ORDER BY n, part",
    "A search of all messages": "SELECT task, n FROM messages WHERE text LIKE '%needle%'",
    "JSON of all replies": "SELECT body ->> 'model', count(*) FROM events WHERE type = 'model_replied' GROUP BY 1",
    **{f"`{query.name}`": query.sql for query in shipped.queries()},
}


def story(chance: random.Random, words: str) -> Iterator[ev.Body]:
    """One task. Of its outside actions, one in 10 needs approval, and one in 20 is cut off by a crash."""

    def text(length: int) -> str:
        return words[(start := chance.randrange(len(words) - length)) : start + length]

    def digest() -> str:
        return chance.randbytes(32).hex()

    epoch = 1
    yield ev.TaskSubmitted(Payload(text(200)), digest(), Setup("openai:model", workspace="/workspace"))
    yield ev.LeaseAcquired(epoch, "worker")
    yield ev.RecoveryFinished(epoch, 0.1)
    for turn in range(1, TURNS):
        op, tool, attempt = f"op-{turn}", chance.choice(list(TOOLS)), 1
        intent = ev.Intent(op, digest()[:36], f"call-{turn}", tool, Payload({"text": text(80)}))
        yield ev.ModelReplied(turn, turn, "model", Payload(text(120)), (intent,), usage=Usage(300 * turn, 80))
        if tool == "open_ticket" and chance.random() < 0.1:
            yield ev.ApprovalRequested(op, 1, "it needs approval")
            yield ev.ApprovalGranted(op, 1, START + timedelta(days=365))
        yield ev.AttemptStarted(op, attempt, epoch, TOOLS[tool], fingerprint := digest())
        if tool == "open_ticket" and chance.random() < 0.05:
            yield ev.LeaseExpired(epoch, "its process is dead")
            epoch, attempt = epoch + 1, 2
            yield ev.LeaseAcquired(epoch, "worker")
            yield ev.OperationUnknown(op, "the lease ended with no result")
            yield ev.RecoveryFinished(epoch, 0.4, (ev.PhaseRecord("restore", 0.3),))
            yield ev.AttemptStarted(op, attempt, epoch, TOOLS[tool], fingerprint)
        snapshot = None if tool == "read_file" else Snapshot(digest(), 900, 10**7, 4000, 4000 * turn)
        yield ev.OperationConfirmed(op, Payload(text(300)), snapshot)
    yield ev.ModelReplied(TURNS, TURNS, "model", Payload(text(200)))
    yield ev.ExchangeClosed("completed")
    yield ev.LeaseReleased(epoch, dormant=True)


def stream() -> Iterator[tuple[str, bytes]]:
    """Tasks without end, some at a time, with their events interleaved."""
    chance, ticks = random.Random(0), count()
    vocabulary = [chance.randbytes(chance.randint(1, 4)).hex() for _ in range(5000)]
    words = " ".join(chance.choices(vocabulary, k=500_000))

    def sealed(task: str) -> Iterator[tuple[str, bytes]]:
        prev = ""
        for n, body in enumerate(story(chance, words), 1):
            at, event_id = START + timedelta(seconds=next(ticks)), chance.randbytes(12).hex()
            data = envelope.seal(body, task=task, n=n, event_id=event_id, time=at, actor="worker", prev=prev).data
            prev = hashlib.sha256(data).hexdigest()
            yield task, data

    tasks = (sealed(f"task-{number}") for number in count())
    running = list(islice(tasks, TASKS_AT_ONCE))
    while True:
        for slot, task in enumerate(running):
            if (event := next(task, None)) is None:
                running[slot] = next(tasks)
            else:
                yield event


@contextmanager
def server(folder: Path) -> Iterator[str]:
    """Without an fsync for each event, which would slow the loading and has no bearing on reads."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [find_binary(), "-a", "127.0.0.1", "-p", str(port), "-js", "-sd", str(folder)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr or () if "Server is ready" in line)
            yield f"nats://127.0.0.1:{port}"
        finally:
            process.kill()


async def load(url: str, events: int) -> int:
    size, client = 0, await nats.connect(url)
    for number, (task, data) in enumerate(islice(stream(), events), 1):
        size += len(data)
        if number % 2000 and number < events:
            await client.publish(subjects.events(task), data)
        else:  # an acknowledgement now and then, so that the server's queue cannot overflow
            await client.request(subjects.events(task), data, timeout=60)
    await client.close()
    return size


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


async def measure(home: Path, url: str, events: int, repeats: int) -> None:
    settings = Settings(home=home, nats_url=url, nats_sync_always=True, lease_seconds=60)
    async with connect(settings, keeps_alive=False) as context:
        size = await load(url, events)
        print(f"{events:,} events, {size / 1e6:,.0f} MB\n\n| | Events/s | Events per CPU second |\n|---|---|---|")

        began, cpu, read = time.perf_counter(), time.process_time(), 0
        while read < min(events, READ_ALONE_EVENTS):
            read += len(await context.log.stream.read(None, read))
        rates = read / (time.perf_counter() - began), read / (time.process_time() - cpu)
        row("Reading the stream alone", *(f"{rate:,.0f}" for rate in rates))

        async with background_tasks() as group:
            await group.start(Projector(context).run)
            cpu = time.process_time()
            rebuilt = await context.calls.call("projector", subjects.SHARED, work.Reproject(), work.Reprojected)
            assert rebuilt.events == events, rebuilt
            row("Rebuilding", f"{events / rebuilt.seconds:,.0f}", f"{events / (time.process_time() - cpu):,.0f}")

            print("\n| Query | Seconds | CPU seconds |\n|---|---|---|")
            for name, sql in QUERIES.items():
                times = []
                for _ in range(repeats):
                    began, cpu = time.perf_counter(), time.process_time()
                    await context.calls.call("projector", subjects.SHARED, work.Query(sql), work.Rows)
                    times.append((time.perf_counter() - began, time.process_time() - cpu))
                row(name, *(f"{statistics.median(each):.2f}" for each in zip(*times, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, server(Path(root, "nats")) as url:
        anyio.run(measure, Path(root, "home"), url, arguments.events, arguments.repeats)


if __name__ == "__main__":
    main()
