"""A nightly job: one agent for each package plans its upgrades, CI tries the plans, and an agent explains a failure.

    deadreckon up --tools FILE
    deadreckon schedule add nightly "0 2 * * *" --tz Europe/Berlin -- start nightly --tools FILE --from REPO

FILE is this file. Each agent reads a copy of REPO, a folder or a Git address.
CI_URL names a CI service that honours idempotency keys. It tells webhook.py how each run ended.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import httpx2

import deadreckon

# An agent gets only the tools that are named here, so none of them can start CI.
AGENT = {"model": "openai-responses:gpt-6.2-sol", "tools": ["read_file"], "max_turns": 20}


@dataclass
class Verdict:
    passed: bool
    log: str = ""


@deadreckon.tool(key_ttl=86_400)
def start_ci(call: deadreckon.Call, plan: str, task: str) -> int:
    """Start a CI run, and give its number."""
    body, key = {"text": plan, "task": task}, {"Idempotency-Key": call.key}
    return httpx2.post(os.environ["CI_URL"], json=body, headers=key).raise_for_status().json()["id"]


@deadreckon.program
async def nightly(task: deadreckon.Task, packages: Sequence[str] = ("api", "web", "cli")) -> str:
    asks = [AGENT | {"prompt": f"Plan the dependency upgrades of {package}."} for package in packages]
    plans = await task.map("plan", deadreckon.agent, asks)
    run = await task.call("ci", start_ci, plan="\n".join(plans), task=task.id)
    try:
        verdict = await task.receive("verdict", topic=f"ci-{run}", timeout=4 * 3600, returns=Verdict)
    except deadreckon.WaitTimeout:
        return f"CI run {run} did not end in four hours."
    if verdict.passed:
        return f"CI run {run} passed."
    child = await task.spawn("explain", deadreckon.agent, prompt=f"Why did CI fail?\n{verdict.log}", **AGENT)
    return f"CI run {run} failed. {await child.result()}"
