"""Schedules under the real control: on virtual time, and with real processes."""

import dataclasses
import random
import signal
import time
from collections import Counter

import anyio
import pytest
from msgspec.structs import replace

import deadreckon
from deadreckon.client import administration, schedules, tasks
from deadreckon.client.control import ControlClient
from deadreckon.errors import Forbidden, NotFound, Refused
from deadreckon.projections.decide.schedules import run_id
from deadreckon.schemas.subjects import SCHEDULES
from deadreckon.services.control.service import Control
from deadreckon.testing.simulator import clock
from deadreckon.testing.simulator.faults import FaultOdds, FaultyNetwork
from deadreckon.testing.simulator.world import world
from support.bench import Bench, simulated
from support.rig import eventually

EVERY_10_S = "*/10 * * * * *"
APP = "@program\nasync def nightly(task, region: str = 'eu') -> str:\n    return region\n"


def client_of(bench, **settings):
    return ControlClient(dataclasses.replace(bench.user.context, settings=replace(bench.settings, **settings)))


async def add(client, name="n", cron=EVERY_10_S):
    return await schedules.add_run(client, name, cron, "UTC", "do it", {"model": "script:bench", "pool": "p"})


async def begin(bench, client=None, script=({"text": "done"},)):
    bench.script = list(script)
    await bench.join_pool("worker")
    await add(client or client_of(bench))


async def summary(bench):
    return (await schedules.listing(client_of(bench)))[0]


def bodies(bench, *types):
    return [event.body for event in bench.events(SCHEDULES) if event.envelope.type in types]


@simulated
async def test_with_no_worker_it_is_not_live_and_then_only_the_latest_time_runs(bench):
    client = client_of(bench)
    assert (await add(client)).commands == ("deadreckon up --pool p",)
    await anyio.sleep(42)
    assert ((await summary(bench)).live, await client.ids()) == (False, [])
    assert [item.task for item in await tasks.inbox(client)] == ["schedule n"]

    await begin(bench)
    await anyio.sleep(4)

    shown = await summary(bench)
    assert (shown.live, shown.runs, shown.missed, shown.last_status) == (True, 1, 3, "completed")
    assert bench.events(shown.last_run)[0].body.occasion.missed == 3
    assert ([task.id for task in await tasks.listing(client)], await tasks.inbox(client)) == ([shown.last_run], [])


@simulated
async def test_a_run_that_waits_has_times_skipped_in_plain_sight(bench):
    await begin(
        bench,
        script=[{"calls": [{"tool": "receive", "args": {"topic": "ok", "timeout_seconds": 900}}]}, {"text": "done"}],
    )
    await anyio.sleep(35)
    shown = await summary(bench)
    assert (shown.runs, shown.skipped) == (1, 2)
    assert f"deadreckon stop {shown.last_run}" in (await tasks.inbox(client_of(bench)))[0].commands

    await bench.command("stop", task=shown.last_run)
    await anyio.sleep(10)

    assert (await summary(bench)).runs == 2


@simulated
async def test_adding_again_replacing_and_removing(bench):
    await begin(bench)
    client = client_of(bench)
    await add(client)
    assert len(bodies(bench, "schedule_added")) == 1
    await add(client, cron="*/20 * * * * *")
    await anyio.sleep(25)
    await schedules.remove(client, "n")
    await anyio.sleep(60)
    await add(client)
    await anyio.sleep(8)
    assert [body.occasion.due.timestamp() - clock.EPOCH for body in bodies(bench, "schedule_fired")] == [20, 90]


@simulated
async def test_a_token_has_only_its_own_schedules_and_they_end_with_it(bench):
    admin, holders = client_of(bench), {}
    for actor, role in (("ann", "submit"), ("bob", "submit"), ("cy", "audit")):
        holders[actor] = client_of(bench, token=(await administration.create_token(admin, actor, (role,), None))[1])
    await begin(bench, holders["ann"])
    assert [len(await schedules.listing(each)) for each in holders.values()] == [1, 0, 1]
    with pytest.raises(NotFound):
        await schedules.remove(holders["bob"], "n")
    with pytest.raises(Refused):
        await add(holders["bob"])
    with pytest.raises(Forbidden):
        await add(holders["cy"], "other")
    await anyio.sleep(15)
    assert (await admin.task((await summary(bench)).last_run)).owner == "ann"

    await administration.revoke_tokens(admin, "ann")
    await anyio.sleep(20)

    shown = await summary(bench)
    assert (shown.live, shown.runs, shown.skipped) == (False, 1, 2)
    assert "revoked" in (await tasks.inbox(admin))[0].text


@simulated
async def test_an_id_that_another_has_taken_is_on_record(bench):
    await begin(bench)
    async with bench.user.context.log.open_schedules() as log:
        taken = run_id(log.state.schedules.by_name["n"], clock.EPOCH + 10)
    await bench.submit([{"text": "done"}], task=taken)
    await anyio.sleep(12)
    assert taken in (await summary(bench)).problem
    await anyio.sleep(10)
    assert (await summary(bench)).runs == 1


