"""The terms by which a contract reads a service's answers. They are the same in Python, in [mcp] and in [hosts]."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Filled = Annotated[str, Meta(min_length=1)]
Pause = Annotated[float, Meta(ge=0, le=1e9)]
ErrorMeaning = Literal["not-happened", "try-later", "unknown", "already-done"]
Scalar = str | int | float | bool


def listed(value: Any) -> tuple[Any, ...]:
    """A term that takes several values also takes one alone."""
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


class Typed(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """People type these, and a term that was passed over would promise something else."""


class Sign(Typed, frozen=True, kw_only=True):
    """How to know an answer. All that is stated must hold."""

    status: int | str | tuple[int | str, ...] | None = None
    field: Filled | None = None
    """A path such as `error.code`. Without `equals`, it must be there and not be empty or false."""
    equals: Scalar | tuple[Scalar, ...] | None = None
    text: Filled | None = None

    def __post_init__(self) -> None:
        if not (listed(self.status) or self.field or (self.text or "").strip()):
            raise ValueError("this would fit every answer. Give status, field or text")
        if self.equals is not None and self.field is None:
            raise ValueError("equals needs the field to compare")
        for status in listed(self.status):
            if not re.fullmatch(r"[1-5](\d\d|xx)", str(status), re.I):
                raise ValueError(
                    f'{status!r} is no status. Write 429 or "4xx", or use field and equals for other codes'
                )


class ErrorRule(Sign, frozen=True, kw_only=True):
    means: ErrorMeaning
    retry_after: Pause | Filled | None = None
    """Seconds to pause, or the field that has them."""


class Matching(Typed, frozen=True, kw_only=True):
    """How to tell an operation's receipts among the entries that a lookup lists."""

    match: dict[str, Any] | tuple[Filled, ...] | Filled | None = None
    id: Filled | None = None
    time: Filled | None = None
    clock_skew: Pause = 60.0
    """How far the service's clock may be from ours."""
