"""Contracts that depend on a call's arguments."""

from collections.abc import Iterable
from functools import reduce

from msgspec.structs import asdict, replace

from deadreckon.projections.decide import settlement
from deadreckon.projections.decide.placeholders import comparable, first_at
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas.answers import listed
from deadreckon.schemas.contracts import IDEMPOTENT_SECONDS, Case, Contract


def applies(case: Case, arguments: object) -> bool:
    """None among a case's values stands for an argument that is left out."""
    return all(
        comparable(first_at(arguments, name)) in map(comparable, listed(values) or (None,))
        for name, values in case.arguments.items()
    )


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
    return applied(contract, [case for case in contract.when if applies(case, arguments)])


def contract_of(task: Task, op: Operation) -> Contract | None:
    """What its tool, as now loaded, promises for this call. The log has only an excerpt of large arguments."""
    contract = task.authority.contracts.get(op.tool)
    if contract is None or not contract.when:
        return contract
    is_whole = op.args.blob is None and op.id not in task.ledger.lost
    return for_arguments(contract, op.args.value) if is_whole else weakest(contract)
