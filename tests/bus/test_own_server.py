"""A NATS deployment that the user already has: operator mode, a .creds file, and client certificates."""

import base64
import json
import os

import nkeys
import pytest

from deadreckon.fleet.certificates import CertificateAuthority
from deadreckon.host import nats_server
from deadreckon.host.nats_accounts import new_seed, public_key
from support.ports import free_ports, listens
from support.rig import eventually, ledger
from support.scripts import DONE, use

UNLIMITED = {"subs": -1, "data": -1, "payload": -1}


def jwt(signer, subject, kind, **details):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    claims = {"iss": public_key(signer), "sub": public_key(subject), "nats": {"type": kind, "version": 2, **details}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, claims))
    return (signed + b"." + encoded(nkeys.from_seed(signer).sign(signed))).decode()


def write_creds(path, account):
    user = new_seed("user")
    path.write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, 'user', **UNLIMITED)}\n------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.decode()}\n------END USER NKEY SEED------\n"
    )
    return str(path)


@pytest.fixture
def deployment(rig):
    root, authority, (port,) = rig.root, CertificateAuthority(), free_ports(1)
    (root / "ca.pem").write_bytes(authority.certificate)
    for name in ("server", "client"):
        for suffix, data in zip(("pem", "key"), authority.issue(name, ["127.0.0.1"]), strict=True):
            (root / f"{name}.{suffix}").write_bytes(data)
    operator = bytes(nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_OPERATOR))
    system, account = new_seed("account"), new_seed("account")
    limits = UNLIMITED | {"conn": -1, "disk_storage": -1, "streams": -1, "consumer": -1}
    (root / "operator.jwt").write_text(jwt(operator, operator, "operator"))
    config = {
        "listen": f"127.0.0.1:{port}",
        "tls": {"cert_file": "server.pem", "key_file": "server.key", "ca_file": "ca.pem", "verify": True},
        "jetstream": {"store_dir": "stream", "sync_interval": "always"},
        "operator": "operator.jwt",
        "system_account": public_key(system),
        "resolver": "MEMORY",
        "resolver_preload": {
            public_key(system): jwt(operator, system, "account"),
            public_key(account): jwt(operator, account, "account", limits=limits),
        },
    }
    (root / "nats.conf").write_text(json.dumps(config, indent=1))
    server = rig.launch([nats_server.find_binary(), "--config", "nats.conf"])
    eventually(lambda: server.process.poll() is not None or listens(port))
    assert listens(port), server.err
    rig.env |= {
        "DEADRECKON_NATS_URL": f"tls://127.0.0.1:{port}",
        "DEADRECKON_NATS_CREDENTIALS": write_creds(root / "user.creds", account),
        "DEADRECKON_NATS_SYNC_ALWAYS": "true",
        "DEADRECKON_NATS_CA": str(root / "ca.pem"),
        "DEADRECKON_NATS_CERT": str(root / "client.pem"),
        "DEADRECKON_NATS_KEY": str(root / "client.key"),
    }


@pytest.mark.slow
def test_a_task_runs_with_a_creds_file_and_a_client_certificate(rig, service, deployment):
    done = rig.cli(*rig.task([use("keyed", text="pay"), DONE], workspace=False))
    assert (ledger(done.json), service.texts()) == ([("keyed", "confirmed", 1)], ["pay"])
    assert "eof_received" not in done.err

    stranger = write_creds(rig.root / "stranger.creds", new_seed("account"))
    assert stranger in rig.cli("list", env={"DEADRECKON_NATS_CREDENTIALS": stranger}, status=1).err
    rig.cli("list", env={"DEADRECKON_NATS_CERT": "", "DEADRECKON_NATS_KEY": ""}, status=1)
