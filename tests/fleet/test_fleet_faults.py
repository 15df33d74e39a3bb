"""The cluster of compose.yaml under kills. Effects are judged by the service's own record."""

import signal
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import msgspec
import pytest

from deadreckon.errors import Unavailable
from deadreckon.projections.decide import status
from deadreckon.schemas import subjects
from deadreckon.schemas.commands import Submit
from deadreckon.schemas.values import Setup
from support.compose import Compose
from support.rig import SERVICE_TOOLS
from support.scripts import DONE, shell, use, write
from support.trees import contents, wipe

pytestmark = [pytest.mark.fleet, pytest.mark.anyio, pytest.mark.timeout(600)]
NODES = ["nats-1", "nats-2", "nats-3"]


@pytest.fixture
def fleet(rig, service):
    made = Compose(rig, tools=SERVICE_TOOLS)
    (made.sources / "app").mkdir()
    (made.sources / "app/seed").write_text("seed")
    return made


blocking = anyio.to_thread.run_sync


async def until(condition):
    with anyio.fail_after(180):
        while not condition():
            await anyio.sleep(0.02)


async def submit(fleet, client, task, replies):
    setup = Setup(fleet.script(replies, task), source=str(fleet.sources / "app"), pool="default")
    await client.command(Submit, task, prompt="go", setup=setup)


async def finish(client, task):
    async with client.context.log.open(task) as log:
        now = client.context.machine.now
        with anyio.move_on_after(180):
            await log.until(
                lambda state: state.life.is_closed and state.leases.current is None and not status.is_busy(state, now())
            )
        return status.standing(log.state, now()), log.state


async def leader(fleet, client):
    async def ask():
        info = await client.context.bus.request(subjects.stream_api("STREAM.INFO", imported=True), b"", 3)
        if not (name := msgspec.json.decode(info).get("cluster", {}).get("leader")):
            raise Unavailable("no leader yet")
        return fleet[name]

    return await client.context.log.until_answered(ask)


async def restart(*containers):
    for container in containers:
        container.command.kill()
    for container in containers:
        container.start()
    for container in containers:
        await blocking(container.ready)


@asynccontextmanager
async def witnessing(client):
    """Collects every event that the server says it has stored."""
    seen = {}
    client.context.log.on_event.append(lambda stored: seen.setdefault(stored.seq, stored.data))
    async with client.context.log.following():
        yield seen


async def test_200_tasks_outlive_the_leader_each_service_and_the_store(fleet, service):
    fleet.settings |= {"DEADRECKON_WARM_WORKSPACES": "1000", "DEADRECKON_CONCURRENCY": "100"}
    await blocking(partial(fleet.up, executor=2))
    tasks = [f"t{number}" for number in range(200)]
    async with fleet.client() as client, witnessing(client) as seen:
        for task in tasks:
            steps = [use("keyed", text=f"{task} k"), shell("echo once >> journal"), use("settled", text=f"{task} s")]
            await submit(fleet, client, task, [write("a", task), *steps, DONE])
        services = ["control", "agent", "executor", "snapshotter", "reconciler", "projector", "seaweedfs"]
        for round_number, name in enumerate(["leader", *services], 1):
            progress = max(35 * round_number, len(service.effects) + 5)
            await until(lambda: len(service.effects) >= progress)  # noqa: B023
            assert len(service.effects) < 400, f"the tasks had finished before {name} was killed"
            await restart(await leader(fleet, client) if name == "leader" else fleet[name])

        ends = [await finish(client, task) for task in tasks]

        assert Counter((standing.status, standing.reason) for standing, _ in ends) == {("completed", ""): 200}
        assert sorted(service.texts()) == sorted(f"{task} {kind}" for task in tasks for kind in "ks")
        stored = {each.seq: each.data async for page in client.context.log.history(None) for each in page}
        assert len(seen) > 4000
        assert seen.items() <= stored.items()
        assert all(not state.chain.skipped and state.readable for _, state in ends)
        assert sum(state.leases.epoch > 1 for _, state in ends) > 0
        for task, (_, state) in zip(tasks, ends, strict=True):
            assert contents(Path(state.files.path)) == {"a": task, "journal": "once\n", "seed": "seed"}
        assert (await client.sql("SELECT count(*) FROM events"))[1] == [[len(stored)]]


