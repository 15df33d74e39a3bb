"""The workspace cases. Under root, each runs a second time as a user who is not."""

import errno
import io
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import pytest

from deadreckon.errors import WorkspaceError
from deadreckon.snapshots import archive, tree
from deadreckon.snapshots.cache import StatCache
from deadreckon.snapshots.exclusions import Exclusions
from deadreckon.snapshots.progress import Progress
from deadreckon.snapshots.restore import restore
from support.engine import Engine
from support.trees import git, walk

NOBODY = 65534


def as_each_user(case):
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    @pytest.mark.parametrize("user", ["this user", "nobody"] if os.geteuid() == 0 else ["this user"])
    def test(user):
        root = Path(tempfile.mkdtemp()).resolve()
        try:
            if user == "nobody":
                os.chown(root, NOBODY, NOBODY)
            if (child := os.fork()) == 0:
                run_as(user, root)
            failed = os.waitpid(child, 0)[1]
            assert not failed, (root / "failure").read_text()
        finally:
            subprocess.run(f"chmod -R u+rwx {root}; rm -rf {root}", shell=True, check=True)

    def run_as(user, root):
        try:
            os.chdir(root)
            os.environ["HOME"] = str(root)
            if user == "nobody":
                os.setgroups([])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
            case(Engine(root))
            os._exit(0)
        except BaseException:
            (root / "failure").write_text(traceback.format_exc())
        finally:
            os._exit(1)

    return test


def odd_tree(folder):
    root = os.fsencode(folder)
    for name in (b"\xff\xfe", b"new\nline", "é".encode(), "e\u0301".encode(), b"n" * 255, b"run"):
        with open(root + b"/" + name, "wb") as file:
            file.write(name)
        os.symlink(name, root + b"/l" + name[:200])
    (folder / "empty").mkdir(0o700)
    (folder / "run").chmod(0o755)
    os.utime(folder / "run", ns=(1, 1_234_567_890_123_456_789))
    os.link(folder / "run", folder / "second name")
    with open(folder / "sparse", "wb") as file:
        file.seek(2**23)
        file.write(b"middle")
        file.truncate(2**24)


@as_each_user
def test_w1_w2_names_links_modes_times_holes_and_attributes(engine):
    odd_tree(engine.folder)
    for name in ("run", "empty"):
        os.setxattr(engine.folder / name, "user.note", b"\xff" + name.encode())
    (engine.folder / "run").chmod(0o555)

    copy = engine.copy(engine.take().id)

    assert walk(copy) == walk(engine.folder)
    assert (copy / "run").samefile(copy / "second name")
    assert (copy / "sparse").stat().st_blocks <= (engine.folder / "sparse").stat().st_blocks + 64
    assert [os.getxattr(copy / name, "user.note") for name in ("run", "empty")] == [b"\xffrun", b"\xffempty"]


def test_w2_an_attribute_that_cannot_be_set_is_listed(tmp_path, monkeypatch):
    engine = Engine(tmp_path)
    (engine.folder / "f").write_text("x")
    os.setxattr(engine.folder / "f", "user.note", b"x")
    manifest = tree.load_manifest(engine.repository, engine.take().id)

    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "not supported")

    monkeypatch.setattr(os, "setxattr", unsupported)
    dropped = restore(engine.repository, tmp_path / "copy", manifest, None, StatCache(), Exclusions(), Progress())
    assert dropped == ["the attribute user.note of f"]


def test_a_tar_file_opens_with_tar(tmp_path):
    engine, output = Engine(tmp_path), io.BytesIO()
    odd_tree(engine.folder)
    (engine.folder / "empty.d").mkdir()
    (engine.folder / "empty/inner").write_text("x")
    archive.write_tar(engine.repository, tree.load_manifest(engine.repository, engine.take().id), output, Progress())

    (tmp_path / "x").mkdir()
    subprocess.run(["tar", "xpf", "-", "-C", tmp_path / "x"], input=output.getvalue(), check=True)

    assert walk(tmp_path / "x") == walk(engine.folder)
    assert (tmp_path / "x/run").samefile(tmp_path / "x/second name")


class Killing(Progress):
    def advance(self, size=0):
        super().advance(size)
        if self.done_bytes > 30:
            os.kill(os.getpid(), 9)


@as_each_user
def test_w3_read_only_folders_and_a_kill_in_the_middle(engine):
    (locked := engine.folder / "a/locked").mkdir(parents=True)
    for i in range(9):
        (locked / str(i)).write_text(f"contents {i}")
        (locked / str(i)).chmod(0o444)
    locked.chmod(0o555)
    snapshot, expected = engine.take(), walk(engine.folder)
    (engine.folder / "a").rename(engine.folder / "b")
    if (child := os.fork()) == 0:
        engine.go_back(snapshot, progress=Killing())
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 9
    assert 0 < len(os.listdir(locked)) < 9

    engine.go_back(snapshot)

    assert walk(engine.folder) == expected


