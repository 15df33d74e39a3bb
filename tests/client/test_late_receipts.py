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
from deadreckon.errors import LeaseLost
from support.bench import simulated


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

    def program(block):
        async def run(context, task_status):
            async with task_group() as group:
                engine = Held(lambda: nullcontext(Engine(ControlClient(context), group)), "closed", group)
                await awaited(engine.entered)
                task_status.started()
                with suppress(LeaseLost):
                    async with Client(engine, context.settings).task("t", on_demand=True) as task:
                        await block(task)

        return lambda context: lambda task_status: run(context, task_status)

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
