"""What a person decides counts once, for what they saw, and stays on record."""

import pytest

from deadreckon import tool
from deadreckon.client.control import ControlClient
from deadreckon.errors import Refused, UsageError
from deadreckon.schemas import work
from support.bench import simulated
from support.console import opened
from support.scripts import DONE, use

LONG = "a long note\n" * 300 + "and its end"
RETRY = {"op": "op-1", "verdict": "not-happened", "retry": True, "note": "not in the sent folder"}


def mailing(sent):
    @tool(effect="external")
    async def mail():
        sent.append("mail")
        raise TimeoutError

    return mail


@pytest.mark.parametrize("named", [{}, {"attempt": 1}])
@pytest.mark.parametrize("again", [{}, {"retry": False}, {"verdict": "partly", "retry": False}])
@simulated
async def test_a_verdict_from_before_a_retry_is_refused(bench, named, again):
    sent = []
    await bench.run([use("mail"), DONE], mailing(sent))
    await bench.command("resolve", **RETRY, **named)
    await bench.until(lambda task: len(task.ledger.operations["op-1"].attempts) == 2)
    assert await bench.rest() == "needs_decision"

    with pytest.raises(Refused, match="--attempt 2"):
        await bench.command("resolve", **RETRY | again, **named)
    [item] = bench.inbox
    assert item.attempt == 2 and all("--attempt 2" in command for command in item.commands)
    assert (await bench.rest(), sent) == ("needs_decision", ["mail"] * 2)

    await bench.command("resolve", **RETRY, attempt=2)
    await bench.until(lambda _: len(sent) == 3)
    await bench.rest()
    await bench.command("resolve", op="op-1", verdict="happened", note="no later attempt makes that untrue")
    assert await bench.rest() == "completed"


@simulated
async def test_one_whom_the_policy_does_not_name_gets_no_form_and_is_told_who_may(bench):
    bench.config.write_text('[policy]\napprovers = ["lead"]\n')
    await bench.run([use("mail"), DONE], mailing([]))
    refusals = {}
    for actor in ("lead", "intern"):
        async with opened(bench, actor=actor) as console:
            refusals[actor] = (await console.get("inbox"))["rows"][0]["refusal"]
    assert refusals == {"lead": None, "intern": "intern may not decide for t. Its policy names as approvers: lead."}


@simulated
async def test_a_blank_note_is_no_evidence(bench):
    await bench.run([use("mail"), DONE], mailing([]))
    before = bench.types()
    for name, fields in {"resolve": RETRY, "undo_by_hand": {"op": "op-1"}, "release": {}, "repair": {}}.items():
        with pytest.raises(UsageError, match="the note is blank"):
            await bench.command(name, **fields | {"note": " \t\n\xa0"})
    with pytest.raises(UsageError, match="the note is blank"):
        await ControlClient(bench.user.context).ask_control(work.Erase("t", " "), work.Erased)
    assert bench.types() == before


@simulated
async def test_the_ledger_and_the_timeline_say_who_decided_and_why_in_full(bench):
    tries = []

    @tool(effect="external", approval=True)
    async def pay(to: str):
        tries.append(to)
        raise TimeoutError

    @pay.undo
    async def refund(receipt):
        return "refunded"

    async def decide(name, actor, **fields):
        await bench.command(name, actor=actor, note=f"{name} {LONG}", **fields)
        await bench.rest()

    await bench.run([use("pay", to="a"), use("pay", to="b"), DONE], pay)
    await decide("approve", "first", op="op-1")
    await decide("resolve", "second", op="op-1", verdict="not-happened", retry=True)
    await decide("resolve", "third", op="op-1", verdict="happened", receipt={"id": 1})
    await decide("deny", "fourth", op="op-2")
    with pytest.raises(Refused, match=r"confirmed \(third resolved it as happened.*too late to deny"):
        await bench.command("deny", op="op-1")
    await decide("undo", "fifth", op="op-1")

    async with opened(bench) as console:
        paid, denied, _ = (await console.get("tasks/t/ledger"))["rows"]
        assert [each["text"] for each in paid["decisions"] + denied["decisions"]] == [
            f"approved by first: approve {LONG}",
            f"second resolved it as not-happened, and asked for a retry: resolve {LONG}",
            f"third resolved it as happened: resolve {LONG}",
            f"its undo: fifth asked for it: undo {LONG}",
            f"denied by fourth: deny {LONG}",
        ]
        assert paid["state"] == (await console.get("tasks/t/transcript"))["rows"][1]["calls"][0]["state"] == "undone"
        lines = [line for line in (await console.get("tasks/t/timeline"))["rows"] if line["mark"] == "decision"]
        assert [line["text"].endswith("and its end") for line in lines] == [True] * 5