async def test_losing_the_leader_fences_no_healthy_worker(fleet, service):
    await blocking(partial(fleet.up, executor=4))
    tasks = [f"t{number}" for number in range(16)]
    async with fleet.client() as client, client.context.log.following():
        gates = [service.hold(task, "after", answer=True) for task in tasks]
        for number, task in enumerate(tasks):  # a read is fenced soonest, and an outside action at most cost
            await submit(fleet, client, task, [use("read" if number % 2 else "bare", text=task), DONE])
        for gate in gates:
            await blocking(gate.reached)

        for harm in (signal.SIGKILL, signal.SIGSTOP):
            lost = await leader(fleet, client)
            lost.command.process.send_signal(harm)
            await anyio.sleep(12)  # that nothing happens shows only once a lease time has passed
            assert await leader(fleet, client) is not lost
            await restart(lost)
        for gate in gates:
            gate.open()

        ends = [await finish(client, task) for task in tasks]
    assert [(standing.status, state.leases.epoch) for standing, state in ends] == [("completed", 1)] * 16


async def test_t13_nats_and_then_the_store_restart_while_50_tasks_recover(fleet, service):
    fleet.settings["DEADRECKON_CONCURRENCY"] = "50"
    await blocking(fleet.up)
    tasks = [f"t{number}" for number in range(50)]
    async with fleet.client() as client, witnessing(client) as seen:
        gates = [service.hold(task, "after") for task in tasks]
        for task in tasks:
            await submit(fleet, client, task, [write("a", task), use("keyed", text=task), DONE])
        for gate in gates:
            await blocking(gate.reached)
        fleet["executor"].command.kill()
        wipe(fleet.volumes / "work/workspaces")
        fleet["executor"].start()
        await until(lambda: sum(b'"lease_acquired"' in data for data in list(seen.values())) > 55)

        await restart(*(fleet[node] for node in NODES))
        await restart(fleet["seaweedfs"])

        ends = [await finish(client, task) for task in tasks]
    assert {standing.status for standing, _ in ends} == {"completed"}
    assert sorted(service.texts()) == sorted(tasks)
    assert [contents(Path(state.files.path))["a"] for _, state in ends] == tasks


def test_a_backup_is_restored_to_a_new_cluster(fleet, rig, service):
    fleet.up()
    token, backup = fleet.token("ada", "submit", "approve"), rig.root / "backup"
    model = fleet.script([write("a", "1"), use("approved", text="pay"), DONE])
    run = "run", "go", "--id", "t", "--model", model, "--from", fleet.sources / "app", "--pool", "default", "--json"
    fleet.cli(*run, token=token, status=3)
    fleet["backup"].start("create", backup).command.wait()
    fleet.cli("approve", "t", "op-2", "--resume", token=token)
    rig.kill_everything()
    for volume in set(fleet.volumes.iterdir()) - {fleet.volumes / "store"}:
        wipe(volume)
    fleet.containers = {name: [] for name in fleet.services}

    fleet.up(*NODES)
    fleet["backup"].start("restore", backup).command.wait()
    fleet.up()

    assert "came back from a backup" in fleet.cli("show", "t", token=token).out
    fleet.cli("resolve", "t", "op-2", "--as", "happened", "--note", "it is in the books", token=token)
    task = fleet.cli("release", "t", "--note", "checked", "--resume", "--json", token=token).json
    assert (task["status"], service.texts()) == ("completed", ["pay"])
    assert contents(Path(task["workspace"])) == {"a": "1", "seed": "seed"}
