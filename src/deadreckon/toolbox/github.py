"""GitHub issues and comments. GitHub ignores idempotency keys, so each carries a marker that a listing finds."""

import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from deadreckon.errors import ToolError
from deadreckon.toolbox.web import Web
from deadreckon.tools.definition import Call, Rejected, Tool, tool

_API = "https://api.github.com"
_TIMEOUT_SECONDS = 30
# Nothing older than the intent can be ours; the margin is for clocks that disagree.
_SINCE_MARGIN_SECONDS = 86_400


class _Repository:
    def __init__(self, repository: str, token: str, api: str) -> None:
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
            raise ToolError(f'{repository!r} is no GitHub repository. Write it as "owner/name".')
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/vnd.github+json"}
        self.web = Web([urlsplit(api).netloc], _TIMEOUT_SECONDS, headers)
        self.issues = f"{api.rstrip('/')}/repos/{repository}/issues"
        self.reach = {
            "resource": f"the GitHub repository {repository}",
            "revoked_by": "the token's owner, in GitHub's settings",
            "activity_log": "the timeline of each issue",
        }

    def post(self, call: Call, url: str, body: str, **fields: object) -> dict[str, Any]:
        return _receipt(self.web.request("POST", url, {"body": f"{body}\n\n{_marker(call)}", **fields}).body)

    def find(self, call: Call, listing: str) -> list[dict[str, Any]]:
        """By listing, since search lags. A quoted marker, as in a reply, does not stand alone on its line."""
        since = datetime.fromtimestamp(max(0.0, call.intended_at - _SINCE_MARGIN_SECONDS), UTC)
        pages = self.web.pages(f"{listing}per_page=100&since={since:%Y-%m-%dT%H:%M:%SZ}")
        ours = (item for page in pages for item in page if _marker(call) in (item.get("body") or "").splitlines())
        return list({item["id"]: _receipt(item) for item in ours}.values())  # pages can shift, and overlap


def _marker(call: Call) -> str:
    return f"<!-- deadreckon:{call.key} -->"


def _receipt(item: dict[str, Any]) -> dict[str, Any]:
    return {name: item[name] for name in ("id", "number", "html_url") if name in item}


def github_issue(
    repository: str,
    token: str,
    *,
    settle_within: float | None = None,
    approval: bool = False,
    api: str = _API,
    name: str = "github_issue",
) -> Tool[..., Any]:
    """GitHub states no bound on its lag, so by default an empty listing proves nothing."""
    remote = _Repository(repository, token, api)
    description = f"Open an issue in {repository}."

    @tool(effect="external", settle_within=settle_within, approval=approval, name=name, description=description)
    def open_issue(call: Call, title: str, body: str = "") -> dict[str, Any]:
        return remote.post(call, remote.issues, body, title=title)

    @open_issue.lookup
    def find(call: Call) -> list[dict[str, Any]]:
        return remote.find(call, f"{remote.issues}?state=all&sort=created&direction=asc&")

    @open_issue.undo
    def close(receipt: dict[str, Any]) -> dict[str, Any]:
        closing = {"state": "closed", "state_reason": "not_planned"}
        return _receipt(remote.web.request("PATCH", f"{remote.issues}/{_number_in(receipt, 'number')}", closing).body)

    return open_issue.declare(permits="open issues, and in an undo close its own", **remote.reach)


def github_comment(
    repository: str,
    token: str,
    *,
    settle_within: float | None = None,
    approval: bool = False,
    api: str = _API,
    name: str = "github_comment",
) -> Tool[..., Any]:
    remote = _Repository(repository, token, api)
    description = f"Comment on an issue or a pull request in {repository}."

    @tool(effect="external", settle_within=settle_within, approval=approval, name=name, description=description)
    def comment(call: Call, number: int, body: str) -> dict[str, Any]:
        return remote.post(call, f"{remote.issues}/{number}/comments", body)

    @comment.lookup
    def find(call: Call, number: int) -> list[dict[str, Any]]:
        return remote.find(call, f"{remote.issues}/{number}/comments?")

    @comment.undo
    def delete(receipt: dict[str, Any]) -> dict[str, Any]:
        remote.web.request("DELETE", f"{remote.issues}/comments/{_number_in(receipt, 'id')}")
        return {"deleted": receipt["id"]}

    return comment.declare(permits="comment, and in an undo delete its own comment", **remote.reach)


def _number_in(receipt: object, name: str) -> int:
    if not isinstance(receipt, dict) or not isinstance(receipt.get(name), int):
        raise Rejected("the operation was confirmed by a person's word, so there is no id to undo it by")
    return int(receipt[name])
