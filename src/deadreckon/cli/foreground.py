"""Keeps a task in the foreground: shows it while this process hosts its workers, and reports how it ended."""

import logging
import math
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from deadreckon.cli import terminal, views
from deadreckon.cli.progress import Progress
from deadreckon.cli.terminal import inform
from deadreckon.client import decisions, endings, last_checks, runs, workers
from deadreckon.client.control import ControlClient, connected, outage_for
from deadreckon.client.endings import EXIT_STATUS, NOT_FINISHED
from deadreckon.client.flags import parsed, program_start
from deadreckon.client.history import OutsideAction
from deadreckon.concurrency import loops
from deadreckon.config.settings import Settings, load
from deadreckon.host import log_output
from deadreckon.log.task_log import check_id
from deadreckon.projections.state import memory
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import traffic
from deadreckon.schemas.wording import duration


def run(prompt: str, task_id: str | None, new: bool, as_json: bool, detach: bool, files: Any, **flags: Any) -> int:
    settings, chosen = parsed(**flags)
    begin = partial(runs.start, prompt=prompt, chosen=chosen, task_id=task_id, new=new, files=files)
    return _execute(settings, begin, task_id, as_json, detach)


def start(task_id: str | None, as_json: bool, detach: bool, **flags: Any) -> int:
    settings, task_id, begin = program_start(task_id, **flags)
    return _execute(settings, begin, task_id, as_json, detach)


def resume(task_id: str, as_json: bool, detach: bool = False, files: Any = None, **flags: Any) -> int:
    # Flags alone: a deadreckon.toml where the user happens to stand must not reshape the task.
    settings, chosen = parsed(**flags)
    begin = partial(runs.resume, task_id=task_id, changes=chosen, files=files)
    return _execute(settings, begin, task_id, as_json, detach)


def wrap(as_json: bool, **terms: Any) -> int:
    from deadreckon.adapters.wrap import task

    log_output.for_a_command(logging.WARNING)
    output = sys.stderr.fileno() if as_json else None
    return loops.run(partial(task.wrap, load(), inform, partial(_report, as_json=as_json), output=output, **terms))


def supervise(task_id: str) -> int:
    return _execute(replace(load(), wait=math.inf), None, task_id, False, False)


def make_last_checks(task_id: str) -> int:
    async def work() -> None:
        async with connected(settings := load(), outage_for(settings)) as client:
            await last_checks.see_to(client.context, task_id)

    log_output.for_a_command(logging.INFO)
    loops.run(work)
    return 0


def _execute(
    settings: Settings,
    begin: Callable[[ControlClient], Awaitable[str | None]] | None,
    task_id: str | None,
    as_json: bool,
    detach: bool,
) -> int:
    if task_id is not None:
        check_id(task_id)
    terminal.reserve_stdout()
    log_output.for_a_command(logging.INFO)
    hosted: workers.Workers | None = None

    async def work() -> int:
        nonlocal task_id, hosted
        async with connected(settings, outage_for(settings), notify=inform) as client:
            task_id = (await begin(client) if begin else None) or task_id
            assert task_id is not None
            if detach:
                return await _detach(client, await client.task(task_id), as_json)
            # The lease ends only after the report, so that a run that dies now is attached to and not repeated.
            async with workers.of_this_process(client, task_id) as hosted:
                streamed_turn, task = await Progress(hosted).show(), hosted.task.state
                checks_at = await last_checks.see_to(client.context, task_id)
                is_on_screen = terminal.results().isatty() and sys.stderr.isatty()
                code = await _report(client, task, as_json, seen=is_on_screen and streamed_turn == task.memory.turns)
                if checks_at is not None:
                    inform(f"A check for duplicates follows in {duration(checks_at - time.time())}, in the background.")
                return code

    async def let_calls_finish() -> None:
        if hosted is not None:
            await hosted.drain(lambda text: inform(f"\n{text} Ctrl-C again ends it now."))

    def interrupted() -> int:
        ours = hosted.task.state.ledger.open.values() if hosted and hosted.executor else ()
        under_way = (op for op in ours if op.external and (op.result_text is None or op.state == "attempted"))
        cut_off = [op for op in under_way if not traffic.is_contained(op)]
        doubt = f" The outcome of {memory.named(cut_off)} is unknown for now." if cut_off else ""
        again = f"deadreckon resume {task_id}" if task_id else "the same command"
        inform(f"\nInterrupted.{doubt} To go on: {again}")
        if as_json:
            terminal.print_json({"id": task_id, "status": "waiting", "answer": None, "interrupted": True})
        return NOT_FINISHED

    return loops.run(loops.until_signalled, work, interrupted, let_calls_finish)


async def _detach(client: ControlClient, task: Task, as_json: bool) -> int:
    workers.detach(client, task)
    inform(f"{task.id}: goes on in the background. Watch it with: deadreckon events {task.id} --follow")
    terminal.print_json(await client.summary(task)) if as_json else terminal.print_text(task.id)
    return 0


async def _report(client: ControlClient, task: Task, as_json: bool, *, seen: bool) -> int:
    summary = await client.summary(task)
    if as_json:
        terminal.print_json(summary)
    elif summary.answer and not seen:
        terminal.print_text(summary.answer)
    needs = [item for item in summary.inbox if item.is_question]
    failed_below = [item for item in summary.inbox if item.kind == "failure" and item.task != task.id]
    inform(f"{task.id}: {summary.status}" if needs and task.life.failure is None else views.headline(summary))
    for text in views.inbox_items(task.id, [*needs, *(failed_below if task.life.failure else ())]):
        inform(text)
    topmost = await decisions.topmost_waiting(client, task) if summary.answer else task
    for text in endings.next_steps(task, summary, topmost):
        inform(text)
    return endings.exit_status(task, summary)


async def bring_files_back(client: ControlClient, task_id: str, standing: list[OutsideAction], as_json: bool) -> int:
    """After a rewind or a fork."""
    async with workers.of_this_process(client, task_id) as hosted:
        await Progress(hosted).show()
        summary = await client.summary(task := hosted.task.state)
    if as_json:
        terminal.print_json(asdict(summary) | {"still_standing": standing})
    for text in views.inbox_items(task.id, summary.inbox):
        inform(text)
    if task.leases.recovery_wanted:
        inform(f"{views.headline(summary)}\nIts files may not be back yet. To go on: deadreckon resume {task.id}")
        return EXIT_STATUS.get(summary.status) or NOT_FINISHED
    if task.files.path is not None:
        inform(f"Its files are in {task.files.path}.")
    resume = "" if task.life.answer else f"deadreckon resume {task.id}, or "
    inform(f"To go on: {resume}deadreckon send {task.id} TEXT --resume")
    return 0
