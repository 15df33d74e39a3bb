"""The soak's processes. It signals only those that it started."""

import json
import multiprocessing
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from deadreckon.cli.main import main
from deadreckon.host import nats_server
from deadreckon.host.home import Home
from soak.model import StubbornModel
from soak.receiver import Receiver
from support import programs
from support.ports import free_ports
from support.rig import lives

POOL = "soak"
LEASE_SECONDS = 1.0
HOMES = ("a", "b")
WORKERS = tuple(f"{home}{number}" for home in HOMES for number in (1, 2, 3))
_USERS_SETTING = re.compile("^(DEADRECKON|AWS|OPENAI)_|_proxy$", re.IGNORECASE)
_HERE = Path(__file__).parent
_WORKER = ("agent", "snapshotter", "executor", "--tools", str(_HERE / "tools.py"))


def _serve(arguments, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(output.parent)
    os.umask(0o022)
    for descriptor, suffix in ((1, ".out"), (2, ".log")):
        os.dup2(os.open(output.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["deadreckon", "serve", *arguments, "--pool", POOL, "--json"]
    main()


class Member:
    """One life of a service."""

    def __init__(self, child, output=None):
        self.child, self.process, self._output, self._worker = child, psutil.Process(child.pid), output, None
        self.paused = False

    @property
    def worker(self):
        """Its id, once it has said that it is ready."""
        if self._worker is None and self._output is not None:
            with suppress(OSError, ValueError):
                self._worker = json.loads(self._output.with_suffix(".out").read_text())["worker"]
        return self._worker

    def signal(self, number):
        """Whether it was alive to get it."""
        with suppress(psutil.NoSuchProcess):
            if lives(self.process):
                self.process.send_signal(number)
                return True
        return False

    def kill(self):
        struck = self.signal(signal.SIGKILL)
        while lives(self.process):
            time.sleep(0.002)
        return struck


class Fleet:
    def __init__(self, root, s3):
        self.root, self.members, self._s3, self._lives = root, {}, s3, 0
        self._server_home, self._server = Home(root / "server"), ExitStack()
        self._server_lock = self._server_home.lock("nats")
        self._server_lock.acquire()
        self._port = str(free_ports(1)[0])
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload(["soak.preload"])
        self.members["s3"] = Member(s3.process)
        (root / "logs").mkdir()

    def start(self, name):
        if name == "nats":
            self._server.close()
            (self._server_home.run / "nats.port").write_text(self._port)
            guard = self._server.enter_context(nats_server.running(self._server_home, self._server_lock))
            (server,) = (each for each in psutil.Process(guard.pid).children() if each.name() == "nats-server")
            os.environ["DEADRECKON_NATS_URL"] = nats_server.url(self._server_home)
            self.members[name] = Member(server)
        elif name == "s3":
            self.members[name].child.wait()
            with open(self.root / "s3" / "log", "a") as log:
                server = subprocess.Popen(self._s3.process.args, cwd=self.root / "s3", stdout=log, stderr=log)
            self.members[name] = Member(server)
        else:
            self._lives += 1
            output = self.root / "logs" / f"{self._lives:05}-{name}"
            # The reconciler has a home of its own, so it learns of deaths as it would on another machine.
            home, arguments = (name[0], _WORKER) if name in WORKERS else (name, (name,))
            environment = {**os.environ, "DEADRECKON_HOME": str(self.root / home)}
            child = self._forks.Process(target=_serve, args=(arguments, environment, output))
            child.start()
            self.members[name] = Member(child, output)

    def wipe(self, home):
        """With its workers dead. A command that outlived them goes on in a folder that nobody will look at."""
        for folder in (Home(self.root / home).workspaces, Home(self.root / home).cache):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder.rename(self.root / f"wiped-{secrets.token_hex(4)}"), ignore_errors=True)

    def close(self):
        for member in reversed(self.members.values()):
            member.kill()
        self.members["s3"].child.wait()
        self._server.close()
        self._server_lock.release()


@contextmanager
def running(root, gateway):
    """Yields the fleet, the receiving service and the model. Meanwhile this process's environment points at them."""
    (root / "s3").mkdir()
    (root / "deadreckon.toml").write_text(f"lease_seconds = {LEASE_SECONDS}\ngateway = {json.dumps(gateway)}\n")
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("DEADRECKON_", "AWS_", "OPENAI_"))
    }
    kept = {name: value for name, value in os.environ.items() if not _USERS_SETTING.search(name)}
    with (
        mock.patch.dict(os.environ, kept, clear=True),
        programs.seaweedfs(root / "s3") as s3,
        Receiver() as receiver,
        Receiver() as direct,
        StubbornModel() as model,
    ):
        direct.effects = receiver.effects  # an address of its own, since that is all that is known of such a client
        os.environ.update(DIRECT_URL=direct.url, OPENAI_BASE_URL=f"{model.url}/v1")
        os.environ.update(s3.environment, SERVICE_URL=receiver.url, PYTHONPATH=str(_HERE.parent))
        os.environ.update(DEADRECKON_STORE=s3.new_store(versioned=False), DEADRECKON_HOME=str(root / "user"))
        os.environ.update(DEADRECKON_CONFIG=str(root / "deadreckon.toml"))
        fleet = Fleet(root, s3)
        try:
            for name in ("nats", "control", "reconciler", "agent", *WORKERS):
                fleet.start(name)
            yield fleet, receiver, model
        finally:
            fleet.close()
