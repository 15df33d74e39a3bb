"""Which files returned?"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from msgspec import Struct

from deadreckon.projections.state.task import Task
from deadreckon.projections.views import path_fates
from deadreckon.projections.views.provenance import Provenance, Return, Rewind


class Path(Struct, frozen=True):
    path: str
    outcome: path_fates.PathFate


class Compared(Struct, frozen=True):
    paths: list[Path]
    more: int


class Reset(Struct, frozen=True, kw_only=True):
    """One time that files came back."""

    kind: str
    """restored, rolled_back, rebuilt, fell_back or rewound."""
    time: datetime
    text: str
    folder: str
    paths: list[Path] = []
    more_paths: int = 0
    not_returned: list[str] = []
    saved: str | None = None
    """The command that brings back what was replaced."""
    events: list[int]
    task: str = ""


_RETURN_TEXTS = {
    "restored": "restored to the snapshot of event {}",
    "rolled_back": "rolled back to the snapshot of event {}",
    "unchanged": "equal to the snapshot of event {} already",
    "rebuilt": "rebuilt by Git as of event {}",
    "fell_back": "set back to event {} by a person's choice, since the last commit could not be read",
}


def _sampled(changed: Sequence[str]) -> Compared:
    paths, more = [], 0
    for line in changed:
        if fate := path_fates.of_line(line):
            paths.append(Path(*fate))
        elif (count := line.removeprefix("and ").removesuffix(" more")).isdecimal():
            more = int(count)
    return Compared(paths, more)


def resets(provenance: Provenance, compared: Mapping[int, Compared]) -> Iterator[Reset]:
    task = provenance.task
    yield from (_reset(task, each, compared.get(each.event.envelope.n)) for each in provenance.returns)
    for rewind in provenance.rewinds:
        if any(each.rewind is rewind for each in provenance.returns):
            continue
        if rewind is provenance.awaited:
            files = "No worker has put the files back yet."
        else:
            files = "The task had no files." if rewind.source is None else "Another came before its files were back."
        header, text = rewind.event.envelope, f"{_rewound(rewind)} {files}"
        yield Reset(kind="rewound", time=header.time, text=text, folder=task.files.path or "", events=[header.n])


def _rewound(rewind: Rewind) -> str:
    return f"{rewind.event.envelope.actor} rewound the task to event {rewind.to}."


def _reset(task: Task, returned: Return, compared: Compared | None) -> Reset:
    body, header, saved, rewind = returned.body, returned.event.envelope, returned.saved, returned.rewind
    text = f"{_rewound(rewind)} " if rewind else ""
    text += f"The workspace was {_RETURN_TEXTS.get(body.action, 'kept as it was').format(returned.source)}."
    replaced = path_fates.has_replaced_files(body)
    if returned.found_vacant:
        text += f" It was missing or empty. Files and folders that it has again: {body.snapshot.entries}."
    elif saved is None and replaced:
        text += " Nothing was replaced that an earlier snapshot lacks."
    elif saved is not None and task.files.snapshots[saved].expired:
        text += " The snapshot of what was replaced has been unpinned, and has expired."
    listed = compared or _sampled(body.changed if replaced else ())
    left_out = body.left_out if replaced else body.changed
    kept = saved is not None and not task.files.snapshots[saved].expired
    return Reset(
        kind="rewound" if rewind else body.action,
        time=header.time,
        text=text,
        folder=body.path,
        paths=listed.paths,
        more_paths=listed.more,
        not_returned=[*left_out, *([f"any files written by {returned.lost}"] if returned.lost else [])],
        saved=f"deadreckon restore {task.id} --at {saved} --to DIR" if kept else None,
        events=sorted(n for n in (returned.source, rewind.event.envelope.n if rewind else None, saved, header.n) if n),
    )
