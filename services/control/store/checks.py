"""Finds out what the store enforces, by trying it on objects of our own."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress

from deadreckon.errors import Denied, StoreError
from deadreckon.schemas.work import Finding
from deadreckon.services.control.store.credentials import Issuer
from deadreckon.storage import locations
from deadreckon.storage.store import Store

_ORIGINAL = b"original"


def _finding(check: str, holds: bool, if_so: str, if_not: str) -> Finding:
    return Finding(check, "ok" if holds else "not enforced", if_so if holds else if_not)


def _is_denied(action: Callable[[], object]) -> bool:
    from deadreckon.storage.s3 import translated

    try:
        with translated("probe"):
            action()
    except Denied:
        return True
    return False


def probe(store: Store, location: str, issuer: Issuer | None) -> list[Finding]:
    # The dot keeps these apart from any real task, and the second name begins with the first.
    task = f"probe.{secrets.token_hex(4)}"
    own, other = (f"{locations.task_prefix(name)}packs/object" for name in (task, f"{task}b"))
    findings = []
    try:
        store.put(own, _ORIGINAL)
        store.put(other, _ORIGINAL)
        if store.get(own) != _ORIGINAL or own not in store.listing(own.removesuffix("object")):
            raise StoreError(f"{location} does not give back what was just written. Use a store that is consistent.")
        findings.append(Finding("store", "ok", f"{location} can be written, read and listed"))
        if locations.is_s3(location):
            findings += _probe_s3(store, location, issuer, task, own, other)
        else:
            remedy = "Use S3 with store_role to confine workers."
            detail = f"the store is a folder: any process of this user can read, change or delete it. {remedy}"
            findings.append(Finding("worker access", "not enforced", detail))
        store.delete(own)
        findings.append(Finding("clean-up", "ok", "the janitor can delete"))
    except StoreError as error:
        findings.append(Finding("store", "broken", str(error).removesuffix(" See: deadreckon doctor")))
    finally:
        with suppress(StoreError):
            for name in (own, other, f"{own}-copy") if findings[:1] and findings[0].result == "ok" else ():
                store.delete(name)
        if store.folder is not None:
            for name in (own, other):
                with suppress(OSError):
                    (store.folder / name).parent.rmdir()
                    (store.folder / name).parent.parent.rmdir()
    return findings


def _probe_s3(store: Store, location: str, issuer: Issuer | None, task: str, own: str, other: str) -> Iterator[Finding]:
    from deadreckon.storage.s3 import S3Store

    bucket, prefix = locations.bucket_and_prefix(location)
    worker = S3Store(bucket, prefix, issuer.issue(task, "snapshots") if issuer else None)
    client, at = worker.client, {"Bucket": bucket, "Key": prefix + own}
    _is_denied(lambda: client.put_object(**at, Body=b"overwritten"))
    yield _finding(
        "overwrites",
        locations.open_store(location).get(own) == _ORIGINAL,
        "an overwrite does not destroy an object",
        "an overwrite destroys an object. Turn on versioning for the bucket, with no rule that expires old versions.",
    )
    if issuer is None:
        remedy = "Set store_role, if the store has STS, to confine each to its task and deny it deletes."
        yield Finding("worker access", "not enforced", f"workers use their own credentials. {remedy}")
        return
    worker.listing(own.removesuffix("object"))
    version = {"VersionId": client.head_object(**at).get("VersionId") or "null"}
    reaches = (
        lambda: client.get_object(Bucket=bucket, Key=prefix + other),
        lambda: client.list_objects_v2(Bucket=bucket, Prefix=prefix + other.removesuffix("object")),
        lambda: client.put_object(Bucket=bucket, Key=prefix + other, Body=b""),
    )
    ignored = "The store ignores session policies."
    yield _finding(
        "other tasks",
        all(map(_is_denied, reaches)),
        "a worker cannot read, list or write another task's objects",
        f"a worker can reach another task's objects. {ignored}",
    )
    source = f"{bucket}/{prefix}{other}"
    yield _finding(
        "copies",
        _is_denied(lambda: client.copy_object(Bucket=bucket, Key=f"{prefix}{own}-copy", CopySource=source)),
        "a worker cannot copy another task's objects",
        "the store does not check the source of a copy. A worker that learnt the random name of another task's "
        "object could copy it, though not decrypt it.",
    )
    yield _finding(
        "deletes",
        _is_denied(lambda: client.delete_object(**at)) and _is_denied(lambda: client.delete_object(**at, **version)),
        "a worker cannot delete",
        f"a worker can delete. {ignored}",
    )
