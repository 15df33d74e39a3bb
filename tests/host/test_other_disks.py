"""Disks and systems that differ from ext4 on Linux."""

import errno
import os
import unicodedata

import pytest

from support.bench import simulated
from support.engine import Engine
from support.scripts import DONE, use, write
from support.trees import contents

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "é.txt") for form in ("NFC", "NFD"))


def fold_names(monkeypatch):
    """As APFS does: a name finds the entry that differs from it only in case or Unicode form."""
    real = {name: getattr(os, name) for name in ("open", "stat", "lstat", "mkdir", "unlink", "rmdir", "access")}
    replace, symlink = os.replace, os.symlink

    def key(name):
        return unicodedata.normalize("NFD", name).casefold()

    def listed(path, folder):
        if isinstance(path, int):
            return path
        *parts, found = *os.fsdecode(path).split("/"), []
        for part in parts:
            try:
                descriptor = real["open"]("/".join([*found, "."]), os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
                names = os.listdir(descriptor)
                os.close(descriptor)
            except OSError:
                names = []
            found.append(next((name for name in names if key(name) == key(part)), part))
        return "/".join(found)

    for name, function in real.items():
        monkeypatch.setattr(os, name, lambda p, *a, f=function, **k: f(listed(p, k.get("dir_fd")), *a, **k))
    monkeypatch.setattr(os, "replace", lambda a, b, **k: replace(a, listed(b, k.get("dst_dir_fd")), **k))
    monkeypatch.setattr(os, "symlink", lambda a, b, **k: symlink(a, listed(b, k.get("dir_fd")), **k))


@pytest.mark.parametrize(("listed", "typed"), [("README.md", "readme.md"), (DECOMPOSED, COMPOSED), ("Src/a", "src/a")])
@simulated
async def test_another_spelling_of_a_file_is_the_same_entry(bench, monkeypatch, listed, typed):
    (bench.workspace / listed).parent.mkdir(exist_ok=True)
    (bench.workspace / listed).write_text("old")
    fold_names(monkeypatch)
    await bench.submit([write(typed, "a"), use("edit_file", path=typed, old="a", new="ab"), DONE], workspace=True)
    await bench.start_worker()
    bench.kill_at("before", "operation_confirmed", 2)
    await bench.death()

    assert contents(await bench.export(bench.task.files.snapshot)) == {listed: "a"}
    assert await bench.restart() == "completed"
    assert contents(bench.workspace) == {listed: "ab"}


def test_names_that_a_disk_takes_for_one_each_keep_their_bytes(tmp_path, monkeypatch):
    engine = Engine(tmp_path)
    for path in ("README.md", "readme.md", "Src/a", "src/a", "src/b", COMPOSED, DECOMPOSED):
        (engine.folder / path).parent.mkdir(exist_ok=True)
        (engine.folder / path).write_text(path)
    snapshot, expected = engine.take(), sorted(contents(engine.folder).values())
    fold_names(monkeypatch)

    assert sorted(contents(engine.copy(snapshot.id)).values()) == expected


def test_a_disk_with_no_hard_links_gets_copies(tmp_path, monkeypatch):
    engine = Engine(tmp_path)
    (engine.folder / "a").write_text("x")
    (engine.folder / "b").hardlink_to(engine.folder / "a")
    snapshot = engine.take()

    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert contents(engine.copy(snapshot.id)) == {"a": "x", "b": "x"}


@simulated
async def test_a_python_with_no_attribute_calls_edits_and_restores(bench, monkeypatch):
    for name in ("listxattr", "getxattr", "setxattr", "removexattr"):
        monkeypatch.delattr(os, name, raising=False)

    assert await bench.run([write("a", "1"), write("a", "2"), DONE], workspace=True) == "completed"
    assert contents(await bench.export(bench.task.files.snapshot)) == {"a": "2"}
