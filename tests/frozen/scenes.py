"""Runs tasks with the real commands, and notes what must be read back. freeze.py starts this.

Each expectation is stated here from the inputs. Only positions, keys and the digests of logs are read from the output.
"""

import hashlib
import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import anyio
import nats

from deadreckon.host import nats_server
from deadreckon.host.home import Home
from deadreckon.schemas.events import BODIES
from support.rig import Rig, eventually
from support.scripts import DONE, call, shell, turn, use, write
from support.trees import git, wipe

ROOT = Path.cwd()
RELEASE, PROGRAMS = ROOT / "release", ROOT / "programs"
KEPT = ("home/version", "home/nats", "home/store", "home/keys", "programs", "outside.jsonl")
# The server makes its login anew.
LEFT_OUT = ("nats.password", "nats.issuer", ".lock", ".janitor", "__pycache__")
README = """\
TEST DATA. Every key and token here was made for these files, is public, and protects nothing. Never use one.
Written by tests/frozen/freeze.py and read by test_frozen.py. Once the version is released, change nothing here.

home.tar.gz      A home (log, store, TEST-ONLY keys), the programs that its tasks ran, and the record of their effects
home.backup      `deadreckon backup create` of that home, with the same TEST-ONLY keys
*.audit          `deadreckon audit export` of some of its tasks, signed with the TEST-ONLY audit key
expected.json    What must be read back
"""

rig = Rig(ROOT)
tasks = {}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def file(content, mode=0o644):
    return {"mode": oct(0o100000 | mode), "content": sha256(content.encode())}


def arguments(task, replies, *more, files=False):
    (script := PROGRAMS / f"{task}.json").write_text(json.dumps(replies))
    flags = ["--model", f"script:{script}", "--tools", PROGRAMS / "tools.py", *more]
    return ["run", f"The task {task} ✓", "--id", task, *flags, *(["--workspace", ROOT / task] if files else [])]


def run(task, replies, *more, files=False, **options):
    rig.cli(*arguments(task, replies, *more, files=files), **options)


def expect(task, status, operations=(), *, snapshots=(), results=(), **shown):
    """`shown` are fields of `show`, and each operation is a part of its entry there."""
    shown = {"prompt": f"The task {task} ✓", "status": status, "operations": list(operations)} | shown
    shown = ({"answer": "done"} if status.startswith("completed") else {}) | shown
    tasks[task] = {"show": shown, "snapshots": list(snapshots), "results": dict(results)}


def op(tool, state="confirmed", attempts=1, **fields):
    return {"tool": tool, "state": state, "attempts": attempts, **fields}


def posted(text, tool="post", **fields):
    return op(tool, args={"text": text}, receipt={"posted": text}, **fields)


def position(task, kind, index=0):
    return [event["n"] for event in rig.events(task) if event["type"] == kind][index]


def held():
    """First, since the home that is frozen is the one that this backup is restored to."""
    elsewhere = {"DEADRECKON_HOME": str(ROOT / "lost-home")}
    for task in ("held", "released"):
        run(task, [DONE], crash="after:recovery_finished:1", status=-signal.SIGKILL, env=elsewhere)
    rig.cli("backup", "create", ROOT / "earlier.backup", env=elsewhere)
    rig.kill_everything()
    rig.cli("backup", "restore", ROOT / "earlier.backup")
    rig.cli("release", "released", "--note", "checked", "--resume")
    expect("held", "needs_decision")
    expect("released", "completed")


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


def ledger():
    text, times = "0123456789 ✓\n", 10_000
    calls = [use("post", text=text) for text in ("hello", "later", "forbidden")]
    run("ledger", [*calls, use("repeat", text=text, times=times), DONE])
    rig.cli("undo", "ledger", "op-1", "--note", "a mistake", "--resume")
    rig.cli("undo", "ledger", "op-2", "--by-hand", "--note", "removed it")
    rig.cli("revoke", "ledger", "post", "--note", "no longer needed", "--resume")
    operations = [posted("hello", undone_by="op-5"), posted("later", attempts=2), op("post", "failed"), op("repeat")]
    operations += [op("post", undoes="op-1", receipt={"posted": "undo hello"}), op("post", revokes=True)]
    expect("ledger", "completed", operations, results={"op-4": sha256((text * times).encode())}, turns=5)


