"""Holds a block's contracts against every tool that a run could reach."""

from collections.abc import Iterable
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff
from agents._run_state_agent_identity import _iter_agent_graph

from deadreckon.adapters.matching import HAS_ITS_OWN, Matching
from deadreckon.adapters.openai_agents.tools import Ours, is_agent
from deadreckon.errors import UsageError


def match_tools(matching: Matching, tools: Iterable[agents.Tool]) -> None:
    for tool in tools:
        if not isinstance(tool, FunctionTool):
            matching.cannot_bind(tool.name, "does not run on the ledger. Offer it as a function tool")
        elif is_agent(tool):
            matching.cannot_bind(tool.qualified_name, "is an agent. Give contracts to that agent's own tools")
        elif isinstance(tool.on_invoke_tool, Ours):
            matching.cannot_bind(tool.qualified_name, HAS_ITS_OWN)
        else:
            matching.found(tool.qualified_name)


def match_graph(matching: Matching, root: Agent[Any]) -> None:
    """Through handoffs and agents as tools. A tool that is not enabled now counts too."""
    for agent in _iter_agent_graph(root):
        match_tools(matching, agent.tools)
        for target in agent.handoffs:
            name = target.tool_name if isinstance(target, Handoff) else Handoff.default_tool_name(target)
            matching.cannot_bind(name, "is a handoff. Give contracts to the next agent's own tools")


async def match_servers(matching: Matching, root: Agent[Any], context: Any) -> None:
    """The MCP tools of the agents that may come later."""
    for agent in _iter_agent_graph(root):
        if matching.unmatched and agent is not root:
            match_tools(matching, await agent.get_mcp_tools(context))


def refuse_unapproved(matching: Matching, tools: Iterable[agents.Tool]) -> None:
    """For an agent that runs inside a tool, where no contract applies."""
    for tool in tools:
        name = tool.qualified_name if isinstance(tool, FunctionTool) else tool.name
        if name in matching.need_approval:
            raise UsageError(
                f"{name} needs approval, but its agent runs inside a tool, where nothing is recorded or approved. "
                "Offer that agent with agent.as_tool(...), or hand off to it."
            )
        matching.before_call(name)
