"""Loads a user's tools from files and modules."""

import hashlib
import importlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from deadreckon.bus.ports import Machine
from deadreckon.config.settings import is_file_reference
from deadreckon.errors import DeadreckonError, ToolError, UsageError, describe
from deadreckon.schemas import limits
from deadreckon.tools.definition import Tool
from deadreckon.tools.programs import Program, agent

logger = logging.getLogger(__name__)

BUILT_IN = frozenset(
    {"shell", "read_file", "write_file", "edit_file", "read_result", "sleep", "start_job", "job_output", "stop_job"}
)
_importing = threading.Lock()


def _add_to_path(folder: str) -> None:
    # Last, so that a file in the workspace cannot shadow a library that we import later.
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def _run_file(path: Path) -> ModuleType:
    """Run the file, once for each version of it."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ToolError(f"cannot read the tools file {path}: {error.strerror}") from error
    name = f"deadreckon_tools_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        _add_to_path(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_reference(reference: str, directory: str | None) -> ModuleType:
    try:
        if is_file_reference(reference):
            return _run_file(Path(reference))
        if directory is not None:
            _add_to_path(directory)
        return importlib.import_module(reference)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == reference]
        if isinstance(error, DeadreckonError) and not lines:
            raise
        where = f"{reference}, line {lines[-1]}" if lines else reference
        cause = str(error) if isinstance(error, DeadreckonError) else describe(error)
        if isinstance(error, ModuleNotFoundError):
            cause += f". Tools import from deadreckon's own environment, {sys.prefix}"
        raise ToolError(f"the tools in {where} do not load: {cause}") from error


def load_tools(references: Iterable[str], directory: str | None) -> dict[str, Tool[..., Any]]:
    tools: dict[str, Tool[..., Any]] = {}
    for reference in references:
        with _importing:
            values = vars(import_reference(reference, directory)).values()
            found = [value for value in values if isinstance(value, Tool) and value is not agent]
        if not found:
            raise ToolError(f"{reference} holds no tools. Put @tool or @program, from deadreckon, on a function.")
        for tool in found:
            if tool.name in BUILT_IN or tools.setdefault(tool.name, tool) is not tool:
                raise ToolError(f"{reference}: there is a tool named {tool.name} already. Rename one, or pass name=.")
            _ = tool.contract  # refuses a contract that makes no sense
    if len(tools) > limits.TOOLS_PER_TASK:
        raise ToolError(f"{len(tools)} tools are past the limit of {limits.TOOLS_PER_TASK} for one task")
    return tools


class ToolFiles:
    """Loads them anew only once a file has changed, since that takes a thread and each run of a program asks."""

    def __init__(self, references: Sequence[str], directory: str | None, machine: Machine) -> None:
        self._references, self._directory, self._machine = references, directory, machine
        self._loaded: tuple[object, dict[str, Tool[..., Any]]] | None = None

    async def tools(self) -> dict[str, Tool[..., Any]]:
        version: object = object()
        with suppress(OSError):  # which loading them explains
            files = map(os.stat, filter(is_file_reference, self._references))
            version = [(each.st_ino, each.st_ctime_ns, each.st_size) for each in files]
        if self._loaded is None or self._loaded[0] != version:
            self._loaded = version, await self._load()
        return self._loaded[1]

    async def _load(self) -> dict[str, Tool[..., Any]]:
        try:
            return await self._machine.in_thread(partial(load_tools, self._references, self._directory))
        except ToolError as error:  # an edit that is half done must not fail each task that wakes meanwhile
            if self._loaded is None:
                raise
            logger.warning("%s. Programs run as they were before that edit.", error)
            return self._loaded[1]


def program_named(name: str, tools: dict[str, Tool[..., Any]]) -> Program[..., Any]:
    if isinstance(found := tools.get(name), Program):
        return found
    if found is not None:
        raise UsageError(f"{name} is a tool. A program has @deadreckon.program, and takes its task first.")
    known = ", ".join(each.name for each in tools.values() if isinstance(each, Program)) or "none"
    raise UsageError(f"there is no program {name!r}. There are: {known}. Name its file with --tools.")
