"""The server loses events that it acknowledged. Real processes, and the server's real files."""

import random
import shutil
import sys

import pytest

from deadreckon.host import nats_server
from support.ports import free_ports
from support.rig import SERVICE_TOOLS, ledger
from support.scripts import DONE, use

PAYS = [use("bare", text="first"), use("bare", text="second"), DONE]
slow = pytest.mark.slow


def block(rig):
    (found,) = (rig.home / "nats").rglob("*.blk")
    return found


def rewrite(change):
    def harm(rig):
        data = block(rig).read_bytes()
        block(rig).write_bytes(damaged := change(data))
        return damaged

    return harm


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


def older_copy(rig):
    shutil.rmtree(rig.home / "nats")
    shutil.copytree(rig.root / "older", rig.home / "nats")


HARMS = {
    "a byte of the first event": rewrite(lambda data: flipped(data, 100)),
    "a byte of a claim": rewrite(lambda data: flipped(data, data.rindex(b'"attempt_started"'))),
    "a byte of an intent": rewrite(lambda data: flipped(data, data.index(b'"second"'))),
    "the last byte": rewrite(lambda data: flipped(data, len(data) - 1)),
    "a length": rewrite(lambda data: flipped(data, 2)),
    "a zeroed tail": rewrite(lambda data: data[: (at := data.index(b'"second"'))] + bytes(len(data) - at)),
    "a cut tail": rewrite(lambda data: data[: data.index(b'"second"')]),
    "no block": lambda rig: block(rig).unlink(),
    "no stream": lambda rig: shutil.rmtree(block(rig).parents[1]),
    "no folder": lambda rig: shutil.rmtree(rig.home / "nats"),
    "an older copy": older_copy,
}


def broken(rig):
    return [each["detail"] for each in rig.cli("doctor", "--json", status=1).json if each["result"] == "broken"]


def statuses(rig):
    return {task["id"]: task["status"] for task in rig.cli("list", "--json").json}


@pytest.mark.parametrize(
    "harm", [name if name == "a byte of an intent" else pytest.param(name, marks=slow) for name in HARMS]
)
def test_a_loss_holds_the_task_and_repeats_nothing(rig, service, harm):
    run = rig.task(PAYS, workspace=False)
    if harm == "an older copy":
        rig.crash("after:operation_confirmed:1", *run)
        rig.kill_everything()
        shutil.copytree(rig.home / "nats", rig.root / "older")
    rig.cli(*run)
    rig.kill_everything()
    damaged = HARMS[harm](rig)

    again = rig.start(*run)
    again.process.wait(60)

    assert (service.texts(), again.process.returncode) == (["first", "second"], 3), again.err
    assert "deadreckon repair t" in again.err
    assert [detail.partition(":")[0] for detail in broken(rig)] == ["t"]
    if damaged and harm != "a cut tail":
        assert [path.read_bytes() for path in (rig.home / "damaged").iterdir()] == [damaged]


@slow
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.matrix) for seed in range(2, 6))])
def test_any_byte_after_an_orderly_stop(rig, service, seed):
    rig.env["DEADRECKON_IDLE_SECONDS"] = "0.2"
    rig.cli(*rig.task(PAYS, workspace=False))
    for process in rig.processes():
        process.wait(60)
    rewrite(lambda data: flipped(data, random.Random(seed).randrange(len(data))))(rig)

    assert statuses(rig) == {"t": "needs_decision"}


@slow
def test_tasks_that_vanished_are_listed_and_none_starts_afresh(rig, service):
    runs = [rig.task([use("bare", text=str(id)), DONE], id=id, workspace=False) for id in (None, "Fix", "fix")]
    for run in runs:
        rig.cli(*run)
    rig.cli(*rig.task([DONE], id="erased", workspace=False))
    rig.cli("erase", "erased")
    before = statuses(rig)
    rig.kill_everything()
    shutil.rmtree(rig.home / "nats")

    assert statuses(rig) == dict.fromkeys(before, "needs_decision") | {"erased": "stopped"}
    held = [item for item in rig.cli("inbox", "--json").json if item["kind"] == "held"]
    assert ["op-1 bare" in item["evidence"][0] for item in held] == [True] * 3
    for run in runs:
        rig.cli(*run, status=3)
    assert len(service.texts()) == 3
    assert {row["task"] for row in rig.sql("attention")} == before.keys() - {"erased"}


@slow
def test_a_backup_is_a_way_on_and_the_marks_say_what_it_lacks(rig, service):
    rig.cli(*rig.task([use("bare", text="a"), DONE], id="before", workspace=False))
    rig.cli("backup", "create", rig.root / "backup")
    rig.cli(*rig.task([use("bare", text="b"), DONE], id="after", workspace=False))
    rig.kill_everything()
    shutil.rmtree(rig.home / "nats")
    assert len(broken(rig)) == 2

    assert rig.cli("backup", "restore", rig.root / "backup", "--json").json["held"] == ["after"]

    assert statuses(rig) == {"before": "completed", "after": "needs_decision"}


@slow
def test_kills_and_an_erasure_raise_no_alarm(rig, service):
    run = rig.task([use("keyed", text="a"), use("keyed", text="b"), DONE], workspace=False)
    for point in ("after:lease_acquired:1", "after:attempt_started:1", "before:operation_confirmed:1"):
        rig.crash(point, *run)
        rig.kill_everything()
    rig.cli(*run)
    rig.cli("run", "a private matter", "--id", "gone", "--model", rig.script([DONE]))
    rig.cli("erase", "gone")
    rig.kill_everything()

    assert statuses(rig) == {"t": "completed", "gone": "stopped"}
    rig.cli("doctor")
    assert not (rig.home / "damaged").exists()
    assert not [path for path in (rig.home / "marks").rglob("*.*") if b"private" in path.read_bytes()]


