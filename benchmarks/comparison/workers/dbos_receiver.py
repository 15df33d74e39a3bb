"""DBOS's side of the message in benchmarks/programs.py."""

import os
import sys

from dbos import DBOS, SetWorkflowID

from comparison.workers.programs import note_time

DBOS(
    config={
        "name": "benchmark",
        "application_version": "1",
        "system_database_url": os.environ["POSTGRES_URL"],
        "db_engine_kwargs": {"pool_pre_ping": False},
        "enable_otlp": False,
        "log_level": "WARNING",
    }
)
ready = DBOS.step()(note_time)


@DBOS.workflow()
def receiver(path: str) -> None:
    ready(path)
    DBOS.recv("ci", 600)
    note_time(path)


@DBOS.workflow()
def starter(path: str) -> None:
    print("receiving", flush=True)
    while name := DBOS.recv("start", 600):
        with SetWorkflowID(name):
            DBOS.start_workflow(receiver, path)


DBOS.launch()
with SetWorkflowID("starter"):
    starter(sys.argv[1])
