"""A script that starts anew after each kill, against a service that keeps its own record."""

import random
from itertools import count

import pytest

from deadreckon.projections.decide import reconciliation, traffic
from deadreckon.projections.decide.wants import Send
from deadreckon.projections.state.fold.evolve import evolve
from deadreckon.projections.state.objections import objection
from deadreckon.projections.state.task import Task
from deadreckon.schemas import envelope
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.gateway import Address, Write
from deadreckon.schemas.values import ANY_COMMAND, OWN_LOOP, Blob, Clock, Payload, Setup
from support.bundles import START

SHELL = Contract(on_unknown="continue", repeatable=True, accounted="all")
NOW, FAR, CLOCK = START.timestamp(), START.replace(year=START.year + 1), Clock("boot", 0.0)


class Ended(Exception):
    """By a kill, or since a write has to wait."""


class World:
    """`kind` says how a run differs from the last: not at all, by a time in each body, or by skipping what it did."""

    def __init__(self, seed, kind):
        self.random, self.kind, self.task, self.serial = random.Random(seed), kind, Task("t"), count()
        # Two writes that a script means may be identical, unless it relies on their bodies to skip one.
        bodies = range(8) if kind == "skips" else self.random.choices("ab", k=8)
        self.plan = [(self.random.choice(["/x", "/y"]), body) for body in bodies]
        self.effects, self.meant, self.noted, self.questions = [], {}, 0, 0
        self.append(ev.TaskSubmitted(Payload("job"), "hash", Setup(OWN_LOOP, wrapped=ANY_COMMAND)))

    def append(self, body):
        assert objection(self.task, body) is None
        self.task.chain.n += 1
        terms = {"task": "t", "n": self.task.chain.n, "event_id": "0", "time": START, "actor": "a", "prev": ""}
        evolve(self.task, envelope.seal(body, **terms, clock=CLOCK))

    def may_die(self):
        if self.random.random() < 0.04:
            raise Ended

    def ask(self, wanted):
        while True:
            ready = traffic.send(self.task, wanted, NOW)
            if ready.append:
                self.append(ready.append)
            self.may_die()
            if ready.answer:
                return ready.answer

    def post(self, run, number):
        """Whether the script has its reply. If not, it tries again."""
        path, body = self.plan[number]
        write = Write(
            "POST", "https", Address("shop:443"), path, f"{body} {next(self.serial) * (self.kind == 'times')}"
        )
        answer = self.ask(Send(run, write, f"key-{next(self.serial)}", self.task.leases.epoch, CLOCK))
        if answer.kind == "replay":
            assert self.meant[answer.op.id] == number
            return answer.op.state == "confirmed"
        if answer.kind != "done":
            assert answer.kind in ("approval", "person")
            raise Ended
        self.meant[op := answer.op.id] = number
        if (fate := self.random.choice(["fine"] * 5 + ["refused", "lost", "missed"])) == "refused":
            self.append(ev.OperationFailed(op, "status 429"))
            return False
        self.effects.append((number, op))
        self.may_die()
        if fate == "missed":
            self.append(ev.ReplyMissed(op))
        receipt = Payload("status 201", Blob("0" * 64, 1, "reply"))
        self.append(
            ev.OperationUnknown(op, "status 500", True) if fate == "lost" else ev.OperationConfirmed(op, receipt)
        )
        return fate == "fine"

    def run(self):
        epoch, op = self.task.leases.epoch + 1, self.task.ledger.op_id()
        self.append(ev.LeaseAcquired(epoch, "w", program=True))
        self.append(ev.CallIntended(op, f"key-{op}", f"run-{epoch}", "shell", Payload({}), ""))
        self.append(ev.AttemptStarted(op, 1, epoch, SHELL, "job"))
        try:
            for number in range(self.noted if self.kind == "skips" else 0, len(self.plan)):
                while not self.post(self.task.ledger.operations[op], number):
                    pass
                self.may_die()
                self.noted = number + 1
        except Ended:
            self.append(ev.LeaseExpired(epoch, "dead"))
            while event := reconciliation.decide(self.task, NOW):
                self.append(event)
            return False
        return True

    def answer(self):
        for op in [op for op in self.task.ledger.open.values() if op.write]:
            if op.state == "unknown":
                has_happened = any(each == op.id for _, each in self.effects)
                self.append(ev.OperationResolved(op.id, "happened" if has_happened else "not-happened", "seen"))
            elif op.request:
                self.questions += 1
                self.append(ev.ApprovalDenied(op.id) if self.kind == "times" else ev.ApprovalGranted(op.id, 1, FAR))


@pytest.mark.parametrize(("kind", "most_questions"), [("same", 0), ("times", 2), ("skips", 8)])
def test_each_write_takes_effect_once_and_gets_its_own_reply(kind, most_questions):
    for seed in range(40):
        world = World(seed, kind)
        assert any(world.run() or world.answer() for _ in range(200)), seed
        assert [number for number, _ in world.effects] == list(range(8)), seed
        assert world.questions <= most_questions, seed
