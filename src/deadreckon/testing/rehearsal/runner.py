"""Reads a plan, says what it will do, does it, and reports."""

import os
import secrets
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from deadreckon.cli import terminal
from deadreckon.cli.terminal import inform, print_json, print_text
from deadreckon.config import settings as configuration
from deadreckon.config.settings import absolute, anchored_tools
from deadreckon.errors import DeadreckonError, UsageError, describe
from deadreckon.testing.rehearsal import agenda, places
from deadreckon.testing.rehearsal import plan as plans
from deadreckon.testing.rehearsal.evidence import FILE_NAME, Evidence, Result
from deadreckon.testing.rehearsal.stage import Stage

LOCAL_PLAN = Path(__file__).parent / "local" / "plan.toml"
_TEMPLATE = ("plan.toml", "tools.py", "service.py")
_VERDICTS = {"as_expected": "ok", "differs": "DIFFERS", "inconclusive": "INCONCLUSIVE", "not_run": "NOT RUN"}


def copy_template(to: str, as_json: bool) -> int:
    folder = absolute(to)
    if taken := [name for name in _TEMPLATE if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder / taken[0]} exists already. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in _TEMPLATE:
        shutil.copyfile(LOCAL_PLAN.with_name(name), folder / name)
    if as_json:
        print_json({"plan": str(folder / LOCAL_PLAN.name), "files": _TEMPLATE})
    else:
        plan = shlex.quote(str(Path(to, LOCAL_PLAN.name).expanduser()))
        print_text(f"Wrote {', '.join(_TEMPLATE)}. To run it: deadreckon rehearse {plan}")
    return 0


def _announcement(results: list[Result]) -> str:
    rows = [(result.title, result.expected, result.does) for result in results]
    return terminal.table(("CHECK", "EXPECTED", "IT WILL"), rows, width=200)


def _check_values(bound: list[places.Place], results: list[Result]) -> None:
    for place in bound:
        if any(result.action == place.name for result in results):
            place.check_values()


def _prepare(reference: str, stack: ExitStack) -> None:
    try:
        variables: Mapping[str, str] | None = stack.enter_context(places.load_function(reference)())
        os.environ.update(variables or {})
    except Exception as error:
        raise DeadreckonError(
            f"prepare = {reference!r} failed, so nothing was tried: {describe(error)}. "
            "It must be a context manager that yields environment variables, or None."
        ) from error


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM, as CI sends it, cleans up as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _perform(step: agenda.Step, stage: Stage, evidence: Evidence) -> None:
    try:
        step.perform(stage)
    except DeadreckonError as error:
        for result in step.results:
            if result.status == "not_run":
                result.status, result.observed = "inconclusive", str(error)
    finally:
        evidence.save()


def _line(result: Result) -> str:
    expected = "" if result.status == "as_expected" else f" (expected: {result.expected})"
    return f"{_VERDICTS[result.status]:<7} {result.title}: {result.observed}{expected}"


def rehearse(
    plan_file: str | None, only: Sequence[str], check: bool, evidence_folder: str | None, as_json: bool
) -> int:
    terminal.reserve_stdout()
    path, settings = LOCAL_PLAN if plan_file is None else absolute(plan_file), configuration.load()
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}"
    folder = absolute(evidence_folder) if evidence_folder else settings.home / "rehearsals" / name
    plan = plans.read(path)
    with ExitStack() as stack:
        stack.enter_context(_interruptible())
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="deadreckon-rehearsal-"))).resolve()
        stack.enter_context(chdir(path.parent))
        (root / "scratch").mkdir()
        for variable, value in plan.environment.items():
            os.environ[variable] = plans.fill(str(value), scratch=root / "scratch")
        bound = places.bind(plan, path)
        steps = agenda.steps(bound, only)
        results = [result for step in steps for result in step.results]
        if plan.prepare:
            places.load_function(plan.prepare)
        else:
            _check_values(bound, results)
        if check:
            if as_json:
                print_json({"plan": plan, "results": results})
            else:
                print_text(_announcement(results))
            return 0
        evidence = Evidence(folder, settings, path, plan, results)
        inform(f"Rehearsing {'the local plan' if plan_file is None else path}, in a temporary home.\n")
        inform(_announcement(results) + "\n")
        if plan.prepare:
            _prepare(plan.prepare, stack)
            _check_values(bound, results)
        stage = stack.enter_context(closing(Stage(root, anchored_tools(plan.tools), evidence)))
        try:
            for step in steps:
                _perform(step, stage, evidence)
                for result in step.results:
                    (inform if as_json else print_text)(evidence.masked(_line(result)))
        except KeyboardInterrupt:
            inform(f"\nInterrupted. The marks of the calls so far are in {folder / FILE_NAME}")
            raise
    if as_json:
        print_json(evidence.report())
    else:
        good = sum(result.status == "as_expected" for result in results)
        print_text(f"\n{good} of {len(results)} results are as expected. Evidence: {folder / FILE_NAME}")
    return 0 if evidence.ok else 1
