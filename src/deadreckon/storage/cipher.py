"""Keyed ids, compression and authenticated encryption, all from their libraries."""

import os
import threading

import zstandard
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from deadreckon.errors import Damaged

KEY_BYTES = 32
_NONCE_BYTES = 12
_VERSION = b"\x01"
_LEVEL = 2


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def check_version(sealed: bytes | memoryview, what: str) -> None:
    """One byte cannot tell a later format from damage, so the error names both."""
    if bytes(sealed[:1]) > _VERSION:
        raise Damaged(
            f"{what} has format {sealed[0]}, so it is from a later release or is damaged. "
            "Upgrade deadreckon, or bring it back from a backup."
        )


class Cipher:
    def __init__(self, key: bytes) -> None:
        def derive(purpose: str) -> bytes:
            return blake3(key, derive_key_context=f"deadreckon repository 1 {purpose}").digest()

        self._aead = AESGCM(derive("encryption"))
        self._id_key = derive("ids")
        self.chunker_seed = int.from_bytes(derive("chunking")[:7], "big")

    def identify(self, data: bytes | memoryview) -> bytes:
        return blake3(data, key=self._id_key).digest()

    def seal(self, data: bytes | memoryview, label: bytes) -> bytes:
        """The label is authenticated, so that one object cannot stand in for another."""
        nonce = os.urandom(_NONCE_BYTES)
        return _VERSION + nonce + self._aead.encrypt(nonce, _codecs.compressor.compress(data), _VERSION + label)

    def open(self, sealed: bytes | memoryview, label: bytes, what: str) -> bytes:
        check_version(sealed, what)
        nonce, body = sealed[1 : 1 + _NONCE_BYTES], memoryview(sealed)[1 + _NONCE_BYTES :]
        try:
            return _codecs.decompressor.decompress(self._aead.decrypt(nonce, body, bytes(sealed[:1]) + label))
        except (InvalidTag, ValueError, zstandard.ZstdError) as error:
            raise Damaged(f"{what} is damaged, or the key is not its own. Bring it back from a backup.") from error
