"""The tools that an agent has, whether or not it offers them at this step."""

from typing import Any

from pydantic_ai import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    RunContext,
    WrapperToolset,
)
from pydantic_ai.toolsets import DynamicToolset


class Declared:
    def __init__(self, ctx: RunContext[Any]) -> None:
        self._ctx = ctx
        self.may_grow = False
        """Whether a function makes a toolset anew at each step."""

    async def names(self, toolset: AbstractToolset[Any]) -> set[str]:
        """As the model would call them."""
        match toolset:
            case CombinedToolset():
                return {name for each in toolset.toolsets for name in await self.names(each)}
            case PrefixedToolset():
                return {f"{toolset.prefix}_{name}" for name in await self.names(toolset.wrapped)}
            case RenamedToolset():
                renamed = {old: new for new, old in toolset.name_map.items()}
                return {renamed.get(name, name) for name in await self.names(toolset.wrapped)}
            case WrapperToolset():
                return await self.names(toolset.wrapped)
            case FunctionToolset():
                return set(toolset.tools)
            case DynamicToolset():
                self.may_grow |= toolset.per_run_step
                return set() if toolset._toolset is None else await self.names(toolset._toolset)
        return set(await toolset.get_tools(self._ctx))
