import threading

import anyio
import pytest

from deadreckon.concurrency import threads

pytestmark = pytest.mark.anyio


async def test_calls_in_turn_share_a_thread_which_then_ends(monkeypatch):
    spare, used = threads.SpareThreads(), set()
    await spare.run(lambda: used.add(threading.current_thread()))
    with pytest.raises(ZeroDivisionError):
        await spare.run(lambda: 1 / 0)
    await spare.run(lambda: (used.add(threading.current_thread()), monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)))
    (thread,) = used
    thread.join(10)
    assert not thread.is_alive()
    await spare.run(lambda: used.add(threading.current_thread()))
    assert len(used) == 2


async def test_no_call_waits_for_another():
    spare, together = threads.SpareThreads(), threading.Barrier(3, timeout=10)
    await spare.run(lambda: None)
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(spare.run, together.wait)
    assert not together.broken
