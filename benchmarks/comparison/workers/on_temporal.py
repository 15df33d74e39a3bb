"""Temporal. Both steps are activities: local ones would be quicker, but are not stored one by one."""

import asyncio
import os
from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from comparison import work

JOB = work.Job.given()
# Only a timeout tells the server that a worker died, so they are short, but for the tasks that wait for each other.
TIMEOUT = timedelta(seconds=1 if JOB.tasks == 1 else 60)
TERMS = {"start_to_close_timeout": TIMEOUT, "retry_policy": RetryPolicy(initial_interval=timedelta(milliseconds=10))}
# As an argument, each turn's conversation would be stored whole, and reach the history's 50 MB in about 220 turns.
conversations: dict[str, list[str]] = {}


@activity.defn
async def model(task_id: str) -> str:
    return work.model(conversations[task_id])


@activity.defn
async def act(task_id: str, turn: int) -> str:
    return await JOB.act_async(task_id, turn)


@workflow.defn
class Agent:
    @workflow.run
    async def run(self, task_id: str) -> None:
        conversation = conversations[task_id] = [task_id]
        for turn in JOB.numbers:
            conversation.append(await workflow.execute_activity(model, task_id, **TERMS))
            conversation.append(await workflow.execute_activity(act, args=[task_id, turn], **TERMS))


async def main() -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    async with Worker(
        client,
        task_queue="benchmark",
        workflows=[Agent],
        activities=[model, act],
        workflow_runner=UnsandboxedWorkflowRunner(),
        sticky_queue_schedule_to_start_timeout=TIMEOUT,
    ):
        terms = {"task_queue": "benchmark", "id_conflict_policy": WorkflowIDConflictPolicy.USE_EXISTING}
        await asyncio.gather(*(client.execute_workflow(Agent.run, task_id, id=task_id, **terms) for task_id in JOB.ids))
        print("complete", flush=True)
        os._exit(0)  # its orderly end takes seconds, and is not measured


uvloop.run(main())
