"""Valid logs that hold every type of event between them."""

from datetime import timedelta

from deadreckon.projections.state import chain, forking
from deadreckon.projections.state.family import child_id
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.gateway import Address, Ref, Write
from deadreckon.schemas.schedules import Occasion, Plan
from deadreckon.schemas.values import Blob, Payload, Policy, Setup, Snapshot, Usage
from support.bundles import START, chained

SETUP, TEXT = Setup("script:x", workspace="/w", max_turns=9), Payload("text")
CONTRACTS = {
    "pay": Contract(key_ttl=600.0, lookup=True, settle_within=60.0, approval=True, undo=True),
    "mail": Contract(lookup=True, on_unknown="continue", max_pause=5.0, max_attempts=2),
    "shell": Contract("workspace", repeatable=True),
}
TOOLS = ev.ToolsLoaded(CONTRACTS, Payload([]), {"pay": Reach("bank", revoke=True, reversible=True)})


def files(digit):
    return Snapshot(str(digit) * 64, 1, 1, added_bytes=1, stored_bytes=1)


def reply(turn, *calls):
    intents = tuple(ev.Intent(op, f"key-{op}", op, tool, Payload({"command": "ls"})) for op, tool in calls)
    return ev.ModelReplied(turn, 99, "m", TEXT, intents, usage=Usage(5, 5))


def claim(op, tool, attempt=1):
    return ev.AttemptStarted(op, attempt, 1, CONTRACTS[tool], tool)


def opening(setup):
    return [
        ev.TaskSubmitted(TEXT, "hash", setup),
        ev.LeaseAcquired(1, "w1", program=setup.own_loop),
        ev.WorkspaceRecovered("adopted", "/w", files(1)),
        TOOLS,
        ev.RecoveryFinished(1, 0.5, (ev.PhaseRecord("replay", 0.1),)),
    ]


