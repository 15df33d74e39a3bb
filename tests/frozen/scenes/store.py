"""Workspaces, and what the store keeps of them."""

import os

from frozen.scenes.stage import ROOT, expect, file, op, position, rig, run, sha256
from support.scripts import DONE, call, shell, turn, write
from support.trees import git, wipe


def files():
    folder, then = ROOT / "files", 1_700_000_000_123_456_789
    # Longer than the longest chunk.
    large = "".join(f"part {part}\n" + "all work and no play\n" * 10_000 for part in range(24))
    seeds = {"run.sh": ("#!/bin/sh\n", 0o750), "large.txt": (large, 0o644), "sub/naïve ✓": ("", 0o600)}
    (folder / "sub/empty").mkdir(parents=True)
    for name, (content, mode) in seeds.items():
        (folder / name).write_text(content)
        (folder / name).chmod(mode)
        os.utime(folder / name, ns=(then, then))
    (folder / "link").symlink_to("run.sh")
    (folder / "twin.sh").hardlink_to(folder / "run.sh")
    first = {name: file(*seed) | {"mtime_ns": then} for name, seed in seeds.items()}
    first |= {"link": {"content": "run.sh"}, "twin.sh": first["run.sh"] | {"links": 2}}
    first |= {name: {"mode": oct(0o40755)} for name in ("sub", "sub/empty")}
    counts = range(34)  # enough small packs for a merged one
    run("files", [turn(*(call("write_file", path="count", content=str(n)) for n in counts)), DONE], files=True)
    rig.cli("pin", "files", "--at", at := position("files", "workspace_recovered"), "--note", "the start")
    snapshots = [{"at": at, "files": first}, {"files": first | {"count": file(str(counts[-1]))}}]
    expect("files", "completed", [op("write_file") for _ in counts], snapshots=snapshots, turns=2)


def shared_base():
    """Two tasks on one folder. It has too many names for one node, and is too large to be waited for."""
    (folder := ROOT / "wide").mkdir()
    seeds = {str(n): f"file {n}" for n in range(520)} | {"large": "sixteen letters\n" * 2**21}
    for name, content in seeds.items():
        (folder / name).write_text(content)
    found, bases = {name: {"content": sha256(content.encode())} for name, content in seeds.items()}, []
    for task in ("based", "based-too"):
        run(task, [write(task, "its own"), DONE], "--workspace", folder)
        found = found | {task: file("its own")}
        expect(task, "completed", [op("write_file")], snapshots=[{"files": found}])
        bases.append({path.parent for path in rig.home.glob("store/bases/*/*")})
    assert bases[0] and bases[0] == bases[1], "the second task shares no tree with the first"


def compacted_and_cleaned():
    texts = [letter * 2000 for letter in "abcd"]
    run("cleaned", [*(write("a", text) for text in texts), DONE], files=True, env={"DEADRECKON_COMPACT_AT": "1000"})
    rig.cli("gc", "cleaned", "--keep-last", 1, "--keep-days", 0, "--grace", 0)
    expect("cleaned", "completed", [op("write_file")] * 4, snapshots=[{"files": {"a": file(texts[-1])}}])


def questioned():
    run("questioned", [write("a", "mine"), DONE], files=True)
    (other := ROOT / "other").mkdir()
    (other / "b").write_text("theirs")
    rig.cli("resume", "questioned", "--workspace", other, status=3)
    rig.cli("resume", "questioned", "--files", "restore")
    theirs = {"at": position("questioned", "workspace_saved"), "files": {"b": file("theirs")}}
    expect("questioned", "completed", [op("write_file")], snapshots=[theirs, {"files": {"a": file("mine")}}])


def by_git():
    """One command takes the store away, so that one checkpoint fails, and the next gives it back."""
    packs = rig.home / "store/tasks/shadow/packs"
    outage = [shell(f"mv {packs} ../away; touch {packs}; echo 1 > b"), shell(f"rm b {packs}; mv ../away {packs}")]
    outage.insert(0, write("a", "its first pack"))  # what it begins with goes to a base
    for task, mode, replies in (("shadow", "shadow", outage), ("git", "disabled", [])):
        (folder := ROOT / task).mkdir()
        (folder / "kept").write_text("committed")
        for words in (["init", "--template="], ["add", "."], ["commit", "-m", "Begin"]):
            git(folder, *words)
        run(task, [*replies, write("a", "patched"), DONE], "--snapshots", mode, files=True)
        wipe(folder)
        rig.cli("resume", task)
        snapshots = [{"files": {"kept": {"content": sha256(b"committed")}, "a": {"content": sha256(b"patched")}}}]
        operations = [op(each["calls"][0]["tool"]) for each in replies]
        expect(task, "completed", [*operations, op("write_file")], snapshots=snapshots)


SCENES = files, shared_base, compacted_and_cleaned, questioned, by_git
