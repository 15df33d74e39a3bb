"""A token in the address of a task's source lets the clone through, and is recorded nowhere."""

import base64
import json
from pathlib import Path

import pytest

from support.bench import simulated
from support.http_server import Server
from support.scripts import DONE, shell
from support.trees import git

TOKEN = "telltale-0123456789"


class Forge(Server):
    """Git's plain HTTP protocol, behind a login."""

    def __init__(self, root):
        super().__init__()
        git(root, "init", "-q", "forge")
        (root / "forge/f").write_text("cloned")
        git(root / "forge", "add", ".")
        git(root / "forge", "commit", "-qm", "first")
        git(root / "forge", "update-server-info")
        self.folder = root / "forge/.git"

    def address(self, token=TOKEN):
        return self.url.replace("//", f"//me:{token}@") + "/repo"

    def handle(self, exchange):
        if exchange.headers.get("Authorization") != "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode():
            return exchange.reply("", 401, {"WWW-Authenticate": 'Basic realm="forge"'})
        if not (file := self.folder / exchange.path.partition("?")[0].removeprefix("/repo/")).is_file():
            return exchange.reply("", 404)
        exchange.send_response(200)
        exchange.end_headers()
        return exchange.wfile.write(file.read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("listed_as_secret", [False, True])
def test_run_clones_with_a_token_and_finds_its_task_again(rig, listed_as_secret):
    rig.env |= {"FORGE_TOKEN": TOKEN, "DEADRECKON_SECRETS": "FORGE_TOKEN"} if listed_as_secret else {}
    with Forge(rig.root) as forge:
        run = rig.task([shell("cat f; git remote -v"), DONE], "--from", tools=None, workspace=False)
        refused = rig.cli(*run, forge.address("telltale-but-wrong"), status=1)
        done, again = rig.cli(*run, forge.address()), rig.cli(*run, forge.address())

    assert "could not clone" in refused.err and again.json["status"] == "completed"
    assert "cloned" in json.dumps(rig.events())
    assert "telltale" not in refused.err + refused.out + done.err + done.out + json.dumps(rig.events())
    assert not [path for path in rig.home.rglob("*") if path.is_file() and b"telltale" in path.read_bytes()]


@simulated
async def test_a_pool_on_another_host_clones_with_a_token_that_any_client_sent(bench, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Forge(bench.root) as forge:
        await bench.submit([DONE], source=forge.address(), pool="p")
        await bench.join_pool("far")
        assert await bench.rest() == "completed"

    assert Path(bench.task.files.path, "f").read_text() == "cloned"
    assert not [stored for stored in bench.world.network.messages["t"] if b"telltale" in stored.data]
