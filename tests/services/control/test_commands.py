"""What control does for every client, so that none has to remember it."""

import anyio
import pytest

from deadreckon import tool
from deadreckon.errors import Refused, UsageError
from deadreckon.schemas.values import Sandbox
from support.bench import simulated
from support.scripts import DONE, use


@simulated
async def test_a_verdict_is_refused_while_the_worker_lives_and_taken_as_soon_as_it_is_dead(bench):
    @tool(effect="external")
    async def pay():
        await anyio.sleep_forever()

    await bench.submit([use("pay"), DONE], pay)
    await bench.start_worker()
    await bench.until(lambda task: task.ledger.in_flight)
    with pytest.raises(Refused, match="op-1 is attempted"):
        await bench.command("resolve", op="op-1", verdict="happened", note="I looked")

    bench.worker.kill()
    await bench.command("resolve", op="op-1", verdict="happened", note="I looked")

    assert bench.task.ledger.operations["op-1"].state == "confirmed"


@simulated
async def test_an_undo_by_hand_needs_words(bench):
    @tool(effect="external")
    async def pay(): ...

    await bench.run([use("pay"), DONE], pay)
    with pytest.raises(UsageError, match="Say in it what you checked or did"):
        await bench.command("undo_by_hand", op="op-1", note=" ")


@simulated
async def test_a_sandbox_without_snapshots_is_refused(bench):
    with pytest.raises(UsageError, match="the sandbox needs snapshots enabled"):
        await bench.submit([DONE], workspace=True, sandbox=Sandbox(), snapshots="shadow")
