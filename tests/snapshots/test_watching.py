"""With a watch, a snapshot looks only at what changed, and still agrees with an independent walk."""

import mmap
import os
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from deadreckon import Call, tool
from deadreckon.errors import StoreError
from deadreckon.snapshots import cache, looking, open_files, scan, tree
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.watching import LARGE_TREE_ENTRIES, Watch
from support.bench import simulated
from support.engine import Engine, let_file_times_age
from support.scripts import DONE, use
from support.trees import names_by_inode, walk

QUEUE = Path("/proc/sys/fs/inotify/max_queued_events")
EXCLUSIONS = Exclusions(("x",))
JOB = """
import mmap, sys
with open(sys.argv[1], "r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
for line in sys.stdin:
    mapped[0] = int(line)
    print(flush=True)
"""


class Watched(Engine):
    def __init__(self, root, monkeypatch, most_watches=None):
        super().__init__(root)
        self.watch, self.walks, self.outside = Watch(0, most_watches), 0, root / "outside"
        self.outside.mkdir()
        (self.folder / "seed").write_text("seed")
        # Else a file that was just written would be read again whatever the watch says.
        monkeypatch.setattr(cache, "TICK_NS", -(10**9))
        for name in ("at", "walk"):
            monkeypatch.setattr(looking.Look, name, self._counted(getattr(looking.Look, name)))
        self.take()
        if not self.watch.has_begun and most_watches is None:
            pytest.skip("this disk cannot be watched")

    def _counted(self, method):
        def counted(look, *arguments, **named):
            self.walks += method.__name__ == "walk"
            return method(look, *arguments, **named)

        return counted

    def take(self, exclusions=EXCLUSIONS, progress=None):
        snapshot = super().take(exclusions, progress)
        # With no margin, the next write must come in a later tick of the clock that file times have.
        (tick := self.root / "tick").touch()
        began = tick.stat().st_ctime_ns
        while tick.stat().st_ctime_ns == began:
            tick.touch()
        return snapshot

    def settle(self):
        """Until nothing is left over from the last walk, and no file is looked at because it was just opened."""
        self.take()
        self.watch.doubt()
        for _ in range(3):
            self.take()
        self.walks = 0

    def check(self):
        snapshot = self.take()
        copy = self.copy(snapshot.id)
        assert walk(copy) == walk(self.folder, ignore=("x",))
        assert names_by_inode(copy) == names_by_inode(self.folder, ignore=("x",))
        shutil.rmtree(copy)
        if queues := self.watch._queues:  # or our own walk, which opens every file, would have each looked at
            _ = [*queues._opens.events(), *queues._changes.events()]
        return snapshot


@pytest.fixture
def watched(tmp_path, monkeypatch):
    made = Watched(tmp_path, monkeypatch)
    yield made
    made.watch.close()


def test_files_that_are_written_replaced_and_removed_need_no_walk(watched):
    (deep := watched.folder / "a/b").mkdir(parents=True)
    (deep / "old").write_text("old")
    watched.settle()
    for command in (
        "echo new > new",
        "echo more >> old",
        "sed -i s/old/older/ old",
        "chmod 600 new",
        "ln -s old link",
        "mkdir x; touch x/left-out",
        "mv new ../moved",
        "rm old",
        "cat ../moved",
    ):
        subprocess.run(command, shell=True, cwd=deep, check=True, stdout=subprocess.DEVNULL)
        snapshot = watched.check()
        assert watched.walks == 0, command
    assert snapshot.id == scan.take(watched.repository, watched.folder, StatCache(), EXCLUSIONS, Progress()).id


@pytest.mark.parametrize(
    "command",
    [
        "ln seed b; echo more >> b",
        "ln seed b; echo more >> b; rm b",
        "ln seed b; echo more >> b; echo other > c; mv c b",
        "ln seed b; echo more >> b; mv b ../outside",
        "mkdir d; ln seed d/b; echo more >> d/b; rm d/b",
    ],
)
def test_a_write_through_a_new_link_is_seen_in_the_file_that_it_led_to(watched, command):
    watched.settle()
    subprocess.run(command, shell=True, cwd=watched.folder, check=True)
    watched.check()


