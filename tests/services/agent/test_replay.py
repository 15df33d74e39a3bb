"""Replay, judged by the model server's own record of what it received."""

import hashlib
import json

import anyio
import pytest
from msgspec.structs import replace

from deadreckon import tool
from deadreckon.cli import read_commands, replay_views
from deadreckon.client.control import ControlClient, connected
from deadreckon.config import settings
from deadreckon.errors import NotFound, Refused, UsageError
from deadreckon.schemas.work import Erase, Erased
from deadreckon.services.agent import prompt
from deadreckon.services.agent.model import Overflow
from deadreckon.services.agent.replay import replay
from support.bench import rewrite_history, simulated
from support.remote import Remote
from support.rig import ledger
from support.scripts import DONE, call, shell, turn, use, write

TOO_LONG = (400, "prompt is too long")


@tool(effect="none")
def read():
    return "x" * 2000


def every_position(rig, task="t"):
    """In this process, which lacks the worker's keys and addresses."""

    async def replays():
        async with connected(settings.Settings(home=rig.home, actor="tester")) as client:
            last = (await replay(client.context, task)).last
            return [await replay(client.context, task, n) for n in range(1, last + 1)]

    return anyio.run(replays)


def answered(replays):
    return [each for each in replays if each.sent and each.sent.answered_at == each.at]


@pytest.mark.parametrize(("first", "second"), [("anthropic", "openai"), ("openai", "anthropic")])
@pytest.mark.slow
def test_a_replayed_request_equals_what_the_server_received(rig, model, monkeypatch, first, second):
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)  # unlike the worker, the replay would ask for caching
    big = "é\u2028" + "long " * 8000
    model.script = [
        turn(call("write_file", path="big", content=big), {"tool": "no such", "args": '{"cut'}) | {"text": big},
        shell("cat big"),
        shell("seq 2000"),
    ]
    steered, killed = model.hold(2), model.hold(3)
    run = rig.start(*rig.task(f"{first}:one", tools=None))
    steered.reached()
    rig.cli("send", "t", "sent in mid-turn")
    steered.open()
    killed.reached()
    run.kill()
    killed.open()
    # The turn goes through; the next overflows, and so does the first request for a summary.
    model.faults = [None, TOO_LONG, TOO_LONG]
    model.script[1] = DONE  # the server counts turns by the replies that it is shown
    assert rig.cli("resume", "t", "--model", f"{second}:two", "--json").json["status"] == "completed"

    replays = every_position(rig)

    one, two, cut_off, three, refused, refused_summary, summary, last = model.requests
    assert [each.request for each in answered(replays)] == [one, two, three, summary, last]
    assert [each.sent.exact for each in answered(replays)] == [True] * 5
    unanswered = [each.request for each in replays if each.sent and each.sent.answered_at is None]
    assert cut_off in unanswered
    assert refused in unanswered
    assert len(json.dumps(summary)) < len(json.dumps(refused_summary))
    assert [body["model"] for body in (two, three)] == ["one", "two"]
    assert ["mid-turn" in json.dumps(body) for body in (two, three)] == [False, True]
    assert [each.request for each in replays if each.event == "message_sent"] == [two]
    assert json.dumps(big) in json.dumps(three), "a value that is stored by reference"
    for each in answered(replays):
        assert each.sent.digest in replay_views.as_text(each)
    canonical = json.dumps(last, sort_keys=True, separators=(",", ":")).encode()
    assert hashlib.sha256(canonical).hexdigest()[:16] == replays[-1].sent.recorded_digest
    assert len(model.requests) == 8


