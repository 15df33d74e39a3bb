"""A plan's action, bound to the user's code: calls its tool with no ledger, and reads the place's own record."""

import secrets
import subprocess
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import absolute, anchored_tools
from deadreckon.errors import DeadreckonError, UsageError
from deadreckon.projections.decide import listings, matching, receipts
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.state.operation import Attempt, Operation
from deadreckon.runtime.machine import RealMachine
from deadreckon.schemas import limits
from deadreckon.schemas.values import Payload, shorten
from deadreckon.services.executor.invocation import Invocation, invoke
from deadreckon.services.executor.loading import BUILT_IN, import_reference, load_tools
from deadreckon.services.executor.replies import interpreted
from deadreckon.storage.jsonable import as_text
from deadreckon.testing.rehearsal.plan import Action, Plan, fill
from deadreckon.tools.definition import Call, InvalidArguments, Signature, Tool

_INSPECT_SECONDS = 60.0
_MACHINE = RealMachine()


class Inconclusive(DeadreckonError):
    """A check could not be carried out. That fails it."""


def _invoke(function: Callable[[], Any], timeout: float) -> Outcome:
    async def call() -> Outcome:
        async with background_tasks() as stragglers:
            return await invoke(_MACHINE, Invocation(function), timeout, stragglers)

    return anyio.run(call)


def _listed(outcome: Outcome, what: str) -> list[Any]:
    if outcome.kind != "receipt":
        raise Inconclusive(f"{what} failed: {outcome.value}")
    if not isinstance(outcome.value, list):
        raise Inconclusive(f"{what} must return a list, and returned {shorten(repr(outcome.value), 200)}")
    return outcome.value


