"""Finds the model that a task names, and its prices. An SDK is imported only when its model is asked."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from deadreckon.errors import ModelError
from deadreckon.schemas.addresses import split_model, without_login
from deadreckon.schemas.values import Api, Setup, Usage
from deadreckon.services.agent.apis import tool_schemas
from deadreckon.services.agent.model import Model
from deadreckon.services.agent.script_model import ScriptModel
from deadreckon.tools.definition import Tool

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# Behind a gateway of the user's own, these names still cost what their makers ask. An open model may cost nothing.
_CLOSED_MODELS = {"claude": "anthropic", "gemini": "google", "gpt-oss": None, "gpt": "openai", "o1": "openai"}
_CLOSED_MODELS |= {"o3": "openai", "o4": "openai", "grok": "x-ai"}
_NO_KEY = "To try your tools with no model, script:FILE plays a JSON list of replies."
_HOME_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_APIS: dict[str, Api] = {"anthropic": "messages", "openai-responses": "responses", "openai-chat": "chat"}


@dataclass(frozen=True)
class PriceListing:
    provider: "Provider"
    model: "ModelInfo"

    def cost(self, usage: Usage, terms: dict[str, str]) -> float | None:
        """None if the server counted nothing."""
        import genai_prices

        if not usage.input_tokens + usage.output_tokens:
            return None
        counts = {
            "input_tokens": max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        }
        counts |= {"cache_write_1h_tokens": usage.cache_write_tokens} if terms.get("cache_ttl") == "1h" else {}
        price = self.model.calc_price(genai_prices.Usage(**counts), self.provider, price_context=terms)
        return float(price.total_price)


@cache
def find_listing(name: str, url: str) -> PriceListing | None:
    """From the data in the package genai-prices; nothing is fetched. The first call imports for a third of a second."""
    from genai_prices.data_snapshot import get_snapshot

    with suppress(LookupError):
        return PriceListing(*get_snapshot().find_provider_model(name, None, None, url))
    bare = name.rpartition("/")[2].lower()
    if maker := next((maker for start, maker in _CLOSED_MODELS.items() if bare.startswith(start)), None):
        with suppress(LookupError):
            return PriceListing(*get_snapshot().find_provider_model(bare, None, maker, None))
    return None


@dataclass(frozen=True)
class ModelEndpoint:
    """Where a model is asked, by this process's environment."""

    api: Api
    name: str
    url: str
    is_makers: bool
    """Whether the server is OpenAI's or Anthropic's own."""
    key_variable: str

    @property
    def listing(self) -> PriceListing | None:
        return find_listing(self.name, self.url)


def endpoint(spec: str) -> ModelEndpoint | None:
    """None for a script."""
    provider, name = split_model(spec)
    if (maker := provider.partition("-")[0]) not in _HOME_URLS:
        return None
    variable = f"{maker.upper()}_BASE_URL"
    url = os.environ.get(variable) or _HOME_URLS[maker]
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must begin with http:// or https://, and name a host")
    except ValueError as error:
        raise ModelError(f"{variable} is {without_login(url)!r}, which is no address: {error}") from error
    is_makers = f".{parts.hostname}".endswith(f".{urlsplit(_HOME_URLS[maker]).hostname}")
    api = _APIS.get(provider) or ("responses" if is_makers else "chat")
    return ModelEndpoint(api, name, url, is_makers, f"{maker.upper()}_API_KEY")


def check(setup: Setup) -> None:
    """Refuse a model that cannot work, without asking it."""
    _check_key(setup.model)
    check_price(setup)


def _check_key(spec: str) -> None:
    if (where := endpoint(spec)) is None or os.environ.get(where.key_variable):
        return
    if where.api != "messages" and where.is_makers:
        raise ModelError(
            f"{spec} needs a key. Set OPENAI_API_KEY, or OPENAI_BASE_URL for a server that needs none. {_NO_KEY}"
        )
    if where.api == "messages" and not os.environ.get("ANTHROPIC_AUTH_TOKEN"):
        raise ModelError(f"{spec} needs a key. Set ANTHROPIC_API_KEY. {_NO_KEY}")


def check_price(setup: Setup) -> None:
    if setup.max_cost is not None and ((where := endpoint(setup.model)) is None or where.listing is None):
        raise ModelError(
            f"no price is known for {setup.model}, so --max-cost cannot be kept. Limit it with --max-tokens and "
            "--max-cost inf, or upgrade the package genai-prices if the model is new."
        )


def check_tools(setup: Setup, tools: Iterable[Tool[..., Any]]) -> None:
    if (where := endpoint(setup.model)) is not None:
        tool_schemas.check(where.api, (tool.definition for tool in tools))


def open_model(spec: str) -> Model:
    _check_key(spec)
    if (where := endpoint(spec)) is None:
        return ScriptModel(Path(split_model(spec)[1]))
    from deadreckon.services.agent.served_model import ServedModel

    return ServedModel(where)
