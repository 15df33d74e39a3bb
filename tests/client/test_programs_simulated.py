"""What the simulator has found in programs."""

from contextlib import asynccontextmanager

import anyio
import pytest

from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine
from deadreckon.client.program import entering
from deadreckon.client.program.calls import NamedCall
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.run import running
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import NeedsDecision, PathLeft, Unavailable
from deadreckon.runtime import survey
from deadreckon.schemas import events as ev
from deadreckon.services.executor.footprint import step_footprint
from deadreckon.services.executor.program import Offer
from support.bench import simulated
from support.remote import Remote


@asynccontextmanager
async def a_run(bench, *tools, folder=None):
    entry = RunOptions("t", folder and str(folder), "go", [Offer(tool) for tool in tools])
    async with background_tasks() as group, running(Engine(ControlClient(bench.user.context), group), entry) as run:
        yield run


async def call(run, name, tool):
    run.path.reach(name)
    return await run.calls.call(NamedCall(name, Offer(tool), {"text": name}, name))


async def lose_from(bench, event_type):
    bench.world.network.lose(bench.types().index(event_type) + 1)
    await survey.survey(bench.user.context.log)


@pytest.mark.parametrize("first_lost", ["call_intended", "attempt_started"])
@simulated
async def test_a_call_that_the_log_has_lost_is_still_on_the_path(bench, first_lost):
    remote = Remote(bench)
    send = remote.tool("bare")
    async with a_run(bench, send) as run:
        await call(run, "left", send)
    await lose_from(bench, first_lost)
    await bench.command("repair", note="looked")
    await bench.command("resolve", op="op-1", verdict="happened", note="it is there")
    async with a_run(bench, send) as run:
        with pytest.raises(PathLeft):
            await call(run, "right", send)
    assert remote.effects == ["left"]


@simulated
async def test_a_hold_that_comes_as_a_run_begins_is_told_as_one(bench, monkeypatch):
    async with a_run(bench):
        pass

    async def then_held(*arguments):
        await entering.register(*arguments)
        await lose_from(bench, "recovery_finished")

    monkeypatch.setattr("deadreckon.client.program.run.register", then_held)
    with pytest.raises(NeedsDecision, match="deadreckon repair t"):
        async with a_run(bench):
            pass


@simulated
async def test_a_block_that_ends_within_a_step_does_not_commit_what_the_step_wrote(bench):
    (journal := bench.workspace / "journal").write_text("old")
    async with a_run(bench, folder=bench.workspace) as run:
        await run.steps.begin("write")
        with step_footprint(run.lease, "write"), open(journal, "a") as file:
            file.write(" and half")
        await run.end(Unavailable("the step could not be recorded"), "")
    async with a_run(bench, folder=bench.workspace):
        assert journal.read_text() == "old"


@simulated
async def test_a_lease_that_has_lapsed_is_taken_back_to_store_a_value(bench):
    async with a_run(bench) as run:
        async with bench.user.context.log.open("t") as task:
            await task.append("reconciler", lambda state: ev.LeaseExpired(state.leases.epoch, "it was silent"))
        with anyio.fail_after(60):
            assert (await run.lease.pack("x" * 100_000)).blob is not None


@simulated
async def test_a_hold_does_not_send_a_call_that_was_held_back_from_the_path(bench):
    remote = Remote(bench)
    send = remote.tool("keyed")
    async with a_run(bench, send) as run:
        await call(run, "left", send)
    async with a_run(bench, send) as run:
        with pytest.raises(PathLeft):
            await call(run, "right", send)
    await lose_from(bench, "path_left")
    await bench.command("repair", note="looked")
    async with a_run(bench, send):
        await anyio.sleep(60)
    await bench.command("resolve", op="op-2", verdict="not-happened", note="it is not there")
    async with a_run(bench, send) as run:
        await call(run, "left", send)
        await run.end(None, "done")
    assert (remote.effects, run.state.life.answer.text) == (["left"], "done")


@simulated
async def test_a_call_that_was_recorded_and_not_made_is_off_the_path_once_a_run_has_gone_another_way(bench):
    remote = Remote(bench)
    send = remote.tool("bare")
    async with a_run(bench, send) as run:
        await run.calls.record(NamedCall("left", Offer(send), {"text": "left"}, "left"))
    async with a_run(bench, send) as run:
        await call(run, "right", send)
    async with a_run(bench, send) as run:
        with pytest.raises(PathLeft, match="came to 'left' without 'right'"):
            await call(run, "left", send)
    assert remote.effects == ["right"]


@simulated
async def test_a_branch_that_was_slower_in_one_run_is_still_on_the_path(bench):
    remote = Remote(bench)
    send = remote.tool("bare")
    async with a_run(bench, send) as run:
        await run.calls.record(NamedCall("slow", Offer(send), {"text": "slow"}, "slow"))
    async with a_run(bench, send) as run:
        await call(run, "quick", send)
    async with a_run(bench, send) as run, anyio.create_task_group() as branches:
        branches.start_soon(call, run, "slow", send)
        await anyio.sleep(1)
        await call(run, "quick", send)
    assert remote.effects == ["quick", "slow"]
