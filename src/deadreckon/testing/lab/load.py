"""What retries do to a service: a crowd calls during a short outage, and it can then serve only so many at once."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from deadreckon.projections.decide.settlement import RETRY_CAP_SECONDS, backoff
from deadreckon.testing.lab.baselines import ATTEMPTS_A_LAYER, LAYERS
from deadreckon.testing.lab.worlds import ATTEMPTS

CALLERS = 1000
OUTAGE_SECONDS = 10.0
SERVED_A_SECOND = 100


@dataclass(frozen=True)
class Load:
    retries: str
    jitter: bool
    calls: int
    peak: int
    """The most calls in one second, once the service is back."""
    served: int
    seconds: float


def _pauses(key: str, budgets: tuple[int, ...], jitter: bool) -> Iterator[float]:
    """Between the attempts of a caller that always fails. Each layer runs the whole of the one within it."""
    for tries in range(1, budgets[0] + 1):
        if budgets[1:]:
            yield from _pauses(f"{key}/{tries}", budgets[1:], jitter)
        if tries < budgets[0]:
            yield backoff(key if jitter else "the same for all", tries, RETRY_CAP_SECONDS)


def _crowd(seed: int, retries: str, budgets: tuple[int, ...], jitter: bool) -> Load:
    pauses = [_pauses(f"{seed}-{caller}", budgets, jitter) for caller in range(CALLERS)]
    due, calls, served, at = [(0.0, caller) for caller in range(CALLERS)], Counter[int](), 0, 0.0
    while due:
        at, caller = heapq.heappop(due)
        calls[int(at)] += 1
        if at >= OUTAGE_SECONDS and calls[int(at)] <= SERVED_A_SECOND:
            served += 1
        elif (pause := next(pauses[caller], None)) is not None:
            heapq.heappush(due, (at + pause, caller))
    peak = max(count for second, count in calls.items() if second >= OUTAGE_SECONDS)
    return Load(retries, jitter, calls.total(), peak, served, round(at, 1))


def measure(seed: int) -> list[Load]:
    kinds = {"layers": (ATTEMPTS_A_LAYER,) * LAYERS, "one budget": (ATTEMPTS,)}
    return [_crowd(seed, name, budgets, jitter) for name, budgets in kinds.items() for jitter in (False, True)]
