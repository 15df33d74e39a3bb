"""The `[notify]` table. A URL is a secret, so whatever speaks of one uses its `label`."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from deadreckon.errors import UsageError
from deadreckon.schemas import limits
from deadreckon.schemas.values import Seconds

if TYPE_CHECKING:
    from apprise import NotifyBase

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]{0,31})://[^\x00-\x1f\x7f]*")
# These take their own JSON alone, and would refuse ours for ever.
_CHAT_HOOKS = {
    "hooks.slack.com": "slack://A/B/C, with the three parts that follow /services/",
    "discord.com": "discord://ID/TOKEN, with the two parts that follow /webhooks/",
}
_KEY_CHARS = 16


class Notify(Struct, frozen=True):
    urls: Annotated[tuple[str, ...], Meta(max_length=limits.NOTIFY_URLS)] = ()
    reminders: Annotated[tuple[Seconds, ...], Meta(max_length=limits.REMINDERS)] = (3600.0, 86_400.0)
    """How long after the first delivery each is due."""


def is_webhook(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def label(url: str) -> str:
    """Of the other schemes, even the host may be a token."""
    scheme = url.partition("://")[0].lower()
    return f"{scheme}://{urlsplit(url).netloc.rpartition('@')[2]}/…" if is_webhook(url) else f"{scheme}://…"


def may_hold_key(url: str) -> bool:
    """A webhook with little more than a host has none, and its text is the beginning of other addresses."""
    return not is_webhook(url) or len(url) - len(label(url)) >= _KEY_CHARS


def _flaw(url: str) -> str | None:
    if _URL.fullmatch(url) is None:
        return "is no URL. Write one such as https://ops.example.com/hook or slack://A/B/C, on one line"
    if not is_webhook(url):
        return None
    try:
        host, _ = (parts := urlsplit(url)).hostname, parts.port
    except ValueError:
        host = None
    if not host or " " in url:
        return "has a space, or no valid host and port. Write special characters in percent form, such as %20"
    return f"is a chat's own hook. Write it as {_CHAT_HOOKS[host]}" if host in _CHAT_HOOKS else None


def checked(notify: Notify, where: str) -> Notify:
    urls = [url.strip() for url in notify.urls]
    for number, url in enumerate(urls, 1):
        if (flaw := _flaw(url)) is not None:
            raise UsageError(f"{where}: URL {number} of [notify] {flaw}.")
    return Notify(tuple(dict.fromkeys(urls)), tuple(sorted(notify.reminders)))


def require_extra(url: str) -> None:
    if not is_webhook(url) and find_spec("apprise") is None:
        raise UsageError(f"{label(url)} in [notify] needs Apprise. Install it: pip install 'deadreckon[notify]'")


@contextmanager
def apprise_silenced() -> Iterator[None]:
    """Its records quote the URL. Only meanwhile, since the user's program may use Apprise too."""
    logger, silence = logging.getLogger("apprise"), logging.Filter("nothing")
    logger.addFilter(silence)
    try:
        yield
    finally:
        logger.removeFilter(silence)


def apprise_service(url: str) -> "NotifyBase":
    """Slow, for its import."""
    require_extra(url)
    from apprise import Apprise, AppriseAsset

    asset = AppriseAsset(app_id="deadreckon", app_desc="deadreckon", image_url_mask="", image_url_logo="")
    with apprise_silenced():
        service = Apprise.instantiate(url, asset=asset)
    if service is None:
        raise UsageError(
            f"Apprise cannot use {label(url)} in [notify]: it has no such service, or a part is missing. "
            "To see which, run: apprise -vv --dry-run -b test URL"
        )
    return service


def check_services(notify: Notify) -> None:
    for url in notify.urls:
        if not is_webhook(url):
            apprise_service(url)
