"""deadreckon, with the loop in the program."""

import asyncio

import deadreckon
from comparison import work
from comparison.workers.tools import JOB, act, edit


async def model(conversation: list[str]) -> str:
    return work.model(conversation)


async def agent(client: "deadreckon.Client", task_id: str) -> None:
    async with client.task(task_id, workspace=JOB.workspace) as task:
        conversation = [task_id]
        for turn in JOB.numbers:
            conversation.append(await task.turn(f"turn-{turn}", model, conversation))
            conversation.append(await task.call(f"call-{turn}", edit if JOB.workspace else act, turn=turn))


async def main() -> None:
    async with deadreckon.connect() as client:
        await asyncio.gather(*(agent(client, task_id) for task_id in JOB.ids))
        print("complete", flush=True)


asyncio.run(main())
