"""The roots that a command had, and the file and variables that add the gateway's to them."""

import atexit
import hashlib
import os
import re
import shutil
import ssl
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import certifi

from deadreckon.gateway.certificates import VALID_FOR, Authority
from deadreckon.storage.files import write_file

_ALWAYS_SET = (
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HEX_CACERTS_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PERL_LWP_SSL_CA_FILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
)
_SET_IF_HAD = ("BUNDLE_SSL_CA_CERT", "CONDA_SSL_VERIFY", "GIT_SSL_CAINFO", "NPM_CONFIG_CAFILE", "npm_config_cafile")
_FOLDER_VARIABLES = ("SSL_CERT_DIR", "GIT_SSL_CAPATH")
_SYSTEM = ssl.get_default_verify_paths()
_USUAL_FILES = (
    _SYSTEM.openssl_cafile,
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    certifi.where(),
)
# A variable outranks these, so the roots that they name must be in our file too.
_SETTINGS_FILES = (
    "/etc/gitconfig",
    "/etc/npmrc",
    "/etc/pip.conf",
    "{AWS_CONFIG_FILE}",
    "{HOME}/.aws/config",
    "{HOME}/.cargo/config.toml",
    "{HOME}/.config/gcloud/configurations/config_default",
    "{HOME}/.config/git/config",
    "{HOME}/.config/pip/pip.conf",
    "{HOME}/.gitconfig",
    "{HOME}/.npmrc",
    "{HOME}/.pip/pip.conf",
    "{HOME}/Library/Application Support/pip/pip.conf",
    "{CARGO_HOME}/config.toml",
    "{NPM_CONFIG_USERCONFIG}",
    "{PIP_CONFIG_FILE}",
    "{VIRTUAL_ENV}/pip.conf",
    "{XDG_CONFIG_HOME}/pip/pip.conf",
)
_SETTING = re.compile(
    rb"""(?im)^[ \t]*(?:http\.)?(ca_bundle|cafile|cainfo|cert|custom_ca_certs_file|sslcainfo|sslcapath)"""
    rb"""[ \t]*[=:][ \t]*["']?([^"'\r\n\0]+)"""
)
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----([A-Za-z0-9+/=\s]+)-----END \1-----")

_Versions = tuple[tuple[str, int, int], ...]


class Roots(NamedTuple):
    file: Path
    variables: dict[str, str]


def roots_for(environ: Mapping[str, str], authority: Authority, folder: Path) -> Roots:
    settings = _settings(_versions(_settings_files(environ)), environ.get("HOME", ""))
    had = [name for name in (*_ALWAYS_SET, *_SET_IF_HAD) if environ.get(name)]
    folders = [each for name in _FOLDER_VARIABLES for each in environ.get(name, "").split(os.pathsep)]
    sources = _versions([*(environ[name] for name in had), *folders, *settings, *_USUAL_FILES])
    digest, text = _bundle(sources, authority.pem)
    file = folder.absolute() / f"roots-{digest}" / authority.file_name
    wgetrc = file.with_name("wgetrc")
    if not (file.exists() and wgetrc.exists()):
        _make_folder(file.parent)
        for path, data in {file: text, wgetrc: _read("/etc/wgetrc") + b"\nca_certificate = %s\n" % bytes(file)}.items():
            write_file(path, data, durable=False)
            path.chmod(0o644)  # a command may go on as another user
    variables = dict.fromkeys((*_ALWAYS_SET, *had), str(file))
    if "cafile" in settings.values():
        variables["npm_config_cafile"] = str(file)
    if "SYSTEM_WGETRC" not in environ:  # built on GnuTLS, wget reads no variable for roots
        variables["SYSTEM_WGETRC"] = str(wgetrc)
    # Git adds a folder to whatever file its settings or arguments name, whereas a file would replace that one.
    variables |= {"GIT_SSL_CAPATH": str(file.parent)} if sys.platform == "linux" else {"GIT_SSL_CAINFO": str(file)}
    return Roots(file, variables)


def _make_folder(folder: Path) -> None:
    """Its root is of no use once this process has ended. One that was killed leaves its folder until that expires."""
    for other in folder.parent.glob("roots-" + "?" * 16):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - VALID_FOR.total_seconds():
                shutil.rmtree(other)
    folder.mkdir(parents=True, exist_ok=True)
    maker = os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == maker else None)


def _settings_files(environ: Mapping[str, str]) -> Iterable[str]:
    for pattern in _SETTINGS_FILES:
        variable, brace, rest = pattern[1:].partition("}")
        if not brace:
            yield pattern
        elif variable in environ:
            yield environ[variable] + rest
    yield from _npm_settings(environ.get("PATH", ""))


@lru_cache(maxsize=16)
def _npm_settings(search_path: str) -> list[str]:
    """A `cafile` there makes npm ignore the roots that Node is given."""
    node = shutil.which("node", path=search_path)
    return [str(Path(node).resolve().parent.parent / "etc/npmrc")] if node else []


def _versions(paths: Iterable[str]) -> _Versions:
    found = []
    for path in dict.fromkeys(paths):
        try:
            status = os.stat(path)
        except OSError:
            continue
        found.append((path, status.st_mtime_ns, status.st_size))
    return tuple(found)


@lru_cache(maxsize=16)
def _settings(files: _Versions, home: str) -> dict[str, str]:
    """Each path of roots, and the setting that names it."""
    return {
        re.sub("^~(?=/)", lambda _: home, os.fsdecode(path.strip())): setting.decode().lower()
        for file, _, _ in files
        for setting, path in _SETTING.findall(_read(file))
    }


@lru_cache(maxsize=8)
def _bundle(sources: _Versions, ours: bytes) -> tuple[str, bytes]:
    files = [file for path, _, _ in sources for file in (_hashed_files(path) if os.path.isdir(path) else [path])]
    blocks = {b"".join(match[2].split()): match[0] for file in files for match in _CERTIFICATE.finditer(_read(file))}
    text = ours + b"".join(block.replace(b"\r", b"") + b"\n" for block in blocks.values())
    return hashlib.sha256(text).hexdigest()[:16], text


def _hashed_files(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).glob("????????.[0-9]")))


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes() if os.path.isfile(path) else b""
    except OSError:
        return b""
