"""Checks that the bundles in one file are one whole tree of tasks, from one export."""

from collections.abc import Sequence

from msgspec import Struct

from deadreckon.projections.audit.examination import Problem
from deadreckon.projections.state.family import Child, Family
from deadreckon.schemas.bundle import Header


class Place(Struct, frozen=True):
    """What one bundle says of its task's place in a tree."""

    header: Header
    signature: str
    family: Family | None = None
    """None if the bundle is not as it was signed."""
    events: int = 0
    is_erased: bool = False


def check(places: Sequence[Place]) -> tuple[list[Problem], list[str]]:
    """Problems and notes. The first is the root, and each other must follow its parent."""
    awaited: dict[str, tuple[Place, Child]] = {}
    problems, notes, broken = [], [], set[str]()
    for place in places:
        task = place.header.task
        if task in awaited:
            flaw = _flaw(place, *awaited.pop(task))
        else:
            is_excused = place is places[0] or place.header.under in broken
            flaw = (
                None if is_excused else "does not belong: no bundle before it names it as a child, or it is there twice"
            )
        problems += [Problem("child", None, f"the bundle of {task} {flaw}", task)] if flaw else []
        if place.family is None:
            broken.add(place.signature)
        else:
            awaited |= {child.id: (place, child) for child in place.family.children.values()}
    for parent, child in awaited.values():
        whose = f"{child.id}, which {child.op} of {parent.header.task} started,"
        if child.news is not None and child.news.n:
            problems.append(Problem("child", None, f"the bundle of {whose} is missing", child.id))
        else:
            notes.append(f"{whose} was not known to have begun when its parent was signed, and has no bundle here")
    return problems, notes


def _flaw(place: Place, parent: Place, child: Child) -> str | None:
    if (place.header.key, place.header.under) != (parent.header.key, parent.signature):
        return f"is not from the same export as that of its parent, {parent.header.task}"
    if place.family is None:
        return None  # its own problem says more
    lineage = place.family.lineage
    if not place.is_erased and (lineage is None or (lineage.parent, lineage.op) != (parent.header.task, child.op)):
        return f"is not of the task that {child.op} of {parent.header.task} started"
    if child.news is not None and place.events < child.news.n:
        return f"ends at event {place.events}, and its parent had heard of event {child.news.n}"
    return None