def waiting_for_people():
    run("unknown", [use("mail", text="anyone?"), DONE], status=3)
    expect("unknown", "needs_decision", [op("mail", "unknown", args={"text": "anyone?"})])
    run("pending", [use("pay", text="rent"), DONE], status=3)
    expect("pending", "needs_decision", [op("pay", "intended", 0, args={"text": "rent"})])


def decided():
    (config := ROOT / "policy.toml").write_text('[policy]\nrequire_approval = ["post"]\napprovers = ["ada"]\n')
    replies = [use("post", text="yes"), use("pay", text="no"), use("mail", text="maybe"), use("missing"), DONE]
    run("decided", replies, status=3, env={"DEADRECKON_CONFIG": str(config)})
    rig.cli("approve", "decided", "op-1", "--note", "fine", "--resume", status=3)
    rig.cli("deny", "decided", "op-2", "--note", "too much", "--resume", status=3)
    rig.cli("resolve", "decided", "op-3", "--as", "happened", "--note", "it came", "--resume")
    operations = [posted("yes"), op("pay", "cancelled", 0), op("mail"), op("missing", "cancelled", 0)]
    expect("decided", "completed", operations)


def going_back():
    run("rewound", [write("a", "one"), use("post", text="stands"), write("a", "two"), DONE], files=True)
    at = position("rewound", "operation_confirmed")
    before = position("rewound", "exchange_closed")
    rig.cli("fork", "rewound", "--at", at, "--id", "forked")
    rig.cli("rewind", "rewound", "--to", at, "--note", "try again")
    operations, one = [op("write_file"), posted("stands"), op("write_file")], {"files": {"a": file("one")}}
    expect("rewound", "waiting", operations, snapshots=[one, {"at": before, "files": {"a": file("two")}}])
    origin = {"prompt": tasks["rewound"]["show"]["prompt"], "forked_from": {"task": "rewound", "at": at}}
    inherited = [each | {"owner": "rewound"} for each in operations[:2]]  # those before the point, and outside ones
    expect("forked", "waiting", inherited, snapshots=[one], **origin)


def own_loops():
    for task, more, status in (("loop", [], 0), ("cut-loop", ["die"], -signal.SIGKILL)):
        (ROOT / task).mkdir()
        rig.launch([sys.executable, PROGRAMS / "own_loop.py", task, ROOT / task, *more]).wait(status)
    operations = [posted("post it", name="first"), posted("red", name="second")]
    common = {"snapshots": [{"files": {"log": file("red")}}], "prompt": "A loop"}
    expect("loop", "completed", operations, answer="post it, red", **common)
    expect("cut-loop", "waiting", operations[:1], **common)


def erased():
    run("erased", [write("a", "gone"), use("post", text="erased"), DONE], files=True)
    rig.cli("erase", "erased", "--note", "asked for")
    expect("erased", "stopped", prompt="")


def stopped_and_failed():
    run("stopped", [use("start_job", command="sleep 600"), DONE, DONE], files=True)
    rig.cli("send", "stopped", "And one more thing")
    rig.cli("stop", "stopped", "--all", "--note", "enough")
    expect("stopped", "stopped", [op("start_job")], jobs=[{"command": "sleep 600", "state": "stopped"}])
    run("failed", [use("sleep", seconds=0.01), DONE], "--max-turns", 1, status=1)
    expect("failed", "failed", [op("sleep")])


