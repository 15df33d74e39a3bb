"""Settings from a command's flags."""

from typing import Any

from deadreckon.config.settings import Settings, load
from deadreckon.errors import UsageError


def with_implied(flags: dict[str, Any]) -> dict[str, Any]:
    if not (flags.get("sandbox_network") or flags.get("sandbox_shared")):
        return flags
    if flags["sandbox"] is False:
        raise UsageError("--allow-network and --share are about the sandbox, which --no-sandbox turns off")
    return flags | {"sandbox": True}


def from_flags(flags: dict[str, Any]) -> Settings:
    """With these flags over the environment and the file."""
    return load(**with_implied(flags))
