"""Reports and inventories as outlines for people."""

import json
from collections import Counter
from collections.abc import Iterator

from deadreckon.cli.documents import Document, Entry, Line, Section
from deadreckon.projections import routes
from deadreckon.projections.inventory import Connection, Inventory, Kind
from deadreckon.projections.report import Report
from deadreckon.projections.report_changes import Change
from deadreckon.projections.report_files import Reset
from deadreckon.schemas import limits

_STANDINGS = {"stands": "REMAINS", "unknown": "UNKNOWN", "exposed": "EXPOSED", "ruled_out": "ruled out"}
_ACCESS = {"withdrawn": "withdrawn", "ending": "ENDING", "unknown": "UNKNOWN", "open": "NOT WITHDRAWN"}
_GROUPS: dict[str, tuple[Kind, ...]] = {
    "Tools": ("tool",),
    "What commands can reach": ("commands", "network", "shared_folder"),
    "Secrets and signed-in accounts": ("secret", "account"),
    "What deadreckon itself uses": ("model", "store", "log"),
}


def _commands(commands: list[str]) -> list[Line]:
    return [Line(code=command) for command in commands]


def _caveats(caveats: list[str]) -> list[Section]:
    return [Section("What this does not cover", [Entry(caveat) for caveat in caveats])] if caveats else []


def _reset(reset: Reset) -> Entry:
    lines = [Line("in", reset.folder)] if reset.folder else []
    lines += [Line(path.outcome, path.path) for path in reset.paths[: limits.LISTED_PATHS]]
    if more := reset.more_paths + len(reset.paths[limits.LISTED_PATHS :]):
        lines.append(Line(f"and {more} more paths"))
    lines += [Line("NOT returned:", what) for what in reset.not_returned]
    lines += [Line("what was replaced is saved:", reset.saved)] if reset.saved else []
    return Entry(reset.text, lines, reset.events)


def _change(change: Change) -> Entry:
    subject = f"{change.op} {change.tool}" + (f" at {change.resource}" if change.resource else "")
    lines = [Line(change.text)]
    lines += [Line(label, code) for label, code in (("asked:", change.args), ("receipt:", change.receipt)) if code]
    lines += [Line(f"Route: {routes.NAMES[change.route]}. {change.advice}")] if change.remains else []
    title = f"{_STANDINGS.get(change.standing, change.standing)}: {subject if change.op else change.resource}"
    return Entry(title, [*lines, *_commands(change.commands)], change.events)


def _changes(changes: list[Change]) -> Iterator[Entry]:
    """Commands are many and alike, so those of which the same is true share an entry."""
    alike: dict[tuple[str, str | None], list[Change]] = {}
    for change in sorted(changes, key=lambda each: not each.remains):
        if change.standing == "unrecorded":
            alike.setdefault((change.text, change.resource), []).append(change)
        else:
            yield _change(change)
    for (text, resource), group in alike.items():
        route = f"Route: {routes.NAMES[group[0].route]}. " if group[0].route else ""
        title = f"UNRECORDED: {len(group)} command{'s' if group[1:] else ''}" + (f" at {resource}" if resource else "")
        lines = [Line(("Of each: " if group[1:] else "") + text), Line(route + group[0].advice)]
        yield Entry(title, [*lines, *(Line(f"{each.op} (event {each.events[0]})", each.args) for each in group)])


def of_report(report: Report) -> Document:
    access = [
        Entry(f"{_ACCESS[each.state]}: {each.subject}", [Line(each.text), *_commands(each.commands)], each.events)
        for each in report.access
    ]
    needs = [Entry(n.text, [*map(Line, n.evidence), *_commands(n.commands)], n.events) for n in report.needs]
    return Document(
        f"Report on {report.task}: {report.status}",
        [
            *([report.reason] if report.reason else []),
            *([f"Prompt: {report.prompt}"] if report.prompt else []),
            f"As of event {report.as_of}, {report.time:%Y-%m-%d %H:%M:%S} UTC.",
        ],
        [
            Section("Which files returned?", list(map(_reset, report.files)), "No restore or rewind is on record."),
            Section("Which remote changes remain?", list(_changes(report.changes)), "No outside action is on record."),
            Section("Which access was withdrawn?", access, "None is on record."),
            Section("What still needs a person?", needs, "Nothing."),
            *_caveats(report.caveats),
        ],
    )


def _connection(each: Connection) -> Entry:
    def said(option: str, value: str | None) -> str | None:
        return "UNDECLARED" if option in each.undeclared else value

    reversible = None if each.reversible is None else "yes" if each.reversible else "NO"
    states = Counter((each.used or {}).values())
    facts = {
        "permits": each.permits,
        "effect": said("effect", None),
        "revoked by": said("revoked_by", each.revoked_by),
        "activity log": said("activity_log", each.activity_log),
        "reversible": said("reversible", reversible),
        "route": each.route and routes.NAMES[each.route],
        "used": None if each.used is None else ", ".join(f"{n} {state}" for state, n in states.items()) or "never",
    }
    lines = [Line(f"{label}: {value}") for label, value in facts.items() if value]
    title = f"{each.name}: {each.resource or 'UNDECLARED resource'}" if each.name != each.resource else each.name
    return Entry(title, [*lines, *map(Line, each.notes)], each.events)


def of_inventory(inventory: Inventory) -> Document:
    connections = inventory.connections
    gaps = [
        Entry(
            f"{each.name} lacks {', '.join(each.undeclared)}",
            [Line("Give them to", "@tool or .declare()")]
            if each.kind == "tool"
            else [
                Line(
                    "Give them in deadreckon.toml, under", f"[connections.{json.dumps(each.name, ensure_ascii=False)}]"
                )
            ],
        )
        for each in connections
        if each.undeclared
    ]
    groups = [
        Section(title, [_connection(each) for each in connections if each.kind in kinds], "None.")
        for title, kinds in _GROUPS.items()
    ]
    return Document(
        f"Inventory of {inventory.task or 'the settings here'}",
        [f"{len(connections)} connections leave the recovery boundary. Not fully declared: {inventory.undeclared}."],
        [*groups, Section("Undeclared", gaps, "Nothing."), *_caveats(inventory.caveats)],
    )
