"""Imported once, by the process that every service is forked from. It connects to nothing."""

import gc
import importlib

import boto3
import botocore.session
from genai_prices.data_snapshot import get_snapshot

_SERVICES = ("agent", "control", "executor", "reconciler", "snapshotter")
_MODULES = (
    "cli.main",
    "fleet.serving",
    "client.setups",
    "fleet.service_host",
    "storage.s3",
    "services.agent.served_model",
    *(f"services.{n}.service" for n in _SERVICES),
)

for name in (*(f"deadreckon.{module}" for module in _MODULES), "anyio._backends._asyncio", "openai", "soak.fleet"):
    importlib.import_module(name)

# Reading S3's description is most of the cost of a first client, so all sessions share one that has been read.
_loader = botocore.session.create_loader()
botocore.session.create_loader = lambda *_: _loader
boto3.Session().client("s3")
get_snapshot()
gc.freeze()
