"""The list of tasks and the figures say what a person has to know."""

import shutil

import anyio
import pytest

from deadreckon import UsageError, tool
from deadreckon.client import tasks
from deadreckon.client.control import ControlClient
from deadreckon.schemas.values import Setup
from support.bench import simulated
from support.console import opened
from support.scripts import DONE, use, write


@tool(effect="external")
async def mail():
    raise TimeoutError


@tool(key_ttl=3600, approval=True)
async def pay():
    return "paid"


@pay.undo
async def refund(receipt):
    return "refunded"


async def without_worker(bench):
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)


async def first_in_need(console):
    everything, in_need = await console.get("tasks"), await console.get("tasks", group="attention")
    assert in_need["rows"] == everything["rows"][-1:]
    return in_need["rows"][0]["id"], in_need["rows"][0]["reason"]


@simulated
async def test_a_task_that_nobody_will_run_needs_attention_and_says_why(bench):
    await bench.run([use("pay"), DONE], pay)
    await without_worker(bench)
    await bench.command("submit", task="later", prompt="x", setup=Setup("script:bench", pool="p"))
    await bench.command("stop", task="later")
    async with opened(bench) as console:
        await bench.command("approve", op="op-1")
        assert await first_in_need(console) == ("t", "it will not go on by itself: no worker has it")

        assert await bench.restart() == "completed"
        assert (await console.get("tasks", group="attention"))["rows"] == []
        await without_worker(bench)
        await bench.command("undo", op="op-1")
        assert await first_in_need(console) == ("t", "it will not go on by itself: no worker has it")


@simulated
async def test_a_stopped_or_doubtful_task_gives_its_reason_in_every_list(bench):
    await bench.run([use("mail"), DONE], mail)
    await bench.command("resolve", op="op-1", verdict="unknown", note="cannot tell")
    assert await bench.rest() == "completed_with_doubts"
    await bench.submit([], task="s")
    await bench.command("stop", task="s", actor="operator", note="wrong branch")

    expected = {"t": "op-1 (mail) may have happened", "s": "stopped by operator: wrong branch"}
    assert {each.id: each.reason for each in await ControlClient(bench.user.context).entries()} == expected
    async with opened(bench) as console:
        assert {row["id"]: row["reason"] for row in (await console.get("tasks"))["rows"]} == expected


@simulated
async def test_a_search_finds_each_word_anywhere_in_the_id_or_the_prompt(bench):
    prompts = {"mail-1": "Send the report", "long": "word " * 2000 + "Straße", "other": "Mail the invoice"}
    for task, prompt in prompts.items():
        await bench.command("submit", task=task, prompt=prompt, setup=Setup("script:bench"))
    await bench.command("stop", task="long")
    client = ControlClient(bench.user.context)

    searches = {"mail report": ["mail-1"], " mail-1": ["mail-1"], "STRASSE": ["long"], "the  mail": ["mail-1", "other"]}
    async with opened(bench) as console:
        for words, found in (searches | {"mail nothing": []}).items():
            assert sorted(row["id"] for row in (await console.get("tasks", find=words))["rows"]) == found
            assert sorted(each.id for each in await tasks.listing(client, search=words)) == found


@simulated
async def test_the_list_is_filtered_by_status_and_by_age(bench):
    async def listed(**filters):
        return [each.id for each in await tasks.listing(ControlClient(bench.user.context), **filters)]

    await bench.submit([], task="old")
    await anyio.sleep(100)
    await bench.submit([], task="new")
    assert [await listed(since=age) for age in ("1m", "2 min", "0.5H")] == [["new"], ["new", "old"], ["new", "old"]]
    await anyio.sleep(1)
    await bench.command("stop", task="old")
    assert await listed(statuses=["stopped", "failed"], since="1m") == ["old"]
    assert await listed(statuses=["waiting"], search="old") == []
    for filters, remedy in [
        ({"since": "12"}, "as in 12h"),
        ({"since": ""}, "as in 12h"),
        ({"statuses": ["done"]}, "completed"),
    ]:
        with pytest.raises(UsageError, match=remedy):
            await listed(**filters)


@simulated
async def test_a_rewinds_line_says_what_it_did_to_each_file(bench):
    await bench.run([write("old", "1"), write("same", "1"), DONE], workspace=True)
    (bench.workspace / "old").unlink()
    (bench.workspace / "same").write_text("22")
    (bench.workspace / "new").write_text("1")
    await without_worker(bench)
    await bench.command("rewind", to=len(bench.types()))
    await bench.restart()

    assert sorted(path.name for path in bench.workspace.iterdir()) == ["old", "same"]
    async with opened(bench) as console:
        lines = [each for each in (await console.get("tasks/t/timeline"))["rows"] if "restored" in each["text"]]
        assert lines[-1]["text"].endswith(": new (removed), old (returned), same (reverted)")


@simulated
async def test_files_that_come_back_after_a_question_are_one_recovery(bench):
    await bench.run([write("a", "1"), DONE], workspace=True)
    await without_worker(bench)
    shutil.rmtree(bench.workspace)
    bench.workspace.mkdir()
    (bench.workspace / "another project").write_text("1")
    await bench.command("send", text="more")
    bench.script.append(DONE)

    assert await bench.restart() == "needs_decision"
    assert await bench.sql("SELECT outcome FROM recoveries") == [["asked"]]
    assert await bench.restart(files="restore") == "completed"
    assert await bench.sql("SELECT outcome, workspace FROM recoveries") == [["recovered", "restored"]]