@slow
def test_a_repair_lets_the_agent_go_on_and_what_was_lost_is_not_done_again(rig, service):
    run = rig.task(PAYS, workspace=False)
    rig.cli(*run)
    rig.kill_everything()
    HARMS["a cut tail"](rig)

    rig.cli("repair", "t", "--note", "both are there", "--resume", status=3)
    rig.cli("resolve", "t", "op-2", "--as", "happened", "--note", "it is there", "--resume")

    assert service.texts() == ["first", "second"]
    assert ledger(rig.show())[:2] == [("bare", "confirmed", 1)] * 2
    rig.cli("audit", "export", "t", "-o", rig.root / "bundle")
    assert "lost events" in rig.cli("audit", "verify", rig.root / "bundle").out
    rig.cli("doctor")


PROGRAM = f"""
import asyncio, runpy, deadreckon
bare = runpy.run_path({SERVICE_TOOLS!r})["bare"]
async def main():
    async with deadreckon.connect() as client, client.task("t") as task:
        for text in ("first", "second"):
            await task.call(text, bare, text=text)
asyncio.run(main())
"""


@slow
def test_a_program_makes_again_only_the_lost_call_that_did_not_happen(rig, service):
    def run():
        command = rig.launch([sys.executable, "-c", PROGRAM])
        return command.process.wait(60), command.err

    assert run()[0] == 0
    rig.kill_everything()
    shutil.rmtree(rig.home / "nats")

    assert (run()[0] != 0, service.texts()) == (True, ["first", "second"])
    rig.cli("repair", "t", "--note", "looked")
    assert (run()[0] != 0, service.texts()) == (True, ["first", "second"])
    rig.cli("resolve", "t", "op-1", "--as", "happened", "--note", "it is there")
    rig.cli("resolve", "t", "op-2", "--as", "not-happened", "--retry", "--note", "it was taken back")
    assert run() == (0, "")
    assert service.texts() == ["first", "second", "second"]


def run_after_a_loss(rig, body, lost_from):
    """Gives a way to run the program again, with an argument, once the log is cut and repaired."""
    source = f"import runpy, sys, deadreckon\nbare = runpy.run_path({SERVICE_TOOLS!r})['bare']\n"
    source += "sys.excepthook = lambda kind, error, trace: print(error, file=sys.stderr)\n"
    source += "with deadreckon.connect() as client, client.task('t', workspace='workspace') as task:\n"
    (rig.root / "app.py").write_text(source + "".join(f"    {line}\n" for line in body))
    rig.launch([sys.executable, "app.py", "first"]).wait()
    rig.kill_everything()
    rewrite(lambda data: data[: data.index(lost_from)])(rig)
    rig.cli("repair", "t", "--note", "looked")
    return lambda: rig.launch([sys.executable, "app.py", "second"])


@slow
def test_a_program_whose_decision_is_lost_takes_no_other_branch(rig, service):
    body = ["choice = task.step('decide', lambda: sys.argv[1])", "task.call(choice, bare, text=choice)"]
    again = run_after_a_loss(rig, body, b'"decide"')
    rig.cli("resolve", "t", "op-1", "--as", "happened", "--note", "it is there")

    assert "came to 'second' without 'first'" in again().wait(1).err
    assert service.texts() == ["first"]


@slow
def test_a_step_that_is_lost_does_not_write_twice(rig):
    body = ["for name in ('one', 'two'): task.step(name, lambda: open('workspace/lines', 'a').write(name))"]
    again = run_after_a_loss(rig, body, b'"two"')

    assert "the log has lost events" in again().wait(1).err
    rig.cli("resume", "t", "--files", "restore", status=4)
    again().wait()
    assert (rig.workspace / "lines").read_text() == "onetwo"


@slow
def test_a_server_of_the_users_own_loses_its_data_under_a_live_pool(rig, service):
    (port,) = free_ports(1)
    (rig.root / "own.conf").write_text(f"listen: 127.0.0.1:{port}\njetstream {{store_dir: own, sync_interval: always}}")
    rig.env |= {"DEADRECKON_NATS_URL": f"nats://127.0.0.1:{port}", "DEADRECKON_NATS_SYNC_ALWAYS": "true"}

    def start():
        return rig.launch([nats_server.find_binary(), "--config", "own.conf"]).says("Server is ready")

    server, gate = start(), service.hold("second", "after", answer=True)
    rig.cli("list")
    server.kill()
    shutil.copytree(rig.root / "own", rig.root / "older")
    server = start()
    pool = rig.start("up", "--tools", SERVICE_TOOLS).says("ready")
    rig.start(*(run := rig.task(PAYS, "--pool", "default", tools=None, workspace=False)))
    gate.reached()
    server.kill()
    shutil.rmtree(rig.root / "own")
    shutil.copytree(rig.root / "older", rig.root / "own")
    start()
    gate.open()

    rig.cli(*run, status=3)
    rig.cli(*rig.task([use("bare", text="other"), DONE], "--pool", "default", id="u", tools=None, workspace=False))

    assert service.texts() == ["first", "second", "other"]
    assert [detail.partition(":")[0] for detail in broken(rig)] == ["t"]
    assert "Traceback" not in pool.err, pool.err
