"""The OpenAI Agents SDK: `with durable(task):` around the `Runner` calls that you have."""

from deadreckon.adapters.ledgered import current_call, needs_extra

with needs_extra("openai-agents"):
    from deadreckon.adapters.openai_agents.runner import durable
    from deadreckon.adapters.openai_agents.session import TaskSession
    from deadreckon.adapters.openai_agents.tools import as_function_tool

__all__ = ["TaskSession", "as_function_tool", "current_call", "durable"]
