"""What control sends and when, on virtual time. `test_notify_targets` has the wire."""

from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import replace

from deadreckon import Uncertain, tool
from deadreckon.client import schedules
from deadreckon.client.control import ControlClient
from deadreckon.config.notify import Notify
from deadreckon.log.masking import Mask
from deadreckon.schemas.values import Setup
from deadreckon.schemas.work import Erase, Erased
from deadreckon.services.control.notify import targets
from deadreckon.services.control.service import Control
from deadreckon.services.reconciler.service import Reconciler
from support.bench import simulated
from support.scripts import DONE, use

A, B = "https://a.example/secret-path", "https://b.example/"


@tool(key_ttl=3600, approval=True)
def pay(to: str):
    return "paid"


@tool(effect="external")
def mail(to: str):
    raise Uncertain("no answer")


@pytest.fixture
def wire(monkeypatch):
    wire = SimpleNamespace(tries=[], got={A: [], B: []}, refuses=lambda url, matter: False, seconds=0.05)

    async def send(home, machine, url, delivery_id, notification):
        wire.tries.append((url, delivery_id, anyio.current_time()))
        if wire.refuses(url, notification.data):
            await anyio.sleep(wire.seconds)
            return targets.Failure("it answered 503")
        wire.got[url].append((delivery_id, notification.data))
        await anyio.sleep(wire.seconds)
        return None

    monkeypatch.setattr(targets, "send", send)
    wire.kinds = lambda url=A: [(matter.kind, matter.reminder) for _, matter in wire.got[url]]
    return wire


@pytest.fixture
def logged(caplog):
    return caplog


async def control(bench, *urls, reminders=()):
    settings, made = replace(bench.settings, notify=Notify(urls, reminders)), []

    def start(context):
        made.append(Control(context))
        return made[0].run

    process = await bench.world.start(settings, start, lambda context: Reconciler(context).run)
    process.control = made[0]
    return process


async def switch_on(bench, *urls, **terms):
    bench.hub.kill()
    bench.hub = await control(bench, *urls, **terms)


async def ask(bench):
    assert await bench.run([use("pay", to="ada"), DONE], pay) == "needs_decision"


async def findings(bench):
    return [(each.result, each.detail) for each in await bench.hub.control._notifier.findings()][:-1]


@simulated
async def test_an_approval_goes_out_once_from_three_controls_and_over_restarts(bench, wire):
    await switch_on(bench, A)
    others = [await control(bench, A) for _ in range(2)]
    await ask(bench)
    await anyio.sleep(5)
    for process in others:
        process.kill()
    await switch_on(bench, A)
    await anyio.sleep(5)
    [(delivery_id, matter)] = wire.got[A]
    assert (matter.id, matter.task, matter.tool, matter.args) == (delivery_id, "t", "pay", {"to": "ada"})
    assert matter.commands == ("deadreckon approve t op-1", "deadreckon deny t op-1")
    assert not await bench.hub.control.has_more_to_do()


@simulated
async def test_a_dead_url_holds_up_no_other_and_gets_the_same_id_when_it_is_back(bench, wire, logged):
    wire.refuses = lambda url, _: url == A
    await switch_on(bench, A, B)
    await ask(bench)
    await anyio.sleep(120)
    assert (wire.kinds(A), wire.kinds(B)) == ([], [("approval", 0)])
    assert 5 <= sum(url == A for url, _, _ in wire.tries) <= 10
    await switch_on(bench, A, B)
    (result, detail), other = await findings(bench)
    assert (result, other[0]) == ("broken", "ok")
    assert detail.startswith("https://a.example/…: it answered 503")
    assert await bench.hub.control.has_more_to_do()
    wire.refuses = lambda *_: False
    await anyio.sleep(5)
    assert wire.got[A] == wire.got[B]
    assert len({its_id for _, its_id, _ in wire.tries}) == 1
    assert [result for result, _ in await findings(bench)] == ["ok", "ok"]
    assert "a.example" in logged.text
    assert "secret-path" not in logged.text


@simulated
async def test_one_that_the_receiver_refuses_holds_up_no_other(bench, wire):
    wire.refuses = lambda _, matter: matter.task == "t"
    await switch_on(bench, A)
    await ask(bench)
    await anyio.sleep(40)
    await bench.command("submit", task="u", prompt="do it", setup=Setup("script:bench"))
    await anyio.sleep(17)
    assert [matter.task for _, matter in wire.got[A]] == ["u"]


@simulated
async def test_what_was_decided_during_an_outage_is_not_sent(bench, wire):
    wire.refuses = lambda *_: True
    await switch_on(bench, A)
    await ask(bench)
    await anyio.sleep(3)
    await bench.command("approve", op="op-1")
    wire.refuses = lambda *_: False
    await anyio.sleep(40)
    assert (bool(wire.tries), wire.got[A]) == (True, [])
    assert not await bench.hub.control.has_more_to_do()


@simulated
async def test_reminders_have_their_own_ids_survive_a_restart_and_end_with_the_answer(bench, wire):
    terms = {"reminders": (20.0, 40.0, 60.0, 100.0)}
    await switch_on(bench, A, **terms)
    await ask(bench)
    await anyio.sleep(15)
    await switch_on(bench, A, **terms)
    await anyio.sleep(3)
    assert (wire.kinds(), await bench.hub.control.has_more_to_do()) == ([("approval", 0)], True)
    await anyio.sleep(5)
    bench.hub.kill()
    await anyio.sleep(45)  # two are due by then, and only the later one is sent
    await switch_on(bench, A, **terms)
    await anyio.sleep(3)
    await bench.command("deny", op="op-1")
    await anyio.sleep(45)
    first = wire.got[A][0][0]
    assert [(its_id, matter.id) for its_id, matter in wire.got[A]] == [(first + r, first) for r in ("", "_r1", "_r3")]


