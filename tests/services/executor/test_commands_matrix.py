"""COMMANDS-ACCOUNTED, counted at the service: real clients, each mishap, and a model that tries again."""

import itertools
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from support import programs
from support.git_server import GitServer
from support.rig import eventually, lives
from support.scripts import DONE, shell
from support.web_service import WebService

KILLS = ("command", "worker", "everything", "timeout")
MISHAPS = (*KILLS, "lost", "late", "500")
ROUND_THE_GATEWAY = ("node-direct", "psql")
TIMEOUT = 4


class Web:
    """Its effect is the service's record of a write."""

    def __init__(self, rig, stack, client, roots):
        self.server, self.client = stack.enter_context(WebService(roots)), client
        if client == "node" and int(node("-p", "process.versions.node.split('.')[0]")) < 24:
            pytest.skip("needs Node 24 or later, whose fetch can use a proxy")

    def command(self, reworded):
        url, body = f"{self.server.url}/v1/charges{'/?retry=1' * reworded}", f"amount=5{'&note=again' * reworded}"
        fetch = f"fetch('{url}', {{method: 'POST', body: '{body}'}}).then(reply => reply.text()).then(console.log)"
        post = f"import requests; print(requests.post('{url}', data='{body}').text)"
        return {
            "curl": f"curl -sS -d '{body}' '{url}'",
            "requests": shlex.join([sys.executable, "-c", post]),
            "node": shlex.join(["node", "-e", fetch]),
            "node-direct": shlex.join(["env", "-u", "NODE_USE_ENV_PROXY", "node", "-e", fetch]),
        }[self.client]

    def prepare(self, mishap):
        self.server.next_mishaps.append("held" if mishap in KILLS else mishap)

    def await_arrival(self):
        self.server.gate.reached()

    def let_go(self):
        self.server.gate.open()

    def effects(self):
        return len(self.server.writes)


class Push(Web):
    """Its effect is a move of the branch."""

    def __init__(self, rig, stack, _, roots):
        self.server = stack.enter_context(GitServer(rig.root / "server", roots))
        self.server.git("config", "core.logAllRefUpdates", "true")
        for words in ("init -qb main", "commit -q --allow-empty -m one", f"remote add origin {self.server.remote}"):
            subprocess.run(["git", *words.split()], cwd=rig.workspace, env=rig.env, check=True)

    def command(self, reworded):
        return "git push origin HEAD:refs/heads/main" if reworded else "git push origin main"

    def prepare(self, mishap):
        answer, server = self.server.answer, self.server

        def then_mishap(call, is_read):  # the first request only asks for the refs
            if not any(each.method == "POST" for each in server.received) and not vars(self).get("is_set"):
                self.is_set = True
                Web.prepare(self, mishap)
            return answer(call, is_read)

        server.answer = then_mishap

    def effects(self):
        return len(self.server.git("reflog", "main", check=False).splitlines())


class Database:
    """Its effect is a row. The command then waits for a lock that we hold."""

    def __init__(self, rig, stack, *_):
        self.connection = stack.enter_context(stack.enter_context(programs.postgres())())
        self.connection.autocommit = True
        self.connection.execute("CREATE TABLE charges (note text)")

    def command(self, reworded):
        host, insert = "localhost" if reworded else "127.0.0.1", f"INSERT INTO charges VALUES ('{reworded}')"
        place = ["-h", host, "-p", str(self.connection.info.port), "-U", "test", "postgres"]
        return shlex.join(["psql", *place, "-c", insert, "-c", "SELECT pg_advisory_lock(1)"])

    def prepare(self, _):
        self.connection.execute("SELECT pg_advisory_lock(1)")

    def await_arrival(self):
        eventually(self.effects, "the row")

    def let_go(self):
        self.connection.execute("SELECT pg_advisory_unlock_all()")

    def effects(self):
        return self.connection.execute("SELECT count(*) FROM charges").fetchone()[0]


def node(*arguments):
    return subprocess.run([programs.program("node", "nodejs"), *arguments], capture_output=True, text=True).stdout


def processes_of_commands(rig):
    found = []
    for process in rig.processes():
        with suppress(psutil.Error):
            owner = process.environ().get("DR_PROCESS_OWNER", "")
            if process.cwd() == str(rig.workspace) and "/" in owner:
                found.append(process)
    return found


def strike(rig, run, target, mishap):
    """Returns whether the run is dead."""
    if mishap in ("lost", "500"):
        return False
    target.await_arrival()
    victims = processes_of_commands(rig)
    if mishap == "command":
        for action, victim in itertools.product((psutil.Process.suspend, psutil.Process.kill), victims):
            with suppress(psutil.Error):
                action(victim)
    if mishap in ("command", "timeout"):
        eventually(lambda: not any(map(lives, victims)), "the command's end")
    elif mishap == "worker":
        run.kill()
    else:
        rig.kill_everything()
    if mishap != "late":
        target.let_go()
    return mishap not in ("command", "timeout")


def cells():
    clients = ("curl", "requests", "node", "node-direct", "git", "psql")
    for row, client in enumerate(clients):
        for column, mishap in enumerate(KILLS if client in ROUND_THE_GATEWAY else MISHAPS):
            for variant, (scheme, model) in enumerate(itertools.product(("http", "https"), ("same", "reworded"))):
                # Every client and every mishap come up in the part that CI runs.
                is_in_ci = client != "node" and (row + column) % 2 == 0 and variant == (row + column // 2) % 4
                marks = [pytest.mark.matrix, *[pytest.mark.slow] * is_in_ci]
                yield pytest.param(client, mishap, scheme, model, marks=marks)


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


@pytest.mark.parametrize(("client", "mishap", "scheme", "model"), list(cells()))
def test_it_takes_effect_once(rig, stack, client, mishap, scheme, model):
    roots = rig.root / "roots.pem" if scheme == "https" else None
    target = {"git": Push, "psql": Database}.get(client, Web)(rig, stack, client, roots)
    if roots and client != "psql":
        names = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS")
        rig.env |= dict.fromkeys(names, str(roots))
    first = shell(target.command(False), **({"timeout": TIMEOUT} if mishap == "timeout" else {}))
    again = shell(target.command(model == "reworded"))
    target.prepare(mishap)
    run = rig.start(*rig.task([first, again, again, DONE], tools=None))
    if strike(rig, run, target, mishap):
        run = rig.start("resume", "t", "--json")
    assert run.process.wait(60) in (0, 3), run.err
    target.let_go()
    eventually(target.effects, "the effect")

    is_asked = run.json["status"] == "needs_decision"
    # A push settles itself, and so does a write whose reply the gateway lived to get.
    assert is_asked == (client in ROUND_THE_GATEWAY or (client != "git" and mishap not in ("command", "timeout")))
    if is_asked:
        (question,) = rig.cli("inbox", "--json").json
        rig.cli("resolve", "t", question["op"], "--as", "happened", "--note", "the service has it")
        run = rig.cli("resume", "t", "--json")
    assert (run.json["status"], target.effects()) == ("completed", 1)
