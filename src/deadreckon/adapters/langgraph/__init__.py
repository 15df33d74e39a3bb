"""LangGraph: `durable(create_agent(recorded(model), ledgered(tools)), task)`."""

from deadreckon.adapters.ledgered import current_call, needs_extra

with needs_extra("langgraph"):
    from deadreckon.adapters.langgraph.checkpointer import Checkpointer
    from deadreckon.adapters.langgraph.graph import durable
    from deadreckon.adapters.langgraph.tools import ledgered
    from deadreckon.adapters.langgraph.turns import recorded

__all__ = ["Checkpointer", "current_call", "durable", "ledgered", "recorded"]
