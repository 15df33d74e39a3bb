"""What many parked and finished tasks cost, beside an empty home. Linux only. See docs/how-it-works/benchmarks.md.

uv run python benchmarks/parked.py [--tasks 10000] [--repeats 5] [--keep FOLDER]
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio
import msgspec
import nats
from msgspec.structs import replace

from deadreckon.host import nats_accounts
from deadreckon.host.home import Home
from deadreckon.host.nats_server import find_binary
from deadreckon.schemas import envelope, subjects
from measuring import compile_our_source

TOOLS = """
from deadreckon import Uncertain, tool

@tool(effect="none")
def read(): return "x" * 200

@tool(approval=True)
def pay(): return "paid"

@tool
def mail(): raise Uncertain("the connection broke")
"""
READ, DONE = {"calls": [{"tool": "read"}]}, {"text": "done"}
SCRIPTS = {
    "finished": [READ, DONE],
    "approval": [READ, {"calls": [{"tool": "pay"}]}, DONE],
    "unknown": [READ, {"calls": [{"tool": "mail"}]}, DONE],
    "timer": [READ, {"calls": [{"tool": "sleep", "args": {"seconds": 30 * 86_400}}]}, DONE],
    "message": [READ, DONE],
}
PARKED = ("approval", "unknown", "timer", "message")
SERVICES = ("nats", "control", "reconciler", "projector", "agent", "executor", "snapshotter")
IDLE_SECONDS = 10.0
QUIET_SHARE = 0.05


class Site:
    """A home, and the commands that are run on it."""

    def __init__(self, root: Path, name: str) -> None:
        self.root, self.home = root, Home(root / name)
        self.env = os.environ | {"DEADRECKON_HOME": str(self.home.path), "DEADRECKON_IDLE_SECONDS": "0.2"}
        self.tools = f"--tools={root}/tools.py"

    def cli(self, *arguments: str) -> str:
        done = subprocess.run([sys.executable, "-m", "deadreckon", *arguments], env=self.env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def run(self, script: str, *arguments: str) -> None:
        self.cli("run", f"Job {secrets.token_hex(4)}", f"--model=script:{self.root}/{script}.json", *arguments)

    def await_exit(self) -> None:
        while self.home.lock("nats").is_held() or self.home.lock("control").is_held():
            time.sleep(0.05)

    @contextmanager
    def serving(self, *groups: str) -> Iterator[dict[str, int]]:
        """A process for each group of services. Yields their ids."""
        with ExitStack() as stack:
            started = {}
            for group in groups:
                command = [sys.executable, "-m", "deadreckon", "serve", *group.split(), self.tools, "--json"]
                process = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
                stack.enter_context(process)
                stack.callback(process.kill)
                started[group] = process
                if "nats" in group:
                    process.stdout.readline()
            for group, process in started.items():
                assert "nats" in group or process.stdout.readline(), f"{group} did not start"
            yield {group: process.pid for group, process in started.items()}
        self.await_exit()


def samples(site: Site) -> dict[str, list[bytes]]:
    """The log of one real task of each kind."""

    def once_at_rest(kind: str) -> list[bytes]:
        while True:
            lines = site.cli("events", kind, "--json").encode().splitlines()
            if json.loads(lines[-1])["type"] == "lease_released":
                return lines

    with site.serving(" ".join(SERVICES)):
        for kind in SCRIPTS:
            site.run(kind, f"--id={kind}", "--pool=default", "--detach")
        once_at_rest("message")
        site.cli("rewind", "message", "--to", "1")
        return {kind: once_at_rest(kind) for kind in SCRIPTS}


def copy(log: list[bytes], task: str) -> Iterator[bytes]:
    previous, prompt = "", f"Look into ticket {task}, and tell its owner what you find."
    for event in map(envelope.decode, log):
        header = replace(event.envelope, task=task, id=secrets.token_hex(12), prev=previous)
        if header.n == 1:
            body = json.loads(bytes(header.body)) | {"prompt_hash": envelope.digest(prompt.encode())}
            body["prompt"]["value"] = prompt
            header = replace(header, body=msgspec.Raw(msgspec.json.encode(body)))
        data = msgspec.json.encode(header)
        previous = envelope.digest(data)
        yield data


async def load(site: Site, logs: dict[str, list[bytes]], tasks: int) -> None:
    """Through a server on the home's data that does not fsync each event."""
    config = json.loads((site.home.run / "nats.conf").read_text())
    del config["jetstream"]["sync_interval"], config["ports_file_dir"]
    (site.root / "loading.conf").write_text(json.dumps(config))
    command = [find_binary(), "--config", str(site.root / "loading.conf")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "for client connections" in line).split()[-1]
            password = (site.home.keys / "nats.password").read_text()
            client = await nats.connect(f"nats://{nats_accounts.OWNER}:{password}@{address}")
            for number in range(tasks):
                for kind in ("finished", PARKED[number % len(PARKED)]):
                    *first, last = copy(logs[kind], task := f"{kind}-{number}")
                    for data in first:
                        await client.publish(subjects.events(task), data)
                    # An acknowledgement now and then, so that the server's queue cannot overflow.
                    acknowledged = number % 50 == 0 or number == tasks - 1
                    await (
                        client.request(subjects.events(task), last, 60)
                        if acknowledged
                        else client.publish(subjects.events(task), last)
                    )
            await client.close()
        finally:
            server.terminate()


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int, name: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024 / 1e6