@pytest.mark.slow
def test_the_command_needs_no_key_loads_no_sdk_and_changes_nothing(rig, service, model):
    model.script = [write("a", "1"), use("bare", text="\x1b[2J\n[system]"), write("a", "2"), {"text": "\x1b[2Jdone"}]
    rig.cli(*rig.task("anthropic:m"))
    events = rig.events()
    second = [event["n"] for event in events if event["type"] == "model_replied"][2]
    rig.kill_everything()
    rig.env = {name: value for name, value in rig.env.items() if not name.startswith(("OPENAI", "ANTHROPIC"))}

    command = rig.cli("replay", "t", "--at", second, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})

    imported = {line.rpartition("|")[2].strip() for line in command.err.splitlines()}
    assert imported & {"openai", "anthropic", "deadreckon.services.agent.replay"} == {
        "deadreckon.services.agent.replay"
    }
    then = command.json
    assert (then["request"], then["sent"]["exact"], then["task"]["status"]) == (model.requests[2], True, "running")
    assert [state for _, state, _ in ledger(then["task"])] == ["confirmed", "confirmed", "intended"]
    rig.cli("restore", "t", "--at", then["files"]["at"], "--to", rig.root / "then")
    assert (rig.root / "then" / "a").read_text() == "1"
    text = rig.cli("replay", "t").out
    assert ("t: completed" in text, "\x1b" in text, text.splitlines().count("[system]")) == (True, False, 1)
    assert f"from 1 to {len(events)}" in rig.cli("replay", "t", "--at", 999, status=1).err
    rig.cli("replay", "t", "--at", 0, status=2)
    assert (rig.events(), len(model.requests), len(service.requests)) == (events, 4, 1)


@pytest.mark.slow
def test_a_replay_says_when_this_release_would_word_it_differently(rig, model, monkeypatch, capfd):
    model.script = [DONE]
    rig.cli(*rig.task("openai:m", tools=None, workspace=False))
    monkeypatch.setattr(prompt, "_SYSTEM", "Other words.")

    async def command():
        async with connected(settings.Settings(home=rig.home, actor="tester")) as client:
            await read_commands.replay.callback.__wrapped__(client, "t", None, False)

    anyio.run(command)

    out, err = capfd.readouterr()
    assert "NOT EXACT" in out
    assert "not what the model was sent" in err


@pytest.mark.slow
def test_requests_replay_after_a_rewind_and_in_a_fork_whose_parent_is_erased(rig, model):
    model.script = [write("a", "long " * 8000) | {"text": "wordy " * 8000}, shell("echo 2"), shell("echo 3"), DONE]
    model.faults = [None, None, TOO_LONG]
    rig.cli(*rig.task("anthropic:m", tools=None))
    del model.requests[2]  # the one that was refused
    second_turn = answered(every_position(rig))[1].sent.seen

    rig.cli("rewind", "t", "--to", second_turn)
    rig.cli("resume", "t")
    assert [each.request for each in answered(every_position(rig))] == model.requests
    assert len(model.requests) == 9

    model.requests.clear()
    rig.cli("fork", "t", "--at", second_turn, "--id", "f")
    rig.cli("resume", "f")
    rig.cli("erase", "t")
    replays = answered(every_position(rig, "f"))
    assert [each.request for each in replays] == model.requests
    assert [(each.sent.turn, each.sent.exact) for each in replays] == [(2, True), (3, True), (4, True)]
    assert "wordy " * 8000 in json.dumps(replays[0].request)


async def at(bench, n=None):
    return await replay(bench.user.context, "t", n)


async def all_of(bench):
    return [await at(bench, event.envelope.n) for event in bench.events()]


def said(body):
    return [message["content"] for message in body["messages"] if message["role"] in ("user", "tool")]


def heard(messages):
    return [text for m in messages for text in ([m] if isinstance(m, str) else [c.result for c in m.calls])]


@simulated
async def test_turns_and_summaries_replay_across_a_kill_and_a_clean_up(bench):
    script = [write("a", "long " * 8000), *[use("read")] * 8, write("a", "2"), DONE]
    await bench.submit(script, read, workspace=True, compact_at=1500)
    await bench.start_worker()
    bench.kill_at("before", "memory_compacted", 2)
    await bench.death()
    died_at = len(bench.events())
    assert await bench.restart() == "completed"
    await bench.gc()

    replays = await all_of(bench)

    turns = [said(each.request) for each in answered(replays) if each.sent.purpose == "turn"]
    assert turns == [heard(messages) for _, messages in bench.requests]
    summaries = [said(each.request)[0] for each in answered(replays) if each.sent.purpose == "summary"]
    lost = replays[died_at - 1]
    assert (lost.sent.purpose, lost.sent.answered_at) == ("summary", None)
    assert [summaries[0], *said(lost.request), *summaries[1:]] == bench.summaries
    assert {each.sent.exact for each in answered(replays)} == {None}, "a script is sent nothing"
    assert (replays[0].request, replays[0].files) == (None, None)
    assert (answered(replays)[1].files.expired, replays[-1].files.expired) == (True, False)


