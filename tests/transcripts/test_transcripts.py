"""Decisions as text. A changed rule shows as a diff: run with --rewrite, and read it.

A line that begins with `>` is a step, and what follows it is what the real services then decided.

    tool NAME TERM=VALUE...   declare it, or deploy another contract. `lookup=true` gives it a lookup
    policy TOML               the [policy] table
    setup NAME=VALUE...       the task's limits
    plan CALL + CALL; CALL    the calls of each turn. A call is a tool's name and NAME=VALUE...
    service FAULT, FAULT...   what meets its next requests. See support/remote.py
    lookups fail N            the next N lookups raise
    run                       until the task ends or needs a person
    kill MOMENT               run until then. See support/holders.py
    crash                     kill the worker now
    wait SECONDS
    COMMAND NAME=VALUE...     a person's command to control
    not for HOLDER: REASON    every other holder must end with the same ledger as our agent
"""

import re
from pathlib import Path

import pytest

from support import holders
from support.transcripts import check, played, scenarios

FILES = sorted(Path(__file__).parent.glob("*.txt"))
HOLDERS = {"program": holders.Program, "worker": holders.Worker}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_decisions_are_as_written(file, tmp_path, request):
    check(file, tmp_path, request.config)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.slow
def test_every_holder_ends_with_the_same_ledger(file, tmp_path):
    for n, scenario in enumerate(scenarios(file)):
        exempt = " ".join(re.findall(r"^> not for (.*?):", scenario, re.M))
        expected = played(tmp_path / str(n), scenario, holders.Agent)[1]
        for name in [name for name in HOLDERS if name not in exempt]:
            ledgers = played(tmp_path / f"{n}-{name}", scenario, HOLDERS[name])[1]
            assert ledgers == expected, f"{name}: {scenario.splitlines()[0]}"
