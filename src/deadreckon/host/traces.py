"""What a task leaves in a home: folders that a worker made for it, its commands' output, and caches."""

import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from deadreckon.host.home import Home
from deadreckon.storage import disk_names

_DOOMED = ".doomed-"


def workspace(home: Home, task: str, epoch: int | None = None) -> Path:
    """A lease names a folder of its own if an earlier one may still write in the task's usual one."""
    return disk_names.entry(home.workspaces, task, "" if epoch is None else f".{epoch}")


def workspaces(home: Home) -> list[tuple[str, Path]]:
    """Each with the id of its task."""
    return [(disk_names.task_of(path.name), path) for path in home.workspaces.glob("[!.]*")]


def set_aside(folder: Path) -> None:
    """In one step, so that nobody finds half of it. `remove_set_aside` does the slow part."""
    with suppress(FileNotFoundError):
        folder.rename(folder.with_name(_DOOMED + secrets.token_hex(6)))


def remove_set_aside(home: Home) -> None:
    for doomed in home.workspaces.glob(f"{_DOOMED}*"):
        for parent, folders, _ in os.walk(doomed):
            for path in (Path(parent, name) for name in folders):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)  # a read-only folder cannot be emptied
        with suppress(OSError):
            doomed.chmod(0o700)
        shutil.rmtree(doomed, ignore_errors=True)


def forget_folder(home: Home, task: str, folder: Path) -> None:
    key = home.folder_key(folder)
    for path in (home.stat_cache(task, folder), home.cache / f"{task}-{key}", home.markers / key):
        path.unlink(missing_ok=True)


def erase(home: Home, task: str) -> None:
    """A folder that the task worked in by `--workspace` is the user's, and stays."""
    for owner, folder in workspaces(home):
        if owner == task:
            set_aside(folder)
            forget_folder(home, task, folder)
    remove_set_aside(home)
    shutil.rmtree(home.spool(task), ignore_errors=True)
    for name in _spellings(task):
        cache = re.compile(re.escape(name) + "-[0-9a-f]{24}")
        caches = (path for path in home.cache.glob(f"{name}-*") if cache.fullmatch(path.name))
        for path in (*caches, *home.logs.glob(f"task-{name}.lo[g]")):  # a pattern minds case on any disk
            path.unlink(missing_ok=True)
    forget_fold(home, task)


def forget_fold(home: Home, task: str) -> None:
    for path in [path for name in _spellings(task) for path in home.cache.glob(f"{name}.fold*")]:
        path.unlink(missing_ok=True)


def _spellings(task: str) -> set[str]:
    """Release 0.1.0 named files by the bare id."""
    return {task, disk_names.name_of(task)}
