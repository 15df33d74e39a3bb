"""The one test that the client and every adapter must pass, on the example that users read.

The example takes the task's id and the workspace as arguments. It asks OPENAI_BASE_URL, and offers the tools
`write_note(path, text)` and `file_ticket(text)`; the latter posts to SERVICE_URL and can be looked up there.
"""

import sys
from pathlib import Path

from support.scripts import use
from support.trees import contents, wipe

EXAMPLES = Path(__file__).parents[2] / "examples"


def check(rig, service, model, example):
    model.script = [
        use("write_note", path="one", text="1"),
        use("file_ticket", text="red"),
        use("write_note", path="two", text="2"),
        {"text": "Filed."},
    ]
    rig.env["DEADRECKON_WAIT"] = "10"  # so that closing does not wait out the ticket's last check
    command, accepted = [sys.executable, EXAMPLES / example, "t", rig.workspace], service.hold("red", "after")
    first = rig.launch(command)
    try:
        accepted.reached()
    finally:
        first.kill()
        print(first.err)
    before = contents(rig.workspace)
    wipe(rig.workspace)

    for _ in range(2):  # the second finds all of it done
        assert "Filed." in rig.launch(command).wait().out
        assert (service.texts(), len(service.requests), model.answered) == (["red"], 1, [1, 2, 3, 4])
    assert before.items() < contents(rig.workspace).items()
    assert {path.name: path.read_text() for path in rig.workspace.iterdir()} == {"one": "1", "two": "2"}
    task = rig.show()
    assert (task["status"], task["turns"]) == ("completed", 4)
    assert [op["state"] for op in task["operations"]] == ["confirmed"] * 3
