"""What `diff` does."""

import difflib
import re
from typing import Any

from deadreckon.cli.restoring import snapshot_at
from deadreckon.cli.terminal import escaped_line, inform, print_json, print_text
from deadreckon.client.control import ControlClient
from deadreckon.errors import Refused
from deadreckon.projections.state.task import Task
from deadreckon.snapshots import archive, tree
from deadreckon.snapshots.tree import Difference, Entry
from deadreckon.storage.jsonable import as_text
from deadreckon.storage.repository import Repository

_TEXT_BYTES = 1024 * 1024
_NO_NEWLINE = "\n\\ No newline at end of file\n"


def _lines(repository: Repository, entry: Entry | None) -> list[str] | None:
    """With their endings, which may be all that differs. None if it is no text, or too long to compare."""
    if entry is None or entry.kind == "folder":
        return []
    if entry.size > _TEXT_BYTES:
        return None
    data = entry.content[0] + b"\n" if entry.kind == "link" else b"".join(archive.contents(repository, entry))
    return None if b"\0" in data else re.findall(r"[^\n]*\n|[^\n]+", as_text(data))


def _aspects(old: Entry, new: Entry) -> list[str]:
    fields = {"kind": "kind", "content": "content", "holes": "content", "mode": "mode", "xattrs": "attributes"}
    differing = {label for name, label in fields.items() if getattr(old, name) != getattr(new, name)}
    differing -= {"content"} if old.kind == new.kind == "folder" else set()
    return sorted(differing) or ["links" if old.inode != new.inode else "time"]


def _patch(repository: Repository, difference: Difference, name: str) -> str | None:
    _, old, new = difference
    before, after = _lines(repository, old), _lines(repository, new)
    if before is None or after is None:
        return None
    lines = difflib.unified_diff(before, after, name, name)
    return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines).removesuffix("\n")


def _describe(repository: Repository, difference: Difference, with_patch: bool) -> dict[str, Any]:
    path, old, new = difference
    entry, name = new or old, as_text(path or b".")
    row: dict[str, Any] = {"path": name, "change": difference.kind, "kind": entry and entry.kind}
    row["aspects"] = _aspects(old, new) if old and new else []
    if with_patch:
        row["patch"] = _patch(repository, difference, escaped_line(name))
    return row


async def changes(
    client: ControlClient, task: Task, start: int | None, end: int | None, with_patch: bool, window: slice = slice(None)
) -> tuple[list[dict[str, Any]], int]:
    """The paths in this window of those that differ, and how many differ in all."""
    first = next((n for n, kept in task.files.snapshots.items() if not kept.expired and not kept.saved), None)
    snapshots = snapshot_at(task, start or first), snapshot_at(task, end)
    if any(snapshot.git_only for snapshot in snapshots):
        raise Refused(f"{task.id} had snapshots disabled at that point. Restore both points, and compare the folders.")

    def compare(repository: Repository) -> tuple[list[dict[str, Any]], int]:
        repository.refresh_index()
        roots = [tree.load_manifest(repository, snapshot.id).root for snapshot in snapshots]
        differences = sorted(tree.differences(repository, *roots), key=lambda each: each.path)
        changed = [each for each in differences if not tree.only_touched(each)]
        return [_describe(repository, each, with_patch) for each in changed[window]], len(changed)

    return await client.context.with_repository(task.id, "read", compare)


async def diff(
    client: ControlClient, task_id: str, start: int | None, end: int | None, with_patch: bool, as_json: bool
) -> None:
    rows, _ = await changes(client, await client.task(task_id), start, end, with_patch)
    if as_json:
        return print_json(rows)
    for row in rows:
        aspects = f" ({', '.join(row['aspects'])})" if row["aspects"] else ""
        path = escaped_line(row["path"]) + ("/" if row["kind"] == "folder" else "")
        print_text(f"{row['change']:<8}{path}{aspects}")
        if row.get("patch"):
            print_text(row["patch"].replace("\r", "\\r"))
    return None if rows else inform("No file differs.")
