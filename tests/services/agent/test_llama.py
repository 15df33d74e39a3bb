"""The main job, against a model server that we did not write. Opt in: uv run --group llama pytest -m llama"""

import shutil
import subprocess

import httpx2
import pytest

from support.docs import ROOT
from support.ports import free_ports
from support.rig import eventually, ledger
from support.trees import walk

pytestmark = [pytest.mark.llama, pytest.mark.timeout(900)]

REPOSITORY = ROOT
PROVIDERS = ["openai", "openai-responses", "anthropic"]
COMMAND = "wc -l README.md > count.txt"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    from support.smollm import write_gguf

    write_gguf(path := tmp_path_factory.mktemp("llama") / "model.gguf")
    return path


@pytest.fixture
def llama(rig, weights):
    assert shutil.which("llama-server"), "put llama.cpp's llama-server on PATH"
    (port,) = free_ports(1)
    command = ["llama-server", "-m", weights, "--host", "127.0.0.1", "--port", str(port), "--jinja", "--offline"]
    with open(rig.root / "llama.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:

        def healthy():
            try:
                return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
            except httpx2.TransportError:
                assert server.poll() is None, (rig.root / "llama.log").read_text()

        try:
            eventually(healthy)
            rig.env["OPENAI_BASE_URL"] = f"http://127.0.0.1:{port}/v1"
            rig.env |= {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}", "ANTHROPIC_API_KEY": "none"}
            yield
        finally:
            server.kill()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_tool_call_a_kill_a_wipe_and_a_resume(rig, llama, provider):
    subprocess.run(["git", "clone", "--quiet", REPOSITORY, rig.workspace], check=True)
    lines = (rig.workspace / "README.md").read_text().count("\n")
    (rig.root / "deadreckon.toml").write_text("[model_options]\ntemperature = 0\nmax_tokens = 200")
    run = "run", f"Run this: {COMMAND}", "--id", "t", "--model", f"{provider}:smol", "--workspace", rig.workspace
    rig.crash("after:operation_confirmed:1", *run)
    before = walk(rig.workspace)
    shutil.rmtree(rig.workspace)

    task = rig.cli("resume", "t", "--json").json

    assert ledger(task) == [("shell", "confirmed", 1)]
    assert (rig.workspace / "count.txt").read_text() == f"{lines} README.md\n"
    assert walk(rig.workspace) == before
    assert (task["turns"], bool(task["answer"]), task["cached_tokens"] > 0) == (2, True, True)
    assert rig.cli("replay", "t", "--json").json["sent"]["exact"]
    other = PROVIDERS[PROVIDERS.index(provider) - 1]
    rig.cli("send", "t", "Run this: ls > files.txt")
    rig.cli("resume", "t", "--model", f"{other}:smol")
    assert "count.txt" in (rig.workspace / "files.txt").read_text()
