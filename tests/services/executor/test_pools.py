"""Many workers on virtual time: who takes a task, and what happens when they come and go."""

import time
from collections import Counter

import anyio
import pytest
from msgspec.structs import replace

from deadreckon import Call, tool
from deadreckon.errors import Denied, Overloaded
from deadreckon.services.reconciler.service import Reconciler
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, use, write
from support.trees import contents


@tool(effect="none")
async def ponder(seconds: float):
    await anyio.sleep(seconds)


async def submit_many(bench, count, script):
    tasks = [f"t{number}" for number in range(count)]
    for task in tasks:
        await bench.submit(script, task=task, pool="p")
    return tasks


async def with_source(bench, script):
    await bench.submit(script, pool="p", source=str(bench.workspace))


@pytest.mark.parametrize("workers", [1, 3])
@simulated
async def test_each_worker_adds_capacity_and_keeps_to_its_limit(bench, workers):
    busy, most = Counter(), Counter()

    def counting(name):
        @tool(effect="none", name="ponder")
        async def counted():
            busy[name] += 1
            most[name] = max(most[name], busy[name])
            await anyio.sleep(10)
            busy[name] -= 1

        return counted

    for name in range(workers):
        await bench.join_pool(f"host{name}", counting(name), concurrency=2)
    began = anyio.current_time()

    for task in await submit_many(bench, 12, [use("ponder"), DONE]):
        assert await bench.rest(task) == "completed"

    assert list(most.values()) == [2] * workers
    assert round((anyio.current_time() - began) / 10) == 6 / workers


@simulated
async def test_a_task_stays_where_it_is_warm_and_moves_when_that_worker_dies(bench):
    workers = {w.context.worker: w for w in [await bench.join_pool(f"host{number}") for number in range(4)]}
    await with_source(bench, [write("a", "1"), *[DONE] * 5])
    for _ in range(3):
        await bench.until(lambda task: task.life.is_closed and task.leases.current is None)
        await bench.command("send", text="more")
    await bench.until(lambda task: task.life.is_closed and task.leases.current is None)
    (warm,) = set(bench.holders())

    workers.pop(warm).kill()
    await bench.command("send", text="more")

    assert await bench.rest() == "completed"
    assert contents(workers[bench.holders()[-1]].context.home.workspaces / "t") == {"a": "1"}


@simulated
async def test_a_worker_that_drains_finishes_its_call_and_hands_over(bench):
    remote = Remote(bench)

    @tool
    async def slow(call: Call):
        await anyio.sleep(5)
        return await remote.post(call.key, "pay", False)

    first = await bench.join_pool("a", slow)
    await bench.submit([use("slow"), DONE], pool="p")
    await bench.until(lambda task: task.ledger.in_flight)
    second = await bench.join_pool("b", slow)

    await first.executor.drain()
    first.kill()

    assert (await bench.rest(), remote.effects) == ("completed", ["pay"])
    assert bench.holders() == [first.context.worker, second.context.worker]
    assert not {"lease_expired", "operation_unknown"} & set(bench.types())


@pytest.mark.parametrize(
    ("standby_host", "effect", "within"), [("a", "external", 1), ("b", "none", 1), ("b", "external", 10)]
)
@simulated
async def test_takeover_waits_only_for_an_outside_attempt_that_may_still_send(bench, standby_host, effect, within):
    @tool(effect=effect, **({"key_ttl": 3600} if effect == "external" else {}))
    async def act(call: Call):
        await anyio.sleep(100 if call.attempt == 1 else 0)

    first = await bench.join_pool("a", act)
    await bench.submit([use("act"), DONE], pool="p")
    await bench.until(lambda task: task.ledger.in_flight)
    await bench.join_pool(standby_host, act)
    await anyio.sleep(5)

    first.kill()
    killed = bench.world.machine.now()

    assert await bench.rest() == "completed"
    taken = next(event.at for event in reversed(bench.events()) if event.envelope.type == "lease_acquired")
    assert 0.8 * (within - 1) < taken - killed < within


@simulated
async def test_an_outage_of_nats_fences_nobody(bench):
    await bench.join_pool("a", ponder)
    await bench.submit([use("ponder", seconds=60), DONE], pool="p")
    await bench.until(lambda task: task.ledger.in_flight)

    for process in bench.world.processes:
        process.connection.up = False
    await anyio.sleep(30)
    for process in bench.world.processes:  # the reconciler is back first
        process.connection.up = True
        await anyio.sleep(0.5)

    assert (await bench.rest(), len(bench.holders())) == ("completed", 1)


@simulated
async def test_a_task_goes_to_an_executor_that_has_its_tools(bench):
    send = (remote := Remote(bench)).tool("keyed", approval=True)
    first = await bench.join_pool("a", send)
    await bench.submit([use("send"), DONE], pool="p")
    await bench.until(lambda task: task.ledger.open and task.leases.current is None)
    first.kill()
    for number in range(4):
        await bench.join_pool(f"lacking{number}", ponder)
    able = await bench.join_pool("b", send)

    await bench.command("approve", op="op-1")

    assert (await bench.rest(), remote.effects, bench.holders()[-1]) == ("completed", ["pay"], able.context.worker)


@simulated
async def test_a_task_that_nobody_can_serve_says_so(bench):
    await bench.join_pool("a", pool="other")
    await bench.submit([DONE], pool="p")

    await bench.until(lambda task: task.leases.stall)

    assert (bench.standing.status, bench.standing.waits_for) == ("waiting", "worker")
    assert "serve agent executor snapshotter --pool p" in bench.standing.reason
    await bench.join_pool("b")
    assert await bench.rest() == "completed"


