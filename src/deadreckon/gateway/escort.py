"""Starts a command under its connection watch and its gateway."""

import operator
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from deadreckon.config.settings import Settings
from deadreckon.gateway import seccomp
from deadreckon.gateway.servers import Names, OurServers, TaskServers
from deadreckon.gateway.watch import OURS, Watch
from deadreckon.host import nats_server, processes, sandbox
from deadreckon.host.home import Home
from deadreckon.host.processes import Command, Started
from deadreckon.host.sandbox import Jail
from deadreckon.projections.decide import hosts
from deadreckon.schemas.gateway import Accounts, AnyReport, Passage, Reaching, Sending, Terms
from deadreckon.schemas.values import Policy

if TYPE_CHECKING:
    from deadreckon.gateway.proxy import Gateway

# `su` is also a word, so it counts only where a program's name stands.
_RAISES_PRIVILEGES = re.compile(
    r"(?<![\w.-])(sudo|doas|pkexec)(?![\w./-])"
    r"|(?:^|[;&|({`]|\b(?:then|do|else|exec|time|nohup)[ \t]|/bin/)[ \t]*(su)(?!\S)",
    re.MULTILINE,
)
_NATS_PORT, _NATS_MONITOR_PORT = 4222, 8222
_REMARKS_KEPT = 20


def why_unwatched(text: str, jail: Jail | None) -> str | None:
    """Known before the command starts. The watch keeps a program from gaining privileges, as the sandbox does."""
    if why := seccomp.why_unavailable():
        return f"the connection watch cannot be had here: {why}"
    if jail is not None:
        is_setuid = os.stat(sandbox.find()).st_mode & stat.S_ISUID and os.geteuid() != 0
        return "the connection watch cannot be had with a bwrap that is setuid" if is_setuid else None
    return f"it names {match[1] or match[2]}" if (match := _RAISES_PRIVILEGES.search(text)) else None


def forbidden(settings: Settings) -> tuple[str, ...]:
    """For `Terms.forbidden`. The home's consoles, and a server that it starts later, are found at each connection."""
    found, urls = [], settings.nats_url or nats_server.url(Home(settings.home))
    for url in map(str.strip, urls.split(",") if urls else ()):
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
        ports = parts.port or _NATS_PORT, *([_NATS_MONITOR_PORT] if settings.nats_url else [])
        found += [f"{host}:{port}" for port in ports]
    return tuple(found)


class Escort:
    """For one command. `policy` gives a later one than the terms', and `on_refusal` hears of each as it happens."""

    def __init__(
        self,
        terms: Terms,
        accounts: Accounts,
        folder: Path,
        policy: Callable[[], Policy] | None = None,
        on_refusal: Callable[[str], None] | None = None,
    ) -> None:
        self._terms, self._accounts, self._folder = terms, accounts, folder
        self._policy, self._on_refusal = policy or (lambda: terms.policy), on_refusal
        self._names = Names()
        self._gateway: Gateway | None = None
        self._watch: Watch | None = None
        self._refused: list[str] = []
        self._started: Started | None = None

    def start(self, command: Command, is_watched: bool | None = None) -> Started:
        """It never calls the accounts itself, and it raises rather than leave out a watch that was promised."""
        from deadreckon.gateway.proxy import Gateway  # slow to import, and many workers never start a command

        mark, jail, environ = f"{self._terms.task} {command.home}", command.jail, processes.environment(command)
        if is_watched is None:
            is_watched = why_unwatched(command.text, jail) is None
        self._own = TaskServers(mark, self._names)
        self._ours = OurServers(Home(command.home), self._terms.forbidden, self._names)
        shown, port = [], None
        try:
            if jail is None or jail.terms.network:
                gateway = Gateway(self._terms, self._account, self._is_own, environ, self._folder, self._policy)
                self._gateway = gateway
                environ, shown, port = environ | gateway.variables, [gateway.roots.parent], gateway.port
            if is_watched:
                known = self._policy, self._names, self._own, self._ours, port, jail.terms if jail else None
                self._watch = Watch(self._accounts, *known, self._note_refusal)
            launch = self._watch.filter.launch if self._watch else operator.call
            self._started = processes.spawn(command, environ | {processes.TASK_VARIABLE: mark}, shown, launch)
            return self._started
        except BaseException:
            self.close()
            raise

    def close(self) -> list[str]:
        """Call it once the processes have ended. It waits for writes under way, and returns remarks for the model."""
        watch, gateway, self._watch, self._gateway = self._watch, self._gateway, None, None
        if watch is not None:
            watch.close()
        was_cut_off = self._started is None or self._started.command.poll() in processes.ENDED_BY_FORCE
        return [
            *(gateway.close(was_cut_off=was_cut_off) if gateway else []),
            *([] if self._on_refusal else self._refused),
        ]

    def _note_refusal(self, remark: str) -> None:
        if remark not in self._refused and (self._on_refusal or len(self._refused) < _REMARKS_KEPT):
            self._refused.append(remark)
            if self._on_refusal:
                self._on_refusal(remark)

    def _is_own(self, host: str, port: int) -> bool:
        return self._own.listen_at(host, port) and not self._ours.include(host, port)

    def _account(self, report: AnyReport) -> Passage:
        """The terms cannot name a console that started later."""
        if isinstance(report, Reaching | Sending):
            for host, port in map(hosts.host_and_port, (report.address.name, *report.address.also)):
                with suppress(ValueError):
                    if self._ours.include(host, int(port)):
                        return Passage(f"{report.address.name} cannot be reached: {OURS}", 403)
        return self._accounts(report)
