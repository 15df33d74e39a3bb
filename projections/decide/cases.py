"""Contracts that depend on a call's arguments."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

from msgspec.structs import asdict, replace

from deadreckon.projections.decide import settlement
from deadreckon.projections.decide.placeholders import comparable, first_at
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas.answers import listed
from deadreckon.schemas.contracts import IDEMPOTENT_SECONDS, Case, Contract

_STRICTER: dict[str, Any] = {
    "approval": True,
    "effect": "external",
    "idempotent": False,
    "lookup": False,
    "on_unknown": "hold",
    "repeatable": False,
}


def _fits(case: Case, arguments: object, of_a_list: Callable[[Iterable[bool]], bool]) -> bool:
    """None among a case's values stands for an argument that is left out."""

    def has(given: object, values: set[str]) -> bool:
        return of_a_list(comparable(each) in values for each in listed(given) or (None,)) or comparable(given) in values

    stated = case.arguments.items()
    return all(has(first_at(arguments, name), {*map(comparable, listed(each) or (None,))}) for name, each in stated)


def applies(case: Case, arguments: object) -> bool | None:
    """None if an argument is a list, and only some of its values fit."""
    return _fits(case, arguments, all) or (None if _fits(case, arguments, any) else False)


def _fitting(cases: Iterable[Case], arguments: object) -> Iterator[Case]:
    """Of a case that fits in part, only the terms hold that allow less."""
    for case in cases:
        if fits := applies(case, arguments):
            yield case
        elif fits is None:
            stricter = {name: each for name, each in _STRICTER.items() if getattr(case, name) == each}
            yield Case(arguments=case.arguments, **stricter)


def applied(contract: Contract, cases: Iterable[Case]) -> Contract:
    """A later case has the say."""
    terms = {name: each for case in cases for name, each in asdict(case).items() if each is not None}
    terms.pop("arguments", None)
    if (idempotent := terms.pop("idempotent", None)) is not None:
        terms.setdefault("key_ttl", IDEMPOTENT_SECONDS if idempotent else None)
    changed = replace(contract, when=(), **terms)
    if changed.effect != "external":
        return replace(changed, key_ttl=None, lookup=False, settle_within=None, max_pause=None, batch=None, undo=False)
    return changed if changed.lookup else replace(changed, settle_within=None, max_pause=None)


def weakest(contract: Contract) -> Contract:
    """What holds whatever the arguments are."""
    variants = [applied(contract, ()), *(applied(contract, [case]) for case in contract.when)]
    approval, repeatable = any(each.approval for each in variants), all(each.repeatable for each in variants)
    return replace(reduce(settlement.weaker, variants), approval=approval, repeatable=repeatable)


def for_arguments(contract: Contract, arguments: object) -> Contract:
    return applied(contract, _fitting(contract.when, arguments))


def contract_of(task: Task, op: Operation) -> Contract | None:
    """What its tool, as now loaded, promises for this call. The log has only an excerpt of large arguments."""
    contract = task.authority.contracts.get(op.tool)
    if contract is None or not contract.when:
        return contract
    is_whole = op.args.blob is None and op.id not in task.ledger.lost
    return for_arguments(contract, op.args.value) if is_whole else weakest(contract)
