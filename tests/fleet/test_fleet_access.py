"""Who may do what, on the cluster that compose.yaml describes."""

import json
import ssl
import time
from contextlib import asynccontextmanager
from datetime import datetime

import anyio
import boto3
import nats
import pytest
from botocore.exceptions import ClientError
from nats.micro.service import ServiceInfo, ServicePing, ServiceStats

from deadreckon.errors import Forbidden
from deadreckon.runtime.connection import connect
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Access, GrantAccess
from support import compose
from support.compose import Compose
from support.rig import SERVICE_TOOLS, Rig, eventually, ledger
from support.scripts import DONE, shell, use, write
from support.service import Service

pytestmark = [pytest.mark.fleet, pytest.mark.anyio]
SERVICES = ["agent", "control", "executor", "projector", "reconciler", "snapshotter"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("access"))
    with Service() as service:
        rig.env["SERVICE_URL"] = service.url
        try:
            made = Compose(rig, tools=SERVICE_TOOLS).up()
            made.service = service
            (made.sources / "app").mkdir()
            yield made
        finally:
            rig.close()


def run(fleet, task, replies, **options):
    model, source = fleet.script(replies, task), fleet.sources / "app"
    return fleet.cli(
        "run", "go", "--id", task, "--model", model, "--from", source, "--pool", "default", "--json", **options
    )


@asynccontextmanager
async def stock_client(fleet, token):
    """nats-py as an outside program would use it. Yields it with the errors that the server has sent."""
    settings, errors = fleet.settings_of("cli"), []

    async def on_error(error):
        errors.append(str(error))

    client = await nats.connect(
        settings.nats_url.split(",")[0],
        token=token,
        tls=ssl.create_default_context(cafile=settings.nats_ca),
        inbox_prefix=subjects.inbox(token.split("_")[1]) if token else "_INBOX",
        allow_reconnect=False,
        error_cb=on_error,
    )
    try:
        yield client, errors
    finally:
        await client.close()


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


def test_the_file_has_no_password_and_publishes_only_on_loopback():
    services = compose.model()["services"]

    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    settings = [name for service in services.values() for name in service.get("environment", {})]
    assert not [name for name in settings if name.endswith(("PASSWORD", "KEY", "TOKEN"))]
    assert all("healthcheck" in service for service in services.values() if service.get("restart"))


def test_a_task_runs_and_doctor_is_content(fleet):
    task = run(fleet, "first", [write("a", "1"), shell("pwd; cat a"), use("keyed", text="first"), DONE]).json

    assert (task["status"], task["operations"][1]["receipt"]) == ("completed", "/workspace\n1")
    assert fleet.service.texts().count("first") == 1
    findings = {finding["check"]: finding for finding in fleet.cli("doctor", "--json").json}
    assert {check for check, finding in findings.items() if finding["result"] != "ok"} <= {"copies"}
    assert (findings["replicas"]["detail"], findings["syncing"]["result"]) == ("3 of 3 up to date", "ok")
    assert [(each["service"], each["health"]) for each in fleet.cli("fleet", "status", "--json").json] == [
        (name, "ok") for name in SERVICES
    ]
    lines = [json.loads(line) for line in fleet["executor"].command.err.splitlines() if line.startswith("{")]
    assert {"task": "first", "event": "lease_acquired", "service": "executor"}.items() <= next(
        line for line in lines if line.get("task") == "first"
    ).items()


async def test_the_services_protocol_as_nats_py_reads_it(fleet):
    async with stock_client(fleet, fleet.settings_of("cli").token) as (client, _):
        ping = ServicePing.from_dict(
            json.loads((await client.request("$SRV.PING.deadreckon-control", timeout=30)).data)
        )
        info = json.loads((await client.request(f"$SRV.INFO.deadreckon-control.{ping.id}", timeout=30)).data)
        stats = json.loads((await client.request("$SRV.STATS.deadreckon-control", timeout=30)).data)

    assert ServiceInfo.from_dict(info).endpoints[0].subject == "deadreckon.cmd.*"
    assert [each.name for each in ServiceStats.from_dict(stats).endpoints] == [
        "commands",
        "control",
        "values",
        "snapshots",
    ]


