"""Approvals, permissions, undo and notices."""

import json

import anyio
import pytest
from msgspec.structs import replace

from deadreckon.errors import NotFound, Refused
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, call, turn, use

PAY = [use("pay"), DONE]


def paying(remote, contract="keyed", **terms):
    return remote.tool(contract, name="pay", approval=True, **terms)


@simulated
async def test_l3_a_mail_beside_a_call_that_needs_approval_is_sent_once(bench):
    remote = Remote(bench)
    script = [turn(call("send", text="mail"), call("pay")), DONE]
    assert await bench.run(script, remote.tool(), paying(remote)) == "needs_decision"
    assert await bench.restart() == "needs_decision"
    await bench.command("approve", op="op-2")

    assert (await bench.rest(), remote.effects) == ("completed", ["mail", "pay"])


@simulated
async def test_l4_what_was_approved_is_what_is_sent(bench):
    remote = Remote(bench)
    await bench.run([use("pay", text="10"), DONE], paying(remote))
    bench.script[0] = use("pay", text="1000")
    bench.worker.kill()
    await bench.command("approve", op="op-1")

    assert await bench.restart() == "completed"
    assert (remote.effects, [turn for turn, _ in bench.requests]) == (["10"], [1, 2])


@simulated
async def test_l5_one_denied_and_one_approved_twice(bench):
    remote = Remote(bench)
    await bench.run([turn(call("pay", text="a"), call("pay", text="b")), DONE], paying(remote))
    assert [(item.kind, item.op) for item in bench.inbox] == [("approval", "op-1"), ("approval", "op-2")]
    await bench.command("deny", op="op-2", note="wrong account", actor="ada")
    assert (await bench.command("approve", op="op-1")).changed
    await bench.restart()
    assert not (await bench.command("approve", op="op-1")).changed
    with pytest.raises(Refused):
        await bench.command("approve", op="op-2")
    with pytest.raises(Refused):
        await bench.command("deny", op="op-1")
    with pytest.raises(NotFound):
        await bench.command("approve", op="op-9")

    assert (await bench.rest(), remote.effects, len(remote.requests)) == ("completed", ["a"], 1)
    assert bench.results()[1] == "Not run: denied by ada: wrong account"


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (None, "the approval by ada expired"),
        ('approvers = ["ada", "bo"]\nrequire_approval = ["pay"]', "the policy changed after ada approved"),
        ('approvers = ["bo"]', "no longer names ada"),
        ('permissions = {tester = ["read_*"]}', "the policy does not let tester use pay"),
    ],
)
@simulated
async def test_l6_an_approval_is_checked_again_at_dispatch(bench, policy, reason):
    remote, original = Remote(bench), '[policy]\napprovers = ["ada", "bo"]\napproval_ttl = 600'
    bench.config.write_text(original)
    await bench.run(PAY, paying(remote))
    bench.worker.kill()
    with pytest.raises(Refused, match="ada, bo"):
        await bench.command("approve", op="op-1")
    await bench.command("approve", op="op-1", actor="ada")
    if policy is None:
        bench.world.machine.skip(601)
    else:
        bench.config.write_text(f"[policy]\n{policy}")

    assert (await bench.restart(), remote.effects) == ("needs_decision", [])
    assert reason in bench.standing.reason

    bench.config.write_text(original)
    await bench.restart()
    await bench.command("approve", op="op-1", actor="bo")
    assert (await bench.rest(), remote.effects) == ("completed", ["pay"])
    assert [event.envelope.actor for event in bench.events() if event.envelope.type == "approval_granted"] == [
        "ada",
        "bo",
    ]


@simulated
async def test_a_policy_is_read_at_each_dispatch_and_stands_if_its_file_goes(bench):
    remote = Remote(bench)

    async def tighten(_):
        bench.config.write_text('[policy]\nrequire_approval = ["p*"]\n[policy.permissions]\n"*" = ["pay"]')
        return use("send", text="forbidden")

    async def remove(_):
        bench.config.unlink()
        return use("pay")

    script = [use("send", text="allowed"), tighten, remove, DONE]
    assert await bench.run(script, remote.tool(), remote.tool(name="pay")) == "needs_decision"
    assert remote.effects == ["allowed"]
    assert bench.results()[1] == "Not run: the policy does not let tester use send"


@simulated
async def test_a_message_leaves_an_approval_good(bench):
    remote = Remote(bench)
    await bench.run(PAY, paying(remote))
    bench.worker.kill()
    await bench.command("approve", op="op-1")
    await bench.command("send", text="thanks")

    assert (await bench.restart(), remote.effects) == ("completed", ["pay"])


