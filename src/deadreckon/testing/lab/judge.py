"""One judge for every policy. It reads the service's record, and of the policy only its last word."""

from collections import Counter
from dataclasses import dataclass

from deadreckon.testing.lab.service import LabService
from deadreckon.testing.lab.worlds import Fault


@dataclass(frozen=True)
class Ending:
    claims_success: bool
    seconds: float
    questions: int = 0
    reported_duplicates: int = 0
    withdrew_claim: bool = False
    """It claimed success at first, and its last check took that back."""


@dataclass(frozen=True)
class Score:
    success: bool
    exactly_once: bool
    duplicates: int
    resent_duplicates: int
    """Those that the network did not make."""
    false_claim: bool
    evident_false_claim: bool
    withdrew_claim: bool
    questions: int
    reported_duplicates: int
    calls: int
    seconds: float


def judge(service: LabService, ending: Ending) -> Score:
    world = service.world
    service.clock.suspend(max(0.0, service.quiet_at - service.clock.now()) + 1)
    standing, effects = Counter(effect.row for effect in service.standing), service.effects
    success, duplicates = standing == Counter(world.rows), len(effects) - len({effect.row for effect in effects})
    false_claim = ending.claims_success and not success
    return Score(
        success=success,
        exactly_once=success and not duplicates,
        duplicates=duplicates,
        resent_duplicates=duplicates - sum(effect.by_network for effect in effects),
        false_claim=false_claim,
        # Nothing excuses the claim of an effect that never happened.
        evident_false_claim=false_claim and (len(standing) < len(world.rows) or world.service.lag is not None),
        withdrew_claim=ending.withdrew_claim,
        questions=ending.questions,
        reported_duplicates=ending.reported_duplicates,
        calls=service.calls,
        # The day that an expired key takes is the same for all, and would drown every other wait.
        seconds=round(ending.seconds - (world.downtime if world.fault == Fault.EXPIRED_KEY else 0), 1),
    )
