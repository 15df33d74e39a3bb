"""Reads the options of `@tool`. A contract that makes no sense is refused when its tool loads."""

import difflib
import typing
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from deadreckon.errors import ToolError
from deadreckon.projections.decide import matching
from deadreckon.projections.decide.placeholders import comparable
from deadreckon.schemas.answers import ErrorMeaning, Matching, listed
from deadreckon.schemas.contracts import IDEMPOTENT_SECONDS, Case, Contract, Reach, Route

_RECOVERY_TERMS = frozenset({"effect", "key_ttl", "idempotent", "settle_within", "max_pause", "on_unknown", "batch"})
_NOT_OPTIONS = {"lookup", "undo", "declared", "revoke", "accounted", "role", "served_as"}
_OPTIONS = {*Contract.__struct_fields__, *Reach.__struct_fields__, "idempotent"} - _NOT_OPTIONS
_REMEDIES = {
    "errors": "A rule has status, field with equals, or text, and means one of "
    + ", ".join(typing.get_args(ErrorMeaning)),
    "error_if": "It has field with equals, or text",
    "when": f"A case has arguments, and some of {', '.join(Case.__struct_fields__[1:])}",
    "": 'effect is "none", "workspace" or "external"; on_unknown is "hold" or "continue"; times are seconds above 0',
}


def checked(name: str, terms: dict[str, Any]) -> tuple[Reach, Contract]:
    if unknown := sorted(terms.keys() - _OPTIONS):
        raise ToolError(f"{name}: @tool has no option {unknown[0]}. It has: {', '.join(sorted(_OPTIONS))}.")
    stated = {term: value for term, value in terms.items() if value is not None}
    return checked_reach(name, stated), _checked_contract(name, stated)


def checked_reach(name: str, terms: dict[str, Any]) -> Reach:
    try:
        return msgspec.convert(terms, Reach)
    except msgspec.ValidationError as error:
        routes = ", ".join(typing.get_args(Route))
        raise ToolError(f"{name}: {error}. reversible is True or False; route is one of {routes}.") from error


def checked_matching(name: str, terms: dict[str, Any]) -> Matching:
    try:
        return msgspec.convert({term: each for term, each in terms.items() if each is not None}, Matching)
    except msgspec.ValidationError as error:
        raise ToolError(f"{name}: its lookup: {error}. It takes {', '.join(Matching.__struct_fields__)}.") from error


def _checked_contract(name: str, terms: dict[str, Any]) -> Contract:
    implied = {"key_ttl": IDEMPOTENT_SECONDS} if terms.get("idempotent") is True else {}
    try:
        given = implied | terms | {"declared": bool(terms.keys() & (_RECOVERY_TERMS | {"when"}))}
        contract = msgspec.convert(given, Contract)
        if contract.when:  # through JSON, so that it equals what the log gives back
            contract = msgspec.json.decode(msgspec.json.encode(contract), type=Contract)
    except (msgspec.ValidationError, TypeError) as error:
        remedy = next(words for term, words in _REMEDIES.items() if f"$.{term}" in f"{error} $.")
        raise ToolError(f"{name}: {error}. {remedy}.") from error
    if problem := _problem_with(contract, terms):
        raise ToolError(f"{name}: {problem}")
    return contract


def _problem_with(contract: Contract, terms: dict[str, Any]) -> str | None:
    in_cases = {term for case in contract.when for term, each in asdict(case).items() if each is not None}
    misplaced = (terms.keys() & (_RECOVERY_TERMS - {"effect"})) | (in_cases - {"arguments", "approval"})
    misplaced |= terms.keys() & {"errors", "error_if"} if contract.effect == "workspace" else set()
    if contract.effect != "external" and misplaced:
        return (
            f"a tool with effect={contract.effect!r} is simply run again, so {min(misplaced)} means nothing. "
            'Drop it, or say effect="external".'
        )
    if not isinstance(terms.get("idempotent", False), bool):
        return "idempotent is True or False. To say for how many seconds, give key_ttl too."
    if contract.parallel and not (contract.settles_alone or contract.effect == "none"):
        return (
            "calls that run side by side must be settled with no person. "
            "Give key_ttl, or a lookup with settle_within, or drop parallel."
        )
    if contract.max_pause is not None and contract.settle_within is None:
        return "max_pause extends settle_within, which is not given. Add it, or drop max_pause."
    return None


def require_argument(where: str, schema: dict[str, Any], argument: str) -> None:
    """A tool that takes any arguments has it, unless it looks like a slip for one that the tool names."""
    known = list(schema.get("properties") or ())
    takes_any = schema.get("additionalProperties", not known) is not False
    if argument not in known and (not takes_any or difflib.get_close_matches(argument, known)):
        raise ToolError(f"{where}: it has no argument {argument}. It has: {', '.join(known) or 'none'}.")


def require_matched(where: str, schema: dict[str, Any], stated: Matching, batch: str | None) -> None:
    """A name in `match` that no call has would leave only the other fields to tell receipts by."""
    for names in matching.arguments_named(stated, in_batch=batch is not None):
        if set(names).isdisjoint(schema.get("properties") or ()):
            require_argument(f"{where} match", schema, names[0])


def fitted(name: str, contract: Contract, schema: dict[str, Any]) -> Contract:
    """A case that names an argument's default holds too for a call that leaves the argument out."""
    properties = {name: each if isinstance(each, dict) else {} for name, each in schema["properties"].items()}
    named = [path.partition(".")[0] for case in contract.when for path in case.arguments]
    for argument in (*named, *listed(contract.batch)):
        require_argument(name, schema, argument)
    batch = properties.get(contract.batch or "", {})
    if batch.get("uniqueItems") or batch.get("type", "array") in ("string", "integer", "number", "boolean", "object"):
        raise ToolError(
            f"{name}: batch names the argument that holds a list of items, and {contract.batch} is no list."
        )

    def with_default(argument: str, values: Any) -> Any:
        default = properties.get(argument, {}).get("default")
        is_default = default is not None and comparable(default) in map(comparable, listed(values))
        return [*listed(values), None] if is_default else values

    def widened(case: Case) -> Case:
        return replace(case, arguments={path: with_default(path, each) for path, each in case.arguments.items()})

    return replace(contract, when=tuple(map(widened, contract.when)))
