"""The append function and the chain, under the real services."""

import json

import anyio
import pytest

from deadreckon import Call, tool
from deadreckon.errors import Damaged, Refused
from deadreckon.schemas import envelope
from support.bench import rewrite_history, simulated
from support.scripts import DONE, use, write
from support.trees import walk, wipe


def paying(effects, **contract):
    @tool(**contract)
    def pay(call: Call):
        if not (contract.get("key_ttl") and call.key in effects):
            effects.append(call.key)
        return "paid"

    return pay


@simulated
async def test_the_crash_after_the_service_accepted_in_memory(bench):
    effects = []
    await bench.submit([write("a/b", "1"), use("pay"), DONE], paying(effects, key_ttl=3600), workspace=True)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed", 2)
    await bench.death()
    bench.hub.kill()
    before = walk(bench.workspace)
    wipe(bench.workspace)

    await bench.start_hub()
    assert await bench.restart() == "completed"

    assert len(effects) == 1
    assert walk(bench.workspace) == before
    assert bench.ledger == [("write_file", "confirmed", 1), ("pay", "confirmed", 2)]
    assert [turn for turn, _ in bench.requests] == [1, 2, 3]


@simulated
async def test_lost_acknowledgements_and_deliveries_repeat_nothing(bench):
    effects = []
    bench.world.network.loses_deliveries = True
    bench.lose_acknowledgements(bench.hub)
    await bench.submit([use("pay"), DONE], paying(effects))
    bench.lose_acknowledgements(await bench.start_worker())

    assert await bench.rest() == "completed"
    assert len(effects) == 1
    assert len(set(bench.types())) == len(bench.types()) - 1, "only model_replied comes twice"


@simulated
async def test_a_worker_cut_off_from_the_log_is_fenced_and_its_receipt_becomes_evidence(bench):
    effects, sent = [], anyio.Event()

    @tool
    async def pay():
        effects.append("paid")
        first.connection.up = False
        sent.set()
        return "receipt"

    await bench.submit([use("pay"), DONE], pay)
    first = await bench.start_worker()
    await sent.wait()
    await bench.start_worker("elsewhere")
    assert await bench.rest() == "needs_decision"

    first.connection.up = True
    await bench.until(lambda task: task.life.is_closed)

    assert effects == ["paid"]
    confirmation = next(event for event in bench.events() if event.envelope.type == "operation_confirmed")
    assert (confirmation.envelope.actor, confirmation.body.evidence) == ("reconciler", "its result came late")


@pytest.mark.parametrize(
    "junk", [b"", b"\xff\xfe", b"{}", b"[" * 100_000, "replay"], ids=["empty", "binary", "object", "deep", "replay"]
)
@simulated
async def test_a_stray_at_the_tail_holds_the_task_until_a_person_repairs_it(bench, junk):
    effects = []
    await bench.submit([use("pay"), DONE], paying(effects))
    await bench.start_worker()
    bench.kill_at("before", "attempt_started")
    await bench.death()
    bench.world.network.store("t", bench.events()[-1].data if junk == "replay" else junk)
    await bench.start_worker()

    assert await bench.rest() == "needs_decision"
    assert [item.kind for item in bench.inbox] == ["log"]
    with pytest.raises(Damaged):
        await bench.command("send", text="go on")

    await bench.command("repair", note="looked")
    assert await bench.rest() == "needs_decision"
    assert (bench.ledger, effects) == ([("pay", "unknown", 1)], []), "the stray may have been the claim"
    await bench.command("resolve", op="op-1", verdict="not-happened", retry=True, note="none")
    assert (await bench.rest(), len(effects)) == ("completed", 1)
    with pytest.raises(Refused):
        await bench.command("repair", note="again")


@simulated
async def test_a_stray_that_a_later_event_bridges_is_skipped_and_reported(bench):
    await bench.run([DONE])
    await rewrite_history(bench, lambda messages: [*messages[:2], b"junk", *messages[2:]])

    assert await bench.rest() == "completed"
    assert bench.task.chain.skipped == [3]


@pytest.mark.parametrize("harm", ["drop", "alter"])
@simulated
async def test_a_repair_keeps_what_lies_past_the_break(bench, harm):
    effects = []
    await bench.run([use("pay"), DONE], paying(effects))
    claim = bench.types().index("attempt_started")

    def damage(messages):
        altered = [messages[claim].replace(b"executor", b"executer")] if harm == "alter" else []
        return messages[:claim] + altered + messages[claim + 1 :]

    await rewrite_history(bench, damage)
    assert await bench.rest() == "needs_decision"
    await bench.command("repair", note="a bad disk")
    await bench.start_worker()

    assert await bench.rest() == ("completed" if harm == "alter" else "completed_with_doubts")
    assert (len(effects), len(bench.requests)) == (1, 2)


@pytest.mark.parametrize("novelty", [{"type": "from_the_future"}, {"v": 2}])
@simulated
async def test_a_worker_declines_a_task_with_an_event_from_a_later_release(bench, novelty):
    await bench.submit([DONE])
    first = bench.events()[0].data
    bench.world.network.store(
        "t", json.dumps(json.loads(first) | {"n": 2, "prev": envelope.digest(first)} | novelty).encode()
    )
    await bench.start_worker()
    await anyio.sleep(60)

    await bench.until(lambda task: task.chain.n == 2)
    assert (bench.standing.waits_for, bench.requests) == ("upgrade", [])
    assert "later release" in bench.standing.reason


@pytest.mark.parametrize(
    ("subject", "data", "code"),
    [
        ("send", b"not json", "invalid"),
        ("nonsense", b"{}", "invalid"),
        ("send", b'{"task": "a.b", "request_id": "1", "actor": "a", "text": "x"}', "invalid"),
        ("send", b'{"task": "t\\n", "request_id": "1", "actor": "a", "text": "x"}', "invalid"),
        ("send", b'{"task": "t", "request_id": "1", "actor": "a", "text": "x", "v": 2}', "invalid"),
        ("send", b'{"task": "other", "request_id": "1", "actor": "a", "text": "x"}', "not_found"),
    ],
)
@simulated
async def test_a_bad_command_gets_an_error_and_writes_nothing(bench, subject, data, code):
    await bench.submit([DONE])
    reply = json.loads(await bench.user.connection.request(f"deadreckon.cmd.{subject}", data, 10))

    assert (reply["ok"], reply["error"]["code"]) == (False, code)
    assert len(bench.world.network.messages[None]) == 1


@simulated
async def test_a_command_sent_twice_counts_once(bench):
    await bench.submit([DONE])
    data = b'{"task": "t", "request_id": "same", "actor": "a", "text": "x"}'
    replies = [json.loads(await bench.user.connection.request("deadreckon.cmd.send", data, 10)) for _ in range(2)]

    assert [(reply["ok"], reply.get("changed", False)) for reply in replies] == [(True, True), (True, False)]
    assert bench.types() == ["task_submitted", "message_sent"]
