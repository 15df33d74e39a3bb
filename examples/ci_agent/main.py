"""A CI agent whose first reply is lost. Run it with: uv run python examples/ci_agent/main.py

op-1 asks for a verification of c3 on Node 22 and is resent under its key: one run.
op-2 is the model repeating itself, and gets op-1's receipt: no run.
op-3 says that it means a second verification, and has a key of its own: a second run.
"""

import os
import subprocess
import sys
import threading
from pathlib import Path

from ci_service import CIService

here = Path(__file__).parent

with CIService() as service:
    threading.Thread(target=service.serve_forever, daemon=True).start()
    command = [sys.executable, "-m", "deadreckon", "run", "Verify c3 on Node 22", "--new"]
    command += ["--model", f"script:{here / 'script.json'}", "--tools", str(here / "tools.py")]
    subprocess.run(command, env=os.environ | {"CI_URL": f"http://127.0.0.1:{service.server_port}"}, check=True)
    service.shutdown()

print(f"The CI service got {service.requests} requests and started {len(service.runs)} runs.")
