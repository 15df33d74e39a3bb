"""NATS subjects. Only names that pass `is_name` may become a token of one."""

import re

STREAM = "DEADRECKON"
TYPE_HEADER = "Deadreckon-Type"
INBOX_PREFIX = "_INBOX."
EVERY = "*"
SHARED = "all"

NAME_PATTERN = "[A-Za-z0-9_-]{1,64}"
_NAME = re.compile(NAME_PATTERN)


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def events(task: str) -> str:
    return f"deadreckon.events.{task}"


def committed(task: str) -> str:
    """Where the server repeats an event once it is stored. `events` also carries appends that it refuses."""
    return f"deadreckon.committed.{task}"


def command(name: str) -> str:
    return f"deadreckon.cmd.{name}"


def notice(kind: str, task: str) -> str:
    return f"deadreckon.notice.{kind}.{task}"


def live(task: str) -> str:
    return f"deadreckon.live.{task}"


def work(service: str, scope: str = SHARED) -> str:
    """Requests between services. The scope is a worker, a host, a pool or everyone."""
    return f"deadreckon.work.{service}.{scope}"


def pool_scope(pool: str) -> str:
    return f"pool-{pool}"


def heartbeat(worker: str) -> str:
    return f"deadreckon.heartbeat.{worker}"


def last_token(subject: str) -> str:
    return subject.rpartition(".")[2]
