"""Reads how a tool ended by its contract's `errors` and `error_if`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from deadreckon.errors import describe
from deadreckon.projections.decide import error_meanings
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.decide.error_meanings import Reply
from deadreckon.projections.decide.placeholders import first_at
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.values import Payload, shorten
from deadreckon.tools.definition import ErrorReply


def _attribute(holders: tuple[object, ...], *names: str) -> Any:
    found = (getattr(holder, name, None) for holder in holders for name in names)
    return next((each for each in found if isinstance(each, int | str)), None)


def _of_exception(error: BaseException) -> Reply:
    """As HTTP clients and services' own libraries carry an answer."""
    response = getattr(error, "response", None)
    data = {name: each for name, each in vars(error).items() if isinstance(each, int | float | str | dict)}
    text, pause = describe(error), None
    for body in (response, getattr(error, "body", None), *error.args[:1]):
        data |= body if isinstance(body, dict) else {}
    with suppress(Exception):
        pause = (error if response is None else response).headers.get("retry-after")  # type: ignore[union-attr]
    with suppress(Exception):
        text += f" {response.text}"  # type: ignore[union-attr]
        data |= response.json()  # type: ignore[union-attr]
    status = _attribute((response, error), "status_code", "status", "http_status", "code")
    return Reply(text, data, status or first_at(data, "ResponseMetadata.HTTPStatusCode"), pause)


def _was_sent_on(error: BaseException) -> bool:
    """After a redirect such as 303, the error is that of a read that followed the write."""
    earlier = getattr(getattr(error, "response", error), "history", None)
    return isinstance(earlier, list | tuple) and any(
        _attribute((each,), "status_code", "status") in (301, 302, 303) for each in earlier
    )


def interpreted(contract: Contract | None, outcome: Outcome) -> Outcome:
    if contract is None or not (contract.errors or contract.error_if):
        return outcome
    if isinstance(outcome.raised, ErrorReply):
        reply = outcome.raised.reply
    elif outcome.raised is not None and not _was_sent_on(outcome.raised):
        reply = _of_exception(outcome.raised)
    elif outcome.kind == "receipt" and contract.error_if is not None and not isinstance(outcome.value, bytes):
        reply = error_meanings.of_value(outcome.value)
        if not error_meanings.shows(contract.error_if, reply):
            return outcome
        outcome = Outcome("error", shorten(Payload(outcome.value).text))
    else:
        return outcome
    meant = error_meanings.outcome_of(contract.errors, reply)
    return outcome if meant is None else replace(meant, over=outcome.over)
