"""A long task's saved fold: it spares reading, and never changes what the stream says."""

import os
import pickle
import shutil

import pytest

import deadreckon
from deadreckon import tool
from deadreckon.client.control import connected
from deadreckon.config import settings
from deadreckon.host.home import Home
from deadreckon.log.saved_folds import SavedFolds
from deadreckon.log.stream_view import Log
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.services.projector.service import NEW_EVENTS
from deadreckon.storage import cache_files
from support.bench import simulated
from support.rig import eventually
from support.scripts import DONE, use, write


def counting_reads(stream, read):
    class Counting:
        def __getattr__(self, name):
            return getattr(stream, name)

        async def read(self, *arguments):
            read.extend(page := await stream.read(*arguments))
            return page

    return Counting()


async def opened(log, task_id, folds):
    """The task as a new process finds it, and how many messages that reads."""
    read = []
    async with Log(counting_reads(log.stream, read), log.bus, log.machine, folds=folds).open(task_id) as task:
        return task.state, len(read)


def folded(messages):
    task = Task(messages[0].task)
    for stored in messages:
        chain.accept(task, stored.seq, stored.data)
    return task


async def finished_task(bench, folder):
    @tool(key_ttl=60)
    def pay():
        return "paid"

    await bench.submit([write("a", "1"), use("pay"), DONE], pay, workspace=True)
    await bench.start_worker()
    assert await bench.rest() == "completed"
    log, folds = bench.hub.context.log, SavedFolds(Home(folder))
    return log, folds, await log.stream.read(next(iter(await log.stream.tasks())), 0)


@simulated
async def test_a_fold_from_any_point_goes_on_to_the_same_state(bench):
    log, folds, messages = await finished_task(bench, bench.workspace.parent / "elsewhere")
    for length in range(1, len(messages) + 1):
        folds.save(folded(messages[:length]))
        state, read = await opened(log, messages[0].task, folds)

        assert state == folded(messages)
        assert read == 1 + len(messages) - length
    assert state.memory.moments[-1].memory is state.memory.entries
    assert state.ledger.by_fingerprint.popitem()[1][0] is state.ledger.operations["op-2"]


@simulated
async def test_a_fold_that_does_not_fit_is_ignored(bench):
    home = Home(bench.workspace.parent / "elsewhere")
    log, folds, messages = await finished_task(bench, home.path)
    task_id, trap = messages[0].task, home.path / "trap"
    path = home.saved_fold(task_id)

    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(trap),)

    def saved(**changes):
        wrong = folded(messages[:5])
        for name, value in {"turns": 99, **changes}.items():
            setattr(next(part for part in (wrong, wrong.chain, wrong.memory) if hasattr(part, name)), name, value)
        body = pickle.dumps(wrong)
        return cache_files.heading(body) + body

    home.cache.mkdir(parents=True)
    path.write_bytes(saved(context_tokens=10**6))
    assert (await opened(log, task_id, folds))[0] != folded(messages), "one that fits is believed"
    for data in (
        saved(hash="of another stream"),
        saved(seq=10_000),
        saved(id="other"),
        saved(owner=Runs()),
        saved()[:-20],
        saved().replace(b"\x63", b"\x62"),
        b"00000000" + saved()[8:],
        b"",
    ):
        path.write_bytes(data)
        state, read = await opened(log, task_id, folds)
        assert state == folded(messages)
        assert read >= len(messages)
    assert not trap.exists()


@simulated
async def test_a_fold_does_not_hide_that_the_stream_has_lost_an_event(bench):
    log, folds, messages = await finished_task(bench, bench.workspace.parent / "elsewhere")
    folds.save(folded(messages[:-2]))
    await log.stream.remove(messages.pop(4).seq)
    state, _ = await opened(log, messages[0].task, folds)

    assert state == folded(messages)
    assert not state.readable


@pytest.mark.slow
@pytest.mark.anyio
async def test_the_projector_saves_a_long_task_and_an_erasure_removes_that(stack, task_id):
    sent, home = [], Home(stack.home)

    @tool
    def send(number: int):
        sent.append(number)
        return number

    async def program(client, calls):
        async with client.task(task_id) as task:
            return [await task.call(f"send-{number}", send, number=number) for number in range(calls)]

    async with deadreckon.connect() as client, connected(settings.load()) as reader:
        await program(client, calls := NEW_EVENTS // 3 + 1)
        eventually(home.saved_fold(task_id).exists, "the saved fold")
        assert await program(client, calls + 1) == sent == list(range(calls + 1))

        with_it, read = await opened(reader.context.log, task_id, SavedFolds(home))
        assert with_it == (await opened(reader.context.log, task_id, None))[0]
        assert read < 50

        shutil.copy(home.saved_fold(task_id), kept := stack.root / "kept.fold")
        stack.cli("erase", task_id, "--note", "test")
        assert not list(home.cache.glob(f"{task_id}*"))
        shutil.copy(kept, home.saved_fold(task_id))
        erased, _ = await opened(reader.context.log, task_id, SavedFolds(home))
        assert (erased.life.erasure is not None, erased.ledger.operations) == (True, {})
