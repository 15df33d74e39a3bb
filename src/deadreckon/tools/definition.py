"""`@tool`: a function that a model may call, with a contract for the day that its outcome is lost."""

import inspect
import math
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import msgspec

from deadreckon.errors import ToolError, describe
from deadreckon.projections.decide import matching
from deadreckon.projections.decide.error_meanings import Reply
from deadreckon.schemas.contracts import (
    DECLARABLE,
    REPEAT_ARGUMENT,
    Accounted,
    Contract,
    Effect,
    OnUnknown,
    Reach,
    Role,
    Route,
    ToolDefinition,
)
from deadreckon.schemas.envelope import digest
from deadreckon.tools import contract_terms
from deadreckon.tools.arguments import canonical_json, converted, shape_of
from deadreckon.tools.defaults import Default, added, recordable, restated

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_REPEAT_SCHEMA = {
    "type": "string",
    "description": "Leave this out, unless a result told you to pass it in order to repeat an action on purpose.",
}


@dataclass(frozen=True)
class Call:
    """Passed to a tool that asks for it. The model never sees it."""

    key: str
    """Names the intent: random, the same on every attempt, 36 ASCII characters."""
    attempt: int = 1
    workspace: Path | None = None
    task: str = ""
    op: str = ""
    intended_at: float = 0.0
    """When the model asked for it, in seconds since 1970. No attempt is older."""
    undoes_key: str | None = None
    """In an undo, the key of the operation that is being undone."""


class _Verdict(Exception):
    def __init__(self, reason: object = "", *, retry_after: float | None = None) -> None:
        super().__init__(reason)
        usable = isinstance(retry_after, int | float) and math.isfinite(retry_after)
        self.retry_after = max(0.0, float(retry_after or 0)) if usable else None


class Rejected(_Verdict):
    """Nothing happened. With `retry_after` (seconds) the operation is tried again, within its budget."""


class Uncertain(_Verdict):
    """It may have happened. Any exception says so; this one can also carry a service's Retry-After."""


class AlreadyDone(Exception):
    """The service refuses, since the very thing has been done. The operation is confirmed."""


class ErrorReply(Exception):
    """An error that a service answered, for the contract's `errors` to read. `is_harmless` holds if no rule fits."""

    def __init__(self, reply: Reply, *, is_harmless: bool = False) -> None:
        super().__init__(reply.text or "the server reported an error")
        self.reply, self.is_harmless = reply, is_harmless


class InvalidArguments(ValueError):
    """The model's arguments do not fit the tool's signature."""


