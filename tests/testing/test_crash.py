import json
import subprocess
import sys

from deadreckon import fault_points
from deadreckon.testing.crash import Crash


def test_only_the_counted_point_of_the_named_operation_is_it(tmp_path, monkeypatch):
    crash = Crash(("after:attempt_started",), 2, "op-2", str(tmp_path / "time"), kills=False)
    monkeypatch.setattr(fault_points, "watchers", [crash.watch])

    for name, op in (("attempt_started", "op-1"), ("operation_confirmed", "op-2"), *[("attempt_started", "op-2")] * 2):
        with fault_points.around(name, json.dumps({"body": {"op": op}}).encode()):
            assert crash.reached_at is None

    assert crash.reached_at is not None


def test_importing_arms_nothing():
    check = "import deadreckon.cli.main, deadreckon.testing.rehearsal.runner, deadreckon.testing.demo.runner"
    check += "; print(deadreckon.fault_points.watchers)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"
