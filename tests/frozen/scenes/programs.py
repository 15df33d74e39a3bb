"""Users' own loops, registered programs, and schedules."""

import signal

from frozen.scenes.stage import KILLED, PROGRAMS, ROOT, await_event, expect, file, op, posted, program, rig, schedules
from support.rig import eventually


def own_loops():
    for task, more, status in (("loop", [], 0), ("cut-loop", ["die"], KILLED)):
        (ROOT / task).mkdir()
        program("own_loop.py", task, ROOT / task, *more).wait(status)
    operations = [posted("post it", name="first"), posted("red", name="second")]
    common = {"snapshots": [{"files": {"log": file("red")}}], "prompt": "A loop"}
    expect("loop", "completed", operations, answer="post it, red", **common)
    expect("cut-loop", "waiting", operations[:1], **common)


def changed_path():
    program("mishaps.py", "changed", "old").wait(KILLED)
    program("mishaps.py", "changed", "new").wait(3)
    rig.cli("accept", "changed", "--note", "a new version")
    program("mishaps.py", "changed", "new").wait()
    expect("changed", "waiting", [posted("old"), posted("new")], prompt="changed")


def silent():
    running = program("mishaps.py", "silent")
    await_event("silent", "lease_expired")
    running.process.send_signal(signal.SIGCONT)
    running.wait()
    expect("silent", "completed", [posted("awake")], prompt="silent")


def set_back():
    running = program("mishaps.py", "set-back")
    await_event("set-back", "approval_requested")
    rig.cli("approve", "set-back", "op-1")
    running.wait()
    expect("set-back", "completed", [posted("rent", "pay")], prompt="set-back")


def waits_for(task, topic):
    return any(wait["topic"] == topic for wait in rig.show(task)["waits"])


def tree():
    """One child has finished. The other waits for a message, and the parent for that child."""
    worker = rig.start("up", "--tools", PROGRAMS / "app.py")
    rig.cli("start", "release", "--id", "tree", "--tools", PROGRAMS / "app.py", "--pool", "default", "--detach")
    rig.cli("send", "tree", "green", "--topic", "ci")
    eventually(lambda: len(rig.show("tree")["children"]) == 2, "the children", pause=0.5)
    finished, waiting = (child["id"] for child in rig.show("tree")["children"])
    eventually(lambda: waits_for(waiting, "go"), "the child's wait", pause=0.5)
    worker.process.terminate()
    worker.wait()
    children = [{"id": finished, "status": "completed"}, {"id": waiting, "status": "waiting"}]
    operations = [posted("green"), posted("bill 0"), posted("bill 1"), op("review"), op("ship")]
    expect("tree", "waiting", operations, prompt=..., children=children, waits=[{"child": waiting}])
    expect(finished, "completed", prompt=..., parent="tree", answer="a.py is fine")
    expect(waiting, "waiting", [posted("packed")], prompt=..., parent="tree", waits=[{"topic": "go"}])


def scheduled():
    """Its first run waits for a message, so later times are skipped."""

    def listed():
        return next(each for each in rig.cli("schedule", "list", "--json").json if each["name"] == "often")

    worker = rig.start("up", "--tools", PROGRAMS / "app.py")
    for name, cron in (("often", "* * * * * *"), ("removed", "0 0 29 2 *")):
        rig.cli("schedule", "add", name, cron, "--", "start", "ship", "--tools", PROGRAMS / "app.py")
    rig.cli("schedule", "remove", "removed")
    eventually(lambda: listed()["skipped"], "a skipped time", pause=0.5)
    run = listed()["last_run"]
    eventually(lambda: waits_for(run, "go"), "the run's wait", pause=0.5)
    worker.process.terminate()
    worker.wait()
    expect(run, "waiting", [posted("packed")], prompt=..., waits=[{"topic": "go"}])
    schedules["often"] = {"cron": "* * * * * *", "zone": "UTC", "pool": "default", "runs": 1, "last_run": run}


SCENES = own_loops, changed_path, silent, set_back, tree, scheduled
