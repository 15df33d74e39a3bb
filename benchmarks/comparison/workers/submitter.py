"""Hands many tasks to a pool of our agent's workers."""

import asyncio
import sys

import deadreckon
from comparison.work import Job

JOB = Job.given()


async def main(model: str) -> None:
    async with deadreckon.connect() as client:
        for task_id in JOB.ids:
            await client.submit("Go", id=task_id, model=model, pool="default")
        # Following the tasks would make this one more reader of every event, which no peer has.
        while JOB.effects_so_far() < JOB.tasks * JOB.turns:
            await asyncio.sleep(0.1)
        for task_id in JOB.ids:
            await client.get(task_id).wait()
        print("complete", flush=True)


asyncio.run(main(sys.argv[1]))
