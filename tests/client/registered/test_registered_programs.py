"""`@deadreckon.program`: how one is started, served and ended."""

import asyncio
import sys
from dataclasses import dataclass
from datetime import date

import anyio
import pydantic
import pytest

import deadreckon
from deadreckon import NoResult, UsageError, program, tool
from deadreckon.errors import Refused, ToolError
from support.served import event, serving, unloaded

pytestmark = pytest.mark.anyio


@dataclass
class Parcel:
    size: tuple[int, int]
    due: date
    label: bytes = b""


class Receipt(pydantic.BaseModel):
    parcel_id: int = pydantic.Field(alias="parcelId")


async def test_a_program_gets_its_arguments_and_gives_its_result_in_their_types(client, task_id):
    @program
    async def ship(task, parcel: Parcel, copies: int = 1) -> list[Parcel]:
        return [parcel] * copies

    parcel = Parcel((1, 2), date(2027, 1, 1), b"\xff")
    async with serving(client, task_id, ship):
        handle = await client.start(ship, id=task_id, parcel=parcel, copies=2)
        assert await handle.result() == [parcel, parcel]
    summary = await handle.show()
    assert (summary.status, summary.program) == ("completed", "ship")
    assert summary.result == [{"size": [1, 2], "due": "2027-01-01", "label": "/w=="}] * 2


async def test_results_have_their_annotated_types_in_every_run(client, task_id):
    seen = []

    @tool(key_ttl=60)
    def post() -> Receipt:
        return Receipt(parcelId=7)

    @tool(effect="none")
    def weigh() -> Parcel:
        return Parcel((3, 4), date(2027, 2, 2), b"\0")

    def by_size() -> dict[int, set[str]]:
        return {1: {"a"}}

    def mislabelled() -> int:
        return "many"

    @program
    async def ship(task):
        calls = await task.call("post", post), await task.call("weigh", weigh)
        seen.append([*calls, await task.step("sort", by_size), await task.step("count", mislabelled)])
        return await task.receive("go", returns=Receipt)

    async with serving(client, task_id, ship):
        handle = await client.start(ship, id=task_id)
        await unloaded(handle)
        await handle.send('{"parcelId": 8}')
        assert await handle.result(Receipt) == Receipt(parcelId=8)
    assert seen == [[Receipt(parcelId=7), weigh(), {1: {"a"}}, "many"]] * 2


async def test_a_block_gets_types_only_if_it_asks(client, task_id):
    def pair() -> tuple[int, int]:
        return 1, 2

    async with client.task(task_id) as task:
        assert await task.step("pair", pair) == [1, 2]
    async with client.task(task_id, typed=True) as task:
        assert await task.step("pair", pair) == (1, 2)


async def test_what_cannot_run_is_refused_before_there_is_a_task(client, task_id):
    @program
    async def release(task, version: str):
        return version

    async with serving(client, task_id, release):
        for target, arguments, words in [
            (release, {"version": 7}, "Expected `str`, got `int`"),
            (release, {}, "missing required field `version`"),
            ("release", {"version": "7", "force": True}, "unknown field `force`"),
            ("relaese", {"pool": task_id}, "serves a program relaese. They serve: release"),
            ("a b", {}, "cannot name a program"),
            (release.body, {}, "is not a program"),
        ]:
            with pytest.raises(UsageError, match=words):
                await client.start(target, id=task_id, **arguments)
        assert task_id not in await client.ids()
        assert await (await client.start("release", id=task_id, version="7")).result() == "7"


def test_a_function_that_cannot_be_a_program_is_refused():
    def no_task():
        pass

    def keywords(task, **anything):
        pass

    async def generator(task):
        yield

    for function, words in [(no_task, "takes its task first"), (keywords, "keywords"), (generator, "generator")]:
        with pytest.raises(ToolError, match=words):
            program(function)


async def test_the_same_start_attaches_and_another_is_refused(client, task_id):
    runs = []

    @program
    async def release(task, version: str):
        runs.append(version)
        return await task.receive("go")

    async with serving(client, task_id, release):
        handles = await asyncio.gather(*(client.start(release, id=task_id, version="7") for _ in range(3)))
        with pytest.raises(UsageError, match="this differs"):
            await client.start(release, id=task_id, version="8")
        with pytest.raises(UsageError, match="is run by the program release"):
            async with client.task(task_id):
                pass
        await handles[0].send("now")
        assert await handles[1].result() == "now"
        with pytest.raises(Refused, match="has finished"):
            await handles[2].send("late")
    assert set(runs) == {"7"}


