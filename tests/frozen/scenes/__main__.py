"""Plays the scenes and packs what they leave. With names, it plays only those and leaves only a backup."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

from deadreckon.schemas.events import BODIES
from frozen.reading import part, schedule_log
from frozen.scenes import adapters, agent, beginning, commands, programs, store
from frozen.scenes.stage import OUTSIDE, PROGRAMS, RELEASE, rig, schedules, sha256, tasks
from support.rig import SUPPORT, eventually

SCENES = {
    scene.__name__: scene for each in (beginning, store, agent, commands, programs, adapters) for scene in each.SCENES
}
AUDITED = "ledger", "decided", "forked", "loop", "erased", "repaired", "released", "tree", "requests", "pi"
KEPT = "home/version", "home/nats", "home/marks", "home/store", "home/keys", "programs", "outside.jsonl", "mailbox"
# The server makes its login anew.
LEFT_OUT = ("nats.password", "nats.issuer", ".lock", ".janitor", "__pycache__")
README = """\
TEST DATA. Every key and token here was made for these files, is public, and protects nothing. Never use one.
Written by tests/frozen/freeze.py and read by test_frozen.py. Once the version is released, change nothing here.

home.tar.gz      A home (log, store, TEST-ONLY keys), the programs that its tasks ran, and the records of their effects
home.backup      `deadreckon backup create` of that home, with the same TEST-ONLY keys
*.audit          `deadreckon audit export` of some of its tasks, signed with the TEST-ONLY audit key
expected.json    What must be read back
"""


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if Path(member.name).name in LEFT_OUT else member


def set_up():
    shutil.copytree(Path(__file__).parents[1] / "programs", PROGRAMS, copy_function=shutil.copyfile)
    shutil.copyfile(SUPPORT / "mcp_server.py", PROGRAMS / "mcp_server.py")
    (PROGRAMS / "pi").chmod(0o755)
    OUTSIDE.touch()
    rig.env |= {"DEADRECKON_ACTOR": "ada", "DEADRECKON_GC_HOURS": "0", "OUTSIDE": str(OUTSIDE)}


def differences():
    for task, expected in tasks.items():
        if (found := part(rig.show(task), expected["show"])) != expected["show"]:
            yield f"{task} should show {expected['show']}\n  and shows {found}"


def types_in(lines):
    return {json.loads(line)["type"] for line in lines}


def summary_of(lines):
    return {"events": len(lines), "sha256": sha256(b"".join(line + b"\n" for line in lines))}


def pack(logs, of_schedules, token):
    for task in AUDITED:
        rig.cli("audit", "export", task, "-o", RELEASE / f"{task}.audit")
    keys = {"test_only_audit_key": rig.cli("audit", "key").out.strip(), "test_only_token": token}
    eventually(lambda: not rig.processes(), "the exit of the idle services", pause=0.5)
    rig.close()
    with tarfile.open(RELEASE / "home.tar.gz", "w:gz") as archive:
        for name in KEPT:
            archive.add(name, filter=without_owner)
    expected = {
        "version": 1,
        **keys,
        "audited": AUDITED,
        "event_types": sorted(set().union(*map(types_in, logs.values()))),
    }
    expected |= {"schedules": schedules, "schedule_log": summary_of(of_schedules)}
    expected["tasks"] = {task: each | {"log": summary_of(logs[task])} for task, each in tasks.items()}
    (RELEASE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (RELEASE / "README").write_text(README)


def main(chosen):
    if unknown := set(chosen) - SCENES.keys():
        sys.exit(f"There is no scene {min(unknown)}. There are: {', '.join(SCENES)}.")
    set_up()
    for name in chosen or SCENES:
        print(name, file=sys.stderr)
        SCENES[name]()
    wrong = "\n".join(differences())
    logs, of_schedules = (
        {task: rig.cli("events", task, "--json").data.splitlines() for task in tasks},
        schedule_log(rig),
    )
    unwritten = BODIES.keys() - set().union(*map(types_in, (of_schedules, *logs.values())))
    print(f"Event types that no scene wrote: {', '.join(sorted(unwritten)) or 'none'}")
    if wrong:
        sys.exit(wrong)
    token = rig.cli("token", "create", "test-only", "--role", "administer").out.strip()
    rig.cli("backup", "create", RELEASE / "home.backup")
    if not chosen:
        pack(logs, of_schedules, token)


main(sys.argv[1:])