@as_each_user
def test_w4_special_and_unreadable_files_are_listed(engine):
    os.mkfifo(engine.folder / "fifo")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("tree/socket")
    (engine.folder / "x.sock").write_text("a plain file")
    (engine.folder / "locked").touch(0o000)

    snapshot = engine.take()

    unreadable = ["locked (not readable)"] if os.geteuid() else []
    assert list(snapshot.skipped) == ["fifo (a FIFO)", *unreadable, "socket (a socket)"]
    assert (engine.copy(snapshot.id) / "x.sock").read_text() == "a plain file"


@as_each_user
def test_w5_a_repository(engine):
    git(engine.folder, "init", "-q")
    for step in (["commit", "-qm", "one"], ["stash", "-q"], ["status"]):
        (engine.folder / "f").write_text(step[0])
        git(engine.folder, "add", "f")
        git(engine.folder, *step)

    copy = engine.copy(engine.take().id)

    assert [git(copy, *view) for view in (["status", "-s"], ["stash", "show", "--name-only"])] == ["M  f\n", "f\n"]
    git(copy, "fsck", "--strict")


@as_each_user
def test_w6_a_restore_touches_only_what_differs_and_what_it_replaces_is_saved(engine):
    for name in ("same", "edited"):
        (engine.folder / name).write_text(name)
    snapshot, untouched = engine.take(Exclusions(("__pycache__",))), (engine.folder / "same").stat()
    (engine.folder / "__pycache__").mkdir()
    for name in ("edited", "ignored", "__pycache__/a"):
        (engine.folder / name).write_text("newer")
    saved, newer = engine.take(), walk(engine.folder)

    engine.go_back(snapshot)

    now = (engine.folder / "same").stat()
    assert (sorted(os.listdir(engine.folder)), now.st_ino, now.st_ctime_ns) == (
        ["edited", "same"],
        untouched.st_ino,
        untouched.st_ctime_ns,
    )
    assert walk(engine.copy(saved.id)) == newer
    if os.geteuid():  # what no snapshot can hold is not removed
        (engine.folder / "new").mkdir()
        (engine.folder / "new/unreadable").touch(0o000)
        with pytest.raises(WorkspaceError, match="No snapshot holds"):
            engine.go_back(snapshot)


@as_each_user
def test_w7_nothing_is_read_or_written_through_a_link(engine):
    (outside := engine.root / "outside").mkdir()
    (outside / "f").write_text("theirs")
    (engine.folder / "d").mkdir()
    (engine.folder / "d/f").write_text("ours")
    for name, target in (("dangling", "nowhere"), ("loop", "loop"), ("out", outside)):
        (engine.folder / name).symlink_to(target)
    snapshot, expected, theirs = engine.take(), walk(engine.folder), walk(outside)
    shutil.rmtree(engine.folder / "d")
    (engine.folder / "d").symlink_to(outside)

    engine.go_back(snapshot)

    assert (walk(engine.folder), walk(outside), snapshot.size) == (expected, theirs, 4)


def test_w7_a_venv_runs_at_the_same_path(tmp_path):
    engine = Engine(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", engine.folder / "v"], check=True)
    snapshot = engine.take()
    shutil.rmtree(engine.folder)
    engine.copy(snapshot.id).rename(engine.folder)

    prefix = subprocess.check_output([engine.folder / "v/bin/python", "-c", "import sys; print(sys.prefix)"], text=True)
    assert prefix == f"{engine.folder}/v\n"


@as_each_user
def test_w8_what_changes_during_a_snapshot_is_marked(engine):
    with closing(sqlite3.connect(engine.folder / "db", isolation_level=None)) as database:
        database.execute("CREATE TABLE t (x)")
        (engine.folder / "victim").write_text("x")

        class Meddling(Progress):
            def advance(self, size=0):
                if size:  # just after the database was read
                    database.execute("INSERT INTO t VALUES (1)")
                    (engine.folder / "victim").unlink(missing_ok=True)

        assert engine.take(progress=Meddling()).unstable == ("db", "victim")
    calm = engine.take()

    with closing(sqlite3.connect(engine.copy(calm.id) / "db")) as copy:
        assert (calm.unstable, copy.execute("SELECT count(*) FROM t").fetchone()) == ((), (1,))


@as_each_user
def test_w12_deep_folders_come_back_and_a_path_past_the_limit_is_named(engine):
    for name, levels in (("d", 1200), ("n" * 250, 18)):
        os.chdir(engine.folder)
        for _ in range(levels):
            os.mkdir(name)
            os.chdir(name)
        Path("leaf").write_text(name)

    snapshot = engine.take()

    (skipped,) = snapshot.skipped
    assert "past the limit of 4095 bytes" in skipped
    assert (engine.copy(snapshot.id) / ("d/" * 1200) / "leaf").read_text() == "d"
