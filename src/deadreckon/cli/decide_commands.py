"""Commands by which a person steers a task. Each is recorded with who gave it."""

from typing import Any

import click

from deadreckon import client
from deadreckon.cli import options
from deadreckon.cli.command import Control, cli, with_client
from deadreckon.cli.terminal import inform, print_result

_evidence = click.option("--note", required=True, metavar="TEXT", help="What you checked, for the record.")


def _send(name: str, task_id: str, actor: str | None, then_resume: bool, as_json: bool, **fields: Any) -> int:
    from deadreckon.schemas.commands import TASK_COMMANDS

    async def record(control: Control) -> None:
        reply = await control.command(TASK_COMMANDS[name], task_id, **fields)
        effect = "is recorded" if reply.changed else "changes nothing"
        line = f"{task_id}: {name.replace('_', ' ')} {effect}; the task is {reply.status}"
        if then_resume:
            inform(line)
            return
        print_result({"id": task_id, "status": reply.status, "changed": reply.changed, "n": reply.n}, line, as_json)
        if client.decisions.waits_for_worker(task := await control.task(task_id), control.context.machine.now()):
            inform(client.endings.how_to_go_on(await client.decisions.topmost_waiting(control, task)))

    with_client(record, actor=actor)
    if not then_resume:
        return 0
    from deadreckon.cli import foreground

    return foreground.resume(task_id, as_json)


@cli.command()
@options.task_id
@click.argument("text")
@click.option("--topic", metavar="NAME", help="Keep it for the task's `receive` on this topic.")
@click.option("--parse", is_flag=True, help="TEXT is JSON, and is to arrive as that value.")
@click.option("--message-id", "once_for", metavar="ID", help="Drop it if one with this id and topic came before.")
@options.of_a_decision
def send(text: str, parse: bool, **fields: Any) -> int:
    """Steer a running task, continue a finished one, or give it a message to receive.

    Examples:
      deadreckon send fix-1 "Leave the lock file alone"
      deadreckon send fix-1 "Now add a test" --resume
      deadreckon send release-7 '{"green": true}' --parse --topic ci
    """
    return _send("send", text=options.parsed_json(text, "TEXT") if parse else text, **fields)


@cli.command()
@options.task_id
@options.op_id
@click.option(
    "--as", "verdict", required=True, type=click.Choice(["happened", "not-happened", "partly", "unknown"], False)
)
@click.option("--retry", is_flag=True, help="With not-happened or partly: allow one new attempt, of what is missing.")
@click.option("--items", metavar="1,3-5", default="", help="With partly: the items of a batch that happened.")
@click.option(
    "--receipt", metavar="JSON", help="With happened: what the tool would have returned. An undo may need it."
)
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="The attempt that you checked, after a retry.")
@_evidence
@options.of_a_decision
def resolve(receipt: str | None, items: str, **fields: Any) -> int:
    """Say what became of an unknown operation.

    `not-happened` fails it. `unknown` lets the task go on with the doubt on record.

    Examples:
      deadreckon resolve fix-1 op-2 --as happened --note "ticket 41 exists"
      deadreckon resolve fix-1 op-2 --as not-happened --retry --note "nothing in the sent folder"
      deadreckon resolve fix-1 op-2 --as partly --items 1,2 --retry --note "two rows are there"
    """
    fields["items"] = options.parsed_items(items)
    return _send("resolve", receipt=None if receipt is None else options.parsed_json(receipt, "--receipt"), **fields)


@cli.command()
@options.task_id
@options.op_id
@click.option("--expires-in", type=float, metavar="SECONDS", help="Sooner than the policy's approval_ttl.")
@options.of_a_noted_decision
def approve(**fields: Any) -> int:
    """Allow an operation, with exactly the arguments that `inbox` shows.

    Example:
      deadreckon approve pay-7 op-3 --note "matches the invoice" --resume
    """
    return _send("approve", **fields)


