"""The wire, against a model server that we did not write. Opt in: uv run --group llama pytest -m llama"""

import shutil
import subprocess

import httpx2
import pytest

from support.ports import free_ports
from support.rig import eventually, ledger

pytestmark = [pytest.mark.llama, pytest.mark.timeout(900)]

FORCED = '[model_options]\ntemperature = 0\nmax_tokens = 60\ntool_choice = "required"\nparallel_tool_calls = false'


@pytest.fixture
def llama(rig):
    from support.smollm import write_gguf

    assert shutil.which("llama-server"), "put llama.cpp's llama-server on PATH"
    write_gguf(rig.root / "model.gguf")
    (port,) = free_ports(1)
    command = ["llama-server", "-m", rig.root / "model.gguf", "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    with open(rig.root / "llama.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:

        def healthy():
            try:
                return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
            except httpx2.TransportError:
                assert server.poll() is None, (rig.root / "llama.log").read_text()

        try:
            eventually(healthy)
            rig.env["OPENAI_BASE_URL"] = f"http://127.0.0.1:{port}/v1"
            yield
        finally:
            server.kill()


def test_a_tool_call_a_kill_and_an_answer(rig, llama):
    tools = rig.tools('''
from typing import Literal
@tool(effect="external")
def ring(bell: Literal["front", "back"]):
    """Ring a bell."""
    with open("rung", "a") as rung:
        rung.write(bell + "\\n")
    return "It rang."
''')
    config = rig.root / "deadreckon.toml"
    run = [
        "run",
        "Call the ring tool for the front bell.",
        "--id",
        "t",
        "--model",
        "openai:smol",
        "--tools",
        tools,
        "--json",
    ]
    config.write_text(FORCED)
    rig.crash("after:operation_confirmed:1", *run)
    config.write_text('[model_options]\ntemperature = 0\nmax_tokens = 60\ntool_choice = "none"\nstop = ["."]')

    task = rig.cli(*run).json

    assert ledger(task) == [("ring", "confirmed", 1)]
    assert len((rig.root / "rung").read_text().splitlines()) == 1
    assert (task["turns"], bool(task["answer"])) == (2, True)
    assert min(task["tokens"].values()) > 0
