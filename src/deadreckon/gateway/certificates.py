"""The certificate authority of this process. Its keys exist only in memory."""

import hashlib
import ipaddress
import os
import secrets
import ssl
import tempfile
import threading
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

RENEWED_AFTER = timedelta(days=1)
# A running job keeps the authority that it started with, since its programs have read their roots.
VALID_FOR = timedelta(days=30)
_CLOCK_SKEW = timedelta(days=1)


class Authority:
    def __init__(self) -> None:
        self.made = datetime.now(UTC)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"deadreckon gateway {secrets.token_hex(8)}")
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)  # signs certificates
        certificate = (
            self._draft(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(self._key, hashes.SHA256())
        )
        self.pem = certificate.public_bytes(serialization.Encoding.PEM)
        # OpenSSL searches a folder of roots by this digest of the subject, without its outer tag and length.
        digest = hashlib.sha1(self._name.public_bytes()[2:], usedforsecurity=False).digest()
        self.file_name = f"{digest[3::-1].hex()}.0"
        self.context_for = lru_cache(maxsize=256)(self._context_for)

    def has_expired(self) -> bool:
        return datetime.now(UTC) >= self.made + VALID_FOR

    def _draft(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        return (
            x509.CertificateBuilder(self._name, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(self.made - _CLOCK_SKEW)
            .not_valid_after(self.made + VALID_FOR)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )

    def _context_for(self, host: str) -> ssl.SSLContext:
        try:
            name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            self._draft(_named(host[:64]), key)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        _load(context, certificate, key)
        return context


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _load(context: ssl.SSLContext, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> None:
    """The ssl module takes keys only by path: that of a file in memory, or else of one that only we can decrypt."""
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    chain = certificate.public_bytes(pem)
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("key"), "wb", buffering=0) as memory:
            memory.write(chain + key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
            context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
        return
    password = secrets.token_hex().encode()
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(chain + key.private_bytes(pem, pkcs8, serialization.BestAvailableEncryption(password)))
        context.load_cert_chain(file.name, password=password)


_lock = threading.Lock()
_current: Authority | None = None


def current_authority() -> Authority:
    global _current
    with _lock:
        if _current is None or not timedelta() <= datetime.now(UTC) - _current.made < RENEWED_AFTER:
            _current = Authority()
        return _current
