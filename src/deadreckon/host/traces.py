"""What a task leaves in a home: folders that a worker made for it, its commands' output, and caches."""

import os
import re
import secrets
import shutil
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from deadreckon.host.home import Home
from deadreckon.storage import disk_names

LOG_PREFIX = "task-"
_DOOMED = ".doomed-"
_STAT_CACHE, _LOG, _FOLD = map(re.compile, (r"(.+)-[0-9a-f]{24}", rf"{LOG_PREFIX}(.+)\.log", r"(.+)\.fold.*"))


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


def erase(home: Home, tasks: Set[str]) -> None:
    """A folder that a task worked in by `--workspace` is the user's, and stays. Each folder is listed once for all."""
    folders = [home.workspaces / name for name in _names_in(home.workspaces) if disk_names.task_of(name) in tasks]
    for folder in folders:
        set_aside(folder)
        forget_folder(home, disk_names.task_of(folder.name), folder)
    remove_set_aside(home)
    # Its locks outlast an eviction, since the task may come back.
    keys = set(map(home.folder_key, {*folders, *(home.workspaces / disk_names.name_of(task) for task in tasks)}))
    for name in _names_in(locks := home.run / "folders"):
        if name.partition(".")[0] in keys:
            (locks / name).unlink(missing_ok=True)
    for name in _names_in(home.path / "spool"):
        if disk_names.task_of(name) in tasks:
            shutil.rmtree(home.path / "spool" / name, ignore_errors=True)
    _remove(home.cache, _STAT_CACHE, tasks)
    _remove(home.logs, _LOG, tasks)
    forget_folds(home, tasks)


def forget_folds(home: Home, tasks: Set[str]) -> None:
    _remove(home.cache, _FOLD, tasks)


def _names_in(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def _remove(folder: Path, pattern: re.Pattern[str], tasks: Set[str]) -> None:
    for name in _names_in(folder):
        if (found := pattern.fullmatch(name)) and disk_names.task_of(found[1]) in tasks:
            (folder / name).unlink(missing_ok=True)
