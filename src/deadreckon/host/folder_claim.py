"""One live task a folder, counting the folders inside and around it."""

from contextlib import ExitStack
from pathlib import Path

from deadreckon.errors import Unavailable, UsageError, WorkspaceError
from deadreckon.host.home import Home
from deadreckon.storage.disk_names import as_listed


def _lock_name(home: Home, folder: Path) -> str:
    return f"folders/{home.folder_key(as_listed(folder))}"


def make_workspace(folder: Path) -> None:
    if not folder.parent.is_dir():
        raise UsageError(f"the workspace {folder} does not exist, and nor does the folder above it")
    folder.mkdir(exist_ok=True)


def claim(home: Home, folder: Path, task: str) -> ExitStack:
    """Locks that last until the result is closed, or the process dies."""
    with ExitStack() as locks:
        for place in (folder, *(() if folder.is_relative_to(home.path) else folder.parents)):
            lock = locks.enter_context(home.lock(_lock_name(home, place)))
            if lock.acquire(shared=place != folder):
                if place == folder:
                    lock.path.write_text(task)
                continue
            holder = lock.path.read_text() if lock.is_held() else None
            if holder != task and folder.is_relative_to(home.path):
                # No other task works here. Whoever asks if the folder is claimed holds its lock for a moment.
                raise Unavailable(f"another process has the lock on {folder} just now")
            if holder != task:  # else it is a fenced worker of this very task
                where = f"the task {holder} is working in" if holder else "another task is working inside"
                raise WorkspaceError(f"{where} {place}. Let it finish, or use --from to work on a copy.")
        return locks.pop_all()


def is_claimed(home: Home, folder: Path) -> bool:
    return home.lock(_lock_name(home, folder)).is_held()
