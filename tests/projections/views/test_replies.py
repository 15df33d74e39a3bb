"""What a service answered a command is kept for the model, and shown to nobody else."""

import base64
import dataclasses

import msgspec
import pytest

from deadreckon.cli import replay_views
from deadreckon.client import history, reports, tasks
from deadreckon.client.control import ControlClient
from deadreckon.errors import DeadreckonError
from deadreckon.schemas import bundle
from deadreckon.schemas.values import Payload, RequestForm
from deadreckon.schemas.work import Erase, Erased
from deadreckon.services.agent import apis, forms
from deadreckon.storage.repository import Repository
from support import bundles, reporting_commands
from support.bench import simulated
from support.console import opened
from support.reporting_commands import REPLY
from support.scripts import DONE, shell

SECRET = "s3cr3t"
SCRIPT = [shell("post /tokens missed"), DONE]


@pytest.fixture(autouse=True)
def commands(monkeypatch):
    reporting_commands.install(monkeypatch)


async def with_a_fork(bench):
    await bench.run(SCRIPT, workspace=True)
    assert SECRET in bench.heard()
    client = ControlClient(bench.user.context)
    await history.fork(client, "t", "f")
    return client, bench.task.ledger.operations["op-2"].receipt.blob


@pytest.mark.parametrize("task", ["t", "f"])
@simulated
async def test_no_view_has_it_or_even_reads_it(bench, monkeypatch, task):
    client, blob = await with_a_fork(bench)
    read, get_blob = [], Repository.get_blob
    monkeypatch.setattr(Repository, "get_blob", lambda self, blob_id: read.append(blob_id) or get_blob(self, blob_id))

    exported = await bundles.export(bench, task)
    shown = [await tasks.show(client, task), await reports.report(client, task), await tasks.inbox(client)]
    shown += [await bench.sql(f"FROM {view}") for view in ("events", "operations", "messages", "evidence")]
    async with opened(bench) as console:
        shown += [await console.get(f"tasks/{task}/{tab}") for tab in ("timeline", "ledger", "report", "transcript")]

    assert await tasks.result(client, task, "op-2") == "status 201"
    assert await tasks.result_bytes(client, task, "op-2") == b"status 201"
    assert blob.id not in read
    assert SECRET not in msgspec.json.encode(shown).decode()
    assert "only the model is shown it" in str(shown[-1])
    assert blob.id.encode() in exported
    assert not [line for line in exported.splitlines() if isinstance(bundle.parse_line(line), bundle.Part)]
    assert SECRET.encode() not in exported and base64.b64encode(REPLY) not in exported
    verdict = bundles.verify(exported)
    assert (verdict.ok, verdict.values, [note for note in verdict.notes if "excerpt" in note]) == (True, 0, [])


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@simulated
async def test_a_replay_is_checked_with_it_and_printed_without_it(bench, monkeypatch, api):
    async def as_a_provider(request, on_text, answer=bench.answer):
        body, _ = await apis.write("bench", request)
        return dataclasses.replace(await answer(request, on_text), request_digest=apis.digest(body))

    monkeypatch.setattr(forms, "current", lambda task: RequestForm(api))
    bench.answer = as_a_provider
    client, _ = await with_a_fork(bench)
    await bench.command("send", task="f", text="go on")

    replays = [await tasks.replay(client, "t", n) for n in range(1, bench.task.chain.n + 1)]
    replays.append(await tasks.replay(client, "f", None))

    assert [(each.sent.exact, each.sent.withheld) for each in replays[-2:]] == [(True, 1), (None, 1)]
    assert "only the model is shown it" in replay_views.as_text(replays[-1])
    assert SECRET not in msgspec.json.encode(replays).decode()


@simulated
async def test_a_clean_up_keeps_it_a_fork_has_its_own_and_an_erasure_removes_it(bench):
    client, blob = await with_a_fork(bench)
    context = bench.user.context
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)

    async def stored(task):
        return await context.unpack_bytes(task, Payload(blob=blob), "read")

    await bench.gc()
    assert await stored("t") == REPLY
    store, prefix = await context.with_repository("t", "read", lambda it: (it.store, it.prefix))
    assert any(blob.id in name for name in store.listing(f"{prefix}blobs/"))

    await client.ask_control(Erase("t", "asked to"), Erased)

    assert not store.listing(f"{prefix}blobs/")
    with pytest.raises(DeadreckonError):
        await stored("t")
    assert await stored("f") == REPLY
