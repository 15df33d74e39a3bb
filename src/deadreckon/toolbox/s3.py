"""A conditional S3 put: it creates an object, and never replaces one."""

from pathlib import Path
from typing import Any

from deadreckon.toolbox.web import is_refusal
from deadreckon.tools.definition import Call, Rejected, Tool, Uncertain, tool

_METADATA = "deadreckon-key"
_TIMEOUT_SECONDS = 120
_LARGEST_PUT_BYTES = 5 * 1024**3


def _source(call: Call, path: str, to: str) -> Path:
    if any(part in ("", ".", "..") for part in to.split("/")):
        raise Rejected("`to` must be a plain name, such as reports/today.csv")
    root = call.workspace.resolve() if call.workspace else None
    source = (root / path).resolve() if root and "\0" not in path else None
    if root is None or source is None or not source.is_relative_to(root) or not source.is_file():
        raise Rejected(f"{path} is not a file in the workspace")
    if source.stat().st_size > _LARGEST_PUT_BYTES:
        raise Rejected(f"{path} is past the limit of {_LARGEST_PUT_BYTES} bytes for one put")
    return source


def _is_ours(found: dict[str, Any], key: str | None) -> bool:
    return bool({field.lower(): value for field, value in found["Metadata"].items()}.get(_METADATA, "") == key)


def _verdict(status: int, reason: str) -> Exception:
    return Rejected(reason, retry_after=0 if status == 429 else None) if is_refusal(status) else Uncertain(reason)


def s3_put(
    bucket: str,
    prefix: str = "",
    *,
    key_ttl: float = 86_400,
    approval: bool = False,
    name: str = "s3_put",
    **client_options: Any,
) -> Tool[..., Any]:
    """`key_ttl` is how long nobody deletes a new object. `client_options` go to boto3, as `endpoint_url` does."""
    import boto3
    from botocore import exceptions
    from botocore.config import Config

    from deadreckon.storage.s3 import new_client, status_of

    config = Config(retries={"total_max_attempts": 1}, read_timeout=_TIMEOUT_SECONDS)
    client = new_client(boto3.Session(), "s3", config, **client_options)

    def head(to: str) -> dict[str, Any] | None:
        try:
            return dict(client.head_object(Bucket=bucket, Key=prefix + to))
        except exceptions.ClientError as error:
            if status_of(error) == 404:
                return None
            raise  # without the right to list, a missing object is a 403, which proves nothing

    def receipt(to: str, found: dict[str, Any]) -> dict[str, str]:
        return {"bucket": bucket, "key": prefix + to, "etag": found["ETag"]}

    description = f"Upload a file from the workspace as a new object under s3://{bucket}/{prefix}."

    @tool(effect="external", key_ttl=key_ttl, timeout=3600, approval=approval, name=name, description=description)
    def put(call: Call, path: str, to: str) -> dict[str, str]:
        try:
            with open(_source(call, path, to), "rb") as body:
                metadata = {_METADATA: call.key}
                done = client.put_object(Bucket=bucket, Key=prefix + to, Body=body, IfNoneMatch="*", Metadata=metadata)
        except (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError) as error:
            raise Rejected(str(error), retry_after=0) from error
        except (exceptions.NoCredentialsError, exceptions.ParamValidationError) as error:
            raise Rejected(str(error)) from error
        except exceptions.ClientError as error:
            if status_of(error) != 412:
                raise _verdict(status_of(error), str(error)) from error
            if (done := head(to)) is None:
                raise Uncertain(f"{prefix + to} was in the way, and cannot be seen now") from error
            if not _is_ours(done, call.key):  # the object in the way may be our own first attempt
                raise Rejected(f"{prefix + to} exists already. Choose another name.") from error
        return receipt(to, done)

    @put.lookup
    def find(call: Call, to: str) -> list[dict[str, str]]:
        return [receipt(to, found)] if (found := head(to)) and _is_ours(found, call.key) else []

    @put.undo
    def delete(call: Call, to: str) -> dict[str, str]:
        if not ((found := head(to)) and _is_ours(found, call.undoes_key)):
            raise Rejected(f"{prefix + to} is no longer the object that was put")
        # In a versioned bucket, a delete that names no version only hides the object.
        version = found.get("VersionId", "null")
        which = {"IfMatch": found["ETag"]} if version == "null" else {"VersionId": version}
        client.delete_object(Bucket=bucket, Key=prefix + to, **which)
        return {"deleted": prefix + to}

    return put.declare(
        resource=f"s3://{bucket}/{prefix}",
        permits="create objects, and in an undo delete its own",
        revoked_by=f"whoever manages the credentials or the policy of the bucket {bucket}",
        reversible=True,
    )
