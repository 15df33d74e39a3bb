"""What `start` and `stop` print for a tree of tasks."""

import pytest

from support.rig import eventually
from support.scripts import DONE, shell, use

pytestmark = pytest.mark.slow
APP = """
import deadreckon
from deadreckon import Rejected, program, tool
@tool(key_ttl=60)
def bill(n: int):
    if n == 50:
        raise Rejected("no such customer")
@tool(approval=True)
def pay(): ...
@program
async def leaf(task):
    await task.call("pay", pay)
    return "paid"
@program
async def billing(task):
    await task.map("bill", bill, [{"n": n} for n in range(60)], return_exceptions=True)
    await (await task.spawn("leaf", leaf)).result()
@program
async def asking(task, model: str):
    await (await task.spawn("ask", deadreckon.agent, prompt="go", model=model)).result()
"""


def test_start_counts_a_maps_items_and_ends_with_a_childs_question(rig):
    (rig.root / "app.py").write_text(APP)

    said = rig.cli("start", "billing", "--id", "t", "--tools", "app.py", status=3).err

    assert "map bill: 59 done, 1 failed" in said
    assert "no such customer" in said
    assert len(said.splitlines()) < 40
    (approve,) = [line.split() for line in said.splitlines() if "deadreckon approve" in line]
    assert rig.cli("show", "t").out.startswith(f"t: needs_decision: its child {approve[2]}")
    assert rig.cli(*approve[1:]).err.endswith("deadreckon resume t\n")
    assert rig.cli("resume", approve[2]).err.endswith(
        "t waits for this. No worker has it. To go on: deadreckon resume t\n"
    )
    rig.cli("resume", "t")


def test_stop_waits_for_a_childs_command_and_job_and_names_them(rig):
    (rig.root / "app.py").write_text(APP)
    started = rig.root / "started"
    model = rig.script([use("start_job", command="sleep 300"), shell(f"touch {started}; sleep 300"), DONE])
    arguments = "--tools", "app.py", "--workspace", rig.workspace, "--args", f'{{"model": "{model}"}}'
    run = rig.start("start", "asking", "--id", "t", *arguments)
    eventually(started.exists)
    child = rig.cli("show", "t", "--json").json["children"][0]["id"]

    said = rig.cli("stop", "t", "--all").out

    assert f"was in flight: {child} op-2 shell, which " in said
    assert "still under way" not in said
    assert f"ended: {child} job-1 (sleep 300)" in said
    assert "still running: no jobs" in said
    run.wait(1)
