import os
import secrets
import socket

import pytest
from hypothesis import HealthCheck, settings

import deadreckon
from deadreckon.host import nats_server
from deadreckon.host.home import Home

pytest.register_assert_rewrite("support")

from support import programs  # noqa: E402
from support.asking import Agent  # noqa: E402
from support.model_server import ModelServer  # noqa: E402
from support.rig import Rig  # noqa: E402
from support.service import Service  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# These import a framework, which takes seconds, and have no test in the default run.
_HEAVY = ("test_pydantic_ai.py", "test_pydantic_ai_conformance.py")


def pytest_addoption(parser):
    parser.addoption("--rewrite", action="store_true", help="write the transcripts and the docs' diagrams anew")


def pytest_ignore_collect(collection_path, config):
    is_default_run = all(f"not {marker}" in config.option.markexpr for marker in ("slow", "conformance"))
    return (is_default_run and collection_path.name in _HEAVY) or None


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def rig(tmp_path):
    made = Rig(tmp_path)
    yield made
    made.close()


@pytest.fixture
def service(rig):
    with Service() as server:
        rig.env["SERVICE_URL"] = server.url
        yield server


@pytest.fixture
def model(rig):
    with ModelServer() as server:
        rig.env |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "openai-secret"}
        rig.env |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "anthropic-secret"}
        yield server


@pytest.fixture
def nats_url(tmp_path):
    """A real server, and nothing else."""
    home = Home(tmp_path / "server")
    with home.lock("nats") as lock:
        lock.acquire()
        with nats_server.running(home, lock):
            yield nats_server.url(home)


@pytest.fixture
def yard(tmp_path):
    from support.escorted import Yard

    with Yard(tmp_path) as made:
        yield made


@pytest.fixture
def closed_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with programs.seaweedfs(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A real S3 server, with this process's AWS settings pointing at it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(scope="session")
def shared_rig(tmp_path_factory):
    made = Rig(tmp_path_factory.mktemp("shared"))
    yield made
    made.close()


@pytest.fixture
def stack(shared_rig, monkeypatch):
    """`deadreckon.connect()` in this process finds a real embedded stack, which tests share. Use `task_id` on it."""
    for name in [name for name in os.environ if name.startswith("DEADRECKON_")]:
        monkeypatch.delenv(name)
    for name in ("DEADRECKON_HOME", "DEADRECKON_ACTOR", "TEST_RIG"):
        monkeypatch.setenv(name, shared_rig.env[name])
    return shared_rig


@pytest.fixture
async def client(stack):
    async with deadreckon.connect() as connected:
        yield connected


@pytest.fixture
def task_id():
    return f"t-{secrets.token_hex(4)}"


@pytest.fixture
def agent(stack, rig, model, task_id, monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "NO_PROXY"):
        monkeypatch.setenv(name, rig.env[name])
    return Agent(task_id)
