"""HTTP requests to an allow-list of hosts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from deadreckon.errors import ToolError
from deadreckon.toolbox.web import Web
from deadreckon.tools.definition import Call, Rejected, Tool, tool


def _web(name: str, allow_hosts: Sequence[str], timeout: float, headers: Mapping[str, str] | None) -> Web:
    if isinstance(allow_hosts, str) or not allow_hosts or any("/" in host for host in allow_hosts):
        raise ToolError(f'{name}: allow_hosts must list hosts, such as ["api.example.com"]')
    return Web(allow_hosts, timeout, headers or {})


def http_get(
    allow_hosts: Sequence[str], *, headers: Mapping[str, str] | None = None, timeout: float = 30, name: str = "http_get"
) -> Tool[..., Any]:
    web = _web(name, allow_hosts, timeout, headers)

    @tool(effect="none", timeout=2 * timeout, name=name, description=f"GET a URL at {', '.join(allow_hosts)}.")
    def get(url: str) -> dict[str, Any]:
        answer = web.request("GET", url)
        return {"status": answer.status, "body": answer.body, "next_page": answer.next_page}

    return get.declare(resource=", ".join(allow_hosts), permits="GET")


def http_send(
    allow_hosts: Sequence[str],
    *,
    key_ttl: float | None = None,
    key_header: str = "Idempotency-Key",
    quote_key: bool = False,
    lookup_url: str | None = None,
    receipts: Callable[[Any, str], list[Any]] | None = None,
    settle_within: float | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 30,
    approval: bool = False,
    name: str = "http_send",
) -> Tool[..., Any]:
    """The key always travels in `key_header`. Give `key_ttl` only if every allowed host honours it.

    `lookup_url` may hold `{key}`. `receipts(page, key)` picks ours from each page; without it a page must be a list
    of ours alone.
    """
    web = _web(name, allow_hosts, timeout, headers)
    description = f"Send a request with a JSON body to {', '.join(allow_hosts)}."

    @tool(
        effect="external",
        key_ttl=key_ttl,
        settle_within=settle_within,
        timeout=2 * timeout,
        approval=approval,
        name=name,
        description=description,
        resource=", ".join(allow_hosts),
        permits="POST, PUT, PATCH and DELETE",
    )
    def send(call: Call, url: str, body: Any = None, method: Literal["POST", "PUT", "PATCH", "DELETE"] = "POST") -> Any:
        answer = web.request(method, url, body, {key_header: f'"{call.key}"' if quote_key else call.key})
        return {"status": answer.status, "body": answer.body}

    if lookup_url is None:
        return send
    if "{key}" not in lookup_url and receipts is None:
        raise ToolError(f"{name}: without {{key}} in lookup_url, pass receipts= to pick this operation's from a page")
    try:
        web.check(lookup_url.replace("{key}", "key"))
    except Rejected as error:
        raise ToolError(f"{name}: the lookup_url {error}") from error

    @send.lookup
    def find(call: Call) -> list[Any]:
        found = []
        for page in web.pages(lookup_url.replace("{key}", call.key)):
            ours = receipts(page, call.key) if receipts else page
            if not isinstance(ours, list):
                raise TypeError("a page of the lookup is no list; pass receipts= to say where the list is")
            found += ours
        return found

    return send
