"""The form of a task's requests: where it starts, and what gives way when a server refuses it."""

import re

from msgspec.structs import replace

from deadreckon.projections.state import memory
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import RequestForm
from deadreckon.services.agent import providers
from deadreckon.services.agent.model import Message, PastReply

# Thinking counts towards it. Every Claude model that is still served takes this much.
_CLAUDE_OUTPUT_TOKENS = 32_000
_CACHING = re.compile(
    r"cache_control|prompt_cache|(extra|additional|unknown|unrecognized) (input|field|prop|param)", re.I
)
_IMAGES = re.compile(r"image|vision|multi-?modal|mmproj", re.I)
_REASONING = re.compile(r"thinking|signature|encrypted|reasoning|item (with id|')", re.I)


def of_event(asked: ev.ModelReplied | ev.MemoryCompacted, model: str) -> RequestForm:
    """A script has none recorded, and nor have the events of release 0.1.0."""
    return asked.form or RequestForm("messages" if model.startswith("anthropic:") else "chat")


def current(task: Task) -> RequestForm | None:
    """None for a script. What this model's server refused before is not offered again."""
    if (endpoint := providers.endpoint(task.setup.model)) is None:
        return None
    is_claude, listing = "claude" in endpoint.name.lower(), endpoint.listing
    # Other servers of Chat Completions cache unasked, and many refuse a field that they do not know.
    cached = endpoint.api != "chat" or endpoint.is_makers or is_claude
    form = RequestForm(endpoint.api, cached, window=listing.model.context_window if listing else None)
    form = replace(form, max_output=_CLAUDE_OUTPUT_TOKENS) if is_claude and endpoint.api == "messages" else form
    last = memory.last_reply(task)
    if last is None or last.form is None or (last.model, last.form.api) != (task.setup.model, form.api):
        return form
    return replace(form, cached=last.form.cached, images=last.form.images, generation=last.form.generation)


def after_refusal(form: RequestForm, messages: list[Message], words: str) -> RequestForm | None:
    """The form to try next, if the server's complaint may be about something that a request can do without."""
    replies = [message for message in messages if isinstance(message, PastReply)]
    has_pictures = [any(call.pictures for call in reply.calls) for reply in replies]
    if any(has_pictures) and _IMAGES.search(words):
        return replace(form, images=False)
    if any(reply.raw is not None for reply in replies) and _REASONING.search(words):
        return replace(form, generation=form.generation + 1)
    if form.cached and _CACHING.search(words):
        return replace(form, cached=False)
    return replace(form, images=False) if has_pictures and has_pictures[-1] else None
