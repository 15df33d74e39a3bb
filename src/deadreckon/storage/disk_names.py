"""A task's id as the name of a file. `Fix-1` and `fix-1` are two tasks, also on a disk that folds case."""

import os
import re
from pathlib import Path


def capitals(task: str) -> int:
    """A bit for each capital letter."""
    return sum(1 << place for place, letter in enumerate(task) if letter.isupper())


def _marked(task: str) -> str:
    return f"{task}+{capitals(task):x}"


def name_of(task: str) -> str:
    return _marked(task) if capitals(task) else task


def task_of(name: str) -> str:
    return re.split(r"[+.]", name)[0]


def entry(folder: Path, task: str, suffix: str = "") -> Path:
    """For what cannot be moved while in use. Release 0.1.0 named it by the bare id, and its owner keeps that."""
    bare, marked = folder / f"{task}{suffix}", folder / f"{_marked(task)}{suffix}"
    if marked.exists():
        return marked
    if not bare.exists():
        return folder / f"{name_of(task)}{suffix}"
    may_be_anothers = task != task.swapcase() and (folder / f"{task.swapcase()}{suffix}").exists()
    return marked if may_be_anothers and bare.name not in os.listdir(folder) else bare
