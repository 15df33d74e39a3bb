"""A task as it stood at a position, with the request that the model was sent. It only reads."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from deadreckon.errors import NotFound, Refused
from deadreckon.log.task_log import check_id, no_task
from deadreckon.projections.decide import status
from deadreckon.projections.decide.advance import advance
from deadreckon.projections.decide.wants import Turn, Wants
from deadreckon.projections.state import chain, memory
from deadreckon.projections.state.task import Said, Task
from deadreckon.projections.views import summary, traffic
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas.addresses import split_model
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import RequestForm
from deadreckon.services.agent import apis, compaction, forms, prompt
from deadreckon.services.agent.apis.common import Body
from deadreckon.services.agent.model import Request
from deadreckon.services.agent.service import is_due

FORMAT_VERSION = 1

Asked = ev.ModelReplied | ev.MemoryCompacted


class Sent(Struct, frozen=True):
    """What is known of a request, beside its body."""

    purpose: Literal["turn", "summary"]
    turn: int | None
    model: str
    seen: int
    """The position that it was built from."""
    answered_at: int | None
    digest: str
    recorded_digest: str | None
    exact: bool | None
    """None if no digest was recorded to check it against."""
    withheld: int = 0
    """How many replies to commands the body leaves out. The digest is of the body with them."""


class Files(Struct, frozen=True):
    at: int
    """The position of the snapshot that held the files."""
    expired: bool
    """Whether a clean-up has removed it since."""


class Replay(Struct, frozen=True):
    version: int
    at: int
    last: int
    time: datetime
    event: str
    warning: str | None
    task: summary.Summary
    files: Files | None
    sent: Sent | None
    request: Body | None


class _History:
    def __init__(self, task_id: str) -> None:
        self.latest = Task(task_id)
        self.events: dict[int, Event] = {}
        # Strays too, since a repair salvages from them.
        self._messages: list[tuple[int, bytes | Event]] = []

    def add(self, seq: int, data: bytes) -> None:
        if (event := chain.accept(self.latest, seq, data)) is not None:
            self.events[event.envelope.n] = event
        self._messages.append((seq, event or data))

    def state_at(self, n: int) -> Task:
        task = Task(self.latest.id)
        for seq, message in self._messages:
            if task.chain.n >= n:
                break
            chain.accept(task, seq, message)
        return task

    def asked(self) -> dict[int, Asked]:
        return {n: event.body for n, event in self.events.items() if isinstance(event.body, Asked)}


async def replay(context: Context, task_id: str, at: int | None = None) -> Replay:
    history = _History(check_id(task_id))
    async for page in context.log.history(task_id):
        for stored in page:
            history.add(stored.seq, stored.data)
    latest = history.latest
    warning = None if latest.readable else status.standing(latest, context.machine.now()).reason
    event = _event_at(history, latest.chain.n if at is None else at, warning)
    task = history.state_at(event.envelope.n)
    answer = await context.unpack(task_id, task.life.answer, "read") if task.life.answer is not None else None
    position = task.files.snapshot_position(task.chain.n)
    files = Files(position, latest.files.snapshots[position].expired) if position is not None else None
    sent, body = await _request_at(context, history, task) or (None, None)
    then, header = summary.summarize(task, event.at, answer), event.envelope
    return Replay(
        FORMAT_VERSION, task.chain.n, latest.chain.n, header.time, header.type, warning, then, files, sent, body
    )


def _event_at(history: _History, n: int, warning: str | None) -> Event:
    task = history.latest
    if not task.exists:
        raise no_task(task.id)
    if task.life.erasure is not None:
        raise Refused(f"{task.id} was {warning}, so nothing is left to replay.")
    if n in history.events:
        return history.events[n]
    if 0 < n < task.chain.n:
        why = "it lies in a break in the log that was repaired"
    else:
        why = f"its events run from 1 to {task.chain.n}" if task.chain.n else "none of its events can be read"
        why += f", and {warning}" if warning else ""
    raise NotFound(f"{task.id} has no position {n}: {why}. See the positions with: deadreckon events {task.id}")


def _seen(n: int, asked: Asked) -> int:
    return asked.seen or n - 1


async def _request_at(context: Context, history: _History, task: Task) -> tuple[Sent, Body] | None:
    """The one that this event answers, or that was under way, or that was due; failing those, the last before."""
    asked = history.asked()
    begun = [n for n, body in asked.items() if _seen(n, body) <= task.chain.n]
    n = task.chain.n if task.chain.n in asked else max(begun, default=0)
    # A turn that overflowed began where its compaction did, and this is the only position that can show it.
    overflowed = n > task.chain.n and isinstance(body := asked[n], ev.MemoryCompacted) and body.cause == "overflow"
    if (n < task.chain.n or overflowed) and (due := await _due(context, history, task, overflowed=overflowed)):
        return await _rebuild(task, due, None, None)
    return await _answered(context, history, n, asked[n]) if n else None


async def _answered(context: Context, history: _History, n: int, asked: Asked) -> tuple[Sent, Body]:
    source = history.state_at(_seen(n, asked))

    async def in_form(form: RequestForm) -> tuple[Sent, Body]:
        if isinstance(asked, ev.MemoryCompacted):
            request = compaction.answered_request(source, asked, form)
        else:
            request = await prompt.build(context, source, form, "read")
        return await _rebuild(source, request, n, asked.request_digest)

    rebuilt = await in_form(form := forms.of_event(asked, source.setup.model))
    if asked.form is None and rebuilt[0].exact is False:  # release 0.1.0 did not record whether it asked for caching
        other = await in_form(replace(form, cached=True))
        return other if other[0].exact else rebuilt
    return rebuilt


def _form_nearby(history: _History, task: Task) -> RequestForm | None:
    """An unanswered request has no form recorded, so it follows the model's nearest turn, or our environment."""
    model = task.setup.model
    replies = {n: body for n, body in history.asked().items() if isinstance(body, ev.ModelReplied)}
    nearest = min((n for n in replies if replies[n].model == model), key=lambda n: abs(n - task.chain.n), default=None)
    return forms.current(task) if nearest is None else forms.of_event(replies[nearest], model)