WORK = [
    *opening(SETUP),
    reply(1, ("op-1", "pay"), ("op-2", "shell"), ("op-3", "mail")),
    ev.ApprovalRequested("op-1", 1, "why"),
    ev.ApprovalGranted("op-1", 1, START + timedelta(days=1)),
    claim("op-1", "pay"),
    ev.OperationConfirmed("op-1", Payload("re", Blob("a" * 64, 9, "json")), files(1)),
    claim("op-2", "shell"),
    ev.JobStarted("job-1", "op-2", "host", "sleep 9"),
    ev.OperationConfirmed("op-2", TEXT, files(2)),
    claim("op-3", "mail"),
    ev.OperationUnknown("op-3", "lost", over=True, retry_after=1.0),
]
SHOP, WATCHED = Address("shop.test:443", ("192.0.2.1:443",)), Contract(repeatable=True, accounted="all")
COMMANDS = [
    *opening(SETUP),
    reply(1, ("op-1", "shell"), ("op-2", "shell")),
    ev.AttemptStarted("op-1", 1, 1, WATCHED, "push"),
    ev.CommandReached("op-1", SHOP, "connection"),
    ev.FilesCommitted("op-1", files(2)),
    ev.RequestIntended("op-3", "key-3", "op-1", Write("POST", "https", SHOP, "/a", "d", refs=(Ref("r", "0", "1"),))),
    ev.AttemptStarted("op-3", 1, 1, Contract(key_ttl=60.0), "d", under="op-1"),
    ev.ReplyMissed("op-3"),
    ev.OperationConfirmed("op-3", Payload("status 200", Blob("b" * 64, 9, "reply"))),
    ev.OperationUnknown("op-1", "timed out", over=True),
    ev.DoubtCarried("op-1"),
    ev.HoldMet("op-1", "op-2"),
    ev.OperationResolved("op-1", "happened", "seen"),
]
DOUBT = [
    *WORK,
    ev.StepOrdered("op-3", "lookup", "why"),
    ev.LookupFinished("op-3", START, 0, error="busy", retry_after=1.0),
    claim("op-3", "mail", 2),
    ev.AttemptRefused("op-3", "busy", 2.0),
    ev.DoubtCarried("op-3"),
    ev.LookupFinished("op-3", START, 2, (TEXT,)),
    ev.EvidenceRecorded("op-3", 1, "receipt", TEXT),
    ev.OperationResolved("op-3", "happened", "seen"),
    ev.ResultDelivered("op-3"),
    ev.MemoryCompacted(1, TEXT, "threshold"),
    ev.ModelUnavailable("overloaded", START, 1, 0.5),
    ev.ReplyDiscarded(2, "m", "empty", "the reply was empty", Usage(5, 0, cost=0.1)),
    ev.ModelCircled(3, TEXT),
    reply(2),
    ev.ExchangeClosed("completed", files(3)),
    ev.UndoRequested("op-4", "key", "op-1"),
    claim("op-4", "pay"),
    ev.OperationConfirmed("op-4", TEXT),
    ev.UndoneByHand("op-3", "recalled"),
]
REWIND = [
    *WORK,
    ev.LeaseExpired(1, "silent"),
    ev.WorkerEnded("w1"),
    ev.MessageSent(TEXT),
    ev.SnapshotPinned(3, False),
    ev.CleanupStarted((3,), ("pack",)),
    ev.CleanupFinished(("pack",), 1, 1),
    ev.TaskRewound(13),
    ev.TaskResumed(SETUP, "restore"),
    ev.JobEnded("job-1", "lost"),
]
STOP = [
    *WORK,
    ev.PolicyLoaded(Policy(("pay",), ("ann",), 60.0, {"ann": ("*",)})),
    ev.StopRequested("all", credential_seconds=900.0),
    ev.RevokeRequested("op-4", "key", "pay"),
    ev.ApprovalDenied("op-4"),
    ev.WorkspacePending(1, "restore", "/elsewhere", ("b",)),
    ev.WorkspaceQuestioned("changed", ("a",)),
    ev.WorkspaceSaved(files(3)),
    ev.WorkspaceRecovered("fell_back", "/w", files(1), ("a",), ("b",), as_of=3),
    ev.ShadowCompared(),
    ev.CheckpointFailed("store", "full"),
    ev.PhasesRecorded(1, (ev.PhaseRecord("restore", 0.1, "store", "full"),)),
    ev.TaskHeld(START, 5),
    ev.HoldReleased("checked"),
]
OWN_LOOP = [
    *opening(Setup("program", workspace="/w")),
    ev.StepRecorded("first", "turn", TEXT, Usage(1, 1), files(2)),
    ev.CallIntended("op-1", "key", "send", "mail", Payload({}), "digest", guarded=True),
    claim("op-1", "mail"),
    ev.OperationFailed("op-1", "refused"),
    ev.TaskFailed("program", "raised", "send"),
    ev.TaskResumed(),
    ev.CallIntended("op-2", "key", "send", "mail", Payload({}), "digest", repeat_of="op-1"),
    ev.OperationCancelled("op-2", "a repeat", "op-1"),
    ev.TaskStalled("store", "full"),
    ev.StepStarted("second"),
    ev.StepFailed("second", "ValueError", TEXT, covers=(1,)),
    ev.LeaseExpired(1, "silent"),
    ev.LeaseAcquired(2, "w", True, "python app.py", True),
    ev.LeaseExpired(2, "silent"),
    ev.LeaseRegained(2),
    ev.ClockStepped(),
    ev.PathLeft("it went another way"),
    ev.LooseningWithheld("policy", "digest", ("a",)),
    ev.ChangeAccepted(),
    ev.PathClosed(),
    ev.ProgramFinished(TEXT),
    ev.LeaseReleased(2),
]
CHILD = child_id("t", "0123456789ab")
REGISTERED = [
    ev.TaskSubmitted(TEXT, "hash", Setup("program", program="p"), args=Payload({}), lineage=ev.Lineage("r", "op-1", 1)),
    ev.LeaseAcquired(1, "w", True, follows_path=True),
    ev.WaitStarted("verdict", START, "ci"),
    ev.LeaseReleased(1, unloaded=ev.Unloaded(3, ("verdict",))),
    ev.MessageSent(TEXT, "ci"),
    ev.LeaseAcquired(2, "w", True, follows_path=True),
    ev.WaitEnded("verdict"),
    ev.CallIntended("op-1", "0123456789ab", "fan[0]", "p", Payload({}), "digest", batch="fan"),
    ev.AttemptStarted("op-1", 1, 2, Contract(key_ttl=60.0, role="program"), "p"),
    ev.OperationConfirmed("op-1", Payload(CHILD), child=Setup("program", program="p")),
    ev.WaitStarted("fan[0].result", child=CHILD),
    ev.ChildChanged(CHILD, 9, "completed_with_doubts", answer=TEXT, doubts=1),
    ev.WaitEnded("fan[0].result"),
    ev.StepFailed("verdict", "a timeout", cancelled_after=1.0),
    ev.StopRequested("exchange", with_parent=7),
    ev.TaskResumed(with_parent=True),
]
POST, PIECE = Write("POST", "https", SHOP, "/a", "d"), ev.ConversationPiece("a.jsonl", Blob("c" * 64, 9, "reply"), True)
WRAPPED = [
    *opening(Setup("program", workspace="/w", wrapped="command")),
    ev.CallIntended("op-1", "key-1", "run-1", "shell", Payload({"command": "ls"}), ""),
    ev.AttemptStarted("op-1", 1, 1, WATCHED, "ls"),
    ev.RequestIntended("op-2", "key-2", "op-1", POST),
    ev.AttemptStarted("op-2", 1, 1, Contract(), "d", under="op-1"),
    ev.ReplyMissed("op-2"),
    ev.OperationConfirmed("op-2", Payload("status 200", Blob("b" * 64, 9, "reply"))),
    ev.RequestIntended("op-3", "key-3", "op-1", POST, instead_of="op-2"),
    ev.ApprovalRequested("op-3", 1, "it differs"),
    ev.ApprovalDenied("op-3"),
    ev.ReplyReplayed("op-2", "op-1", differs=True),
    ev.ConversationKept("op-1", "session", "before a call", (PIECE,), files(2), 9, "op-2"),
]
OCCASION = Occasion("nightly", START, missed=2)
SCHEDULES = [
    ev.TaskSubmitted(TEXT, "hash", Setup("program"), occasion=OCCASION),
    ev.ScheduleAdded("nightly", Plan("30 2 * * *", "UTC", "text", SETUP), "key", START, "login"),
    ev.ScheduleFired(OCCASION, "run-1"),
    ev.RunSubmitted("run-1", id_was_taken=True),
    ev.ScheduleSkipped(OCCASION, "why"),
    ev.SchedulesRestored(),
    ev.TaskHeld(START, 5, 9),
    ev.ScheduleRemoved("nightly"),
]


def fork():
    parent = Task("t")
    for seq, message in enumerate(chained(*WORK), 1):
        chain.accept(parent, seq, message)
    parts, forked = forking.bequest(parent, parent.chain.n)
    submitted = ev.TaskSubmitted(TEXT, "hash", SETUP, ev.Origin("parent", parent.chain.n))
    return [submitted, *parts, forked, ev.TaskResumed(), reply(2, ("op-4", "mail")), ev.TaskRewound(len(parts) + 3)]


def logs():
    erased = [*WORK[:2], ev.ChainRepaired("ok"), ev.TaskErased("asked")]
    return [WORK, DOUBT, REWIND, STOP, OWN_LOOP, fork(), COMMANDS, WRAPPED, REGISTERED, SCHEDULES, erased]
