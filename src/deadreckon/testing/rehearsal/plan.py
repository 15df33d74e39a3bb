"""A plan: what to call, how to see what that left, and what is expected."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from deadreckon.config.files import as_struct, as_table, read_toml
from deadreckon.errors import UsageError
from deadreckon.schemas import limits
from deadreckon.schemas.values import problem_with

VERSION = 1
MARK = "{mark}"

Window = Literal["before_claim", "after_claim", "after_effect", "after_result"]
Recovery = Literal["once", "asks"]
WINDOWS: tuple[Window, ...] = get_args(Window)
Pause = Annotated[float, Meta(ge=0, le=limits.REHEARSAL_WAIT_SECONDS)]
Bound = Annotated[float, Meta(gt=0, le=limits.REHEARSAL_WAIT_SECONDS)]

_PLACEHOLDER = re.compile(r"\{(mark|workspace|scratch|env\.\w+)\}")
_PLACES = "{scratch} goes in [environment]; {mark} and {workspace} go in args and inspect."
_EXAMPLE = "See a whole plan: deadreckon rehearse --init DIR"
_SECONDS = f"a number of seconds above 0, up to {limits.REHEARSAL_WAIT_SECONDS}"
_FORMS = {
    "reset": '"gone" or "remains"',
    "key": '"honoured" or "ignored"',
    "lookup_within": f'"declared", or {_SECONDS}',
    "crash": f'"once", or a table that gives "once" or "asks" for any of {", ".join(WINDOWS)}',
    "revoked_within": _SECONDS,
}


class Expect(Struct, frozen=True, omit_defaults=True):
    reset: Literal["gone", "remains"] | None = None
    key: Literal["honoured", "ignored"] | None = None
    lookup_within: Bound | Literal["declared"] | None = None
    crash: Literal["once"] | Annotated[dict[Window, Recovery], Meta(min_length=1)] | None = None
    revoked_within: Bound | None = None

    @property
    def recoveries(self) -> dict[Window, Recovery]:
        return dict.fromkeys(WINDOWS, "once") if self.crash == "once" else self.crash or {}


class Inspect(Struct, frozen=True, omit_defaults=True):
    file: str | None = None
    command: Annotated[list[str], Meta(min_length=1)] | None = None
    function: str | None = None
    after: Pause = 0.0


class Action(Struct, frozen=True, omit_defaults=True):
    expect: Expect
    tool: str
    args: dict[str, Any]
    inspect: Inspect
    resend_after: Pause = 0.0
    lookup_samples: Annotated[int, Meta(ge=1, le=100)] = 3


class Plan(Struct, frozen=True, omit_defaults=True):
    version: int
    actions: Annotated[dict[str, Action], Meta(min_length=1, max_length=limits.REHEARSAL_ACTIONS)]
    tools: tuple[str, ...] = ()
    prepare: str | None = None
    environment: dict[Annotated[str, Meta(pattern=r"^\w+$")], str | int | float] = {}


def fill(value: Any, **places: object) -> Any:
    """The value with its placeholders replaced. Other braces stay as they are."""

    def one(match: re.Match[str]) -> str:
        name = match[1].removeprefix("env.")
        if name == match[1]:
            if name not in places:
                raise UsageError(f"{match[0]} has no value here. {_PLACES}")
            return str(places[name])
        if name not in os.environ:
            raise UsageError(f"the plan uses {match[0]}, and {name} is not set. Export it, or add it to [environment].")
        return os.environ[name]

    if isinstance(value, dict):
        return {key: fill(item, **places) for key, item in value.items()}
    if isinstance(value, list):
        return [fill(item, **places) for item in value]
    return _PLACEHOLDER.sub(one, value) if isinstance(value, str) else value


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.lower().replace("-", "_"): _spelled(item) for key, item in value.items()}
    return value.strip().lower().replace("honored", "honoured") if isinstance(value, str) else value


def _expect(value: object, where: str) -> Expect:
    table = _spelled(as_table(value, Expect, where))
    if not table:
        raise UsageError(f"{where} is empty. State at least one of: {', '.join(_FORMS)}.")
    for name, stated in table.items():
        try:
            msgspec.convert({name: stated}, Expect, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{where}.{name} = {stated!r} is not valid. Write {_FORMS[name]}.") from error
    return as_struct(table, Expect, where)


def _action(value: object, where: str) -> Action:
    table = as_table(value, Action, where)
    table["expect"] = _expect(table.get("expect", {}), f"{where} expect")
    table["inspect"] = as_table(table.get("inspect", {}), Inspect, f"{where} inspect")
    action = as_struct(table, Action, where, _EXAMPLE)
    if sum(way is not None for way in (action.inspect.file, action.inspect.command, action.inspect.function)) != 1:
        raise UsageError(f"{where}: give exactly one of inspect.file, inspect.command and inspect.function")
    if problem := problem_with(action.args):
        raise UsageError(f"{where}: its args cannot be sent: {problem}")
    args = msgspec.to_builtins(action.args)  # TOML's dates, as a model would send them
    if MARK not in str(list(args.values())):
        raise UsageError(f"{where}: put {MARK} in its args, so that what one call left can be told from another's")
    return msgspec.structs.replace(action, args=args)


def read(path: Path) -> Plan:
    written = read_toml(path)
    if (version := next((v for name, v in written.items() if name.lower() == "version"), None)) not in (1, "1"):
        found = "has no version" if version is None else f"is of version {version!r}"
        raise UsageError(f"{path} {found}. This release reads plans that begin with: version = {VERSION}")
    table = as_table(written, Plan, str(path))
    if not isinstance(actions := table.get("actions"), dict) or not actions:
        raise UsageError(f"{path} names no action. Give each a table of its own: [actions.NAME]")
    table["actions"] = {name: _action(each, f"{path} [actions.{name}]") for name, each in actions.items()}
    plan = as_struct(table, Plan, str(path), _EXAMPLE)
    for name, value in plan.environment.items():
        if name.startswith("DEADRECKON_") or "\0" in str(value):
            raise UsageError(f"{path} [environment] cannot set {name}: DEADRECKON_ settings and NUL are not allowed")
    return plan
