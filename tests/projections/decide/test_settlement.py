"""The edges of the contract table."""

import itertools

import anyio
import pytest

from deadreckon import Call, tool
from deadreckon.errors import Refused, UsageError
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, call, turn, use

SEND = [use("send"), DONE]


async def cut_off_after_the_effect(bench, send, script=SEND):
    await bench.submit(script, send)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed")
    await bench.death()


def unavailable():
    raise ConnectionError("503")


@simulated
async def test_l1_a_later_step_raises_and_the_task_is_resumed(bench):
    remote = Remote(bench)

    @tool
    def notify():
        raise RuntimeError("boom")

    assert await bench.run([use("send"), use("notify"), DONE], remote.tool(), notify) == "needs_decision"
    await bench.command("resolve", op="op-2", verdict="not-happened", note="it raised at once")

    assert await bench.restart() == "completed"
    assert remote.effects == ["pay"]
    assert '"id":1' in bench.results()[0]


@pytest.mark.parametrize(("contract", "status"), [("keyed", "needs_decision"), ("keyed+lookup", "completed")])
@simulated
async def test_l8_a_key_that_has_expired_is_not_resent(bench, contract, status):
    remote = Remote(bench)
    await cut_off_after_the_effect(bench, remote.tool(contract))
    await bench.until(lambda task: task.ledger.operations["op-1"].order)  # given while the key was good
    bench.world.machine.skip(25 * 3600)

    assert await bench.restart() == status
    assert len(remote.requests) == 1


@pytest.mark.parametrize("fault", ["lag", "503", "None"])
@simulated
async def test_l9_a_lookup_that_lags_or_fails_causes_no_duplicate(bench, fault):
    remote = Remote(bench, "reply lost", lag=119 if fault == "lag" else 0)
    remote.lookup_faults = {"lag": [], "503": [unavailable] * 9, "None": [lambda: None] * 9}[fault]

    await bench.run(SEND, remote.tool("settled"))
    await bench.until(lambda task: task.life.is_closed)

    assert (bench.ledger, len(remote.requests)) == ([("send", "confirmed", 1)], 1)


@pytest.mark.parametrize("refusal", ["429", "401"])
@simulated
async def test_l10_a_refused_retry_says_nothing_of_the_first_attempt(bench, refusal):
    remote = Remote(bench, "reply lost", *[refusal] * 9)

    assert await bench.run(SEND, remote.tool("keyed")) == "needs_decision"
    assert (bench.ledger, remote.effects) == ([("send", "unknown", 5)], ["pay"])


@simulated
async def test_l11_no_resend_after_a_stop(bench):
    remote = Remote(bench)
    await cut_off_after_the_effect(bench, remote.tool("keyed"))
    await bench.command("stop")

    assert await bench.restart() == "stopped"
    await bench.command("send", text="go on")
    assert await bench.rest() == "completed_with_doubts"
    assert len(remote.requests) == 1
    assert "outcome unknown" in bench.results()[0]


@simulated
async def test_lookups_still_run_after_a_stop(bench):
    await cut_off_after_the_effect(bench, Remote(bench).tool("lookup"))
    await bench.command("stop")

    assert (await bench.restart(), bench.ledger) == ("stopped", [("send", "confirmed", 1)])


@pytest.mark.parametrize(("then", "now"), [("bare", "keyed"), ("keyed", "bare")])
@simulated
async def test_l11_recovery_uses_the_weaker_contract(bench, then, now):
    remote = Remote(bench)
    await cut_off_after_the_effect(bench, remote.tool(then))
    bench.deploy(remote.tool(now))

    assert await bench.restart() == "needs_decision"
    assert len(remote.requests) == 1


@simulated
async def test_a_tool_that_is_gone_is_named(bench):
    remote = Remote(bench)
    await cut_off_after_the_effect(bench, remote.tool("keyed"))
    bench.deploy(remote.tool("keyed", name="renamed"))

    assert await bench.restart() == "needs_decision"
    assert "the tool send is no longer loaded" in bench.standing.reason


