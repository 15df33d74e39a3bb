"""UNKNOWN-STAYS, as a property of the real services; and the table of states."""

from contextlib import suppress
from typing import get_args

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deadreckon.errors import Refused
from deadreckon.projections.state import chain, operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.values import Payload
from support.bench import simulate
from support.remote import CONTRACTS, LATE_SECONDS, Remote
from support.scripts import DONE, use

FAULTS = [None, "request lost", "reply lost", "500 before", "500 after", "late commit", "429", "401", "outage"]
MOVES = ["kill", "kill after claim", "kill before result", "move host", "restart hub", "wait", "skip a day"]
MOVES += ["stop", "send", "resume", "accept doubt", "tell the truth"]


async def make_move(bench, remote, move):
    if move in ("kill", "move host"):
        bench.worker.kill()
        await bench.start_worker("home" if move == "kill" else "other")
    elif move.startswith("kill"):
        bench.kill_at(*(("after", "attempt_started") if "claim" in move else ("before", "operation_confirmed")))
    elif move == "restart hub":
        bench.hub.kill()
        bench.hub = await bench.start_hub()
    elif move == "skip a day":
        bench.world.machine.skip(90_000)
    elif move == "wait":
        await anyio.sleep(130)
    elif move in ("stop", "send", "resume"):
        await bench.command(move, **{"text": "go on"} if move == "send" else {})
    else:
        task = await bench.until(lambda _: True)
        for op in [op for op in task.ledger.operations.values() if op.state == "unknown" and op.external]:
            happened = op.args.value["text"] in remote.effects
            verdict = "unknown" if move == "accept doubt" else "happened" if happened else "not-happened"
            with suppress(Refused):  # it may have been settled meanwhile
                await bench.command("resolve", op=op.id, verdict=verdict, retry=verdict == "not-happened", note="x")
    await anyio.sleep(3)
    if not bench.worker.connection.up:
        await bench.start_worker()


def check_every_exit_from_unknown(bench, remote, contract):
    task, grounds = Task("t"), {}
    for stored in bench.world.network.messages["t"]:
        before = {op.id: op.state for op in task.ledger.operations.values()}
        event = chain.accept(task, stored.seq, stored.data)
        body, op_id = event.body, getattr(event.body, "op", None)
        if isinstance(body, ev.OperationResolved):
            assert event.envelope.actor == "tester"
            grounds[op_id] = {"happened": "confirmed", "not-happened": "absent"}.get(body.verdict, grounds.get(op_id))
        elif getattr(body, "found", 0) or getattr(body, "kind", "") == "receipt":
            grounds[op_id] = "confirmed"
        elif isinstance(body, ev.LookupFinished) and not body.error and contract == "settled":
            ends = [attempt.over_at for attempt in task.ledger.operations[op_id].lost_attempts]
            if None not in ends and body.started.timestamp() >= max(ends, default=0) + 120:
                grounds[op_id] = "absent"
        for op in (task.ledger.operations[name] for name, state in before.items() if state == "unknown"):
            if not op.external:
                continue
            if op.state == "confirmed":
                assert grounds.get(op.id) == "confirmed"
            elif op.state == "failed":
                assert grounds.get(op.id) == "absent"
            elif op.state == "attempted":
                keyed = "key_ttl" in CONTRACTS[contract] and event.at < op.attempts[0].started_at + 86_400
                assert keyed or grounds.get(op.id) == "absent" or op.resolved_by
            else:
                assert op.state == "unknown"
    for op in task.ledger.operations.values():
        if op.state in ("confirmed", "failed") and op.external and len(task.ledger.by_fingerprint[op.fingerprint]) == 1:
            assert (op.args.value["text"] in remote.effects) == (op.state == "confirmed")


@pytest.mark.slow
@settings(max_examples=100)
@given(
    contract=st.sampled_from(list(CONTRACTS)),
    faults=st.lists(st.sampled_from(FAULTS), min_size=2, max_size=8),
    moves=st.lists(st.sampled_from(MOVES), min_size=5, max_size=14),
    on_unknown=st.sampled_from(["hold", "continue"]),
)
def test_nothing_but_evidence_or_a_person_changes_an_unknown(tmp_path_factory, contract, faults, moves, on_unknown):
    async def story(bench):
        remote = Remote(bench, *faults, lag=119 - LATE_SECONDS)
        script = [step for text in "abacb" for step in (use("send", text=text), use("sleep", seconds=2))] + [DONE] * 20
        await bench.submit(script, remote.tool(contract, on_unknown=on_unknown), compact_at=20)
        await bench.start_worker()
        for move in moves:
            await make_move(bench, remote, move)
        await bench.restart()  # NEVER-STUCK: it ends, or asks

        assert len(set(remote.effects)) == len(remote.effects), "no duplicate while the contract is true"
        check_every_exit_from_unknown(bench, remote, contract)

    simulate(tmp_path_factory.mktemp("world"), story)


EVENT_FOR = {
    "intended": ev.AttemptRefused("op-1", "no"),
    "attempted": ev.AttemptStarted("op-1", 1, 1, Contract(), ""),
    "confirmed": ev.OperationConfirmed("op-1", Payload()),
    "failed": ev.OperationFailed("op-1", "no"),
    "unknown": ev.OperationUnknown("op-1", "lost"),
    "cancelled": ev.OperationCancelled("op-1", "no"),
}
LEGAL = """intended>attempted intended>cancelled attempted>confirmed attempted>failed attempted>unknown
attempted>intended unknown>confirmed unknown>failed unknown>attempted failed>confirmed"""


@pytest.mark.parametrize("state", get_args(operation.State))
def test_every_pair_of_states(state):
    for target, event in EVENT_FOR.items():
        op = operation.Operation("op-1", "key", "tool", Payload(), "a", 0, state=state)
        assert (operation.objection(op, event) is None) == (f"{state}>{target}" in LEGAL.split())
