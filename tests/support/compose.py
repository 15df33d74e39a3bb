"""Starts what compose.yaml describes as plain processes, with the same commands, settings and health checks.

Volumes become folders, and each container gets two loopback addresses: one for its name, and one for its own loopback.
"""

import itertools
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from deadreckon.client.control import ControlClient
from deadreckon.config import settings
from deadreckon.host import nats_server
from deadreckon.runtime.connection import connect
from support.programs import program
from support.rig import eventually

PROJECT = Path(__file__).parents[2]
_networks = itertools.count(1)


def model(**variables):
    """compose.yaml as Docker Compose itself reads it."""
    command = [program("docker-compose", "docker-compose"), "--profile", "*", "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return json.loads(subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, check=True).stdout)


def metrics(url):
    with build_opener(ProxyHandler({})).open(f"{url}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


class Container:
    def __init__(self, compose, name, number):
        self._compose, self.name, self.spec = compose, name, compose.services[name]
        self.address = compose.addresses[name] if number == 0 else compose.new_address()
        servers = [name for name, spec in compose.services.items() if "image" in spec]
        self._words = {server: compose.addresses[server] for server in servers} | {"0.0.0.0": self.address}
        # Ours listen on every address and are asked on loopback. The store keeps its loopback to itself.
        self._words["127.0.0.1"] = compose.new_address() if name == "seaweedfs" else self.address
        self.mounts, self.command = {}, None
        for volume in sorted(self.spec.get("volumes", ()), key=lambda volume: volume["target"]):
            source = compose.volumes / volume.get("source", f"{name}.{number}")
            source = source / volume.get("volume", {}).get("subpath", "")
            if not volume.get("volume", {}).get("subpath"):
                source.mkdir(parents=True, exist_ok=True)
            assert source.is_dir(), f"{name} mounts {source}, which nothing has made"
            if os.path.dirname(volume["target"]) in self.mounts:
                Path(self.outside(volume["target"])).symlink_to(source)
            else:
                self.mounts[volume["target"]] = str(source)

    def outside(self, text):
        """What a path or an address in the container stands for."""
        hosts = "|".join(map(re.escape, self._words))
        text = re.sub(rf"(^|//|[=,])({hosts})(?=$|[:,])", lambda match: match[1] + self._words[match[2]], text)
        return re.sub(r"(^|=)(/[\w/-]+)", self._path, text)

    def _path(self, match):
        for target, source in self.mounts.items():
            if Path(match[2]).is_relative_to(target):
                return match[1] + source + match[2].removeprefix(target)
        assert not match[2].startswith(("/fleet", "/data")), f"{self.name} has not mounted {match[2]}"
        return match[0]

    @property
    def environment(self):
        environment = {name: value for name, value in self.spec.get("environment", {}).items() if value is not None}
        return {name: self.outside(value) for name, value in environment.items()} | self._compose.settings

    def start(self, *arguments, env=()):
        image, rig = self.spec.get("image", "").partition(":")[0], self._compose.rig
        foreign = {"nats": nats_server.find_binary(), "chrislusf/seaweedfs": program("weed", "seaweedfs")}
        entry = (
            [foreign[image]] if image else [sys.executable, "-P", "-m", *(self.spec["entrypoint"] or ["deadreckon"])]
        )
        words = [*map(str, arguments)] or [self.outside(word) for word in self.spec["command"]]
        self.command = rig.launch([*entry, *words], self.environment | dict(env))
        return self

    def healthy(self):
        assert self.command.process.poll() is None, self.command.err
        check = [self.outside(word) for word in self.spec["healthcheck"]["test"][1:]]
        return subprocess.run(check, env={"PATH": os.environ["PATH"]}).returncode == 0

    def ready(self):
        eventually(self.healthy, f"the health of {self.name}", pause=0.1)
        return self

    def metrics(self):
        return metrics(f"http://{self.address}:9464")


class Compose:
    def __init__(self, rig, name="fleet", tools="", **settings):
        self.rig, self.volumes, self.sources = rig, rig.root / name, rig.root / "sources"
        self.settings = {f"DEADRECKON_{setting.upper()}": str(value) for setting, value in settings.items()}
        self.sources.mkdir(exist_ok=True)
        self.services = model(DEADRECKON_SOURCES=str(self.sources), DEADRECKON_TOOLS=tools)["services"]
        self._network, self._hosts = f"127.{os.getpid() % 250 + 1}.{next(_networks)}", itertools.count(1)
        self.addresses = {name: self.new_address() for name in self.services}
        self.containers = {name: [] for name in self.services}
        rig.env["NO_PROXY"] = "*"

    def new_address(self):
        return f"{self._network}.{next(self._hosts)}"

    def __getitem__(self, name):
        if not self.containers[name]:
            self.add(name)
        return self.containers[name][0]

    def add(self, name):
        self.containers[name].append(Container(self, name, len(self.containers[name])))
        return self.containers[name][-1]

    def up(self, *names, **scale):
        """These services, or all, each after what it depends on."""
        started = []
        for name in names or [name for name, spec in self.services.items() if not spec.get("profiles")]:
            started += self._start(name, scale)
        for container in started:
            container.ready() if "healthcheck" in container.spec else container.command.wait()
        return self

    def _start(self, name, scale):
        if self.containers[name]:
            return []
        needs = self.services[name].get("depends_on", {})
        started = [container for need in needs for container in self._start(need, scale)]
        for need, terms in needs.items():
            self[need].ready() if terms["condition"] == "service_healthy" else self[need].command.wait()
        return started + [self.add(name).start() for _ in range(scale.get(name, 1))]

    def cli(self, *arguments, status=0, token=None):
        return self["cli"].start(*arguments, env={"DEADRECKON_TOKEN": token} if token else {}).command.wait(status)

    def token(self, actor, *roles):
        return self.cli("token", "create", actor, *(f"--role={role}" for role in roles)).out.strip()

    def script(self, replies, name="script"):
        (self.sources / f"{name}.json").write_text(json.dumps(replies))
        return f"script:{self.sources / name}.json"

    def settings_of(self, name, **more):
        return settings.load(self[name].environment | {"DEADRECKON_CONFIG": os.devnull} | more)

    @asynccontextmanager
    async def client(self):
        async with connect(self.settings_of("cli")) as context:
            yield ControlClient(context)
