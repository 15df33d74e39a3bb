"""NATS subjects. Only names that pass `is_name` may become a token of one."""

import re

STREAM = "DEADRECKON"
TYPE_HEADER = "Deadreckon-Type"
INBOX_PREFIX = "_INBOX."
# What the server makes of a reply subject in another account.
IMPORTED_REPLY_PREFIX = "_R_."
# The server sets this header on every request that crosses from another account.
CROSSED_HEADER = "Nats-Request-Info"
AUTH_CALLOUT = "$SYS.REQ.USER.AUTH"
AUTH_REPLY_PREFIX = "$SYS._INBOX."
SERVER_REPORT = "$SYS.REQ.SERVER.PING.JSZ"
CONNECTION_REPORT = "$SYS.REQ.SERVER.PING.CONNZ"
# Not valid names, so that no task can have them.
RESTORE_MARK = "restore~"
SCHEDULES = "schedules~"
"""The log of all schedules. It has a task's form, and whatever goes through the tasks passes it by."""
PRESENCE = "deadreckon.presence"
EVERY = "*"
SHARED = "all"
GRANTS = ("values", "snapshots")
"""The names under which control serves workers' requests for access."""

NAME_PATTERN = "[A-Za-z0-9_-]{1,64}"
_NAME = re.compile(NAME_PATTERN)


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def has_log(name: str) -> bool:
    return is_name(name) or name == SCHEDULES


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


def own_feeds(login: str) -> str:
    """Where control repeats the events, notices and live text of a token's own tasks."""
    return f"deadreckon.own.{login}"


def under(feeds: str, subject: str) -> str:
    return f"{feeds}.{subject.removeprefix('deadreckon.')}"


def own_read(endpoint: str) -> str:
    """Where control gets the stream's API requests of tokens that see only their own tasks."""
    return f"deadreckon.own-read.{endpoint}"


def work(service: str, scope: str = SHARED) -> str:
    """Requests between services. The scope is a worker, a host, a pool or everyone."""
    return f"deadreckon.work.{service}.{scope}"


def pool_scope(pool: str) -> str:
    return f"pool-{pool}"


def heartbeat(worker_or_host: str) -> str:
    return f"deadreckon.heartbeat.{worker_or_host}"


def outside_worker(login: str, name: str) -> str:
    """A worker that has only a token. Its dots keep its heartbeat apart from those of our own workers."""
    return f"outside.{login}.{name}"


def kick(server: str) -> str:
    return f"$SYS.REQ.SERVER.{server}.KICK"


def stream_api(endpoint: str, *, imported: bool = False) -> str:
    """In an account that has no JetStream the usual prefix is taken, so an import has one of ours."""
    return f"{'deadreckon.log' if imported else '$JS.API'}.{endpoint}.{STREAM}"


def inbox(user: str) -> str:
    """Each NATS user hears only the replies under its own prefix."""
    return f"{INBOX_PREFIX}{user}"


def last_token(subject: str) -> str:
    return subject.rpartition(".")[2]
