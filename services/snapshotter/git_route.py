"""Rebuilds a workspace by Git in a scratch folder, and in shadow mode holds the snapshot against the result."""

import filecmp
import os
import stat
from pathlib import Path

from deadreckon.errors import DeadreckonError
from deadreckon.schemas.events import ShadowCompared
from deadreckon.schemas.values import shorten
from deadreckon.snapshots import tree
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from deadreckon.storage.repository import Repository


def _files(root: Path) -> dict[bytes, int]:
    """What Git could be expected to know of each file or link: its kind, and whether it is executable."""
    found, pending = {}, [b""]
    while pending:
        folder = pending.pop()
        with os.scandir(os.path.join(os.fsencode(root), folder)) as entries:
            for entry in entries:
                path, mode = tree.join(folder, entry.name), entry.stat(follow_symlinks=False).st_mode
                if path != b".git" and stat.S_ISDIR(mode):
                    pending.append(path)
                elif path != b".git":
                    found[path] = stat.S_IFMT(mode) | mode & stat.S_IXUSR
    return found


def compare(repository: Repository, snapshot_id: str, by_git: Path, aside: Path, progress: Progress) -> ShadowCompared:
    try:
        manifest = tree.load_manifest(repository, snapshot_id)
        dropped = restore(repository, aside, manifest, None, StatCache(), Exclusions(), progress)
        ours, gits = _files(aside), _files(by_git)
    except (DeadreckonError, OSError) as error:
        return ShadowCompared(shorten(str(error)))

    def same(path: bytes) -> bool:
        a, b = (os.path.join(os.fsencode(root), path) for root in (aside, by_git))
        if gits.get(path) != ours[path]:
            return False
        return os.readlink(a) == os.readlink(b) if stat.S_ISLNK(ours[path]) else filecmp.cmp(a, b, shallow=False)

    # Every chunk of the snapshot was verified, so where the two differ it is Git that is wrong.
    lost_by_git = [tree.shown(path) for path in sorted(ours) if not same(path)]
    lost_by_snapshot = [tree.shown(path) for path in sorted(gits.keys() - ours.keys())]
    error_text = f"it could not set {dropped[0]}" if dropped else None
    counts = len(lost_by_git), len(lost_by_snapshot)
    return ShadowCompared(error_text, *counts, tree.sample(lost_by_git), tree.sample(lost_by_snapshot))
