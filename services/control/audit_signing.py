"""Signs the index of an audit bundle, from what control itself reads in the log and the store."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from deadreckon.errors import Damaged, NotFound, Refused
from deadreckon.host.home import Home
from deadreckon.runtime.context import Context
from deadreckon.schemas import bundle, envelope, limits
from deadreckon.schemas.bundle import Attestation, Header, Listed, Signed
from deadreckon.schemas.values import Value, as_time, shorten
from deadreckon.schemas.work import Attest, Attested
from deadreckon.storage import files
from deadreckon.storage.repository import Repository

_SEED_BYTES = 32
_LABEL_CHARS = 128


def signing_key(home: Home) -> Ed25519PrivateKey:
    path = home.keys / "audit.key"
    if len(seed := files.read_or_create(path, os.urandom(_SEED_BYTES))) != _SEED_BYTES:
        raise Damaged(f"{path} is not a key. Bring it back from a backup, or remove it and give auditors the new one.")
    return Ed25519PrivateKey.from_private_bytes(seed)


def public_key(key: Ed25519PrivateKey) -> str:
    return bundle.KEY_PREFIX + key.public_key().public_bytes_raw().hex()


class Index:
    """What a bundle will hold."""

    def __init__(self) -> None:
        self.entries: list[Attestation] = []
        self.references: dict[str, int] = {}
        self.size = 0

    def add(self, messages: Sequence[bytes]) -> None:
        for data in messages:
            entry = Attestation(len(self.entries) + 1, 1, envelope.digest(data))
            with suppress(envelope.Unreadable):
                event = envelope.decode(data)
                n, event_id, kind = event.envelope.n, event.envelope.id, event.envelope.type
                entry = replace(entry, n=n, id=event_id[:_LABEL_CHARS], type=kind[:_LABEL_CHARS])
                for blob_id in bundle.references(event.body):
                    self.references.setdefault(blob_id, n)
            self.entries.append(entry)
            self.size += len(data)

    def sign(self, key: Ed25519PrivateKey, header: Header, values: Sequence[Listed]) -> bytes:
        def signed(kind: str, record: Value, header_signature: str) -> Signed:
            content = msgspec.json.encode(record)
            return Signed(kind, key.sign(bundle.signed_bytes(kind, content, header_signature)).hex(), content)

        first, count = signed("header", header, ""), len(self.entries)
        lines = [first, *(signed("entry", replace(entry, of=count), first.signature) for entry in self.entries)]
        lines += [signed("listed", value, first.signature) for value in values]
        return bundle.FIRST_LINE + b"\n" + b"".join(map(bundle.signed_line, lines))


async def attest(context: Context, request: Attest, actor: str, repository: Callable[[str], Repository]) -> Attested:
    task, machine, index, last_seq = request.task, context.machine, Index(), 0
    # Taken first: the bundle holds everything that was acknowledged before this time.
    exported = as_time(machine.now())
    async for page in context.log.history(task):
        index.add([stored.data for stored in page])
        last_seq = page[-1].seq
        if len(index.entries) + len(index.references) > limits.BUNDLE_RECORDS or index.size > limits.BUNDLE_EVENT_BYTES:
            raise Refused(
                f"{task} is past a bundle's limit of {limits.BUNDLE_RECORDS} events and values, or "
                f"{limits.BUNDLE_EVENT_BYTES} bytes of events. Save it unsigned: deadreckon events {task} --json"
            )
    if not index.entries:
        raise NotFound(f"there is no task {task}. See which there are with: deadreckon list")

    def listed(blob_id: str, n: int) -> Listed:
        with suppress(Damaged):
            return Listed(blob_id, n, envelope.digest(repository(task).get_blob(blob_id)))
        return Listed(blob_id, n, None)

    def sign() -> Attested:
        key, values = signing_key(context.home), [listed(*each) for each in index.references.items()]
        signer = shorten(socket.gethostname(), _LABEL_CHARS)
        header = Header(task, public_key(key), signer, exported, actor, len(values), request.under)
        return Attested(index.sign(key, header, values), last_seq, tuple(v.id for v in values if v.sha256 is not None))

    return await machine.in_thread(sign)
