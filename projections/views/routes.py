"""How a change outside the workspace is put right, since no reset does that."""

from deadreckon.schemas.contracts import Contract, Reach, Route

COMMAND_TOOLS = ("shell", "start_job")

NAMES: dict[Route | None, str] = {
    "compensate": "compensate",
    "restore_separately": "restore separately",
    "send_correction": "send a correction",
    "rotate_secret": "rotate a secret",
    None: "no route is declared",
}

_BY_HAND: dict[Route | None, str] = {
    "compensate": "Reverse it at the service. The tool has no undo.",
    "restore_separately": "No snapshot holds it. Restore it from the resource's own backup or history.",
    "send_correction": "It cannot be taken back. Tell those whom it reached.",
    "rotate_secret": "Replace the secret, and revoke the old value.",
    None: "Look at the service, and decide. The tool has no undo and does not say whether it is reversible.",
}


def route(contract: Contract, reach: Reach) -> Route | None:
    if reach.route is not None:
        return reach.route
    if reach.reversible is False:
        return "send_correction"
    return "compensate" if contract.undo or reach.reversible else None


def advice(contract: Contract, reach: Reach) -> str:
    if not contract.undo:
        return _BY_HAND[route(contract, reach)]
    if reach.reversible is False:
        return "The tool's undo does not reverse all of it. " + _BY_HAND[route(contract, reach)]
    return "No reset reaches it. The tool's undo does."
