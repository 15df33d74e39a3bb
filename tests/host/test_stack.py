"""The embedded stack, and the services as separate processes."""

import json
import shutil
import signal
import stat

import psutil
import pytest

from support.rig import SERVICE_TOOLS, eventually, ledger, lives
from support.scripts import DONE, use, write
from support.trees import contents, wipe

SERVICES = ["nats", "control", "reconciler", "projector", "agent", "snapshotter", "executor"]


def named(rig, name):
    return [process for process in rig.processes() if process.name() == name]


def test_the_server_is_on_loopback_private_and_syncs(rig):
    rig.cli(*rig.task([write("a", "1"), DONE], tools=None))

    (server,) = named(rig, "nats-server")
    assert {c.laddr.ip for c in server.net_connections() if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert json.loads((rig.home / "run/nats.conf").read_text())["jetstream"]["sync_interval"] == "always"
    password = (rig.home / "keys/nats.password").read_text()
    assert password not in " ".join(server.cmdline())
    for path in (rig.home, rig.home / "run/nats.url", rig.home / "run/nats.conf", *(rig.home / "keys").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    address = (rig.home / "run/nats.url").read_text().strip().rpartition("@")[2]
    refused = rig.cli("list", env={"DEADRECKON_NATS_URL": f"nats://deadreckon:wrong@{address}"}, status=1)
    assert "Authorization" in refused.err
    assert "wrong" not in refused.err


def test_two_runs_at_once_and_the_one_that_started_the_server_ends_first(rig, service):
    rig.env["DEADRECKON_IDLE_SECONDS"] = "0.2"
    gates = [service.hold(name, "after") for name in "ab"]
    runs = []
    for name, gate in zip("ab", gates, strict=True):
        runs.append(rig.start(*rig.task([use("keyed", text=name), DONE], id=name, workspace=False)))
        gate.reached()
    assert rig.sql("SELECT task, state FROM operations ORDER BY 1") == [{"task": t, "state": "attempted"} for t in "ab"]

    for gate, run in zip(gates, runs, strict=True):
        gate.open()
        run.wait()

    assert service.texts() == ["a", "b"]
    eventually(lambda: not rig.processes(), "the idle server's exit")
    assert [task["status"] for task in rig.cli("list", "--json").json] == ["completed"] * 2


def test_a_run_outlives_the_death_of_the_server_and_of_the_shared_services(rig, service):
    gates = [service.hold(name, "after") for name in "ab"]
    run = rig.start(*rig.task([use("keyed", text="a"), use("keyed", text="b"), DONE]))
    for gate, victim in zip(gates, ("nats-server", "services"), strict=True):
        gate.reached()
        (server,) = named(rig, "nats-server")
        (server if victim == "nats-server" else server.parent().parent()).kill()
        eventually(lambda: not lives(server), "the server's end")  # noqa: B023
        gate.open()

    assert run.wait().json["status"] == "completed"
    assert service.texts() == ["a", "b"]


@pytest.mark.slow
def test_each_service_alone_and_a_new_executor_takes_over(rig, service):
    served = {name: rig.start("serve", name, "--tools", SERVICE_TOOLS).says("ready") for name in SERVICES}
    gate = service.hold("pay", "after")
    run = rig.start(*rig.task([write("a", "1"), use("looked_up", text="pay"), DONE], "--pool", "default", tools=None))
    gate.reached()
    served["executor"].kill()
    wipe(rig.workspace)

    rig.start("serve", "executor", "--tools", SERVICE_TOOLS)

    assert ledger(run.wait().json) == [("write_file", "confirmed", 1), ("looked_up", "confirmed", 1)]
    assert (service.texts(), contents(rig.workspace)) == (["pay"], {"a": "1"})
    assert rig.sql("SELECT epoch, workspace, outcome FROM recoveries") == [
        {"epoch": 2, "workspace": "restored", "outcome": "recovered"}
    ]
    assert not (rig.home / "logs/services.log").exists(), "nothing had to be started in the background"


@pytest.mark.slow
def test_up_serves_a_waiting_task_and_ends_cleanly(rig):
    rig.env["DEADRECKON_IDLE_SECONDS"] = "0.2"
    waiting = rig.cli(*rig.task([write("a", "1"), DONE], "--pool", "default", "--wait", 0, tools=None), status=4)
    assert "no worker of pool default" in waiting.err
    eventually(lambda: not rig.processes())

    up = rig.start("up").says("ready")
    assert "completed" in rig.cli("events", "t", "--follow").out
    up.process.send_signal(signal.SIGTERM)

    up.wait()
    assert contents(rig.workspace) == {"a": "1"}
    eventually(lambda: not rig.processes())


def test_a_server_of_the_users_own(rig, nats_url):
    rig.env["DEADRECKON_NATS_URL"] = nats_url

    assert rig.cli(*rig.task([write("a", "1"), DONE], tools=None)).json["status"] == "completed"
    assert rig.sql("SELECT status FROM tasks") == [{"status": "completed"}]
    assert not (rig.home / "nats").exists()


@pytest.mark.slow
def test_the_documented_backup_is_enough(rig):
    run = rig.task([write("a", "1"), write("b", "2"), DONE], tools=None)
    rig.crash("after:operation_confirmed:1", *run)
    rig.kill_everything()
    for name in ("nats", "store", "keys"):
        shutil.copytree(rig.home / name, rig.root / "new-home" / name)
    wipe(rig.home)
    wipe(rig.workspace)

    rig.cli(*run, env={"DEADRECKON_HOME": str(rig.root / "new-home"), "DEADRECKON_LEASE_SECONDS": "2"})

    assert contents(rig.workspace) == {"a": "1", "b": "2"}


def test_a_home_inside_the_workspace_is_neither_kept_nor_restored(rig):
    rig.env["DEADRECKON_HOME"] = str(rig.workspace / ".state")
    run = rig.task([write("a", "1"), use("read_file", path=".state/keys/master.key"), DONE], tools=None)
    rig.crash("after:operation_confirmed:1", *run)
    (rig.workspace / "a").unlink()

    task = rig.cli(*run).json

    assert (task["snapshot"]["entries"], (rig.workspace / "a").read_text()) == (1, "1")
    assert ledger(task)[1] == ("read_file", "failed", 1)


@pytest.mark.slow
def test_one_live_task_a_folder(rig, service):
    gate = service.hold("a", "after")
    first = rig.start(*rig.task([use("keyed", text="a"), DONE], id="first"))
    gate.reached()

    (rig.workspace / "inner").mkdir()
    for folder, message in (
        (rig.workspace, "the task first"),
        (rig.workspace / "inner", "the task first"),
        (rig.root, "inside"),
    ):
        assert message in rig.cli(*rig.task([DONE], "--workspace", folder, id="second", workspace=False), status=1).err
    gate.open()
    first.wait()
    rig.cli(*rig.task([DONE], id="second"))
