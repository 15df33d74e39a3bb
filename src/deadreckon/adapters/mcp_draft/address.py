"""How the draft reaches its server. Any word may be a credential, so only what is plainly none is written out."""

import os
import re
from itertools import pairwise
from typing import Any

from deadreckon.config.settings import command_environment
from deadreckon.schemas.mcp import McpServer

SECRET_NAME = re.compile(r"token|secret|pass|pwd|key|auth|credential|cookie|session|\bpin\b", re.I)
_FLAG = r"--[a-z]+(?:-[a-z]+)*|-[A-Za-z]{1,2}"
_VARIABLE = r"(?<!\$)\$\{(?:env:)?\w+\}"
_URL = r"https?://(?P<host>[\w.-]+|\[[\da-f:]+\])(?::\d+)?(?:/(?:mcp|api|http|stream|v\d+)?)*"
_PACKAGE = r"(?:@?[a-z][a-z.-]*/)*[a-z]+(?:[._-][a-z]+)*(?:(?:@|==|:)(?:latest|[\d.]+))?"
_HARMLESS = re.compile(rf"{_URL}|(?:Bearer |Basic )?{_VARIABLE}|\d{{1,5}}|run|exec|serve|start|mcp|stdio|true|false|")
_BEFORE_A_PACKAGE = ("npx", "bunx", "uvx", "-y", "--yes", "-m", "--from")
_FILLER = ("mcp", "server", "main", "index", "py", "js", "ts", "latest", "www", "api", "com", "localhost")


def _is_package(word: str, before: str) -> bool:
    is_called_one = re.search(r"(?<![a-z])mcp(?![a-z])|modelcontextprotocol", word)
    return bool(re.fullmatch(_PACKAGE, word) and (is_called_one or os.path.basename(before) in _BEFORE_A_PACKAGE))


def default_name(server: McpServer) -> str:
    """After its host, its package, its script or its program."""
    line = [server.command or "", *server.args]
    if server.url is not None:
        host = re.match(r"https?://([a-z.-]+)(?::\d+)?(?:/[^@]*)?$", server.url.lower())
        candidates = host[1].split(".")[-2:-1] if host else []
    else:
        pairs = [(before, word) for before, word in pairwise(line) if not SECRET_NAME.search(before)]
        scripts = [word for _, word in pairs if word.endswith((".py", ".js", ".ts")) and os.path.isfile(word)]
        candidates = [*(word for before, word in pairs if _is_package(word, before)), *scripts, line[0]]
    for each in candidates:
        if parts := [part for part in re.findall("[a-z]+", os.path.basename(each).lower()) if part not in _FILLER]:
            return "_".join(parts)[:24]
    return "server"


class Address:
    def __init__(self, name: str, server: McpServer, *, with_env: bool) -> None:
        self._name, self._folder = name, server.cwd or "."
        self.withheld: dict[str, str] = {}
        """The values that were left out, by the variable that stands for each."""
        self.terms: dict[str, Any]
        if server.url is not None:
            headers = {header: self._value(each, header, is_secret=True) for header, each in server.headers.items()}
            self.terms = {"url": self._value(server.url, "url"), "headers": headers}
        else:
            line = [server.command or "", *server.args]
            arguments = [self._argument(word, line[at], at + 1) for at, word in enumerate(server.args)]
            env = {key: self._value(each, key, is_secret=True) for key, each in server.env.items()} if with_env else {}
            self.terms = {"command": server.command, "args": arguments, "env": env}

    def _argument(self, word: str, before: str, position: int) -> str:
        flag = before if before.startswith("-") and "=" not in before else ""
        is_secret = bool(SECRET_NAME.search(flag)) or flag in ("-p", "-k", "-t")
        if re.fullmatch(_FLAG, word) or (not is_secret and _is_package(word, before)):
            return word
        if joined := re.fullmatch(rf"({_FLAG}|[A-Z]+(?:_[A-Z]+)+)=(.+)", word, re.S):
            return f"{joined[1]}={self._value(joined[2], joined[1], is_secret=bool(SECRET_NAME.search(joined[1])))}"
        return self._value(word, flag if flag.startswith("--") else f"argument_{position}", is_secret=is_secret)

    def _value(self, text: str, label: str, *, is_secret: bool = False) -> str:
        is_path = text.isprintable() and os.path.exists(os.path.join(self._folder, os.path.expanduser(text)))
        is_harmless = _HARMLESS.fullmatch(text) and not (is_secret and text.isdecimal())
        if is_path or is_harmless:
            return text
        name, own = (re.sub(r"[^A-Z0-9]+", "_", each.upper()).strip("_") for each in (self._name, label))
        variable = own if own.startswith(f"{name}_") else f"{name}_{own}"
        variable = variable if command_environment({variable: ""}) else f"MCP_{variable}"
        while self.withheld.setdefault(variable, text) != text:
            variable += "_2"
        return f"${{{variable}}}"
