"""Snapshots beside restic and a shadow Git repository, on one tree, in one run. See docs/how-it-works/benchmarks.md.

uv run python benchmarks/snapshots.py TREE [--copies 10] [--s3] [--repeats 3] [--only old-age|large-file]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from deadreckon.host.home import Home
from deadreckon.schemas import work
from deadreckon.services.snapshotter.folder import Folder
from deadreckon.snapshots.progress import Progress
from deadreckon.storage import locations
from deadreckon.storage.repository import Repository
from measuring import copy_tree, folder_bytes, spread

KEY = bytes(32)
QUIET = {"check": True, "stdout": subprocess.DEVNULL}


class Ours:
    """The snapshotter's own code, with its markers and fsyncs, and with nothing excluded."""

    def __init__(self, scratch: Path, tree: Path, store: str | None) -> None:
        self.home, self.store, self.last = Home(scratch / "home"), store or str(scratch / "store"), None
        self.folder = self.open(tree)

    def open(self, tree: Path) -> Folder:
        repository = Repository(locations.open_store(self.store), "t", KEY)
        return Folder(self.home, repository, work.Place("t", str(tree), 1), "worker")

    def snapshot(self) -> None:
        self.folder.progress = Progress()
        request = work.Checkpoint(self.folder.place, adopt=not self.last)
        self.last = self.folder.checkpoint(request).snapshot

    def restore(self, target: Path) -> None:
        self.restored = self.open(target)  # no index, no cache and no connection yet
        self.restored.authorize(work.Authorize(self.restored.place))
        self.restored.restore(work.Restore(self.restored.place, self.last.id, None))

    def size(self) -> int:
        return self.last.stored_bytes


class Restic:
    def __init__(self, scratch: Path, tree: Path, store: str | None) -> None:
        place = (
            f"s3:{os.environ['AWS_ENDPOINT_URL']}/{store.removeprefix('s3://')}" if store else str(scratch / "restic")
        )
        self.tree, self.command = tree, ["restic", "--quiet", "--repo", place]
        self.options = {"env": os.environ | {"RESTIC_PASSWORD": "x", "RESTIC_CACHE_DIR": str(scratch / "cache")}}
        subprocess.run([*self.command, "init"], **QUIET, **self.options)

    def snapshot(self) -> None:
        subprocess.run([*self.command, "backup", "--no-scan", "."], cwd=self.tree, **QUIET, **self.options)

    def restore(self, target: Path) -> None:
        subprocess.run([*self.command, "restore", "--no-cache", "latest", "--target", target], **QUIET, **self.options)

    def size(self) -> int:
        stats = subprocess.check_output([*self.command, "stats", "--mode", "raw-data", "--json"], **self.options)
        return json.loads(stats)["total_size"]


class ShadowGit:
    def __init__(self, scratch: Path, tree: Path, store: str | None) -> None:
        self.folder, self.tree = scratch / "git", tree
        subprocess.run(["git", "init", "-q", "--bare", self.folder], **QUIET)

    def git(self, tree: Path, *arguments: str, **environment: str) -> None:
        settings = ["-c", "user.name=b", "-c", "user.email=b@example.invalid", "-c", "gc.auto=0"]
        command = ["git", "--git-dir", self.folder, "--work-tree", tree, *settings, *arguments]
        subprocess.run(command, cwd=tree, env=os.environ | environment, **QUIET)

    def snapshot(self) -> None:
        self.git(self.tree, "add", "--all", "--force")
        self.git(self.tree, "commit", "-qm", "snapshot")

    def restore(self, target: Path) -> None:
        target.mkdir()
        self.git(target, "read-tree", "--reset", "-u", "HEAD", GIT_INDEX_FILE=f"{target}.index")

    def size(self) -> int:
        return folder_bytes(self.folder)


def timed(action: Callable[..., object], *arguments: object) -> float:
    os.sync()  # so that nobody pays for another's unwritten pages
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def same_files(a: Path, b: Path) -> None:
    subprocess.run(["diff", "-r", "--no-dereference", a, b], **QUIET)


