"""Notifications with real processes, SIGKILL and a real receiver."""

import json
import time
from functools import partial
from pathlib import Path

import pytest

from support.compose import Compose
from support.ports import free_ports
from support.rig import eventually
from support.scripts import DONE, use
from support.webhook import Receiver

PAY = "@tool(key_ttl=3600, approval=True)\ndef pay(to: str):\n    return 'paid'\n"
KEY = "key-0123456789abcdef"
ELSEWHERE = {"DEADRECKON_CONFIG": "/dev/null"}


def paying(rig, url):
    (rig.root / "deadreckon.toml").write_text(f'[notify]\nurls = ["{url}/{KEY}"]\n')
    rig.env["DEADRECKON_IDLE_SECONDS"] = "0.3"
    return rig.task([use("pay", to="ada"), DONE], tools=rig.tools(PAY))


@pytest.mark.parametrize(
    "outage", [pytest.param(1, marks=pytest.mark.slow), pytest.param(60, marks=pytest.mark.matrix)]
)
@pytest.mark.timeout(300)
def test_an_approval_is_delivered_though_everything_was_killed_and_the_receiver_was_down(rig, outage):
    (port,) = free_ports(1)
    rig.crash("after:approval_requested:1", *paying(rig, f"http://127.0.0.1:{port}"))
    rig.kill_everything()
    # Any command brings the services back, even one that does not see the settings.
    rig.cli("list", env=ELSEWHERE)
    eventually(lambda: any(rig.home.glob("keys/notified/*/outage")), "a failed try")
    doctor = rig.cli("doctor", status=1, env=ELSEWHERE).out
    assert "ConnectionRefusedError" in doctor
    time.sleep(outage)  # the outage itself, with no command to keep the services alive

    with Receiver(port, held=True) as receiver:
        receiver.gate.reached()
        rig.kill_everything()  # now between the delivery and its receipt
        receiver.gate.open()
        rig.cli("list", env=ELSEWHERE)
        eventually(lambda: any(rig.home.glob("keys/notified/*/msg_*")), "the receipt")
        rig.cli("stop", "t")
        eventually(lambda: not rig.processes(), "the exit of the idle services")

    first, second = receiver.verified(rig.home / "keys/webhook.key")
    assert first == second
    matter = first[1]["data"]
    assert (matter["kind"], matter["args"], matter["commands"][0]) == (
        "approval",
        {"to": "ada"},
        "deadreckon approve t op-1",
    )
    stored = [path for folder in ("logs", "nats", "keys") for path in (rig.home / folder).rglob("*") if path.is_file()]
    assert KEY not in doctor
    assert [path for path in stored if KEY.encode() in path.read_bytes()] == []


@pytest.mark.slow
def test_a_run_that_exits_for_approval_notifies_and_the_services_stay_for_the_reminder(rig):
    with Receiver() as receiver:
        arguments = paying(rig, receiver.url)
        setting = f'{{"urls": ["{receiver.url}"], "reminders": [2]}}'
        rig.cli(*arguments, status=3, env={"DEADRECKON_NOTIFY": setting})
        eventually(lambda: not rig.processes(), "the exit of the idle services")
    assert [body["data"]["reminder"] for _, body in receiver.verified(rig.home / "keys/webhook.key")] == [0, 1]
    assert list((rig.home / "notify").iterdir()) == []


@pytest.mark.fleet
@pytest.mark.timeout(600)
def test_two_controls_of_the_compose_fleet_send_once_and_one_goes_on_alone(rig):
    fleet = Compose(rig, tools=str(rig.tools(PAY)))
    with Receiver() as receiver:
        receiver.status = 503
        fleet.settings["DEADRECKON_NOTIFY"] = json.dumps({"urls": [receiver.url]})
        fleet.up(control=2)
        model = fleet.script([use("pay", to="ada"), DONE])

        def ask(task):
            fleet.cli("run", "go", "--id", task, "--model", model, "--pool", "default", status=3)

        ask("first")
        eventually(lambda: len(receiver.requests) > 2, "some tries")
        assert "it answered 503" in fleet.cli("doctor", status=1).out
        receiver.status = 200
        receipts = partial((keys := Path(fleet["control"].outside("/data/keys"))).glob, "notified/*/msg_*")
        eventually(lambda: any(receipts()), "the receipt")
        ask("second")
        eventually(lambda: len([*receipts()]) == 2, "the second receipt")
        fleet["control"].command.kill()
        ask("third")
        eventually(lambda: len([*receipts()]) == 3, "the third receipt")
    tasks = [body["data"]["task"] for _, body in receiver.verified(keys / "webhook.key")]
    assert tasks[tasks.index("second") :] == ["second", "third"]
