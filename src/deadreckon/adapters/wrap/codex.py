"""Codex. Its hooks are given as flags, and each runs `hook.sh`."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from deadreckon.adapters.wrap.agent import HOOK, NO_WORDS, Agent, Launch, Resumption, text_in
from deadreckon.config.settings import absolute
from deadreckon.errors import Refused, UsageError

_EVENTS = "SessionStart", "PreToolUse"
# After a hook's timeout the call runs, so it must outlast any commit.
_HOOK_SECONDS = 86_400
_ANSWER_SECONDS = 60.0
_UNFIT = {
    "--ephemeral": "it keeps no conversation",
    **dict.fromkeys(("--cloud", "--remote"), "its commands run elsewhere"),
    **dict.fromkeys(("-C", "--cd", "--worktree"), "it must work in the folder that --workspace names"),
}
_OUR_SETTINGS = re.compile(rf"(?:-c=?|--config=)?\s*(hooks(?:\.(?:{'|'.join(_EVENTS)}|state))?)\s*=")
_OF_THE_FIRST_PROMPT = "-i", "--image"


class Codex(Agent):
    name = "codex"
    own_traffic: ClassVar[dict[str, tuple[str, ...]]] = {
        "chatgpt.com": ("POST /backend-api/codex/analytics-events/*",),
        "ab.chatgpt.com": ("POST /otlp/*",),
    }

    def __init__(self, arguments: Sequence[str], workspace: Path) -> None:
        super().__init__(arguments, workspace)
        self.folder = absolute(os.environ.get("CODEX_HOME") or "~/.codex", workspace)
        self.refuse_flags([each.partition("=")[0] for each in arguments], _UNFIT)
        hooks = (found[1] for each in arguments if (found := _OUR_SETTINGS.match(each)))
        if setting := next(hooks, None):
            raise UsageError(f"wrap sets {setting} by a flag, and Codex keeps only one. Put yours in its config.toml.")
        if {"exec", "e"}.isdisjoint(arguments):
            raise UsageError('wrap protects Codex only when it runs by itself. Give it a prompt: codex exec "..."')

    def _parsed(self) -> Iterator[tuple[str | None, list[str]]]:
        """Each flag with its values, or None with a word. Its help says which flags take some."""
        shown = (self._run([*words, "--help"]).communicate()[0] for words in ([], ["exec"]))
        found = re.findall(r"(?m)^ +(?:(-\w), )?(--[\w-]+) <\S+>(\.\.\.)?$", "".join(shown))
        most = {flag: sys.maxsize if several else 1 for *flags, several in found for flag in flags if flag}
        rest = self.arguments[1:]
        while rest and (word := rest.pop(0)) != "--":
            words = [word]
            while rest and len(words) <= most.get(word, 0) and not rest[0].startswith("-"):
                words.append(rest.pop(0))
            yield (word.partition("=")[0] if word.startswith("-") and word != "-" else None), words

    def _run(self, arguments: list[str]) -> "subprocess.Popen[str]":
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([self.arguments[0], *arguments], cwd=self.workspace, encoding="utf-8", **pipes)

    def _listed_hooks(self, flags: list[str]) -> list[dict[str, Any]]:
        hello = {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "deadreckon", "version": "1"}}}
        question = {"id": 2, "method": "hooks/list", "params": {"cwds": [str(self.workspace)]}}
        with self._run([*flags, "app-server"]) as server:
            assert server.stdin is not None
            assert server.stdout is not None
            (patience := threading.Timer(_ANSWER_SECONDS, server.terminate)).start()
            print(
                *map(json.dumps, (hello, {"method": "initialized"}, question)), sep="\n", file=server.stdin, flush=True
            )
            answer: dict[str, Any] = next((each for each in map(json.loads, server.stdout) if each.get("id") == 2), {})
            patience.cancel()
        return [hook for place in answer.get("result", {}).get("data", ()) for hook in place["hooks"]]

    def _hook_flags(self) -> list[str]:
        """Codex skips a hook that it does not trust. These flags trust ours alone, and only for this run."""
        command = f"/bin/sh {shlex.quote(str(HOOK))} || exit 2"
        hook = f'{{type="command",command={json.dumps(command, ensure_ascii=False)},timeout={_HOOK_SECONDS}}}'
        flags = [word for event in _EVENTS for word in ("-c", f"hooks.{event}=[{{hooks=[{hook}]}}]")]
        ours = [each for each in self._listed_hooks(flags) if each.get("command") == command]
        if len(ours) < len(_EVENTS):
            raise Refused(
                "Codex did not load our hooks, so it was not started. See that `codex exec` works, that its feature "
                "`hooks` is on, and that its version is 0.177 or later."
            )
        trust = ",".join(f'"{each["key"]}"={{trusted_hash="{each["currentHash"]}"}}' for each in ours)
        return [*flags, "-c", f"hooks.state={{{trust}}}"]

    def launch(self, resumption: Resumption | None) -> Launch:
        parsed = list(self._parsed())
        words = [each[0] for flag, each in parsed if flag is None]
        if words[1:2] in (["resume"], ["fork"], ["review"]):
            raise UsageError(f'wrap cannot protect `codex exec {words[1]}`. Give it a prompt: codex exec "..."')
        # Settings that follow `exec` replace those before it, so ours go beside the user's.
        at = next(at for at, (flag, _) in enumerate(parsed) if flag is None)
        has_late_settings = any(flag in ("-c", "--config", "--enable", "--disable") for flag, _ in parsed[at:])
        parsed.insert(at + has_late_settings, ("-c", self._hook_flags()))
        if resumption is None:
            after_flags = self.arguments[self.arguments.index("--") :] if "--" in self.arguments else []
            return Launch([self.arguments[0], *(word for _, each in parsed for word in each), *after_flags])
        kept = (each for flag, each in parsed if each == words[:1] or flag not in (None, *_OF_THE_FIRST_PROMPT))
        arguments = [self.arguments[0], *(word for each in kept for word in each), "resume", resumption.session, "-"]
        return Launch(arguments, input=resumption.prompt)

    def answer_in(self, entry: object) -> str | None:
        match entry:
            case {"type": "response_item", "payload": {"role": "assistant", "content": list(parts)}}:
                return text_in(parts)
        return None

    def failure_in(self, entry: object) -> str | None:
        match entry:
            case {"type": "event_msg", "payload": {"type": "task_complete", "last_agent_message": None}}:
                return NO_WORDS
        return None

    def result_in(self, entry: object) -> str | None:
        match entry:
            case {"type": "response_item", "payload": {"call_id": _, "output": output}}:
                return str(output).partition("Output:")[0]
        return None
