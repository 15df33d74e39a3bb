"""An inventory as an outline for people."""

import json
from collections import Counter

from deadreckon.cli.documents import Bullet, Document, Line, Section, caveats
from deadreckon.projections.views import routes
from deadreckon.projections.views.inventory import Connection, Inventory, Kind

_GROUPS: dict[str, tuple[Kind, ...]] = {
    "Tools": ("tool",),
    "What commands can reach": ("commands", "network", "shared_folder"),
    "Secrets and signed-in accounts": ("secret", "account"),
    "What deadreckon itself uses": ("model", "store", "log"),
}


def _connection(each: Connection) -> Bullet:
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
    return Bullet(title, [*lines, *map(Line, each.notes)], each.events)


def of_inventory(inventory: Inventory) -> Document:
    connections = inventory.connections
    gaps = [
        Bullet(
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
        [*groups, Section("Undeclared", gaps, "Nothing."), *caveats(inventory.caveats)],
    )
