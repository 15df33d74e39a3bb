"""A backup: a gzipped run of MessagePack records, each behind its length. The last one proves the file whole."""

import gzip
import hashlib
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from deadreckon.errors import Damaged, UsageError
from deadreckon.storage.files import new_file

VERSION = 1
_MAGIC = b"deadreckon backup\n"
_LONGEST_RECORD_BYTES = 64 * 1024 * 1024


class Header(Struct, frozen=True, tag="header"):
    v: int
    taken: datetime


class Message(Struct, frozen=True, tag="message"):
    task: str
    data: bytes


class Key(Struct, frozen=True, tag="key"):
    name: str
    data: bytes


class End(Struct, frozen=True, tag="end"):
    digest: str
    """SHA-256 of all the records before."""


Record = Header | Message | Key | End


@contextmanager
def writing(path: Path) -> Iterator[Callable[[Record], None]]:
    """Gives a function that adds a record."""
    digest = hashlib.sha256()
    with new_file(path, "the last good backup") as file, gzip.GzipFile("", "wb", 3, file) as output:

        def add(record: Record) -> None:
            data = msgspec.msgpack.encode(record)
            digest.update(data)
            output.write(len(data).to_bytes(4, "big") + data)

        output.write(_MAGIC)
        yield add
        add(End(digest.hexdigest()))


def records(path: Path) -> Iterator[Record]:
    """It can be trusted only once it has been read to its end."""
    digest, decoder = hashlib.sha256(), msgspec.msgpack.Decoder(Record)
    try:
        with gzip.open(path, "rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise gzip.BadGzipFile("it is no backup of deadreckon's")
            while True:
                data = file.read(min(int.from_bytes(file.read(4), "big"), _LONGEST_RECORD_BYTES))
                record = decoder.decode(data)
                if isinstance(record, Header) and record.v != VERSION:
                    raise UsageError(f"{path} is from a later release. Upgrade deadreckon to restore it.")
                if isinstance(record, End) and record.digest != digest.hexdigest():
                    raise gzip.BadGzipFile("its digest does not match")
                digest.update(data)
                yield record
                if isinstance(record, End):
                    return
    except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Damaged(f"{path} is not a whole backup ({error}). Use another.") from error
