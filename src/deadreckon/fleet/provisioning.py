"""What `fleet init` and `fleet bucket` do. Each part of a fleet gets a folder with its own secrets and no others."""

import json
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from deadreckon.config.settings import Settings
from deadreckon.errors import Refused, UsageError
from deadreckon.fleet.certificates import CertificateAuthority
from deadreckon.host import nats_accounts
from deadreckon.host.nats_accounts import JANITOR, SERVICE_RIGHTS
from deadreckon.services.control.auth.tokens import Tokens
from deadreckon.storage import files, locations

ROLE = "arn:aws:iam::role/worker"
_MANIFEST = "fleet.json"
_VERSION = 1
_USERS = (*SERVICE_RIGHTS, JANITOR)
_NODE = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]{0,252})(?::(\d{1,5}))?")
_CLIENT_PORT = 4222
_ROUTE_PORT_OFFSET = 2000

Node = tuple[str, int]


class FleetFolder(Struct, frozen=True):
    folder: str
    created: bool
    nats_url: str
    replicas: int


def _nodes(text: str) -> list[Node]:
    nodes = []
    for part in text.lower().split(","):
        match = _NODE.fullmatch(part.strip())
        if match is None or not 0 < (port := int(match[2] or _CLIENT_PORT)) <= 65_535 - _ROUTE_PORT_OFFSET:
            raise UsageError(f"{part!r} is not a node. Write HOST or HOST:PORT, with a port of at most 63535.")
        nodes.append((match[1], port))
    if len(nodes) not in (1, 3, 5) or len(set(nodes)) != len(nodes):
        raise UsageError("name 1, 3 or 5 different nodes: a majority of them must be up for the log to work")
    return nodes


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=2).encode() + b"\n"


def _server_config(folder: Path, node: Node, nodes: Sequence[Node]) -> dict[str, Any]:
    tls = {"cert_file": str(folder / "cert.pem"), "key_file": str(folder / "key.pem")}
    config = {
        "server_name": folder.name,
        "listen": "{}:{}".format(*node),
        "tls": tls,
        "jetstream": {"sync_interval": "always", "max_file_store": 2**50},
        # A worker that hangs keeps its share of requests until the server drops it.
        "ping_interval": "5s",
    }
    routes = {each: f"{each[0]}:{each[1] + _ROUTE_PORT_OFFSET}" for each in nodes}
    cluster = {"name": "deadreckon", "listen": routes[node], "tls": tls | {"ca_file": str(folder / "ca.pem")}}
    others = [f"nats://{route}" for each, route in routes.items() if each != node]
    return config | ({"cluster": cluster | {"routes": others}} if others else {})


def _store_files() -> Iterator[tuple[str, bytes]]:
    """For SeaweedFS. Only control gets a key, and it issues the workers' from the role."""

    def allow(**statement: object) -> dict[str, Any]:
        return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]}

    access, secret = secrets.token_hex(10), secrets.token_hex(20)
    identity = {"name": "control", "credentials": [{"accessKey": access, "secretKey": secret}], "actions": ["Admin"]}
    yield "store/s3.json", _json({"identities": [identity]})
    actions = ["s3:GetObject", "s3:GetObjectVersion", "s3:PutObject", "s3:ListBucket", "s3:ListBucketVersions"]
    policy = {"name": "worker", "document": allow(Action=actions, Resource=["arn:aws:s3:::*", "arn:aws:s3:::*/*"])}
    trust = allow(Principal={"AWS": "arn:aws:iam::000000000000:user/control"}, Action=["sts:AssumeRole"])
    role = {"roleName": "worker", "roleArn": ROLE, "attachedPolicies": ["worker"], "trustPolicy": trust}
    sts = {"tokenDuration": "1h", "maxSessionLength": "1h", "issuer": "deadreckon", "signingKey": secrets.token_hex(22)}
    yield "store/iam.json", _json({"sts": sts, "policies": [policy], "roles": [role]})
    yield "control/aws-credentials", f"[default]\naws_access_key_id={access}\naws_secret_access_key={secret}\n".encode()


def _seed_file(user: str) -> str:
    return f"{'control' if user == JANITOR else user}/{user}.nk"


