"""What we ask of a NATS server, and what we spare it."""

import json

import anyio
import pytest

from deadreckon.config.settings import Settings
from deadreckon.host import nats_server
from deadreckon.runtime.connection import connect
from support.ports import free_ports
from support.scripts import DONE


@pytest.mark.slow
def test_a_server_whose_syncing_we_cannot_see_needs_the_users_word(rig):
    (port,) = free_ports(1)
    server = [nats_server.find_binary(), "-a", "127.0.0.1", "-p", str(port), "-js", "-sd", rig.root / "own"]
    rig.launch(server).says("Server is ready")
    rig.env["DEADRECKON_NATS_URL"] = f"nats://127.0.0.1:{port}"
    run = rig.task([DONE], tools=None, workspace=False)

    for command in (run, ["up"]):
        assert "sync_interval: always" in rig.cli(*command, status=1).err

    (rig.root / "deadreckon.toml").write_text("nats_sync_always = true")
    rig.cli(*run)
    findings = {each["check"]: each["result"] for each in rig.cli("doctor", "--json").json}
    assert findings["syncing"] == "not enforced"


def test_init_renews_the_accounts_of_an_older_fleet_and_keeps_the_rest(rig):
    init, path = ("fleet", "init", rig.root / "fleet", "--nodes", "a.internal"), rig.root / "fleet/nats-1/nats.conf"
    rig.cli(*init)
    new = json.loads(path.read_text()) | {"max_connections": 99}
    path.write_text(json.dumps(new | {"accounts": {}}))

    rig.cli(*init)

    assert json.loads(path.read_text()) == new


@pytest.mark.slow
@pytest.mark.anyio
async def test_many_long_logs_are_read_at_once_on_one_connection(nats_url, tmp_path):
    tasks, sizes = [f"t{number}" for number in range(64)], {}
    async with connect(Settings(home=tmp_path / "home", nats_url=nats_url), keeps_alive=False) as context:
        log = context.log
        for task in tasks:
            seq = 0
            for _ in range(16):
                seq = await log.stream.append(task, bytes(512 * 1024), "junk", seq)

        async def read(task):
            sizes[task] = sum([len(stored.data) async for page in log.history(task) for stored in page])

        with anyio.move_on_after(60):
            async with anyio.create_task_group() as group:
                for task in tasks:
                    group.start_soon(read, task)

    assert "slow consumer" not in (tmp_path / "server/logs/nats.log").read_text().lower()
    assert sizes == dict.fromkeys(tasks, 8 * 1024 * 1024)
