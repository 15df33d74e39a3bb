import subprocess
import sys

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
