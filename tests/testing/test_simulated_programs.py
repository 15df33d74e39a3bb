"""The simulator's scenario with registered programs."""

import asyncio
import re
from itertools import count, islice

import anyio
import pytest
from msgspec.structs import replace

from deadreckon.client.program import batches
from deadreckon.client.program.calls import Calls
from deadreckon.concurrency.waiting import on_loop
from deadreckon.projections.decide import commands, gate, programs, schedules, status, tree, waits
from deadreckon.projections.decide.wants import Ready
from deadreckon.projections.state.family import Family
from deadreckon.projections.state.fold import program as program_fold
from deadreckon.schemas.values import Payload, as_time
from deadreckon.services.executor import children
from deadreckon.services.executor.program import HostedRun
from deadreckon.testing.simulator import runner
from deadreckon.testing.simulator.simulation import has_registered_programs
from support.bench import simulated


def runs(first_seed, how_many):
    return map(runner.run_one, islice(filter(has_registered_programs, count(first_seed)), how_many))


def test_a_finished_task_does_not_wait_for_a_failed_child_that_is_stopped_and_resumed():
    result = runner.run_one(33671, trace=True)
    assert result.breaches == []
    assert any("> resume t--" in line for _, line in result.trace)


def test_seeded_runs_keep_every_promise():
    results = list(runs(0, 10))
    assert {result.seed: result.breaches for result in results if result.breaches} == {}
    for kind in (
        "crash",
        "drain",
        "message",
        "wait_ended",
        "child_changed",
        "stopped_tree",
        "parked",
        "schedule_fired",
    ):
        assert any(result.counts[kind] for result in results), kind


@pytest.mark.slow
def test_a_seed_replays_exactly(rig):
    first, second = (rig.cli("simulate", "--seed", 183, "--trace", env={"PYTHONHASHSEED": n}).out for n in "12")
    assert first == second and "child_changed" in first


@simulated
async def test_a_process_takes_its_programs_with_it_into_a_pause_and_into_death(bench):
    ticks = []

    async def tick():
        while True:
            ticks.append(await asyncio.sleep(1))

    async def program():
        await asyncio.wait([asyncio.create_task(tick())])

    async def serve(*, task_status):
        task_status.started()
        await on_loop(asyncio.get_running_loop(), program, None)

    process = await bench.world.start(bench.settings, lambda _: serve)
    await anyio.sleep(2.5)
    with process.paused():
        await anyio.sleep(5)
        assert len(ticks) == 2
    await anyio.sleep(0.5)
    process.kill()
    await anyio.sleep(5)
    assert len(ticks) == 3


def with_a_new_request_id(decide=commands.decide):
    return lambda task, command, given: decide(task, replace(command, request_id=given.new_key), given)


def with_no_question(waiting=status._waiting_for_children):
    return lambda task: waiting(task) and status.Standing("waiting", "child")


def without_the_second_item(take=batches.Batch._next):
    return lambda batch: take(batch) if (index := take(batch)) == 1 else index


def with_another_receipt():
    def at_hand(calls, intent):
        op = calls._state.program.calls.get(intent.name)
        return Payload("another") if op and op.state == "confirmed" and not op.starts_child else None

    return at_hand


SABOTAGES = [
    (gate, "company", lambda *_: "any", "ONE-QUESTION.*together", 11),
    (HostedRun, "calls_at_once", 64, "ONE-QUESTION.*limit", 151),
    (gate, "held_by", lambda *_: None, "DOUBT-HOLDS", 31),
    (waits, "as_time", lambda at: as_time(at - 2), "NEVER-EARLY", 3),
    (commands, "decide", with_a_new_request_id(), "ONCE-IN-ORDER.*twice", 39),
    (program_fold, "take_mail", lambda task, topic: task.mail.pop(topic)[-1], "ONCE-IN-ORDER.*oldest", 15),
    (Calls, "receipt_at_hand", with_another_receipt(), "SAME-PATH", 3),
    (children, "child_id", lambda *_: "another", "ONE-CHILD", 63),
    (tree, "order_for", lambda *_: None, "STOPS-REACH", 295),
    (schedules.Surroundings, "is_last_going", False, "ONE-RUN", 15),
    (Family, "doubts", 0, "HONEST-STATUS.*has a doubt", 459),
    (batches.Batch, "_next", without_the_second_item(), "HONEST-STATUS.*never took effect", 31),
    (status, "_waiting_for_children", with_no_question(), "NEVER-STUCK.*is waiting", 43),
    (programs, "next_run", lambda *_: Ready(run_program=True), "NEVER-STUCK.*recorded nothing", 3),
    (programs, "is_suspect", lambda _: False, "NEVER-STUCK.*parked for", 39),
]


@pytest.mark.parametrize(
    ("owner", "name", "broken", "breach", "first_seed"), SABOTAGES, ids=[each[1] for each in SABOTAGES]
)
def test_the_checks_can_fail(monkeypatch, owner, name, broken, breach, first_seed):
    """The search begins at a seed that shows it. A change to the scenario only makes the search longer."""
    monkeypatch.setattr(owner, name, broken)
    assert any(re.match(breach, each) for result in runs(first_seed, 1000) for each in result.breaches)
