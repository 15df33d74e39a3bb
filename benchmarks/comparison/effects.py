"""What happened and when, by the tool's own record. No figure comes from a run that fails these checks."""

import shutil
from collections import Counter
from pathlib import Path

from comparison.work import Job, edited_file, text

UNEDITED = "Edit after this line.\n"


class NotExactlyOnce(Exception):
    pass


def action_times(job: Job) -> list[float]:
    lines = [line.split() for line in job.record.read_text().splitlines()]
    seen = Counter((task, int(turn)) for task, turn, _ in lines)
    wanted = Counter((task, turn) for task in job.ids for turn in job.numbers)
    if seen != wanted:
        raise NotExactlyOnce(f"missing: {list(wanted - seen)[:5]}; in excess: {list(seen - wanted)[:5]}")
    return sorted(float(when) for *_, when in lines)


def lay_out_files(job: Job) -> None:
    shutil.rmtree(folder := Path(job.workspace, edited_file(1)).parent, ignore_errors=True)
    folder.mkdir()
    for number in job.numbers:
        Path(job.workspace, edited_file(number)).write_text(UNEDITED)


def edit_times(job: Job) -> list[float]:
    """Our built-in tools keep no record, so each turn has a file of its own, whose content and time are one."""
    files = {turn: Path(job.workspace, edited_file(turn)) for turn in job.numbers}
    if wrong := [turn for turn, file in files.items() if file.read_text() != UNEDITED + text(turn)]:
        raise NotExactlyOnce(f"not edited once: turns {wrong[:5]}")
    return [file.stat().st_mtime for file in files.values()]


def seconds_apart(times: list[float]) -> float:
    """The mean, so that stalls count."""
    return (times[-1] - times[0]) / (len(times) - 1)