@simulated
async def test_a_resend_needs_a_valid_approval_too(bench):
    remote = Remote(bench, "reply lost")
    await bench.run(PAY, paying(remote))
    await bench.command("approve", op="op-1", expires_in=5)

    assert (await bench.rest(), len(remote.requests)) == ("needs_decision", 1)
    assert "expired" in bench.standing.reason
    await bench.command("approve", op="op-1")
    assert (await bench.rest(), remote.effects) == ("completed", ["pay"])


@simulated
async def test_l7_a_worker_that_starts_later_goes_on_unprompted(bench):
    remote = Remote(bench)

    async def start_pool():
        return await bench.world.start(
            replace(bench.settings, config=bench.config),
            lambda c: Agent(c, ["pool-p"], lambda _: bench).run,
            lambda c: Executor(c, "p", [bench.module.__name__]).run,
        )

    await bench.submit(PAY, paying(remote), pool="p")
    worker = await start_pool()
    await bench.until(lambda task: task.ledger.operations and task.leases.current is None)
    worker.kill()
    await bench.command("approve", op="op-1")
    await anyio.sleep(600)
    assert (bench.standing.status, bench.standing.waits_for) == ("waiting", "worker")

    await start_pool()
    assert (await bench.rest(), remote.effects) == ("completed", ["pay"])


@pytest.mark.parametrize("renamed", ["send", "pay"])
@simulated
async def test_t12_a_deploy_while_an_approval_is_pending(bench, renamed):
    remote = Remote(bench)
    await bench.run(PAY, paying(remote), remote.tool())
    bench.worker.kill()
    kept = remote.tool("keyed", name="pay", approval=True, max_attempts=2) if renamed == "send" else remote.tool()
    bench.deploy(kept, remote.tool(name="renamed"), remote.tool(name="added"))
    await bench.command("approve", op="op-1")

    status = await bench.restart()

    assert remote.effects == []
    if renamed == "pay":
        assert (status, "no tool named 'pay'" in bench.results()[0]) == ("completed", True)
        return
    assert status == "needs_decision"
    assert "the tools changed (send is gone)" in bench.standing.reason
    await bench.command("approve", op="op-1")
    assert (await bench.rest(), remote.effects) == ("completed", ["pay"])


@simulated
async def test_an_undo_is_an_operation_of_its_own(bench):
    remote = Remote(bench)
    await bench.run([use("send"), use("sleep", seconds=0), DONE, use("send"), DONE], remote.tool("keyed"))
    with pytest.raises(Refused, match="has no undo"):
        await bench.command("undo", op="op-2")

    await bench.command("undo", op="op-1", note="a mistake", actor="ada")
    assert (await bench.rest(), remote.effects) == ("completed", ["pay", "undo 1"])
    assert [(op.state, op.undone_by) for op in bench.task.ledger.operations.values()][::2] == [
        ("confirmed", "op-3"),
        ("confirmed", None),
    ]
    with pytest.raises(Refused, match="has an undo already"):
        await bench.command("undo", op="op-1")

    await bench.command("send", text="do it after all")
    assert (await bench.rest(), remote.effects) == ("completed", ["pay", "undo 1", "pay"])
    assert "ada asked to undo op-1" in bench.heard()


@simulated
async def test_an_undo_passes_a_hold_and_a_stop_and_is_not_resent_on_its_tools_key(bench):
    remote = Remote(bench, None, "reply lost", "reply lost")
    await bench.run([use("pay"), use("send", text="b"), DONE], remote.tool("keyed", name="pay"), remote.tool())
    await bench.command("stop")
    await bench.command("undo", op="op-1")

    assert await bench.rest() == "stopped"
    assert (remote.undone, [item.op for item in bench.inbox]) == ([1], ["op-2", "op-3"])


@simulated
async def test_what_needs_a_person_and_what_a_person_did_are_published_as_notices(bench):
    remote = Remote(bench, "reply lost")
    async with bench.user.connection.subscribe("deadreckon.notice.*.t") as messages:
        await bench.run([turn(call("pay", text="a"), call("pay", text="b")), DONE], paying(remote, "bare"))
        for name, fields in (
            ("deny", {"op": "op-2"}),
            ("approve", {"op": "op-1"}),
            ("resolve", {"op": "op-1", "verdict": "happened", "note": "seen"}),
            ("undo", {"op": "op-1"}),
        ):
            await bench.command(name, actor="ada", **fields)
            await bench.rest()
        notices = [json.loads((await anext(messages)).data) for _ in range(9)]

    kinds = ["approval", "approval", "denied", "approved", "unknown", "decision", "resolved", "finished", "undo"]
    assert [notice["kind"] for notice in notices] == kinds
    assert (notices[6]["actor"], notices[6]["op"]) == ("ada", "op-1")