async def test_an_approved_call_is_made_with_no_further_request_by_another_worker(client, task_id):
    refunds = []

    @tool(approval=True)
    def refund(order: int):
        refunds.append(order)

    @program
    async def support(task):
        await task.call("refund", refund, order=4)
        return "refunded"

    async with serving(client, task_id, support):
        handle = await client.start(support, id=task_id)
        await unloaded(handle)
        assert (await handle.show()).status == "needs_decision"
    await handle.approve("op-1")
    async with serving(client, task_id, support):
        assert await handle.result() == "refunded"
    assert refunds == [4]


async def test_a_branch_goes_on_while_another_waits_for_approval(client, task_id):
    done = []

    @tool(approval=True)
    def refund():
        done.append("refund")

    @tool
    def mail():
        done.append("mail")

    @program
    async def support(task):
        async def later():
            await task.receive("go")
            await task.call("mail", mail)

        await task.gather(task.call("refund", refund), later())

    async with serving(client, task_id, support):
        handle = await client.start(support, id=task_id)
        await event(handle, "approval_requested")
        await handle.send("now")
        await event(handle, "operation_confirmed")
        await handle.approve("op-1")
        await handle.result()
    assert done == ["mail", "refund"]


async def test_a_doubt_waits_for_a_person_and_the_program_then_goes_on(client, task_id):
    @tool
    def pay() -> dict:
        raise TimeoutError

    @program
    def checkout(task):
        return task.call("pay", pay)

    async with serving(client, task_id, checkout):
        handle = await client.start(checkout, id=task_id)
        await event(handle, "step_ordered", step="ask")
        await handle.resolve("op-1", "happened", "it is there", receipt={"id": 3})
        assert await handle.result() == {"id": 3}


@pytest.mark.parametrize("error", [ValueError("no such version"), SystemExit(2), asyncio.CancelledError()])
async def test_a_program_that_raises_has_failed_until_it_is_resumed(client, task_id, error):
    errors = [error]

    @program
    async def release(task):
        if errors:
            raise errors.pop()
        sys.exit(0)

    async with serving(client, task_id, release):
        handle = await client.start(release, id=task_id)
        with pytest.raises(NoResult, match=type(error).__name__):
            await handle.result()
        assert (await handle.wait()).inbox[0].commands == [f"deadreckon resume {task_id}"]
        await handle.resume()
        assert await handle.result() is None


async def test_a_finished_programs_call_can_be_undone(client, task_id):
    open_tickets = set()

    @tool
    def create():
        open_tickets.add(1)

    create.undo(lambda: open_tickets.clear())

    @program
    async def triage(task):
        await task.call("create", create)

    async with serving(client, task_id, triage):
        handle = await client.start(triage, id=task_id)
        await handle.result()
        await handle.undo("op-1")
        await event(handle, "operation_confirmed", op="op-2")
        assert (await handle.wait()).status == "completed"
    assert not open_tickets


async def test_a_run_that_leaves_its_path_waits_until_a_person_accepts(client, task_id):
    names, sent = ["old"], []

    @tool
    def mail():
        sent.append(names[-1])

    @program
    async def notify(task):
        await task.call(names[-1], mail)
        await task.receive("go")

    async with serving(client, task_id, notify):
        handle = await client.start(notify, id=task_id)
        await unloaded(handle)
        names.append("new")
        await handle.send("now")
        await unloaded(handle, (await event(handle, "path_left")).n)
        assert sent == ["old"]
        await handle.accept()
        await handle.result()
    assert sent == ["old", "new"]


async def test_a_stop_ends_a_run_and_no_clean_up_of_its_own_acts(client, task_id):
    sent, began = [], anyio.Event()

    @tool
    def mail():
        sent.append("mail")

    @program
    async def busy(task):
        try:
            began.set()
            await task.step("long", anyio.sleep_forever)
        finally:
            await task.call("farewell", mail)

    async with serving(client, task_id, busy):
        handle = await client.start(busy, id=task_id)
        await began.wait()
        await handle.stop()
        await event(handle, "exchange_closed", status="stopped")
    assert not sent


async def test_with_no_pool_this_process_runs_it_with_its_files(client, task_id, tmp_path):
    @program
    def build(task, text: str):
        task.step("write", (task.workspace / "out").write_text, text)
        return task.receive("go", "ci")

    with anyio.fail_after(60):
        handle = await client.start(build, id=task_id, workspace=tmp_path / "work", text="red")
        await event(handle, "wait_started")
        summary = await handle.show()
        assert (summary.status, summary.reason, summary.inbox) == (
            "waiting",
            "'go' waits for a message on the topic ci",
            [],
        )
        await handle.send({"green": True}, "ci")
        assert await handle.result() == {"green": True}
    await handle.restore(tmp_path / "copy")
    assert (tmp_path / "copy/out").read_text() == "red"


def test_a_blocking_client_serves_and_starts(stack, task_id):
    @program
    async def double(task, n: int) -> int:
        return 2 * n

    with deadreckon.connect() as client, client.serve(double, pool=task_id):
        assert client.start(double, id=task_id, n=4).result() == 8
