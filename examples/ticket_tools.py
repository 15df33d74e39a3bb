"""The tools that the examples share. SERVICE_URL names a ticket service that can list tickets by their marker."""

import os

import httpx2

from deadreckon import Call, tool


@tool(effect="workspace")
def write_note(call: Call, path: str, text: str) -> str:
    """Write a note in the workspace."""
    (call.workspace / os.path.basename(path)).write_text(text)
    return "written"


@tool(effect="external", settle_within=30)
def file_ticket(call: Call, text: str) -> dict:
    """File a ticket."""
    return httpx2.post(os.environ["SERVICE_URL"], json={"text": text, "marker": call.key}).raise_for_status().json()


@file_ticket.lookup
def find_ticket(call: Call) -> list[dict]:
    return httpx2.get(os.environ["SERVICE_URL"], params={"marker": call.key}).raise_for_status().json()
