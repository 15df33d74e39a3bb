"""Real servers that are not Python packages. Without one its tests are skipped; in CI they fail."""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import psycopg
import pytest

from support.ports import free_ports, listens
from support.rig import eventually


def program(name, package, source="conda-forge"):
    if path := shutil.which(name):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not on PATH")
    return pytest.skip(f"needs {name} on PATH ({source}: {package})")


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
def tls_proxy(name, upstream):
    """Caddy with its own certificate for `name`, which nothing on this machine is made to trust. Yields its origin."""
    caddy, (port,) = program("caddy", "caddy"), free_ports(1)
    options = "admin off", "skip_install_trust", "auto_https disable_redirects", "ocsp_stapling off"
    site = "bind 127.0.0.1", "tls internal", f"reverse_proxy {upstream}"

    def ready():
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as plain:
            return context.wrap_socket(plain, server_hostname=name).close() is None

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "Caddyfile").write_text("\n".join(["{", *options, "}", f"{name}:{port} {{", *site, "}"]))
        with _serving([caddy, "run"], folder, ready, env={"HOME": folder}):
            yield f"https://{name}:{port}"


ROLE = "arn:aws:iam::role/worker"


def _allow(**statement):
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]}


class S3:
    def __init__(self, port):
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "s3-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        options = {"aws_access_key_id": "test", "aws_secret_access_key": "s3-secret", "region_name": "us-east-1"}
        self.client = boto3.client("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"], **options)

    def new_store(self, versioned=True):
        return f"s3://{'versioned' if versioned else 'bucket'}/{secrets.token_hex(4)}"

    def versions(self, store):
        bucket, prefix = store.removeprefix("s3://").split("/")
        return [
            each["Key"] for each in self.client.list_object_versions(Bucket=bucket, Prefix=prefix).get("Versions", ())
        ]


@contextmanager
def seaweedfs(folder):
    """A server with STS, a role that allows everything, and the buckets "bucket" and "versioned"."""
    weed, ports = program("weed", "seaweedfs"), free_ports(8)
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "s3-secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    role = {"roleName": "worker", "roleArn": ROLE, "attachedPolicies": ["all"]}
    iam = {
        "sts": {
            "tokenDuration": "1h",
            "maxSessionLength": "12h",
            "issuer": "test",
            "signingKey": secrets.token_hex(22),
        },
        "policies": [
            {"name": "all", "document": _allow(Action=["s3:*"], Resource=["arn:aws:s3:::*", "arn:aws:s3:::*/*"])}
        ],
        "roles": [role | {"trustPolicy": _allow(Principal="*", Action=["sts:AssumeRole"])}],
    }
    (folder / "iam.json").write_text(json.dumps(iam))
    command = [weed, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-master.telemetry=false"]
    command += ["-s3", "-s3.config=s3.json", "-s3.iam.config=iam.json", "-s3.port.iceberg=0"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=64"]
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    server = S3(ports[0])

    def ready():
        with suppress(botocore.exceptions.ClientError):
            return listens(ports[0]) and server.client.create_bucket(Bucket="bucket")

    with _serving(command, folder, ready) as server.process:
        server.client.create_bucket(Bucket="versioned")
        server.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
        yield server
