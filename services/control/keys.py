"""Each task's repository key, kept wrapped by the master key. No key ever appears in an event."""

import os

from deadreckon.errors import Damaged
from deadreckon.host.home import Home
from deadreckon.storage import files
from deadreckon.storage.cipher import KEY_BYTES, Cipher


class Keys:
    def __init__(self, home: Home) -> None:
        self._master = home.keys / "master.key"
        self._tasks = home.keys / "tasks"

    def _missing(self, what: object) -> Damaged:
        return Damaged(f"{what} is missing, and snapshots cannot be read without it. Bring it back from a backup.")

    def _wrapper(self) -> Cipher:
        if not self._master.exists():
            raise self._missing(self._master)
        return Cipher(self._master.read_bytes())

    def create(self, task: str) -> None:
        """Harmless if the task has a key already."""
        if not self._tasks.exists():  # a new master key would orphan the keys that the lost one wrapped
            files.read_or_create(self._master, os.urandom(KEY_BYTES))
        files.read_or_create(self._tasks / task, self._wrapper().seal(os.urandom(KEY_BYTES), task.encode()))

    def get(self, task: str) -> bytes:
        path = self._tasks / task
        if not path.exists():
            raise self._missing(f"the key of {task} ({path})")
        return self._wrapper().open(path.read_bytes(), task.encode(), f"the key of {task} ({path})")
