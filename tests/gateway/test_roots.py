import os
import ssl
from datetime import timedelta

import certifi
import pytest

from deadreckon.gateway import certificates
from deadreckon.gateway.certificates import Authority
from deadreckon.schemas.gateway import Sending
from support.git_server import GitServer


def trusted(file):
    return set(ssl.create_default_context(cafile=file).get_ca_certs(binary_form=True))


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ("REQUESTS_CA_BUNDLE", "{file}"),
        ("SSL_CERT_DIR", "{file.parent}"),
        (".config/pip/pip.conf", "[global]\r\ncert = {file}\r\n"),
        (".aws/config", "[default]\nca_bundle={file}\n"),
        (".cargo/config.toml", '[http]\ncainfo = "{file}"\n'),
        (".gitconfig", "[http]\n\tsslCAInfo = ~/private/{file.name}\n"),
        (".npmrc", "cafile={file}\n"),
        ("node/etc/npmrc", "cafile={file}\n"),
    ],
)
def test_the_roots_that_a_command_had_are_kept(stage, where, text):
    company = Authority()
    file = stage.folder / "private" / company.file_name
    file.parent.mkdir()
    file.write_bytes(company.pem + b"-----BEGIN CERTIFICATE-----\ncut off\n")
    (stage.folder / "node/bin").mkdir(parents=True)
    (stage.folder / "node/bin/node").touch(0o755)
    stage.environ["PATH"] = str(stage.folder / "node/bin")
    if where.isupper():
        stage.environ[where] = text.format(file=file)
    else:
        (stage.folder / where).parent.mkdir(parents=True, exist_ok=True)
        (stage.folder / where).write_text(text.format(file=file))
    gateway = stage.open()
    assert trusted(gateway.roots) > {ssl.PEM_cert_to_DER_cert(company.pem.decode()), *trusted(certifi.where())}
    if where.endswith("npmrc"):
        assert gateway.variables["npm_config_cafile"] == str(gateway.roots)


def test_roots_that_git_is_given_as_an_argument_still_count(stage):
    server = stage.enter_context(GitServer(stage.folder / "server", stage.folder / "private.pem"))
    stage.open()
    assert stage.run(f"git ls-remote {server.remote}").returncode != 0
    stage.output(f"git -c http.sslCAInfo=private.pem ls-remote {server.remote}")


def test_openssl_finds_our_root_in_its_folder(stage):
    web = stage.serve("https")
    context = ssl.create_default_context(capath=stage.open().roots.parent)
    context.wrap_socket(stage.tunnel(web.port), server_hostname="localhost").close()
    assert context.cert_store_stats()["x509_ca"]


def test_the_file_is_shared_follows_its_sources_and_holds_no_key(stage):
    first = stage.open().roots
    first.unlink()
    assert stage.open().roots == first and first.exists()
    stage.serve("https")
    assert len(trusted(stage.open().roots) - trusted(first)) == 1
    assert not any(b"PRIVATE" in file.read_bytes() for file in stage.folder.glob("roots/*/*"))


def test_a_job_keeps_working_when_the_authority_is_renewed(stage, monkeypatch):
    web = stage.serve("https")
    job = stage.open()
    monkeypatch.setattr(certificates, "RENEWED_AFTER", timedelta())
    assert stage.open().roots != job.roots
    stage.output(f"curl -sS -d x {web.url}/")
    stage.gateway = job
    stage.output(f"curl -sS -d x {web.url}/")
    assert len(stage.told(Sending)) == 2


def test_keys_are_loaded_without_files_in_memory_too(stage, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    web = stage.serve("https", name="127.0.0.1")
    stage.open()
    assert stage.output(f"curl -sS -d x {web.url}/") == "receipt 1"
    assert len(stage.told(Sending)) == 1


def test_folders_of_expired_roots_are_removed(stage):
    old, recent, foreign = (
        stage.folder / "roots" / name for name in ("roots-" + "0" * 16, "roots-" + "1" * 16, "other")
    )
    for folder in (old, recent, foreign):
        folder.mkdir(parents=True)
        os.utime(folder, None if folder is recent else (0, 0))
    stage.open()
    assert [folder.exists() for folder in (old, recent, foreign)] == [False, True, True]
