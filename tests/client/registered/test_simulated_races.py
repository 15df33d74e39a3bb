"""Moments that only virtual time can hit."""

import asyncio

import anyio

import deadreckon
from deadreckon.client.hosting import ProgramHost
from deadreckon.client.setups import tool_references
from deadreckon.schemas.values import OWN_LOOP, Setup
from deadreckon.services.executor.service import Executor
from support.bench import simulated


@deadreckon.tool(key_ttl=3600, approval=True)
async def pay():
    return "paid"


async def serve(bench, program, *tools):
    references, host = tool_references("races", [program, *tools]), ProgramHost(asyncio.get_running_loop())
    bench.worker = await bench.world.start(bench.settings, lambda c: Executor(c, "p", references, run_program=host).run)
    await bench.command("submit", prompt="go", setup=Setup(OWN_LOOP, program=program.name, pool="p"), checked=True)


@simulated
async def test_a_call_that_a_stop_cancelled_is_made_anew_by_a_run_that_missed_the_stop(bench):
    @deadreckon.program
    async def paying(task):
        return await task.call("pay", pay)

    await serve(bench, paying, pay)
    await bench.until(lambda task: any(op.request for op in task.ledger.open.values()))
    with bench.worker.paused():
        await bench.command("stop")
        await bench.command("send", text="go on")

    await bench.until(lambda task: task.life.failure or "op-2" in task.ledger.operations)
    assert bench.task.life.failure is None
    await bench.command("approve", op="op-2")
    assert (await bench.until(lambda task: task.life.is_closed)).life.answer.value == "paid"


@simulated
async def test_a_stop_that_is_taken_back_while_the_program_unwinds_does_not_fail_it(bench):
    @deadreckon.program
    async def waiting(task):
        try:
            return await task.receive("word", "news")
        except deadreckon.errors.Stopped:
            await asyncio.sleep(0.01)
            raise

    await serve(bench, waiting)
    await bench.until(lambda task: task.program.waits)
    await bench.command("stop")
    await bench.command("send", text="go on")
    await anyio.sleep(5)
    await bench.command("send", text="green", topic="news")

    task = await bench.until(lambda task: task.life.is_closed)
    assert (task.life.failure, task.life.answer.value) == (None, "green")
