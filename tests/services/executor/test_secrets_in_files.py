"""The model sees a mask in place of a secret. Writing the mask back must not destroy the secret."""

import json

from support.scripts import DONE, shell, use, write
from support.trees import contents, git

KEY, MASK = "sk-0123456789abcdefghij", "[secret OPENAI_API_KEY]"


def test_a_key_survives_whatever_way_its_mask_is_written_back(rig):
    for name in ("written", "edited", "by-shell"):
        (rig.workspace / name).write_text(f"KEY={KEY}\n")
    (rig.workspace / "unknown").write_text("KEY=known-to-an-earlier-run\n")
    (rig.workspace / "manual").write_text(f"It shows as {MASK}.\n")
    script = [
        use("read_file", path="written"),
        write("written", f"KEY={MASK}\nDEBUG=1\n"),
        use("edit_file", path="edited", old=f"KEY={MASK}", new=f"export KEY={MASK}"),
        write("manual", f"A key shows as {MASK}.\n"),
        shell(f"echo 'KEY={MASK}' >by-shell"),
        write("elsewhere", f"KEY={MASK}\n"),
        write("unknown", "KEY=[secret STRIPE_KEY]\n"),
        DONE,
    ]

    task = rig.cli(*rig.task(script, tools=None), env={"OPENAI_API_KEY": KEY}).json

    assert contents(rig.workspace) == {
        "written": f"KEY={KEY}\nDEBUG=1\n",
        "edited": f"export KEY={KEY}\n",
        "manual": f"A key shows as {MASK}.\n",
        "by-shell": f"KEY={KEY}\n",
        "unknown": "KEY=known-to-an-earlier-run\n",
    }
    assert [op["state"] == "confirmed" for op in task["operations"]] == [True] * 4 + [False] * 3
    assert KEY not in json.dumps(rig.events())


def test_a_token_in_a_remotes_address_is_not_recorded(rig):
    git(rig.workspace, "init", "-q")
    git(rig.workspace, "remote", "add", "origin", "https://me:telltale-1@example.invalid/a.git")
    git(rig.workspace, "remote", "add", "mirror", "https://telltale-0123456789@example.invalid/a.git")

    rig.cli(*rig.task([shell("git remote -v"), use("read_file", path=".git/config"), DONE], tools=None))

    recorded = json.dumps(rig.events())
    assert "example.invalid/a.git (fetch)" in recorded and "telltale" not in recorded