@pytest.mark.parametrize("most_watches", [None, 4], ids=["by its watch", "by a stat"])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_write_through_an_earlier_link_from_outside_is_seen(tmp_path, monkeypatch, most_watches, is_mapped):
    watched = Watched(tmp_path, monkeypatch, most_watches)
    (cached := watched.outside / "cached").write_text("as installed")
    (watched.folder / "venv").mkdir()
    os.link(cached, watched.folder / "venv/module")
    watched.settle()
    with closing(watched.watch), open(cached, "r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as mapped:
        (mapped if is_mapped else file).write(b"changed")
        watched.check()
        assert watched.watch.has_begun


@pytest.mark.parametrize("act", [os.utime, Path.read_bytes], ids=["of changes", "of opens"])
def test_what_comes_after_an_overflow_is_seen(watched, act):
    (watched.folder / "quiet").mkdir()
    (watched.folder / "other").mkdir()
    (watched.folder / "quiet/mapped").write_text("before")
    watched.settle()
    flood(watched.folder, act)
    with open(watched.folder / "quiet/mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        watched.check() if act is Path.read_bytes else (watched.folder / "other/new").symlink_to("a")
        mapped.write(b"after")
        watched.check()


def flood(folder, act):
    """More events than a queue holds. Linux drops one only if it equals the last."""
    for path in (paths := [folder / "flooded", folder / "flooded too"]):
        path.write_text("a")
    for path in paths * (int(QUEUE.read_text()) // 2 + 1):
        act(path)


def test_a_link_made_from_outside_is_seen_by_the_next_walk(watched):
    watched.settle()
    os.link(watched.folder / "seed", watched.outside / "link")
    (watched.outside / "link").write_text("changed")
    watched.watch.doubt()
    watched.check()


@simulated
async def test_a_task_has_a_watch_while_it_works_and_a_walk_before_it_rests(bench, monkeypatch):
    for n in range(LARGE_TREE_ENTRIES + 1):
        (bench.workspace / str(n)).touch()
    for n in range(2):
        (bench.workspace / f"folder-{n}").mkdir()
        (bench.workspace / f"folder-{n}/file").write_text("old")
    # A file that is fresh, or has the number of an inode that any process holds, gets a stat, which would see the link.
    let_file_times_age()
    monkeypatch.setattr(open_files, "inodes", set)
    walks, real = [], looking.Look.walk
    monkeypatch.setattr(looking.Look, "walk", lambda *given, **named: walks.append(1) or real(*given, **named))

    @tool(effect="workspace")
    def edit(call: Call, path: str):
        (call.workspace / path).write_text("new")
        return len(walks)

    @tool(effect="workspace")
    def from_outside(call: Call):
        os.link(call.workspace / "folder-1/file", bench.root / "link")
        (bench.root / "link").write_text("from outside")

    script = [
        use("edit", path="7"),
        use("edit", path="folder-0/file"),
        use("from_outside"),
        use("edit", path="8"),
        DONE,
    ]
    assert await bench.run(script, edit, from_outside, workspace=True) == "completed"

    assert len({bench.task.ledger.operations[op].receipt.value for op in ("op-1", "op-2", "op-4")}) == 1
    assert walk(await bench.export(bench.task.files.snapshot)) == walk(bench.workspace)


def test_a_change_is_not_forgotten_by_a_scan_that_fails(watched):
    watched.settle()
    (watched.folder / "seed").write_text("changed")
    watched.store.full = True
    with pytest.raises(StoreError):
        watched.take()
    watched.store.full = False
    watched.check()


def test_a_folder_that_is_put_in_the_roots_place_is_not_taken_for_it(watched):
    watched.settle()
    watched.folder.rename(watched.root / "old")
    watched.folder.mkdir()
    (watched.folder / "other").write_text("other")
    watched.check()


def test_one_byte_in_a_large_folder_stores_one_part_of_it(watched):
    for n in range(4 * cache.NAMES_A_PART - 2):
        (watched.folder / f"file-{n}").touch()
    whole = watched.take()
    watched.settle()
    (watched.folder / "file-7").write_text("x")
    changed = watched.take()

    assert changed.added_bytes < whole.added_bytes / 3
    roots = [tree.load_manifest(watched.repository, each.id).root for each in (whole, changed)]
    assert [each.path for each in tree.differences(watched.repository, *roots)] == [b"", b"file-7"]
    (watched.folder / "one-more").touch()
    watched.take()
    assert watched.walks == 0
    (watched.folder / "past-the-limit").touch()
    assert len(tree.load_manifest(watched.repository, watched.check().id).root.content) == 8


class Editor:
    """Changes a tree in all the ways that it can, from inside and from outside."""

    def __init__(self, watched, random, stack):
        self.watched, self.random, self.stack, self.writers = watched, random, stack, []
        for n in range(3):
            (watched.outside / str(n)).write_text("from a package cache")

    def name(self):
        folders = [path for path in self.watched.folder.glob("**/") if "x" not in path.parts[-3:]]
        return self.random.choice(sorted(folders)) / self.random.choice("abcdefx")

    def file(self):
        found = (path for path in self.watched.folder.rglob("*") if path.is_file() and not path.is_symlink())
        return self.random.choice(sorted(found) or [self.watched.folder / "seed"])

    def text(self):
        return self.random.randbytes(10).hex()

    def write(self):
        self.name().write_text(self.text())

    def replace(self):
        (new := self.name()).write_text(self.text())
        new.rename(self.file())

    def remove(self):
        self.file().unlink()

    def chmod(self):
        self.random.choice([self.file(), self.file().parent]).chmod(0o700 + self.random.randrange(64))

    def symlink(self):
        self.name().symlink_to("no/where")

    def mkdir(self):
        self.name().mkdir()

    def rename(self):
        self.name().rename(self.name())

    def rmtree(self):
        shutil.rmtree(self.name())

    def move_out(self):
        self.name().rename(self.watched.outside / self.text())

    def move_in(self):
        if others := sorted(self.watched.outside.glob("???*")):
            self.random.choice(others).rename(self.name())

    def link(self):
        if (source := self.file()).name != "x" and (name := self.name()).name != "x":
            os.link(source, name)

    def install(self):
        os.link(self.watched.outside / str(self.random.randrange(3)), self.name())

    def write_outside(self):
        with open(self.watched.outside / str(self.random.randrange(3)), "r+") as file:
            file.write(self.text())

    def map(self):
        with open(self.random.choice([self.file(), self.watched.outside / "0"]), "r+b") as file:
            mapped = self.stack.enter_context(mmap.mmap(file.fileno(), 0))
        self.writers.append(lambda byte: mapped.__setitem__(0, byte))

    def job(self):
        command = [sys.executable, "-I", "-S", "-c", JOB, self.file()]
        if command[-1].exists():
            job = self.stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

            def write(byte):
                os.write(job.stdin.fileno(), b"%d\n" % byte)
                assert job.stdout.readline()

            self.writers.append(write)
            write(48)

    def write_mapped(self):
        if self.writers:
            self.random.choice(self.writers)(self.random.randrange(48, 123))

    def flood(self):
        flood(self.watched.folder, self.random.choice([os.utime, Path.read_bytes]))

    def act(self):
        often = [self.write, self.replace, self.write_outside, self.write_mapped, self.write_mapped]
        rarely = [self.remove, self.chmod, self.symlink, self.mkdir, self.mkdir, self.rename, self.rmtree]
        rarely += [self.move_out, self.move_in, self.link, self.install, self.install, self.map, self.map]
        choices = [*often * 8, *rarely * 2, self.job, self.flood]
        with suppress(FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError):
            try:
                self.random.choice(choices)()
            except OSError as error:
                if error.errno not in (22, 39):  # a folder moved into itself, or onto one that is not empty
                    raise


SEEDS = [pytest.param(seed, marks=pytest.mark.slow if seed < 6 else pytest.mark.matrix) for seed in range(200)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_changes_agree_with_a_walk(tmp_path, monkeypatch, seed):
    """With enough watches, with too few for the linked files, and with too few for the folders."""
    monkeypatch.setattr(cache, "NAMES_A_PART", (2, 512)[seed // 4 % 2])
    watched, chance = Watched(tmp_path, monkeypatch, (None, None, 9, 3)[seed % 4]), random.Random(seed)
    with ExitStack() as stack:
        stack.callback(watched.watch.close)
        editor = Editor(watched, chance, stack)
        for _ in range(40):
            for _ in range(chance.randrange(1, 4)):
                editor.act()
            watched.check()
    assert seed > 1 or watched.walks < 36, "it has shown little if the watch was never believed"
