"""No copy leads back to its original: not one made by `--from`, by a fork, or by `restore --to`."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from support.bench import simulated
from support.scripts import DONE, shell
from support.trees import git, walk

LOCAL = ("-c", "protocol.file.allow=always")


def repository(folder):
    folder.mkdir(parents=True)
    git(folder, "init", "-q", "-b", "main")
    (folder / "f").write_text(folder.name)
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "first")
    return folder


def linked_worktree(area):
    git(repository(area / "main"), "worktree", "add", "-q", "-b", "side", area / "tree")
    return area / "tree"


def linked_worktree_with_a_submodule(area):
    git(tree := linked_worktree(area), *LOCAL, "submodule", "add", "-q", repository(area / "library"), "sub")
    return tree


def main_of_a_worktree(area):
    linked_worktree(area)
    git(area / "main", "worktree", "add", "-q", "-b", "inner", area / "main/sub")
    return area / "main"


def submodule(area):
    git(repository(area / "main"), *LOCAL, "submodule", "add", "-q", repository(area / "library"), "sub")
    return area / "main/sub"


def separate_git_folder(area):
    git(repository(area / "tree"), "init", "-q", "--separate-git-dir", area / "elsewhere")
    return area / "tree"


def linked_git_folder(area):
    (repository(area / "tree") / ".git").rename(area / "elsewhere")
    (area / "tree/.git").symlink_to("../elsewhere")
    return area / "tree"


def named_work_tree(area):
    git(repository(area / "tree"), "config", "core.worktree", area / "tree")
    return area / "tree"


def borrowed_objects(area):
    git(area, "clone", "-q", "--shared", repository(area / "main"), "tree")
    return area / "tree"


LAYOUTS = [
    linked_worktree,
    linked_worktree_with_a_submodule,
    main_of_a_worktree,
    submodule,
    separate_git_folder,
    linked_git_folder,
    named_work_tree,
    borrowed_objects,
]


def assert_apart(copy, tree, area):
    status = git(tree, "status", "-sb")
    before = walk(area)
    assert git(copy, "status", "-sb") == status
    for folder in [each for each in (copy / "sub", copy) if each.exists()]:
        (folder / "f").write_text("the copy's")
        git(folder, "commit", "-qam", "in the copy")
    assert str(area) not in git(copy, "worktree", "list")
    assert walk(area) == before
    shutil.rmtree(area)
    git(copy, "fsck", "--strict")
    assert git(copy, "log", "--format=%s").split("\n") == ["in the copy", "first", ""]


@pytest.mark.parametrize("layout", LAYOUTS)
@simulated
async def test_git_in_a_copied_source_leaves_the_original_alone(bench, layout):
    tree = layout(area := bench.root / "area")

    assert await bench.run([DONE], source=str(tree)) == "completed"

    assert_apart(bench.root / "home/workspaces/t", tree, area)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fork", "restore"])
def test_a_fork_and_a_restore_elsewhere_leave_the_original_alone(rig, how):
    tree, copy = linked_worktree(area := rig.root / "area"), rig.root / "copy"
    (tree / "link").symlink_to(tree / "f")
    rig.cli(*rig.task([shell("true"), DONE], "--workspace", tree, tools=None, workspace=False))

    rig.cli(how, "t", *(["--id", "u", "--workspace", copy] if how == "fork" else ["--to", copy]))

    assert (copy / "link").resolve() == copy / "f"
    assert_apart(copy, tree, area)


def test_git_in_a_copy_finds_no_repository_that_the_home_lies_in(rig):
    git(rig.root, "init", "-q")
    (source := rig.root / "source").mkdir()
    (source / "f").write_text("text")

    rig.cli(*rig.task([shell("git add f"), DONE], "--from", source, tools=None, workspace=False))

    assert git(rig.root, "ls-files") == ""
    assert "not a git repository" in rig.cli("result", "t", "op-1").out


@pytest.mark.parametrize("home", ["home", "my home"])
@simulated
async def test_links_and_a_venv_lead_into_the_copy(bench, home):
    (source := bench.root / "source").mkdir()
    (source / "ours.py").write_text("")
    venv.create(source / ".venv", symlinks=True)
    (next(source.glob(".venv/lib/*/site-packages")) / "editable.pth").write_text(f"{source}\n")
    (script := source / ".venv/bin/where").write_text(
        f"#!{source}/.venv/bin/python\nimport sys, ours\nprint(sys.prefix)\nprint(ours.__file__)\n"
    )
    script.chmod(0o755)
    (bench.root / "alias").symlink_to(source)
    links = {"a": source / "ours.py", "b": "../source/ours.py", "c": bench.root / "alias/ours.py", "d": "ours.py"}
    for name, target in (links | {"outside": sys.executable}).items():
        (source / name).symlink_to(target)
    (source / "notes").write_text(str(source))

    await bench.submit([DONE], source=str(source))
    await bench.start_worker(home)
    assert await bench.rest() == "completed"

    copy = bench.root / home / "workspaces/t"
    assert {(copy / name).resolve() for name in links} == {copy / "ours.py"}
    assert (os.readlink(copy / "outside"), (copy / "notes").read_text()) == (sys.executable, str(source))
    printed = subprocess.run([copy / ".venv/bin/where"], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [str(copy / ".venv"), str(copy / "ours.py")]


@simulated
async def test_a_pool_copies_no_repository_that_its_source_merely_names(bench):
    (source := bench.root / "source").mkdir()
    (source / ".git").write_text(f"gitdir: {repository(bench.root / 'private')}/.git\n")
    await bench.submit([DONE], source=str(source), pool="p")
    await bench.join_pool("host")

    assert await bench.rest() == "completed"
    assert git(bench.root / "host/workspaces/t", "log", check=False) == ""
