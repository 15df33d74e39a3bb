"""The snapshot engine, judged by an independent walk."""

import mmap
import os
import random
import socket
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deadreckon.errors import Damaged
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.tree import Entry, Manifest
from deadreckon.storage.repository import PackWriter
from support.engine import Engine, let_file_times_age
from support.trees import names_by_inode, walk


@pytest.fixture
def engine(tmp_path):
    return Engine(tmp_path)


def test_a_small_change_is_one_small_object_and_none_is_none(engine):
    data = random.Random(1).randbytes(24 * 2**20)
    (engine.folder / "large").write_bytes(data)
    first, objects = engine.take(), len(engine.store.objects)
    assert (engine.take().id, len(engine.store.objects)) == (first.id, objects)

    (engine.folder / "large").write_bytes(data[:1000] + b"inserted" + data[1000:])
    second = engine.take()

    assert len(engine.store.objects) == objects + 1
    assert second.added_bytes < first.added_bytes / 4
    assert walk(engine.copy(second.id)) == walk(engine.folder)


def test_the_store_holds_compressed_ciphertext_that_no_other_key_opens(engine):
    (engine.folder / "telltale-name").write_bytes(b"telltale contents " * 50_000)
    snapshot = engine.take()

    assert snapshot.added_bytes < 5000
    assert not any(b"telltale" in data for data in engine.store.objects.values())
    with pytest.raises(Damaged, match="not for this key"):
        engine.copy(snapshot.id, key=b"k" * 32)


def test_a_change_that_keeps_size_and_mtime_is_seen(engine):
    (path := engine.folder / "f").write_text("one")
    before = path.stat()
    engine.take()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert (engine.copy(engine.take().id) / "f").read_text() == "two"


@pytest.mark.skipif(sys.platform != "linux", reason="it takes a lease on the file")
def test_a_write_through_a_mapping_is_seen(engine):
    (path := engine.folder / "f").write_bytes(bytes(3))
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 3) as mapped:
        mapped[:] = b"one"
        let_file_times_age()
        engine.take()
        mapped[:] = b"two"

    assert (engine.copy(engine.take().id) / "f").read_text() == "two"


@pytest.mark.parametrize("pattern", [".env", "./.env", "/.env", "**/.env"])
def test_each_usual_spelling_of_a_pattern_excludes(engine, pattern):
    (engine.folder / ".env").write_text("x")

    assert engine.take(Exclusions((pattern,))).entries == 0


def test_the_first_snapshot_after_a_restore_reads_nothing(engine):
    (engine.folder / "f").write_text("contents")
    snapshot = engine.take()
    (engine.folder / "f").unlink()
    engine.go_back(snapshot)

    assert (engine.take().id, engine.progress.total_bytes) == (snapshot.id, 0)


def test_what_is_left_out_is_listed(engine, monkeypatch):
    for path in ("src/__pycache__/a.pyc", "logs/a.log", "src/logs/kept.log", "home/key", "ignored/kept"):
        (engine.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (engine.folder / path).write_text("x")
    (engine.folder / ".gitignore").write_text("ignored\n")
    os.mkfifo(engine.folder / "fifo")
    monkeypatch.chdir(engine.folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")

    snapshot = engine.take(Exclusions(("__pycache__", "/logs/*.log"), frozenset({b"home"})))

    files = {path for path, (_, _, content) in walk(engine.copy(snapshot.id)).items() if content}
    assert files == {b".gitignore", b"ignored/kept", b"src/logs/kept.log"}
    assert (snapshot.excluded, snapshot.skipped) == (2, ("fifo (a FIFO)", "socket (a socket)"))


def test_a_restore_leaves_our_own_folders_alone(engine):
    exclusions = Exclusions((), frozenset({b"deep/home"}))
    empty = engine.take(exclusions)
    (engine.folder / "deep/home").mkdir(parents=True)
    (engine.folder / "deep/home/key").write_text("x")
    (engine.folder / "deep/other").write_text("x")

    engine.go_back(empty, exclusions)

    assert sorted(walk(engine.folder)) == [b"deep", b"deep/home", b"deep/home/key"]


@pytest.mark.parametrize("harm", ["flip", "truncate", "remove"])
def test_a_damaged_pack_gives_an_error_and_never_a_wrong_file(engine, harm):
    (engine.folder / "f").write_bytes(random.Random(1).randbytes(10_000))
    snapshot = engine.take()
    name, pack = engine.store.objects.popitem()
    if harm != "remove":
        engine.store.objects[name] = pack[:-9] if harm == "truncate" else pack[:99] + bytes([pack[99] ^ 1]) + pack[100:]

    with pytest.raises(Damaged, match="backup"):
        engine.copy(snapshot.id)
    assert not list(engine.root.glob("copy-*/*"))


@pytest.mark.parametrize("names", [[b".."], [b"../escaped"], [b""], [b"twice", b"twice"]])
def test_no_manifest_can_write_outside_its_target(engine, names):
    writer = PackWriter(engine.repository)
    node = writer.add(msgspec.msgpack.encode([Entry(name, "file", 0o644, 0) for name in names]))
    manifest = writer.add(msgspec.msgpack.encode(Manifest(1, Entry(b"", "folder", 0o755, 0, content=(node,)), b"")))
    writer.flush()

    with pytest.raises(Damaged, match="no folder can have"):
        engine.copy(manifest.hex())
    assert os.listdir(engine.root) == ["tree"]


PATHS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
EDITS = st.sampled_from(
    ["write", "write and take", "remove", "mkdir", "symlink", "link", "chmod", "rename", "take", "back"]
)


def edit(kind, path, other, number):
    if kind in ("write", "write and take"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))
    elif kind == "remove":
        path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
    elif kind == "mkdir":
        path.mkdir(parents=True)
    elif kind == "symlink":
        path.symlink_to("no/where")
    elif kind == "link" and other.is_file():
        os.link(other, path)
    elif kind == "chmod":
        path.chmod(0o700 + number)
    elif kind == "rename":
        other.rename(path)


@pytest.mark.slow
@settings(max_examples=80)
@given(st.lists(st.tuples(EDITS, PATHS, PATHS, st.integers(0, 63)), min_size=12, max_size=40))
def test_random_edits_snapshots_and_restores_agree_with_a_walk(tmp_path_factory, steps):
    engine = Engine(tmp_path_factory.mktemp("engine"))

    def seen(folder):
        return walk(folder), names_by_inode(folder)

    history = [(engine.take(), seen(engine.folder))]
    for kind, path, other, number in steps:
        if kind == "back":
            snapshot, expected = history[number % len(history)]
            engine.go_back(snapshot)
            assert seen(engine.folder) == expected
            continue
        try:
            edit(kind, engine.folder / path, engine.folder / other, number)
        except OSError:
            continue
        if kind in ("take", "write and take"):
            history.append((engine.take(), seen(engine.folder)))
    for snapshot, expected in history[-3:]:
        assert seen(engine.copy(snapshot.id)) == expected


def test_an_old_snapshot_takes_about_as_few_reads_as_a_new_one(engine):
    for i in range(320):
        (engine.folder / f"{i % 20}").mkdir(exist_ok=True)
        (engine.folder / f"{i % 20}/{i}").write_text(str(i))
        snapshot = engine.take()
    reads, get = [], engine.store.get
    engine.store.get = lambda *arguments: reads.append(arguments) or get(*arguments)

    assert walk(engine.copy(snapshot.id)) == walk(engine.folder)
    assert (len(engine.store.objects), len(reads) < 32) == (320, True)
