"""Two deployments in one store, and two ids that differ only in case."""

import shutil
from collections import Counter

import pytest

from support.rig import Rig
from support.scripts import DONE, shell, use, write
from support.trees import contents

pytestmark = pytest.mark.slow

EVERYTHING = ("--keep-last", 1, "--keep-days", 0, "--grace", 0, "--scrub")


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other").mkdir()
    made = Rig(tmp_path / "other")
    yield made
    made.close()


def run(rig, text, task="t"):
    script = [write("f", "first"), write("f", text), shell(f"printf {text}%50000s"), DONE]
    rig.cli(*rig.task(script, "--from", rig.workspace, id=task, tools=None, workspace=False))


def is_whole(rig, text, task="t"):
    shutil.rmtree(target := rig.root / "restored", ignore_errors=True)
    rig.cli("restore", task, "--to", target)
    return contents(target) == {"f": text} and rig.cli("result", task, "op-3").out.startswith(text)


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.matrix)])
def objects(request, rig, other):
    """Gives both homes one store. Returns what lists its objects, every version of them."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        env = s3.environment | {"DEADRECKON_STORE": s3.new_store()}
    else:
        env = {"DEADRECKON_STORE": str(rig.root / "store")}
    rig.env |= env
    other.env |= env
    if request.param == "s3":
        return lambda: set(s3.versions(env["DEADRECKON_STORE"]))
    return lambda: {path for path in (rig.root / "store").rglob("*") if path.is_file()}


def test_a_deployment_removes_all_of_its_own_and_nothing_else(rig, other, objects):
    run(other, "theirs")
    theirs = objects()
    run(rig, "ours")

    rig.cli("erase", "t", "--note", "why")

    assert objects() == theirs
    assert is_whole(other, "theirs")


def test_a_clean_up_takes_anothers_objects_for_neither_garbage_nor_damage(rig, other, objects):
    run(other, "theirs")
    theirs = objects()
    run(rig, "ours")

    rig.cli("gc", *EVERYTHING)
    rig.cli("doctor")

    assert objects() > theirs
    assert is_whole(rig, "ours")


def test_a_copied_home_leaves_the_originals_store_alone(rig, other, objects):
    run(rig, "ours")
    rig.kill_everything()
    shutil.copytree(rig.home, other.home)
    before = objects()

    assert "this home is a copy" in other.cli("gc", *EVERYTHING, status=1).err
    assert is_whole(other, "ours")
    other.cli("erase", "t", "--note", "why")

    assert objects() == before
    assert is_whole(rig, "ours")


def test_an_erasure_during_an_outage_of_the_store_is_finished_later(rig):
    run(rig, "ours")
    # A file in the folder's place fails the listing.
    (blobs := rig.home / "store/tasks/t/blobs").rename(aside := rig.root / "blobs")
    blobs.touch()
    assert "erase it again" in rig.cli("erase", "t", "--note", "why", status=1).err
    assert [event["type"] for event in rig.events()] == ["task_erased"]
    blobs.unlink()
    aside.rename(blobs)

    rig.cli("erase", "t", "--note", "why")

    assert [path for path in rig.home.glob("[sk]*/[tb]as*/**/*") if path.is_file()] == []


def test_ids_that_differ_in_case_share_no_file(rig):
    for task in ("Fix-1", "fix-1"):
        run(rig, task, task)
        script = rig.script([DONE] * 4 + [use("start_job", command="true"), DONE])
        rig.cli("send", task, "more")
        rig.cli("resume", task, "--model", script)

    paths = Counter(str(path).lower() for path in rig.home.rglob("*"))
    assert [path for path, count in paths.items() if count > 1] == []
    rig.cli("rotate-key")
    rig.cli("backup", "create", rig.root / "backup")
    new = {"DEADRECKON_HOME": str(rig.root / "new"), "DEADRECKON_STORE": str(rig.home / "store")}
    rig.cli("backup", "restore", rig.root / "backup", env=new)
    assert rig.cli("result", "Fix-1", "op-3", env=new).out.startswith("Fix-1")
    rig.cli("stop", "Fix-1", "--all")
    rig.cli("erase", "Fix-1", "--note", "why")
    assert [path for path in rig.home.glob("**/Fix-1*") if path.is_file() or "store" not in path.parts] == []
    assert is_whole(rig, "fix-1", "fix-1")


def test_files_that_are_named_by_a_bare_id_with_capitals_still_open(rig):
    run(rig, "ours", "Fix-1")
    rig.kill_everything()
    for folder in ("keys/tasks", "store/tasks", "workspaces"):
        (path,) = (rig.home / folder).iterdir()
        path.rename(path.with_name("Fix-1"))

    run(rig, "twin", "fix-1")

    assert is_whole(rig, "ours", "Fix-1")
    rig.cli("erase", "Fix-1", "--note", "why")
    assert [path for path in rig.home.rglob("*") if "Fix-1" in str(path) and path.is_file()] == []
    assert is_whole(rig, "twin", "fix-1")