@simulated
async def test_a_summary_that_never_fitted_replays_its_last_request(bench):
    answer = bench.answer

    async def refusing(request, on_text):
        given = await answer(request, on_text)
        if request.turn is None:
            raise Overflow("too long")
        return given

    bench.answer = refusing
    await bench.run([*[use("read")] * 7, DONE], read, compact_at=3000)

    (summary,) = [each for each in answered(await all_of(bench)) if each.sent.purpose == "summary"]
    assert len(bench.summaries) > 1
    assert said(summary.request) == bench.summaries[-1:]


@simulated
async def test_the_ledger_and_the_status_are_those_of_then(bench):
    remote = Remote(bench, "reply lost")
    assert await bench.run([use("send"), DONE], remote.tool()) == "needs_decision"
    asked = len(bench.events())
    await bench.command("resolve", op="op-1", verdict="happened", note="seen")
    assert await bench.restart() == "completed"

    replays = await all_of(bench)

    states = [op.state for each in replays for op in each.task.operations]
    assert list(dict.fromkeys(states)) == ["intended", "attempted", "unknown", "confirmed"]
    then = replays[asked - 1]
    assert (then.task.status, then.sent.turn, then.task.answer) == ("needs_decision", 1, None)
    assert (replays[-1].task.status, replays[-1].task.answer) == ("completed", "done")
    assert remote.effects == ["pay"]


@simulated
async def test_a_reply_names_the_model_that_was_asked_though_it_changed_meanwhile(bench):
    async def change(_):
        task = await bench.until(lambda _: True)
        await bench.command("resume", setup=replace(task.setup, model="script:other"))
        return use("read")

    await bench.run([change, DONE], read)

    recorded = [event.body.model for event in bench.events() if event.envelope.type == "model_replied"]
    assert recorded == [each.sent.model for each in answered(await all_of(bench))] == ["script:bench", "script:other"]


@simulated
async def test_bad_positions_and_erased_tasks_are_refused(bench):
    with pytest.raises(NotFound, match="there is no task t"):
        await at(bench)
    with pytest.raises(UsageError, match="not a valid id"):
        await replay(bench.user.context, "t.>")
    await bench.run([DONE])
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    for n in (0, -1, bench.task.chain.n + 1):
        with pytest.raises(NotFound, match=f"no position {n}: its events run from 1 to {bench.task.chain.n}"):
            await at(bench, n)

    await ControlClient(bench.user.context).ask_control(Erase("t", "why"), Erased)

    for n in (None, 1):
        with pytest.raises(Refused, match="t was erased by tester"):
            await at(bench, n)


@simulated
async def test_a_broken_task_replays_up_to_the_break_and_past_its_repair(bench):
    await bench.run([use("read"), use("read"), DONE], read)
    before = await all_of(bench)
    lost = bench.types().index("attempt_started")
    await rewrite_history(bench, lambda messages: messages[:lost] + messages[lost + 1 :])

    broken = await at(bench)
    assert (broken.at, broken.request) == (lost, before[lost - 1].request)
    assert "the log is broken" in broken.warning
    with pytest.raises(NotFound, match=f"from 1 to {lost}, and the log is broken"):
        await at(bench, lost + 2)

    await bench.command("repair", note="a bad disk")
    await bench.command("send", text="go on")
    bench.script.append(DONE)
    await bench.start_worker()
    await bench.rest()

    mended = await at(bench)
    assert (mended.warning, mended.sent.turn, said(mended.request)) == (None, 4, heard(bench.requests[-1][1]))
    with pytest.raises(NotFound, match="break in the log that was repaired"):
        await at(bench, lost + 2)
