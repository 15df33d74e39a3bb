"""pydantic-ai: `Agent(..., capabilities=[Durability()])` is durable whenever it runs inside `client.task(...)`."""

from deadreckon.adapters.ledgered import current_call, needs_extra

with needs_extra("pydantic-ai"):
    from deadreckon.adapters.pydantic_ai.capability import Durability

__all__ = ["Durability", "current_call"]
