"""Joins the reports of a tree's tasks into that of its root."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from deadreckon.projections.state import rewinding
from deadreckon.projections.views import relatives
from deadreckon.projections.views.provenance import Provenance
from deadreckon.projections.views.report.assembly import Descendant, Need, Report
from deadreckon.projections.views.report.changes import Change
from deadreckon.schemas import limits
from deadreckon.schemas.wording import some_of


def joined(reports: Sequence[Report], tree: Mapping[str, Provenance]) -> Report:
    """The root's comes first."""
    root, *below = reports
    changes, tasks = [each for report in reports for each in report.changes], [each.task for each in tree.values()]
    rewinds = (need for each in tree.values() for need in _outlived(each, tree, changes))
    return replace(
        root,
        files=[each for report in reports for each in report.files],
        changes=changes,
        access=[each for report in reports for each in report.access],
        needs=[*(each for report in reports for each in report.needs), *rewinds],
        caveats=[
            *relatives.remarks({report.task: report.caveats for report in reports}),
            *relatives.without_record(tasks),
        ],
        descendants=[
            Descendant(task=each.task, parent=each.parent, status=each.status, prompt=each.prompt, as_of=each.as_of)
            for each in below
        ],
    )


def _outlived(provenance: Provenance, tree: Mapping[str, Provenance], changes: list[Change]) -> Iterator[Need]:
    """What a task's rewinds went back past, and the tasks below it had done."""
    task = provenance.task
    if not provenance.rewinds:
        return
    tasks = {name: each.task for name, each in tree.items()}
    outlived = {
        (below.id, op.id)
        for rewind in provenance.rewinds
        for below, op in rewinding.outside_below(task, rewind.to, tasks)
        if op.intended_at <= rewind.event.at
    }
    if left := [each for each in changes if each.remains and (each.task, each.op) in outlived]:
        named = some_of([f"{each.task} {each.op} ({each.tool})" for each in left], limits.LISTED_PATHS)
        yield Need(
            kind="changes",
            text=f"The rewind did not reverse {named}. Keep each, or follow its route.",
            commands=[command for each in left if each.standing == "stands" for command in each.commands],
            events=[rewind.event.envelope.n for rewind in provenance.rewinds],
            task=task.id,
        )
