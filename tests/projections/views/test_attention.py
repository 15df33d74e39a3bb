"""Whatever will not go on by itself needs attention, and the work that a task costs does not grow with its ledger."""

import asyncio
import json

import anyio
import pytest

from deadreckon import tool
from deadreckon.projections.decide import settlement
from deadreckon.services.projector import shipped
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, use


@simulated
async def test_a_task_whose_tool_never_returns(bench):
    released = anyio.Event()

    @tool(effect="workspace", timeout=1)
    async def stuck():
        with anyio.CancelScope(shield=True):
            await released.wait()

    await bench.submit([use("stuck"), DONE], stuck)
    await bench.start_worker()
    await bench.until(lambda task: task.leases.stall)

    assert [(item.kind, "still runs" in item.text) for item in bench.inbox] == [("unattended", True)]
    released.set()
    assert (await bench.rest(), bench.inbox) == ("completed", [])


@pytest.mark.parametrize("how", ["killed in a sleep", "approved", "sent a message", "rewound", "no pool"])
@simulated
async def test_a_task_that_nobody_works_on(bench, how):
    async with bench.user.context.bus.subscribe("deadreckon.notice.>") as notices:
        first = {"killed in a sleep": use("sleep", seconds=9999), "approved": use("send")}.get(how, DONE)
        await bench.submit([first, DONE], Remote(bench).tool(approval=True), pool="p" if how == "no pool" else None)
        if how != "no pool":
            await bench.start_worker()
            await (bench.until(lambda task: task.memory.turns) if how == "killed in a sleep" else bench.rest())
            assert "unattended" not in [item.kind for item in bench.inbox]
            bench.worker.kill()
        await bench.until(lambda task: task.leases.current is None and (task.leases.stall or how != "no pool"))
        command = {"approved": ("approve", {"op": "op-1"}), "sent a message": ("send", {"text": "more"})}
        if name_and_fields := (command | {"rewound": ("rewind", {"to": 2})}).get(how):
            await bench.command(name_and_fields[0], **name_and_fields[1])
        await bench.until(lambda task: task.life.answer is None)
        expected = {"rewound": "rewound", "no pool": "stalled"}.get(how, "unattended")
        with anyio.fail_after(60):
            while json.loads((await anext(notices)).data)["kind"] != expected:
                pass

    (item,) = bench.inbox
    assert item.commands[0].startswith("deadreckon serve" if how == "no pool" else "deadreckon resume t")
    assert [row[0] for row in await bench.sql(shipped.find("attention").sql)] == ["t"]


def counting_calls(monkeypatch):
    counted, next_step = [0], settlement.next_step

    def counting(*arguments):
        counted[0] += 1
        return next_step(*arguments)

    monkeypatch.setattr(settlement, "next_step", counting)
    return counted


@simulated
async def test_a_carried_doubt_costs_nothing_afterwards(bench, monkeypatch):
    @tool(on_unknown="continue")
    def ping(n: int):
        raise TimeoutError

    counted, at = counting_calls(monkeypatch), {}

    def turn(n):
        async def reply(_):
            at[n] = counted[0]
            return use("ping", n=n)

        return reply

    assert await bench.run([*map(turn, range(101)), DONE], ping) == "completed_with_doubts"
    assert at[100] - at[90] < 1.5 * (at[20] - at[10])


@pytest.mark.slow
@pytest.mark.anyio
async def test_the_work_for_calls_side_by_side_is_linear(client, task_id, monkeypatch):
    act, counted, costs = tool(name="act")(lambda n: n), counting_calls(monkeypatch), []
    async with client.task(task_id) as task:
        for size in (50, 200):
            before = counted[0]
            numbers = list(range(size))
            assert await asyncio.gather(*(task.call(f"{size}-{n}", act, n=n) for n in numbers)) == numbers
            costs.append(counted[0] - before)
    assert costs[1] < 7 * costs[0]
