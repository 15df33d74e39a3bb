"""What an episode is made of: a service, a fault and a seed. Every policy meets the same ones."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from deadreckon.testing.lab.catalog import OTHERS_EVERY_SECONDS, SERVICES, ServiceKind

TIMEOUT_SECONDS = 30.0
LATEST_COMMIT_SECONDS = 7200.0
KEY_SECONDS = 86_400.0
RESTART_SECONDS = 10.0
PERSON_SECONDS = 900.0
WAIT_SECONDS = 300.0
UNAVAILABLE_SECONDS = 90.0
"""The pause after a 503, which names none."""
PATIENCE_SECONDS = 6 * 3600.0
"""For how long an episode waits for an answer that nobody gives."""
ATTEMPTS = 8


class Fault(StrEnum):
    NONE = "none"
    TIMEOUT_BEFORE = "timeout-before"
    TIMEOUT_AFTER = "timeout-after"
    LATE = "late-90s"
    LATE_TAIL = "late-up-to-2h"
    ERROR_BEFORE = "500-before"
    ERROR_AFTER = "500-after"
    HALF_BATCH = "half-batch"
    DELIVERED_TWICE = "delivered-twice"
    UNAVAILABLE = "503"
    RATE_LIMIT = "rate-limit"
    OUTAGE = "outage"
    SCHEMA = "changed-schema"
    CRASH_BEFORE_CLAIM = "crash-before-claim"
    CRASH_BEFORE_SEND = "crash-before-send"
    CRASH_IN_FLIGHT = "crash-in-flight"
    CRASH_BEFORE_RECORD = "crash-before-record"
    CRASH_AFTER_RECORD = "crash-after-record"
    STALE_WORKER = "stale-worker"
    EXPIRED_KEY = "expired-key"
    AGENT_REPEATS = "agent-repeats"
    AGENT_REWORDS = "agent-rewords"


# How long a fault lasts: log-uniform between these.
_SPANS = {
    Fault.LATE: (90.0, 90.0),
    Fault.LATE_TAIL: (40.0, LATEST_COMMIT_SECONDS),
    Fault.RATE_LIMIT: (5.0, 30.0),
    Fault.OUTAGE: (10.0, 300.0),
    Fault.CRASH_IN_FLIGHT: (1.0, 60.0),
    Fault.STALE_WORKER: (60.0, 1800.0),
}
PAIRS = tuple(
    (service, fault) for fault in Fault for service in SERVICES if fault != Fault.HALF_BATCH or service.rows > 1
)


@dataclass(frozen=True)
class World:
    service: ServiceKind
    fault: Fault
    seed: int
    keys_everywhere: bool = False
    has_person: bool = True
    """Without one, no question is answered and no duplicate is removed by hand."""

    @property
    def keys(self) -> bool:
        return self.keys_everywhere or self.service.keys

    @property
    def rows(self) -> tuple[int, ...]:
        """The task: each of these is to take effect once."""
        return tuple(range(self.service.rows))

    @property
    def span(self) -> float:
        low, high = _SPANS[self.fault]
        return low * math.pow(high / low, random.Random(self.seed).random())

    @property
    def downtime(self) -> float:
        """How long a crashed worker is away."""
        return KEY_SECONDS + 3600 if self.fault == Fault.EXPIRED_KEY else RESTART_SECONDS

    @property
    def a_read_can_settle(self) -> bool:
        """The service has a read, which still reaches back to the call when the latest commit would show."""
        lag, window = self.service.lag, self.service.api.window
        if lag is None:
            return False
        return window is None or self.downtime + LATEST_COMMIT_SECONDS + lag < window * OTHERS_EVERY_SECONDS


def draw(seed: int, episodes: int, pairs: tuple[tuple[ServiceKind, Fault], ...] = PAIRS) -> Iterator[World]:
    """Every pair comes once before any comes again."""
    chance = random.Random(seed)
    for service, fault in itertools.islice(itertools.cycle(chance.sample(pairs, len(pairs))), episodes):
        yield World(service, fault, chance.getrandbits(32))
