import dataclasses
import gzip
import re
import sys
from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from deadreckon import tool
from deadreckon.client import audit
from deadreckon.client.control import ControlClient
from deadreckon.errors import Forbidden, NotFound, UsageError
from deadreckon.projections.audit import verification
from deadreckon.projections.audit.promises import APPROVAL, CLAIM, LEASE
from deadreckon.projections.audit.verification import NotABundle
from deadreckon.projections.state import chain, forking
from deadreckon.projections.state.task import Task
from deadreckon.schemas import bundle, envelope, limits, work
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.values import OWN_LOOP, Blob, Payload, Policy, Setup
from support.bench import simulated
from support.bundles import (
    KEY,
    OTHER_KEY,
    PUBLIC,
    START,
    breaches,
    chained,
    export,
    problems,
    rechained,
    signed,
    verify,
)
from support.docs import ROOT
from support.scripts import DONE, use

SUBMIT = ev.TaskSubmitted(Payload("pay é"), "hash", Setup("script:x"))
TOOLS = ev.ToolsLoaded({"pay": Contract(approval=True), "mail": Contract()}, Payload([]))
LEASE_1, LEASE_2, EXPIRED = ev.LeaseAcquired(1, "w1"), ev.LeaseAcquired(2, "w2"), ev.LeaseExpired(1, "silent")
ASK, GRANT = ev.ApprovalRequested("op-1", 1, "why"), ev.ApprovalGranted("op-1", 1, START + timedelta(days=1))
CLAIMED, PAID = ev.AttemptStarted("op-1", 1, 1, Contract(), "f"), ev.OperationConfirmed("op-1", Payload("receipt 41"))
LOST, HAPPENED = ev.OperationUnknown("op-1", "lost"), ev.OperationResolved("op-1", "happened", "saw it")


def opening(name):
    intent = ev.Intent("op-1", "key", "call", name, Payload({"amount": 5}))
    return SUBMIT, LEASE_1, TOOLS, ev.ModelReplied(1, 3, "m", Payload(""), (intent,))


PAY, MAIL = opening("pay"), opening("mail")
LOG = chained(*PAY, ASK, GRANT, CLAIMED, PAID, ev.LeaseReleased(1))
BUNDLE = signed(LOG)


def forged(messages, index=BUNDLE):
    kept = [line for line in index.splitlines(keepends=True) if not line.startswith(b"event ")]
    return b"".join([*kept, *map(bundle.message_line, messages)])


def tamperings():
    extra = chained(ev.MessageSent(Payload("hi")), n=77)
    for i in range(len(LOG)):
        yield "altered", i + 1, [*LOG[:i], LOG[i].replace(b'"ann"', b'"bob"'), *LOG[i + 1 :]]
        yield "dropped", i + 1, LOG[:i] + LOG[i + 1 :]
        yield "dropped", i + 1, LOG[:i]
        yield "added", i + 2, LOG[: i + 1] + extra + LOG[i + 1 :]
        yield "added", i + 2, LOG[: i + 1] + LOG[i:]
        if i:
            yield "reordered", i, [*LOG[: i - 1], LOG[i], LOG[i - 1], *LOG[i + 1 :]]
    yield "added", 1, extra + LOG


def test_an_honest_bundle_is_replayed():
    verdict = verify(BUNDLE, "ed25519:" + "0" * 64, PUBLIC)

    assert (verdict.ok, verdict.key_checked, verdict.notes) == (True, True, [])
    assert (verdict.events, verdict.head) == (9, envelope.digest(LOG[-1]))
    assert [(op.tool, op.state, op.approver) for op in verdict.operations] == [("pay", "confirmed", "ann")]


@pytest.mark.parametrize("redo", [list, rechained])
def test_each_tampering_at_each_position_is_named(redo):
    for kind, n, messages in tamperings():
        assert problems(forged(redo(messages)), PUBLIC) == [(kind, n)]


def test_a_forger_who_also_redoes_the_index_is_found_at_the_same_event():
    genuine = BUNDLE.splitlines(keepends=True)
    for _, n, messages in tamperings():
        theirs = signed(rechained(messages), OTHER_KEY).splitlines(keepends=True)
        assert [found for _, found in problems(b"".join(genuine[: n + 1] + theirs[n + 1 :]), PUBLIC)] == [n]


