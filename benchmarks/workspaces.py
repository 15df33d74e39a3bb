"""A large workspace through the real CLI, beside `find` and restic. See docs/how-it-works/benchmarks.md.

uv run python benchmarks/workspaces.py TREE [--copies 10] [--s3] [--only tree|wide|growth]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from snapshots import QUIET, Restic, same_files, stores, timed

from measuring import compile_our_source, copy_tree, folder_bytes, spread
from support import programs
from support.rig import Rig
from support.scripts import DONE, shell

TURNS = 40
EDITS = [shell(f"echo {n} >> edited.txt") for n in range(TURNS)]
PROGRAM = """
@tool(effect="workspace")
def edit(call: Call, n: int):
    with open(call.workspace / "edited.txt", "a") as file:
        file.write(f"{n}\\n")

@program
async def edits(task, turns: int):
    for n in range(turns):
        await task.call(f"edit-{n}", edit, n=n)
"""


class Home:
    """Each command starts from cold, as on a laptop: no server or background process is left from the last."""

    def __init__(self, root: Path, store: str | None) -> None:
        self.rig, self.store = Rig(root), store
        self.rig.env |= {"DEADRECKON_DEFAULT_EXCLUDES": "false"}
        if store is not None:
            self.rig.env |= {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
            self.rig.env |= {"DEADRECKON_STORE": store, "DEADRECKON_STORE_ROLE": programs.ROLE}
        self.peak_mb = 0.0

    def command(self, *arguments: object) -> tuple[float, float]:
        """When it began, and how long it took."""
        self.rig.kill_everything()
        os.sync()
        began, command = time.time(), self.rig.start(*arguments)
        _, status, usage = os.wait4(command.process.pid, 0)
        assert status == 0, command.err
        self.peak_mb = max(self.peak_mb, usage.ru_maxrss * 1024 / 1e6)
        return began, time.time() - began

    def run(self, task: str, tree: Path, script: list[dict]) -> float:
        return self.command("run", "work", "--id", task, "--workspace", tree, "--model", self.rig.script(script, task))[
            0
        ]

    def times(self, task: str, kind: str, after: float = 0.0) -> list[float]:
        times = (datetime.fromisoformat(e["time"]).timestamp() for e in self.rig.events(task) if e["type"] == kind)
        return [each for each in times if each > after]

    def turns_ms(self, task: str) -> list[float]:
        return [1000 * (later - earlier) for earlier, later in pairwise(self.times(task, "operation_confirmed"))]

    def stored(self) -> int:
        if self.store is None:
            return folder_bytes(self.rig.home / "store")
        import boto3

        bucket, _, prefix = self.store.removeprefix("s3://").partition("/")
        pages = boto3.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return sum(each["Size"] for page in pages for each in page.get("Contents", ()))


@contextmanager
def new_home(scratch: Path, store: str | None) -> Iterator[Home]:
    home = Home(Path(tempfile.mkdtemp(dir=scratch)), store)
    try:
        yield home
    finally:
        home.rig.close()


def finds_ms(tree: Path) -> tuple[float, float]:
    """A bare one reads only the folders. One that prints times must `stat` each entry, as any look for changes must."""
    commands = ["find", tree], ["find", tree, "-printf", "%C@"]
    bare, full = ([1000 * timed(lambda c=c: subprocess.run(c, **QUIET)) for _ in range(5)] for c in commands)
    print(f"find, ms: bare {spread(bare)}; with a stat of each entry {spread(full)}")
    return statistics.median(bare), statistics.median(full)


def report(what: str, ours: list[float], **peers: float) -> None:
    ratios = "".join(f"; {statistics.median(ours) / value:.3g} of {name}" for name, value in peers.items())
    print(f"{what}: {spread(ours)}{ratios}", flush=True)


def of_a_tree(scratch: Path, tree: Path, home: Home, restic: Restic) -> None:
    find, stat = finds_ms(tree)
    restic.snapshot()
    backups = []
    for n in range(3):
        (tree / "edited.txt").write_text(str(n))
        backups.append(1000 * timed(restic.snapshot))
    print(f"restic backup after one change, ms: {spread(backups)}")
    peers = {"find": find, "find_with_stat": stat, "restic": statistics.median(backups)}

    began = home.run("first", tree, [*EDITS, DONE, DONE])
    whole, last = home.stored(), home.rig.show("first")
    print(f"Tree: {sum(1 for _ in tree.rglob('*'))} entries, {whole / 1e6:.0f} MB stored, status {last['status']}")
    report("From run to the model's first request, s", [home.times("first", "model_replied")[0] - began])
    report("From run to the first write, s", [home.times("first", "attempt_started")[0] - began])
    report("A turn whose command changes one file, ms", home.turns_ms("first"), **peers)

    began, _ = home.command("start", "edits", "--id", "second", "--tools", home.rig.tools(PROGRAM), "--args",
                            f'{{"turns": {TURNS}}}', "--workspace", tree)  # fmt: skip
    ready = home.times("second", "workspace_recovered")[0] - home.times("second", "lease_acquired")[0]
    report("A program's workspace tool, ms", home.turns_ms("second"), **peers)
    report("A second task, from its lease until it may write, ms", [1000 * ready], find=find, find_with_stat=stat)
    report("Its bytes", [(second := home.stored()) - whole], the_first=whole)

    restore = home.command("restore", "first", "--to", scratch / "restored")[1]
    report("A fork, s", [home.command("fork", "first", "--id", "fork")[1]], its_restore=restore)
    report("Its bytes", [home.stored() - second], the_first=whole)

    tree.rename(scratch / "wiped")
    began, _ = home.command("send", "first", "go on", "--resume")
    report("After a wipe, until the model is asked, s", [home.times("first", "model_replied", began)[0] - began])
    back = home.times("first", "workspace_recovered", began)[0] - home.times("first", "lease_acquired", began)[0]
    report("Its restore, s", [back], restic=timed(restic.restore, scratch / "by-restic"))
    same_files(tree, scratch / "restored")
    print(f"Peak memory of any command, MB: {home.peak_mb:.0f}")


def fill(folder: Path, files: int) -> None:
    folder.mkdir(parents=True)
    for n in range(files):
        (folder / f"file-{n}").write_text(f"{folder} {n}")


def of_a_wide_folder(scratch: Path, home: Home) -> None:
    fill(tree := scratch / "wide", 200_000)
    finds_ms(tree)
    home.run("wide", tree, [*(shell(f"printf x >> file-{n}") for n in range(TURNS)), DONE, DONE])
    commits = [event["body"] for event in home.rig.events("wide") if event["type"] == "operation_confirmed"]
    report("A one-byte write beside 200,000 files, bytes", [each["snapshot"]["added_bytes"] for each in commits])
    report("Its turn, ms", home.turns_ms("wide"))
    print(f"Peak memory, MB: {home.peak_mb:.0f}")
    tree.rename(scratch / "wide-wiped")
    home.command("send", "wide", "go on", "--resume")
    print(f"With a restore, MB: {home.peak_mb:.0f}")


def of_growth(scratch: Path, home: Home) -> None:
    """Folders of 20 small files, 100 to a folder."""
    tree = scratch / "growing"
    for task, groups in (("tiny", range(1)), ("once", range(1, 50)), ("tenfold", range(50, 500))):
        for group, folder in ((group, folder) for group in groups for folder in range(100)):
            fill(tree / str(group) / str(folder), 20)
        find, stat = finds_ms(tree)
        home.run(task, tree, [*EDITS, DONE])
        what = f"A turn at {2101 * groups.stop} entries, ms"
        report(what, home.turns_ms(task), find=find, find_with_stat=stat)
        print(f"Peak memory, MB: {home.peak_mb:.0f}")
    shutil.rmtree(tree)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a real tree, such as a CPython install; it is copied")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--s3", action="store_true", help="on a local SeaweedFS, with a role, in place of a folder")
    parser.add_argument("--only", choices=["tree", "wide", "growth"], default="tree")
    options = parser.parse_args()
    compile_our_source()
    with (
        tempfile.TemporaryDirectory() as folder,
        stores(scratch := Path(folder).resolve(), options.s3) as new_store,
        new_home(scratch, new_store()) as home,
    ):
        if options.only != "tree":
            return (of_a_wide_folder if options.only == "wide" else of_growth)(scratch, home)
        copy_tree(options.tree, tree := scratch / "tree", options.copies)
        return of_a_tree(scratch, tree, home, Restic(scratch, tree, new_store()))


if __name__ == "__main__":
    main()
