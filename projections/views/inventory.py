"""Every connection that leaves the recovery boundary, and what nobody has said about it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import asdict, replace

from deadreckon.projections.decide import authority, cases
from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import relatives, routes, toml_text, traffic
from deadreckon.projections.views.provenance import Provenance
from deadreckon.schemas import events as ev
from deadreckon.schemas.answers import listed
from deadreckon.schemas.contracts import Contract, Reach, Route
from deadreckon.schemas.gateway import KEY_HEADER
from deadreckon.schemas.values import Host, Policy, Sandbox
from deadreckon.schemas.wording import counted, duration

VERSION = 1
INSIDE = "workspace"
"""The resource of a tool that reaches nothing outside."""
_ERASE = "To remove a task from it: deadreckon erase ID"
_RECORDED = "The log has the hosts that commands reach, and their HTTP writes. It has no file outside the workspace."
_NOT_RECORDED = "The gateway is off, so the log does not have what commands reach."

Kind = Literal["tool", "commands", "network", "shared_folder", "host", "secret", "account", "model", "store", "log"]
Way = Literal["read", "written", "connected"]


class Connection(Struct, frozen=True, kw_only=True):
    kind: Kind
    name: str
    resource: str | None
    permits: str
    revoked_by: str | None
    activity_log: str | None
    reversible: bool | None
    """None if nobody has said, or if it only reads."""
    route: Route | None
    undeclared: list[str]
    """The options that it lacks."""
    notes: list[str] = []
    used: dict[str, str] | None = None
    """The task's attempted operations through it, with their states. None where the log cannot tell."""
    events: list[int] = []
    reached: list[Way] = []
    """Of a host."""
    tasks: list[str] = []
    """In a tree, those that have it. An operation in `used` then follows its task's id, unless that is the root."""


class HostRules(Struct, frozen=True):
    name: str
    """As the policy has it, perhaps with globs."""
    rules: list[str]


