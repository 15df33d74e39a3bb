"""Names on a disk that folds case or normalises Unicode, where one file answers to many spellings."""

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path


def capitals(task: str) -> int:
    """A bit for each capital letter."""
    return sum(1 << place for place, letter in enumerate(task) if letter.isupper())


def _marked(task: str) -> str:
    return f"{task}+{capitals(task):x}"


def name_of(task: str) -> str:
    """`Fix-1` and `fix-1` are two tasks on any disk."""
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


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def _is_there(path: str) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)


def _listed_name(folder: str, name: str) -> str:
    others = {name.swapcase(), unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)} - {name}
    with suppress(OSError):
        if any(_is_there(f"{folder}/{other}") for other in others) and name not in (names := os.listdir(folder)):
            status, alike = os.lstat(f"{folder}/{name}"), (other for other in names if _folded(other) == _folded(name))
            return next((other for other in alike if os.path.samestat(status, os.lstat(f"{folder}/{other}"))), name)
    return name


def as_listed(path: Path) -> Path:
    """The absolute path, with each part that exists spelt as its folder lists it."""
    listed = path.anchor
    for name in path.parts[1:]:
        listed = os.path.join(listed, _listed_name(listed, name))
    return Path(listed)
