"""Compaction, and the guard against a model that repeats itself."""

import pytest

from deadreckon import tool
from deadreckon.services.agent.model import Overflow, PastReply
from support.bench import simulated
from support.remote import Remote
from support.scripts import DONE, call, turn, use


@tool(effect="none")
def read():
    return "x" * 2000


def size(messages):
    return sum(len(m) if isinstance(m, str) else sum(len(c.result) for c in m.calls) for m in messages)


@simulated
async def test_l2_a_repeat_after_compaction_gets_the_receipt_and_a_deliberate_one_goes_through(bench):
    remote, report = Remote(bench), {"text": "report"}
    again = use("send", repeat_of="op-1", **report)
    script = [use("send", **report), *[use("read")] * 8, use("send", urgent=False, **report), again, again, DONE]

    assert await bench.run(script, remote.tool(), read, compact_at=1500) == "completed"

    _, asked_again = bench.requests[9]
    assert all(c.name == "read" for m in asked_again if isinstance(m, PastReply) for c in m.calls), "it was dropped"
    summary, ledger = asked_again[1].split("overrides the summary")
    assert "Send the report next" in summary
    assert 'op-1 send({"text":"report"}): DONE' in ledger
    refused, _, replayed = bench.results()[-3:]
    assert 'repeat_of="op-1"' in refused
    assert '"id":1' in refused
    assert 'repeat_of="op-11"' in replayed
    assert remote.effects == ["report", "report"]
    assert bench.types().count("model_replied") == len(script), "the log keeps every turn"


@simulated
async def test_twins_in_one_turn_run_once_and_a_failed_call_may_be_made_again(bench):
    remote = Remote(bench, "401")
    await bench.run([turn(*[call("send")] * 3), DONE], remote.tool())

    assert [state for _, state, _ in bench.ledger] == ["failed", "confirmed", "cancelled"]
    assert remote.effects == ["pay"]


@simulated
async def test_the_digest_is_bounded_and_keeps_every_unknown_and_the_users_words(bench):
    remote = Remote(bench, "reply lost")
    script = [*(use("send", text=f"n{i}") for i in range(100)), *[use("read")] * 6, DONE]
    await bench.submit(script, remote.tool(on_unknown="continue"), read, compact_at=3000)
    await bench.command("send", text="never touch production")
    await bench.start_worker()

    assert await bench.rest() == "completed_with_doubts"
    recap = bench.requests[-1][1][1]
    assert 'op-1 send({"text":"n0"}): outcome unknown' in recap
    assert (recap.count(": DONE"), "59 earlier" in recap, "never touch production" in recap) == (40, True, True)


@simulated
async def test_a_providers_overflow_error_compacts_and_a_restart_sends_the_same(bench):
    def within(reply):
        async def answer(messages):
            if size(messages) > 7000:
                raise Overflow("too long")
            return reply

        return answer

    await bench.submit([*[within(use("read"))] * 10, within(DONE)], read)
    await bench.start_worker()
    bench.kill_at("before", "model_replied", 5)
    await bench.death()
    cut_off = bench.requests[-1]

    assert await bench.restart("other") == "completed"
    assert bench.requests.count(cut_off) == 2
    assert {e.body.cause for e in bench.events() if e.envelope.type == "memory_compacted"} == {"overflow"}


@pytest.mark.parametrize("turns", [0, 3])
@simulated
async def test_a_request_that_never_fits_fails_clearly(bench, turns):
    async def refuse(_):
        raise Overflow("too long")

    assert await bench.run([*[use("read")] * turns, refuse], read) == "failed"
    assert "Nothing is left to compact" in bench.standing.reason


def test_compaction_over_a_real_providers_wire(rig, model):
    model.script = [use("sleep", seconds=0), use("sleep", seconds=0), DONE]
    model.faults = [None, None, (400, "This model's maximum context length is 10 tokens")]

    task = rig.cli(*rig.task("openai:m", tools=None, workspace=False)).json

    assert (task["status"], model.rejected, "tools" in model.requests[3]) == ("completed", [], False)
    assert "a summary" in model.requests[4]["messages"][2]["content"]
