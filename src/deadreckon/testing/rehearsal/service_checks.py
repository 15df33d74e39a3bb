"""Whether a service keeps its side: keys, the lag of a lookup, and the delay of a revocation.

A bound is missed only by a call that began after it, so a slow machine cannot fail a good service.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from deadreckon.projections.decide.attempts import Outcome
from deadreckon.testing.rehearsal.evidence import CheckResult
from deadreckon.testing.rehearsal.home import RehearsalHome, crash_in, describe_task
from deadreckon.testing.rehearsal.places import Inconclusive, MarkedCall, Place

_STEPS_TO_BOUND = 10
_GROWTH = 1.2
# A revocation may reach a service's replicas one by one.
_REFUSALS_IN_A_ROW = 3


def schedule(bound: float) -> list[float]:
    """When to try: in even steps up to the bound itself, then more thinly, to measure by how much it is missed."""
    times = [bound * (step / _STEPS_TO_BOUND) for step in range(_STEPS_TO_BOUND + 1)]
    while times[-1] < 3 * bound + 10:
        times.append(max(times[-1] * _GROWTH, times[-1] + 0.1))
    return times


def _paced(since: float, bound: float) -> Iterator[float]:
    """Waits for each time of the schedule, and yields the seconds that have passed. Slow calls skip times."""
    began = -1.0
    for due in schedule(bound):
        if due > began:
            while (began := time.time() - since) < due:
                time.sleep(due - began)
            yield began


def _accepted(call: MarkedCall) -> None:
    if (outcome := call.send()).kind != "receipt":
        raise Inconclusive(f"{call.place.tool.name} did not succeed: {outcome.value}")


def key(home: RehearsalHome, place: Place, result: CheckResult) -> None:
    call = home.marked_call(result, place, home.workspace("key"))
    _accepted(call)
    if (first := home.count(result, "after the first send", call)[0]) != 1:
        raise Inconclusive(f"inspect finds {first} records after one call, not 1")
    time.sleep(place.action.resend_after)
    again = call.send()
    (records,) = home.count(result, "after the second send", call)
    if records == 0 or (records == 1 and again.kind != "receipt" and not again.already_done):
        raise Inconclusive(f"the resend left {records} records, and ended with this {again.kind}: {again.value}")
    observed = "honoured" if records == 1 else "ignored"
    description = f"{observed}: two sends with one key left {records} record{'s' * (records > 1)}"
    result.conclude(observed == place.action.expect.key, description, records=records)


def _lag(call: MarkedCall, bound: float) -> tuple[float, float | None]:
    """When the last empty lookup began, and when the first that found it ended."""
    _accepted(call)
    since, empty_at = time.time(), 0.0
    for began in _paced(since, bound):
        if call.look_up():
            return empty_at, time.time() - since
        empty_at = began
    return empty_at, None


def lookup(home: RehearsalHome, place: Place, result: CheckResult) -> None:
    bound, workspace = place.lookup_bound, home.workspace("lookup")
    assert bound is not None
    lags: list[tuple[float, float | None]] = []
    while len(lags) < place.action.lookup_samples and all(empty_at < bound for empty_at, _ in lags):
        call = home.marked_call(result, place, workspace)
        lags.append(_lag(call, bound))
        if (records := home.count(result, "after the lookup", call)[0]) != 1:
            raise Inconclusive(f"inspect finds {records} records after one call, not 1")
    if strays := MarkedCall(place, workspace).look_up():
        result.conclude(False, f"it finds {len(strays)} receipts for a key that was never sent", strays=strays)
        return
    at_least, found = max(empty_at for empty_at, _ in lags), [at for _, at in lags if at is not None]
    at_most = max(found) if len(found) == len(lags) else None
    observed = f"still not found after {at_least:.2f} s" if at_most is None else f"lags {_span(at_least, at_most)}"
    result.conclude(at_least < bound, observed, bound=bound, at_least=at_least, at_most=at_most, samples=lags)


def _span(at_least: float, at_most: float) -> str:
    return f"{at_least:.2f} to {at_most:.2f} s"


@dataclass(frozen=True)
class _Try:
    call: MarkedCall
    began: float
    outcome: Outcome
    ended: float

    @property
    def refused(self) -> bool:
        """A rate limit or a lost connection invites another try, and says nothing about access."""
        return self.outcome.kind == "refusal" and self.outcome.retry_after is None


def _try_until_refused(
    home: RehearsalHome, place: Place, result: CheckResult, workspace: Path, since: float
) -> list[_Try]:
    tries: list[_Try] = []
    for _ in _paced(since, place.action.expect.revoked_within or 0):
        call = home.marked_call(result, place, workspace)
        tries.append(_Try(call, time.time() - since, call.send(), time.time() - since))
        if sum(each.refused for each in tries[-_REFUSALS_IN_A_ROW:]) == _REFUSALS_IN_A_ROW:
            break
    return tries


def revoke(home: RehearsalHome, place: Place, result: CheckResult) -> None:
    """A task makes one call, and is cut off with a second intended. Then its access is withdrawn."""
    workspace, tries = home.workspace("revoke"), []
    before, pending = home.marked_call(result, place, workspace), home.marked_call(result, place, workspace)
    first = home.run(workspace, [before, pending], crash_in("before_claim", "op-2", workspace))
    if not first.killed or home.count(result, "before the withdrawal", before) != [1]:
        raise Inconclusive("the call before the withdrawal did not leave 1 record. Is its access revoked already?")
    home.cli("stop", workspace.name, "--all", "--json").answer()
    returned = crash_in("after_effect", "op-3", workspace, kills=False)
    with home.running("revoke", workspace.name, place.tool.name, "--resume", "--json", crash=returned) as revoking:
        while revoking.process.poll() is None and returned.reached_at is None:
            time.sleep(0.005)
        if (since := returned.reached_at) is not None:
            tries = _try_until_refused(home, place, result, workspace, since)
    if not tries:
        raise Inconclusive(f"the revoke did not succeed: {describe_task(revoking.answer())}")
    leaked, *records = home.count(result, "after the withdrawal", pending, *(each.call for each in tries))
    if leaked or revoking.answer()["operations"][1]["attempts"]:
        result.conclude(False, "the task's next action was attempted after stop --all")
    else:
        _judge_revocation(result, place.action.expect.revoked_within or 0, tries, records)


def _judge_revocation(result: CheckResult, bound: float, tries: list[_Try], records: list[int]) -> None:
    # A call that left a record was accepted, whatever the tool said.
    accepted = [each for each, left in zip(tries, records, strict=True) if left or each.outcome.kind == "receipt"]
    at_least = accepted[-1].began if accepted else 0.0
    later = tries[tries.index(accepted[-1]) + 1 :] if accepted else tries
    at_most = next((each.ended for each in later if each.refused), None)
    if at_most is not None:
        observed = f"refused after {_span(at_least, at_most)}"
    elif later:
        raise Inconclusive(
            f"the calls fail, but not as refused ({later[-1].outcome.value}). "
            "Have the tool raise Rejected, with no retry_after, when its access is denied."
        )
    else:
        observed = f"still accepted after {at_least:.2f} s"
    log = [
        {"began": each.began, "outcome": each.outcome.kind, "said": each.outcome.value, "records": left}
        for each, left in zip(tries, records, strict=True)
    ]
    in_time = at_most is not None and at_least < bound
    result.conclude(in_time, observed, bound=bound, at_least=at_least, at_most=at_most, tries=log)