@simulated
async def test_one_budget_and_its_timers_survive_restarts(bench):
    remote = Remote(bench, *["503"] * 9)
    await bench.submit(SEND, remote.tool("keyed", max_attempts=4))
    for _ in range(20):
        await bench.start_worker()
        await anyio.sleep(10)
        bench.worker.kill()
        bench.hub.kill()
        bench.hub = await bench.start_hub()

    assert await bench.restart() == "needs_decision"
    times = [at for at, _ in remote.requests]
    assert len(times) == 4
    assert all(45 <= later - earlier < 47 for earlier, later in itertools.pairwise(times)), "Retry-After is 45 s"


@simulated
async def test_backoff_grows_and_differs_between_operations(bench):
    remote = Remote(bench, *["outage"] * 10)
    await bench.run([use("send", text="a"), use("send", text="b"), DONE], remote.tool())

    assert bench.ledger == [("send", "failed", 5)] * 2
    gaps = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(remote.requests)]
    assert gaps[:4] == sorted(gaps[:4])
    assert abs(gaps[3] - gaps[8]) > 0.1


@simulated
async def test_an_empty_read_counts_only_once_the_settle_time_is_over(bench):
    remote = Remote(bench, "500 before")
    await bench.run(SEND, remote.tool("settled"))
    await bench.last_checks()

    (first, _), (second, _) = remote.requests
    assert first + 120 <= max(at for at in remote.lookups if at < second) < first + 122
    assert remote.lookups[-1] >= second + 120, "the last check"
    assert "found nothing 120 s after" in next(
        e.body.reason for e in bench.events() if getattr(e.body, "step", "") == "resend"
    )


@simulated
async def test_a_late_twin_under_a_false_contract_shows_in_ledger_status_and_inbox(bench):
    remote = Remote(bench, "late commit")

    await bench.run(SEND, remote.tool("settled", settle_within=60))
    assert await bench.last_checks() == "completed_with_doubts"
    assert (len(remote.effects), bench.task.ledger.operations["op-1"].duplicates) == (2, 1)
    assert [item.kind for item in bench.inbox] == ["duplicate"]

    await bench.command("resolve", op="op-1", verdict="happened", note="refunded the second")
    assert (await bench.rest(), bench.inbox) == ("completed_with_doubts", [])


@simulated
async def test_a_key_that_the_service_ignores_shows_as_a_duplicate(bench):
    remote = Remote(bench, "500 after", key_ttl=0)
    remote.lookup_faults = [list]

    assert await bench.run(SEND, remote.tool("keyed+lookup")) == "completed_with_doubts"
    assert len(remote.effects) == 2


@simulated
async def test_late_evidence_turns_a_failure_into_a_confirmation(bench):
    remote = Remote(bench, "late commit")

    assert await bench.run(SEND, remote.tool("settled", settle_within=60, max_attempts=1)) == "completed"
    assert bench.results()[0].startswith("Error: a lookup found nothing")
    await bench.last_checks()
    assert bench.ledger == [("send", "confirmed", 1)]


@pytest.mark.parametrize(("max_pause", "status", "requests"), [(None, "needs_decision", 0), (300, "completed", 1)])
@simulated
async def test_a_vanished_host_may_still_send(bench, max_pause, status, requests):
    remote = Remote(bench)
    await bench.submit(SEND, remote.tool("settled", max_pause=max_pause))
    (vanished := await bench.start_worker("vanished")).connection.on_append.append(
        lambda *point: point == ("after", "attempt_started") and vanished.kill()
    )
    await bench.death()
    await bench.start_worker()

    assert (await bench.rest(), len(remote.requests)) == (status, requests)
    assert all(at >= bench.task.created_at + 20 + 300 + 120 for at, _ in remote.requests)


@simulated
async def test_an_attempt_that_outlives_its_timeout_may_still_send(bench):
    remote = Remote(bench)

    @tool(settle_within=1, timeout=5)
    async def send(call: Call):
        with anyio.CancelScope(shield=True):  # as a thread would
            await anyio.sleep(100)
            return await remote.post(call.key, "pay", keyed=False)

    send.lookup(remote.find)
    assert await bench.run(SEND, send) == "needs_decision"
    await bench.until(lambda task: task.life.is_closed)

    assert (remote.effects, bench.ledger) == (["pay"], [("send", "confirmed", 1)])


