"""What each release wrote opens whole. tests/frozen/ has a folder for each; only copies of it are opened."""

import hashlib
import json
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from deadreckon.schemas import envelope
from frozen import freeze, shop
from frozen.reading import part, schedule_log
from support.mcp_server import McpService
from support.programs import program
from support.rig import eventually, ledger, strict_json
from support.scripts import call
from support.trees import contents, walk

FROZEN = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in FROZEN.glob("*/expected.json"))
LATER = [each for each in RELEASES if each != "0.1.0"]
CORE = ("files", "ledger")
slow_for_the_first = pytest.mark.parametrize(
    "release",
    [pytest.param(each, marks=pytest.mark.matrix if each in LATER else pytest.mark.slow) for each in RELEASES],
    indirect=True,
)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def check_log(lines, expected, name):
    lines = lines[: expected["events"]]  # today's services may add to it
    assert sha256(b"".join(line + b"\n" for line in lines)) == expected["sha256"], name
    assert [json.loads(line)["prev"] for line in lines[1:]] == [*map(sha256, lines[:-1])], name
    assert all(envelope.decode(line).body is not None for line in lines), name


class Release:
    def __init__(self, rig, version):
        self.rig, self.folder = rig, shutil.copytree(FROZEN / version, rig.root / "release")
        self.expected = json.loads((self.folder / "expected.json").read_bytes())
        self.tasks, self.outside = self.expected["tasks"], rig.root / "outside.jsonl"
        with tarfile.open(self.folder / "home.tar.gz") as archive:
            archive.extraction_filter = lambda member, _: member  # it is ours, and 3.11.2 has no `filter=`
            archive.extractall(rig.root)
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
            check_log(output.splitlines(), self.tasks[task]["log"], task)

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
            below = {each["task"]: each["status"] for each in verdict["descendants"]}
            assert below == {each["id"]: each["status"] for each in shown.get("children", ())}, task

    def check_schedules(self):
        if "schedules" not in self.expected:  # the first release had none
            return
        listed = {each["name"]: each for each in self.rig.cli("schedule", "list", "--json").json}
        expected, log = self.expected["schedules"], self.expected["schedule_log"]
        assert (listed.keys(), part(listed, expected)) == (expected.keys(), expected)
        check_log(schedule_log(self.rig), log, "the schedules")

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


@pytest.fixture(params=LATER)
def later(request, rig):
    """The first release has no scenes of adapters, requests, trees or schedules."""
    return Release(rig, request.param)


@pytest.fixture
def shop_is_open(later):
    with shop.Shop(later.outside) as service:
        later.rig.env |= service.variables
        yield


def test_every_release_is_still_here():
    assert {"0.1.0", "0.2.0"} <= set(RELEASES)


