"""Masking, and erasure."""

import json

import duckdb
import pytest

from deadreckon.client.control import ControlClient
from deadreckon.config.settings import Settings
from deadreckon.errors import DeadreckonError, Refused, UsageError
from deadreckon.log.masking import Mask
from deadreckon.schemas import envelope
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload
from deadreckon.schemas.work import Erase, Erased
from support.bench import simulated
from support.remote import Remote
from support.rig import eventually
from support.scripts import DONE, shell, use

SECRET = 'hunter2/"0123456789'


def holders(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_configured_value_is_masked_wherever_it_would_be_recorded(rig):
    rig.env |= {"DB_PASSWORD": SECRET, "DEADRECKON_SECRETS": "DB_PASSWORD, NOT_SET"}
    tools = rig.tools("import os\n@tool\ndef fail():\n    raise Rejected(os.environ['DB_PASSWORD'])\n")
    # In the long output the secret lies across the end of the excerpt's head.
    script = [
        shell("printenv DB_PASSWORD"),
        shell("printf %8185s; printenv DB_PASSWORD; printf %50000s"),
        use("fail"),
        DONE,
    ]
    run = rig.task(script, tools=tools)
    run[1] = f"log in with {SECRET}"

    task = rig.cli(*run).json
    rig.cli("send", "t", f"or with {SECRET}")

    assert task["prompt"] == "log in with [secret DB_PASSWORD]"
    assert [task["operations"][0]["receipt"], task["operations"][2]["reason"]] == [
        "[secret DB_PASSWORD]\n",
        "[secret DB_PASSWORD]",
    ]
    assert rig.cli("result", "t", "op-2").out.strip() == "[secret DB_PASSWORD]"
    assert holders(rig.home, "hunter2") == []
    assert "resumed" in rig.cli(*run, status=1).err


def test_masking_leaves_names_alone_and_knows_common_spellings(tmp_path):
    mask = Mask({"A": "password", "B": SECRET})
    intent = ev.Intent("op-1", "k", "c", "reset_password", Payload({"password": [json.dumps(SECRET), 1]}))

    (masked,) = mask.body(ev.ModelReplied(1, 1, "m", Payload("hunter2%2F%220123456789"), (intent,))).intents

    assert (masked.tool, masked.args.value) == ("reset_password", {"[secret A]": ['"[secret B]"', 1]})
    assert mask.value(b"\xffhunter2%2F%220123456789") == b"\xff[secret B]"
    with pytest.raises(UsageError, match="fewer than 8"):
        Mask.of(Settings(home=tmp_path, secrets=("PIN",)), {"PIN": "1234"})


@pytest.mark.slow
def test_t14_a_secret_that_a_tool_printed_is_erased(rig):
    (rig.workspace / "f").write_text("x")
    leak = "printf 'leaked-%s' secret"
    script = [shell(f"{leak} | tee file"), shell(f"{leak}; printf %50000s"), use("start_job", command=leak), DONE]
    for task in ("t", "t-2"):
        rig.cli(
            *rig.task(script if task == "t" else [DONE], "--from", rig.workspace, id=task, tools=None, workspace=False)
        )
    leaks = "SELECT DISTINCT task FROM events WHERE body::VARCHAR LIKE '%leaked-secret%'"
    assert rig.sql(leaks) == [{"task": "t"}]
    assert {path.relative_to(rig.home).parts[0] for path in holders(rig.home, "leaked-secret")} >= {
        "nats",
        "workspaces",
    }
    eventually(lambda: rig.show()["jobs"][0]["state"] != "running")
    last = rig.cli("events", "t", "--json").data.splitlines()

    erased = rig.cli("erase", "t", "--note", "it printed a secret", "--json").json

    assert holders(rig.home, "leaked-secret") == []
    assert (holders(rig.home / "store/tasks/t", ""), (rig.home / "keys/tasks/t").exists()) == ([], False)
    parquet = f"read_parquet('{rig.home}/projections/*/*.parquet', union_by_name = true)"
    assert duckdb.sql(f"SELECT count(*) FROM {parquet} AS row WHERE row::VARCHAR LIKE '%leaked%'").fetchall() == [(0,)]
    assert rig.sql("SELECT type, actor FROM events WHERE task = 't'") == [{"type": "task_erased", "actor": "tester"}]
    (tombstone,) = rig.events()
    assert (erased["events"], tombstone["n"], tombstone["prev"]) == (
        len(last),
        len(last) + 1,
        envelope.digest(last[-1]),
    )
    assert "erased by tester" in rig.show()["reason"]
    assert "was erased" in rig.cli(*rig.task([DONE], tools=None), status=1).err
    rig.cli("gc", "--scrub")
    rig.cli("restore", "t-2", "--to", rig.root / "other")


async def erase(bench, **terms):
    return await ControlClient(bench.user.context).ask_control(Erase("t", "why", **terms), Erased)


@simulated
async def test_a_live_task_and_an_unknown_action_are_not_erased_unasked(bench):
    await bench.run([use("send"), DONE], Remote(bench, "500 after").tool())
    with pytest.raises(Refused, match="Stop it first"):
        await erase(bench)
    await bench.command("stop")
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    with pytest.raises(Refused, match="may have happened"):
        await erase(bench)

    await erase(bench, despite_unknowns=True)

    assert [event.body for event in bench.events()] == [ev.TaskErased("why", unknown=1)]
    with pytest.raises(Refused, match="was erased"):
        await bench.command("send", text="more")


@simulated
async def test_an_erasure_that_was_cut_off_is_reported_and_can_be_finished(bench):
    await bench.run([DONE])
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)
    assert await bench.sql("SELECT prompt FROM tasks") == [["do it"]]
    remove = bench.hub.connection.remove

    async def fail_after_one(seq, **how):
        await remove(seq, **how)
        raise OSError(5, "cut off")

    bench.hub.connection.remove = fail_after_one
    with pytest.raises(DeadreckonError, match="cut off"):
        await erase(bench)
    bench.hub.kill()
    await bench.start_hub()

    assert "Finish it: deadreckon erase t" in (await bench.gc()).damage[0]
    assert await bench.sql("SELECT prompt, status FROM tasks") == [["", "stopped"]]
    await erase(bench)
    assert (bench.types(), (await bench.gc()).damage) == (["task_erased"], ())
