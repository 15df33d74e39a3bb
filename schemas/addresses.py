"""How a model and a server are named, and what of an address may be recorded."""

import re

from deadreckon.errors import UsageError


def split_model(spec: str) -> tuple[str, str]:
    provider, _, name = spec.partition(":")
    if provider not in ("openai", "openai-responses", "openai-chat", "anthropic", "script") or not name:
        raise UsageError(
            f"{spec!r} is not a model. Write openai:NAME, anthropic:NAME or script:FILE; to choose OpenAI's API "
            "yourself, openai-responses:NAME or openai-chat:NAME. "
            "For Ollama, vLLM or llama.cpp, write openai:NAME and set OPENAI_BASE_URL."
        )
    return provider, name


def without_login(url: str) -> str:
    """The address with no user, password or query, which may hold a token."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


def recordable(url: str) -> str:
    """A Git address with no token in it. SSH needs its user's name, which is no secret."""
    if re.match(r"(?i)[a-z+]*ssh[a-z+]*://", url):
        return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url)
    if "://" not in url or url.lower().startswith("file:"):
        return url
    return without_login(re.sub(r"(?<=://)[^/:@\[]*:(?!\d*/)[^@]*@", "", url))  # a password may hold a slash