def test_a_home_and_a_bundle_open_and_an_unfinished_task_goes_on(release):
    listed = release.rig.cli("list", "--json").json
    assert {each["id"]: each["status"] for each in listed} == {
        task: expected["show"]["status"] for task, expected in release.tasks.items() if expected.get("listed", True)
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
    release.check_schedules()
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


@slow_for_the_first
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


@slow_for_the_first
def test_a_backup_is_restored_whole(release):
    rig = release.rig
    rig.env |= {"DEADRECKON_HOME": str(rig.root / "new-home"), "DEADRECKON_STORE": str(rig.home / "store")}

    restored = rig.cli("backup", "restore", release.folder / "home.backup", "--json").json

    assert restored["tasks"] == len(release.tasks)
    release.check_logs(release.tasks)
    release.check_store(CORE)
    rig.cli("release", "unfinished", "--note", "checked", env={"DEADRECKON_TOKEN": release.expected["test_only_token"]})
    release.check_that_the_unfinished_task_finishes()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pydantic-ai", "langgraph", "openai-agents"])
def test_an_agent_on_a_framework_goes_on(later, model, task):
    rig, programs = later.rig, later.rig.root / "programs"
    model.script = json.loads((programs / "frameworks.json").read_text())
    model._serial = len(model.script)  # or this server would give out the frozen replies' ids again
    assert later.effects(task) == ["first", "cut off"]

    rig.launch([sys.executable, programs / f"on_{task.replace('-', '_')}.py", task, rig.workspace]).wait()

    assert (later.effects(task), model.answered) == (["first", "cut off", "last"], [4, 5, 6])
    assert all(text in told for text, told in zip(("noted", "first", "cut off"), model.results(0), strict=True))
    assert contents(rig.workspace) == {"before": "", "after": ""}
    assert part(rig.show(task), {"status": 0, "answer": 0}) == {"status": "completed", "answer": "done"}


@pytest.mark.slow
def test_the_mcp_proxy_goes_on(later):
    from frozen import proxied  # which imports the SDK

    rig, mailbox = later.rig, McpService(later.rig.root / "mailbox")
    rig.cli("resolve", "proxy", "op-2", "--as", "happened", "--note", "it came")

    again = [call(tool, text="drop") for tool in ("post_send", "bare_send")]
    found, resolved, _ = proxied.ask(rig, *again, call("post_send", text="last"))

    assert "already happened as op-1" in found and "m1" in found and "already happened as op-2" in resolved
    assert [effect["text"] for effect in mailbox.effects] == ["drop", "drop", "last"]


@pytest.mark.matrix
def test_a_wrapped_script_goes_on(later, shop_is_open):
    rig = later.rig
    rig.cli("resolve", "script", "op-4", "--as", "happened", "--note", "it came", "--receipt", '{"id": 2}')

    ended = rig.cli("wrap", "--id", "script", "--workspace", rig.workspace, "--", "sh", "job.sh")

    assert ended.out == '{"posted": "first"}{"id": 2}{"posted": "last"}'
    assert later.effects("script") == ["first", "cut-off", "last"]


@pytest.mark.slow
def test_a_wrapped_agent_goes_on(later, shop_is_open):
    """Its workspace must keep its path, so this is played on the stage."""
    rig, stage = later.rig, freeze.STAGE
    rig.cli("resolve", "pi", "op-3", "--as", "happened", "--note", "it came")
    on_stage = [program("bwrap", "bubblewrap"), *freeze.mounts("--bind-try"), "--bind", rig.root, stage]
    on_stage += ["--dev", "/dev", "--bind", "/proc", "/proc"]
    command = f"{stage}/programs/pi", "-p", shop.url("pi", "")

    rig.cli("wrap", "--id", "pi", "--workspace", f"{stage}/pi", "--", *command, prefix=on_stage, env={"HOME": stage})

    (conversation,) = rig.root.glob(".pi/agent/sessions/*/*.jsonl")
    said = [json.loads(line)["message"]["content"][0]["text"] for line in conversation.read_text().splitlines()[1:]]
    assert (said[2], "You were interrupted" in said[4], "repeat_of" in said[6]) == ('{"posted": "first"}', True, True)
    assert later.effects("pi") == ["first", "cut-off", "last"]
    assert contents(rig.root / "pi") == {text: text for text in later.effects("pi")}


@pytest.mark.matrix
def test_the_writes_of_commands_are_not_made_again(later, shop_is_open):
    rig, programs = later.rig, later.rig.root / "programs"
    rig.cli("resolve", "requests", "op-6", "--as", "happened", "--note", "it came")
    places = "--workspace", rig.workspace, "--tools", programs / "tools.py"

    rig.cli("resume", "requests", "--model", f"script:{programs}/requests.json", *places)

    assert later.effects("requests") == ["first", "missed", "lost", "last"]


@pytest.mark.matrix
def test_a_tree_and_a_schedule_go_on(later):
    rig, run = later.rig, later.expected["schedules"]["often"]["last_run"]
    child = later.tasks["tree"]["show"]["children"][-1]["id"]
    rig.start("up", "--tools", rig.root / "programs/app.py")

    for task in (child, run):
        rig.cli("send", task, "home", "--topic", "go")

    eventually(lambda: rig.show("tree")["answer"] == "a.py is fine, home", "the tree's answer", pause=0.2)
    eventually(lambda: len(set(re.findall(r"often-[\w-]+", later.outside.read_text()))) == 2, "the next run")
    assert sorted(later.effects("tree")) == ["bill 0", "bill 1", "closed", "green"]
    assert later.effects(child) == later.effects(run) == ["packed", "home"]
