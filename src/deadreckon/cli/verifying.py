"""What `audit verify` does. It reads no settings, and touches no server and no home."""

import os
import re
from collections.abc import Sequence

import click

from deadreckon.cli.terminal import one_line, print_json, print_text, table
from deadreckon.config.files import decoded
from deadreckon.errors import Damaged, UsageError
from deadreckon.projections.audit import verification
from deadreckon.projections.audit.verification import NotABundle, Verdict
from deadreckon.schemas import bundle, limits

_KEY = re.compile(f"(?:{bundle.KEY_PREFIX})?([0-9a-f]{{64}})")
_KEY_FILE_BYTES = 1024


def _key(given: str) -> str:
    match = _KEY.fullmatch(given.strip().lower())
    if match is None and os.path.exists(given):
        with open(given, "rb") as file:
            match = _KEY.fullmatch(decoded(file.read(_KEY_FILE_BYTES), given).strip().lower())
    if match is None:
        raise UsageError(
            f"--key {given!r} is neither a key ({bundle.KEY_PREFIX} and 64 hex digits) nor a file that holds one. "
            "Ask the deployment's operator for the output of: deadreckon audit key"
        )
    return bundle.KEY_PREFIX + match[1]


def _describe(verdict: Verdict) -> str:
    checked, intact = verdict.key_checked, verdict.events is not None
    if not verdict.ok:
        lines = [f"FAILED: {problem.text}" for problem in verdict.problems]
    elif checked:
        lines = [f"Verified: {verdict.task} is as it was signed, with your key."]
    else:
        lines = [f"Consistent: {verdict.task} is as it was signed, but the key was NOT CHECKED."]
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
    if outside := [op for op in verdict.operations if op.external]:
        rows = [(op.id, op.tool, op.state, op.attempts, op.approver, op.owner) for op in outside]
        lines += ["", table(("OUTSIDE ACTION", "TOOL", "STATE", "ATTEMPTS", "APPROVED BY", "INHERITED FROM"), rows)]
    return "\n".join(lines)


def verify(path: str, keys: Sequence[str], as_json: bool) -> int:
    trusted = [*map(_key, keys)]
    try:
        with click.open_file(path, "rb") as file:
            verdict = verification.verify(file.readline, trusted)
    except NotABundle as error:
        raise Damaged(f"{path} cannot be read as an audit bundle: {error}.") from None
    print_json(verdict) if as_json else print_text(_describe(verdict))
    return 0 if verdict.ok else 1