@cli.command()
@options.task_id
@options.op_id
@options.of_a_noted_decision
def deny(**fields: Any) -> int:
    """Refuse an operation that has not run. The model is told, with your note.

    Example:
      deadreckon deny pay-7 op-3 --note "wrong account"
    """
    return _send("deny", **fields)


@cli.command()
@options.task_id
@options.op_id
@click.option("--by-hand", is_flag=True, help="Run nothing: record that you reversed it yourself. Needs --note.")
@options.of_a_noted_decision
def undo(by_hand: bool, **fields: Any) -> int:
    """Run the undo of a confirmed operation, as a new operation in the ledger.

    Examples:
      deadreckon undo fix-1 op-2 --note "filed in the wrong project" --resume
      deadreckon undo fix-1 op-2 --by-hand --note "closed ticket 41"
    """
    return _send("undo_by_hand" if by_hand else "undo", **fields)


@cli.command()
@options.task_id
@_evidence
@options.of_a_decision
def repair(**fields: Any) -> int:
    """Let a task go on whose log is broken or has lost events. Outside actions that were open become unknown.

    Example:
      deadreckon repair fix-1 --note "a script published to the event subject by mistake"
    """
    return _send("repair", **fields)


@cli.command()
@options.task_id
@_evidence
@options.of_a_decision
def release(**fields: Any) -> int:
    """Let a task go on that is held since the restore of a backup. The model gets your note.

    Example:
      deadreckon release fix-1 --note "ticket 41 was filed after the backup; nothing else"
    """
    return _send("release", **fields)


@cli.command()
@options.task_id
@options.of_a_noted_decision
def accept(**fields: Any) -> int:
    """Accept the change that a task's inbox shows: a looser policy or contract, or a program's new path.

    Example:
      deadreckon accept fix-1 --note "I changed the policy myself" --resume
    """
    return _send("accept", **fields)


@cli.command()
@options.task_id
@click.argument("tool")
@options.of_a_noted_decision
def revoke(**fields: Any) -> int:
    """Run a tool's revoke, which withdraws its access at the service, as an operation in the ledger.

    Example:
      deadreckon revoke fix-1 create_ticket --resume
    """
    return _send("revoke", **fields)


@cli.command()
@options.task_id
@click.option("--job", metavar="JOB", help="Stop this job and nothing else.")
@click.option("--all", "everything", is_flag=True, help="Stop every job too, and withdraw the task's access.")
@options.why
@options.actor
async def stop(control: Control, task_id: str, job: str | None, everything: bool, note: str, as_json: bool) -> int:
    """End the current exchange, in the tasks below it too. Jobs keep running, unless you say --job or --all.

    Examples:
      deadreckon stop fix-1
      deadreckon stop fix-1 --job job-2
      deadreckon stop fix-1 --all
    """
    from deadreckon.cli import views

    if job is not None and everything:
        raise click.UsageError("give --job or --all, not both")
    stopping, has_ended = await client.decisions.stop(
        control, task_id, "job" if job is not None else "all" if everything else "exchange", job, note
    )
    print_result(stopping, views.of_stop(stopping), as_json)
    if not has_ended:
        in_flight = [op for each in (stopping, *stopping.descendants) for op in each.in_flight]
        is_sending = any(op.request and op.state == "attempted" for op in in_flight)
        why = "a request waits for its answer" if is_sending else "its host has not answered"
        inform(f"Not everything has ended yet: {why}. Check with: deadreckon show {task_id}")
    return 0 if has_ended else 4


@cli.command()
@options.task_id
@click.option("--at", type=options.position, metavar="N", help="The snapshot as of event N.  [default: the last]")
@click.option("--remove", is_flag=True, help="Unpin it.")
@options.of_a_noted_decision
def pin(remove: bool, **fields: Any) -> int:
    """Keep a snapshot, whatever the retention rules say.

    Example:
      deadreckon pin fix-1 --at 12 --note "the build that we shipped"
    """
    return _send("pin", pinned=not remove, **fields)
