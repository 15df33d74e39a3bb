"""Real processes around a home of their own."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from deadreckon.testing.crash import Crash
from support.trees import GIT_ENVIRONMENT

PATIENCE = 60
SUPPORT = Path(__file__).parent
SERVICE_TOOLS = str(SUPPORT / "service_tools.py")


def crash_at(spec):
    """A fault point and a count, such as after:model_replied:2."""
    point, _, count = spec.rpartition(":")
    return Crash((point,), int(count))


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def eventually(condition, what="the condition", pause=0.01):
    """For things that announce themselves in no other way, such as the death of a process."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} never came about"
        time.sleep(pause)
    return result


def lives(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    def __init__(self, process, output, errors):
        self.process, self._output, self._errors = process, output, errors

    @property
    def out(self):
        return self._output.read_text(errors="replace")

    @property
    def data(self):
        return self._output.read_bytes()

    @property
    def err(self):
        return self._errors.read_text()

    @property
    def json(self):
        return strict_json(self.out)

    def says(self, text):
        eventually(lambda: self.process.poll() is not None or text in self.err + self.out, repr(text))
        assert text in self.err + self.out, self.err
        return self

    def wait(self, status=0):
        assert self.process.wait(PATIENCE) == status, f"exit status {self.process.returncode}\n{self.out}\n{self.err}"
        assert "Traceback" not in self.err, self.err
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


class Rig:
    def __init__(self, root):
        self.root, self.home, self.workspace = root, root / "home", root / "workspace"
        self.workspace.mkdir()
        (root / "output").mkdir()
        foreign = ("DEADRECKON_", "OPENAI_", "ANTHROPIC_", "AWS_", "GIT_", "OTEL_", "PYTHONDONTWRITEBYTECODE")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.env |= GIT_ENVIRONMENT | {"DEADRECKON_HOME": str(self.home), "DEADRECKON_ACTOR": "tester"}
        self.env |= {"TEST_RIG": secrets.token_hex(8), "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
        self.env["PYTHONPATH"] = str(SUPPORT.parent)
        self._commands = []

    def start(self, *arguments, crash=None, env=(), prefix=()):
        launcher = crash_at(crash).launcher if crash else ["-m", "deadreckon"]
        return self.launch([*prefix, sys.executable, "-P", *launcher, *map(str, arguments)], env)

    def launch(self, command, env=()):
        output, errors = (self.root / "output" / f"{len(self._commands)}.{kind}" for kind in ("out", "err"))
        with open(output, "w") as out, open(errors, "w") as err:
            process = subprocess.Popen(
                command, cwd=self.root, env=self.env | dict(env), stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
        self._commands.append(Command(process, output, errors))
        return self._commands[-1]

    def cli(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).wait(status)

    def crash(self, point, *arguments):
        return self.cli(*arguments, crash=point, status=-signal.SIGKILL)

    def script(self, replies, name="script"):
        path = self.root / f"{name}.json"
        path.write_text(json.dumps(replies))
        return f"script:{path}"

    def task(self, model, *more, id="t", tools=SERVICE_TOOLS, workspace=True):
        """The arguments of a `run`. `model` is a script's replies, or a model's name."""
        arguments = [
            "run",
            "do it",
            "--json",
            "--model",
            model if isinstance(model, str) else self.script(model, id or "s"),
        ]
        arguments += ["--id", id] if id else []
        arguments += ["--tools", tools] if tools else []
        return [*arguments, *(["--workspace", self.workspace] if workspace else []), *more]

    def tools(self, source):
        path = self.root / "tools.py"
        path.write_text("from deadreckon import *\n" + source)
        return path

    def show(self, task="t"):
        return self.cli("show", task, "--json").json

    def events(self, task="t"):
        return [strict_json(line) for line in self.cli("events", task, "--json").out.splitlines()]

    def sql(self, query):
        return self.cli("sql", query, "--json").json

    def processes(self):
        """Everything that descends from this rig's commands, by the tag that it inherited."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_RIG") == self.env["TEST_RIG"] and lives(process):
                    found.append(process)
        return found

    def running(self, *words):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if process.cmdline() == list(words):
                    found.append(process)
        return found

    def kill_everything(self):
        while victims := self.processes():
            for action in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another die
                for victim in victims:
                    with suppress(psutil.Error):
                        action(victim)
            eventually(lambda: not any(map(lives, victims)), "their death")
        for command in self._commands:
            command.kill()

    def close(self):
        self.kill_everything()
        for log in self.home.glob("logs/*.log"):
            assert "Traceback" not in log.read_text(), log.read_text()


def ledger(task):
    return [(op["tool"], op["state"], op["attempts"]) for op in task["operations"]]
