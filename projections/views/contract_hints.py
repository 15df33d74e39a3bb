"""Which line of contract would have spared a question. Only a person knows if it is true, so each has a condition."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deadreckon.projections.decide import error_meanings, reconciliation
from deadreckon.projections.decide.error_meanings import Reply
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import routes, toml_text
from deadreckon.schemas.contracts import Contract, Reach

Terms = dict[str, Any]

_LAG_SECONDS, _PAUSE_SECONDS, _SKEW_SECONDS, _DAY = 120, 60, 2, 86_400
_MOST_MATCHED = 3
_NEXT_TIME = "That holds for later calls, and does not settle this one."


class Hint(NamedTuple):
    text: str
    toml: str | None = None


class Advice(Struct, frozen=True):
    condition: str
    terms: Terms = {}
    lookup: Terms = {}
    """The terms of its lookup."""
    otherwise: str = ""


class Origin(NamedTuple):
    """Of an MCP server's tool."""

    server: str
    tool: str


def settings_file(task: Task) -> str:
    return "its workers' deadreckon.toml" if task.setup.pool else task.setup.config or "./deadreckon.toml"


def _origin(task: Task, op: Operation) -> Origin | None:
    served_as = task.authority.reach.get(op.tool, Reach()).served_as
    return None if served_as is None else Origin(*served_as)


def _reply(reason: str, origin: Origin | None) -> Reply | None:
    """None if no rule would get to read it, as with a lost connection or `Uncertain`."""
    is_read = " gave no answer: " not in reason if origin else re.match(r"[\w.]+: |\{", reason)
    text = reason.split(" answered with an error: ", 1)[-1]
    return Reply(text, error_meanings.parsed(text[text.find("{") : text.rfind("}") + 1])) if is_read else None


def _rule_for(reply: Reply | None, contract: Contract) -> tuple[Terms, str] | None:
    """With what it claims. No rule is proposed for an error that often follows an effect, such as a 500."""
    if reply is None or error_meanings.outcome_of(contract.errors, reply) is not None:
        return None
    status = error_meanings.status_of(reply) or 0
    if status == 409 and "already" in reply.text.lower() and contract.batch is None:
        return {"status": status, "text": "already", "means": "already-done"}, "this very thing has been done"
    if status in (429, 503):
        return {"status": status, "means": "try-later"}, "nothing happened"
    is_refusal = status // 100 == 4 and status not in error_meanings.DOUBTFUL_STATUSES
    return ({"status": status, "means": "not-happened"}, "nothing happened") if is_refusal else None


def _for_error(op: Operation, contract: Contract, origin: Origin | None) -> Advice | None:
    found = [_rule_for(_reply(each.reason, origin), contract) for each in op.lost_attempts]
    # A refusal says nothing of the other attempts, so it helps only if it would have ended them all.
    helpful = (each for each in found if each and (each[0]["means"] == "already-done" or each is found[0]))
    if op.partly or (first := next(helpful, None)) is None:
        return None
    rule, claim = first
    rules = [*msgspec.json.decode(msgspec.json.encode(contract.errors)), rule]
    return Advice(f"If the error {rule['status']} always means that {claim}", {"errors": rules})


def _arguments(op: Operation) -> Terms:
    return op.args.value if isinstance(op.args.value, dict) and op.write is None else {}


def _matched(op: Operation) -> list[str]:
    plain = (name for name, each in _arguments(op).items() if isinstance(each, str | int | float) and each is not True)
    return [name for name in plain if re.fullmatch(r"\w+", name) and _arguments(op)[name]][:_MOST_MATCHED]


def _for_batch(op: Operation, contract: Contract, origin: Origin | None) -> Advice | None:
    lists = (name for name, each in _arguments(op).items() if isinstance(each, list) and each[1:])
    batch = contract.batch or next((name for name in lists if isinstance(_arguments(op)[name][0], dict)), None)
    if batch is None or (contract.batch and (contract.lookup or origin)):
        return None
    each = f"If each item of {toml_text.key(batch)}"
    if origin and not contract.lookup:
        return Advice(f"{each} takes effect by itself", {"batch": batch})
    terms: Terms = {} if contract.batch else {"batch": batch}
    shows = f"shows in a list within {contract.settle_within or _LAG_SECONDS:g} s"
    condition = f"{each} takes effect by itself, and {shows}" if terms else f"{each} {shows}"
    terms |= {} if contract.settle_within else {"settle_within": _LAG_SECONDS}
    return Advice(condition, terms, {"match": "{item}"})


def _without_recovery(op: Operation, contract: Contract, origin: Origin | None) -> Advice:
    if batch := _for_batch(op, contract, origin):
        return batch
    if origin is None and (match := _matched(op)):
        others = "If the service honours call.key, give key_ttl instead. "
        condition = f"If the service can list what it did within {_LAG_SECONDS} s"
        return Advice(condition, {"settle_within": _LAG_SECONDS}, {"match": match}, others)
    return Advice("Only if a second, equal call changes nothing more", {"idempotent": True})


def _id_field(task: Task, op: Operation) -> str:
    receipts = (each.receipt.text for each in task.ledger.operations.values() if each.tool == op.tool and each.receipt)
    named = (found[1] for text in receipts if (found := re.search(r'"(\w+(?:_id|Id))\\?"', text)))
    return "message_id" if op.write else next(named, "message_id")  # a reply to a command is shown to nobody


