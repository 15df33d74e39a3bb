"""The tools of our two engines."""

from comparison.work import Job
from deadreckon import Call, tool

JOB = Job.given()


@tool(effect="external", key_ttl=86_400)
async def act(call: Call, turn: int) -> str:
    return await JOB.act_async(call.task, turn)


@tool(effect="workspace")
def edit(turn: int) -> str:
    return JOB.edit(turn)