def _files(folder: Path, nodes: Sequence[Node]) -> Iterator[tuple[str, bytes]]:
    authority, issuer = CertificateAuthority(), nats_accounts.new_seed("account")
    seeds = {user: nats_accounts.new_seed("user") for user in _USERS}
    for user, seed in seeds.items():
        yield _seed_file(user), seed + b"\n"
    public = {user: nats_accounts.public_key(seed) for user, seed in seeds.items()}
    accounts = nats_accounts.for_a_fleet(public, nats_accounts.public_key(issuer))
    names = [f"nats-{number}" for number in range(1, len(nodes) + 1)]
    for name, node in zip(names, nodes, strict=True):
        certificate, key = authority.issue(name, [node[0], "localhost", "127.0.0.1"])
        yield from {f"{name}/cert.pem": certificate, f"{name}/key.pem": key}.items()
        yield f"{name}/nats.conf", _json(_server_config(folder / name, node, nodes) | accounts)
    for part in (*names, *SERVICE_RIGHTS, "admin"):
        yield f"{part}/ca.pem", authority.certificate
    yield f"keys/{nats_accounts.ISSUER_FILE}", issuer
    yield from _store_files()


def _read_manifest(folder: Path) -> object:
    try:
        return json.loads(files.read_versioned(folder / _MANIFEST, _VERSION))
    except ValueError as error:
        raise Refused(
            f"{folder / _MANIFEST} is not one that `fleet init` wrote ({error}). Name a new folder."
        ) from error


def _renew_accounts(folder: Path, count: int) -> None:
    """They are what this release's services need. The rest of a node's file stays as its operator left it."""
    issuer = nats_accounts.public_key((folder / "keys" / nats_accounts.ISSUER_FILE).read_bytes())
    public = {user: nats_accounts.public_key((folder / _seed_file(user)).read_bytes()) for user in _USERS}
    for path in (folder / f"nats-{number}/nats.conf" for number in range(1, count + 1)):
        try:
            config = json.loads(path.read_bytes())
        except ValueError as error:
            raise Refused(f"{path} is no longer JSON ({error}), so its accounts cannot be renewed. Mend it.") from error
        files.write_file(path, _json(config | nats_accounts.for_a_fleet(public, issuer)))


def _lacks_accounts(folder: Path) -> bool:
    return any(nats_accounts.OWNERS.encode() not in path.read_bytes() for path in folder.glob("nats-*/nats.conf"))


def init(folder: Path, named_nodes: str) -> FleetFolder:
    """Harmless on a folder that it has set up before."""
    nodes = _nodes(named_nodes)
    nats_url = ",".join(f"tls://{host}:{port}" for host, port in nodes)
    manifest = {"v": _VERSION, "nats_url": nats_url, "replicas": len(nodes)}
    created = not (folder / _MANIFEST).exists()
    if not created and _read_manifest(folder) != manifest:
        raise Refused(f"{folder} holds a fleet with other nodes. Name a new folder, and restore a backup to that one.")
    if not created and _lacks_accounts(folder):
        _renew_accounts(folder, len(nodes))
    if created:
        if (folder / "keys/master.key").exists():
            raise Refused(f"{folder} holds keys that are in use, and no {_MANIFEST}. Name a new folder.")
        for name, data in _files(folder, nodes):
            files.write_file(folder / name, data)
        _, token = Tokens(folder / "keys").create("admin", ("administer",), None, "fleet init", time.time())
        files.write_file(folder / "admin/token", f"{token}\n".encode())
        files.read_or_create(folder / ".gitignore", b"*\n")
        files.write_file(folder / _MANIFEST, _json(manifest))
    return FleetFolder(str(folder), created, nats_url, len(nodes))


def make_bucket(settings: Settings) -> str:
    from botocore.exceptions import ClientError

    from deadreckon.storage import s3

    if settings.store is None or not locations.is_s3(settings.store):
        raise UsageError("name the bucket: DEADRECKON_STORE=s3://bucket/prefix")
    bucket, _ = locations.bucket_and_prefix(settings.store)
    with s3.translated(f"make the bucket {bucket}"):
        client = s3.client("s3")
        region = client.meta.region_name
        where = {} if region in (None, "us-east-1") else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        try:
            client.create_bucket(Bucket=bucket, **where)
        except ClientError as error:
            if s3.status_of(error) != 409:
                raise
        client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    return bucket