def test_another_key_fails_against_yours_and_is_otherwise_not_called_checked():
    resigned = signed(rechained(LOG[:-1]), OTHER_KEY)
    unchecked = verify(resigned)

    assert problems(resigned, PUBLIC) == [("key", None)]
    assert (unchecked.ok, unchecked.key_checked, unchecked.key == PUBLIC) == (True, False, False)
    assert ("signature", None) in problems(resigned.replace(unchecked.key.encode(), PUBLIC.encode()), PUBLIC)
    assert problems(BUNDLE.replace(b'"by":"ann"', b'"by":"bob"'), PUBLIC) == [("signature", None)]


def test_a_key_file_as_a_windows_shell_writes_it(tmp_path):
    (tmp_path / "key").write_text(f"{PUBLIC}\r\n", "utf-8-sig")
    assert audit._key(str(tmp_path / "key")) == PUBLIC

    (tmp_path / "key").write_text(f"{PUBLIC}\r\n", "utf-16")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        audit._key(str(tmp_path / "key"))


def test_lines_of_another_export_do_not_fit():
    earlier = signed(LOG[:4], KEY, by="bob").splitlines(keepends=True)

    assert problems(b"".join(BUNDLE.splitlines(keepends=True)[:2] + earlier[2:]), PUBLIC) == [("altered", 1)]


def forked(parent_bodies, *more):
    parent = Task("parent")
    for seq, data in enumerate(chained(*parent_bodies), 1):
        event = envelope.decode(data)
        assert chain.accept(parent, seq, replace(event, envelope=replace(event.envelope, task="parent")))
    parts, last = forking.bequest(parent, parent.chain.n)
    return replace(SUBMIT, origin=ev.Origin("parent", parent.chain.n)), *parts, last, *more


UNKNOWN = *MAIL, CLAIMED, LOST
SECOND = ev.CallIntended("op-2", "other key", "second", "mail", Payload({}), "digest")
TOGETHER = (
    replace(SUBMIT, setup=Setup(OWN_LOOP, program="p")),
    LEASE_1,
    TOOLS,
    replace(SECOND, op="op-1", key="key", name="first"),
    SECOND,
    CLAIMED,
)
CLAIMED_TOO, PAID_TOO = replace(CLAIMED, op="op-2"), replace(PAID, op="op-2")
CHILD = replace(SUBMIT, lineage=ev.Lineage("parent", "op-1", 1, policy=Policy(("m*",), approvers=("ann",)))), *MAIL[1:]
BREACHES = {
    "a result on its neighbour's claim": (CLAIM, *TOGETHER, PAID_TOO),
    "a claim on its neighbour's approval": (
        APPROVAL,
        *TOGETHER[:-1],
        ev.PolicyLoaded(Policy(("m*",))),
        GRANT,
        CLAIMED,
        CLAIMED_TOO,
    ),
    "a neighbour's result by a fenced worker": (LEASE, *TOGETHER, CLAIMED_TOO, PAID, EXPIRED, LEASE_2, PAID_TOO),
    "no approval that a child's inherited policy asks for": (APPROVAL, *CHILD, CLAIMED),
    "a stranger's approval in a child": (APPROVAL, *CHILD, ("eve", GRANT), CLAIMED),
    "a result with no claim": (CLAIM, *MAIL, PAID),
    "a verdict with no claim": (CLAIM, *MAIL, HAPPENED),
    "evidence of an attempt never claimed": (CLAIM, *UNKNOWN, ev.EvidenceRecorded("op-1", 2, "receipt", Payload(1))),
    "a claim with no intent": (CLAIM, *MAIL[:3], CLAIMED),
    "a claim after the result": (CLAIM, *MAIL, CLAIMED, PAID, replace(CLAIMED, attempt=2)),
    "a claim of what was inherited": (CLAIM, *forked(UNKNOWN, LEASE_1, replace(CLAIMED, attempt=2))),
    "no approval that the tool asks for": (APPROVAL, *PAY, CLAIMED),
    "no approval that the policy asks for": (APPROVAL, *MAIL, ev.PolicyLoaded(Policy(("m*",))), CLAIMED),
    "an open question": (APPROVAL, *MAIL, ASK, CLAIMED),
    "a denial": (APPROVAL, *UNKNOWN, ev.ApprovalDenied("op-1"), replace(CLAIMED, attempt=2)),
    "an expired approval": (APPROVAL, *PAY, replace(GRANT, expires=START + timedelta(minutes=5.5)), CLAIMED),
    "an approval for other tools": (APPROVAL, *PAY, GRANT, replace(TOOLS, contracts={"pay": Contract()}), CLAIMED),
    "a stranger's approval": (APPROVAL, *PAY, ev.PolicyLoaded(Policy(approvers=("ann",))), ("eve", GRANT), CLAIMED),
    "two leases": (LEASE, *MAIL, LEASE_2),
    "an epoch used again": (LEASE, *MAIL, EXPIRED, LEASE_1),
    "a lease while held": (LEASE, *MAIL, ev.TaskHeld(START, 1), LEASE_2),
    "a claim by a fenced worker": (LEASE, *MAIL, EXPIRED, LEASE_2, CLAIMED),
    "a result by a fenced worker": (LEASE, *MAIL, CLAIMED, EXPIRED, LEASE_2, PAID),
}


