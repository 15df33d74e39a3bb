"""The store in S3.

Denying delete does not stop an overwrite. So every read asks for an object's oldest version, which in a
versioned bucket no worker can change or remove.
"""

import base64
import functools
import hashlib
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from deadreckon.errors import Denied, StoreError
from deadreckon.schemas.work import Credentials
from deadreckon.storage.store import Listed

_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": 3},
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=16,
)
_OLD_CHECKSUMS = Config(request_checksum_calculation="when_required", response_checksum_validation="when_required")
_CONFLICT_TRIES = 3
_session_lock = threading.Lock()
_shared_session = functools.cache(boto3.Session)


def is_aws(endpoint: str) -> bool:
    return (urlsplit(endpoint).hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))


def _add_md5(params: dict[str, Any], **_: object) -> None:
    body = params.get("Body", b"")
    file = io.BytesIO(body) if isinstance(body, bytes) else body
    digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).digest()
    file.seek(0)
    params["ContentMD5"] = base64.b64encode(digest).decode()


def new_client(session: Any, service: str, config: Config, **options: Any) -> Any:
    """A bucket with Object Lock needs a checksum. AWS gets boto3's own; other stores may know only Content-MD5."""
    made = session.client(service, config=config, **options)
    if service == "s3" and not is_aws(made.meta.endpoint_url):
        made = session.client(service, config=config.merge(_OLD_CHECKSUMS), **options)
        made.meta.events.register("provide-client-params.s3.PutObject", _add_md5)
    return made


def client(service: str, credentials: Credentials | None = None) -> Any:
    if credentials is None:
        return new_client(boto3.Session(), service, _CONFIG)
    with _session_lock:  # a session is slow to make, and not safe to share
        return new_client(
            _shared_session(),
            service,
            _CONFIG,
            endpoint_url=credentials.endpoint,
            region_name=credentials.region,
            aws_access_key_id=credentials.access_key,
            aws_secret_access_key=credentials.secret_key,
            aws_session_token=credentials.token,
        )


def status_of(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


@contextmanager
def translated(what: str) -> Iterator[None]:
    try:
        yield
    except NoCredentialsError as error:
        raise Denied(f"cannot {what}: there are no AWS credentials. Set AWS_ACCESS_KEY_ID or AWS_PROFILE.") from error
    except ClientError as error:
        denied = status_of(error) in (401, 403) or "ExpiredToken" in str(error)
        raise (Denied if denied else StoreError)(f"cannot {what}: {error}. See: deadreckon doctor") from error
    except (BotoCoreError, ValueError) as error:
        raise StoreError(f"cannot {what}: {error}. See: deadreckon doctor") from error


class S3Store:
    folder = None

    def __init__(self, bucket: str, prefix: str, credentials: Credentials | None) -> None:
        self.bucket, self.prefix = bucket, prefix
        self._address = f"the store at s3://{bucket}/{prefix}"
        self._oldest: dict[str, dict[str, str]] = {}
        self._keeps_versions = True
        with translated(f"open {self._address}"):
            self.client = client("s3", credentials)

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + name}

    def put(self, name: str, data: bytes) -> bool:
        with translated(f"write to {self._address}"):
            for tries_left in reversed(range(_CONFLICT_TRIES)):
                try:
                    self.client.put_object(**self._at(name), Body=data, IfNoneMatch="*")
                    break
                except ClientError as error:
                    if status_of(error) == 412:  # perhaps by our own retry
                        return False
                    if status_of(error) != 409 or not tries_left:
                        raise
        return True

    def _versions(self, prefix: str, kinds: tuple[str, ...] = ("Versions",)) -> Iterator[dict[str, Any]]:
        """Each key's versions come newest first."""
        where = {"Bucket": self.bucket, "Prefix": self.prefix + prefix, "Delimiter": "/"}
        if self._keeps_versions:
            try:
                for page in self.client.get_paginator("list_object_versions").paginate(**where):
                    yield from (version for kind in kinds for version in page.get(kind, ()))
                return
            except ClientError as error:
                if status_of(error) != 501:
                    raise
                self._keeps_versions = False
        for page in self.client.get_paginator("list_objects_v2").paginate(**where):
            yield from page.get("Contents", ())

    def listing(self, prefix: str) -> dict[str, Listed]:
        with translated(f"read {self._address}"):
            oldest = {version["Key"].removeprefix(self.prefix): version for version in self._versions(prefix)}
        for name, version in oldest.items():
            unversioned = version.get("VersionId", "null") == "null" and version.get("IsLatest", True)
            self._oldest[name] = {} if unversioned else {"VersionId": version["VersionId"]}
        return {name: Listed(version["Size"], version["LastModified"].timestamp()) for name, version in oldest.items()}

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        if name not in self._oldest and name not in self.listing(name):
            return None
        request = self._at(name) | self._oldest[name]
        if start or length is not None:
            request["Range"] = f"bytes={start}-{'' if length is None else start + length - 1}"
        with translated(f"read {self._address}"):
            try:
                return bytes(self.client.get_object(**request)["Body"].read())
            except ClientError as error:
                if status_of(error) == 416:
                    return b""
                # Without the right to list the whole bucket, AWS answers 403 for a key that is gone.
                if status_of(error) == 404 or (status_of(error) == 403 and name not in self.listing(name)):
                    return None
                raise

    def delete(self, name: str) -> None:
        with translated(f"delete from {self._address}"):
            for version in list(self._versions(name, ("Versions", "DeleteMarkers"))):
                if version["Key"] == self.prefix + name:
                    which = {"VersionId": version["VersionId"]} if "VersionId" in version else {}
                    self.client.delete_object(**self._at(name), **which)
        self._oldest.pop(name, None)
