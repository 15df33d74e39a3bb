"""Tokens and limits at control, and outside clients on the embedded server."""

import json

import anyio
import msgspec
import pytest
from msgspec.structs import replace

from deadreckon.client.control import ControlClient
from deadreckon.errors import Refused
from deadreckon.host import nats_server
from deadreckon.schemas import subjects, work
from deadreckon.services.control.service import Control
from support.bench import simulated
from support.ports import free_ports
from support.scripts import DONE


async def ask(bench, name="submit", data=None, **fields):
    command = {"task": "t", "request_id": bench.user.context.new_key()} | fields
    command |= {"prompt": "p", "setup": {"model": "script:x"} | fields.get("setup", {})} if name == "submit" else {}
    reply = await bench.user.connection.request(subjects.command(name), data or json.dumps(command).encode(), 30)
    return msgspec.json.decode(reply).get("error", {"code": "ok"})


async def restart_hub(bench, **settings):
    bench.hub.kill()
    bench.settings = replace(bench.settings, **settings)
    bench.hub = await bench.start_hub()


@simulated
async def test_a_token_names_the_actor_until_it_expires_or_is_revoked(bench):
    owner = ControlClient(bench.user.context)
    made = [
        (await owner.ask_control(work.CreateToken(name, (role,), seconds), tuple[work.Token, str]))[1]
        for name, role, seconds in (("ada", "submit", 100), ("bo", "submit", None), ("root", "administer", None))
    ]
    ada, bo, root = made
    await restart_hub(bench, require_tokens=True)

    assert (await ask(bench, actor="root"))["code"] == "unauthenticated"
    assert (await ask(bench, token="../../keys"))["code"] == "unauthenticated"
    assert (await ask(bench, token=ada, actor="root"))["code"] == "ok"
    assert bench.events()[0].envelope.actor == "ada"
    assert [(await ask(bench, "send", token=token, text="x"))["code"] for token in made] == ["ok", "forbidden", "ok"]
    bench.world.machine.skip(101)
    assert "expired" in (await ask(bench, "send", token=ada, text="x"))["message"]
    bench.user.context.settings = replace(bench.settings, token=root)
    await ControlClient(bench.user.context).ask_control(work.RevokeTokens("bo"), list[work.Token])
    assert "revoked" in (await ask(bench, token=bo, task="u"))["message"]
    assert not any(secret.encode() in path.read_bytes() for secret in made for path in bench.root.rglob("tokens/*"))


@simulated
async def test_requests_past_a_limit_are_refused_at_once(bench):
    await restart_hub(bench, rate_limit=4)
    nested = {"a": json.loads("[" * 70 + "]" * 70)}
    began = anyio.current_time()

    assert "524288 bytes" in (await ask(bench, data=b" " * 600_000))["message"]
    assert "64 levels" in (await ask(bench, actor="a", setup={"model_options": nested}))["message"]
    assert "64 levels" in (await ask(bench, data=b'{"setup": {"model_options": {"a": ' + b"[" * 100_000))["message"]
    answers = [await ask(bench, actor="eager", task=f"t{number}") for number in range(25)]

    assert [answer["code"] for answer in answers] == ["ok"] * 20 + ["overloaded"] * 5
    assert "4 requests a second" in answers[-1]["message"]
    assert (await ask(bench, actor="another"))["code"] == "ok"
    assert anyio.current_time() - began < 0.2
    await anyio.sleep(answers[-1]["retry_after"])
    assert (await ask(bench, actor="eager", task="later"))["code"] == "ok"
    await bench.command("send", actor="eager", text="our own client waits its turn")


@simulated
async def test_a_control_with_other_keys_does_not_start(bench):
    stranger = await bench.world.start(replace(bench.settings, home=bench.root / "other"))

    with pytest.raises(ExceptionGroup) as raised:
        async with anyio.create_task_group() as group:
            await group.start(Control(stranger.context).run)

    assert raised.group_contains(Refused, match="same folder")


@pytest.mark.slow
def test_an_outside_client_of_the_embedded_server(rig):
    rig.start("up").says("ready")
    token = rig.cli("token", "create", "ada", "--role", "submit").out
    address = (rig.home / "run/nats.url").read_text().strip().rpartition("@")[2]
    outside = {
        "DEADRECKON_HOME": str(rig.root / "elsewhere"),
        "DEADRECKON_NATS_URL": address,
        "DEADRECKON_TOKEN": token,
    }

    rig.cli(*rig.task([DONE], "--pool", "default", tools=None), env=outside)

    assert rig.events()[0]["actor"] == "ada"
    assert "needs the role administer" in rig.cli("gc", env=outside, status=1).err
    assert "needs the role administer" in rig.cli("doctor", env=outside, status=1).err  # and no finding
    assert "Authorization" in rig.cli("list", env=outside | {"DEADRECKON_TOKEN": ""}, status=1).err
    assert [each["revoked_by"] for each in rig.cli("token", "revoke", "ada", "--json").json] == ["tester"]
    assert "revoked" in rig.cli("list", env=outside, status=1).err


def test_doctor_sees_a_server_that_does_not_sync(rig):
    rig.cli("list")
    rig.kill_everything()
    config = rig.home / "run/nats.conf"
    settings = json.loads(config.read_text())
    settings["jetstream"]["sync_interval"], settings["port"] = "2m", (port := free_ports(1)[0])
    config.write_text(json.dumps(settings, indent=1))
    rig.launch([nats_server.find_binary(), "--config", config]).says("Server is ready")
    url = f"nats://deadreckon:{(rig.home / 'keys/nats.password').read_text()}@127.0.0.1:{port}"

    stated = {"DEADRECKON_NATS_URL": url, "DEADRECKON_NATS_SYNC_ALWAYS": "true"}  # what we see counts for more

    findings = rig.cli("doctor", "--json", env=stated, status=1).json

    assert "sync_interval: always" in rig.cli(*rig.task([DONE], tools=None), env=stated, status=1).err

    (broken,) = [finding for finding in findings if finding["result"] == "broken"]
    assert "sync_interval: always" in broken["detail"]
