"""Takes a turn when the lease holder asks for one."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

import anyio

from deadreckon.bus.ports import Message
from deadreckon.bus.rpc import RpcService
from deadreckon.errors import DeadreckonError, StoreError, Unavailable
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import wants
from deadreckon.projections.decide.advance import advance
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.signals import Live
from deadreckon.schemas.values import shorten
from deadreckon.schemas.work import OpenModel, TakeTurn
from deadreckon.services.agent import forms, providers
from deadreckon.services.agent.model import Answer, Model, Request
from deadreckon.services.agent.turn import Accepted, TurnAttempt, failure_event, store_reply

ACTOR = "agent"


def is_due(task: Task, turn: int, rewound_n: int | None = None) -> bool:
    """`rewound_n` is the last rewind that the asker knew of."""
    answered = all(op.result_text is not None for op in task.ledger.batch)
    same_turn = task.memory.turns + 1 == turn and rewound_n in (None, task.memory.rewound_n)
    working = task.life.stage == "working" and not task.memory.asking.needs_person
    return task.readable and not task.setup.own_loop and same_turn and answered and working


class Agent(RpcService):
    def __init__(
        self, context: Context, scopes: Sequence[str] = (), open_model: Callable[[str], Model] = providers.open_model
    ) -> None:
        self._context, self._open_model = context, open_model
        self._server = context.server("agent", scopes, TakeTurn | OpenModel, self._handle)
        self._asking = asyncio.Semaphore(context.settings.concurrency)
        self._models: dict[str, Model] = {}
        self._busy: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def drain(self) -> None:
        await self._server.drain()

    async def _handle(self, request: TakeTurn | OpenModel, _: Message) -> None:
        if isinstance(request, OpenModel):
            with suppress(DeadreckonError):  # the turn meets it again, and records it
                await self._model(request.model)
            return
        # A new lease holder asks for the turn that we may still be taking for the old one.
        turnstile = self._busy.setdefault(request.task, asyncio.Lock())
        async with turnstile, self._context.log.open(request.task, fresh=False) as task:
            if task.state.chain.seq < request.seq:
                await task.refresh()
            due = partial(is_due, turn=request.turn, rewound_n=task.state.memory.rewound_n)
            if due(task.state):
                await self._step(task, due)

    async def _step(self, task: TaskLog, due: Callable[[Task], bool]) -> None:
        state, now = task.state, self._context.machine.now

        async def record(body: ev.Body) -> None:
            if await task.append(ACTOR, lambda state: body if due(state) else None):
                await self._announce_retry(state, body)

        outage = state.memory.outage
        if outage is not None and now() < outage.until.timestamp() - limits.CLOCK_SKEW_SECONDS:
            return  # asked twice, or by a clock that is ahead
        if (instead := advance(state, wants.Wants(wants.Turn()), now()).append) is not None:
            await record(instead)
            return
        began, outcome = now(), None
        try:
            with task.interrupted_when(lambda state: not due(state)):
                model = await self._model(state.setup.model)
                providers.check_price(state.setup)
                began, ask = now(), partial(self._ask, state, model)
                outcome = await TurnAttempt(self._context, state, forms.current(state), ask, record).take()
        except (Unavailable, StoreError):
            raise
        except DeadreckonError as error:
            await record(failure_event(state, error, began, now()))
        if isinstance(outcome, Accepted):
            await self._record_reply(task, due, outcome)
        elif outcome is not None:
            await record(outcome)

    async def _record_reply(self, task: TaskLog, due: Callable[[Task], bool], accepted: Accepted) -> None:
        while due(task.state):
            # A clean-up that begins meanwhile may take what we store for an orphan.
            generation = task.state.files.generation
            try:
                reply = await store_reply(self._context, task.state, accepted)
            except (StoreError, Unavailable) as error:
                await self._wait_for_store(task, due, error)
            else:
                await task.append(ACTOR, lambda s: reply(s) if due(s) and s.files.generation == generation else None)  # noqa: B023

    async def _wait_for_store(self, task: TaskLog, due: Callable[[Task], bool], error: Exception) -> None:
        """The answer is paid for, so it waits for a store that is out of order."""
        if task.state.leases.current is None:  # the next holder asks again
            raise error
        stalled = ev.TaskStalled("store", shorten(str(error)))
        await task.append(ACTOR, lambda state: stalled if due(state) and not state.leases.stall else None)
        await anyio.sleep(1)

    async def _model(self, spec: str) -> Model:
        if spec not in self._models:
            self._models[spec] = await self._context.machine.in_thread(partial(self._open_model, spec))
        return self._models[spec]

    async def _ask(self, task: Task, model: Model, request: Request) -> Answer:
        async def on_text(text: str) -> None:
            if request.turn is not None:
                live = Live(1, "text", shorten(text, limits.LIVE_CHARS), task.memory.turns + 1)
                await self._context.show_live(task.id, live)

        async with self._asking:
            return await model.answer(request, on_text)

    async def _announce_retry(self, task: Task, body: ev.Body) -> None:
        """So that whoever shows the live text drops it."""
        if isinstance(body, ev.ModelUnavailable):
            pause = max(0.0, body.until.timestamp() - self._context.machine.now())
            text = f"{body.reason}; trying again in {pause:.1f} s"
        elif isinstance(body, ev.ReplyDiscarded):
            text = f"not used: {body.reason}"
        else:
            return
        await self._context.show_live(task.id, Live(1, "retry", shorten(self._context.log.mask.value(text))))
