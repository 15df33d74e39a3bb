"""Finds the model that a task names. An SDK is imported only when its model is asked."""

import os
from pathlib import Path

from deadreckon.errors import ModelError
from deadreckon.services.agent.model import Model
from deadreckon.services.agent.script_model import ScriptModel
from deadreckon.settings import split_model

_NO_KEY = "To try your tools with no model, script:FILE plays a JSON list of replies."


def check(spec: str) -> None:
    """Refuse a model that cannot work, without asking it."""
    provider, _ = split_model(spec)
    if provider == "openai" and not (os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL")):
        raise ModelError(
            f"{spec} needs a key. Set OPENAI_API_KEY, or OPENAI_BASE_URL for a server that needs none. {_NO_KEY}"
        )
    if provider == "anthropic" and not (os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")):
        raise ModelError(f"{spec} needs a key. Set ANTHROPIC_API_KEY. {_NO_KEY}")


def open_model(spec: str) -> Model:
    check(spec)
    provider, name = split_model(spec)
    if provider == "openai":
        from deadreckon.services.agent.openai_model import OpenAIModel

        return OpenAIModel(name)
    if provider == "anthropic":
        from deadreckon.services.agent.anthropic_model import AnthropicModel

        return AnthropicModel(name)
    return ScriptModel(Path(name))
