"""FENCED, for a program: what a run learns after it has lost the lease is kept as evidence."""

from contextlib import nullcontext, suppress

import anyio
import pytest

from deadreckon import tool
from deadreckon.client.bridge import Held
from deadreckon.client.connection import Client
from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine
from deadreckon.concurrency.groups import task_group
from deadreckon.concurrency.waiting import awaited
from deadreckon.errors import LeaseLost, Stopped
from support.bench import simulated


def program(block, **options):
    async def run(context, task_status):
        async with task_group() as group:
            engine = Held(lambda: nullcontext(Engine(ControlClient(context), group)), "closed", group)
            await awaited(engine.entered)
            task_status.started()
            with suppress(LeaseLost, Stopped):
                async with Client(engine, context.settings).task("t", on_demand=True, **options) as task:
                    await block(task)

    return lambda context: lambda task_status: run(context, task_status)


@pytest.mark.parametrize("reply_after", [0, 2])
@simulated
async def test_a_run_that_was_frozen_and_replaced_keeps_its_receipt(bench, reply_after):
    sending, thawed = anyio.Event(), anyio.Event()

    @tool(effect="external")
    async def send() -> str:
        sending.set()
        await thawed.wait()
        await anyio.sleep(reply_after)
        return "mail-1"

    first = await bench.world.start(bench.settings, program(lambda task: task.call("mail", send)))
    await sending.wait()
    with first.paused():
        await bench.until(lambda task: task.leases.current is None)
        await bench.world.start(bench.settings, program(lambda _: anyio.sleep_forever()))
        await bench.until(lambda task: task.leases.epoch == 2)
        thawed.set()
    with anyio.move_on_after(30):
        await bench.until(lambda task: not task.ledger.unsettled)
    assert bench.ledger == [("send", "confirmed", 1)]
    assert bench.task.ledger.operations["op-1"].receipt.value == "mail-1"


@pytest.mark.parametrize("ends_after", [0, 2, 20])
@simulated
async def test_a_tool_that_outlasts_its_run_says_that_it_writes_no_more(bench, ends_after):
    writing, thawed = anyio.Event(), anyio.Event()

    @tool(effect="workspace")
    async def build() -> None:
        writing.set()
        await thawed.wait()
        await anyio.sleep(ends_after)

    folder = bench.workspace
    first = await bench.world.start(bench.settings, program(lambda task: task.call("b", build), workspace=folder))
    await writing.wait()
    with first.paused():
        await bench.until(lambda task: task.leases.current is None)
        await bench.world.start(bench.settings, program(lambda _: anyio.sleep_forever(), workspace=folder))
        await bench.until(lambda task: task.leases.stall is not None)
        thawed.set()
    with anyio.move_on_after(50):
        await bench.until(lambda task: task.leases.stall is None)
    assert bench.task.ledger.operations["op-1"].attempts[0].over_at is not None
