"""The checks of programs, waits, batches and trees, by what the service was asked and by what the programs saw."""

from collections import Counter, defaultdict
from typing import Any

import anyio

from deadreckon.bus.ports import Stored
from deadreckon.errors import OutcomeUnknown
from deadreckon.projections.decide import status
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import envelope, limits, subjects
from deadreckon.schemas import events as ev
from deadreckon.testing.simulator import outside
from deadreckon.testing.simulator.oracle import Oracle
from deadreckon.testing.simulator.registered.plans import AGENT, Act, Plan, name_of_run
from deadreckon.tools.definition import Call

_SETTLE_ALONE = "keyed", "settled", "approved", "parallel_keyed", "parallel_settled"
_NOT_OUTSIDE = "", "read", "append"
_UPKEEP = ev.LeaseAcquired, ev.LeaseReleased, ev.RecoveryFinished, ev.PhasesRecorded, ev.WorkspaceRecovered
_IDLE_LEASES = 4


def _company(tool: str, *, by_model: bool) -> str | None:
    if by_model:
        return "reads" if tool == "read" else "parallel" if tool.startswith("parallel") else None
    return "any" if tool == "read" or tool in _SETTLE_ALONE else None


class ProgramOracle:
    def __init__(self, oracle: Oracle, plans: dict[str, Plan]) -> None:
        self._oracle, self._plans, self._breach = oracle, plans, oracle.breach
        self.task_of: dict[str, str] = {}
        """By the name of its plan."""
        self.mail: dict[str, dict[str, float]] = defaultdict(dict)
        """For each task, the messages in its log and when they came."""
        self.clock_error = 0.0
        """By how much one host's time of day may differ from another's, or from its own at another moment."""
        self._seen: dict[str, Any] = {}
        self._began: dict[str, float] = {}
        self._received: dict[str, dict[str, Any]] = defaultdict(dict)
        self._idle_leases = Counter[str]()
        self._denied: set[str] = set()
        self._has_lost_history = False
        oracle.on_event.append(self._on_event)
        oracle.service.on_opening.append(self._check_company)

    def name_of(self, task_id: str) -> str:
        return next(name for name, each in self.task_of.items() if each == task_id)

    def plan_of(self, task: Task) -> Plan:
        if task.occasion is not None:
            return self._plans[name_of_run(task.occasion)]
        return self._plans[task.program.args.value["plan"] if task.program.args else task.prompt.text]

    def below(self, root: str) -> list[Task]:
        tasks = (task for task in self._oracle.tasks.values() if task.family.lineage)
        return [task for task in tasks if self.plan_of(task).above[0].name == root]

    def saw(self, name: str, value: Any) -> None:
        if self._seen.get(name) == OutcomeUnknown.__name__:  # evidence may settle it at any time
            del self._seen[name]
        if self._seen.setdefault(name, value) != value and not self._has_lost_history:
            self._breach("SAME-PATH", f"for {name!r} one run saw {self._seen[name]!r}, and another {value!r}")

    def saw_answer(self, plan: str, answer: Any) -> None:
        self.saw(plan, answer)
        if answer != plan:
            self._breach("ONE-CHILD", f"the child {plan!r} gave the answer {answer!r}")

    def spawned(self, plan: str, task_id: str) -> None:
        if self._has_lost_history and self.task_of.get(plan) not in self._oracle.tasks:
            self.task_of.pop(plan, None)  # its start was lost before it became a task
        if self.task_of.setdefault(plan, task_id) != task_id:
            self._breach("ONE-CHILD", f"{plan!r} is both {self.task_of[plan]} and {task_id}")

    def began_to_wait(self, name: str) -> None:
        self._began.setdefault(name, anyio.current_time())

    def time_ran_out(self, name: str, seconds: float) -> None:
        if (waited := anyio.current_time() - self._began[name]) < seconds - self.clock_error - 0.001:
            self._breach("NEVER-EARLY", f"{name!r} was to wait for {seconds:g} s, and ended after {waited:.3f}")

    def received(self, plan: str, name: str, message: Any) -> None:
        """None if it gave up."""
        self.saw(name, message)
        if name in (received := self._received[plan]) or self._has_lost_history:
            return
        mail = self.mail[self.task_of[plan]]
        due = next((text for text in mail if text not in received.values()), None)
        received[name] = message
        if message is not None and message != due:
            self._breach("ONCE-IN-ORDER", f"{name!r} got {message!r}, and the oldest unread message is {due!r}")
        if message is None and due is not None and mail[due] < self._began[name] and not self._is_race(plan, name):
            self._breach("ONCE-IN-ORDER", f"{name!r} gave up, though {due!r} came before it began")

    def _is_race(self, plan: str, name: str) -> bool:
        return any(act.name == name and act.kind == "race" for act in self._plans[plan].acts)

    def model_was_told(self, plan: str, act: Act, result: str) -> None:
        if act.kind == "receive" and not result.startswith("The user has written"):
            has_timed_out = result.startswith("No message came")
            self.received(plan, act.name, None if has_timed_out else result)
        else:
            has_timed_out = act.kind == "sleep" and result.startswith("Slept for")
        if has_timed_out:
            self.time_ran_out(act.name, act.seconds or 0.0)
        if act.kind == "child" and "has answered" in result:
            self.saw_answer(act.name, result.split()[-1])

    def on_cut(self, left: dict[str | None, list[Stored]]) -> None:
        self._has_lost_history = True
        for task_id, mail in self.mail.items():
            bodies = (envelope.decode(stored.data).body for stored in left.get(task_id, ()))
            kept = {body.text.text for body in bodies if isinstance(body, ev.MessageSent)}
            self.mail[task_id] = {text: at for text, at in mail.items() if text in kept}

    def _on_event(self, task: Task, body: ev.Body | None) -> None:
        match body:
            case ev.TaskSubmitted() if task.id != subjects.SCHEDULES:
                self.spawned(self.plan_of(task).name, task.id)
            case ev.MessageSent() if body.topic is not None:
                if body.text.text in self.mail[task.id]:
                    self._breach("ONCE-IN-ORDER", f"{task.id} has the message {body.text.text!r} twice")
                self.mail[task.id][body.text.text] = anyio.current_time()
            case ev.AttemptStarted(attempt=1) if body.contract.effect == "external":
                for op in task.ledger.open.values():
                    if op.state == "unknown" and op.external and not op.doubt_accepted:
                        self._breach("DOUBT-HOLDS", f"{task.id} {body.op} began while {op.id} was in doubt")
            case ev.ApprovalDenied():
                self._denied.add(task.ledger.operations[body.op].key)
            case ev.ExchangeClosed(status="completed" | "completed_with_doubts"):
                self._check_children(task)
        if not isinstance(body, _UPKEEP):
            self._idle_leases[task.id] = 0
        elif isinstance(body, ev.LeaseAcquired):
            self._idle_leases[task.id] += 1
            if self._idle_leases[task.id] == _IDLE_LEASES + 1:
                self._breach("NEVER-STUCK", f"{task.id} spins: {_IDLE_LEASES} leases in a row recorded nothing")

    def _check_children(self, parent: Task) -> None:
        for task in self._oracle.tasks.values():
            is_child = task.family.lineage is not None and task.family.lineage.parent == parent.id
            if is_child and not task.life.is_over and not task.family.first_closed_n and not self._was_resumed(task):
                self._breach("HONEST-STATUS", f"{parent.id} completed while its child {task.id} was at work")

    def _was_resumed(self, task: Task) -> bool:
        return any(each is task and isinstance(event.body, ev.TaskResumed) for _, each, event in self._oracle.stored)

    def _check_company(self, call: Call, others: list[Call]) -> None:
        """A worker that has lost its lease may still send, so only calls under one lease count as together."""
        task = self._oracle.tasks[call.task]

        def of(each: Call) -> tuple[int, Operation] | None:
            op = task.ledger.operations.get(each.op) if each.task == task.id else None
            is_known = op is not None and op.key == each.key and len(op.attempts) >= each.attempt
            return (op.attempts[each.attempt - 1].epoch, op) if op and is_known else None

        if (own := of(call)) is None:
            return
        ops = [own[1], *(each[1] for each in map(of, others) if each and each[0] == own[0])]
        plan, names = self.plan_of(task), ", ".join(f"{op.id} ({op.tool})" for op in ops)
        companies = {_company(op.tool, by_model=plan.runner == AGENT) for op in ops}
        if ops[1:] and (None in companies or len(companies) > 1):
            self._breach("ONE-QUESTION", f"{task.id} has in flight together: {names}")
        if len(ops) > next((act.width for act in plan.acts if act.name == own[1].batch), limits.CALLS_AT_ONCE):
            self._breach("ONE-QUESTION", f"{task.id} has more calls in flight than its limit: {names}")

    def check_end(self, now: float) -> None:
        for name, task_id in self.task_of.items():
            if (task := self._oracle.tasks.get(task_id)) is None:
                if any(task_id in each.family.children for each in self._oracle.tasks.values()):  # else a cut took it
                    self._breach("ONE-CHILD", f"{name!r} was started as {task_id}, which does not exist")
            elif (ending := status.standing(task, now).status) in ("completed", "completed_with_doubts"):
                self._check_effects(task, self._plans[name])
                in_doubt = [each.id for each in self.below(name) if each.ledger.doubts]
                if in_doubt and ending == "completed":
                    self._breach("HONEST-STATUS", f"{task_id} is completed, and {in_doubt[0]} below it has a doubt")

    def _check_effects(self, task: Task, plan: Plan) -> None:
        """A call may be left out only if it was denied, failed or is in doubt.

        A model's may also be taken from it by a stop or by the repeat guard.
        """
        if any(task.ledger.operations[each].state == "unknown" for each in task.ledger.lost):
            return  # nothing says which call that was
        done = {effect.text for effect in self._oracle.service.effects if effect.task == task.id}
        excused = {
            op.args.value.get("text") or op.args.value.get("plan") or op.args.value.get("prompt")
            for op in task.ledger.operations.values()
            if op.state != "confirmed" and isinstance(op.args.value, dict)
            if op.attempts or op.key in self._denied or ((op.halted or op.reworded) and plan.runner == AGENT)
        }
        for act in plan.single_acts:
            texts = {act.name} if act.kind in ("call", "child") else {act.name + side for side in outside.SIDES}
            is_done = act.name in self.task_of if act.kind == "child" else texts & done
            is_meant = act.tool not in _NOT_OUTSIDE and (act.kind != "receive" or plan.runner != AGENT)
            if is_meant and not is_done and not texts & excused:
                self._breach("HONEST-STATUS", f"{task.id} completed, and {act.name!r} never took effect")
