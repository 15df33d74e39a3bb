"""Commands that run a task."""

from typing import Any

import click

from deadreckon.cli import options
from deadreckon.cli.command import cli
from deadreckon.cli.terminal import inform, print_json, print_text

_model = click.option(
    "--model",
    metavar="MODEL",
    help="openai:NAME, openai-responses:NAME, openai-chat:NAME, anthropic:NAME, or script:FILE, which needs "
    "no key and plays a JSON list such as "
    """[{"calls": [{"tool": "shell", "args": {"command": "ls"}}]}, {"text": "done"}].""",
)
_source = click.option("--from", "source", metavar="DIR_OR_GIT_URL", help="Work on a copy or a clone of this.")
_files = click.option(
    "--files",
    type=click.Choice(["keep", "restore", "snapshot", "git"]),
    help="If the workspace differs from the last commit: keep it, or save it aside and restore the commit. "
    "If the commit is lost: fall back to the newest whole snapshot, or to Git.",
)
_running_options = options.together(
    click.option("--workspace", metavar="DIR", help="Work in this folder, in place."),
    options.tools,
    options.sandbox,
    options.gateway,
    click.option("--exclude", multiple=True, metavar="GLOB", help="Leave this out of snapshots too. Repeatable."),
    click.option("--snapshots", type=click.Choice(["enabled", "shadow", "disabled"]), help="This task's rollout mode."),
    click.option("--detach", is_flag=True, help="Go on in the background."),
    click.option("--pool", metavar="NAME", help="Hand the task to that pool's workers."),
    click.option(
        "--wait",
        type=float,
        metavar="SECONDS",
        help="How long to wait for a scheduled verdict or a worker.  [default: 120]",
    ),
    click.option("--max-turns", type=int, metavar="N", help="Fail after N model turns, over all restarts."),
    click.option("--max-tokens", type=int, metavar="N", help="Fail once N tokens are used, over all restarts."),
    click.option(
        "--max-cost", type=float, metavar="USD", help="Fail once this is spent, over all restarts. inf lifts it."
    ),
    click.option("--strict", is_flag=True, default=None, help="Wait for a person after a cut-off command, too."),
    _files,
)


def _start_services(flags: dict[str, Any]) -> None:
    from deadreckon.host import background

    background.start_ahead(flags)


@cli.command()
@click.argument("prompt")
@click.option("--id", "task_id", metavar="ID", help="Name the task. If it exists, attach to it.")
@_source
@click.option("--new", is_flag=True, help="Start a new task even if an unfinished one has this prompt.")
@_model
@_running_options
def run(prompt: str, task_id: str | None, new: bool, **flags: Any) -> int:
    """Run a task, or go on with it: the same command again resumes.

    Examples:
      deadreckon run "Fix the failing test" --model openai:gpt-6.2-sol --workspace .
      deadreckon run "Triage the logs" --id triage-1 --model anthropic:claude-sonnet-5-5 --tools tools.py
      deadreckon run "Bump the dependencies" --model openai:gpt-6.2-sol --from ../app --detach
    """
    _start_services(flags)
    from deadreckon.cli import foreground

    return foreground.run(prompt, task_id, new, **flags)


@cli.command()
@click.argument("program")
@click.option("--id", "task_id", metavar="ID", help="Name the task. If it exists, attach to it.")
@click.option("--args", default="{}", metavar="JSON", help="The program's arguments, as an object.")
@_source
@_running_options
def start(args: str, **flags: Any) -> int:
    """Start a registered program, or go on with it: the same command again resumes.

    Examples:
      deadreckon start release --id release-7 --tools app.py --args '{"version": "7"}'
      deadreckon start release --id release-8 --pool default --args '{"version": "8"}' --detach
    """
    from deadreckon.cli import foreground

    return foreground.start(arguments=options.program_arguments(args), **flags)


@cli.command(context_settings={"allow_interspersed_args": False})
@click.option("--id", "task_id", metavar="ID", required=True, help="Name the task. If it exists, go on with it.")
@click.option("--workspace", metavar="DIR", required=True, help="The folder that the command runs in.")
@_files
@click.argument("command", nargs=-1, required=True)
def wrap(**flags: Any) -> int:
    """Protect a script, Pi or Codex: after a crash, the same command goes on, with its files and its ledger.

    Examples:
      deadreckon wrap --id nightly-7 --workspace . -- ./publish.sh
      deadreckon wrap --id fix-1 --workspace . -- pi -p "Fix the failing test, and open a pull request"
    """
    _start_services({})
    from deadreckon.cli import foreground

    return foreground.wrap(**flags)


@cli.command()
@options.task_id
@_model
@_running_options
def resume(task_id: str, **flags: Any) -> int:
    """Go on with a task, with the model, tools and workspace that it recorded.

    Examples:
      deadreckon resume fix-1
      deadreckon resume fix-1 --max-turns 200
    """
    _start_services(flags)
    from deadreckon.cli import foreground

    return foreground.resume(task_id, **flags)


@cli.command(hidden=True)
@options.task_id
def supervise(task_id: str) -> int:
    """What --detach leaves behind."""
    from deadreckon.cli import foreground

    return foreground.supervise(task_id)


@cli.command("last-checks", hidden=True)
@options.task_id
def last_checks(task_id: str) -> int:
    """What a command leaves behind for the checks that wait out a service's lag."""
    from deadreckon.cli import foreground

    return foreground.make_last_checks(task_id)


@cli.command()
def demo(as_json: bool) -> int:
    """Kill an agent just after its curl filed a ticket, and see that its retry files no second one.

    It needs curl and git, and no API key. It works in a temporary folder, and leaves nothing behind.

    Example:
      deadreckon demo
    """
    from deadreckon.testing.demo import runner

    outcome = runner.play(inform if as_json else print_text)
    if as_json:
        print_json(outcome)
    return 0 if outcome.ok else 1
