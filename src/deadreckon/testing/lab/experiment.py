"""Every policy in every world, and the sums of their verdicts."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from deadreckon.testing.lab import baselines, real
from deadreckon.testing.lab.judge import Verdict
from deadreckon.testing.lab.worlds import World

POLICIES: dict[str, Callable[[World], Verdict]] = {
    **{name: partial(baselines.play, policy) for name, policy in baselines.POLICIES.items()},
    **{name: partial(real.play, settle_within) for name, settle_within in real.POLICIES.items()},
}
CONTRACTS = {"own": "With each service's own contract", "keys": "With keys everywhere"}


class Episode(NamedTuple):
    policy: str
    world: World
    verdict: Verdict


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
class Result:
    contracts: str
    policy: str
    total: Measures
    by_fault: dict[str, Measures]
    by_service: dict[str, Measures]


def run(worlds: Iterable[World], policies: Sequence[str]) -> Iterator[Episode]:
    for world in worlds:
        keyed = replace(world, keys_everywhere=True)
        for policy in policies:
            yield Episode(policy, world, verdict := POLICIES[policy](world))
            if policy not in real.KEYLESS_VARIANTS:
                yield Episode(policy, keyed, verdict if world.keys else POLICIES[policy](keyed))


def _measure(episodes: list[Episode]) -> Measures:
    verdicts = [episode.verdict for episode in episodes]
    return Measures(
        len(verdicts),
        sum(v.success for v in verdicts),
        sum(v.exactly_once for v in verdicts),
        sum(v.duplicates for v in verdicts),
        sum(v.false_claim for v in verdicts),
        sum(v.evident_false_claim for v in verdicts),
        sum(v.questions for v in verdicts),
        round(statistics.fmean(v.calls for v in verdicts), 1),
        round(statistics.median(v.seconds for v in verdicts), 1),
        round(statistics.fmean(v.seconds for v in verdicts), 1),
    )


def _broken_down(episodes: list[Episode], label: Callable[[World], str]) -> dict[str, Measures]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[label(episode.world)].append(episode)
    return {name: _measure(group) for name, group in sorted(groups.items())}


def results(episodes: Iterable[Episode]) -> list[Result]:
    groups = defaultdict(list)
    for episode in episodes:
        groups["keys" if episode.world.keys_everywhere else "own", episode.policy].append(episode)
    return [
        Result(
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
