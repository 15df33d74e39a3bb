import asyncio
import re
import shutil
from pathlib import Path

import pytest

from deadreckon import Call, tool
from deadreckon.client.program.path import PathProgress
from deadreckon.log.marks import Marks
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import answers, reconciliation, settlement, traffic, workspace
from deadreckon.projections.decide.wants import Ready
from deadreckon.projections.decide.workspace import Footprint
from deadreckon.projections.state import clocks, unheard
from deadreckon.schemas import events as ev
from deadreckon.services.executor.lease import Lease
from deadreckon.testing.simulator import runner
from deadreckon.testing.simulator.scenario import COMMANDS_EVERY
from deadreckon.testing.simulator.simulation import has_registered_programs
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, use


def runs(seeds):
    return (runner.run_one(seed) for seed in seeds if not has_registered_programs(seed))


def test_seeded_runs_keep_every_promise():
    results = list(runs(range(30)))
    assert {result.seed: result.breaches for result in results if result.breaches} == {}
    for fault in ("crash", "wipe", "pause", "partition", "delay", "loss", "redelivery", "lost_acknowledgement"):
        assert any(result.counts[fault] for result in results), fault
    for kind in ("program", "in_place", "file_added", "clock_set_ahead", "clock_set_back", "cut", "task_held"):
        assert sum(result.counts[kind] > 0 for result in results) >= 3, kind
    assert any(result.counts["reply_during_copy"] for result in results)


def test_seeded_runs_with_commands_keep_every_promise():
    results = list(runner.run_many(range(223, 280, COMMANDS_EVERY), jobs=1))
    assert {result.seed: result.breaches for result in results if result.breaches} == {}
    for kind in ("request_intended", "command_reached", "reply_missed", "hold_met", "job_started", "fork"):
        assert any(result.counts[kind] for result in results), kind


@pytest.mark.slow
def test_more_runs_from_the_command_line_and_a_seed_replays_exactly(rig):
    outcome = rig.cli("simulate", "--seed", 1000, "--runs", 100, "--json").json
    assert (outcome["runs"], outcome["failures"]) == (100, {})
    first, second = (rig.cli("simulate", "--seed", 28, "--trace", env={"PYTHONHASHSEED": n}).out for n in "12")
    assert first == second and "> heal" in first


def break_the_fence(monkeypatch):
    monkeypatch.setattr(Lease, "held", True)


def break_claim_first(monkeypatch):
    store, pending = TaskLog._store, []

    async def without_waiting(task, event):
        if event.envelope.type != "attempt_started":
            return await store(task, event)
        pending.append(asyncio.ensure_future(store(task, event)))
        return True

    monkeypatch.setattr(TaskLog, "_store", without_waiting)


def break_one_commit(monkeypatch):
    checkpoint = Lease.checkpoint

    async def after_the_result(lease, *arguments, **options):
        return None if lease.state.ledger.in_flight else await checkpoint(lease, *arguments, **options)

    monkeypatch.setattr(Lease, "checkpoint", after_the_result)


def break_the_settle_time(monkeypatch):
    monkeypatch.setattr(settlement, "_visible_by", lambda _, attempt, *__: attempt.over_at)


def ignore_the_steady_clock(monkeypatch):
    monkeypatch.setattr(settlement, "_in_terms_of", lambda _, at, *__: at)


def ignore_a_clock_that_is_set_back(monkeypatch):
    monkeypatch.setattr(clocks, "_set_back", lambda *_: None)


def ignore_the_marks(monkeypatch):
    monkeypatch.setattr(Marks, "furthest", lambda *_: None)


def forget_the_lost_claims(monkeypatch):
    monkeypatch.setattr(Marks, "attempts", lambda *_: [])


def ignore_the_path(monkeypatch):
    monkeypatch.setattr(PathProgress, "missed_before", lambda *_: None)


def take_every_change_for_our_own(monkeypatch):
    monkeypatch.setattr(Footprint, "author", lambda *_: "own")


def keep_what_a_cut_off_step_wrote(monkeypatch):
    plan = workspace.plan
    monkeypatch.setattr(workspace, "plan", lambda *arguments, cut_off_step: plan(*arguments))


def replace_files_without_saving_them(monkeypatch):
    commit = Lease.commit

    async def without_the_pin(lease, take, record):
        await commit(lease, take, (lambda _: None) if record.__name__ == "pin" else record)

    monkeypatch.setattr(Lease, "commit", without_the_pin)


