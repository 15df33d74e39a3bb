"""Pi. Its hooks are the extension `pi.js`, which also puts our news in place of a prompt that was already given."""

import os
from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path

from deadreckon.adapters.wrap.agent import HOOK, NO_WORDS, Agent, Launch, Resumption, text_in
from deadreckon.config.settings import absolute
from deadreckon.errors import UsageError

_SESSION_FLAGS = "-c", "--continue", "-r", "--resume", "--session", "--session-id", "--fork", "--no-session"
_NO_PROMPT = "[deadreckon]"


class Pi(Agent):
    name = "pi"

    def __init__(self, arguments: Sequence[str], workspace: Path) -> None:
        super().__init__(arguments, workspace)
        flags = list(takewhile(lambda each: each != "--", arguments[1:]))
        if {"-p", "--print"}.isdisjoint(flags) and ("--mode", "json") not in pairwise(flags):
            raise UsageError('wrap protects Pi only when it runs by itself. Give it a prompt: pi -p "..."')
        self.refuse_flags(flags, dict.fromkeys(_SESSION_FLAGS, "each task has a conversation of its own"))
        given = dict(pairwise(flags)).get("--agent-dir") or os.environ.get("PI_CODING_AGENT_DIR")
        self.folder = absolute(given or "~/.pi/agent", workspace)

    def launch(self, resumption: Resumption | None) -> Launch:
        program, *rest = self.arguments
        hooks = [program, "--extension", str(Path(__file__).with_suffix(".js"))]
        session = ["--session", str(resumption.file)] if resumption else []
        if resumption:  # a prompt that came on stdin may not come again
            rest += [_NO_PROMPT] if "--" in rest else ["--", _NO_PROMPT]
        variables = {"DR_HOOK": str(HOOK), "DR_PROMPT": str(resumption.prompt) if resumption else ""}
        return Launch([*hooks, *session, *rest], variables)

    def answer_in(self, entry: object) -> str | None:
        match entry:
            case {"type": "message", "message": {"role": "assistant", "content": list(parts)}}:
                return text_in(parts)
        return None

    def result_in(self, entry: object) -> str | None:
        match entry:
            case {"message": {"role": "toolResult", "isError": True, "content": [*_, {"text": str(text)}]}}:
                return text.rpartition("\n")[2]
        return None

    def failure_in(self, entry: object) -> str | None:
        match entry:
            case {"message": {"role": "assistant", "stopReason": "error" | "aborted" | "length" as why} as message}:
                return str(message.get("errorMessage") or why)
            case {"message": {"role": "assistant", "stopReason": "stop"}} if not (self.answer_in(entry) or "").strip():
                return NO_WORDS
        return None
