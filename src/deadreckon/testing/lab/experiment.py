"""Every policy in every world, and the sums of their scores."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from deadreckon.testing.lab import baselines, deadreckon_policy
from deadreckon.testing.lab.judge import Score
from deadreckon.testing.lab.worlds import World

POLICIES: dict[str, Callable[[World], Score]] = {
    **{name: partial(baselines.play, policy) for name, policy in baselines.POLICIES.items()},
    **{name: partial(deadreckon_policy.play, bound) for name, bound in deadreckon_policy.POLICIES.items()},
}
CONTRACTS = {"own": "With each service's own contract", "keys": "With keys everywhere"}


class Episode(NamedTuple):
    policy: str
    world: World
    score: Score


@dataclass(frozen=True)
class Measures:
    episodes: int
    successes: int
    exactly_once: int
    duplicates: int
    false_claims: int
    evident_false_claims: int
    questions: int
    mean_calls: float
    median_seconds: float
    mean_seconds: float


@dataclass(frozen=True)
class PolicyResult:
    contracts: str
    policy: str
    total: Measures
    by_fault: dict[str, Measures]
    by_service: dict[str, Measures]


def run(worlds: Iterable[World], policies: Sequence[str]) -> Iterator[Episode]:
    for world in worlds:
        keyed = replace(world, keys_everywhere=True)
        for policy in policies:
            yield Episode(policy, world, score := POLICIES[policy](world))
            if policy not in deadreckon_policy.KEYLESS_VARIANTS:
                yield Episode(policy, keyed, score if world.keys else POLICIES[policy](keyed))


def _measure(episodes: list[Episode]) -> Measures:
    scores = [episode.score for episode in episodes]
    return Measures(
        len(scores),
        sum(v.success for v in scores),
        sum(v.exactly_once for v in scores),
        sum(v.duplicates for v in scores),
        sum(v.false_claim for v in scores),
        sum(v.evident_false_claim for v in scores),
        sum(v.questions for v in scores),
        round(statistics.fmean(v.calls for v in scores), 1),
        round(statistics.median(v.seconds for v in scores), 1),
        round(statistics.fmean(v.seconds for v in scores), 1),
    )


def _broken_down(episodes: list[Episode], label: Callable[[World], str]) -> dict[str, Measures]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[label(episode.world)].append(episode)
    return {name: _measure(group) for name, group in sorted(groups.items())}


def results(episodes: Iterable[Episode]) -> list[PolicyResult]:
    groups = defaultdict(list)
    for episode in episodes:
        groups["keys" if episode.world.keys_everywhere else "own", episode.policy].append(episode)
    return [
        PolicyResult(
            contracts,
            policy,
            _measure(group),
            _broken_down(group, lambda world: world.fault.value),
            _broken_down(group, lambda world: world.service.name),
        )
        for contracts in CONTRACTS
        for policy in POLICIES
        if (group := groups[contracts, policy])
    ]
