"""Commands about snapshots and the store."""

import click

from deadreckon import client
from deadreckon.cli import options
from deadreckon.cli.command import Control, cli
from deadreckon.cli.terminal import inform, print_json, print_result, print_text, progress_bar, table
from deadreckon.schemas.wording import counted, escaped_line


@cli.command()
@options.task_id
@click.option("--to", "target", required=True, metavar="DIR", help="A new or empty folder, or a .tar or .tar.gz file.")
@click.option("--at", type=options.position, metavar="N", help="The files as of event N.  [default: the last]")
async def restore(control: Control, task_id: str, target: str, at: int | None, as_json: bool) -> None:
    """Write a task's files to a folder or a tar file.

    Examples:
      deadreckon restore fix-1 --to /tmp/fix-1
      deadreckon restore fix-1 --at 12 --to before.tar.gz
    """
    with progress_bar("restoring") as advance:
        restored = await client.files.restore(control, task_id, target, at, advance)
    for note in restored.notes:
        inform(note)
    kept = restored.snapshot
    what = "what Git holds" if kept.git_only else f"{counted(kept.entries, 'entry', 'entries')} ({kept.size} bytes)"
    value = {"id": task_id, "to": restored.to, "snapshot": kept, "dropped": restored.dropped}
    print_result(value, f"{task_id}: restored {what} to {restored.to}", as_json)


@cli.command()
@options.task_id
@click.argument("start", metavar="[N]", type=options.position, required=False)
@click.argument("end", metavar="[M]", type=options.position, required=False)
@click.option("--patch", "-p", is_flag=True, help="Also show how text files changed.")
async def diff(control: Control, task_id: str, start: int | None, end: int | None, patch: bool, as_json: bool) -> None:
    """List the paths that differ between events N and M: by default, the first snapshot that is kept and the last.

    Examples:
      deadreckon diff fix-1
      deadreckon diff fix-1 8 11 --patch
    """
    changes, _ = await client.files.diff(control, await control.task(task_id), start, end, patch)
    if as_json:
        return print_json(changes)
    for each in changes:
        aspects = f" ({', '.join(each.aspects)})" if each.aspects else ""
        print_text(f"{each.change:<8}{escaped_line(each.path)}{'/' if each.kind == 'folder' else ''}{aspects}")
        if isinstance(each.patch, str) and each.patch:
            print_text(each.patch.replace("\r", "\\r"))
    return None if changes else inform("No file differs.")


@cli.command()
@click.argument("task_ids", metavar="[ID]...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@click.option("--scrub", is_flag=True, help="Also read and verify everything that is kept.")
@click.option("--keep-last", type=int, metavar="N", help="Keep each task's last N snapshots.  [default: 100]")
@click.option("--keep-days", type=float, metavar="DAYS", help="And all that are younger.  [default: 30]")
@click.option("--grace", "grace_seconds", type=float, metavar="SECONDS", help="Spare younger objects.  [default: 3600]")
async def gc(
    control: Control, task_ids: tuple[str, ...], dry_run: bool, scrub: bool, as_json: bool, **rules: float | None
) -> int:
    """Have the janitor expire old snapshots and free their space. It is safe while tasks run.

    Examples:
      deadreckon gc --dry-run
      deadreckon gc fix-1 --keep-last 5 --keep-days 0 --scrub
    """
    results = await client.administration.gc(control, task_ids, rules, dry_run=dry_run, scrub=scrub)
    if as_json:
        print_json({"dry_run": dry_run, "freed_bytes": sum(each.freed_bytes for each in results), "tasks": results})
    else:
        rows = [(r.task, r.expired_snapshots, r.removed_objects, r.freed_bytes, r.stored_bytes) for r in results]
        print_text(table(("TASK", "EXPIRED", "REMOVED", "BYTES FREED", "BYTES LEFT"), rows))
        if dry_run:
            print_text("This was a dry run: nothing changed.")
    for result in results:
        if result.suspended:
            inform(f"{result.task}: its clean-up is suspended while it is held")
        for line in result.damage:
            inform(f"{result.task}: {line}")
    return 1 if any(result.damage for result in results) else 0


@cli.command()
@click.option("--older-than", required=True, metavar="AGE", help="How long a task has had no event, as in 30d or 12h.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@click.option("--audit", metavar="DIR", help="First write an audit bundle of each to this folder.")
@options.actor
async def prune(control: Control, older_than: str, dry_run: bool, audit: str | None, as_json: bool) -> None:
    """Remove old, finished tasks for good. Their ids stay known, and a task with an open doubt stays whole.

    Examples:
      deadreckon prune --older-than 30d --dry-run
      deadreckon prune --older-than 30d --audit bundles
    """
    with progress_bar("pruning") as advance:
        done = await client.administration.prune(control, older_than, audit, dry_run, advance)
    lines = [f"{each.id}: would go" for each in done.pruned if dry_run]
    lines += [f"{each.id}: stays, since {escaped_line(each.kept or '')}" for each in done.kept]
    what = f"{counted(done.tasks, 'task')}, with {counted(done.events, 'event')} and {done.stored_bytes} stored bytes"
    print_result(done, "\n".join([*lines, f"{'Would prune' if dry_run else 'Pruned'} {what}."]), as_json)


@cli.command()
def doctor(as_json: bool) -> int:
    """Check the server, the stream, the store, the services and the sandbox. Exits with 1 if one is broken.

    Example:
      DEADRECKON_STORE=s3://bucket/agents deadreckon doctor
    """
    import anyio

    from deadreckon.config import settings

    findings = anyio.run(client.administration.doctor, settings.load())
    rows = [(each.check, each.result, each.detail) for each in findings]
    print_result(findings, table(("CHECK", "RESULT", "DETAIL"), rows, 1000), as_json)
    return 1 if any(finding.result == "broken" for finding in findings) else 0


@cli.command("rotate-key")
async def rotate_key(control: Control, as_json: bool) -> None:
    """Replace the master key, and wrap every task's key with the new one. Back up keys/ afterwards.

    Example:
      deadreckon rotate-key
    """
    count = await client.administration.rotate_key(control)
    tasks = counted(count, "task")
    line = f"The master key is replaced, and the keys of {tasks} are wrapped anew. Back up keys/ again."
    print_result({"rewrapped": count}, line, as_json)
