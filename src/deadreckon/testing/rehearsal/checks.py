"""Which checks a plan asks for, in the order that they run, and what each will do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from deadreckon.errors import UsageError
from deadreckon.testing.rehearsal import recovery_checks, service_checks
from deadreckon.testing.rehearsal.evidence import CheckResult
from deadreckon.testing.rehearsal.home import CRASH_WINDOWS, RehearsalHome
from deadreckon.testing.rehearsal.places import Place


@dataclass(frozen=True)
class Check:
    results: list[CheckResult]
    perform: Callable[[RehearsalHome], None]


def _alone(perform: Callable[[RehearsalHome, Place, CheckResult], None], place: Place, result: CheckResult) -> Check:
    return Check([result], lambda home: perform(home, place, result))


def _harmless_checks(place: Place) -> Iterator[Check]:
    action, expect = place.action, place.action.expect
    if expect.key:
        does = f"call {action.tool} twice with one key"
        yield _alone(service_checks.key, place, CheckResult("key", place.name, does, expect.key))
    if expect.lookup_within:
        does = f"make {action.lookup_samples} calls of {action.tool}, and look each up until it shows"
        expected = f"found within {place.lookup_bound:g} s"
        yield _alone(service_checks.lookup, place, CheckResult("lookup", place.name, does, expected))
    for window, recovery in expect.recoveries.items():
        does = f"call {action.tool}, kill -9 the worker {CRASH_WINDOWS[window].when}, and resume"
        result = CheckResult("crash", place.name, does, recovery, window)
        yield _alone(partial(recovery_checks.crash, window=window), place, result)


def _revocations(places: list[Place]) -> Iterator[Check]:
    for place in places:
        if bound := place.action.expect.revoked_within:
            most = len(service_checks.schedule(bound))
            does = f"call {place.action.tool}, stop --all, REVOKE ITS ACCESS, and call until refused ({most} at most)"
            result = CheckResult("revoke", place.name, does, f"refused within {bound:g} s")
            yield _alone(service_checks.revoke, place, result)


def selected(places: list[Place], only: Sequence[str]) -> list[Check]:
    """`only` holds checks, actions, or CHECK:ACTION. Revocations go last, since the rest needs the access."""
    resets = [
        (place, CheckResult("reset", place.name, f"call {place.action.tool}, and rewind the task", expected))
        for place in places
        if (expected := place.action.expect.reset)
    ]
    others = [*(check for place in places for check in _harmless_checks(place)), *_revocations(places)]
    every = [result for _, result in resets] + [check.results[0] for check in others]
    asked = {name.strip().lower() for names in only for name in names.split(",")}
    if unknown := asked.difference(*map(_names, every)):
        offered = ", ".join(dict.fromkeys(f"{result.check}:{result.action}" for result in every))
        raise UsageError(f"--only {min(unknown)!r} matches nothing. Name a check, an action, or both: {offered}")

    def wanted(result: CheckResult) -> bool:
        return not asked or bool(asked & _names(result))

    resets = [(place, result) for place, result in resets if wanted(result)]
    reset = Check([result for _, result in resets], partial(recovery_checks.reset, cases=resets))
    return [check for check in (reset, *others) if any(map(wanted, check.results))]


def _names(result: CheckResult) -> set[str]:
    return {result.check, result.action.lower(), f"{result.check}:{result.action.lower()}"}
