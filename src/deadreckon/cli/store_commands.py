"""Commands about snapshots and the store."""

import click

from deadreckon.cli import options

_position = click.IntRange(min=1)


@click.command()
@options.task_id
@click.option("--to", "target", required=True, metavar="DIR", help="A new or empty folder, or a .tar or .tar.gz file.")
@click.option("--at", type=_position, metavar="N", help="The files as of event N.  [default: the last]")
@options.as_json
def restore(task_id: str, target: str, at: int | None, as_json: bool) -> None:
    """Write a task's files to a folder or a tar file.

    \b
    Examples:
      deadreckon restore fix-1 --to /tmp/fix-1
      deadreckon restore fix-1 --at 12 --to before.tar.gz
    """
    from deadreckon.cli import restoring, session

    session.with_client(restoring.restore_files, task_id, target, at, as_json)


@click.command()
@options.task_id
@click.argument("start", metavar="[N]", type=_position, required=False)
@click.argument("end", metavar="[M]", type=_position, required=False)
@click.option("--patch", "-p", is_flag=True, help="Also show how text files changed.")
@options.as_json
def diff(task_id: str, start: int | None, end: int | None, patch: bool, as_json: bool) -> None:
    """List the paths that differ between events N and M: by default, the first snapshot that is kept and the last.

    \b
    Examples:
      deadreckon diff fix-1
      deadreckon diff fix-1 8 11 --patch
    """
    from deadreckon.cli import comparing, session

    session.with_client(comparing.diff, task_id, start, end, patch, as_json)


@click.command()
@click.argument("task_ids", metavar="[ID]...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@click.option("--scrub", is_flag=True, help="Also read and verify everything that is kept.")
@click.option("--keep-last", type=int, metavar="N", help="Keep each task's last N snapshots.  [default: 100]")
@click.option("--keep-days", type=float, metavar="DAYS", help="And all that are younger.  [default: 30]")
@click.option("--grace", "grace_seconds", type=float, metavar="SECONDS", help="Spare younger objects.  [default: 3600]")
@options.as_json
def gc(task_ids: tuple[str, ...], dry_run: bool, scrub: bool, as_json: bool, **rules: float | None) -> int:
    """Have the janitor expire old snapshots and free their space. It is safe while tasks run.

    \b
    Examples:
      deadreckon gc --dry-run
      deadreckon gc fix-1 --keep-last 5 --keep-days 0 --scrub
    """
    from deadreckon.cli import maintaining, session

    return session.with_client(maintaining.gc, task_ids, rules, dry_run, scrub, as_json)


@click.command()
@options.as_json
def doctor(as_json: bool) -> int:
    """Check the server, the stream, the store, the services and the sandbox. Exits with 1 if one is broken.

    \b
    Example:
      DEADRECKON_STORE=s3://bucket/agents deadreckon doctor
    """
    from deadreckon.cli import diagnosing

    return diagnosing.doctor(as_json)


@click.command("rotate-key")
@options.as_json
def rotate_key(as_json: bool) -> None:
    """Replace the master key, and wrap every task's key with the new one. Back up keys/ afterwards.

    \b
    Example:
      deadreckon rotate-key
    """
    from deadreckon.cli import maintaining, session

    session.with_client(maintaining.rotate_key, as_json)


COMMANDS = (restore, diff, gc, doctor, rotate_key)
