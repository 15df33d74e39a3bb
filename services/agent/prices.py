"""Prices and context windows, from the data in the package genai-prices. Nothing is fetched."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from deadreckon.schemas.values import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# Behind a gateway of the user's own, these names still cost what their makers ask. An open model may cost nothing.
_CLOSED_MODELS = {"claude": "anthropic", "gemini": "google", "gpt-oss": None, "gpt": "openai", "o1": "openai"}
_CLOSED_MODELS |= {"o3": "openai", "o4": "openai", "grok": "x-ai"}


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
def find(name: str, url: str) -> PriceListing | None:
    """The first call imports for a third of a second."""
    from genai_prices.data_snapshot import get_snapshot

    with suppress(LookupError):
        return PriceListing(*get_snapshot().find_provider_model(name, None, None, url))
    bare = name.rpartition("/")[2].lower()
    if maker := next((maker for start, maker in _CLOSED_MODELS.items() if bare.startswith(start)), None):
        with suppress(LookupError):
            return PriceListing(*get_snapshot().find_provider_model(bare, None, maker, None))
    return None
