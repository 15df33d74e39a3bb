"""The usual policies. Each keeps its call and its key across a crash, and takes a cut-off call for a lost reply."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from deadreckon.projections.decide.settlement import RETRY_CAP_SECONDS, backoff
from deadreckon.testing.lab.judge import Ending, Score, judge
from deadreckon.testing.lab.service import NEW_SCHEMA, LabService, Write
from deadreckon.testing.lab.worlds import ATTEMPTS, RESTART_SECONDS, WAIT_SECONDS, CallResult, Fault, World
from deadreckon.tools.definition import Rejected, Uncertain

LAYERS, ATTEMPTS_A_LAYER = 3, 5


class Stopwatch:
    def __init__(self) -> None:
        self._now = 0.0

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

    def write(self, request: Write) -> None:
        world = self.world
        fault, self._struck = Fault.NONE if self._struck else world.fault, True
        match fault:
            case Fault.CRASH_BEFORE_CLAIM | Fault.CRASH_AFTER_RECORD:  # no call is left open
                self.clock.suspend(RESTART_SECONDS)
                return self.service.write(request)
            case Fault.CRASH_IN_FLIGHT | Fault.STALE_WORKER:
                self.service.abandon(request, world.span)
            case Fault.CRASH_BEFORE_RECORD | Fault.EXPIRED_KEY:
                self.service.write(request)
            case Fault.CRASH_BEFORE_SEND:
                pass
            case _:
                return self.service.write(request)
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


Policy = Callable[[BaselineWorker, Write], None]


def blind_retry(worker: BaselineWorker, request: Write) -> None:
    worker.retry(partial(worker.write, request), request.key, ATTEMPTS, if_uncertain=True)


def layered_retry(worker: BaselineWorker, request: Write) -> None:
    attempt: Callable[[], None] = partial(worker.write, request)
    for _ in range(LAYERS):
        attempt = partial(worker.retry, attempt, request.key, ATTEMPTS_A_LAYER, if_uncertain=True)
    attempt()


def _retry_refusals(worker: BaselineWorker, request: Write) -> None:
    worker.retry(partial(worker.write, request), request.key, ATTEMPTS, if_uncertain=False)


def check_then_retry(worker: BaselineWorker, request: Write, wait: float = 0.0) -> None:
    """Sends what a read does not show, and then undoes any duplicate that a second read shows."""
    try:
        _retry_refusals(worker, request)
        return
    except Uncertain:
        worker.clock.suspend(wait)
    if worker.world.service.lag is None:
        blind_retry(worker, request)
        return
    seen = worker.service.read(request.key)
    if missing := tuple(row for row in request.rows if not seen[row]):
        blind_retry(worker, request._replace(rows=missing))
        with suppress(Rejected):
            if max(worker.service.read(request.key).values(), default=0) > 1:
                worker.service.undo_extras()


def always_ask(worker: BaselineWorker, request: Write) -> None:
    try:
        _retry_refusals(worker, request)
        return
    except Uncertain:
        worker.questions += 1
        worker.clock.suspend(worker.service.answer_at(worker.clock.now()) - worker.clock.now() + 1)
    if missing := worker.service.missing(request.key):
        always_ask(worker, request._replace(rows=missing))


POLICIES: dict[str, Policy] = {
    "blind-retry": blind_retry,
    "layered-retry": layered_retry,
    "never-retry": BaselineWorker.write,
    "check-then-retry": check_then_retry,
    "wait-then-retry": partial(check_then_retry, wait=WAIT_SECONDS),
    "always-ask": always_ask,
}


def play(policy: Policy, world: World) -> Score:
    worker, results = BaselineWorker(world), list[CallResult]()
    while (schema := world.next_call(results)) is not None:
        try:
            policy(worker, Write(f"{world.seed}-{len(results)}", world.rows, schema))
            results.append("done")
        except Rejected as refusal:
            results.append("new schema" if str(refusal) == NEW_SCHEMA else "failed")
        except Uncertain:
            results.append("unknown")
    ending = Ending(results[-1] == "done", worker.clock.now(), worker.questions, worker.service.visible)
    return judge(worker.service, ending)
