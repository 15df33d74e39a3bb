"""A backup of the log and the keys, and its restore."""

import gzip
import stat

import pytest

from support.rig import ledger
from support.scripts import DONE, call, turn, use, write
from support.trees import contents, wipe


@pytest.fixture
def backup(rig):
    rig.env["DEADRECKON_STORE"] = str(rig.root / "store")
    return rig.root / "backup"


def move_house(rig):
    rig.kill_everything()
    rig.env["DEADRECKON_HOME"] = str(rig.root / "new-home")


@pytest.mark.slow
def test_a_live_task_comes_back_held_and_repeats_nothing_that_it_did_after_the_backup(rig, service, backup):
    rig.cli(*rig.task([write("a", "1"), DONE], id="done"))
    calls = turn(call("keyed", text="k"), call("bare", text="b"), call("write_file", path="b", content="2"))
    run = rig.task([calls, DONE])
    rig.crash("after:model_replied:1", *run)
    rig.cli("backup", "create", backup)
    rig.cli(*run)
    packs = sorted((rig.root / "store").rglob("*"))
    move_house(rig)
    wipe(rig.workspace)

    assert rig.cli("backup", "restore", backup, "--json").json["held"] == ["t"]

    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert "deadreckon release t" in rig.cli(*run, status=3).err
    assert "suspended" in rig.cli("gc", "t", "--keep-last", 0, "--keep-days", 0, "--grace", 0).err
    assert (sorted((rig.root / "store").rglob("*")), len(service.requests)) == (packs, 2)
    released = rig.cli("release", "t", "--note", "checked", "--resume", "--json", status=3).json
    assert [state for _, state, _ in ledger(released)] == ["confirmed", "unknown", "intended"]
    rig.cli("resolve", "t", "op-2", "--as", "happened", "--note", "it is there", "--resume")
    assert (service.texts(), contents(rig.workspace)) == (["k", "b"], {"a": "1", "b": "2"})
    assert rig.show("done")["status"] == "completed"


@pytest.mark.slow
def test_a_restore_that_was_cut_off_keeps_everyone_away_and_can_be_run_again(rig, service, backup):
    rig.crash("after:operation_confirmed:2", *rig.task([use("keyed", text="a"), use("keyed", text="b"), DONE]))
    rig.cli("backup", "create", backup)
    events = rig.events()
    move_house(rig)

    rig.crash("after:attempt_started:1", "backup", "restore", backup)

    assert "run `deadreckon backup restore` again" in rig.cli("resume", "t", status=1).err
    rig.kill_everything()
    rig.cli("backup", "restore", backup)
    restored = rig.events()
    assert (restored[:-1], restored[-1]["type"]) == (events[: len(restored) - 1], "task_held")
    assert [event["type"] for event in restored].count("operation_confirmed") == 2


@pytest.mark.slow
def test_a_restore_takes_only_a_whole_file_and_only_an_empty_server(rig, backup):
    rig.cli(*rig.task([DONE], tools=None))
    rig.cli("backup", "create", backup)
    assert "Name a new file" in rig.cli("backup", "create", backup, status=1).err
    assert "has events already" in rig.cli("backup", "restore", backup, status=1).err
    move_house(rig)
    whole = backup.read_bytes()

    for harmed in (whole[:-30], gzip.compress(gzip.decompress(whole).replace(b"do it", b"do IT")), b"text"):
        backup.write_bytes(harmed)
        assert "not a whole backup" in rig.cli("backup", "restore", backup, status=1).err

    assert rig.cli("list", "--json").json == []