class Inventory(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    task: str | None
    connections: list[Connection]
    undeclared: int
    caveats: list[str]
    host_rules: list[HostRules] = []


class Account(Struct, frozen=True):
    name: str
    signs: list[str]
    """The names of the variables and files that show it."""


class Surroundings(Struct, frozen=True, kw_only=True):
    """What a machine's settings and environment say, and no log records."""

    declared: Mapping[str, Reach]
    secrets: Sequence[str]
    accounts: Sequence[Account]
    model_server: str | None
    store: str
    log: str


class Equipment(Struct, frozen=True, kw_only=True):
    contracts: Mapping[str, Contract]
    """Of the user's tools."""
    reach: Mapping[str, Reach]
    commands_leave: bool
    """Whether there are commands, and they can change more than the workspace."""
    sandbox: Sandbox | None
    gateway: bool
    model: str | None
    policy: Policy
    actor: str


def _connection(kind: Kind, name: str, reach: Reach, *notes: str, changes: bool = True) -> Connection:
    lacking = [option for option in ("resource", "revoked_by", "activity_log") if not getattr(reach, option)]
    return Connection(
        kind=kind,
        name=name,
        resource=reach.resource,
        revoked_by=reach.revoked_by,
        activity_log=reach.activity_log,
        permits=reach.permits or ("change" if changes else "read"),
        reversible=reach.reversible,
        route=routes.route(Contract(), reach) if changes else None,
        undeclared=[*lacking, *(["reversible"] if changes and reach.reversible is None else [])],
        notes=list(notes),
    )


def _terms(contract: Contract) -> Iterator[str]:
    """What differs from call to call, or within one."""
    if contract.batch is not None:
        yield f"Each item of {contract.batch} takes effect by itself, so a call can happen in part."
    for case in contract.when:
        # None stands for an argument that is left out, whose default is among the values.
        given = {name: [each for each in listed(values) if each is not None] for name, values in case.arguments.items()}
        condition = " and ".join(f"{name} is {' or '.join(map(toml_text.value, its))}" for name, its in given.items())
        terms = {term: each for term, each in asdict(case).items() if each is not None and term != "arguments"}
        yield f"If {condition}: {', '.join(toml_text.lines(terms))}."


def _approval_note(name: str, contract: Contract, policy: Policy) -> list[str]:
    needs = [each.approval for each in (contract, *(cases.applied(contract, [case]) for case in contract.when))]
    if all(needs) or authority.needs_approval(policy, name):
        return ["Each call needs an approval."]
    return ["Some calls need an approval."] if any(needs) else []


def _tool(name: str, contract: Contract, equipment: Equipment) -> Connection | None:
    reach, changes = equipment.reach.get(name, Reach()), contract.effect == "external"
    if contract.role is not None:
        return None
    if not changes and (reach.resource or (INSIDE if contract.effect == "workspace" else None)) == INSIDE:
        return None
    if reach.revoke:
        command = f"deadreckon revoke ID {name}"
        reach = replace(reach, revoked_by=f"{reach.revoked_by}; {command}" if reach.revoked_by else command)
    if reach.reversible is None and contract.undo:
        reach = replace(reach, reversible=True)
    notes = ["It has an undo."] if contract.undo else []
    if not authority.may_use(equipment.policy, equipment.actor, name):
        notes.append(f"The policy does not let {equipment.actor} use it.")
    else:
        notes += _approval_note(name, contract, equipment.policy)
    notes += _terms(contract)
    if not changes and reach.resource is None:
        notes.append(f'If it reaches nothing outside, say resource="{INSIDE}".')
    found = _connection("tool", name, reach, *notes, changes=changes)
    return found if contract.declared else replace(found, undeclared=["effect", *found.undeclared])


def _others(equipment: Equipment, here: Surroundings) -> Iterator[Connection]:
    def known(kind: Kind, name: str, facts: Reach, *notes: str) -> Connection:
        declared = asdict(here.declared.get(name, Reach()))
        said = {option: value for option, value in declared.items() if value is not None}
        return _connection(kind, name, replace(facts, **said), *notes)

    if equipment.commands_leave:
        sandbox, recorded = equipment.sandbox, _RECORDED if equipment.gateway else _NOT_RECORDED
        if sandbox is None:
            reach = Reach("this machine and its network", permits="whatever the worker's user can do")
            yield known("commands", "commands", reach, "The sandbox is off. Turn it on with --sandbox.", recorded)
        elif sandbox.sealed:
            reach = Reach("the network or shared folders", permits="what the pool's sandbox lets through")
            yield known("commands", "commands", reach, "The log does not have the terms of that sandbox.", recorded)
        elif sandbox.network:
            reach = Reach("every host that this machine reaches, loopback included", permits="connect, from commands")
            yield known("network", "network", reach, recorded)
        for folder in sandbox.shared if sandbox else ():
            reach = Reach(folder, permits="read, write and delete, from commands", route="restore_separately")
            yield known("shared_folder", folder, reach, "No snapshot holds it.")
    for name in here.secrets:
        reach = Reach(f"whatever accepts {name}", permits="act as its owner", reversible=False, route="rotate_secret")
        yield known("secret", name, reach, "It is masked in the log, but not in snapshots.")
    for account in here.accounts:
        reach = Reach(f"the account behind {', '.join(account.signs)}", permits="act as its owner, from commands")
        yield known("account", account.name, reach)
    if equipment.model is not None and here.model_server is not None:
        reach = Reach(
            here.model_server,
            "the owner of its API key, at the provider",
            "the provider's usage log, and the task's model_replied events",
            reversible=False,
            permits="receive every prompt, message and tool result",
        )
        yield replace(known("model", "model", reach, f"The model is {equipment.model}."), route=None)
    reach = Reach(
        here.store,
        "deadreckon stop ID --all, and the store's owner",
        "the task's events, which name each snapshot",
        reversible=True,
        permits="keep encrypted snapshots and large values",
    )
    yield replace(known("store", "store", reach, _ERASE), route=None)
    reach = Reach(
        here.log,
        "whoever runs it; deadreckon token revoke",
        "the events themselves",
        reversible=True,
        permits="keep events, which are not encrypted",
    )
    yield replace(known("log", "log", reach, _ERASE), route=None)


def _connections(equipment: Equipment, here: Surroundings) -> list[Connection]:
    tools = (_tool(name, contract, equipment) for name, contract in equipment.contracts.items())
    return [*sorted(filter(None, tools), key=lambda each: (each.resource or "", each.name)), *_others(equipment, here)]


def _rules(host: Host) -> list[str]:
    ttl = f", which it honours for {duration(host.key_ttl)}" if host.key_ttl else ""
    stated = {
        f"These need an approval: {', '.join(host.approval)}.": host.approval,
        f"These only read: {', '.join(host.reads)}.": host.reads,
        f"A write has a key in {host.key_header or KEY_HEADER}{ttl}.": host.key_header or host.key_ttl,
        "It has a lookup.": host.lookup or any(route.lookup for route in host.routes.values()),
        "It is tunnelled, so only the connection is recorded.": host.tunnel,
        "It is scratch, so nothing done there is settled.": host.scratch,
    }
    return [rule for rule, holds in stated.items() if holds]


def _inventory(task: str | None, connections: list[Connection], policy: Policy, caveats: Sequence[str]) -> Inventory:
    rules = [HostRules(name, ["It is denied."]) for name in policy.deny_hosts]
    rules += [HostRules(name, _rules(host)) for name, host in policy.hosts.items()]
    undeclared = sum(bool(each.undeclared) for each in connections)
    return Inventory(task=task, connections=connections, undeclared=undeclared, caveats=[*caveats], host_rules=rules)


def of_settings(equipment: Equipment, here: Surroundings, caveats: Sequence[str]) -> Inventory:
    return _inventory(None, _connections(equipment, here), equipment.policy, caveats)


def of_task(provenance: Provenance, here: Surroundings, built_in: frozenset[str], caveats: Sequence[str]) -> Inventory:
    """All that the task ever had: a tool that has gone, or a sandbox that was looser, is listed too."""
    task = provenance.task
    built_in = built_in if task.setup.has_our_commands else frozenset()
    attempted: dict[str, list[Operation]] = defaultdict(list)
    for op in task.ledger.operations.values():
        if op.attempts:
            attempted[op.tool].append(op)
    commands = [op for name in routes.COMMAND_TOOLS for op in attempted[name] if op.external and op.owner is None]
    shell = task.authority.contracts.get("shell", Contract())
    equipment = Equipment(
        contracts={name: contract for name, contract in provenance.contracts.items() if name not in built_in},
        reach=provenance.reach,
        commands_leave=task.setup.has_workspace and task.setup.has_our_commands and shell.effect == "external",
        sandbox=provenance.sandbox,
        gateway=shell.accounted is not None if "shell" in task.authority.contracts else task.setup.gateway,
        model=task.setup.model,
        policy=task.authority.policy,
        actor=task.owner,
    )
    here = replace(here, secrets=list(dict.fromkeys([*here.secrets, *provenance.secrets])))
    found: dict[tuple[str, str], Connection] = {}
    for sandbox in dict.fromkeys([provenance.sandbox, *(provenance.sandboxes.get(op.id) for op in commands)]):
        ran = [op for op in commands if provenance.sandboxes.get(op.id) == sandbox]
        sealed = sandbox is not None and sandbox.sealed and task.setup.pool is None
        leave = bool(ran) or (equipment.commands_leave and not sealed)
        for each in _connections(replace(equipment, sandbox=sandbox, commands_leave=leave), here):
            key = each.kind, each.name
            if each.kind in ("commands", "network", "shared_folder"):
                found[key] = _with_use(task, found.get(key, each), ran)
            elif key not in found:
                found[key] = _as_recorded(provenance, each, attempted[each.name])
    if unseen := [op for op in commands if not traffic.is_watched(op)]:
        why = "ran unwatched or with the gateway off, and may have reached hosts that are not listed"
        caveats = [*caveats, f"These commands {why}: {memory.named(unseen)}."]
    return _inventory(task.id, [*found.values(), *_hosts(provenance.task)], equipment.policy, caveats)


def joined(tree: Sequence[Inventory], caveats: Sequence[str]) -> Inventory:
    """Those of a tree's tasks, as that of the first, its root. Only the root's events are named."""
    root = tree[0]
    alike: dict[tuple[str | None, ...], dict[str, Connection]] = defaultdict(dict)
    for inventory in tree:
        for each in inventory.connections:
            alike[each.kind, each.name, each.resource, *each.undeclared][inventory.task or ""] = each
    connections = [_as_one(by_task, root.task) for by_task in alike.values()] if tree[1:] else root.connections
    return replace(
        root,
        connections=connections,
        undeclared=sum(bool(each.undeclared) for each in connections),
        caveats=[*relatives.remarks({each.task or "": each.caveats for each in tree}), *caveats],
    )


def _as_one(by_task: Mapping[str, Connection], root: str | None) -> Connection:
    first, all_of_them = next(iter(by_task.values())), by_task.values()
    used = {
        op if task == root else f"{task} {op}": state
        for task, each in by_task.items()
        for op, state in (each.used or {}).items()
    }
    return replace(
        first,
        tasks=list(by_task),
        used=None if all(each.used is None for each in all_of_them) else used,
        events=first.events if root in by_task else [],
        reached=[way for way in get_args(Way) if any(way in each.reached for each in all_of_them)],
        notes=relatives.remarks({task: each.notes for task, each in by_task.items()}),
    )


def _ways(op: Operation) -> Iterator[tuple[str, Way]]:
    if op.write is not None and traffic.may_have_arrived(op):
        yield op.write.address.name, "written"
    yield from ((name, "read") for name in (op.traffic.reads if op.traffic else ()))
    yield from ((name, "connected") for name in traffic.connected_to(op))


def _hosts(task: Task) -> Iterator[Connection]:
    """Commands are the way to each, so it is they that need to be declared."""
    found: dict[str, list[tuple[Way, Operation]]] = defaultdict(list)
    for op in task.ledger.operations.values():
        for name, way in _ways(op):
            found[name].append((way, op))
    for name, uses in sorted(found.items()):
        ways = [way for way in get_args(Way) if any(way == its for its, _ in uses)]
        host = replace(_connection("host", name, Reach(name)), permits="", undeclared=[], reached=ways)
        yield _with_use(task, host, [*{op.id: op for _, op in uses}.values()])


def _with_use(task: Task, connection: Connection, ops: list[Operation]) -> Connection:
    used = {op.id: traffic.state(task, op) for op in ops}
    events = sorted([*connection.events, *(op.claimed_n for op in ops if op.claimed_n)])
    return replace(connection, used=(connection.used or {}) | used, events=events)


def _as_recorded(provenance: Provenance, connection: Connection, ops: list[Operation]) -> Connection:
    task, name, notes = provenance.task, connection.name, list(connection.notes)
    match connection.kind:
        case "tool":
            notes += [] if name in task.authority.contracts else ["The task no longer has it."]
            notes += [f"{op.id}, its revoke, is {op.state}." for op in ops if op.revokes]
            notes += [f"{op.id}, the undo of {op.undoes}, is {op.state}." for op in ops if op.undoes]
            revoked_by = connection.revoked_by and connection.revoked_by.replace("revoke ID ", f"revoke {task.id} ")
            connection = replace(connection, revoked_by=revoked_by, events=provenance.position(ev.ToolsLoaded))
            connection = _with_use(task, connection, [op for op in ops if not op.by_person])
        case "secret" if name in provenance.secrets:
            notes.append("It got out, and needs rotating.")
            connection = replace(connection, events=sorted({each.event for each in provenance.secrets[name]}))
        case "model":
            notes.append(f"It answered {counted(task.memory.turns, 'turn')}.")
            connection = replace(connection, events=provenance.position(ev.ModelReplied))
        case "store" if task.leases.withdrawal is not None:
            notes.append("The task's access is withdrawn.")
            connection = replace(connection, events=[provenance.withdrawals[-1][0]])
    return replace(connection, notes=notes)