@simulated
async def test_a_removal_that_the_server_has_lost_does_not_bring_the_runs_back(bench):
    await begin(bench)
    await schedules.remove(client_of(bench), "n")
    bench.world.network.lose(bench.world.network.last_seq)
    await anyio.sleep(35)
    assert ((await summary(bench)).live, bodies(bench, "schedule_fired")) == (False, [])
    assert (await add(client_of(bench))).live


@pytest.mark.parametrize("seed", range(4))
def test_each_time_has_one_run_or_a_record_whatever_befalls_the_controls(tmp_path, caplog, seed):
    chance = random.Random(seed)
    network = FaultyNetwork(chance)

    async def control(bench):
        process = await bench.world.start(bench.settings, lambda c: Control(c).run, skew=chance.uniform(-4, 4))
        process.connection.on_append.append(lambda *_: process.kill() if chance.random() < 0.1 else None)
        return process

    async def main():
        async with world(seed, network) as made:
            await (bench := Bench(made, tmp_path)).open()
            await begin(bench)
            controls, odds = [await control(bench) for _ in range(3)], FaultOdds(0.02, 0.02, 0.05, 0.2, 0.05, 0.05)
            for _ in range(15):
                network.odds = odds
                with bench.hub.paused(), chance.choice(controls).paused():
                    await anyio.sleep(chance.uniform(5, 25))
                network.odds = FaultOdds()
                await anyio.sleep(chance.uniform(0, 3))
                controls = [each if each.connection.up else await control(bench) for each in controls]
            await anyio.sleep(30)
            await schedules.remove(client_of(bench), "n")
            await anyio.sleep(5)

            previous = clock.EPOCH
            for body in bodies(bench, "schedule_fired", "schedule_skipped"):
                previous += 10 * (1 + body.occasion.missed)
                assert body.occasion.due.timestamp() == previous
            assert previous > made.machine.now() - 20
            fired, ids = bodies(bench, "schedule_fired"), await client_of(bench).ids()
            assert Counter(bench.events(each)[0].body.occasion for each in ids) == Counter(b.occasion for b in fired)
            assert len(fired) > 5 and network.injected["lost_acknowledgement"]
            assert any(not each.connection.up for each in made.processes)

    clock.run(main)
    assert not [record.getMessage() for record in caplog.records if record.exc_info]


def soon(seconds):
    """A cron line with one time that the test will see."""
    return time.strftime("%S %M %H %d %m *", time.gmtime(time.time() + seconds))


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("event", ["schedule_fired", "task_submitted", "run_submitted"])
def test_three_workers_and_a_kill_at_the_tick_start_one_run(rig, nats_url, moment, event):
    rig.env["DEADRECKON_NATS_URL"], app = nats_url, rig.tools(APP)
    others = [rig.start("up", "--tools", app) for _ in range(2)]
    for each in others:
        each.says("ready")
    with deadreckon.connect(home=rig.home, nats_url=nats_url) as client:
        client.add_schedule("n", soon(86_400), "nightly", tz="UTC")  # their log begins with a task_submitted too
        doomed = rig.start("up", "--tools", app, crash=f"{moment}:{event}:1").says("ready")
        client.add_schedule("n", soon(3), "nightly", tz="UTC")
        for each in others:  # held back, so that the doomed one is first at each event
            each.process.send_signal(signal.SIGSTOP)
        doomed.wait(-signal.SIGKILL)
        for each in others:
            each.process.send_signal(signal.SIGCONT)

        eventually(lambda: client.schedules()[0].last_status == "completed", pause=0.2)

        assert (client.ids(), client.schedules()[0].runs) == ([client.schedules()[0].last_run], 1)


@pytest.mark.slow
def test_bad_input_is_refused_and_a_schedule_outlives_a_restore(rig):
    app = rig.tools(APP)
    start = "--", "start", "nightly", "--tools", app
    for remedy, words in {
        "Did you mean Europe/Berlin": ("@daily", "--tz", "Europe/Berln", *start),
        "do not fit": ("@daily", *start, "--args", '{"x": 1}'),
        "no --id": ("@daily", *start, "--id", "x"),
        "does not exist": ("@daily", *start, "--workspace", rig.root / "none"),
        "name a model": ("@daily", "--", "run", "hi"),
    }.items():
        assert remedy in rig.cli("schedule", "add", "n", *words, status=2).err
    added = rig.cli("schedule", "add", "n", "* * * * * *", "--json", *start, env={"TZ": "Asia/Tokyo"})
    assert (added.json["live"], added.json["zone"]) == (False, "Asia/Tokyo")
    assert f"deadreckon up --tools {app}" in added.err
    assert rig.cli("backup", "create", rig.root / "backup", "--json").json["tasks"] == 0
    rig.kill_everything()
    rig.env["DEADRECKON_HOME"] = str(rig.root / "new-home")

    assert rig.cli("backup", "restore", rig.root / "backup", "--json").json["schedules"] == 1

    rig.start("up", "--tools", app).says("ready")
    eventually(lambda: rig.sql("SELECT * FROM tasks WHERE status = 'completed'"))
    assert rig.cli("schedule", "list", "--json").json[0]["live"]
    rig.cli("schedule", "remove", "n")
    assert rig.cli("schedule", "list", "--json").json == []
    rig.cli("gc")
    rig.cli("doctor")
