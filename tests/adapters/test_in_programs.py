"""Each adapter inside a registered program, in a pool whose worker is replaced."""

import anyio
import pytest

import deadreckon
from deadreckon.adapters.ledgered import current_call
from deadreckon.client.program import served
from support import frameworks, service_tools
from support.scripts import DONE, call, turn, use
from support.served import event, serving, unloaded

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

KEYED = {"refund": {"key_ttl": 3600}}
APPROVED = {"refund": {"key_ttl": 3600, "approval": True}}


def refund(text: str) -> dict:
    """Refund it."""
    return service_tools.post(current_call(), text, keyed=True)


@pytest.fixture(autouse=True)
def url(model, service, monkeypatch):
    monkeypatch.setenv("SERVICE_URL", service.url)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setattr(served, "_LINGER_SECONDS", 0.2)
    monkeypatch.setattr(served, "_LONG_LINGER_SECONDS", 0.5)
    model.script = [use("refund", text="a"), DONE]
    return f"{model.url}/v1"


async def approve_on_another_worker(client, task_id, program, model, service):
    """The program runs its agent, and then receives."""
    async with serving(client, task_id, program):
        handle = await client.start(program, id=task_id)
        asked = await event(handle, "approval_requested")
        await unloaded(handle, asked.n)
    assert service.requests == []
    async with serving(client, task_id, program):
        await handle.approve(asked.body["op"])
        await unloaded(handle, (await event(handle, "wait_started")).n)
        await handle.send("thanks")
        assert await handle.result() == ["done", "thanks"]
    assert (len(service.requests), service.texts(), len(model.requests)) == (1, ["a"], 2)


async def drain_in_the_first_turn(client, task_id, program, model):
    gate = model.hold(1)

    async def answer_in_the_drain():
        await anyio.sleep(0.5)  # by which time a worker that did not wait has left
        gate.open()

    async with anyio.create_task_group() as group, serving(client, task_id, program):
        handle = await client.start(program, id=task_id)
        await anyio.to_thread.run_sync(gate.reached)
        group.start_soon(answer_in_the_drain)
    async with serving(client, task_id, program):
        assert await handle.result() == "done"


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("framework", frameworks.ALL)
async def test_an_approval_outlasts_the_worker(client, task_id, model, service, url, framework, streamed):
    @deadreckon.program
    async def support(task):
        texts = await framework(task, url, [refund], APPROVED, "go", streamed)
        return [texts[-1], await task.receive("thanks")]

    await approve_on_another_worker(client, task_id, support, model, service)


@pytest.mark.parametrize("framework", frameworks.ALL)
async def test_a_second_call_of_the_turn_happens_once_too(client, task_id, model, service, url, framework):
    model.script = [turn(call("note", text="b"), call("refund", text="a"), call("note", text="c")), DONE]

    def note(text: str) -> dict:
        """Note it."""
        return refund(text)

    @deadreckon.program
    async def support(task):
        return (await framework(task, url, [note, refund], APPROVED | {"note": KEYED["refund"]}, "go", False))[-1]

    async with serving(client, task_id, support):
        handle = await client.start(support, id=task_id)
        asked = await event(handle, "approval_requested")
        await unloaded(handle, asked.n)
    async with serving(client, task_id, support):
        await handle.approve(asked.body["op"])
        assert await handle.result() == "done"
    assert (sorted(service.texts()), len(service.requests), len(model.requests)) == (["a", "b", "c"], 3, 2)


@pytest.mark.parametrize("framework", frameworks.BLOCKING)
async def test_an_approval_outlasts_the_worker_of_a_plain_program(client, task_id, model, service, url, framework):
    @deadreckon.program
    def support(task):
        return [framework(task, url, [refund], APPROVED, "go"), task.receive("thanks")]

    await approve_on_another_worker(client, task_id, support, model, service)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("framework", frameworks.ALL)
async def test_a_worker_that_drains_lets_a_turn_finish(client, task_id, model, service, url, framework, streamed):
    caught = []

    @deadreckon.program
    async def support(task):
        try:
            return (await framework(task, url, [refund], KEYED, "go", streamed))[-1]
        except Exception as error:
            caught.append(error)
            raise

    await drain_in_the_first_turn(client, task_id, support, model)
    assert (caught, len(service.requests), len(model.requests)) == ([], 1, 2)


@pytest.mark.parametrize("framework", frameworks.BLOCKING)
async def test_a_worker_that_drains_lets_a_plain_programs_turn_finish(client, task_id, model, service, url, framework):
    caught = []

    @deadreckon.program
    def support(task):
        try:
            return framework(task, url, [refund], KEYED, "go")
        except Exception as error:
            caught.append(error)
            raise

    await drain_in_the_first_turn(client, task_id, support, model)
    assert (caught, len(service.requests), len(model.requests)) == ([], 1, 2)


@pytest.mark.parametrize("framework", frameworks.ALL)
async def test_a_turn_beside_an_approval_is_not_cut_off(client, task_id, model, service, url, framework):
    gate = model.hold(1)
    model.script = [DONE]

    @deadreckon.program
    async def both(task):
        asking = framework(task, url, [refund], KEYED, "go", False)
        return (await task.gather(asking, task.call("pay", service_tools.approved, text="b")))[0][-1]

    async with serving(client, task_id, both):
        handle = await client.start(both, id=task_id)
        asked = await event(handle, "approval_requested")
        await anyio.to_thread.run_sync(gate.reached)
        with anyio.move_on_after(1.5):  # well past the time after which it would be unloaded
            await unloaded(handle)
        gate.open()
        await unloaded(handle)
        await handle.approve(asked.body["op"])
        assert await handle.result() == "done"
    assert (service.texts(), len(model.requests)) == (["b"], 1)
