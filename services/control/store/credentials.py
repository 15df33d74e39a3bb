"""Short-lived S3 credentials for one role in one task."""

import json
import threading
from typing import Any

from deadreckon.schemas.work import Credentials, Role, Shared
from deadreckon.storage import locations

LIFETIME_SECONDS = 3600


def session_policy(location: str, role_arn: str, rights: locations.Rights) -> dict[str, Any]:
    """No statement allows a delete. Every prefix ends in a slash, or task `a` would reach task `ab`."""
    bucket, prefix = locations.bucket_and_prefix(location)
    arn = f"arn:{role_arn.split(':')[1]}:s3:::{bucket}"
    readable, writable = ([f"{prefix}{part}*" for part in parts] for parts in rights)
    listing = ["s3:ListBucket", "s3:ListBucketVersions"]
    statements: list[dict[str, Any]] = [
        # AWS checks a listing against the bucket and its prefix; SeaweedFS, against the prefix as a resource.
        {"Action": listing, "Resource": [arn], "Condition": {"StringLike": {"s3:prefix": readable}}},
        {"Action": ["s3:GetObject", "s3:GetObjectVersion", *listing], "Resource": [f"{arn}/{p}" for p in readable]},
    ]
    if writable:
        statements.append({"Action": ["s3:PutObject"], "Resource": [f"{arn}/{part}" for part in writable]})
    # For a bucket with a customer's key. The role's own policy says which keys; this allows them through S3 alone.
    through_s3 = {"StringLike": {"kms:ViaService": ["s3.*"]}}
    kms = ["kms:Decrypt", "kms:GenerateDataKey"] if writable else ["kms:Decrypt"]
    statements.append({"Action": kms, "Resource": ["*"], "Condition": through_s3})
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement} for statement in statements]}


class Issuer:
    def __init__(self, location: str, role_arn: str) -> None:
        self._location, self._role_arn = location, role_arn
        self._clients: tuple[Any, Any] | None = None
        self._making_clients = threading.Lock()

    def issue(self, task: str, role: Role, shared: Shared | None = None, fills_base: bool = False) -> Credentials:
        from deadreckon.storage import s3

        policy = session_policy(self._location, self._role_arn, locations.rights(task, role, shared, fills_base))
        with s3.translated(f"assume the role {self._role_arn}"):
            with self._making_clients:  # they are slow to make, and a burst of tasks asks all at once
                sts, store = self._clients = self._clients or (s3.client("sts"), s3.client("s3"))
            issued = sts.assume_role(
                RoleArn=self._role_arn,
                RoleSessionName=f"{role}-{task}"[:64],
                Policy=json.dumps(policy, separators=(",", ":")),
                DurationSeconds=LIFETIME_SECONDS,
            )["Credentials"]
        # AWS's own endpoint is left for the worker to find, since it depends on the bucket.
        endpoint = None if s3.is_aws(store.meta.endpoint_url) else store.meta.endpoint_url
        secrets = issued["AccessKeyId"], issued["SecretAccessKey"], issued["SessionToken"]
        return Credentials(*secrets, endpoint, store.meta.region_name, LIFETIME_SECONDS)
