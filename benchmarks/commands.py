"""Real work through `shell`, with the watch and the gateway on and off: is the result the same, and what does it cost?

It installs from the package registries that pip, uv and npm are set up for. All other servers are its own.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import programs
from support.git_server import GitServer
from support.rig import Rig, eventually
from support.scripts import DONE, shell, use
from support.web_service import BLOCK, WebService

BYTES_A_SECOND = 200e6 / 8
PACKAGES = "requests rich flask"
SUITES = {"waitress": "tests/test_functional.py", "werkzeug": "tests/test_serving.py"}
FOR_THE_SUITES = "pytest pytest-timeout ephemeral-port-reserve cryptography watchdog websockets"
# Each run of a workload has a new folder outside the workspace, so that no snapshot hides a difference.
IN_A_NEW_FOLDER = 'set -o pipefail; cd "$(mktemp -d -p "$SCRATCH")" && '
WEBSOCKET = "import sys, websockets.sync.client as c\nwith c.connect(sys.argv[1]) as s: s.send('hi'); print(s.recv())"
DEV_SERVER = """
import http.server, psycopg, sys
class Page(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with psycopg.connect(sys.argv[1]) as database:
            (answer,) = database.execute("SELECT 6 * 7").fetchone()
        self.send_response(200); self.end_headers(); self.wfile.write(b"%d" % answer)
server = http.server.HTTPServer(("127.0.0.1", 0), Page)
print(server.server_port, file=open("port", "w"), flush=True)
server.serve_forever()
"""


class Work(NamedTuple):
    name: str
    command: str
    """Its last line is its result."""
    before: tuple = ()
    is_cut_off_too: bool = False


class Paced(WebService):
    def _send_paced(self, call, body, mb):
        call.start(200, {"Content-Length": int(mb) * len(BLOCK)})
        began = time.monotonic()
        for count in range(int(mb)):
            time.sleep(max(0, began + count * len(BLOCK) / BYTES_A_SECOND - time.monotonic()))
            call.wfile.write(BLOCK)

    def _send_events(self, call, body):
        call.start(200, {"Transfer-Encoding": "chunked"})
        for count in range(50):
            call.chunk(b"data: %d\n" % count)
            time.sleep(0.02)
        call.chunk(b"")


def prepare(rig, stack, megabytes):
    def sh(command):
        subprocess.run(command, shell=True, cwd=rig.root, env=rig.env, check=True, capture_output=True)

    ours, bundle = rig.root / "ours.pem", rig.root / "bundle.pem"
    web, git = stack.enter_context(Paced(ours)), stack.enter_context(GitServer(rig.root / "git", ours))
    private = stack.enter_context(WebService(rig.root / "private.pem"))
    database = stack.enter_context(stack.enter_context(programs.postgres())()).info.dsn
    git.git("fetch", "--update-shallow", str(Path(__file__).parents[1]), "HEAD:refs/heads/main")
    system = Path(rig.env.get("SSL_CERT_FILE") or "/etc/ssl/certs/ca-certificates.crt")
    bundle.write_bytes(system.read_bytes() + ours.read_bytes())
    rig.env |= dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), str(bundle))
    rig.env |= {"SCRATCH": str(rig.root / "scratch"), "PYTHONPATH": ""}
    (rig.root / "scratch").mkdir()
    python = rig.root / "venv/bin/python"
    sh(f"uv venv --seed venv && uv pip install --python {python} {FOR_THE_SUITES} {' '.join(SUITES)}")
    sh(f"{python} -m pip download --no-deps --no-binary {','.join(SUITES)} {' '.join(SUITES)}")
    sh("for each in *.tar.gz; do tar xf $each; done")
    (rig.root / "socket_client.py").write_text(WEBSOCKET)
    (rig.root / "dev_server.py").write_text(DEV_SERVER)
    project = {"name": "p", "version": "0", "requires-python": ">=3.11", "dependencies": PACKAGES.split()}
    (rig.root / "project.toml").write_text(
        "[project]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in project.items())
    )
    listing, job = "| sort | cksum", use("start_job", command=f"{sys.executable} {rig.root}/dev_server.py '{database}'")
    port = rig.workspace / "port"
    own_roots = f"curl -sS --cacert {rig.root}/private.pem {private.url}"
    cut = {"is_cut_off_too": True}
    return [
        # A worker loads its gateway and its roots once. The other workloads run after this one.
        Work("A worker's first HTTPS request", f"curl -sS {web.url}"),
        Work("`pip install`", f"{python} -m pip install -q --no-cache-dir -t x {PACKAGES} && ls x {listing}", **cut),
        Work(
            "`uv sync`",
            f"cp {rig.root}/project.toml pyproject.toml && uv sync -q --no-cache && ls .venv/lib/*/* {listing}",
            **cut,
        ),
        Work("`npm install`", f"npm install --silent --cache cache express && ls node_modules {listing}", **cut),
        Work("`git clone`", f"git clone -q {git.remote} x && git -C x rev-parse HEAD", **cut),
        Work(f"A download of {megabytes} MB", f"curl -sS '{web.url}/paced?mb={megabytes}' | cksum", **cut),
        Work("The same at full speed", f"curl -sS '{web.url}/large?mb={megabytes}' | cksum"),
        Work("A streamed reply", f"curl -sSN -d x {web.url}/events | cksum"),
        Work("A WebSocket", f"{python} {rig.root}/socket_client.py wss://localhost:{web.port}/socket"),
        *([Work("`sudo`", "sudo -n id -u")] if shutil.which("sudo") else []),
        Work("A client with its own roots", own_roots, (shell(own_roots),)),
        Work(
            "A dev server as a job, with its database",
            f"for n in $(seq 20); do curl -sS -X POST http://localhost:$(cat {port}); done",
            (shell(f"rm -f {port}"), job, shell(f"until test -s {port}; do sleep 0.02; done")),
        ),
        *(
            Work(
                f"The tests of {name}",
                f"cd {rig.root}/{name}-*/ && {python} -m pytest -q -o addopts= {files} | tail -1 | sed 's/ in .*//'",
                **cut,
            )
            for name, files in SUITES.items()
        ),
    ]


def durations(rig, task):
    """Of each command, from its claim to its commit."""
    times = {}
    for event in rig.events(task):
        if event["type"] in ("attempt_started", "operation_confirmed"):
            times.setdefault(event["body"]["op"], []).append(datetime.fromisoformat(event["time"]).timestamp())
    commands = [op for op in rig.show(task)["operations"] if op["tool"] == "shell"]
    return [times[op["id"]][1] - times[op["id"]][0] for op in commands], commands[-1]["receipt"]


def run(rig, script, flag):
    """The seconds of each command, the last one's result, and the worker's peak memory in MB."""
    task = f"t{time.monotonic_ns()}"
    started = rig.start(*rig.task([*script, DONE], flag, id=task, tools=None))
    worker, peak = psutil.Process(started.process.pid), 0
    while started.process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, worker.memory_info().rss)
        time.sleep(0.1)
    started.wait()
    rig.cli("stop", task, "--all")
    seconds, receipt = durations(rig, task)
    lines = [line for line in receipt.splitlines() if line.startswith("[exit") or line[:1] not in "["]  # no remarks
    return seconds, lines[-1], peak / 1e6


def cut_off(rig, work, seconds):
    """Kill everything so long into the command, and run it again."""
    task, begun = f"t{time.monotonic_ns()}", rig.root / "begun"
    begun.unlink(missing_ok=True)
    command = shell(f">{begun}; {IN_A_NEW_FOLDER}{work.command}")
    arguments = rig.task([command, command, DONE], id=task, tools=None)
    rig.start(*arguments)
    eventually(begun.exists)
    time.sleep(seconds)
    rig.kill_everything()
    again = rig.start(*arguments)
    again.process.wait()
    return again.json["status"] + (" with a question" if again.json["inbox"] else "")


def compare(rig, script, repeats):
    runs = {"--no-gateway": [], "--gateway": []}
    for count in range(repeats):
        for flag in sorted(runs, reverse=count % 2):
            runs[flag].append(run(rig, script, flag))
    return runs.values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--only", default="", help="a pattern for the names of the workloads")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rig = Rig(Path(folder))
        stack.callback(rig.close)
        off, on = (
            statistics.median(each for seconds, _, _ in side for each in seconds) * 1000
            for side in compare(rig, [shell(f"echo {n}") for n in range(100)], options.repeats)
        )
        print(f"A command with no connection: {off:.1f} ms off, {on:.1f} ms on\n")
        print(
            "| Work | Off, s | On, s | Ratio | Worker's peak, MB | Result | Cut off and run again |\n"
            + "|---" * 7
            + "|"
        )
        first, *others = prepare(rig, stack, options.megabytes)
        warm_up = shell(first.command)
        for work in (each for each in (first, *others) if re.search(options.only, each.name)):
            repeats = 1 if "download" in work.name else options.repeats  # its server sets the time
            sides = [
                *compare(
                    rig,
                    [*[warm_up] * (work is not first), *work.before, shell(IN_A_NEW_FOLDER + work.command)],
                    repeats,
                )
            ]
            off, on = (statistics.median(seconds[-1] for seconds, _, _ in side) for side in sides)
            results = {result for side in sides for _, result, _ in side}
            verdict = f"{'the same' if len(results) == 1 else 'DIFFERENT'}: {' / '.join(sorted(results))[:120]}"
            again = cut_off(rig, work, chance.uniform(0.1, 0.9) * min(on, 10)) if work.is_cut_off_too else ""
            peak = max(each for _, _, each in sides[1])
            print(
                f"| {work.name} | {off:.2f} | {on:.2f} | {on / off:.2f} | {peak:.0f} | {verdict} | {again} |",
                flush=True,
            )
            shutil.rmtree(rig.root / "scratch")
            (rig.root / "scratch").mkdir()


if __name__ == "__main__":
    main()
