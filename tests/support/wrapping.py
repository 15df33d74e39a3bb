"""`deadreckon wrap` in a rig."""

import shutil


def wrap(rig, *command, id="t"):
    return ["wrap", "--id", id, "--workspace", rig.workspace, "--", *command]


def killed_at(gate, rig, arguments, *, wipe=()):
    rig.start(*arguments)
    gate.reached()
    rig.kill_everything()
    gate.open()
    for folder in wipe:
        shutil.rmtree(folder)


def requests(rig, task="t"):
    return [(op["id"], op["state"]) for op in rig.show(task)["operations"] if op["tool"] == "http.write"]


def answer(rig, verb, *more, task="t"):
    """The one question about an operation."""
    (item,) = [each for each in rig.show(task)["inbox"] if each["op"]]
    rig.cli(verb, task, item["op"], "--note", "checked", *more)
    return item
