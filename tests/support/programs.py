"""Real servers that are not Python packages. Without one its tests are skipped; in CI they fail."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import boto3
import botocore.config
import botocore.exceptions
import psycopg
import pytest

from support.ports import free_ports, listens
from support.rig import eventually


def program(name, package):
    if path := shutil.which(name):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not on PATH")
    return pytest.skip(f"needs {name} on PATH (conda-forge: {package})")


@contextmanager
def _serving(command, folder, ready, **options):
    log = os.path.join(folder, "log")
    with (
        open(log, "w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, **options) as server,
    ):

        def up():
            with open(log) as lines:
                assert server.poll() is None, lines.read()
            return ready()

        try:
            eventually(up, f"{command[0]}'s start")
            yield server
        finally:
            server.kill()


@contextmanager
def postgres():
    """Yields a function that connects."""
    initdb, (port,) = program("initdb", "postgresql"), free_ports(1)
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root

    def connect():
        return psycopg.connect(host="127.0.0.1", port=port, user="test", dbname="postgres")

    def ready():
        with suppress(psycopg.OperationalError), connect():
            return True

    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "nobody")
        subprocess.run(
            [initdb, "-N", "-A", "trust", "-U", "test", "data"], cwd=folder, check=True, capture_output=True, **user
        )
        command = [program("postgres", "postgresql"), "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with _serving(command, folder, ready, **user) as server:
            yield connect
            server.send_signal(3)  # its quickest way out that takes its children along
            server.wait()


@contextmanager
def seaweedfs(folder):
    """Yields boto3's options for a server with the bucket "bucket"."""
    weed, ports = program("weed", "seaweedfs"), free_ports(8)
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [weed, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3", "-s3.config=s3.json"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32", "-s3.port.iceberg=0"]
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    options = {"endpoint_url": f"http://127.0.0.1:{ports[0]}", "region_name": "us-east-1"}
    options |= {"aws_access_key_id": "test", "aws_secret_access_key": "secret"}
    client = boto3.client("s3", config=botocore.config.Config(retries={"total_max_attempts": 1}), **options)

    def ready():
        with suppress(botocore.exceptions.ClientError):
            return listens(ports[0]) and client.create_bucket(Bucket="bucket")

    with _serving(command, folder, ready):
        yield options