def compare(scratch: Path, tree: Path, new_store: Callable[[], str | None], repeats: int) -> None:
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    edited = b"0/edited.txt"
    for repeat in range(repeats):
        for kind in (Ours, Restic) if new_store() else (Ours, Restic, ShadowGit):
            (area := scratch / f"{kind.__name__}-{repeat}").mkdir()
            engine, name = kind(area, tree, new_store()), kind.__name__
            figures["First snapshot, s"][name].append(timed(engine.snapshot))
            figures["Stored, MB"][name].append(engine.size() / 1e6)
            for _ in range(3):
                (tree / os.fsdecode(edited)).write_text(os.urandom(512).hex())
                figures["One file changed, s"][name].append(timed(engine.snapshot))
            figures["Cold restore, s"][name].append(timed(engine.restore, area / "restored"))
            if kind is Ours and repeat == 0:
                same_files(tree, area / "restored")
                after_restore(engine.restored)
            print(f"{name} {repeat + 1} of {repeats}", file=sys.stderr)
    for label, by_name in figures.items():
        ours = statistics.median(by_name["Ours"])
        cells = [f"{name} {spread(v)}" for name, v in by_name.items()]
        ratios = [f"{name}/ours {statistics.median(v) / ours:.2f}" for name, v in by_name.items() if name != "Ours"]
        print(f"{label}: {'; '.join(cells + ratios)}")


def after_restore(folder: Folder) -> None:
    folder.progress = Progress()
    snapshot = folder.checkpoint(work.Checkpoint(folder.place, adopt=True)).snapshot
    print(f"Tree: {snapshot.entries} entries, {snapshot.size / 1e6:.0f} MB")
    print(f"First checkpoint after a restore: read {folder.progress.total_bytes} bytes, stored {snapshot.added_bytes}")


def old_age(scratch: Path, tree: Path, new_store: Callable[[], str | None], repeats: int) -> None:
    """Each of 999 checkpoints changes another file, which scatters the tree over the packs."""
    engines = {age: Ours(scratch / age, tree, new_store()) for age in ("1", "1,000")}
    for engine in engines.values():
        engine.snapshot()
    small = sorted(path for path in tree.rglob("*") if path.is_file() and not path.is_symlink())
    small = [path for path in small if path.stat().st_size < 50_000]
    for path in small[:: len(small) // 999][:999]:
        path.write_bytes(path.read_bytes() + b"edited")
        engines["1,000"].snapshot()
    seconds = defaultdict(list)
    for repeat in range(repeats):  # in turn, since the disk's pace drifts
        for age, engine in engines.items():
            seconds[age].append(timed(engine.restore, scratch / f"restored-{age}-{repeat}"))
    same_files(tree, scratch / "restored-1,000-0")
    for age, values in seconds.items():
        print(f"Restore of snapshot {age}, s: {spread(values)}; stored {engines[age].size() / 1e6:.0f} MB")


def large_file(scratch: Path, store: str | None) -> None:
    (tree := scratch / "large").mkdir()
    with open(tree / "file", "wb") as file:
        for _ in range(5000):
            file.write(os.urandom(10**6))
    engine = Ours(scratch / "large-area", tree, store)
    seconds = timed(engine.snapshot), timed(engine.restore, scratch / "large-restored")
    same_files(tree, scratch / "large-restored")
    status = Path("/proc/self/status")  # unlike ru_maxrss, it starts anew at exec
    peak_kib = int(status.read_text().split("VmHWM:")[1].split()[0])
    print(f"A 5 GB file: snapshot {seconds[0]:.1f} s, restore {seconds[1]:.1f} s, peak {peak_kib * 1024 / 1e6:.0f} MB")


@contextmanager
def stores(scratch: Path, on_s3: bool) -> Iterator[Callable[[], str | None]]:
    if not on_s3:
        yield lambda: None
        return
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support import programs

    (scratch / "s3").mkdir()
    with programs.seaweedfs(scratch / "s3") as server:
        os.environ.update(server.environment)
        for _ in range(8):  # a new server stalls once, while it makes its volumes
            locations.open_store(server.new_store()).put("warm-up", os.urandom(2**24))
        yield server.new_store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a real tree, such as a CPython install; it is copied")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--s3", action="store_true", help="on a local SeaweedFS, in place of a folder")
    parser.add_argument("--only", choices=["old-age", "large-file"], help="measure this, with no peers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, stores(scratch := Path(folder).resolve(), options.s3) as new_store:
        if options.only == "large-file":
            return large_file(scratch, new_store())
        copy_tree(options.tree, scratch / "tree", options.copies)
        if options.only == "old-age":
            return old_age(scratch, scratch / "tree", new_store, options.repeats)
        return compare(scratch, scratch / "tree", new_store, options.repeats)


if __name__ == "__main__":
    main()