async def test_no_token_and_a_made_up_one(fleet):
    for token in (None, fleet.settings_of("cli").token[:-4] + "AAAA"):
        with pytest.raises(nats.errors.Error, match="Authorization"):
            async with stock_client(fleet, token):
                pass
    async with stock_client(fleet, fleet.settings_of("cli").token) as (client, _):
        command = {"task": "x", "request_id": "1", "actor": "admin", "prompt": "p", "setup": {"model": "script:x"}}
        reply = json.loads((await client.request("deadreckon.cmd.submit", json.dumps(command).encode(), 30)).data)
    assert reply["error"]["code"] == "unauthenticated"
    assert fleet["control"].metrics()["deadreckon_refusals_total", "connection"] >= 2


async def test_a_revoked_token_is_refused_and_its_subscriptions_end(fleet):
    token = fleet.token("leaver", "submit")
    async with stock_client(fleet, token) as (client, _):
        await client.subscribe(f"{subjects.own_feeds(token.split('_')[1])}.>")
        await anyio.to_thread.run_sync(fleet.cli, "token", "revoke", "leaver")
        await until(lambda: client.is_closed)

    assert "revoked" in fleet.cli("list", token=token, status=1).err


async def test_a_worker_outside_keeps_its_lease_and_records_a_call(fleet):
    token, pings = fleet.token("worker", "submit"), []
    async with stock_client(fleet, token) as (client, errors):

        async def answer(ping):
            await ping.respond(b"")
            pings.append(time.monotonic())

        async def ask(name, /, **fields):
            data = json.dumps({"task": "outside", "request_id": name, "token": token} | fields).encode()
            return json.loads((await client.request(subjects.command(name), data, 30)).data)

        await client.subscribe(subjects.heartbeat(subjects.outside_worker(token.split("_")[1], "w")), cb=answer)
        await ask("submit", prompt="p", setup={"model": "program"})
        epoch = (await ask("acquire", worker="w"))["epoch"]
        step = (await ask("claim", epoch=epoch, name="a", tool="post"))["next"]
        await until(lambda: pings and pings[-1] - pings[0] > fleet.settings_of("reconciler").lease_seconds)
        reply = await ask("report", epoch=epoch, op=step["op"], attempt=1, outcome="receipt", receipt=1)

    assert (reply["ok"], "late" in reply, errors) == (True, False, [])
    assert ledger(fleet.cli("show", "outside", "--json").json) == [("post", "confirmed", 1)]


def test_roles_and_the_actor_on_an_event(fleet):
    ada, bo, cy = fleet.token("ada", "submit"), fleet.token("bo", "approve"), fleet.token("cy", "audit")
    run(fleet, "pay", [use("approved", text="roles"), DONE], token=ada, status=3)

    for token, command, role in (
        (ada, ["approve", "pay", "op-1"], "approve"),
        (ada, ["sql", "FROM tasks"], "audit"),
        (ada, ["token", "create", "ada", "--role=administer"], "administer"),
        (bo, ["send", "pay", "send more"], "administer"),
        (bo, ["restore", "pay", "--to", fleet.rig.root / "refused"], "audit"),
        (cy, ["erase", "pay"], "administer"),
    ):
        assert f"needs the role {role}" in fleet.cli(*command, token=token, status=1).err
    assert "needs the role submit" in run(fleet, "other", [DONE], token=bo, status=1).err
    assert "Drop --by" in fleet.cli("approve", "pay", "op-1", "--by", "ada", token=bo, status=2).err
    assert "roles" not in fleet.service.texts()

    assert ledger(fleet.cli("approve", "pay", "op-1", "--resume", "--json", token=bo).json) == [
        ("approved", "confirmed", 1)
    ]
    kinds = "('task_submitted', 'approval_granted')"
    query = f"SELECT type, actor FROM events WHERE task = 'pay' AND type IN {kinds} ORDER BY n"
    assert [row["actor"] for row in fleet.cli("sql", query, "--json", token=cy).json] == ["ada", "bo"]
    fleet.cli("restore", "pay", "--to", fleet.rig.root / "hers", token=ada)
    assert [task["id"] for task in fleet.cli("list", "--json", token=ada).json] == ["pay"]
    assert "no task pay" in fleet.cli("show", "pay", token=fleet.token("di", "submit"), status=1).err


async def test_a_client_can_write_no_event_and_hear_no_reply_of_another(fleet):
    run(fleet, "heard", [DONE])
    forbidden = [subjects.events("forged"), subjects.committed("heard"), subjects.work("snapshots")]
    async with stock_client(fleet, fleet.settings_of("cli").token) as (client, errors):
        for subject in forbidden:
            await client.publish(subject, b"{}")
        await client.subscribe("_INBOX.>")
        await until(lambda: len(errors) == 4)
        # The server does not check a reply subject, but this account has no way from there to the stream.
        read = subjects.stream_api("DIRECT.GET", imported=True)
        await client.publish(read, b'{"last_by_subj": "deadreckon.events.heard"}', reply=subjects.events("forged"))
        await client.request(read, b'{"last_by_subj": "deadreckon.events.heard"}', 30)

    assert all("permissions violation" in error for error in errors)
    assert "no task forged" in fleet.cli("show", "forged", status=1).err