class Signature:
    """How to call a function that takes the `Call`, and all the arguments as one dict."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.parameters: dict[str, inspect.Parameter] = {}
        self.takes_any = True
        self.further_type: Any = Any
        """Of the arguments that it does not name."""
        self.call_parameter: str | None = None

    def bind(self, call: Call, arguments: dict[str, Any]) -> Callable[[], Any]:
        return lambda: self.function(call, arguments)


class _NamedSignature(Signature):
    """Of a function that names its parameters. The one that takes the `Call` is not among them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.takes_any = False
        name = getattr(function, "__name__", repr(function))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ToolError(f"{name} is a generator, so calling it would do nothing. Return the result instead.")
        try:
            hints = typing.get_type_hints(function, include_extras=True)
        except Exception as error:
            raise ToolError(f"{name}: its annotations cannot be read ({describe(error)})") from error
        for parameter in inspect.signature(function).parameters.values():
            hint = hints.get(parameter.name, Any)
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise ToolError(f"{name}: {parameter} cannot be passed by name. Use plain named parameters.")
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any, self.further_type = True, hint
            elif hint in (Call, Call | None) or (parameter.name == "call" and hint is Any):
                self.call_parameter = parameter.name
            else:
                self.parameters[parameter.name] = parameter.replace(annotation=hint)

    def bind(self, call: Call, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The function with those of these arguments that it takes."""
        taken = {name: value for name, value in arguments.items() if self.takes_any or name in self.parameters}
        if self.call_parameter is not None:
            taken[self.call_parameter] = call
        return lambda: self.function(**taken)


class Tool(Generic[P, R]):
    """A contract, and a function whose arguments are JSON. Calling it calls the function, with no ledger."""

    _signature_of: type[Signature] = Signature

    def __init__(self, name: str, function: Callable[P, R], description: str, terms: dict[str, Any]) -> None:
        if not TOOL_NAME.fullmatch(name):
            raise ToolError(f"{name!r} cannot name a tool. Pass name= with 1 to 64 of A-Z, a-z, 0-9, _ and -.")
        self._reach, self._contract = contract_terms.checked(name, terms)
        self.name, self.function, self.signature = name, function, self._signature_of(function)
        self.__doc__ = self.description = description
        self.lookup_signature: Signature | None = None
        self.listing: matching.Listing | None = None
        """If its lookup lists more than this operation's receipts."""
        self.undo_signature: Signature | None = None
        self.revoke_signature: Signature | None = None
        self._schema: dict[str, Any] = {"type": "object", "properties": {}}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @overload
    def lookup(self, function: F) -> F: ...
    @overload
    def lookup(
        self,
        *,
        match: Mapping[str, Any] | Sequence[str] | str,
        id: str | None = None,
        time: str | None = None,
        clock_skew: float | None = None,
    ) -> Callable[[F], F]: ...
    def lookup(self, function: Callable[..., Any] | None = None, **terms: Any) -> Any:
        """Register the function that lists every receipt for `call.key`, and raises if it cannot tell.

        With `match` it may list anything, and the receipts are found in that by their content.
        """

        def register(function: F) -> F:
            signature = self.companion(function, "lookup")
            self.listing, self.lookup_signature = self._listing_of(signature, terms), signature
            return function

        return register if function is None else register(function)

    def _listing_of(self, signature: Signature, terms: dict[str, Any]) -> matching.Listing | None:
        batch, own = self._contract.batch, self.signature
        if not terms and batch is None and signature.call_parameter is not None:
            return None
        stated = contract_terms.checked_matching(self.name, terms)
        asked = [f"{{arguments.{name}}}" for name in signature.parameters if name != batch]
        asked += ["{arguments}"] if signature.takes_any and not terms else []
        is_all_matches = not terms and batch is None and (asked or not (own.parameters or own.takes_any))
        if not is_all_matches and (problem := matching.problem_with(stated, in_batch=batch is not None)):
            raise ToolError(f"{self.name}: {problem}.")
        contract_terms.require_matched(self.name, self._schema, stated, batch)
        return matching.Listing(stated, asked)

    def undo(self, function: F) -> F:
        """Register the function that takes a `receipt` and compensates for it."""
        self.undo_signature = self.companion(function, "undo")
        return function

    def revoke(self, function: F) -> F:
        """Register the function that withdraws this tool's access at the receiving service. Only a person runs it."""
        self.revoke_signature = self.companion(function, "revoke")
        return function

    def declare(self, **terms: str | bool) -> Self:
        """Say more about the access of a tool that was made elsewhere, with the options that @tool has for that."""
        if unknown := sorted(terms.keys() - DECLARABLE):
            raise ToolError(f"{self.name}: declare has no option {unknown[0]}. It has: {', '.join(DECLARABLE)}.")
        self._reach = contract_terms.checked_reach(self.name, msgspec.structs.asdict(self._reach) | terms)
        return self

    def as_command(self, accounted: Accounted | None) -> Self:
        """For our own tools that start commands under the connection watch and the gateway."""
        self._contract = msgspec.structs.replace(self._contract, accounted=accounted)
        return self

    def served_as(self, server: str, name: str) -> Self:
        """For an MCP server's tool, so that a hint can name its table."""
        self._reach = msgspec.structs.replace(self._reach, served_as=(server, name))
        return self

    def in_role(self, role: Role) -> Self:
        """For our own tools that start a child or take a message."""
        self._contract = msgspec.structs.replace(self._contract, role=role)
        return self

    def companion(self, function: Callable[..., Any], role: str, kind: type[Signature] = _NamedSignature) -> Signature:
        """The signature of a lookup, an undo or a revoke, once it is known to fit this tool."""
        if (effect := self._contract.effect) != "external" and role != "revoke":
            raise ToolError(f"{self.name}: only an external tool has a {role}, and its effect is {effect!r}")
        signature, own = kind(function), self.signature.parameters
        offered = {"lookup": {*own}, "undo": {"receipt", *own}, "revoke": set()}[role]
        required = {name for name, each in signature.parameters.items() if each.default is each.empty}
        if (unknown := required - offered) and not self.signature.takes_any:
            raise ToolError(f"{self.name}: its {role} asks for {sorted(unknown)}, but can only get {sorted(offered)}")
        return signature

    @property
    def contract(self) -> Contract:
        """The whole contract, which is known only once the lookup and the undo have been registered."""
        has_lookup, has_undo = self.lookup_signature is not None, self.undo_signature is not None
        if not has_lookup and (self._contract.settle_within or any(case.settle_within for case in self._contract.when)):
            raise ToolError(
                f"{self.name}: settle_within says when an empty lookup can be believed, but there is no lookup. "
                f"Add @{self.name}.lookup, or drop settle_within."
            )
        declared = self._contract.declared or has_lookup or has_undo
        return msgspec.structs.replace(self._contract, lookup=has_lookup, undo=has_undo, declared=declared)

    @property
    def reach(self) -> Reach:
        return msgspec.structs.replace(self._reach, revoke=self.revoke_signature is not None)

    @property
    def definition(self) -> ToolDefinition:
        schema = self._schema
        is_guarded = not self._contract.repeatable or any(case.repeatable is False for case in self._contract.when)
        if self._contract.effect == "external" and (self._contract.accounted or is_guarded):
            schema = schema | {"properties": schema["properties"] | {REPEAT_ARGUMENT: _REPEAT_SCHEMA}}
        return ToolDefinition(self.name, self.description, schema)

    def validate(self, arguments: object) -> tuple[dict[str, Any], bytes]:
        """The arguments as the function wants them, and a form that is equal for calls that mean the same."""
        if not isinstance(arguments, dict):
            raise InvalidArguments("they must be a JSON object")
        return arguments, canonical_json(arguments)

    def as_received(self, arguments: object) -> dict[str, Any]:
        """For the lookup of a call that was made, perhaps under another schema."""
        return self.validate(arguments)[0]

    def defaults(self, stated: dict[str, Any], received: dict[str, Any]) -> list[Default]:
        """What the function gets beyond the arguments that were stated. It fills them in itself, as its schema says."""
        properties = self._schema["properties"].items()
        defaults = {name: each["default"] for name, each in properties if isinstance(each, dict) and "default" in each}
        return [found for name, value in defaults.items() if name not in stated for found in recordable([name], value)]

    def restated(self, stated: dict[str, Any], defaults: list[Default]) -> tuple[dict[str, Any], list[str]]:
        """Arguments that give what these did under earlier defaults, and the parameters that have gone since."""
        return restated(stated, defaults, self.defaults(stated, self.as_received(stated)))

    def in_effect(self, received: dict[str, Any]) -> bytes:
        """A form that is equal for calls from which the function gets the same."""
        return canonical_json({path[0]: value for path, value in self.defaults(received, received)} | received)

    def search(self, key: str, received: dict[str, Any]) -> matching.Search | None:
        """What to look for in the lookup's answer. None if all of it is receipts."""
        if self.listing is None:
            return None
        sources = {"key": key, "arguments": msgspec.json.decode(self.in_effect(received))}
        return matching.search(self.listing, sources, self._contract.batch)

    @cached_property
    def shape(self) -> str:
        """A digest of its parameters and their defaults."""
        return digest(canonical_json(self._schema))[:8]


class TypedTool(Tool[P, R]):
    """What `@tool` makes: the function's annotations give the schema, and turn JSON into the values that it wants."""

    _signature_of = _NamedSignature

    def __init__(self, name: str, function: Callable[P, R], description: str, terms: dict[str, Any]) -> None:
        super().__init__(name, function, description, terms)
        if REPEAT_ARGUMENT in self.signature.parameters:
            raise ToolError(f"{name}: the parameter name {REPEAT_ARGUMENT} is reserved. Rename it.")
        self._arguments, self._schema = shape_of(name, function, tuple(self.signature.parameters.values()))
        if self.signature.takes_any:
            self._schema = self._schema | {"additionalProperties": True}
        if self._contract.when or self._contract.batch:
            self._contract = contract_terms.fitted(name, self._contract, self._schema)

    def validate(self, arguments: object) -> tuple[dict[str, Any], bytes]:
        parameters, further = self.signature.parameters, {}
        if self.signature.takes_any and isinstance(arguments, dict):
            further = {name: each for name, each in arguments.items() if name not in parameters}
            arguments = {name: each for name, each in arguments.items() if name in parameters}
        if self.signature.call_parameter in further:
            raise InvalidArguments(f"the name `{self.signature.call_parameter}` is reserved")
        try:
            values = msgspec.structs.asdict(converted(arguments, self._arguments))
            further = converted(further, dict[str, self.signature.further_type]) if further else {}  # type: ignore[name-defined]
        except msgspec.ValidationError as error:
            raise InvalidArguments(str(error)) from error
        # Defaults stay out, so that a deploy that adds an optional parameter does not blind the repeat guard.
        stated = {name: value for name, value in values.items() if value != parameters[name].default}
        return values | further, canonical_json(stated | further)

    def defaults(self, stated: dict[str, Any], received: dict[str, Any]) -> list[Default]:
        return added(stated, received)

    def in_effect(self, received: dict[str, Any]) -> bytes:
        return canonical_json(received)


@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *,
    effect: Effect | None = None,
    key_ttl: float | None = None,
    settle_within: float | None = None,
    max_pause: float | None = None,
    timeout: float | None = None,
    max_attempts: int | None = None,
    approval: bool | None = None,
    on_unknown: OnUnknown | None = None,
    repeatable: bool | None = None,
    parallel: bool | None = None,
    idempotent: bool | None = None,
    batch: str | None = None,
    errors: Sequence[Mapping[str, Any]] | None = None,
    error_if: Mapping[str, Any] | None = None,
    when: Sequence[Mapping[str, Any]] | None = None,
    resource: str | None = None,
    revoked_by: str | None = None,
    activity_log: str | None = None,
    reversible: bool | None = None,
    permits: str | None = None,
    route: Route | None = None,
    name: str | None = None,
    description: str | None = None,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **terms: Any,
) -> Any:
    """Make a function, sync or async, a tool. Its signature is its schema and its docstring its description.

    With no arguments the tool is taken to act outside, with no way to recover. See docs/guides/contracts.md.
    """

    def decorate(target: Callable[..., Any]) -> Tool[..., Any]:
        if not callable(target):
            raise ToolError(f"@tool takes its options by name, as in @tool(effect={target!r})")
        tool_name = name or getattr(target, "__name__", f"a {type(target).__name__}")
        return TypedTool(tool_name, target, description or inspect.getdoc(target) or "", terms)

    return decorate if function is None else decorate(function)