async def _due(context: Context, history: _History, task: Task, *, overflowed: bool) -> Request | None:
    is_asked = is_due(task, task.memory.turns + 1) and advance(task, Wants(Turn()), task.updated_at).ask_model
    if task.authority.definitions is None or not is_asked:
        return None
    threshold = compaction.threshold(task, form := _form_nearby(history, task))
    if not overflowed and (keep_from := compaction.due(task, threshold)) is not None:
        return compaction.first_request(task, keep_from, threshold, form)
    return await prompt.build(context, task, form, "read")


async def _rebuild(source: Task, request: Request, answered_at: int | None, recorded: str | None) -> tuple[Sent, Body]:
    body, _ = await apis.write(split_model(source.setup.model)[1], request)
    purpose: Literal["turn", "summary"] = "summary" if request.turn is None else "turn"
    digest = apis.digest(body)
    exact = None if recorded is None else digest == recorded
    notes = await _notes_with_replies(source, request) if purpose == "turn" else {}
    sent = Sent(purpose, request.turn, source.setup.model, source.chain.n, answered_at, digest, recorded, exact)
    return (replace(sent, withheld=len(notes)), _replaced(body, notes)) if notes else (sent, body)


async def _notes_with_replies(source: Task, request: Request) -> dict[str, str]:
    """Each message that holds a service's reply, and what a reader gets in its place."""
    return {
        str(message): f"{memory.NOTE_PREFIX}{entry.content.text}\n{traffic.WITHHELD}"
        for entry, message in zip(memory.conversation(source), await request.messages(), strict=True)
        if isinstance(entry, Said) and entry.content != entry.content.without_reply
    }


def _replaced(part: Any, texts: dict[str, str]) -> Any:
    """In the finished body, since a provider's thinking is sent back only if all before it is unchanged."""
    if isinstance(part, dict):
        return {name: _replaced(each, texts) for name, each in part.items()}
    if isinstance(part, list | tuple):
        return [_replaced(each, texts) for each in part]
    for old in sorted(texts, key=len, reverse=True) if isinstance(part, str) else ():
        part = part.replace(old, texts[old])
    return part
