"""These come first. The home that is frozen is a restored one, and a prune takes every task that has finished."""

from frozen.scenes.stage import KILLED, ROOT, expect, rig, run, schedules, tasks
from support.scripts import DONE, use, write


def restored():
    elsewhere = {"DEADRECKON_HOME": str(ROOT / "lost-home")}
    for task in ("held", "released"):
        run(task, [DONE], crash="after:recovery_finished:1", status=KILLED, env=elsewhere)
    plan = "run", "Tidy up", "--model", "openai:any", "--pool", "none"
    rig.cli("schedule", "add", "nightly", "30 2 * * *", "--tz", "Europe/Berlin", "--", *plan, env=elsewhere)
    rig.cli("backup", "create", ROOT / "earlier.backup", env=elsewhere)
    rig.kill_everything()
    rig.cli("backup", "restore", ROOT / "earlier.backup")
    expect("held", "needs_decision")
    schedules["nightly"] = {"cron": "30 2 * * *", "zone": "Europe/Berlin", "pool": "none", "owner": "ada", "runs": 0}


def pruned():
    run("pruned", [write("a", "gone"), use("post", text="pruned"), DONE], files=True)
    rig.cli("prune", "--older-than", "0s")
    expect("pruned", "completed", prompt="", answer=...)
    tasks["pruned"]["listed"] = False


def released():
    rig.cli("release", "released", "--note", "checked", "--resume")
    expect("released", "completed")


SCENES = restored, pruned, released
