"""The folded state of long tasks, so that a new process need read only their latest events.

LOG-IS-TRUTH: whoever loads one checks that the stream has the very event that it ends with, and as many before it.
"""

import io
import os
import pickle
import sys
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

from msgspec import Struct

from deadreckon.concurrency import collector
from deadreckon.host.home import Home
from deadreckon.projections.state.task import Task
from deadreckon.storage import cache_files, files

_FILES_KEPT = 64
_PLAIN = datetime, timedelta, timezone


class _Unpickler(pickle.Unpickler):
    """It builds data, and runs nothing."""

    def find_class(self, module: str, name: str) -> object:
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if isinstance(found, type) and (found in _PLAIN or issubclass(found, Struct)):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a task")


class SavedFolds:
    def __init__(self, home: Home) -> None:
        self._home = home

    def has(self, task_id: str) -> bool:
        return os.path.exists(self._home.saved_fold(task_id))

    def load(self, task_id: str) -> Task | None:
        if (body := cache_files.read(self._home.saved_fold(task_id))) is None:
            return None
        with suppress(Exception), collector.paused():
            task = _Unpickler(io.BytesIO(body)).load()
            return task if isinstance(task, Task) and task.id == task_id else None
        return None

    def save(self, task: Task) -> None:
        """For a task only the projector does, since it alone sees each erasure after its own last write."""
        with collector.paused():
            body = pickle.dumps(task, pickle.HIGHEST_PROTOCOL)
        path = self._home.saved_fold(task.id)
        files.make_folder(path.parent)
        # A name that an erasure finds too, if we die here.
        with open(unfinished := Path(f"{path}-new"), "wb", opener=files.for_the_user_alone) as file:
            file.writelines((cache_files.heading(body), body))
        unfinished.replace(path)
        for old in sorted(path.parent.glob(self._home.saved_fold("*").name), key=os.path.getmtime)[:-_FILES_KEPT]:
            old.unlink(missing_ok=True)
