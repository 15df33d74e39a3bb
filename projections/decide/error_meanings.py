"""What a contract's `errors` and `error_if` make of a service's answer."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.decide.placeholders import comparable, first_at
from deadreckon.schemas.answers import ErrorRule, Sign, listed
from deadreckon.schemas.values import Payload, shorten

# A timeout, or a conflict with a request that is still in flight, may end in an effect.
DOUBTFUL_STATUSES = (408, 409, 499)
_PLACES = ("", "error.", "data.", "response.")
_STATUS_FIELDS = [place + name for place in _PLACES for name in ("status", "status_code", "statusCode", "code")]
_PAUSE_FIELDS = [place + name for place in _PLACES for name in ("retry_after", "retry_after_seconds", "retryAfter")]
# Only these may come before a status. Further on, a message may repeat what the caller had sent.
_OPENING = (
    r"(?:Error executing tool \S+ |\w+ API\b|(?:\w*(?:error|exception)|request|failed|with|http(?:/[\d.]+)?|status|"
    r"code|client|server|response|returned|unexpected|upstream)(?![a-z])|[\s:='\"_\[(-])*+"
)
# Not a count or a time, as in "400 rows" or "400 ms".
_STATUS_FIRST = re.compile(_OPENING + r"([45]\d\d)\b(?![.,]\d| ?\w*s\b)", re.I)
_STATUS_ANYWHERE = re.compile(r"\b(?:HTTP|status|code)[ :=]+([45]\d\d)\b", re.I)
_JSON_FIRST = re.compile(_OPENING + r"(?:\d{3}[A-Za-z ]{0,32}[\s:-]*)?(\{.*)", re.I | re.S)


class Reply(NamedTuple):
    """What a service answered, in whatever form it came."""

    text: str
    data: Any = None
    status: int | None = None
    retry_after: float | str | None = None


def parsed(text: str) -> Any:
    """As JSON, if it is an object or a list."""
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        if isinstance(value := msgspec.json.decode(text), dict | list):
            return value
    return text


def data_in(text: str) -> Any:
    """An error's JSON, which servers often put a few words before."""
    return parsed(found[1] if (found := _JSON_FIRST.match(text)) else text)


def of_value(value: Any) -> Reply:
    return Reply(Payload(value).text, parsed(value) if isinstance(value, str) else value)


def status_of(reply: Reply) -> int | None:
    for given in (reply.status, *(first_at(reply.data, path) for path in _STATUS_FIELDS)):
        if re.fullmatch(r"[1-5]\d\d", str(given), re.ASCII):
            return int(str(given))
    first = _STATUS_FIRST.match(reply.text)
    return int(first[1]) if first and {first[1]}.issuperset(_STATUS_ANYWHERE.findall(reply.text)) else None


def _covers(stated: int | str, status: int | None, sign: Sign) -> bool:
    if str(stated).isdecimal() or status is None:
        return str(stated) == str(status)
    says_outcome = isinstance(sign, ErrorRule) and sign.means != "unknown"
    return str(stated)[0] == str(status)[0] and not (says_outcome and status in DOUBTFUL_STATUSES)


def shows(sign: Sign, reply: Reply) -> bool:
    if sign.status is not None and not any(_covers(each, status_of(reply), sign) for each in listed(sign.status)):
        return False
    if sign.text is not None and " ".join(sign.text.casefold().split()) not in " ".join(reply.text.casefold().split()):
        return False
    if sign.field is None:
        return True
    value = first_at(reply.data, sign.field)
    if sign.equals is None or value is None:
        return bool(value)
    return comparable(value) in map(comparable, listed(sign.equals))


def _pause(rule: ErrorRule, reply: Reply) -> float | None:
    stated = first_at(reply.data, rule.retry_after) if isinstance(rule.retry_after, str) else None
    otherwise = None if isinstance(rule.retry_after, str) else rule.retry_after
    for each in (stated, reply.retry_after, first_at(reply.data, *_PAUSE_FIELDS), otherwise):
        with suppress(TypeError, ValueError, OverflowError):
            if each is not None and math.isfinite(float(each)):
                return max(0.0, float(each))
    return None


def outcome_of(rules: Iterable[ErrorRule], reply: Reply) -> Outcome | None:
    """By the first rule that fits this error. None if none does."""
    if (rule := next((each for each in rules if shows(each, reply)), None)) is None:
        return None
    reason = shorten(reply.text) or "no reason given"
    match rule.means:
        case "not-happened":
            return Outcome("refusal", reason)
        case "try-later":
            return Outcome("refusal", reason, _pause(rule, reply) or 0.0)
        case "already-done":
            return Outcome("error", reason, already_done=True)
        case "unknown":
            return Outcome("error", reason, _pause(rule, reply))
