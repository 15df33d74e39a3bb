"""A worker outside, which sends only JSON to control's subjects."""

import json
import re

import anyio
import pytest
from msgspec.structs import replace

from deadreckon import errors
from deadreckon.projections.views import notices
from deadreckon.schemas import commands, limits
from deadreckon.schemas.events import BODIES
from support.bench import simulated
from support.nats_worker import hire


async def begin(bench, **setup):
    worker = await hire(bench)
    assert await worker.code("submit", prompt="p", setup={"model": "program"} | setup) == "ok"
    return worker


@simulated
async def test_a_second_run_gets_the_recorded_values(bench):
    worker, large = await begin(bench), {"text": "x" * 100_000}
    async with worker.alive():
        assert await worker.next("recall", name="s") == {"do": "run"}
        assert await worker.next("record", name="s", value=[1]) == {"do": "done", "value": [1]}
        step = await worker.next(args=large)
        assert (step["do"], step["attempt"], step["args"]) == ("perform", 1, large)
        await anyio.sleep(30)  # heartbeats alone keep the lease
        assert "late" not in await worker.report(step, receipt=large)
    async with worker.alive():
        assert (await worker.next("record", name="s", value=2))["value"] == [1]
        assert await worker.next(args=large) == {"do": "done", "op": "op-1", "value": large}
        assert await worker.code("claim", name="a", tool="post") == "invalid"
        assert await worker.code("claim", name="s", tool="post") == await worker.code("recall", name="a") == "invalid"
        assert await worker.next("finish", answer="posted") == {"do": "done"}
        assert (await worker.ask("leave"))["status"] == "completed"
    assert bench.types()[-3:] == ["program_finished", "exchange_closed", "lease_released"]


@simulated
async def test_a_repeated_claim_finds_its_one_attempt(bench):
    worker, call = await begin(bench), {"name": "a", "tool": "post", "contract": {"key_ttl": 3600}}
    async with worker.alive():
        steps = []

        async def claim():
            steps.append((await worker.ask("claim", request_id="r", **call))["next"])

        async with anyio.create_task_group() as group:
            group.start_soon(claim)
            group.start_soon(claim)
        await claim()
        assert {(step["do"], step["attempt"], step["key"]) for step in steps} == {("perform", 1, steps[0]["key"])}
        assert (await worker.ask("claim", **call))["next"]["do"] == "wait"

        await worker.report(steps[0], "error", request_id="e")
        assert "changed" not in await worker.report(steps[0], "error", request_id="e")
        await bench.until(lambda task: task.ledger.operations["op-1"].order == "resend")
        assert await worker.code("claim", request_id="r", **call) == "refused"
        again = await worker.next(**call, args={})
        assert (again["attempt"], again["key"]) == (2, steps[0]["key"])
        assert (await worker.ask("claim", request_id="r", **call))["next"]["do"] == "wait"
    assert bench.types().count("attempt_started") == 2


@simulated
async def test_a_stale_epoch_moves_nothing_and_its_report_is_evidence(bench):
    worker = await begin(bench)
    async with worker.alive():
        step = await worker.next()
    async with worker.alive():
        assert (await worker.next())["do"] == "ask_person"
        held = await worker.next(name="b", args={"text": "other"})
        assert (held["do"], held["op"]) == ("ask_person", "op-1")
        before = bench.types()
        for command, fields in {
            "claim": {"name": "c", "tool": "post"},
            "record": {"name": "c", "value": 1},
            "found": {"op": "op-1", "started": "2030-01-01T00:00:00Z", "receipts": []},
            "finish": {},
        }.items():
            assert await worker.code(command, epoch=1, **fields) == "lease_lost"
        assert "changed" not in await worker.ask("leave", epoch=1)
        assert (await worker.report(step))["error"]["code"] == "invalid"
        assert bench.types() == before

        assert (await worker.report(step, epoch=1, receipt=7))["late"]
        assert bench.types()[len(before)] == "evidence_recorded"
        assert (await worker.next())["value"] == 7


@simulated
async def test_a_lookup_settles_a_lost_attempt_and_an_empty_one_needs_time(bench):
    worker, contract = await begin(bench), {"lookup": True, "settle_within": 20}
    async with worker.alive():
        await worker.report(await worker.next(contract=contract), "error")
        began = anyio.current_time()
        while (step := await worker.next(contract=contract))["do"] == "look_up":
            assert await worker.code("found", op="op-1", started=step["started"]) == "invalid"
            assert await worker.code("found", op="op-1", started="2999-01-01T00:00:00Z", receipts=[]) == "invalid"
            await worker.ask("found", op="op-1", started=step["started"], receipts=[])
        assert step["attempt"] == 2
        assert "changed" not in await worker.ask("found", op="op-1", started="2001-01-01T00:00:00Z", receipts=[])
        assert anyio.current_time() - began > 19
    async with worker.alive():
        step = await worker.next(contract=contract)
        await worker.ask("found", op="op-1", started=step["started"], receipts=[5])
        assert (await worker.next(contract=contract))["value"] == 5