def _for_doubt(task: Task, op: Operation, contract: Contract, origin: Origin | None, doubt: str) -> Advice | None:
    """The words are those of decide/receipts.py."""
    if "lacks a field" in doubt:
        fields = {name: f"{{arguments.{name}}}" for name in _matched(op)}
        condition = "With the service's own names for an entry's fields on the left, and only those that it shows"
        by_name = Advice(condition, lookup={"match": fields}) if fields and not contract.batch else None
        otherwise = Advice("Keep in its lookup's match only the fields that both the call and an entry have.")
        return (None if op.write else _for_batch(op, contract, origin)) or by_name or otherwise
    if "another operation's" in doubt:
        name = _id_field(task, op)
        return Advice(f"If the tool's result and each entry name it in a field such as {name}", lookup={"id": name})
    if "reaches back" in doubt:
        return Advice("Ask for a longer list, or a narrower one, in the arguments of its lookup.")
    if "nothing proves" not in doubt:
        return None
    if op.earlier is None or op.earlier.seen is None:
        return Advice("If each entry says when it was made, in a field such as created", lookup={"time": "created"})
    if op.earlier.seen and origin is None and (match := _matched(op)):
        return Advice("If its lookup has no match yet, and lists each action as an entry", lookup={"match": match})
    condition = f"If its lookup has a time, and the service's clock is within {_SKEW_SECONDS} s of ours"
    return Advice(condition, lookup={"clock_skew": _SKEW_SECONDS}, otherwise="If its entries change, give it an id. ")


def for_lookup(task: Task, op: Operation, contract: Contract, origin: Origin | None = None) -> Advice | None:
    if not op.lookups or op.lookups[-1].error:
        return None
    if (doubt := op.lookups[-1].doubt) is not None:
        return _for_doubt(task, op, contract, origin, doubt)
    if contract.settle_within is None:
        return Advice(
            f"If an effect always shows in its lookup within {_LAG_SECONDS} s", {"settle_within": _LAG_SECONDS}
        )
    if contract.max_pause is None and op.write is None and any(each.over_at is None for each in op.lost_attempts):
        condition = f"If an attempt can send nothing later than {_PAUSE_SECONDS} s after its timeout"
        return Advice(condition, {"max_pause": _PAUSE_SECONDS})
    return None


def _advice(task: Task, op: Operation, contract: Contract, origin: Origin | None) -> Advice | None:
    if advice := _for_error(op, contract, origin):
        return advice
    if contract.key_ttl is not None and len(op.attempts) >= contract.max_attempts:
        return Advice("If the service tends to come back", {"max_attempts": 2 * len(op.attempts)})
    if contract.lookup:
        return for_lookup(task, op, contract, origin)
    if contract.key_ttl is None:
        return _without_recovery(op, contract, origin)
    longer = _DAY if contract.key_ttl < _DAY else 7 * int(contract.key_ttl)
    condition = f"If the service drops a repeat for as long as {longer} s"
    return Advice(condition, {"key_ttl": longer}, otherwise="Otherwise a lookup takes over when the key has expired. ")


def _in_python(op: Operation, advice: Advice) -> Iterator[str]:
    for decorator, terms in (("tool", advice.terms), (f"{op.tool}.lookup", advice.lookup)):
        spelt = {name: repr(each) if each is True else json.dumps(each) for name, each in terms.items()}
        if spelt:
            yield f"`@{decorator}({', '.join(f'{name}={each}' for name, each in spelt.items())})`"


def in_toml(task: Task, table: tuple[str, ...], advice: Advice) -> Hint:
    lines = [toml_text.header(*table), *toml_text.lines(advice.terms)]
    lines += toml_text.lines({"lookup": advice.lookup}) if advice.lookup else []
    joined = ", joined with its lookup" if advice.lookup else ", in that table if it is there"
    gain = "Next time you can then say which happened." if [*advice.terms, *advice.lookup] == ["batch"] else _NEXT_TIME
    text = f"{advice.condition}, put these lines in {settings_file(task)}{joined}. {gain} {advice.otherwise}"
    return Hint(text.strip(), "\n".join(lines))


def _for_server(task: Task, contract: Contract, origin: Origin, advice: Advice) -> Hint:
    text, toml = in_toml(task, ("mcp", origin.server, "tools", origin.tool), advice)
    if re.fullmatch(r"server-[0-9a-f]{8}", origin.server):
        text += f" A server on the proxy's command line needs a table first: deadreckon draft --name {origin.server}"
    elif not (contract.lookup or contract.key_ttl or "errors" in advice.terms):
        text += f" For a key or a lookup, see: deadreckon draft --server {toml_text.key(origin.server)}"
    return Hint(text, toml)


def _is_mended(op: Operation, today: Contract, origin: Origin | None) -> bool:
    """Whether its contract has changed since the call. A claim does not record the rules for errors."""
    replies = filter(None, (_reply(each.reason, origin) for each in op.lost_attempts))
    meanings = filter(None, (error_meanings.outcome_of(today.errors, each) for each in replies))
    then, now = (replace(each, errors=(), error_if=None) for each in (op.attempts[0].contract, today))
    return then != now or any(each.kind == "refusal" or (each.already_done and not op.size) for each in meanings)


def for_unknown(task: Task, op: Operation) -> Hint | None:
    """For a call of the user's own tool."""
    contract, first = reconciliation.contract_today(task, op), op.attempts[0].contract
    is_built_in = op.tool in routes.COMMAND_TOOLS and task.setup.has_our_commands
    if contract is None or contract.effect != "external" or op.by_person or op.write or is_built_in or first.role:
        return None
    origin = _origin(task, op)
    if _is_mended(op, contract, origin) or op.owner or (advice := _advice(task, op, contract, origin)) is None:
        return None
    if not (advice.terms or advice.lookup):
        return Hint(advice.condition)
    if origin is not None:
        return _for_server(task, contract, origin, advice)
    lines = " and ".join(_in_python(op, advice))
    return Hint(f"{advice.condition}, add {lines} to {op.tool}. {_NEXT_TIME} {advice.otherwise}".strip())