@pytest.mark.parametrize(("seed", "what"), [(16953, "searched/u0b"), (33370, "t0 left")], ids=["request", "call"])
def test_what_is_recorded_anew_after_a_stop_has_another_key(seed, what):
    result = runner.run_one(seed, trace=True)
    assert result.breaches == []
    assert sum("_intended" in line and what in line for _, line in result.trace) > 1


def test_a_task_that_only_waited_for_its_last_check_is_taken_and_closed():
    result = runner.run_one(39451, trace=True)
    assert result.breaches == []
    assert any("the last check, after the lag" in line for _, line in result.trace)


def test_a_job_that_is_started_again_after_a_stop_repeats_no_write_of_the_one_that_runs_on():
    result = runner.run_one(43994, trace=True)
    assert result.breaches == []
    assert any("job-2 exited with status 1. refused: 409" in line for _, line in result.trace)


def test_a_command_whose_push_could_not_be_recorded_repeats_no_earlier_write():
    result = runner.run_one(59730, trace=True)
    assert result.breaches == []
    assert any("it could not be recorded" in line for _, line in result.trace)


def test_a_run_that_meets_only_denied_calls_leaves_the_path_to_a_later_run():
    result = runner.run_one(72557)
    assert (result.breaches, result.counts["deny"]) == ([], 2)


def test_a_client_that_gives_up_while_a_refusal_is_recorded_repeats_no_earlier_write():
    result = runner.run_one(78364, trace=True)
    assert result.breaches == []
    assert any("reply_missed         op-1 shell" in line for _, line in result.trace)


def test_the_servers_refs_settle_each_unknown_push_of_their_commit():
    result = runner.run_one(80086, trace=True)
    assert result.breaches == []
    assert sum("the server has the refs that it pushed" in line for _, line in result.trace) >= 2


def test_a_program_that_wakes_to_a_stop_does_not_wait_for_its_own_ended_tool():
    result = runner.run_one(83937)
    assert (result.breaches, result.counts["stop"]) == ([], 1)


CUTS = {
    "of a first snapshot, before a rewind to the start": 62329,
    "while a process looks for losses": 4607,
    "under late evidence": 6536,
    "of a claim whose acknowledgement is on its way": 11053,
    "of a whole task whose tool is running": 11799,
    "of the start of a job that goes on writing": 26018,
    "of a job whose end is being recorded": 31793,
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_leaves_no_stray_and_ends_no_worker(cut):
    result = runner.run_one(CUTS[cut])
    assert (result.breaches, result.counts["cut"]) == ([], 1)


def test_a_cut_in_the_middle_of_a_sweep_ends_no_service():
    (result,) = runner.run_many(range(8178, 8179), jobs=1)
    assert (list(result.breaches), result.counts["cut"]) == ([], 1)


SABOTAGES = [
    (break_the_fence, "FENCED", 9),
    (break_claim_first, "CLAIM-FIRST", 30),
    (break_one_commit, "ONE-COMMIT", 0),
    (break_the_settle_time, "NO-BLIND-REPEAT", 52),
    (ignore_the_steady_clock, "NO-BLIND-REPEAT", 361),
    (ignore_a_clock_that_is_set_back, "NO-BLIND-REPEAT", 105),
    (ignore_the_marks, "NO-BLIND-REPEAT", 26),
    (forget_the_lost_claims, "HONEST-STATUS", 312),
    (ignore_the_path, "SAME-PATH", 52),
    (take_every_change_for_our_own, "NOTHING-DESTROYED.*unasked", 14),
    (keep_what_a_cut_off_step_wrote, "ONE-COMMIT", 166),
    (replace_files_without_saving_them, "NOTHING-DESTROYED.*not saved", 14),
]


@pytest.mark.slow
@pytest.mark.parametrize(("sabotage", "breach", "first_seed"), SABOTAGES)
def test_the_checks_can_fail(monkeypatch, sabotage, breach, first_seed):
    """The search begins at a seed that shows it. A change to the scenario only makes the search longer."""
    sabotage(monkeypatch)
    results = runs(range(first_seed, first_seed + 3000))
    assert any(re.match(breach, each) for result in results for each in result.breaches)


def without_its_event(decide, kind):
    def sabotaged(*arguments):
        ready = decide(*arguments)
        return Ready(answer=ready.answer) if isinstance(ready.append, kind) else ready

    return sabotaged


COMMAND_SABOTAGES = [
    (traffic, "send", without_its_event(traffic.send, ev.AttemptStarted), "CLAIM-FIRST.*no claim for attempt", 6),
    (traffic, "connect", without_its_event(traffic.connect, ev.CommandReached), "CLAIM-FIRST.*connected", 13),
    (traffic, "_doubts_at", lambda *_: iter(()), "NO-BLIND-REPEAT", 153),
    (traffic, "_is_safe_repeat", lambda *_: True, "NO-BLIND-REPEAT", 6),
    (unheard, "follow_command", lambda *_: None, "NO-BLIND-REPEAT", 69),
    (unheard, "since", lambda *_: [], "NO-BLIND-REPEAT", 230),
    (answers, "_SEND_IT_ELSEWHERE", (201,), "UNKNOWN-STAYS", 13),
    (reconciliation, "is_in_the_way", lambda _, op: op.state == "unknown", "COMMANDS-ACCOUNTED", 6),
    (Lease, "held", True, "FENCED", 20),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "broken", "breach", "first_seed"), COMMAND_SABOTAGES, ids=[each[1] for each in COMMAND_SABOTAGES]
)
def test_the_checks_of_commands_can_fail(monkeypatch, owner, name, broken, breach, first_seed):
    monkeypatch.setattr(owner, name, broken)
    results = runner.run_many(range(first_seed, first_seed + 2000, COMMANDS_EVERY), jobs=1)
    assert any(re.match(breach, each) for result in results for each in result.breaches)


