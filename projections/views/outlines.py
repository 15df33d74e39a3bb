"""A report and an inventory, each as an outline for people."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from deadreckon.projections.views import routes
from deadreckon.projections.views.documents import Bullet, Document, Line, Section
from deadreckon.projections.views.inventory import Connection, Inventory, Kind
from deadreckon.projections.views.report.access import Access
from deadreckon.projections.views.report.assembly import Need, Report
from deadreckon.projections.views.report.changes import Change
from deadreckon.projections.views.report.files import Reset
from deadreckon.schemas import limits
from deadreckon.schemas.wording import counted, some_of

T = TypeVar("T", Reset, Change, Access, Need)

_STANDINGS = {"stands": "REMAINS", "unknown": "UNKNOWN", "exposed": "EXPOSED", "ruled_out": "ruled out"}
_STANDINGS |= {"unrecorded": "UNRECORDED"}
_ACCESS = {"withdrawn": "withdrawn", "ending": "ENDING", "unknown": "UNKNOWN", "open": "NOT WITHDRAWN"}
_GROUPS: dict[str, tuple[Kind, ...]] = {
    "Tools": ("tool",),
    "What commands can reach": ("commands", "network", "shared_folder"),
    "Hosts that commands reached": ("host",),
    "Secrets and signed-in accounts": ("secret", "account"),
    "What deadreckon itself uses": ("model", "store", "log"),
}


def _caveats(texts: list[str]) -> list[Section]:
    return [Section("What this does not cover", [Bullet(text) for text in texts])] if texts else []


def _commands(commands: list[str]) -> list[Line]:
    more = [Line(f"and {len(rest)} more, which --json lists")] if (rest := commands[limits.LISTED_PATHS :]) else []
    return [*(Line(code=command) for command in commands[: limits.LISTED_PATHS]), *more]


def _reset(reset: Reset) -> Bullet:
    lines = [Line("in", reset.folder)] if reset.folder else []
    lines += [Line(path.outcome, path.path) for path in reset.paths[: limits.LISTED_PATHS]]
    if more := reset.more_paths + len(reset.paths[limits.LISTED_PATHS :]):
        lines.append(Line(f"and {more} more paths"))
    lines += [Line("NOT returned:", what) for what in reset.not_returned]
    lines += [Line("what was replaced is saved:", reset.saved)] if reset.saved else []
    return Bullet(reset.text, lines, reset.events)


def _change(change: Change) -> Bullet:
    what = change.tool if change.request is None else "push" if change.request.refs else change.request.method
    subject = f"{change.op} {what}" + (f" at {change.resource}" if change.resource else "")
    lines = [Line(change.text)]
    lines += [Line(label, code) for label, code in (("asked:", change.args), ("receipt:", change.receipt)) if code]
    lines += [Line(f"sent by {change.parent}:", change.command)] if change.command else []
    lines += [Line(f"Route: {routes.NAMES[change.route]}. {change.advice}")] if change.remains else []
    standing = _STANDINGS.get(change.standing, change.standing)
    standing += " IN PART" if change.partly and change.standing == "stands" else ""
    title = f"{standing}: {subject if change.op else change.resource}"
    return Bullet(title, [*lines, *_commands(change.commands)], change.events)


def _long_maps(changes: list[Change]) -> Iterator[list[Change]]:
    """The items that simply happened. Any other keeps an entry of its own."""
    alike: dict[tuple[str, str], list[Change]] = {}
    for change in changes:
        if change.batch is not None and change.standing == "stands" and not (change.duplicates or change.partly):
            alike.setdefault((change.batch, change.text), []).append(change)
    return (items for items in alike.values() if items[limits.LISTED_ITEMS :])


def _map(items: list[Change]) -> Bullet:
    first = items[0]
    title = f"REMAINS: {len(items)} items of the map {first.batch}, by {first.tool}"
    lines = [Line(f"Of each: {first.text}"), Line(f"Route: {routes.NAMES[first.route]}. {first.advice}")]
    lines += [Line(f"{each.op} (event {each.events[0]})", each.args) for each in items[: limits.LISTED_ITEMS]]
    lines += [Line(f"and {len(items) - limits.LISTED_ITEMS} more, which --json lists")]
    lines += [Line("for the first:", command) for command in first.commands]
    return Bullet(title + (f" at {first.resource}" if first.resource else ""), lines)


def _changes(changes: list[Change]) -> Iterator[Bullet]:
    """Commands are many and alike, so those of which the same is true share an entry."""
    alike: dict[tuple[str, str | None], list[Change]] = {}
    maps = list(_long_maps(changes))
    mapped = {each.op for items in maps for each in items}
    yield from map(_map, maps)
    for change in sorted((each for each in changes if each.op not in mapped), key=lambda each: not each.remains):
        if change.standing == "unrecorded" or (change.connections and change.standing == "stands"):
            alike.setdefault((change.text, change.resource), []).append(change)
        else:
            yield _change(change)
    for (text, resource), group in alike.items():
        route = f"Route: {routes.NAMES[group[0].route]}. " if group[0].route else ""
        title = f"{_STANDINGS[group[0].standing]}: {counted(len(group), 'command')}"
        title += f" at {resource}" if resource else ""
        lines = [Line(("Of each: " if group[1:] else "") + text), Line(route + group[0].advice)]
        yield Bullet(title, [*lines, *(Line(f"{each.op} (event {each.events[0]})", each.args) for each in group)])


def _access(found: list[Access]) -> Iterator[Bullet]:
    for each in found:
        yield Bullet(
            f"{_ACCESS[each.state]}: {each.subject}", [Line(each.text), *_commands(each.commands)], each.events
        )


def _needs(found: list[Need]) -> Iterator[Bullet]:
    return (Bullet(each.text, [*map(Line, each.evidence), *_commands(each.commands)], each.events) for each in found)


def _by_task(report: Report, findings: Sequence[T], show: Callable[[list[T]], Iterable[Bullet]]) -> list[Bullet]:
    """In a tree each entry names its task, whose operations and events it means."""
    grouped: dict[str, list[T]] = {}
    for each in findings:
        grouped.setdefault(each.task, []).append(each)
    return [
        bullet._replace(title=f"{task}: {bullet.title}") if report.descendants else bullet
        for task, its in grouped.items()
        for bullet in show(its)
    ]


def _access_of_tree(report: Report) -> list[Bullet]:
    """Tasks of which the same is true share an entry, with the events and commands of the first."""
    alike: dict[tuple[str, ...], list[Access]] = {}
    for each in report.access:
        is_job = each.subject.startswith("job-")
        alike.setdefault((each.subject, each.state, each.text, each.task if is_job else ""), []).append(each)
    bullets = []
    for first, *others in alike.values():
        (bullet,) = _by_task(report, [first], _access)
        also = [Line(f"The same in: {some_of([each.task for each in others])}")] if others else []
        bullets.append(bullet._replace(lines=[*bullet.lines, *also]))
    return bullets


def _tree(report: Report) -> list[Section]:
    """Those that did not simply complete come first."""
    tasks = sorted(report.descendants, key=lambda each: each.status == "completed")
    bullets = [
        Bullet(f"{each.task}: {each.status}", [Line(f"child of {each.parent}:", each.prompt)] if each.parent else [])
        for each in tasks[: limits.LISTED_PATHS]
    ]
    bullets += [Bullet(f"and {more} more, which --json lists")] if (more := len(tasks) - len(bullets)) else []
    return [Section("Which tasks below it does this cover?", bullets)] if tasks else []


def of_report(report: Report) -> Document:
    files = _by_task(report, report.files, lambda resets: map(_reset, resets))
    changes, needs = _by_task(report, report.changes, _changes), _by_task(report, report.needs, _needs)
    parent = report.parent and f"It is a child of {report.parent}."
    as_of = f"As of event {report.as_of}, {report.time:%Y-%m-%d %H:%M:%S} UTC."
    return Document(
        f"Report on {report.task}: {report.status}",
        [line for line in (report.reason, report.prompt and f"Prompt: {report.prompt}", parent, as_of) if line],
        [
            Section("Which files returned?", files, "No restore or rewind is on record."),
            Section("Which remote changes remain?", changes, "No outside action is on record."),
            Section("Which access was withdrawn?", _access_of_tree(report), "None is on record."),
            Section("What still needs a person?", needs, "Nothing."),
            *_tree(report),
            *_caveats(report.caveats),
        ],
    )


def _connection(each: Connection) -> Bullet:
    def said(option: str, value: str | None) -> str | None:
        return "UNDECLARED" if option in each.undeclared else value

    reversible = None if each.reversible is None else "yes" if each.reversible else "NO"
    states = Counter((each.used or {}).values())
    facts = {
        "tasks": some_of(each.tasks),
        "permits": each.permits,
        "reached": ", ".join(each.reached),
        "effect": said("effect", None),
        "revoked by": said("revoked_by", each.revoked_by),
        "activity log": said("activity_log", each.activity_log),
        "reversible": said("reversible", reversible),
        "route": each.route and routes.NAMES[each.route],
        "used": None if each.used is None else ", ".join(f"{n} {state}" for state, n in states.items()) or "never",
    }
    lines = [Line(f"{label}: {value}") for label, value in facts.items() if value]
    title = f"{each.name}: {each.resource or 'UNDECLARED resource'}" if each.name != each.resource else each.name
    return Bullet(title, [*lines, *map(Line, each.notes)], each.events)


def _gap(each: Connection) -> Bullet:
    in_file = Line("Give them in deadreckon.toml, under", f"[connections.{json.dumps(each.name, ensure_ascii=False)}]")
    remedy = Line("Give them to", "@tool or .declare()") if each.kind == "tool" else in_file
    return Bullet(f"{each.name} lacks {', '.join(each.undeclared)}", [remedy])


def of_inventory(inventory: Inventory) -> Document:
    connections = inventory.connections
    gaps = [_gap(each) for each in connections if each.undeclared]
    groups = [
        Section(title, [_connection(each) for each in connections if each.kind in kinds], "None.")
        for title, kinds in _GROUPS.items()
        if inventory.task or "host" not in kinds
    ]
    rules = [Bullet(each.name, [*map(Line, each.rules)]) for each in inventory.host_rules]
    groups += [Section("What the policy says of hosts", rules)] if rules else []
    return Document(
        f"Inventory of {inventory.task or 'the settings here'}",
        [f"{len(connections)} connections leave the recovery boundary. Not fully declared: {inventory.undeclared}."],
        [*groups, Section("Undeclared", gaps, "Nothing."), *_caveats(inventory.caveats)],
    )