@simulated
async def test_an_attempt_that_is_never_reported_becomes_unknown(bench):
    worker = await begin(bench)
    async with worker.alive():
        assert (await worker.next(contract={"timeout": 2}))["do"] == "perform"
        assert (await worker.next(contract={"timeout": 2}))["do"] == "ask_person"
        await bench.command("resolve", op="op-1", verdict="unknown", note="go on")
        assert (await worker.next(contract={"timeout": 2}))["do"] == "doubt"
        await worker.next("finish")
        assert (await worker.ask("leave"))["status"] == "completed_with_doubts"


@simulated
async def test_the_policy_of_control_approvals_the_guard_and_a_stop_hold(bench):
    bench.config.write_text('[policy]\nrequire_approval = ["post"]\n[policy.permissions]\nada = ["post"]\n')
    bench.hub.kill()
    bench.settings = replace(bench.settings, config=bench.config)
    await bench.start_hub()
    worker = await begin(bench)
    async with worker.alive():
        assert "does not let ada" in (await worker.next(name="x", tool="pay"))["reason"]
        assert (await worker.next())["reason"] == "post needs approval"
        assert await worker.code("approve", op="op-2") == "forbidden"
        await bench.command("approve", op="op-2")
        await worker.report(await worker.next())
        assert (await worker.next(name="twin", guarded=True))["do"] == "failed"
        await bench.command("stop")
        assert await worker.code("claim", name="b", tool="post") == "stopped"
        assert (await worker.ask("leave"))["status"] == "stopped"
    assert await worker.code("acquire", worker="w") == "stopped"
    assert bench.types().count("attempt_started") == 1


@simulated
async def test_a_budget_and_a_failure_end_the_run(bench):
    worker = await begin(bench, max_turns=1)
    async with worker.alive():
        await worker.report(await worker.next(), "refusal", reason="no such channel")
        assert (await worker.next())["reason"] == "no such channel"
        await worker.next("finish", error="it failed", call="a")
        assert (await worker.ask("leave"))["status"] == "failed"
    async with worker.alive():
        assert (await worker.next())["op"] == "op-2"
        await worker.next("record", name="one", kind="turn", value="hello")
        assert "limit of 1 turn is" in (await worker.ask("recall", name="two", kind="turn"))["error"]["message"]


@simulated
async def test_only_the_owner_takes_a_task_and_only_the_holder_acts(bench):
    worker = await begin(bench)
    for other in (await hire(bench, "bo"), await hire(bench, "cy", "approve")):
        assert await other.code("acquire", worker="w") == "forbidden"
    await worker.ask("submit", task="ours", prompt="p", setup={"model": "script:x"})
    assert await worker.code("acquire", task="ours", worker="w") == "invalid"
    first, again = [await worker.ask("acquire", worker="w", request_id="r") for _ in range(2)]
    assert first["epoch"] == again["epoch"] == 1
    await bench.until(lambda task: task.leases.current is None)
    assert await worker.code("acquire", worker="w") == "invalid"
    async with worker.alive():
        assert await worker.code("acquire", worker="x", request_id="r") == "lease_lost"
        step, root = await worker.next(), await hire(bench, "root", "administer")
        root.epoch = worker.epoch
        assert await root.code("acquire", worker="w") == "busy"
        assert await root.code("finish") == "lease_lost"
        assert (await root.report(step))["error"]["code"] == "forbidden"
        before = bench.types()
        for contract in ({"aproval": True}, {"effect": "workspace"}, {"undo": True}, {"settle_within": 1}):
            assert await worker.code("claim", name="b", tool="other", contract=contract) == "invalid"
        assert await worker.code("record", name="b", value=json.loads("[" * 70 + "]" * 70)) == "invalid"
        assert bench.types() == before


ERRORS = (errors.UsageError, errors.NotFound, errors.Refused, *errors.Refused.__subclasses__(), errors.Overloaded)
ERRORS += (
    errors.Unauthenticated,
    errors.Forbidden,
    errors.Unavailable,
    errors.StoreError,
    errors.Denied,
    errors.Damaged,
)


@pytest.mark.parametrize(
    "names",
    [commands.COMMANDS, BODIES, [kind.code for kind in ERRORS], notices._KINDS.values()],
    ids=["commands", "events", "errors", "notices"],
)
def test_the_docs_name_everything_on_the_wire(pytestconfig, names):
    named = re.findall(r"`(\w+)`", (pytestconfig.rootpath / "docs/reference/protocol.md").read_text())
    assert set(names) - set(named) == set()


@simulated
async def test_past_the_limit_of_tools_only_a_spare_one_gives_way(bench, monkeypatch):
    monkeypatch.setattr(limits, "TOOLS_PER_TASK", 1)
    worker = await begin(bench)
    async with worker.alive():
        step = await worker.next()
        assert await worker.code("claim", name="b", tool="pay") == "invalid"
        await worker.report(step)
        assert (await worker.next(name="b", tool="pay"))["do"] == "perform"
    assert list((await bench.until(lambda _: True)).authority.contracts) == ["pay"]


@simulated
async def test_a_receipt_is_not_lost_for_its_shape(bench):
    worker, deep = await begin(bench), json.loads("[" * 100 + "]" * 100)
    async with worker.alive():
        assert (await worker.report(await worker.next(), receipt={"id": 7, "tree": deep}))["ok"]
        assert (await worker.next())["value"]["id"] == 7