@pytest.mark.parametrize("name", SERVICES)
async def test_no_service_can_remove_anything(fleet, name):
    async with connect(fleet.settings_of(name), user=name) as context:
        bus, stream = context.bus, context.log.stream
        before = await stream.read(None, 0, 1)
        for endpoint in ("STREAM.DELETE", "STREAM.PURGE", "STREAM.UPDATE", "STREAM.MSG.DELETE"):
            for imported in (False, True):
                target = subjects.stream_api(endpoint, imported=imported)
                with pytest.raises(Forbidden):
                    await bus.request(target, b'{"seq": 1}', 30)
                bus.send(subjects.stream_api("DIRECT.GET", imported=True), b'{"seq": 99999999}', reply=target)
        with pytest.raises(Forbidden):
            await bus.request(subjects.command("submit"), b"{}", 30)
        if name in ("projector", "snapshotter"):
            with pytest.raises(Forbidden):
                await stream.append("forged", b"{}", "x", 0)
        if name != "snapshotter":
            with pytest.raises(Forbidden):
                await bus.request(subjects.work("snapshots"), b"", 30)
        assert await stream.read(None, 0, 1) == before != []


async def test_the_janitor_can_remove_messages_and_not_the_stream(fleet):
    async with connect(fleet.settings_of("control"), user="janitor") as context:
        with pytest.raises(Forbidden):
            await context.bus.request(subjects.stream_api("STREAM.DELETE"), b"", 30)
    run(fleet, "gone", [write("a", "only in this task"), DONE])

    assert fleet.cli("erase", "gone", "--json").json["objects"] > 0

    assert [json.loads(line)["type"] for line in fleet.cli("events", "gone", "--json").out.splitlines()] == [
        "task_erased"
    ]
    eventually(lambda: not list((fleet.volumes / "work/workspaces").glob("gone*")), "the worker's clean-up")


async def test_issued_credentials_cannot_be_traded_for_wider_ones(fleet):
    run(fleet, "narrow", [write("a", "1"), DONE])
    async with fleet.client() as client:
        issued = (await client.ask_control(GrantAccess("narrow", "read"), Access)).credentials
    keys = {"aws_access_key_id": issued.access_key, "aws_secret_access_key": issued.secret_key}
    sts = boto3.client("sts", "us-east-1", endpoint_url=issued.endpoint, aws_session_token=issued.token, **keys)

    with pytest.raises(ClientError, match="AccessDenied"):
        sts.assume_role(RoleArn="arn:aws:iam::role/worker", RoleSessionName="wider")


def test_a_sandboxed_command_cannot_read_our_keys(fleet):
    wanted = [fleet.volumes / "fleet/executor/executor.nk", fleet.volumes / "fleet/keys/master.key"]
    task = run(fleet, "curious", [*(shell(f"cat {path}") for path in wanted), shell("env"), DONE]).json

    assert all(path.exists() for path in wanted)
    assert ["No such file" in op["receipt"] for op in task["operations"][:2]] == [True, True]
    assert "DEADRECKON" not in task["operations"][2]["receipt"]


def test_a_pool_works_only_in_its_own_folders(fleet):
    arguments = "go", "--model", fleet.script([DONE]), "--pool", "default"

    assert (
        "where this pool does not work" in fleet.cli("run", *arguments, "--from", fleet.volumes / "fleet", status=1).err
    )
    assert "--pool" in fleet.cli("run", "go", "--model", fleet.script([DONE]), status=2).err


def test_stop_all_says_how_long_issued_credentials_last(fleet):
    run(fleet, "ended", [write("a", "1"), DONE])
    eventually(lambda: "lease_released" in fleet.cli("events", "ended").out)

    access = fleet.cli("stop", "ended", "--all", "--json").json["access"]

    assert 3000 < datetime.fromisoformat(access["credentials_end"]).timestamp() - time.time() <= 3600


def test_the_connection_needs_our_authority(fleet):
    refused = fleet["cli"].start("list", env={"DEADRECKON_NATS_CA": ""}).command.wait(1)

    assert "DEADRECKON_NATS_CA" in refused.err
