"""`advance` does not believe its caller."""

import anyio
import pytest

from deadreckon import tool
from deadreckon.projections.decide.advance import advance
from deadreckon.projections.decide.attempts import Meaning
from deadreckon.projections.decide.wants import Claim, Wants
from deadreckon.schemas import events as ev
from support.bench import simulated
from support.remote import Remote


@tool(effect="none")
async def slow_read():
    await anyio.sleep(100)


@pytest.mark.parametrize("in_flight", ["slow_read", "send"])
@simulated
async def test_no_outside_action_is_claimed_beside_another_attempt(bench, in_flight):
    calls = [{"tool": in_flight, "args": {}}, {"tool": "send", "args": {"text": "b"}}]
    await bench.submit([{"calls": calls}], slow_read, Remote(bench, "request lost").tool())
    await bench.start_worker()
    task, machine = await bench.until(lambda task: task.ledger.in_flight), bench.world.machine

    def claim():
        wanted = Claim(task.ledger.operations["op-2"], Meaning("b"), task.leases.epoch, machine.clock())
        return advance(task, Wants(wanted), machine.now()).append

    assert claim() is None
    task.ledger.batch[0].result_text = task.ledger.active.pop("op-1").state = "confirmed"
    assert isinstance(claim(), ev.AttemptStarted), "it was only the other attempt that stood in its way"
