"""Copied and moved homes, new host names, forked children, and output that nobody watches."""

import subprocess
import sys

import pytest

from deadreckon.schemas import limits
from support.rig import eventually, lives
from support.scripts import DONE, shell, use, write
from support.trees import contents

pytestmark = pytest.mark.slow


def kill_ours(rig):
    ours = [p for p in rig.processes() if p.name() == "nats-server" or "deadreckon" in p.cmdline()]
    for action in ("suspend", "kill"):
        for process in ours:
            getattr(process, action)()
    eventually(lambda: not any(map(lives, ours)))


def types(rig):
    return [event["type"] for event in rig.events()]


def test_a_copy_ends_nothing_and_holds_what_was_live(rig):
    rig.cli(*rig.task([DONE], id="done", tools=None, workspace=False))
    wait = f"while [ ! -e {rig.root}/go ]; do sleep 0.05; done; echo whole"
    run = rig.start(*rig.task([use("start_job", command="sleep 906"), shell(f"touch began; {wait}"), DONE], tools=None))
    eventually((rig.workspace / "began").exists)
    subprocess.run(["cp", "-a", rig.home, rig.root / "copy"], check=True)
    copy = {"DEADRECKON_HOME": str(rig.root / "copy")}

    listed = {each["id"]: each["status"] for each in rig.cli("list", "--json", env=copy).json}
    rig.cli("stop", "t", "--all", env=copy, status=4)  # the job is another host's
    rig.cli(*rig.task([DONE], id="new", tools=None, workspace=False), env=copy)

    assert rig.running("sleep", "906")
    (rig.root / "go").touch()
    assert run.wait().json["operations"][1]["receipt"] == "whole\n"
    assert listed == {"done": "completed", "t": "needs_decision"}
    assert "task_held" in rig.cli("events", "t", "--json", env=copy).out
    assert sorted(each["id"] for each in rig.cli("list", "--json").json) == ["done", "t"]


def test_a_copy_sends_nothing_that_the_original_has_sent_since(rig, service):
    run = rig.task([write("a", "1"), use("bare", text="pay"), DONE], "--from", rig.workspace, workspace=False)
    rig.crash("after:operation_confirmed:1", *run)
    rig.kill_everything()
    subprocess.run(["cp", "-a", rig.home, rig.root / "copy"], check=True)
    rig.cli(*run)
    rig.env["DEADRECKON_HOME"] = str(rig.root / "copy")

    rig.start(*run).process.wait()

    assert (service.texts(), rig.show()["status"]) == (["pay"], "needs_decision")
    rig.cli("release", "t", "--note", "checked")
    rig.kill_everything()
    assert (rig.show()["status"], types(rig).count("task_held")) == ("waiting", 1)


@pytest.mark.parametrize("change", ["moved", "chmod", "host name", "host name and boot"])
def test_it_is_still_the_same_home_on_the_same_host(rig, service, change):
    gate = service.hold("pay", "before")
    arguments = rig.task([write("a", "1"), use("settled", text="pay"), DONE])
    rig.start(*arguments)
    gate.reached()
    rig.kill_everything()
    if change == "moved":
        rig.env["DEADRECKON_HOME"] = str(rig.home.rename(rig.root / "renamed"))
    elif change == "chmod":
        subprocess.run(["chmod", "-R", "u+r", rig.home], check=True)
    else:
        source = "import socket\nsocket.gethostname = lambda: 'on-another-network'\n"
        if "boot" in change:
            from deadreckon.host import system

            if not system.machine_id():
                pytest.skip("needs a machine with an id")
            source += "from deadreckon.host import system\nsystem.process_space = lambda: 'another boot'\n"
        (rig.root / "sitecustomize.py").write_text(source)
        rig.env["PYTHONPATH"] += f":{rig.root}"

    assert rig.cli(*arguments).json["status"] == "completed"
    assert (service.texts(), contents(rig.workspace)) == (["pay"], {"a": "1"})


@pytest.mark.parametrize("kind", ["start_job", "shell"])
def test_output_is_limited_with_nobody_watching(rig, kind):
    flood = f"touch began; while [ ! -e go ]; do sleep 0.05; done; head -c {600 * limits.MIB} /dev/zero"
    run = rig.start(*rig.task([use(kind, command=f"{flood}; touch over; sleep 907"), DONE], tools=None))
    eventually((rig.workspace / "began").exists)
    if kind == "start_job":
        run.wait()
    kill_ours(rig)

    (rig.workspace / "go").touch()
    eventually(lambda: (rig.workspace / "over").exists() or not rig.processes())

    (output,) = rig.home.glob("spool/t/*.out")
    size = output.stat().st_size
    assert size <= limits.VALUE_BYTES + limits.KIB
    eventually(lambda: not rig.processes(), "the command's end")
    if kind == "start_job":
        assert rig.show()["jobs"][0]["state"] == "stopped"
    output.unlink()


POOLED = """
import multiprocessing, os, pathlib, sys, time
import deadreckon
from support.service_tools import find, request

def post(key):
    if not os.path.exists("sender"):
        pathlib.Path("sender").write_text(str(os.getpid()))
        while not os.path.exists("go"):
            time.sleep(0.02)
    return request("/", {"text": "pay", "marker": key})

@deadreckon.tool(effect="external", settle_within=0.2)
def pay(call: deadreckon.Call):
    return (pool or context.Pool(1)).apply(post, [call.key])

pay.lookup(find)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    pool = context.Pool(1) if sys.argv[2] == "before" else None
    with deadreckon.connect() as client, client.task("t", tools=[pay]) as task:
        task.call("pay", pay)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.matrix)])
@pytest.mark.parametrize("made", ["before", "after"])
def test_a_pools_process_is_ended_or_an_empty_lookup_proves_nothing(rig, service, method, made):
    (rig.root / "program.py").write_text(POOLED)
    program, note = [sys.executable, "program.py", method, made], rig.root / "sender"
    first = rig.launch(program)
    pid = int(eventually(lambda: note.exists() and note.read_text()))
    (sender,) = [process for process in rig.processes() if process.pid == pid]
    first.kill()

    status = rig.launch(program).process.wait(60)
    survived = lives(sender)
    (rig.root / "go").touch()
    eventually(lambda: not lives(sender) or len(service.texts()) > (status == 0))

    assert service.texts() == ["pay"]
    assert (survived, status == 0) == (made == "before", made == "after")
    assert "process is dead" in str(rig.events())
