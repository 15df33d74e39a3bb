"""The usual policies. Each keeps its call and its key across a crash, and takes a cut-off call for a lost reply."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial

from deadreckon.projections.decide.settlement import RETRY_CAP_SECONDS, backoff
from deadreckon.testing.lab import agent, worlds
from deadreckon.testing.lab.catalog import KEY_ARGUMENT, Json
from deadreckon.testing.lab.judge import Ending, Score, judge
from deadreckon.testing.lab.service import LabService, ServiceError
from deadreckon.testing.lab.worlds import ATTEMPTS, Fault, World
from deadreckon.testing.simulator.clock import EPOCH
from deadreckon.tools.definition import Rejected, Uncertain

LAYERS, ATTEMPTS_A_LAYER = 3, 5
_CLOCK_SKEW_SECONDS = 60


class Stopwatch:
    def __init__(self) -> None:
        self._now = EPOCH

    def now(self) -> float:
        return self._now

    def suspend(self, seconds: float) -> None:
        self._now += seconds


class BaselineWorker:
    """A worker, with what may befall it around its first write."""

    def __init__(self, world: World) -> None:
        self.world, self.clock = world, Stopwatch()
        self.service = LabService(world, self.clock)
        self.questions = 0
        self._struck = False

    def _send(self, request: Json) -> None:
        """Sorts the service's errors."""
        try:
            self.service.write(request)
        except TimeoutError as error:
            raise Uncertain(error) from error
        except ServiceError as error:
            match error.payload["error"]:
                case {"status": 409, "message": "already refunded"}:
                    return
                case {"status": 429, "retry_after": pause}:
                    raise Rejected(error, retry_after=pause) from error
                case {"status": 503}:
                    raise Rejected(error, retry_after=worlds.UNAVAILABLE_SECONDS) from error
                case {"status": 400}:
                    raise Rejected(error) from error
            raise Uncertain(error) from error

    def write(self, request: Json) -> None:
        world = self.world
        fault, self._struck = Fault.NONE if self._struck else world.fault, True
        match fault:
            case Fault.CRASH_BEFORE_CLAIM | Fault.CRASH_AFTER_RECORD:  # no call is left open
                self.clock.suspend(worlds.RESTART_SECONDS)
                return self._send(request)
            case Fault.CRASH_IN_FLIGHT | Fault.STALE_WORKER:
                self.service.abandon(request, world.span)
            case Fault.CRASH_BEFORE_RECORD | Fault.EXPIRED_KEY:
                self._send(request)
            case Fault.CRASH_BEFORE_SEND:
                pass
            case _:
                return self._send(request)
        self.clock.suspend(world.downtime)
        raise Uncertain("cut off")

    def retry(self, attempt: Callable[[], None], key: str, budget: int, *, if_uncertain: bool) -> None:
        """With deadreckon's own pauses, so that no policy wins by them."""
        for tries in range(1, budget + 1):
            try:
                attempt()
                return
            except (Rejected, Uncertain) as error:
                worth_it = error.retry_after is not None if isinstance(error, Rejected) else if_uncertain
                if not worth_it or tries == budget:
                    raise
                self.clock.suspend(max(backoff(key, tries, RETRY_CAP_SECONDS), error.retry_after or 0))

    def send_only(self, request: Json, rows: list[int]) -> Json:
        kind = self.world.service
        return request | {kind.api.content: [kind.items(request)[row] for row in rows]} if kind.rows > 1 else request


class Reader:
    """Finds a call's effects by their content. It notes what is listed before the call, and uses times if it can."""

    def __init__(self, worker: BaselineWorker, request: Json) -> None:
        self._service, self._kind = worker.service, worker.world.service
        self._items, self._since = self._kind.items(request), worker.clock.now()
        self._earlier = {entry[self._kind.api.id] for entry in self._service.read()}

    def _is_new(self, entry: Json) -> bool:
        api = self._kind.api
        if api.time and datetime.fromisoformat(entry[api.time]).timestamp() < self._since - _CLOCK_SKEW_SECONDS:
            return False
        return entry[api.id] not in self._earlier

    def counts(self) -> dict[int, int]:
        """How often each row shows."""
        entries = self._service.read()
        new = list(filter(self._is_new, entries))
        counts = {row: sum(item.items() <= entry.items() for entry in new) for row, item in self._items.items()}
        if len(new) == len(entries) and not all(counts.values()):
            raise Uncertain("the list no longer reaches back to the call")
        return counts

    def undo_duplicates(self) -> bool:
        """Whether there were any."""
        with suppress(ServiceError, Uncertain):
            if max(self.counts().values()) > 1:
                self._service.undo_extras()
                return True
        return False


