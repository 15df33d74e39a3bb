"""How a task's recorded setup changes: by the fields that someone states, and by nothing else."""

from collections.abc import Mapping
from typing import Any

import msgspec

from deadreckon.schemas.values import Setup


def merged(setup: Setup, changes: Mapping[str, Any]) -> Setup:
    """Raises ValueError if a change is not valid."""
    if unknown := sorted(changes.keys() - set(Setup.__struct_fields__)):
        raise ValueError(f"a setup has no field {unknown[0]}")
    in_place = {"source": None} if changes.get("workspace") is not None else {}
    try:
        return msgspec.convert(msgspec.to_builtins(setup) | in_place | msgspec.to_builtins(changes), Setup)
    except TypeError as error:
        raise ValueError(str(error)) from error