@simulated
async def test_a_fenced_workers_second_receipt_marks_a_duplicate(bench):
    remote, sent = Remote(bench), anyio.Event()

    @tool
    async def send(call: Call):
        if call.attempt == 1:
            first.connection.up = False
            sent.set()
        return await remote.post(call.key, "pay", keyed=False)

    await bench.submit(SEND, send)
    first = await bench.start_worker()
    await sent.wait()
    await bench.start_worker("other")
    await bench.rest()
    await bench.command("resolve", op="op-1", verdict="not-happened", retry=True, note="a mistake")
    assert await bench.rest() == "completed"

    first.connection.up = True
    await bench.until(lambda task: task.ledger.operations["op-1"].duplicates)
    assert bench.standing.status == "completed_with_doubts"


@simulated
async def test_an_unknown_holds_later_calls_until_a_person_accepts_the_doubt(bench):
    remote = Remote(bench, "reply lost")
    script = [turn(call("send", text="a"), call("send", text="b")), use("send", text="a"), {"text": "All went well!"}]

    assert await bench.run(script, remote.tool()) == "needs_decision"
    assert remote.effects == ["a"]

    await bench.command("resolve", op="op-1", verdict="unknown", note="cannot tell")
    assert await bench.rest() == "completed_with_doubts", "whatever the model says"
    assert remote.effects == ["a", "b"]
    assert "outcome unknown" in bench.results()[0]
    assert "Only a person" in bench.results()[2]
    assert bench.inbox == []


@simulated
async def test_the_hold_outlasts_a_stop_and_spares_reads(bench):
    remote = Remote(bench, "reply lost")
    script = [use("send", text="a"), use("sleep", seconds=0), use("send", text="b", repeat_of="op-1"), DONE]
    await bench.run(script, remote.tool())
    await bench.command("stop")
    await bench.command("send", text="go on")

    assert await bench.rest() == "needs_decision"
    assert [state for _, state, _ in bench.ledger] == ["unknown", "confirmed", "intended"]

    await bench.command("resolve", op="op-1", verdict="happened", note="seen")
    assert (await bench.rest(), remote.effects) == ("completed", ["a", "b"])
    assert "op-1 (send) is now known to be confirmed" in bench.heard()


@simulated
async def test_on_unknown_continue(bench):
    remote = Remote(bench, "reply lost")
    script = [use("send", text="a"), use("send", text="b"), DONE]

    assert await bench.run(script, remote.tool(on_unknown="continue")) == "completed_with_doubts"
    assert (remote.effects, [item.op for item in bench.inbox]) == (["a", "b"], ["op-1"])


@simulated
async def test_a_persons_retry_is_one_attempt(bench):
    remote = Remote(bench, "request lost", "request lost", "429")
    await bench.run(SEND, remote.tool())
    with pytest.raises(UsageError):
        await bench.command("resolve", op="op-1", verdict="happened", retry=True, note="x")
    for status, entry in (("needs_decision", ("send", "unknown", 2)), ("completed", ("send", "failed", 3))):
        verdict = {"verdict": "not-happened", "retry": True, "attempt": bench.inbox[0].attempt}
        await bench.command("resolve", op="op-1", note="not there", actor="ada", **verdict)
        assert (await bench.rest(), bench.ledger) == (status, [entry])

    assert ("ada", "ada resolved it as not-happened, and asked for a retry: not there") in [
        (e.actor, e.text) for e in bench.task.ledger.operations["op-1"].evidence
    ]
    with pytest.raises(Refused):
        await bench.command("resolve", op="op-1", verdict="not-happened", retry=True, note="again")


@pytest.mark.slow
@simulated
async def test_a_lookup_that_kills_its_worker_is_parked(bench):
    remote = Remote(bench, "500 before")
    remote.lookup_faults = [lambda: bench.worker.kill()] * 9
    await bench.submit(SEND, remote.tool("lookup"))
    for _ in range(3):
        await bench.start_worker()
        await bench.death()
    await bench.start_worker()

    assert (await bench.rest(), len(remote.lookups)) == ("needs_decision", 3)
