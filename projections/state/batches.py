"""Batches that are not atomic. Their items are numbered from 1."""

from collections.abc import Iterable
from itertools import groupby

from deadreckon.projections.state.operation import Operation


def rest(op: Operation) -> tuple[int, ...]:
    return tuple(item for item in range(1, op.size + 1) if item not in op.done)


def spelt(items: Iterable[int]) -> str:
    """As in "1-3, 7"."""
    runs = ([item for _, item in run] for _, run in groupby(enumerate(sorted(items)), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def account(op: Operation) -> str:
    """For one of which a part is known to have happened."""
    if not op.done:
        return "A part of it happened"
    return f"Of its {op.size} items, counted from 1, these happened: {spelt(op.done)}"
