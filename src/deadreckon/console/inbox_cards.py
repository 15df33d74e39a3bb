"""An item of the inbox, in the parts that its card shows."""

from typing import Any

import msgspec

from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.inbox import Item


def card(task: Task, item: Item, now: float) -> dict[str, Any]:
    shown = msgspec.structs.asdict(item) | {"args": None, "owner": task.id}
    if item.op is None:
        return shown
    op = task.ledger.operations[item.op]
    if item.kind == "approval" and op.request is not None:
        text = op.request.reason
    elif item.kind == "unmade":
        text = "the program has not made it"
    elif item.kind == "unknown":
        text = status.question_about(task, op, now) or op.reason
    else:
        text = f"it took effect {op.duplicates + 1} times. Remove the extra at the service, then take it off this list"
    # Uncut, since an approval covers all of them.
    args = msgspec.json.format(msgspec.json.encode(op.args.value)).decode()
    if op.args.blob is not None:
        args = f"[an excerpt of {op.args.blob.size} bytes]\n{op.args.text}"
    return shown | {"tool": op.title, "text": text, "args": args, "owner": op.owner or task.id}
