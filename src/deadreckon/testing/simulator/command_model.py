"""A model that acts through commands, heeds no warning, and runs again whatever did not plainly succeed."""

import random
import re
from typing import Any

from deadreckon.schemas.contracts import REPEAT_ARGUMENT, SLEEP_TOOL
from deadreckon.services.agent.model import Answer, Message, PastCall, PastReply, ToolCall
from deadreckon.testing.simulator import outside

KEY_SECONDS = 86_400
_LOOKUP = 'key_header = "Key"\nlookup = { url = "https://lookup.invalid/{key}" }'
SETTINGS = f"""
[hosts.keyed]
key_header = "Key"
key_ttl = {KEY_SECONDS}
[hosts.own]
key_ttl = {KEY_SECONDS}
[hosts.settled]
{_LOOKUP}
settle_within = {outside.LATE_SECONDS}
[hosts.searched]
{_LOOKUP}
[hosts.guarded]
approval = true
"""
_HOSTS = "bare", "bare", "bare", "keyed", "own", "settled", "searched", "guarded"
_TRIES, _LOOKS = 4, 4
_WENT_WRONG = re.compile(r"^\[(?!exit status 0)|\A(Error|Not run|op-|You were|outcome)", re.MULTILINE)


def _job_ended_well(messages: list[Message]) -> bool:
    """By all that it was told since it started the job. A stop can cancel its look, and then only a note says so."""
    for message in reversed(messages):
        calls = message.calls if isinstance(message, PastReply) else []
        if any(call.name == "start_job" for call in calls):
            break
        if any("exited with status 0" in text for text in [call.result for call in calls] or [str(message)]):
            return True
    return False


class CommandModel:
    """The first word of a body names its intent, which should take effect once."""

    def __init__(
        self, chance: random.Random, task: str, meant_again: set[str], *, may_reword_connections: bool
    ) -> None:
        self._chance, self._may_reword_connections = chance, may_reword_connections
        self._rewords = chance.random() < 0.5
        self._goals = [self._goal(f"{task}{n}") for n in range(chance.randint(1, 3))]
        self._meant_again = meant_again

    def _write(self, intent: str) -> str:
        chance, host = self._chance, self._chance.choice(_HOSTS)
        if chance.random() < 0.1:
            return f"push git/repo {intent}"
        options = [f"key={intent}"] * (host == "own") + ["wait=0.2", "tries=2"][: chance.choice((0, 0, 0, 1, 2))]
        return " ".join([chance.choice(("POST", "POST", "POST", "PUT")), f"{host}/{intent}", intent, *options])

    def _goal(self, name: str) -> tuple[str, dict[str, Any]]:
        chance = self._chance
        kind = chance.choice(("shell", "shell", "shell", "start_job", "start_job", "connect", "read", "tool"))
        if kind == "tool":
            return "bare", {"text": name}
        if kind in ("connect", "read"):
            steps = [f"connect {chance.choice(('db:5432', 'bare:443'))} {name}" if kind == "connect" else "GET bare/"]
        else:
            steps = [self._write(name + part) for part in "ab"[: chance.choice((1, 1, 2))]]
        timeout = {"timeout": 0.5} if kind != "start_job" and chance.random() < 0.2 else {}
        command = " && ".join([*steps, f"sleep {chance.choice((0, 0.7))}"])
        return kind if kind == "start_job" else "shell", {"command": command, **timeout}

    def answer(self, messages: list[Message]) -> Answer:
        """It keeps its place in the ids of its calls, so that a rewind takes that back too."""
        calls = [call for message in messages if isinstance(message, PastReply) for call in message.calls]
        if not calls:
            return self._begin(0)
        last, (goal, tries, looks) = calls[-1], map(int, re.findall(r"\d+", calls[-1].id))
        job = re.match(r"Started (job-\d+)|(job-\d+) is running", last.result)
        if job and looks < _LOOKS:
            place = f"{goal}_{tries}_{looks + 1}"
            look = ToolCall(f"look{place}", "job_output", {"job": job[1] or job[2]})
            return Answer("", [ToolCall(f"wait{place}", SLEEP_TOOL, {"seconds": 1.5}), look])
        has_failed = not _job_ended_well(messages) if looks else _WENT_WRONG.search(last.result)
        if job or not has_failed or tries == _TRIES or last.name == "bare":
            return self._begin(goal + 1)
        tried = next(call for call in reversed(calls) if "command" in call.arguments)
        return Answer("", [ToolCall(f"run{goal}_{tries + 1}_0", tried.name, self._again(tried, last.result))])

    def _begin(self, goal: int) -> Answer:
        return Answer("", [ToolCall(f"run{goal}_1_0", *self._goals[goal])]) if self._goals[goal:] else Answer("done")

    def _again(self, tried: PastCall, result: str) -> dict[str, Any]:
        steps = [step.split() for step in tried.arguments["command"].split(" && ")]
        if re.search(": (400|connection refused|the server rejected)", result):
            # A plain failure is the model's own to handle: nothing keeps it from repeating what it saw succeed.
            steps = [step for step in steps if f"{step[1]}: 201" not in result]
        for step in steps:
            may_differ = step[0] in ("POST", "PUT") or (step[0] == "connect" and self._may_reword_connections)
            step += ["again"] * (may_differ and self._rewords and self._chance.random() < 0.7)
        arguments = {"command": " && ".join(map(" ".join, steps))}
        if (offered := re.search(f'{REPEAT_ARGUMENT}="(.*?)"', result)) and self._chance.random() < 0.15:
            self._meant_again.update(step[2] for step in steps if step[2:])
            arguments[REPEAT_ARGUMENT] = offered[1]
        return arguments
