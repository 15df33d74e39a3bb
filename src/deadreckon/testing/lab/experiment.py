"""Every policy in every world, and the sums of their scores."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from deadreckon.testing.lab import baselines, python_policy
from deadreckon.testing.lab.judge import Score
from deadreckon.testing.lab.worlds import World

PROXY = "deadreckon-proxy"


def _play_proxy(world: World) -> Score:
    from deadreckon.testing.lab import proxy_policy

    return proxy_policy.play(world)


_OURS: dict[str, Callable[[World], Score]] = {
    **{name: partial(python_policy.play, variant) for name, variant in python_policy.POLICIES.items()},
    PROXY: _play_proxy,
}
POLICIES: dict[str, Callable[[World], Score]] = {
    **{name: partial(baselines.play, policy) for name, policy in baselines.POLICIES.items()},
    **{name: _OURS[name] for name in ("deadreckon", PROXY, *_OURS)},
}
# With keys everywhere these have nothing to add to the first.
_OWN_CONTRACTS_ONLY = _OURS.keys() - {"deadreckon"}
HEADER = (
    *("EPISODES", "SUCCESS", "UNAIDED", "ONCE", "DUPLICATES", "RESENT", "FALSE", "EVIDENT", "WITHDRAWN", "QUESTIONS"),
    *("REPORTED", "READABLE", "ASKED", "CALLS", "MEDIAN S", "MEAN S"),
)
LEGEND = """\
The agents and the person are scripted. SUCCESS: each effect stands once at the end. UNAIDED: the same, with no person.
ONCE: it never had a duplicate. RESENT: duplicates that the network did not make. REPORTED: duplicates put to a person.
FALSE: false claims of success. EVIDENT: those that a read could refute. WITHDRAWN: claims that a last check took back.
READABLE: episodes that a read can settle. ASKED: those of them with a question. CALLS: the mean."""
CONTRACTS = {"own": "With each service's own contract", "keys": "With keys everywhere"}


class Episode(NamedTuple):
    policy: str
    world: World
    score: Score
    unaided: Score
    """In the same world with no person."""


@dataclass(frozen=True)
class Measures:
    episodes: int
    successes: int
    unaided_successes: int
    exactly_once: int
    duplicates: int
    resent_duplicates: int
    false_claims: int
    evident_false_claims: int
    withdrawn_claims: int
    questions: int
    reported_duplicates: int
    readable_episodes: int
    """Those that a read can settle."""
    readable_episodes_asked: int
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


def play(policy: str, world: World) -> Episode:
    score = POLICIES[policy](world)
    has_had_help = score.questions or score.reported_duplicates
    return Episode(policy, world, score, POLICIES[policy](replace(world, has_person=False)) if has_had_help else score)


def run(worlds: Iterable[World], policies: Sequence[str]) -> Iterator[Episode]:
    for world in worlds:
        keyed = replace(world, keys_everywhere=True)
        for policy in policies:
            yield (episode := play(policy, world))
            if policy not in _OWN_CONTRACTS_ONLY:
                yield episode._replace(world=keyed) if world.keys else play(policy, keyed)


def _measure(episodes: list[Episode]) -> Measures:
    scores = [episode.score for episode in episodes]
    readable = [episode.score for episode in episodes if episode.world.a_read_can_settle]
    return Measures(
        episodes=len(scores),
        successes=sum(v.success for v in scores),
        unaided_successes=sum(episode.unaided.success for episode in episodes),
        exactly_once=sum(v.exactly_once for v in scores),
        duplicates=sum(v.duplicates for v in scores),
        resent_duplicates=sum(v.resent_duplicates for v in scores),
        false_claims=sum(v.false_claim for v in scores),
        evident_false_claims=sum(v.evident_false_claim for v in scores),
        withdrawn_claims=sum(v.withdrew_claim for v in scores),
        questions=sum(v.questions for v in scores),
        reported_duplicates=sum(v.reported_duplicates for v in scores),
        readable_episodes=len(readable),
        readable_episodes_asked=sum(v.questions > 0 for v in readable),
        mean_calls=round(statistics.fmean(v.calls for v in scores), 1),
        median_seconds=round(statistics.median(v.seconds for v in scores), 1),
        mean_seconds=round(statistics.fmean(v.seconds for v in scores), 1),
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
