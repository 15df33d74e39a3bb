"""The snapshot engine on a folder of its own."""

import time

from deadreckon.snapshots import scan, tree
from deadreckon.snapshots.cache import TICK_NS, StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from deadreckon.storage.repository import Repository
from deadreckon.testing.simulator.store import MemoryStore
from support.rig import eventually

KEY = bytes(32)


def let_file_times_age():
    """A scan trusts only times that lie a tick back."""
    since = time.time_ns()
    eventually(lambda: time.time_ns() > since + TICK_NS * 1.3, pause=0.003)


class Engine:
    def __init__(self, root):
        self.root, self.folder, self.store = root, root / "tree", MemoryStore()
        self.repository, self.cache, self.copies = Repository(self.store, "t", KEY), StatCache(), 0
        self.watch = None
        self.folder.mkdir()

    def take(self, exclusions=None, progress=None):
        self.progress = progress or Progress()
        return scan.take(
            self.repository, self.folder, self.cache, exclusions or Exclusions(), self.progress, self.watch
        )

    def copy(self, snapshot_id, key=KEY):
        """A cold restore to a new folder."""
        self.copies += 1
        repository, target = Repository(self.store, "t", key), self.root / f"copy-{self.copies}"
        repository.refresh_index()
        restore(
            repository, target, tree.load_manifest(repository, snapshot_id), None, StatCache(), Exclusions(), Progress()
        )
        return target

    def go_back(self, snapshot, exclusions=None, progress=None):
        exclusions = exclusions or Exclusions()
        target, current = (tree.load_manifest(self.repository, s.id) for s in (snapshot, self.take(exclusions)))
        restore(self.repository, self.folder, target, current, self.cache, exclusions, progress or Progress())