# What the simulator has found.


@simulated
async def test_a_worker_whose_clock_is_behind_takes_up_an_ordered_resend(bench):
    remote = Remote(bench, "request lost")
    send = remote.tool("keyed")
    await bench.submit([use("send"), DONE], pool="p")
    await bench.join_pool("a", send)
    await bench.until(lambda _: remote.requests)
    bench.worker.kill()
    await bench.until(lambda task: task.ledger.operations["op-1"].order == "resend")
    await bench.join_pool("b", send, skew=-0.9)
    assert (await bench.rest(), remote.effects) == ("completed", ["pay"])


@simulated
async def test_a_worker_that_our_pings_miss_does_not_lose_each_new_lease_at_once(bench):
    async def slow(_):
        await asyncio.sleep(10)
        return use("sleep", seconds=1)

    await bench.submit([slow, DONE], pool="p")
    worker, network = await bench.join_pool("a"), bench.world.network
    network.literal[f"deadreckon.heartbeat.{worker.context.worker}"][0].put = lambda _: None
    assert await bench.rest() == "completed"
    assert bench.types().count("lease_expired") == 1


@simulated
async def test_a_worker_whose_clock_is_behind_does_not_flood_the_service_with_lookups(bench):
    remote = Remote(bench, "500 before")
    await bench.submit([use("send"), DONE], pool="p")
    await bench.join_pool("a", remote.tool("settled"), skew=-0.9)
    assert (await bench.rest(), remote.effects) == ("completed", ["pay"])
    assert len(remote.lookups) < 15


@pytest.mark.parametrize("in_place", [False, True])
@simulated
async def test_a_folder_that_the_task_comes_back_to_does_not_keep_a_cut_off_write(bench, in_place):
    @tool(effect="workspace")
    async def append(call: Call):
        with open(call.workspace / "journal", "a") as journal:
            journal.write("x")
        await asyncio.sleep(1)

    await bench.submit(
        [use("append"), DONE], append, **{"workspace": True} if in_place else {"source": str(bench.workspace)}
    )
    await bench.start_worker("a")
    bench.kill_at("before", "operation_confirmed")
    await bench.death()
    if in_place:  # the other host has its own folder at this path
        bench.workspace.rename(bench.root / "on a")
    await bench.start_worker("b")
    bench.kill_at("after", "workspace_recovered")
    await bench.death()
    if in_place:
        shutil.rmtree(bench.workspace)
        (bench.root / "on a").rename(bench.workspace)
        assert await bench.restart("a") == "needs_decision"

    assert await bench.restart("a", files="restore" if in_place else None) == "completed"
    assert Path(bench.task.files.path, "journal").read_text() == "x"


def test_a_resume_in_the_middle_of_a_step_leaves_its_files_alone():
    assert not runner.run_one(7904).breaches


# What the soak has found.


@simulated
async def test_a_look_at_a_folders_lock_does_not_fail_the_task_that_claims_it(bench):
    await bench.submit([DONE], source=str(bench.workspace))
    home = bench.user.context.home
    with home.lock(f"folders/{home.folder_key(home.workspaces / 't')}") as look:
        look.acquire(shared=True)
        await bench.start_worker()
        await bench.until(lambda task: task.leases.stall or task.life.failure)
    assert await bench.rest() == "completed"