def shares(pids: dict[str, int], seconds: float) -> dict[str, float]:
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(seconds)
    return {name: (cpu_seconds(pid) - before[name]) / seconds for name, pid in pids.items()}


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compare(name: str, sites: list[Site], repeats: int, action: Callable[[Site], object], cold: bool = False) -> None:
    times: list[list[float]] = [[] for _ in sites]
    for _ in range(repeats):
        for site, seconds in zip(sites, times, strict=True):
            seconds.append(timed(lambda: action(site)))  # noqa: B023
            if cold:
                site.await_exit()
    empty, full = map(statistics.median, times)
    row(name, *(f"{statistics.median(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in times), f"{full / empty:.2f}")


def measure(root: Path, tasks: int, repeats: int) -> None:
    (root / "tools.py").write_text(TOOLS)
    for kind, script in SCRIPTS.items():
        (root / f"{kind}.json").write_text(json.dumps(script))
    sites = empty, full = [Site(root, f"empty-{secrets.token_hex(3)}"), Site(root, f"full-{tasks}")]
    if not full.home.path.exists():
        anyio.run(load, full, samples(full), tasks)
        with full.serving("nats control reconciler", "projector") as pids:
            seconds = timed(lambda: full.cli("sql", "SELECT 1"))
            print(f"The first projection took {seconds:.1f} s, and {megabytes(pids['projector'], 'VmHWM'):.0f} MB.")

    began = time.perf_counter()
    with full.serving(*SERVICES) as pids:
        ready = time.perf_counter() - began
        while max(shares(pids, 1.0).values()) > QUIET_SHARE:
            pass
        print(f"After a restart: ready in {ready:.1f} s, idle in {time.perf_counter() - began - 1:.1f} s.\n")
        pids = {name: pid for name, pid in pids.items() if name != "nats"}
        starts, idle = {name: cpu_seconds(pid) for name, pid in pids.items()}, shares(pids, IDLE_SECONDS)
        listed = json.loads(full.cli("list", "--json"))
        assert sum(task["status"] in ("waiting", "needs_decision") for task in listed) >= tasks
        print(f"| Seconds | Empty | {len(listed):,} tasks | Ratio |\n|---|---|---|---|")
        with empty.serving(*SERVICES):
            for command in ("--help", "list", "inbox"):
                compare(f"`{command}`", sites, repeats, lambda site: site.cli(command))  # noqa: B023
            compare("A new task in the pool", sites, repeats, lambda site: site.run("finished", "--pool=default"))
            compare("`run`", sites, repeats, lambda site: site.run("finished", site.tools))
        memory = {name: (megabytes(pid, "VmRSS"), megabytes(pid, "VmHWM")) for name, pid in pids.items()}
    compare("`list`, from cold", sites, repeats, lambda site: site.cli("list"), cold=True)
    compare("`run`, from cold", sites, repeats, lambda site: site.run("finished", site.tools), cold=True)
    print("\n| Service | RSS, MB | Peak | CPU seconds until idle | Idle CPU |\n|---|---|---|---|---|")
    for name in pids:
        row(name, *(f"{size:.0f}" for size in memory[name]), f"{starts[name]:.1f}", f"{idle[name]:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000, help="so many parked, and as many finished")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="keep the homes in this folder, and use the full one again")
    arguments = parser.parse_args()
    compile_our_source()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        root = (arguments.keep or Path(temporary)).absolute()
        root.mkdir(parents=True, exist_ok=True)
        measure(root, arguments.tasks, arguments.repeats)


if __name__ == "__main__":
    main()
