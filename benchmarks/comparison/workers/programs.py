"""What benchmarks/programs.py has a pool run."""

import time

from deadreckon import program, tool


@tool(key_ttl=86_400)
def slow(n: int) -> int:
    time.sleep(1)
    return n


@tool(key_ttl=86_400)
def quick(n: int) -> int:
    return n


@program
async def eight(task) -> float:
    began = time.perf_counter()
    assert await task.gather(*(task.call(f"call-{n}", slow, n=n) for n in range(8))) == list(range(8))
    return time.perf_counter() - began


@program
async def many(task, count: int) -> float:
    began = time.perf_counter()
    assert await task.map("item", quick, [{"n": n} for n in range(count)]) == list(range(count))
    return time.perf_counter() - began


@program
async def patient(task, days: int) -> str:
    await task.call("first", quick, n=1)
    return await task.receive("go", "ci", timeout=days * 86_400 or None)


def note_time(path: str) -> None:
    now = time.monotonic()
    with open(path, "w") as times:
        print(now, file=times)


@program
async def receiver(task, path: str) -> None:
    await task.step("ready", note_time, path)
    await task.receive("go", "ci")
    note_time(path)
