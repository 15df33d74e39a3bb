"""Loads a plan, and performs its checks."""

import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from deadreckon.config import settings as configuration
from deadreckon.config.settings import absolute, anchored_tools
from deadreckon.errors import DeadreckonError, UsageError, describe
from deadreckon.testing.rehearsal import checks, places
from deadreckon.testing.rehearsal import plan as plans
from deadreckon.testing.rehearsal.evidence import Evidence
from deadreckon.testing.rehearsal.home import RehearsalHome

LOCAL_PLAN = Path(__file__).parent / "local" / "plan.toml"
TEMPLATE = ("plan.toml", "tools.py", "service.py")


def copy_template(to: str) -> Path:
    """Returns the copy of the plan."""
    folder = absolute(to)
    if taken := [name for name in TEMPLATE if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder / taken[0]} exists already. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in TEMPLATE:
        shutil.copyfile(LOCAL_PLAN.with_name(name), folder / name)
    return folder / LOCAL_PLAN.name


def _prepare(reference: str, stack: ExitStack) -> None:
    try:
        variables: Mapping[str, str] | None = stack.enter_context(places.load_function(reference)())
        os.environ.update(variables or {})
    except Exception as error:
        raise DeadreckonError(
            f"prepare = {reference!r} failed, so nothing was tried: {describe(error)}. "
            "It must be a context manager that yields environment variables, or None."
        ) from error


def _perform(check: checks.Check, home: RehearsalHome, evidence: Evidence) -> None:
    try:
        check.perform(home)
    except DeadreckonError as error:
        for result in check.results:
            if result.status == "not_run":
                result.status, result.observed = "inconclusive", str(error)
    finally:
        evidence.save()


class Rehearsal:
    """A plan whose code is imported and checked. Nothing is called before `perform`."""

    def __init__(self, stack: ExitStack, path: Path, only: Sequence[str], evidence_folder: str | None) -> None:
        self._stack, self._settings, self.path, self.plan = stack, configuration.load(), path, plans.read(path)
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}"
        folder = absolute(evidence_folder) if evidence_folder else self._settings.home / "rehearsals" / name
        self.evidence_file = folder / "evidence.json"
        self._root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="deadreckon-rehearsal-"))).resolve()
        stack.enter_context(chdir(path.parent))
        (self._root / "scratch").mkdir()
        for variable, value in self.plan.environment.items():
            os.environ[variable] = plans.fill(str(value), scratch=self._root / "scratch")
        self._places = places.bind(self.plan, path)
        self._checks = checks.selected(self._places, only)
        self.results = [result for check in self._checks for result in check.results]
        if self.plan.prepare:
            places.load_function(self.plan.prepare)
        else:
            self._check_values()

    def _check_values(self) -> None:
        for place in self._places:
            if any(result.action == place.name for result in self.results):
                place.check_values()

    def perform(self, on_start: Callable[[], None], on_result: Callable[[str], None]) -> Evidence:
        """`on_result` gets a line for each result, with secrets masked."""
        evidence = Evidence(self.evidence_file, self._settings, self.path, self.plan, self.results)
        on_start()
        if self.plan.prepare:
            _prepare(self.plan.prepare, self._stack)
            self._check_values()
        with closing(RehearsalHome(self._root, anchored_tools(self.plan.tools), evidence)) as home:
            for check in self._checks:
                _perform(check, home, evidence)
                for result in check.results:
                    on_result(evidence.masked(result.line))
        return evidence


@contextmanager
def loaded(plan_file: str | None, only: Sequence[str], evidence_folder: str | None) -> Iterator[Rehearsal]:
    """In the block, the current directory is the plan's, and SIGTERM, as CI sends it, cleans up as Ctrl-C does."""
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield Rehearsal(stack, LOCAL_PLAN if plan_file is None else absolute(plan_file), only, evidence_folder)
