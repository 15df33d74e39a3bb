"""What each release wrote opens whole. tests/frozen/ has a folder for each; only copies of it are opened."""

import hashlib
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from deadreckon.schemas import envelope
from support.rig import ledger, strict_json
from support.trees import contents, walk

FROZEN = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in FROZEN.glob("*/expected.json"))
CORE = ("files", "ledger")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def part(found, like):
    """What `found` has of the fields that `like` names. A later release may print more."""
    if isinstance(like, dict) and isinstance(found, dict):
        return {name: part(found[name], like[name]) for name in like if name in found}
    if isinstance(like, list) and isinstance(found, list) and len(found) == len(like):
        return [*map(part, found, like)]
    return found


class Release:
    def __init__(self, rig, version):
        self.rig, self.folder = rig, shutil.copytree(FROZEN / version, rig.root / "release")
        self.expected = json.loads((self.folder / "expected.json").read_bytes())
        self.tasks, self.outside = self.expected["tasks"], rig.root / "outside.jsonl"
        with tarfile.open(self.folder / "home.tar.gz") as archive:
            archive.extractall(rig.root, filter="tar")
        # The snapshots grow older than any retention.
        rig.env |= {"DEADRECKON_GC_HOURS": "0", "OUTSIDE": str(self.outside)}

    def outputs(self, commands):
        commands = [[*map(str, words)] for words in commands]
        self.rig.launch([sys.executable, "-P", FROZEN / "batch.py", json.dumps(commands)]).wait()
        return [(self.rig.root / f"{number}.out").read_bytes() for number in range(len(commands))]

    def effects(self, task):
        return [each["text"] for each in map(json.loads, self.outside.read_text().splitlines()) if each["task"] == task]

    def check_logs(self, tasks):
        for task, output in zip(tasks, self.outputs(("events", task, "--json") for task in tasks), strict=True):
            log = self.tasks[task]["log"]
            lines = output.splitlines()[: log["events"]]  # today's services may add to it
            assert sha256(b"".join(line + b"\n" for line in lines)) == log["sha256"], task
            assert [json.loads(line)["prev"] for line in lines[1:]] == [*map(sha256, lines[:-1])], task
            assert all(envelope.decode(line).body is not None for line in lines), task

    def check_summaries(self, tasks):
        for task, output in zip(tasks, self.outputs(("show", task, "--json") for task in tasks), strict=True):
            assert part(strict_json(output), self.tasks[task]["show"]) == self.tasks[task]["show"], task

    def check_store(self, tasks):
        snapshots = [(task, each) for task in tasks for each in self.tasks[task]["snapshots"]]
        results = [(task, *each) for task in tasks for each in self.tasks[task]["results"].items()]
        commands = [("result", task, op) for task, op, _ in results]
        for number, (task, each) in enumerate(snapshots):
            commands.append(
                ("restore", task, "--to", f"files-{number}", *(["--at", each["at"]] if "at" in each else []))
            )
        assert [*map(sha256, self.outputs(commands)[: len(results)])] == [digest for *_, digest in results]
        for number, (task, each) in enumerate(snapshots):
            found = tree(self.rig.root / f"files-{number}")
            assert (found.keys(), part(found, each["files"])) == (each["files"].keys(), each["files"]), task

    def check_bundles(self, tasks):
        key = self.expected["test_only_audit_key"]
        commands = [("audit", "verify", self.folder / f"{task}.audit", "--key", key, "--json") for task in tasks]
        for task, verdict in zip(tasks, map(strict_json, self.outputs(commands)), strict=True):
            shown = self.tasks[task]["show"]
            assert (verdict["ok"], verdict["key_checked"], verdict["status"]) == (True, True, shown["status"]), task
            assert (ledger(verdict), verdict["values"] >= len(self.tasks[task]["results"])) == (ledger(shown), True)

    def check_that_the_unfinished_task_finishes(self):
        programs, workspace = self.rig.root / "programs", self.rig.workspace
        places = ["--workspace", workspace, "--tools", programs / "tools.py"]
        assert self.effects("unfinished") == ["cut off"]

        ended = self.rig.cli("resume", "unfinished", "--model", f"script:{programs}/unfinished.json", *places, "--json")

        assert (ended.json["answer"], self.effects("unfinished")) == ("done", ["cut off", "last"])
        assert contents(workspace) == {"before": "1", "after": "2"}


