"""What a soak saw, and the verdicts on it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from soak.plans import text_sent_by


@dataclass
class Record:
    plans: dict = field(default_factory=dict)
    effects: list = field(default_factory=list)
    """The receiving service's own record."""
    shown: set = field(default_factory=set)
    """(task, sequence, bytes) of each event that the subscriber got."""
    replies: list = field(default_factory=list)
    """(task, position, words that the command put in the log)."""
    questions: list = field(default_factory=list)
    """(task, operation) of each that the person resolved."""
    log: list = field(default_factory=list)
    """(task, sequence, bytes), as read at the end."""
    folders: dict = field(default_factory=dict)
    restored: dict = field(default_factory=dict)
    killed_at: dict = field(default_factory=dict)
    mishaps: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)

    @cached_property
    def tasks(self):
        tasks = {task: Task(task) for task in self.plans}
        for task, seq, data in self.log:
            chain.accept(tasks[task], seq, data)
        return tasks

    def states(self):
        """What the ledger says of each outside action, by its text."""
        states = {}
        for task, op in self.operations():
            if op.tool in ("keyed", "settled", "bare"):
                states[op.args.value["text"]] = op.state
            elif op.write and states.get(text := text_sent_by(task, op)) != "confirmed":
                states[text] = op.state
        return states

    def operations(self):
        return ((task, op) for task in self.tasks.values() for op in task.ledger.operations.values())


def _lost_events(record):
    lost = [f"{task}: message {seq} is gone or changed" for task, seq, _ in sorted(record.shown - set(record.log))]
    by_task = {task: [] for task in record.plans}
    for task, _, data in record.log:
        by_task[task].append(data)
    for task, n, words in record.replies:
        if len(by_task[task]) < n or not any(words.encode() in data for data in by_task[task][:n]):
            lost.append(f"{task}: a reply acknowledged {words!r} by event {n}")
    return lost


def _wrong_trees(record, trees):
    return [
        f"{task}: {sorted({path for path, _ in tree.items() ^ record.plans[task].tree.items()})}"
        for task, tree in trees.items()
        if tree != record.plans[task].tree
    ]


def breaches(record):
    happened, states = Counter(effect["text"] for effect in record.effects), record.states()
    unsettled = {task for task, plan in record.plans.items() for text in plan.texts if states.get(text) not in _SETTLED}
    writes = {write.text: write.kind for plan in record.plans.values() for write in plan.writes}
    return {
        "duplicates": [text for text, times in happened.items() if times > 1],
        "lost_effects": [text for text in writes if not happened[text]],
        "confirmed_but_absent": [text for text, state in states.items() if state == "confirmed" and not happened[text]],
        "happened_but_not_confirmed": [
            text for text in happened if states.get(text) != "confirmed" and writes.get(text) != "direct"
        ],
        "needless_questions": [
            f"{task.id} {op.id}"
            for task, op in record.operations()
            if op.tool == "shell" and (task.id, op.id) in record.questions
            if writes.get(text_sent_by(task, op)) != "direct"
        ],
        "lost_events": _lost_events(record),
        "wrong_folders": _wrong_trees(record, record.folders),
        "wrong_snapshots": _wrong_trees(record, {task: record.restored.get(task, {}) for task in record.plans}),
        "unfinished": [
            task.id
            for task in record.tasks.values()
            if not task.life.is_closed or task.life.answer is None or task.id in unsettled
        ],
        "mishaps": record.mishaps,
    }


_SETTLED = ("confirmed", "failed")


def _struck(record):
    """The workers that held a lease, had an attempt open, and had an outside one open, when they were killed."""
    tasks, holding, attempting, outside = {task: Task(task) for task in record.plans}, set(), set(), set()
    for name, seq, data in record.log:
        task = tasks[name]
        worker, since = task.leases.current and task.leases.current.worker, task.updated_at
        open_attempts = [op.external for op in task.ledger.in_flight if op.attempts[-1].worker == worker]
        chain.accept(task, seq, data)
        if since <= record.killed_at.get(worker, -1) < task.updated_at:
            holding.add(worker)
            attempting.update([worker] * bool(open_attempts))
            outside.update([worker] * any(open_attempts))
    return {"holding_a_lease": len(holding), "with_an_attempt": len(attempting), "with_an_outside_one": len(outside)}


def _commands(record):
    """What became of the commands of each kind, and how many tried again what the service had already done."""
    kinds = {write.text: write.kind for plan in record.plans.values() for write in plan.writes}
    done_at, counts = {effect["text"]: effect.get("at") for effect in reversed(record.effects)}, Counter()
    for task, op in record.operations():
        if op.tool == "shell" and op.attempts:
            kind = kinds.get(text := text_sent_by(task, op), "local")
            counts[f"{kind}_run"] += 1
            counts[f"{kind}_cut_off"] += op.state != "confirmed" or op.resolved_by is not None
            counts[f"{kind}_run_after_its_effect"] += op.attempts[0].started_at > done_at.get(text, math.inf)
    return dict(sorted((+counts).items()))


def figures(record):
    return {
        **dict(sorted(record.counts.items())),
        "workers_killed": _struck(record),
        "tasks": len(record.plans),
        "events": len(record.log),
        "events_shown": len(record.shown),
        "replies": len(record.replies),
        "effects": len(record.effects),
        "effects_of_commands": sum("at" in effect for effect in record.effects),
        "commands": _commands(record),
        "outside_actions": Counter(record.states().values()),
        "folders_walked": len(record.folders),
        "snapshots_walked": len(record.restored),
    }
