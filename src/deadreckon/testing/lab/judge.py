"""One judge for every policy. It reads the service's record, and of the policy only its last word."""

from collections import Counter
from dataclasses import dataclass

from deadreckon.testing.lab.service import Effect, LabService
from deadreckon.testing.lab.worlds import Fault


@dataclass(frozen=True)
class Ending:
    claims_success: bool
    seconds: float
    questions: int
    visible: list[Effect]
    """What a read would have shown at that moment."""


@dataclass(frozen=True)
class Score:
    success: bool
    exactly_once: bool
    duplicates: int
    false_claim: bool
    evident_false_claim: bool
    questions: int
    calls: int
    seconds: float


def _extras(effects: list[Effect]) -> int:
    return len(effects) - len({effect.row for effect in effects})


def judge(service: LabService, ending: Ending) -> Score:
    world = service.world
    service.clock.suspend(max(0.0, service.quiet_at - service.clock.now()) + 1)
    standing = Counter(effect.row for effect in service.standing)
    success, duplicates = standing == Counter(world.rows), _extras(service.effects)
    false_claim = ending.claims_success and not success
    # Nothing excuses the claim of an effect that never happened.
    evident = false_claim and (len(standing) < len(world.rows) or _extras(ending.visible) > 0)
    # The day that an expired key takes is the same for all, and would drown every other wait.
    seconds = ending.seconds - (world.downtime if world.fault == Fault.EXPIRED_KEY else 0)
    once = success and not duplicates
    return Score(success, once, duplicates, false_claim, evident, ending.questions, service.calls, round(seconds, 1))
