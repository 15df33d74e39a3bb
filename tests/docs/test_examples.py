import subprocess
import sys

import pytest

from support import kill_and_wipe
from support.docs import python_blocks
from support.rig import ledger


def test_the_ci_agent(rig, pytestconfig):
    main = pytestconfig.rootpath / "examples/ci_agent/main.py"
    printed = subprocess.check_output([sys.executable, "-B", main], cwd=rig.root, env=rig.env, text=True)

    assert "got 3 requests and started 2 runs" in printed
    (task,) = rig.cli("list", "--json").json
    assert ledger(rig.show(task["id"])) == [
        ("verify", "confirmed", 2),
        ("verify", "cancelled", 0),
        ("verify", "confirmed", 1),
    ]


@pytest.mark.slow
def test_the_client_survives_a_kill_and_a_wipe(rig, service, model):
    kill_and_wipe.check(rig, service, model, "own_loop.py")


@pytest.mark.slow
def test_the_clients_manual(rig):
    for number, source in enumerate(python_blocks("python.md")):
        (path := rig.root / f"block{number}.py").write_text(source)
        first, second = (rig.launch([sys.executable, path]).wait().out for _ in range(2))
        assert first == second and ("Build is red" in first or "Fixed." in first)
    assert [task["status"] for task in rig.cli("list", "--json").json] == ["completed"] * 2
