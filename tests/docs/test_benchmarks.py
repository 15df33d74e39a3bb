"""The comparison runs our engines, and gives no figure for work that was not done exactly once."""

import importlib
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support.docs import ROOT

BENCHMARKS = ROOT / "benchmarks"


@pytest.mark.slow
def test_both_of_our_engines_finish_after_a_kill_and_are_reported(tmp_path):
    options = ["--quick", "--only=restart", "--engines=agent,own-loop", f"--out={tmp_path}"]
    subprocess.run([sys.executable, BENCHMARKS / "compare.py", *options], check=True)

    results = json.loads((tmp_path / "comparison.json").read_text())["results"]
    assert [(each["engine"], len(each["samples"])) for each in results] == [("agent", 1), ("own-loop", 1)]
    assert "deadreckon, own loop" in (tmp_path / "comparison.md").read_text()
    assert "deadreckon, our agent" in ElementTree.parse(tmp_path / "comparison.svg").getroot().itertext()


@pytest.mark.slow
def test_growth_restarts_a_task_with_its_saved_fold_and_without():
    command = [sys.executable, BENCHMARKS / "growth.py", "--turns=200", "--repeats=1", "--engines=agent"]
    rows = [line.split(" | ") for line in subprocess.check_output(command, text=True).splitlines()[2:-1]]

    assert len(rows) == 5 and all(float(figure.split()[0]) > 0 for _, figure in rows)


@pytest.mark.parametrize(
    ("action", "check"),
    [(lambda job, turn: job.act("task-0", turn), "action_times"), (lambda job, turn: job.edit(turn), "edit_times")],
)
def test_an_effect_that_is_missing_or_repeated_fails_the_run(tmp_path, monkeypatch, action, check):
    monkeypatch.syspath_prepend(BENCHMARKS)
    effects, work = (importlib.import_module(f"comparison.{name}") for name in ("effects", "work"))
    job, times = work.Job(str(tmp_path), turns=2, workspace=str(tmp_path)), getattr(effects, check)
    effects.lay_out_files(job)

    action(job, 1)
    with pytest.raises(effects.NotExactlyOnce):
        times(job)
    action(job, 2)
    assert len(times(job)) == 2
    action(job, 2)
    with pytest.raises(effects.NotExactlyOnce):
        times(job)
