"""A pool's workers as real processes that are paused, killed and drained."""

import os
import signal
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from support.compose import metrics
from support.rig import SERVICE_TOOLS, eventually, ledger
from support.scripts import DONE, use, write
from support.trees import contents, walk

WORKER = ["serve", "agent", "executor", "snapshotter", "--tools", SERVICE_TOOLS]


def pooled(rig, replies, *more):
    return rig.task(replies, "--pool", "default", "--from", rig.workspace, *more, tools=None, workspace=False)


@pytest.mark.slow
def test_a_paused_worker_moves_nothing_and_cannot_touch_the_new_workspace(rig, service):
    rig.env["DEADRECKON_LEASE_SECONDS"] = "2"
    paused, gate = rig.start(*WORKER).says("ready"), service.hold("pay", "after", answer=True)
    run = rig.start(*pooled(rig, [write("a", "1"), use("scribble", text="pay"), write("b", "2"), DONE]))
    gate.reached()
    os.kill(paused.process.pid, signal.SIGSTOP)
    rig.start(*WORKER)
    run.wait(3)
    task = rig.cli("resolve", "t", "op-2", "--as", "unknown", "--note", "no idea", "--resume", "--json", status=3).json
    eventually(lambda: rig.events()[-1]["type"] == "lease_released")
    workspace, finished = rig.home / "workspaces" / os.path.basename(task["workspace"]), len(rig.events())
    before = walk(workspace)

    gate.open()
    os.kill(paused.process.pid, signal.SIGCONT)

    late = eventually(lambda: [event for event in rig.events()[finished:] if event["type"] == "operation_confirmed"])
    assert [(event["actor"], "snapshot" in event["body"]) for event in late] == [("reconciler", False)]
    assert rig.events()[finished]["type"] == "evidence_recorded"
    after = rig.show()
    assert "late_receipt" in [evidence["kind"] for evidence in after["operations"][1]["evidence"]]
    assert (after["snapshot"]["id"], walk(workspace)) == (task["snapshot"]["id"], before)
    assert contents(workspace) == {"a": "1", "b": "2"}
    assert contents(rig.home / "workspaces/t") == {"a": "1", "scribbled": "pay"}
    assert service.texts() == ["pay"]


@pytest.mark.slow
def test_in_place_a_paused_tool_that_writes_is_waited_for(rig, service):
    rig.env["DEADRECKON_LEASE_SECONDS"] = "2"
    paused, gate = rig.start(*WORKER).says("ready"), service.hold("line", "after")
    run = rig.start(
        *rig.task([use("append", text="line"), DONE], "--pool", "default", "--files", "restore", tools=None)
    )
    gate.reached()
    os.kill(paused.process.pid, signal.SIGSTOP)
    rig.start(*WORKER)

    run.says("may still write in the workspace")
    paused.kill()

    assert (run.wait().json["status"], contents(rig.workspace)) == ("completed", {"journal": "line\n"})


@pytest.mark.slow
def test_sigterm_drains(rig, service):
    leaving, gate = rig.start(*WORKER).says("ready"), service.hold("pay", "after", answer=True)
    run = rig.start(*pooled(rig, [use("bare", text="pay"), write("a", "1"), DONE]))
    gate.reached()
    rig.start(*WORKER).says("ready")

    leaving.process.terminate()
    leaving.says("draining")
    gate.open()

    leaving.wait()
    assert ledger(run.wait().json) == [("bare", "confirmed", 1), ("write_file", "confirmed", 1)]
    leases = [event["type"] for event in rig.events() if event["type"].startswith("lease")]
    assert leases[:3] == ["lease_acquired", "lease_released", "lease_acquired"]


@pytest.mark.slow
def test_a_snapshotter_that_dies_in_a_restore_is_replaced(rig):
    for name in "abc":
        (rig.workspace / name).write_text(name)
    for name in ("agent", "executor"):
        rig.start("serve", name)
    first = rig.start("serve", "snapshotter")
    rig.cli(*pooled(rig, [DONE, DONE]))
    first.kill()
    (rig.home / "workspaces/t").rename(rig.root / "gone")
    dying = rig.start("serve", "snapshotter", crash="after:restored_file:2").says("ready")
    run = rig.start("send", "t", "more", "--resume", "--json")
    dying.wait(-signal.SIGKILL)

    rig.start("serve", "snapshotter")

    assert (run.wait().json["status"], contents(rig.home / "workspaces/t")) == ("completed", {n: n for n in "abc"})


@pytest.mark.slow
def test_metrics_tell_failures_apart_and_health_follows_the_log(rig, service):
    up = rig.start("up", "--tools", SERVICE_TOOLS, "--listen", "0", "--json").says("ready")
    url = up.json["monitor"]
    service.hold("pay", "after").open()
    rig.cli(*pooled(rig, [write("a", "1"), use("bare", text="pay"), DONE]), status=3)
    eventually(lambda: rig.events()[-1]["type"] == "lease_released")
    for pack in [path for path in (rig.home / "store").rglob("*") if path.is_file()]:
        pack.unlink()
    (rig.home / "workspaces/t").rename(rig.root / "gone")
    rig.cli("resume", "t", status=1)
    rig.sql("SELECT 1")

    figures = metrics(url)

    phases = ("authorization", "snapshot", "restore", "replay")
    assert [figures["deadreckon_failures_total", phase] for phase in phases] == [0, 0, 1, 0]
    assert [figures["deadreckon_unknown_operations", age] for age in ("0s", "1h")] == [1, 0]
    assert figures["deadreckon_requests_total", "commands"] == 2
    eventually(lambda: metrics(url)["deadreckon_projector_lag_events",] == 0)
    assert build_opener(ProxyHandler({})).open(f"{url}/healthz").read() == b"ok\n"


def test_health_fails_without_the_server(rig):
    server = rig.start("serve", "nats").says("ready")
    env = {"DEADRECKON_NATS_URL": (rig.home / "run/nats.url").read_text().strip()}
    url = rig.start("serve", "agent", "--listen", "0", "--json", env=env).says("ready").json["monitor"]

    server.kill()

    eventually(lambda: metrics(url)["deadreckon_healthy", "agent"] == 0)
    with pytest.raises(HTTPError, match="503"):
        build_opener(ProxyHandler({})).open(f"{url}/healthz")
