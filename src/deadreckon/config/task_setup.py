"""The parts of a task's setup that a user has stated, by one rule for every client."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from deadreckon.config.settings import Settings, anchored_model, anchored_tools, current_directory, current_options
from deadreckon.errors import UsageError
from deadreckon.projections.decide.setup_changes import merged
from deadreckon.schemas.values import DEFAULT_EXCLUDES, Setup

LIMITS = ("max_turns", "max_tokens", "max_cost")
OF_ANY_TASK = (*LIMITS, "exclude", "cachedir_tag", "config")
"""Also of one whose loop is a program."""
OF_COMMANDS_AND_MODELS = ("compact_at", "outage_seconds", "command_timeout", "sandbox", "gateway")
RECORDED = (*OF_ANY_TASK, "model", "tools", *OF_COMMANDS_AND_MODELS)


def stated(settings: Settings, names: Collection[str] = RECORDED, task: Setup | None = None) -> dict[str, Any]:
    """Those of these settings that are set. `task` is the setup that they are to change, if there is one."""
    implied = {"config": settings.config is not None, "exclude": not settings.default_excludes}
    changes = {name: _value(settings, name) for name in names if name in settings.given or implied.get(name)}
    if "sandbox" in changes and not settings.sandbox and "sandbox" not in settings.overridden:
        del changes["sandbox"]  # a settings file may be the agent's own work
    if task is not None and _is_in_reach(settings.config, task):
        overridden = settings.overridden
        changes = {name: each for name, each in changes.items() if name in overridden or _is_safe(task, name, each)}
    return changes | ({"directory": str(current_directory())} if "tools" in changes else {})


def _value(settings: Settings, name: str) -> Any:
    match name:
        case "model":
            return anchored_model(settings.model or "")
        case "tools":
            return anchored_tools(settings.tools)
        case "exclude":
            return (*(DEFAULT_EXCLUDES if settings.default_excludes else ()), *settings.exclude)
        case "config":
            return str(settings.config)
        case "sandbox":
            return settings.sandbox_terms
        case "max_cost":
            return settings.cost_limit
    return getattr(settings, name)


def _is_in_reach(config: Path | None, task: Setup) -> bool:
    folders = (task.workspace, *(task.sandbox.shared if task.sandbox else ()))
    return config is not None and any(folder and config.is_relative_to(folder) for folder in folders)


def _is_safe(task: Setup, name: str, value: Any) -> bool:
    """Whether a file that the task could have written may make this change: it gives the task nothing more."""
    if name in LIMITS:
        return value is not None and ((limit := getattr(task, name)) is None or value <= limit)
    if name == "gateway":
        return bool(value)
    return name not in ("tools", "exclude", "cachedir_tag", "config") and (name != "sandbox" or task.sandbox is None)


def changed(task: Setup, changes: dict[str, Any], settings: Settings) -> tuple[Setup, dict[str, Any]]:
    """The setup with these changes and today's model options, and the fields in which it then differs."""
    try:
        setup = merged(task, changes)
        if not setup.own_loop:
            setup = merged(setup, current_options(setup, settings))
    except ValueError as error:
        raise UsageError(f"the task's options are not valid: {error}") from None
    names = (name for name in Setup.__struct_fields__ if getattr(setup, name) != getattr(task, name))
    return setup, {name: getattr(setup, name) for name in names}
