"""What every adapter needs in order to put a framework's tools on the ledger. No framework is imported here."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from deadreckon.client.program.blocking_task import BlockingTask
from deadreckon.client.program.checks import checked_tool
from deadreckon.client.program.task import Task
from deadreckon.errors import CallFailed, OutcomeUnknown, Refused, UsageError
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Payload, problem_with, shorten
from deadreckon.tools.defaults import Default, added, left_out, restated
from deadreckon.tools.definition import TOOL_NAME, Call, InvalidArguments, Rejected, Tool
from deadreckon.tools.dynamic import DynamicTool

Contracts = Mapping[str, Tool[..., Any] | Mapping[str, Any]]
"""By the name that the model calls: a `@tool` whose contract, lookup and undo to borrow, or the options of `@tool`."""

_current: ContextVar[Call] = ContextVar("current_call")
UNFIT = "the defaults of its first attempt no longer fit the tool"
VERSION = 1
"""The format of what the adapters record in a task."""


def checked_version(name: str, record: dict[str, Any]) -> dict[str, Any]:
    if record["version"] != VERSION:
        raise Refused(f"{name!r} has format {record['version']}, and this release reads {VERSION}. Upgrade deadreckon.")
    return record


class FrameworkTool(DynamicTool):
    """Its defaults are known from the framework's validation: a schema lacks those that a factory makes."""

    validated: Any = None
    """This call's arguments as the framework made them: a model, or a dict by parameter."""

    def _left_out(self, stated: dict[str, Any], validated: Any) -> list[Default]:
        if not isinstance(validated, dict):
            return list(left_out(stated, validated, []))
        found = [each for each in super().defaults(stated, stated) if each[0][0] not in validated]
        known = {name: validated[name] for name in self._schema["properties"] if name in validated}
        return found + added(stated, known)

    def defaults(self, stated: dict[str, Any], received: dict[str, Any]) -> list[Default]:
        return self._left_out(stated, {} if self.validated is None else self.validated)

    def pinned(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A framework that has a model of the arguments builds it anew for each attempt. These give it the same."""
        if not hasattr(self.validated, "model_validate"):
            return arguments
        try:
            now = self._left_out(arguments, self.validated.model_validate(arguments))
        except ValueError as error:
            raise Rejected(f"{UNFIT}: {error}") from error
        then, batch = self.defaults(arguments, arguments), self._contract.batch
        if batch and len(getattr(self.validated, batch, None) or ()) != len(arguments.get(batch) or ()):
            then = [each for each in then if each[0][0] != batch]  # only some items go, and their places have shifted
        pinned: dict[str, Any] = restated(arguments, then, now)[0]
        return pinned


def current_call() -> Call:
    """The `Call` of the framework's tool that is running: its key, attempt and workspace."""
    try:
        return _current.get()
    except LookupError:
        raise UsageError("current_call() works only inside a tool that runs through an adapter") from None


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around an adapter's imports of its framework."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this adapter needs {error.name}. Install it with: pip install 'deadreckon[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error


def taking_turn(task: Task | BlockingTask) -> AbstractContextManager[None]:
    """Meanwhile a program is not unloaded, and a worker that drains waits."""
    return task._running.branches.in_turn()


def ledger_name(name: str) -> str:
    """A tool's name in the ledger. One that has to be changed gets a digest, so that two never become one."""
    if TOOL_NAME.fullmatch(name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:55]}-{digest(ascii(name).encode())[:8]}"


def tool_for(
    name: str,
    function: Callable[[dict[str, Any]], Any],
    contracts: Contracts | None = None,
    schema: Mapping[str, Any] | None = None,
    validated: object = None,
) -> FrameworkTool:
    """A framework's tool as ours. `function(arguments)` is sync or async, and must let the tool's exceptions out.

    It must pass on all of `arguments`: they hold each default that has changed since the first attempt.
    """

    def run(call: Call, arguments: dict[str, Any]) -> Any:
        _current.set(call)  # each attempt has a context of its own
        return function(made.pinned(arguments))

    match given := (contracts or {}).get(name, {}):
        case Tool():
            made = FrameworkTool(ledger_name(name), run, like=checked_tool(given), parameters=dict(schema or {}))
        case Mapping():
            made = FrameworkTool(ledger_name(name), run, parameters=dict(schema or {}), **given)
        case _:
            raise UsageError(
                f'the contract of {name} must be a @deadreckon.tool, or its options, as in {{"key_ttl": 3600}}'
            )
    made.validated = validated
    return made


def schema_for(tool: Tool[..., Any], schema: Mapping[str, Any], *, strict: bool = False) -> dict[str, Any]:
    """The schema, with `repeat_of` if the repeat guard watches this tool. A strict one has no optional properties."""
    repeat, properties = tool.definition.parameters["properties"].get(REPEAT_ARGUMENT), schema.get("properties", {})
    if REPEAT_ARGUMENT in properties:
        raise UsageError(f"{tool.name}: the parameter name {REPEAT_ARGUMENT} is reserved. Rename it.")
    if repeat is None:
        return dict(schema)
    if not strict:
        return {**schema, "properties": properties | {REPEAT_ARGUMENT: repeat}}
    nullable = {"type": ["string", "null"], "description": repeat["description"].replace("Leave this out", "Pass null")}
    required = [*schema.get("required", ()), REPEAT_ARGUMENT]
    return {**schema, "properties": properties | {REPEAT_ARGUMENT: nullable}, "required": required}


def split_repeat(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The tool's own arguments, and the operation that the model means to repeat."""
    own = dict(arguments)
    return own, shorten(str(own.pop(REPEAT_ARGUMENT, None) or ""), 64) or None


def validated(tool: Tool[..., Any], arguments: dict[str, Any]) -> bytes:
    """The canonical form of what a model sent. It comes again in every run, so it must never end the program."""
    if problem := problem_with(arguments):
        raise InvalidArguments(problem)
    return tool.validate(arguments)[1]


@dataclass
class CallResult:
    """What a model may be told. Anything that needs a person is raised instead."""

    value: Any = None
    """The receipt if it is confirmed, and else the text for the model."""
    confirmed: bool = False
    failed: bool = False
    """It did not happen. With neither flag it is unknown, and must not be shown as an error."""

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else Payload(self.value).text


@contextmanager
def _as_call_result() -> Iterator[CallResult]:
    outcome = CallResult()
    try:
        yield outcome
        outcome.confirmed = True
    except InvalidArguments as error:
        outcome.value, outcome.failed = f"Not run: the arguments are not valid: {error}", True
    except CallFailed as error:
        outcome.value, outcome.failed = error.for_model, True
    except OutcomeUnknown as error:
        if error.for_model is None:
            raise
        outcome.value = error.for_model


async def perform(task: Task, name: str, tool: Tool[..., Any], arguments: Mapping[str, Any]) -> CallResult:
    """One call that a model chose, under the repeat guard. `arguments` may hold `repeat_of`."""
    own, repeat_of = split_repeat(arguments)
    with _as_call_result() as outcome:
        validated(tool, own)
        outcome.value = await task.perform(name, tool, own, guard_repeats=True, repeat_of=repeat_of)
    return outcome


def perform_blocking(task: BlockingTask, name: str, tool: Tool[..., Any], arguments: Mapping[str, Any]) -> CallResult:
    own, repeat_of = split_repeat(arguments)
    with _as_call_result() as outcome:
        validated(tool, own)
        outcome.value = task.perform(name, tool, own, guard_repeats=True, repeat_of=repeat_of)
    return outcome


HAS_ITS_OWN = "is a @deadreckon.tool, and has its own. State the terms in its decorator"


class Matching:
    """The names in `contracts=`, and the ledgered tools that have been found so far.

    A contract that binds no tool is an error, since the tool that it was meant for would run without it.
    """

    def __init__(self, contracts: Contracts | None, outer: "Matching | None" = None, remedy: str = "") -> None:
        self.contracts: Contracts = {**(outer.contracts if outer else {}), **(contracts or {})}
        self._own, self._remedy = set(contracts or ()), remedy
        self._found: set[str] = outer._found if outer else set()
        self.need_approval = {name for name in self.contracts if tool_for(name, dict, self.contracts).contract.approval}

    def found(self, *names: str) -> None:
        self._found.update(names)

    @property
    def unmatched(self) -> set[str]:
        return self.contracts.keys() - self._found

    def cannot_bind(self, name: str, why: str) -> None:
        if name in self.contracts:
            raise UsageError(f"contracts= names {name}, but that contract would be ignored: {name} {why}.")

    def before_call(self, name: str) -> None:
        if name not in self.contracts:
            self.check()

    def check(self, *, only_own: bool = False) -> None:
        if strays := self.unmatched & self._own if only_own else self.unmatched:
            raise UsageError(
                f"contracts= names {', '.join(sorted(strays))}, but there is no such tool on the ledger. "
                f"There is: {shorten(', '.join(sorted(self._found)), 600) or 'none'}. "
                f"Use the name that the model calls, or drop the contract.{self._remedy}"
            )
