"""DBOS. Its steps are plain functions on threads, since its async ones hand each write to a thread anyway."""

import os
import subprocess
import time

from dbos import DBOS, SetWorkflowID

from comparison import work

JOB = work.Job.given()
RESTIC = ["restic", "--quiet", "--repo", f"{JOB.area}/restic", "--cache-dir", f"{JOB.area}/restic-cache"]

DBOS(
    config={
        "name": "benchmark",
        "application_version": "1",
        "system_database_url": os.environ["POSTGRES_URL"],
        "sys_db_pool_size": max(20, JOB.tasks),
        "db_engine_kwargs": {"pool_pre_ping": False},
        "enable_otlp": False,
        "log_level": "WARNING",
    }
)


def restic(*arguments: str) -> None:
    subprocess.run([*RESTIC, *arguments, "--insecure-no-password"], cwd=JOB.workspace, check=True)


@DBOS.step()
def model(conversation: list[str]) -> str:
    return work.model(conversation)


@DBOS.step()
def act(task_id: str, turn: int) -> str:
    return JOB.act(task_id, turn)


@DBOS.step()
def edit(turn: int) -> str:
    result = JOB.edit(turn)
    restic("backup", "--no-scan", ".")
    return result


@DBOS.workflow()
def agent(task_id: str) -> None:
    conversation = [task_id]
    for turn in JOB.numbers:
        conversation.append(model(conversation))
        conversation.append(edit(turn) if JOB.workspace else act(task_id, turn))


if JOB.workspace:
    restic("init")
    restic("backup", "--no-scan", ".")
before = JOB.effects_so_far()
DBOS.launch()
# It puts what a killed run left on a queue, which it would otherwise look at only after a second.
while before and JOB.effects_so_far() == before:
    DBOS.wake_queue("_dbos_internal_queue")
    time.sleep(0.01)
handles = []
for task_id in JOB.ids:
    with SetWorkflowID(task_id):
        handles.append(DBOS.start_workflow(agent, task_id))
for handle in handles:
    handle.get_result(polling_interval_sec=0.01)
print("complete", flush=True)
os._exit(0)  # its orderly end takes seconds, and is not measured