def doubted():
    command = arguments("doubted", [shell("echo begun"), DONE], files=True)
    rig.crash("before:operation_confirmed:1", *command)
    rig.cli(*command, status=3)
    expect("doubted", "completed_with_doubts", [op("shell", "unknown")])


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
    """The first command takes the store away, so that one checkpoint fails, and the second gives it back."""
    packs = rig.home / "store/tasks/shadow/packs"
    outage = [shell(f"mv {packs} ../away; touch {packs}; echo 1 > b"), shell(f"rm b {packs}; mv ../away {packs}")]
    for task, mode, replies in (("shadow", "shadow", outage), ("git", "disabled", [])):
        (folder := ROOT / task).mkdir()
        (folder / "kept").write_text("committed")
        for words in (["init", "--template="], ["add", "."], ["commit", "-m", "Begin"]):
            git(folder, *words)
        run(task, [*replies, write("a", "patched"), DONE], "--snapshots", mode, files=True)
        wipe(folder)
        rig.cli("resume", task)
        snapshots = [{"files": {"kept": {"content": sha256(b"committed")}, "a": {"content": sha256(b"patched")}}}]
        expect(task, "completed", [*(op("shell") for _ in replies), op("write_file")], snapshots=snapshots)


def repaired():
    async def spoil():
        async with await nats.connect(nats_server.url(Home(rig.home))) as connection:
            await connection.jetstream().publish("deadreckon.events.repaired", b"not an event")

    run("repaired", [DONE])
    anyio.run(spoil)
    rig.cli("repair", "repaired", "--note", "a stray message", "--resume")
    expect("repaired", "completed")


def unserved():
    rig.cli("run", "The task unserved ✓", "--id", "unserved", "--model", "openai:any", "--pool", "none", "--detach")
    eventually(lambda: rig.events("unserved")[-1]["type"] == "task_stalled", "the stall", pause=1)
    expect("unserved", "waiting")


def unfinished():
    """Killed between an outside action and its result."""
    replies = [write("before", "1"), use("post", text="cut off"), write("after", "2"), use("post", text="last"), DONE]
    rig.crash("before:operation_confirmed:2", *arguments("unfinished", replies, files=True))
    expect("unfinished", "waiting", [op("write_file"), op("post", "unknown")])


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if Path(member.name).name in LEFT_OUT else member


def main():
    shutil.copytree(Path(__file__).with_name("programs"), PROGRAMS, copy_function=shutil.copyfile)
    (outside := ROOT / "outside.jsonl").touch()
    rig.env |= {"DEADRECKON_ACTOR": "ada", "DEADRECKON_GC_HOURS": "0", "OUTSIDE": str(outside)}
    scenes = [held, files, ledger, waiting_for_people, decided, going_back, own_loops, erased, stopped_and_failed]
    for scene in (*scenes, doubted, compacted_and_cleaned, questioned, by_git, repaired, unfinished, unserved):
        print(scene.__name__, file=sys.stderr)
        scene()
    token = rig.cli("token", "create", "test-only", "--role", "administer").out.strip()
    audited = ["ledger", "decided", "forked", "loop", "erased", "repaired", "released"]
    for task in audited:
        rig.cli("audit", "export", task, "-o", RELEASE / f"{task}.audit")
    rig.cli("backup", "create", RELEASE / "home.backup")
    types = set()
    for task, expected in tasks.items():
        lines = rig.cli("events", task, "--json").data.splitlines(keepends=True)
        expected["log"] = {"events": len(lines), "sha256": sha256(b"".join(lines))}
        types |= {json.loads(line)["type"] for line in lines}
    keys = {"test_only_audit_key": rig.cli("audit", "key").out.strip(), "test_only_token": token}
    eventually(lambda: not rig.processes(), "the exit of the idle services", pause=0.5)
    rig.close()
    with tarfile.open(RELEASE / "home.tar.gz", "w:gz") as archive:
        for name in KEPT:
            archive.add(name, filter=without_owner)
    expected = {"version": 1, **keys, "audited": audited, "event_types": sorted(types), "tasks": tasks}
    (RELEASE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (RELEASE / "README").write_text(README)
    print(f"Event types that no scene wrote: {', '.join(sorted(BODIES.keys() - types)) or 'none'}")


if __name__ == "__main__":
    main()