def tree(folder):
    return {
        os.fsdecode(name): {
            "mode": mode,
            "mtime_ns": mtime,
            "content": os.fsdecode(content) if content else None,
            "links": (folder / os.fsdecode(name)).lstat().st_nlink,
        }
        for name, (mode, mtime, content) in walk(folder, ignore=[".git"]).items()
    }


@pytest.fixture(params=RELEASES)
def release(request, rig):
    return Release(rig, request.param)


def test_the_first_release_is_still_here():
    assert "0.1.0" in RELEASES


def test_a_home_and_a_bundle_open_and_an_unfinished_task_goes_on(release):
    listed = release.rig.cli("list", "--json").json
    assert {each["id"]: each["status"] for each in listed} == {
        task: expected["show"]["status"] for task, expected in release.tasks.items()
    }
    release.check_logs(CORE)
    release.check_summaries(CORE)
    release.check_store(CORE)
    release.check_bundles(["ledger"])
    release.check_that_the_unfinished_task_finishes()


@pytest.mark.slow
def test_every_task_opens_whole(release):
    rig, tasks = release.rig, release.tasks
    release.check_logs(tasks)
    release.check_summaries(tasks)
    release.check_store(tasks)
    release.check_bundles(release.expected["audited"])
    queries = ["SELECT DISTINCT type FROM events", "SELECT task, tool, state, attempts FROM operations"]
    types, operations = map(strict_json, release.outputs(("sql", query, "--json") for query in queries))
    assert {row["type"] for row in types} >= set(release.expected["event_types"])
    assert sorted(tuple(row.values()) for row in operations) == sorted(
        (task, op["tool"], op["state"], 0 if "owner" in op else op["attempts"])  # they count under their owner
        for task, expected in tasks.items()
        for op in expected["show"]["operations"]
    )
    assert rig.cli("audit", "key").out.strip() == release.expected["test_only_audit_key"]
    rig.cli("gc", "--scrub", "--keep-days", 1e6, "--grace", 0)  # which fails if it finds damage


@pytest.mark.slow
def test_people_and_programs_go_on_where_they_were(release):
    rig, programs = release.rig, release.rig.root / "programs"
    token = {"DEADRECKON_TOKEN": release.expected["test_only_token"]}
    rig.cli("approve", "pending", "op-1", env=token)
    rig.cli("resolve", "unknown", "op-1", "--as", "happened", "--note", "it came")
    (rig.root / "more.py").write_text("import deadreckon\n@deadreckon.tool(effect='none')\ndef unrelated(): pass")
    tools = "--tools", programs / "tools.py", "--tools", rig.root / "more.py"
    for task in ("pending", "unknown"):
        rig.cli("resume", task, "--model", f"script:{programs}/{task}.json", *tools)
    rig.launch([sys.executable, programs / "own_loop.py", "cut-loop", rig.workspace]).wait()

    assert [*map(release.effects, ("pending", "unknown", "cut-loop"))] == [["rent"], ["anyone?"], ["post it", "red"]]
    assert contents(rig.workspace) == {"log": "red"}
    assert [each["actor"] for each in rig.events("pending") if each["type"] == "approval_granted"] == ["test-only"]


@pytest.mark.slow
def test_a_backup_is_restored_whole(release):
    rig = release.rig
    rig.env |= {"DEADRECKON_HOME": str(rig.root / "new-home"), "DEADRECKON_STORE": str(rig.home / "store")}

    restored = rig.cli("backup", "restore", release.folder / "home.backup", "--json").json

    assert restored["tasks"] == len(release.tasks)
    release.check_logs(release.tasks)
    release.check_store(CORE)
    rig.cli("release", "unfinished", "--note", "checked", env={"DEADRECKON_TOKEN": release.expected["test_only_token"]})
    release.check_that_the_unfinished_task_finishes()
