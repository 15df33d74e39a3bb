"""The forms `${...}` in settings. Each is filled in or refused, and never passed on as text."""

import os
import re

from deadreckon.config.settings import command_environment
from deadreckon.errors import ToolError
from deadreckon.schemas.values import shorten

_FORM = re.compile(
    r"\$\$\{|\$\{(?:env:)?(?P<variable>\w+)(?::-(?P<default>[^{}]*))?\}|(?P<unknown>\$\{[^}\s]*\}?)",
)


def expanded(table: str, text: str) -> str:
    """With ${VARIABLE}, ${env:VARIABLE} and ${VARIABLE:-default} filled in. $${ stands for the text ${."""

    def value(match: re.Match[str]) -> str:
        if match["unknown"]:
            raise ToolError(
                f"[{table}] cannot fill in {shorten(match[0], 60)}. Write ${{VARIABLE}}, ${{env:VARIABLE}} or "
                "${VARIABLE:-default}, with none inside another, or $${ for the text ${."
            )
        if (variable := match["variable"]) is None:
            return "${"
        if not command_environment({variable: ""}):
            raise ToolError(
                f"[{table}] asks for {variable}, but no server gets deadreckon's credentials or the model's. "
                "Put a key of the server's own in a variable with another name."
            )
        if (filled := os.environ.get(variable) or match["default"]) is None:
            raise ToolError(
                f"[{table}] needs the environment variable {variable}, which is not set. "
                f"Set it, or write the value in the place of {match[0]}."
            )
        return filled

    return _FORM.sub(value, text)


def literal(text: str) -> str:
    """What `expanded` turns into this text."""
    return text.replace("${", "$${")


def refuse_forms(where: str, text: str) -> None:
    """For a place where nothing is filled in."""
    if "${" in text:
        raise ToolError(f"{where}: {shorten(text[text.index('${') :], 60)} is not filled in there. Write the value.")