@pytest.mark.parametrize("name", BREACHES)
def test_a_properly_signed_log_that_breaks_a_promise_fails(name):
    promise, *bodies = BREACHES[name]
    log = chained(*bodies, ev.MessageSent(Payload("and on")))

    assert problems(signed(log[:-2]), PUBLIC) == []
    assert problems(signed(log), PUBLIC) == [(promise, len(bodies))]
    assert [(each.promise, each.n) for each in breaches(map(envelope.decode, log))] == [(promise, len(bodies))]


def repaired():
    log = chained(*MAIL, CLAIMED, LOST)
    return log[:4] + log[5:] + chained(ev.ChainRepaired("a disk failed"), HAPPENED, LEASE_2, after=log[3], n=7)


def from_a_later_release():
    log = chained(*PAY, ASK)
    log[-1] = log[-1].replace(b"approval_requested", b"approved_by_quorum")
    return log + chained(CLAIMED, PAID, after=log[-1])


LATE = ev.EvidenceRecorded("op-1", 1, "receipt", Payload(41)), replace(PAID, evidence="its late receipt")
TOMBSTONE = chained(ev.TaskErased("a leak", 1), after=LOG[-1])
HONEST = {
    "side by side": (chained(*TOGETHER, CLAIMED_TOO, PAID_TOO, PAID), "^$"),
    "erased": (TOMBSTONE, rf"ann erased .* \(a leak\). The 9 events .* 1 confirmed .* {envelope.digest(LOG[-1])}$"),
    "half erased": (LOG[4:] + TOMBSTONE, "erasure was cut off"),
    "repaired": (repaired(), "ann repaired a break after event 4"),
    "held": (chained(*MAIL, ev.TaskHeld(START, 1), HAPPENED, ev.HoldReleased("ok"), LEASE_2), "from a backup"),
    "strays": ([*LOG[:3], b"\xff\r\n", b"", LOG[1], *LOG[3:]], "3 stray messages before event 4"),
    "a bridged claim": ([*LOG[:2], *chained(CLAIMED, after=LOG[1]), *LOG[2:]], "1 stray messages before event 3"),
    "later release": (from_a_later_release(), "event 5 .*approved_by_quorum.* not the promises"),
    "late evidence": (chained(*MAIL, CLAIMED, EXPIRED, LOST, LEASE_2, *LATE), "^$"),
    "rewound": (chained(*MAIL, CLAIMED, PAID, ev.LeaseReleased(1), ev.TaskRewound(3), LEASE_2), "^$"),
    "forked": (chained(*forked(UNKNOWN, HAPPENED)), "a fork.* log of parent, whose event 6"),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_log_verifies_and_its_gaps_are_told(name):
    log, note = HONEST[name]
    verdict = verify(signed(log), PUBLIC)

    assert verdict.problems == []
    assert re.search(note, "\n".join(verdict.notes))
    assert verdict.head == envelope.digest(log[-1])


def test_a_flood_of_lost_values_does_not_crowd_out_the_note_of_a_gap():
    lost = [ev.MessageSent(Payload("…", Blob(f"{n:064x}", 40_000, "json"))) for n in range(120)]
    gaps = ev.TaskHeld(START, 5), ev.HoldReleased("checked"), ev.TaskHeld(START, 9)
    notes = verify(signed(chained(SUBMIT, *lost, *gaps)), PUBLIC).notes
    assert sum("came back from a backup" in note for note in notes) == 2


def test_a_break_that_nobody_repaired_fails_though_it_is_signed():
    assert problems(signed(LOG[:4] + LOG[5:]), PUBLIC) == [("chain", 5)]
    assert problems(signed([*LOG, b"junk"]), PUBLIC) == [("chain", 10)]


def test_what_a_transfer_does_to_text_is_harmless():
    for data in (b"\xef\xbb\xbf" + BUNDLE.replace(b"\n", b"\r\n"), BUNDLE.rstrip(), BUNDLE + b"\n\n"):
        assert verify(data, PUBLIC) == verify(BUNDLE, PUBLIC)


def passes(data):
    with suppress(NotABundle):
        return verify(data, PUBLIC).ok
    return False


def test_a_bundle_that_is_cut_off_never_passes():
    ends = [match.end() for match in re.finditer(b"\n", BUNDLE)][:-1]

    assert not any(passes(BUNDLE[:end]) for end in (*range(0, len(BUNDLE) - 1, 97), *ends))
    assert problems(BUNDLE[:-20], PUBLIC) == [("altered", 9), ("file", None)]


@given(st.integers(0, len(BUNDLE) - 2), st.integers(1, 40), st.binary(max_size=8))
def test_no_change_of_bytes_passes_or_crashes(start, length, other):
    changed = BUNDLE[:start] + other + BUNDLE[start + length :]

    assert not passes(changed) or changed.split() == BUNDLE.split()


HEAD = b"".join(BUNDLE.splitlines(keepends=True)[:2])
UNREADABLE = {
    "does not begin with": b"",
    "unpack it": gzip.compress(BUNDLE),
    "has format 3": BUNDLE.replace(b"audit 1", b"audit 3"),
    "not a whole header": bundle.FIRST_LINE + b"\nheader " + b"0" * 128 + b' {"x":' + b"[" * 8000 + b"}",
    "line 3 is past the limit": HEAD + b"event " + b"x" * limits.BUNDLE_LINE_BYTES,
    "line 3 does not belong, and nor do": HEAD + b"junk\n" * 2000,
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_what_is_no_bundle_is_refused(message):
    with pytest.raises(NotABundle, match=message):
        verify(UNREADABLE[message])


@pytest.mark.parametrize(("limit", "line"), [("LINES", b"\n"), ("RECORDS", b"event\n"), ("EVENT_BYTES", b"event x\n")])
def test_an_endless_stream_is_refused_at_a_limit(monkeypatch, limit, line):
    monkeypatch.setattr(limits, f"BUNDLE_{limit}", 500)
    start = iter(HEAD.splitlines(keepends=True))

    with pytest.raises(NotABundle, match=r"past the limit of.* 500 "):
        verification.verify(lambda _: next(start, line))


def test_signed_events_that_no_deployment_would_write_fail_cleanly():
    deep = LOG[0].replace('"pay é"'.encode(), b"[" * 100_000 + b"]" * 100_000)
    ancient = re.sub(rb'"expires":"[^"]*"', b'"expires":"0001-01-01T00:00:00"', LOG[5])

    assert problems(signed([deep])) == [("chain", 1)]
    assert problems(signed([*LOG[:5], ancient])) == [("chain", 6)]


LARGE = "".join(f"line {i}\n" for i in range(12_000))


@tool(key_ttl=3600, approval=True)
async def pay(amount: int):
    return LARGE


async def paid_through_a_crash(bench):
    assert await bench.run([use("pay", amount=5), DONE], pay) == "needs_decision"
    bench.kill_at("after", "attempt_started")
    await bench.command("approve", op="op-1")
    await bench.death()
    assert await bench.restart() == "completed"


@simulated
async def test_a_real_task_with_a_large_value_until_its_erasure(bench):
    await paid_through_a_crash(bench)
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    client, data = ControlClient(bench.user.context), await export(bench)
    key, lines = await client.ask_control(work.ShowAuditKey(), str), data.splitlines(keepends=True)
    records = [bundle.parse_line(line.rstrip()) for line in lines]
    verdict, n = verify(data, key), bench.types().index("operation_confirmed") + 1

    assert (verdict.ok, verdict.status, verdict.exported_by, verdict.notes) == (True, "completed", "tester", [])
    assert [each for each in records if isinstance(each, bytes)] == [event.data for event in bench.events()]
    assert b"".join(each.data for each in records if isinstance(each, bundle.Part)) == LARGE.encode()
    for gone in (lines[-1], b"value ", (b"value ", b"listed ")):
        assert problems(b"".join(line for line in lines if not line.startswith(gone)), key) == [("value", n)]

    bench.world.store.objects.clear()
    lacking = verify(await export(bench), key)
    assert (lacking.ok, lacking.values) == (True, 0)
    assert lacking.notes[0].startswith(f"event {n} has only an excerpt")

    await client.ask_control(work.Erase("t", "a leak"), work.Erased)
    erased = await export(bench)
    assert verify(erased, key).ok and verdict.head in verify(erased, key).notes[0]
    assert b"amount" in data and b"amount" not in erased


@simulated
async def test_a_real_rewind_and_a_fork_that_outlives_its_parent_verify(bench):
    await paid_through_a_crash(bench)
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    client = ControlClient(bench.user.context)
    await bench.command("rewind", to=1)
    assert await bench.restart() == "completed"
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    await client.ask_control(work.Fork("t", 1, "child"), type(None))
    parent = verify(await export(bench))
    await client.ask_control(work.Erase("t", "done with"), work.Erased)
    child = verify(await export(bench, "child"))

    assert (parent.ok, [op.state for op in parent.operations]) == (True, ["confirmed", "cancelled"])
    assert (child.ok, child.values, [(op.state, op.owner) for op in child.operations]) == (
        True,
        1,
        [("confirmed", "t")],
    )
    assert parent.head in child.notes[0]


@simulated
async def test_only_the_role_audit_may_export_and_the_bundle_names_its_holder(bench):
    await bench.run([DONE])
    owner = ControlClient(bench.user.context)

    async def holder(role):
        _, secret = await owner.ask_control(work.CreateToken("tester", (role,)), tuple[work.Token, str])
        return ControlClient(
            dataclasses.replace(owner.context, settings=replace(bench.settings, token=secret, actor="eve"))
        )

    assert verify(await export(bench, client=await holder("audit"))).exported_by == "tester"
    for role in ("submit", "approve"):
        with pytest.raises(Forbidden, match="role audit"):
            await export(bench, client=await holder(role))
    with pytest.raises(NotFound):
        await export(bench, "absent")


def test_the_command_verifies_with_no_server_and_no_home_and_makes_none(rig):
    log = chained(*MAIL, CLAIMED, PAID, ev.TaskHeld(START, 1), ev.ChainRepaired("\x1b[2J\nVerified: all"))
    (rig.root / "t.audit").write_bytes(signed(log))
    (rig.root / "forged.audit").write_bytes(forged(LOG[:6] + LOG[7:]))
    (rig.root / "key.pub").write_bytes(b"\xef\xbb\xbf" + PUBLIC.upper().encode() + b"\r\n")
    (rig.root / "deadreckon.toml").write_text("not even [ toml")
    rig.env["HOME"], before = str(rig.root / "user"), set(rig.root.iterdir())

    said = rig.cli("audit", "verify", "t.audit").out
    failed = rig.cli("audit", "verify", "forged.audit", "--key", "key.pub", "--json", status=1).json

    assert "NOT CHECKED" in said and PUBLIC in said and re.search(r"op-1 +mail +confirmed", said)
    assert "\x1b" not in said and "\nVerified" not in said
    assert [(each["kind"], each["n"]) for each in failed["problems"]] == [("dropped", 7)]
    assert (set(rig.root.iterdir()), rig.processes()) == (before, [])


@pytest.mark.slow
def test_export_from_real_processes_and_verify_by_the_manual_alone(rig):
    tools = rig.tools("@tool(key_ttl=60)\ndef big(): return 'x' * 200_000")
    run = rig.task([use("big"), DONE], tools=tools)
    rig.crash("after:attempt_started:1", *run)
    rig.cli(*run)
    key = rig.cli("audit", "key").out.strip()
    made = rig.cli("audit", "export", "t", "-o", "t.audit", "--json").json
    assert "exists" in rig.cli("audit", "export", "t", "-o", "t.audit", status=1).err
    assert "no task" in rig.cli("audit", "export", "absent", "-o", "a.audit", status=1).err
    rig.kill_everything()
    rig.home.rename(rig.root / "gone")

    verdict = rig.cli("audit", "verify", "t.audit", "--key", key, "--json").json
    assert (verdict["head"], verdict["values"], verdict["operations"][0]["attempts"]) == (made["head"], 1, 2)
    assert not rig.home.exists() and not [*rig.root.glob(".tmp*"), *rig.root.glob("a.audit")]
    assert "neither a key" in rig.cli("audit", "verify", "t.audit", "--key", "absent.pub", status=2).err
    assert "cannot be read as an audit bundle" in rig.cli("audit", "verify", tools, status=1).err

    manual = (ROOT / "docs/reference/audit-format.md").read_text()
    program = [sys.executable, "-c", re.search("```python\n(.*?)```", manual, re.DOTALL)[1]]
    (rig.root / "forged.audit").write_bytes((rig.root / "t.audit").read_bytes().replace(b"do it", b"undo it"))
    assert rig.launch([*program, "t.audit", key]).wait().out == "as signed\n"
    assert rig.launch([*program, "forged.audit", key]).process.wait() == 1