@simulated
async def test_reconcilers_divide_the_tasks_and_take_over_from_each_other(bench):
    second = await bench.world.start(replace(bench.settings, home=bench.root / "r"), lambda c: Reconciler(c).run)
    appends = Counter()
    for name, process in {"first": bench.hub, "second": second}.items():
        process.connection.on_append.append(lambda moment, kind, name=name: appends.update([(name, moment, kind)]))
    remote = Remote(bench, *["500 after"] * 40)
    await bench.join_pool("a", remote.tool("settled", max_attempts=9))

    for task in await submit_many(bench, 20, [use("send"), DONE]):
        await bench.rest(task)
    shares = [appends[name, "after", "operation_confirmed"] for name in ("first", "second")]
    assert sum(shares) == 20
    assert min(shares) >= 4

    second.kill()
    for task in [f"u{number}" for number in range(8)]:
        await bench.submit([use("send"), DONE], task=task, pool="p")
    assert {await bench.rest(f"u{number}") for number in range(8)} == {"completed"}
    assert len(remote.effects) == 28


@simulated
async def test_t11_a_tool_that_blocks_for_three_lease_times_writes_once(bench):
    remote = Remote(bench)

    @tool(settle_within=1)
    async def slow(call: Call):
        await anyio.sleep(3 * bench.settings.lease_seconds + 1)
        return await remote.post(call.key, "pay", False)

    slow.lookup(remote.find)
    for host in "ab":
        await bench.join_pool(host, slow)
    await bench.submit([use("slow"), DONE], pool="p")

    assert (await bench.rest(), remote.effects, len(bench.holders())) == ("completed", ["pay"], 1)


@simulated
async def test_a_lookup_in_a_pool_allows_for_clocks_that_differ(bench):
    remote = Remote(bench, "500 before")
    await bench.join_pool("a", remote.tool("settled"))
    await bench.submit([use("send"), DONE], pool="p")

    assert await bench.rest() == "completed"
    assert remote.requests[1][0] - remote.requests[0][0] >= 121


@simulated
async def test_a_store_that_is_down_stalls_a_pools_task_and_fails_none(bench):
    (bench.workspace / "a").write_text("1")
    bench.world.store.full = True
    await bench.join_pool("a")
    await with_source(bench, [DONE])
    await bench.until(lambda task: task.leases.stall)
    assert "it is full" in bench.standing.reason

    bench.world.store.full = False

    assert await bench.rest() == "completed"


@simulated
async def test_submissions_past_the_queues_limit_are_refused(bench):
    bench.hub.kill()
    bench.settings = replace(bench.settings, queue_limit=3)
    await bench.start_hub()
    await bench.join_pool("a", ponder, concurrency=1)
    tasks = await submit_many(bench, 4, [use("ponder", seconds=20), DONE])
    await anyio.sleep(2)

    with pytest.raises(Overloaded, match="limit of 3 tasks"):
        await bench.submit([use("ponder", seconds=20), DONE], pool="p")

    await bench.rest(tasks[-1])
    await bench.submit([DONE], pool="p")


@simulated
async def test_an_idle_workspace_is_evicted_unless_it_holds_what_no_snapshot_does(bench):
    machine, worker = bench.world.machine, await bench.join_pool("a", evict_seconds=3000)
    folders = worker.context.home.workspaces
    # Files bear the real time. By the log's clock, one task's were written before its last commit, and one's after.
    for task, offset in (("t", 600), ("edited", -600)):
        machine.skip(time.time() - machine.now() + offset)
        await bench.submit([write("a", "1"), DONE, DONE], task=task, pool="p", source=str(bench.workspace))
        await bench.rest(task)
    await anyio.sleep(61)
    assert sorted(path.name for path in folders.iterdir()) == ["edited", "t"]

    machine.skip(7200)
    await anyio.sleep(61)

    assert [path.name for path in folders.iterdir()] == ["edited"]
    await bench.command("send", text="more")
    assert (await bench.rest(), contents(folders / "t")) == ("completed", {"a": "1"})


@simulated
async def test_stop_all_withdraws_access_and_a_revoke_still_runs(bench):
    send, revoked = Remote(bench).tool("keyed", resource="payments"), []
    send.revoke(lambda: revoked.append(True) or "the key is deleted")
    worker = await bench.join_pool("a", send)
    await with_source(bench, [use("send"), write("a", "1"), DONE, DONE])
    await bench.until(lambda task: task.life.is_closed and task.leases.current is None)

    await bench.command("stop", scope="all")
    await bench.command("revoke", tool="send")
    await bench.until(lambda task: task.ledger.operations["op-3"].state == "attempted")
    with pytest.raises(Denied, match="withdrawn"):
        async with worker.context.grants.repository("t", "snapshots", bench.task.leases.epoch):
            pass

    assert (await bench.rest(), revoked, bench.ledger[-1]) == ("completed", [True], ("send", "confirmed", 1))
    await bench.command("send", text="go on")
    await bench.until(lambda task: task.memory.turns == 4 and task.life.is_closed)
    assert "withdraw the access of send" in bench.heard()
    assert bench.types().count("workspace_recovered") == 2


@simulated
async def test_heartbeats_stay_out_of_the_stream(bench):
    await bench.join_pool("a", ponder)
    await bench.submit([use("ponder", seconds=200), DONE], pool="p")
    await bench.until(lambda task: task.ledger.in_flight)
    before = bench.world.network.last_seq

    await anyio.sleep(150)

    assert bench.world.network.last_seq == before