Policy = Callable[[BaselineWorker, Json], None]


def blind_retry(worker: BaselineWorker, request: Json) -> None:
    worker.retry(partial(worker.write, request), request[KEY_ARGUMENT], ATTEMPTS, if_uncertain=True)


def layered_retry(worker: BaselineWorker, request: Json) -> None:
    attempt: Callable[[], None] = partial(worker.write, request)
    for _ in range(LAYERS):
        attempt = partial(worker.retry, attempt, request[KEY_ARGUMENT], ATTEMPTS_A_LAYER, if_uncertain=True)
    attempt()


def _is_lost(worker: BaselineWorker, request: Json) -> bool:
    """Sends it, and again after a refusal."""
    try:
        worker.retry(partial(worker.write, request), request[KEY_ARGUMENT], ATTEMPTS, if_uncertain=False)
    except Uncertain:
        return True
    return False


def _reader(worker: BaselineWorker, request: Json) -> Reader | None:
    return None if worker.world.service.lag is None else Reader(worker, request)


def _send_what_is_missing(worker: BaselineWorker, request: Json, reader: Reader) -> bool:
    if missing := [row for row, count in reader.counts().items() if not count]:
        blind_retry(worker, worker.send_only(request, missing))
    return bool(missing)


def check_then_retry(worker: BaselineWorker, request: Json, wait: float = 0.0) -> None:
    """Sends what a read does not show, and then undoes any duplicate that a second read shows."""
    reader = _reader(worker, request)
    if not _is_lost(worker, request):
        return
    worker.clock.suspend(wait)
    if reader is None:
        blind_retry(worker, request)
    elif _send_what_is_missing(worker, request, reader):
        reader.undo_duplicates()


def careful_retry(worker: BaselineWorker, request: Json) -> None:
    """Knows all that the contracts say. It never resends on a guess, and checks even a clean result after the lag."""
    world, reader, began = worker.world, _reader(worker, request), worker.clock.now()
    lag = world.service.lag or 0
    if _is_lost(worker, request):
        if world.service.refuses_repeats or (world.keys and worker.clock.now() < began + worlds.KEY_SECONDS):
            blind_retry(worker, request)
        elif reader is None:
            raise Uncertain("nothing can show whether it happened")
        elif not all(reader.counts().values()):
            worker.clock.suspend(worlds.LATEST_COMMIT_SECONDS + lag)
            _send_what_is_missing(worker, request, reader)
    if reader is not None:
        worker.clock.suspend(lag)
        if reader.undo_duplicates() and not world.service.reversible:
            raise Rejected("it took effect twice")


def always_ask(worker: BaselineWorker, request: Json) -> None:
    if not _is_lost(worker, request):
        return
    worker.questions += 1
    if not worker.world.has_person:
        raise _Unanswered
    worker.clock.suspend(worker.service.answer_at(worker.clock.now()) - worker.clock.now() + 1)
    if missing := worker.service.missing:
        always_ask(worker, worker.send_only(request, missing))


class _Unanswered(Exception):
    """The call never returns, so its agent does nothing more."""


POLICIES: dict[str, Policy] = {
    "blind-retry": blind_retry,
    "layered-retry": layered_retry,
    "never-retry": BaselineWorker.write,
    "check-then-retry": check_then_retry,
    "wait-then-retry": partial(check_then_retry, wait=worlds.WAIT_SECONDS),
    "careful-retry": careful_retry,
    "always-ask": always_ask,
}


def play(policy: Policy, world: World) -> Score:
    worker, results = BaselineWorker(world), list[agent.Result]()
    with suppress(_Unanswered):
        while (arguments := agent.next_call(world, results)) is not None:
            try:
                policy(worker, arguments | {KEY_ARGUMENT: f"{world.seed}-{len(results)}"})
                results.append(agent.Result("done"))
            except Rejected as refusal:
                results.append(agent.Result(str(refusal), is_error=True))
            except Uncertain:
                results.append(agent.Result("outcome unknown"))
    claims_success = bool(results) and results[-1].meaning == "done"
    return judge(worker.service, Ending(claims_success, worker.clock.now() - EPOCH, worker.questions))
