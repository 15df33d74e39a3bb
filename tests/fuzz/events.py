"""NEVER-STUCK: whatever is stored, a task can be folded and read.

An input is a log with an event on each line. The harness adds the positions and hashes, so that changed bodies are
folded. A line that is no JSON object is stored as it is, and breaks the chain until a repair.
"""

import functools
from datetime import timedelta

import msgspec

from deadreckon.projections.decide import advance, reconciliation, status
from deadreckon.projections.state import chain, forking, memory, rewinding
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox, notices, summary, tables, timeline
from deadreckon.projections.views.provenance import Provenance
from deadreckon.projections.views.report import assembly
from deadreckon.schemas import envelope
from deadreckon.schemas import events as ev
from fuzz import logs, mutation
from support.bundles import START

TIMES = ("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.999999-23:59", "0001-01-01T00:00:00", "9998-12-31T23:59:59Z")
WORDS = ("", "op-1", "op-9", "program", "all", "job", "unknown", "not-happened", "none", "\0", "restored", "ask")
EXTREMES = (*mutation.NUMBERS, 10**400, 0.0, -1e308, 1e308, 1e-300, 3e8, *TIMES, *WORDS, None, [], {})


def as_line(body, minute):
    return msgspec.json.encode({"type": body.TYPE, "time": START + timedelta(minutes=minute), "body": body})


@functools.cache
def seeds():
    whole = [[as_line(body, n) for n, body in enumerate(log)] for log in logs.logs()]
    broken = [
        [*log[:at], b"lost", *log[at + 1 :], as_line(ev.ChainRepaired("ok"), 99)] for log in whole for at in (2, 8)
    ]
    return [b"\n".join(log) for log in whole + broken]


def _parsed(line, kind=dict):
    try:
        return msgspec.json.decode(line, type=kind)
    except (ValueError, RecursionError):
        return None


@functools.cache
def _known_lines():
    return sorted({line for seed in seeds() for line in seed.split(b"\n")})


def mutate(data, random):
    lines = data.split(b"\n")
    at, roll = random.randrange(len(lines)), random.random()
    if roll < 0.25:
        lines.insert(at + 1, random.choice(random.choice([lines, _known_lines()])))
    elif roll < 0.35:
        del lines[at : random.choice([at + 1, None])]
    elif (event := _parsed(lines[at])) is not None:
        mutation.change(event, random, EXTREMES, _parsed(random.choice(_known_lines())))
        lines[at] = msgspec.json.encode(event)
    data = b"\n".join(lines)
    return mutate(data, random) if random.random() < 0.5 else data


def stored(data):
    task, messages, n, prev, broken = Task("t"), [], 0, "", False
    for seq, line in enumerate(data.split(b"\n"), 1):
        if (fields := _parsed(line, dict[str, msgspec.Raw])) is None:
            broken = True
        else:
            header = {"v": 1, "task": "t", "n": n + 1, "id": f"e{seq}", "actor": "ann", "prev": prev}
            line = msgspec.json.encode(header | fields)
        messages.append(line)
        if chain.accept(task, seq, line) is not None:
            n, prev, broken = task.chain.n, task.chain.hash, False
        elif broken:
            n, prev = n + 1, envelope.digest(line)
    return messages


def check(data):
    task, provenance, batch = Task("t"), Provenance("t"), tables.Batch()
    for seq, message in enumerate(stored(data), 1):
        provenance.add(seq, message)
        if (event := chain.accept(task, seq, message)) is not None:
            timeline.describe(task, event)
            list(notices.notices_for(task, event))
            batch.add(task, event)
    batch.finish({"t": task})
    chain.next_position(task)
    for now in (START.timestamp(), START.timestamp() + 86_400):
        status.is_busy(task, now)
        inbox.items(task, now)
        advance.is_dormant(task, now)
        msgspec.json.encode([summary.summarize(task, now, None), assembly.build(provenance, now, {}, {}, [])])
        if task.readable:
            advance.pending_work(task, now)
            reconciliation.decide(task, now)
            reconciliation.next_timer(task, now)
    if task.readable:
        memory.conversation(task)
        if rewinding.objection(task, task.chain.n // 2) is None:
            forking.bequest(task, task.chain.n // 2)
    return task
