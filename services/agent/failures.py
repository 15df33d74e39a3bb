"""What a server's error means: wait, compact, change the request, or give up."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from deadreckon.errors import ModelError
from deadreckon.schemas.values import shorten
from deadreckon.services.agent.model import BadRequest, Overflow, Transient

# Only these words count in a server error, which may also say that a request took too long.
_CONTEXT_FULL = re.compile(r"context[ _-]?(length|window|size|limit)|maximum context|(input|prompt) is too long", re.I)
_OVERFLOW = re.compile(
    rf"{_CONTEXT_FULL.pattern}|max_model_len|request_too_large|reduce the length"
    r"|too many (\w+ )?(tokens|images)|too much media|(model's|input|prompt) token limit|maximum (prompt|input) length"
    r"|\b(prompt|input|request|conversation|messages?)\b[^.]{0,60}(too (long|large|big)|exceed|longer than)",
    re.I,
)
_EMPTY_ACCOUNT = re.compile(
    r"insufficient[ _](quota|balance|credits?|funds)|credit balance|billing_(error|hard_limit|not_active)"
    r"|spend(ing)?[ _](limit|cap)|(specified|monthly) (\w+ )*usage limits?",
    re.I,
)
# Google words a limit by the minute in the same way, and says when to come back.
_QUOTA, _COME_BACK = re.compile(r"exceeded your current quota", re.I), re.compile(r"retry ?(in|delay)", re.I)
_PAST_THE_RATE_ALONE = re.compile(r"request too large for", re.I)
_NOT_SUPPORTED = re.compile(r"(not |un)supported", re.I)
# The status that an error in mid-stream would have had, by its type or code.
_STATUS_IN_STREAM = (
    (re.compile(r"authentication|permission|invalid_api_key"), 401),
    (re.compile(r"rate_limit"), 429),
    (re.compile(r"policy|content_filter|invalid_prompt|residency"), 451),
    (re.compile(r"invalid|not_found|image"), 400),
)


def _detail(body: object) -> dict[str, object]:
    while isinstance(body, list | dict):
        inner = body.get("error") if isinstance(body, dict) else next(iter(body), None)
        if isinstance(body, dict) and not isinstance(inner, dict):
            return body
        body = inner
    return {"message": body}


def _status_in_stream(detail: dict[str, object]) -> int:
    if isinstance(code := detail.get("code"), int) and code >= 400:
        return code
    labels = f"{detail.get('type')} {code}"
    return next((status for pattern, status in _STATUS_IN_STREAM if pattern.search(labels)), 500)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) * unit) < math.inf:
                return seconds
    with suppress(ValueError, TypeError):  # a date, which is by the server's clock
        then, now = (parsedate_to_datetime(headers.get(name, "")) for name in ("retry-after", "date"))
        return max(0.0, (then - now).total_seconds())
    return None


def from_response(status: int, body: object, headers: Mapping[str, str], key_variable: str) -> ModelError:
    """`status` is 200 for an error that came in the middle of a stream."""
    detail, whole = _detail(body), json.dumps(body, ensure_ascii=False, default=str)
    words = detail.get("message") or detail.get("error") or (whole if body else "nothing more")
    # A gateway passes the provider's words on beside its own.
    words = f"{words} {json.dumps(detail['metadata'])}" if detail.get("metadata") else words
    opening = "broke off with" if status == 200 else f"answered {status}"
    text = f"the model's server {opening}: {shorten(' '.join(str(words).split()), 1500)}"
    status, retry_after = _status_in_stream(detail) if status == 200 else status, _retry_after(headers)
    out_of_quota = _QUOTA.search(whole) and not (_COME_BACK.search(whole) or retry_after)
    if status == 402 or out_of_quota or _EMPTY_ACCOUNT.search(whole):
        return ModelError(text)
    if status in (401, 403):
        return ModelError(f"{text} (check {key_variable})")
    too_long = _OVERFLOW.search(whole) if status in (400, 422) else status == 500 and _CONTEXT_FULL.search(whole)
    if status == 413 or too_long or _PAST_THE_RATE_ALONE.search(whole):
        return Overflow(text)
    if status == 400 and "use /v1/responses" in whole.lower():
        return BadRequest(f"{text} (resume with --model openai-responses:NAME)")
    if status in (400, 404, 422) or (status == 500 and _NOT_SUPPORTED.search(whole)):
        return BadRequest(text)
    curable = status in (408, 409, 425, 429) or (status >= 500 and status not in (501, 505))
    return Transient(text, retry_after) if curable and headers.get("x-should-retry") != "false" else ModelError(text)