@simulated
async def test_older_items_come_as_one_and_a_new_one_by_itself(bench, wire):
    for number in range(15):
        await bench.command("submit", task=f"old-{number}", prompt="do it", setup=Setup("script:bench"))
    await ask(bench)
    await anyio.sleep(1)
    for _ in range(2):
        await switch_on(bench, A, reminders=(5.0,))
        await anyio.sleep(20)
    [(_, backlog)] = wire.got[A]
    assert ("16 items" in backlog.text, len(backlog.evidence)) == (True, 10)
    assert backlog.evidence[0].startswith("t: op-1 pay")
    bench.worker.kill()
    await bench.command("approve", op="op-1")
    await anyio.sleep(18)
    assert wire.kinds() == [("backlog", 0), ("unattended", 0)]


@simulated
async def test_each_failure_is_told_once_even_if_control_never_saw_the_task_go_on(bench, wire):
    await switch_on(bench, A, reminders=(5.0,))
    assert await bench.run([use("list_files"), DONE], max_turns=1) == "failed"
    await anyio.sleep(10)
    assert wire.kinds() == [("failure", 0)]
    assert await bench.restart() == "failed"
    await anyio.sleep(10)
    assert wire.kinds() == [("failure", 0)] * 2
    assert len({its_id for its_id, _ in wire.got[A]}) == 2


@simulated
async def test_a_killed_task_is_told_of_and_one_that_is_resumed_at_once_is_not(bench, wire):
    async def thinks(_):
        await anyio.sleep_forever()

    await switch_on(bench, A)
    await bench.submit([thinks])
    await anyio.sleep(3)
    await bench.start_worker()
    await anyio.sleep(20)
    assert wire.got[A] == []
    bench.worker.kill()
    assert await bench.hub.control.has_more_to_do()
    await anyio.sleep(20)
    [(_, matter)] = wire.got[A]
    assert (matter.kind, matter.commands[0]) == ("unattended", "deadreckon resume t")


@simulated
async def test_a_stop_answers_a_task_whose_pool_has_no_worker(bench, wire):
    await switch_on(bench, A, reminders=(10.0,))
    await bench.submit([DONE], pool="nobody")
    await anyio.sleep(24)
    assert wire.got[A][0][1].commands[-1] == "deadreckon stop t"
    await bench.command("stop")
    await anyio.sleep(20)
    assert (wire.kinds(), await bench.hub.control.has_more_to_do()) == ([("unattended", 0)], False)


@simulated
async def test_each_lost_attempt_is_a_question_of_its_own_and_secrets_stay_masked(bench, wire):
    await switch_on(bench, A)
    bench.hub.context.log.mask = Mask({"PIN": "hunter2-hunter2"})
    assert await bench.run([use("mail", to="hunter2-hunter2"), DONE], mail) == "needs_decision"
    await anyio.sleep(3)
    await bench.command("resolve", op="op-1", verdict="not-happened", retry=True, note="not there")
    await anyio.sleep(10)
    (first_id, first), (second_id, second) = wire.got[A]
    assert (first.kind, first.args, first_id != second_id) == ("unknown", {"to": "[secret PIN]"}, True)
    assert "no answer" in " ".join(first.evidence)
    assert "--attempt 2" in second.commands[0]
    assert "hunter2" not in repr(wire.got)


@simulated
async def test_an_erased_task_is_not_sent_and_the_receipts_hold_no_text(bench, wire):
    wire.refuses = lambda url, _: url == B
    await switch_on(bench, A, B)
    await ask(bench)
    await anyio.sleep(3)
    bench.worker.kill()
    await bench.command("stop", scope="all")
    await anyio.sleep(1)
    await ControlClient(bench.user.context).ask_control(Erase("t", "asked to"), Erased)
    wire.refuses = lambda *_: False
    await anyio.sleep(35)
    assert (wire.kinds(A), wire.kinds(B)) == ([("approval", 0)], [])
    kept = [path for path in (bench.root / "home/keys/notified").rglob("*") if path.is_file()]
    everything = " ".join(f"{path.relative_to(bench.root)} {path.read_text()}" for path in kept)
    assert wire.got[A][0][0] in everything
    assert not [word for word in ("pay", '"ada"', "example") if word in everything]


@simulated
async def test_a_frozen_sender_is_passed_by(bench, wire):
    wire.refuses, wire.seconds = lambda *_: True, 5.0
    await switch_on(bench, A)
    await ask(bench)
    await anyio.sleep(1)
    with bench.hub.paused():
        wire.refuses = lambda *_: False
        await control(bench, A)
        await anyio.sleep(130)
        assert wire.kinds() == [("approval", 0)]


@simulated
async def test_a_schedule_that_loses_runs_is_told_of_once(bench, wire):
    await switch_on(bench, A)
    client = ControlClient(bench.user.context)
    await schedules.add_run(client, "n", "*/10 * * * * *", "UTC", "do it", {"model": "script:bench", "pool": "p"})
    await anyio.sleep(70)
    [(_, matter)] = wire.got[A]
    assert (matter.task, matter.commands) == ("schedule n", ("deadreckon up --pool p",))
