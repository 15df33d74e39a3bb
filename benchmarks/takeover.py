"""How soon a standby has a task after kill -9 of its worker. See docs/how-it-works/benchmarks.md.

uv run python benchmarks/takeover.py [--repeats 5]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

TOOLS = """
import time
from deadreckon import Call, tool

@tool(effect="none")
def read(call: Call):
    time.sleep(600 if call.attempt == 1 else 0)

@tool(key_ttl=3600)
def pay(call: Call):
    time.sleep(600 if call.attempt == 1 else 0)
"""
CASES = {
    "Same host, an outside attempt open": ("a", "pay"),
    "Another host, no outside attempt open": ("b", "read"),
    "Another host, an outside attempt open": ("b", "pay"),
}
# A reconciler that has just started is slow to suspect anyone.
WARM_UP_SECONDS = 2.5


@contextmanager
def running(home: Path, url: str, *arguments: str) -> Iterator["subprocess.Popen[str]"]:
    """Each home stands for a host: only those that share one can see each other's locks."""
    env = os.environ | {"DEADRECKON_HOME": str(home), "DEADRECKON_NATS_URL": url}
    command = [sys.executable, "-m", "deadreckon", *arguments, "--json"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def lines(process: "subprocess.Popen[str]") -> Iterator[dict]:
    return map(json.loads, process.stdout or ())


def takeover(root: Path, standby_host: str, tool: str) -> float:
    (root / "tools.py").write_text(TOOLS)
    (root / "script.json").write_text(json.dumps([{"calls": [{"tool": tool}]}, {"text": "done"}]))
    worker = "serve", "agent", "executor", "--tools", str(root / "tools.py")
    with ExitStack() as stack:

        def start(host: str, url: str, *arguments: str) -> "subprocess.Popen[str]":
            process = stack.enter_context(running(root / host, url, *arguments))
            next(lines(process))
            return process

        start("hub", "", "serve", "nats", "control", "reconciler", "projector")
        url = (root / "hub/run/nats.url").read_text().strip()
        first = start("a", url, *worker)
        start("user", url, "run", "go", "--id=t", f"--model=script:{root}/script.json", "--pool=default", "--detach")
        events = lines(start("user", url, "events", "t", "--follow"))
        next(event for event in events if event["type"] == "attempt_started")
        start(standby_host, url, *worker)
        time.sleep(WARM_UP_SECONDS + random.random())
        killed = time.time()
        first.kill()
        recovered = next(event for event in events if event["type"] == "recovery_finished")
        return datetime.fromisoformat(recovered["time"]).timestamp() - killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    for name, case in CASES.items():
        seconds = []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
                seconds.append(takeover(Path(root), *case))
        print(f"| {name} | {statistics.median(seconds):.2f} | {min(seconds):.2f} to {max(seconds):.2f} |", flush=True)


if __name__ == "__main__":
    main()
