"""Commands for whoever must show, or check, what a task did."""

from typing import TYPE_CHECKING

import click

from deadreckon import client
from deadreckon.cli import options
from deadreckon.cli.command import Control, cli
from deadreckon.cli.terminal import inform, print_result, table
from deadreckon.schemas import limits
from deadreckon.schemas.wording import counted, one_line

if TYPE_CHECKING:
    from deadreckon.projections.audit.verification import Verdict


@cli.group()
def audit() -> None:
    """Write a task's record to one signed file, and check such a file anywhere."""


@audit.command()
@options.task_id
@click.option("--output", "-o", required=True, metavar="FILE", help="A new file.")
async def export(control: Control, task_id: str, output: str, as_json: bool) -> None:
    """Write a task's events and large values, and its descendants', signed by control. The file is not encrypted.

    Example:
      deadreckon audit export fix-1 -o fix-1.audit
    """
    from deadreckon.config.settings import absolute
    from deadreckon.snapshots.tree import shown

    verdict, file = await client.audit.export(control, task_id, output), shown(absolute(output))
    for problem in verdict.problems:
        inform(f"It will not verify: {problem.text}")
    for note in verdict.notes:
        inform(f"Note: {note}")
    facts = {name: getattr(verdict, name) for name in ("task", "events", "values", "head", "key", "ok")}
    line = f"{file} holds {task_id} up to event {verdict.events}{_below(verdict)}, signed with the key {verdict.key}"
    print_result({"file": file, **facts, "descendants": [each.task for each in verdict.descendants]}, line, as_json)


@audit.command()
@click.argument("file", metavar="FILE")
@click.option(
    "--key", "keys", multiple=True, metavar="KEY_OR_FILE", help="What `audit key` printed. Repeatable: any may match."
)
def verify(file: str, keys: tuple[str, ...], as_json: bool) -> int:
    """Check a bundle's signatures, chain and promises, with no server and no home. Exits with 1 if one fails.

    Examples:
      deadreckon audit verify fix-1.audit --key deployment.pub
      zcat fix-1.audit.gz | deadreckon audit verify -
    """
    with click.open_file(file, "rb") as bundle:
        verdict = client.audit.verify(bundle, file, keys)
    print_result(verdict, _describe(verdict), as_json)
    return 0 if verdict.ok else 1


def _below(verdict: "Verdict") -> str:
    return f", with {counted(len(verdict.descendants), 'task')} below it" if verdict.descendants else ""


def _describe(verdict: "Verdict") -> str:
    from deadreckon.cli import views

    checked, intact = verdict.key_checked, verdict.events is not None
    if not verdict.ok:
        lines = [f"FAILED: {problem.text}" for problem in verdict.problems]
    elif checked:
        lines = [f"Verified: {verdict.task} is as it was signed{_below(verdict)}, with your key."]
    else:
        lines = [f"Consistent: {verdict.task} is as it was signed{_below(verdict)}, but the key was NOT CHECKED."]
    lines += [
        f"{'Signed' if intact else 'It says that it was signed'} on {verdict.signer} for {verdict.exported_by}, "
        f"at {verdict.exported.isoformat(timespec='seconds')}",
        f"Key: {verdict.key}",
    ]
    if not checked:
        lines.append("Anyone can sign with a key of their own, under any name. Pass the deployment's with --key.")
    if intact:
        lines.append(f"Events: {verdict.events}; large values: {verdict.values}; status: {verdict.status}")
        lines.append(f"Hash of the last event: {verdict.head}")
    if verdict.ok:
        but = ", but see the notes" if verdict.notes else ""
        lines.append(f"No breach of claim before result, approval before attempt, or one lease at a time{but}.")
    lines += [f"Note: {note}" for note in verdict.notes]
    # A bundle's own text must not be able to start a line that reads as ours.
    lines = [one_line(line, limits.NOTE_CHARS) for line in lines]
    if verdict.descendants:
        tasks = [(each.task, each.parent, each.status, each.events) for each in verdict.descendants]
        lines += ["", table(("TASK BELOW", "PARENT", "STATUS", "EVENTS"), tasks)]
    named = [(op.id, op) for op in verdict.operations]
    named += [(f"{each.task} {op.id}", op) for each in verdict.descendants for op in each.operations]
    if rows := [
        (name, views.title(op), views.state(op), op.attempts, op.approver, op.owner)
        for name, op in named
        if op.external
    ]:
        lines += ["", table(("OUTSIDE ACTION", "TOOL", "STATE", "ATTEMPTS", "APPROVED BY", "INHERITED FROM"), rows)]
    return "\n".join(lines)


@audit.command()
async def key(control: Control, as_json: bool) -> None:
    """Print the public key that this deployment's bundles verify against.

    Example:
      deadreckon audit key > deployment.pub
    """
    public = await client.audit.public_key(control)
    print_result({"key": public}, public, as_json)