def load_function(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    function = getattr(import_reference(anchored_tools([source])[0], str(Path.cwd())), name, None) if source else None
    if not callable(function):
        raise UsageError(f"{reference!r} names no function. Write FILE.py:NAME or MODULE:NAME.")
    return function  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Place:
    name: str
    action: Action
    own_tool: Tool[..., Any] | None
    """None for a built-in tool."""
    inspector: Callable[..., Any] | None

    @property
    def tool(self) -> Tool[..., Any]:
        assert self.own_tool is not None
        return self.own_tool

    @property
    def lookup_bound(self) -> float | None:
        stated = self.action.expect.lookup_within
        return self.tool.contract.settle_within if stated == "declared" else stated

    def check(self) -> None:
        """Refuse an expectation that the tool cannot be tried for, or that belies its contract."""
        expect, tool = self.action.expect, self.action.tool
        direct = [name for name in ("key", "lookup_within", "revoked_within") if getattr(expect, name)]
        if direct and (self.own_tool is None or self.tool.contract.effect != "external"):
            raise UsageError(f"expect.{direct[0]} is for an external tool of your own, and {tool} is not one")
        if "{env." not in str(self.action):  # `prepare` may yet set those
            self.check_values()
        if self.own_tool is None:
            return
        contract = self.tool.contract
        if expect.key == "ignored" and contract.key_ttl is not None:
            raise UsageError(f"{tool} declares key_ttl, so a resend would act twice if keys are ignored. Drop key_ttl.")
        if contract.key_ttl is not None and self.action.resend_after >= contract.key_ttl:
            raise UsageError(f"resend_after must be less than the key_ttl of {tool}, {contract.key_ttl:g} s")
        if expect.lookup_within and not contract.lookup:
            raise UsageError(f"{tool} has no lookup. Add @{tool}.lookup, or drop expect.lookup_within.")
        if expect.lookup_within and not 0 < (self.lookup_bound or 0) <= limits.REHEARSAL_WAIT_SECONDS:
            most = limits.REHEARSAL_WAIT_SECONDS
            raise UsageError(f"{tool} declares no settle_within of up to {most} s. Give expect.lookup_within a number.")
        if contract.settle_within is not None and (self.lookup_bound or 0) > contract.settle_within:
            raise UsageError(
                f"expect.lookup_within is past the settle_within of {tool}, {contract.settle_within:g} s, after which "
                "an empty lookup is believed. Lower the one, or raise the other."
            )
        if expect.revoked_within and not self.tool.reach.revoke:
            raise UsageError(f"{tool} has no revoke. Add @{tool}.revoke, or drop expect.revoked_within.")

    def check_values(self) -> None:
        """Refuse placeholders that have no value, and arguments that do not fit."""
        call = MarkedCall(self, Path())
        call.filled([self.action.inspect.file, self.action.inspect.command])
        if self.own_tool is not None:
            self.arguments(call)

    def arguments(self, call: "MarkedCall") -> dict[str, Any]:
        try:
            return self.tool.validate(call.args)[0]
        except InvalidArguments as error:
            raise UsageError(f"the args of {self.name} do not fit {self.tool.name}: {error}") from error


class MarkedCall:
    """One intent, with a mark and a key of its own."""

    def __init__(self, place: Place, workspace: Path) -> None:
        self.place, self.mark = place, f"rehearsal-{secrets.token_hex(6)}"
        self._workspace, self._key, self._intended_at, self._sent = workspace, str(uuid.uuid4()), time.time(), 0
        self.args: dict[str, Any] = self.filled(place.action.args)
        self._sought: tuple[Operation, matching.Search] | None = None

    def filled(self, value: Any) -> Any:
        return fill(value, mark=self.mark, workspace=self._workspace)

    def _call(self, signature: Signature | None) -> Outcome:
        assert signature is not None
        call = Call(self._key, max(self._sent, 1), self._workspace, self.mark, "op-1", self._intended_at)
        contract = self.place.tool.contract
        return interpreted(contract, _invoke(signature.bind(call, self.place.arguments(self)), contract.timeout))

    def send(self) -> Outcome:
        self._look_before()
        self._sent += 1
        return self._call(self.place.tool.signature)

    def _listing(self) -> list[Any]:
        return _listed(self._call(self.place.tool.lookup_signature), "the lookup")

    def _look_before(self) -> None:
        """As the executor does, for a lookup by content."""
        if self._sought is None and (search := self.place.tool.search(self._key, self.place.arguments(self))):
            op = Operation("op-1", self._key, self.place.tool.name, Payload(self.args), "", self._intended_at)
            op.earlier = listings.earlier_listing(search, self._listing())
            op.attempts.append(Attempt(1, time.time(), 1, "", self.place.tool.contract))
            self._sought = op, search

    def look_up(self) -> list[Any]:
        self._look_before()
        if self._sought is None:
            return self._listing()
        found = receipts.sift(*self._sought, self._listing(), ())
        if found.doubt is not None:
            raise Inconclusive(f"the lookup cannot tell: {found.doubt}")
        return found.receipts if len(found.items) == len(self._sought[1].sought) else []

    def records(self) -> list[Any]:
        """What the place itself holds with this mark. The ledger has no part in it."""
        if self.place.inspector is not None:
            return _listed(_invoke(partial(self.place.inspector, self.mark), _INSPECT_SECONDS), "inspect.function")
        return [line for line in as_text(self._inspected()).splitlines() if self.mark in line]

    def _inspected(self) -> bytes:
        inspect = self.place.action.inspect
        try:
            if inspect.command is None:
                path = absolute(self.filled(inspect.file))
                return path.read_bytes() if path.exists() else b""
            done = subprocess.run(
                self.filled(inspect.command), stdin=subprocess.DEVNULL, capture_output=True, timeout=_INSPECT_SECONDS
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise Inconclusive(f"the inspection failed: {error}") from error
        if done.returncode:
            said = shorten(as_text(done.stderr).strip(), 500)
            raise Inconclusive(f"inspect.command ended with status {done.returncode}: {said}")
        return done.stdout


def bind(plan: Plan, path: Path) -> list[Place]:
    """Imports the plan's code, relative to the current directory, and calls none of it."""
    tools, places = load_tools(anchored_tools(plan.tools), str(Path.cwd())), []
    for name, action in plan.actions.items():
        try:
            if action.tool not in tools and action.tool not in BUILT_IN:
                known = ", ".join([*(n for n in tools if not tools[n].contract.starts_child), *sorted(BUILT_IN)])
                raise UsageError(f"there is no tool {action.tool!r}. There are: {known}.")
            if action.tool in tools and tools[action.tool].contract.starts_child:
                raise UsageError(f"{action.tool} is a program, and no tool. Rehearse the tools that it calls.")
            inspector = None if action.inspect.function is None else load_function(action.inspect.function)
            places.append(Place(name, action, tools.get(action.tool), inspector))
            places[-1].check()
        except DeadreckonError as error:
            raise UsageError(f"{path} [actions.{name}]: {error}") from error
    return places
