"""One start of an agent: commits its conversation and its files before each tool call and each request to its model."""

import os
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec

from deadreckon.adapters.wrap import news
from deadreckon.adapters.wrap.agent import HOOKS_VARIABLE, Agent, Launch, Resumption
from deadreckon.adapters.wrap.conversation import ConversationFiles
from deadreckon.concurrency.groups import background_tasks, task_group
from deadreckon.errors import DeadreckonError, Refused
from deadreckon.projections.state.memory import NOTE_PREFIX
from deadreckon.projections.state.operation import Operation
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.values import Snapshot, shorten
from deadreckon.schemas.wording import one_line
from deadreckon.services.executor.lease import Fenced, Lease
from deadreckon.storage import files

_PIPE_BYTES = 1024 * 1024
_REPEAT = re.compile(rb'"\s*%s=[\\"\']*(op-\d+)' % REPEAT_ARGUMENT.encode())


class _Report(msgspec.Struct):
    hook_event_name: str
    session_id: str
    transcript_path: str | None = None
    tool_name: str = ""
    tool_input: msgspec.Raw = msgspec.Raw()


class Hooks:
    """`give_up` ends the agent, and gets the reason."""

    def __init__(self, lease: Lease, agent: Agent, run: Operation, give_up: Callable[[str], None]) -> None:
        self._lease, self._agent, self._run, self._give_up = lease, agent, run, give_up
        self._earlier, self._files = lease.state.wrapping.conversation, ConversationFiles(lease, agent)
        self._session: str | None = None
        self._news_n: int | None = None
        """The position as of which the model is being told the news, until its conversation has them."""
        self._one_at_a_time = anyio.Lock()
        self.was_refused = False
        """A write was, since the last commit."""
        self._named: list[str | None] = []
        """The `repeat_of` of each call since the last request to its model."""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Launch]:
        files.make_folder(self._lease.spool)
        with tempfile.TemporaryDirectory(prefix="hooks-", dir=self._lease.spool) as folder:
            resumption = await self._resumption(Path(folder, "prompt"))
            launch = await self._lease.context.machine.in_thread(partial(self._agent.launch, resumption))
            os.mkfifo(calls := Path(folder, "calls"))
            with files.closing(os.open(calls, os.O_RDWR | os.O_NONBLOCK)) as pipe:
                async with background_tasks() as group:
                    group.start_soon(self._listen, pipe, Path(folder))
                    yield Launch(launch.arguments, {**launch.variables, HOOKS_VARIABLE: folder}, launch.input)

    async def _listen(self, pipe: int, folder: Path) -> None:
        while True:
            await anyio.wait_readable(pipe)
            for caller in filter(bytes.isdigit, os.read(pipe, _PIPE_BYTES).split()):
                with suppress(OSError):  # it has been ended
                    await self._attend(folder / f"{int(caller)}.json", folder / f"{int(caller)}.reply")

    async def _resumption(self, prompt: Path) -> Resumption | None:
        if self._earlier is None:
            return None
        await self._files.bring_back()
        assert self._files.main is not None
        self._news_n = self._lease.state.chain.n
        files.write_file(prompt, (await news.for_the_model(self._lease)).encode(errors="replace"), durable=False)
        return Resumption(self._earlier.session, self._files.main, prompt)

    async def _attend(self, question: Path, reply: Path) -> None:
        with files.closing(os.open(reply, os.O_WRONLY | os.O_NONBLOCK)) as pipe:
            data = question.read_bytes()
            question.unlink()
            reply.unlink()
            try:
                refusal = await self._refusal(msgspec.json.decode(data, type=_Report))
            except msgspec.DecodeError as error:
                self._give_up(refusal := f"a hook of {self._agent.name} reported what we cannot read: {error}")
            os.write(pipe, f"{one_line(refusal or 'ok', 400)}\n".encode(errors="replace"))

    async def _refusal(self, report: _Report) -> str | None:
        if self._session is None and self._earlier is not None and report.session_id != self._earlier.session:
            self._give_up(why := f"{self._agent.name} began a new conversation, in place of the one that it was given")
            return why
        self._session = self._session or report.session_id
        if report.transcript_path:
            self._files.follow(Path(report.transcript_path))
        if report.hook_event_name != "PreToolUse":
            return None
        if label := self._lease.context.log.mask.label_in(bytes(report.tool_input)):  # from a restored conversation
            return f"{label} only stands for a secret, which those very words could replace. Read the secret anew."
        named = _REPEAT.search(bytes(report.tool_input))
        self._named.append(named and named[1].decode())
        # Calls run side by side, and nothing says which of them a request comes from.
        repeat_of = self._named[0] if len(set(self._named)) == 1 else None
        return await self._kept(f"before a call of {shorten(report.tool_name, 100)}", repeat_of, is_call=True)

    async def before_prompt(self) -> str | None:
        self._named.clear()
        return await self._kept("before a request to its model")

    async def _kept(self, moment: str, repeat_of: str | None = None, *, is_call: bool = False) -> str | None:
        """If that fails, it says why, and the agent is ended."""
        try:
            async with self._one_at_a_time:
                await self._commit(moment, repeat_of, is_call)
        except (Fenced, DeadreckonError, OSError) as error:
            self._give_up(why := str(error) or "its worker lost the task")
            return why
        return None

    async def _commit(self, moment: str, repeat_of: str | None, is_call: bool) -> None:
        lease, state, session = self._lease, self._lease.state, self._session
        if session is None:
            raise Refused(f"the hooks of {self._agent.name} did not run, so its conversation cannot be kept")
        # ONE-COMMIT: it is read first, so that the files are never older than it.
        changed = await lease.context.machine.in_thread(self._files.read)
        if not changed and state.wrapping.conversation is None:
            if is_call:
                raise Refused(f"{self._agent.name} keeps no conversation in a file, so it could not be resumed")
            return
        added = b"".join(each.added for each in changed)
        if (self.was_refused or self._files.shows_a_cut_off_call(added)) and self._run.traffic:
            self.was_refused = False
            await lease.append(ev.ReplyMissed(self._run.id))  # the model is likely to make that call again
        has_news = NOTE_PREFIX.encode() in added
        told, pieces = (self._news_n or 0) * has_news, list[ev.ConversationPiece]()

        async def store() -> None:
            pieces[:] = await self._files.store(changed)

        async def take() -> Snapshot | None:
            async with task_group() as group:
                group.start_soon(store)
                return await lease.checkpoint()
            raise AssertionError

        def record(snapshot: Snapshot | None) -> ev.ConversationKept | None:
            is_news = pieces or repeat_of != self._run.repeat_of or (snapshot and state.files.differ_from(snapshot))
            terms = self._run.id, session, moment, tuple(pieces), snapshot, told, repeat_of
            return ev.ConversationKept(*terms) if is_news else None

        await lease.commit(take, record)
        self._files.note_committed(changed)
        self._news_n = None if has_news else self._news_n

    async def conclude(self, *, has_succeeded: bool) -> str | None:
        """Once the agent has ended. Gives its last words."""
        if self._session is not None or has_succeeded:
            await self._kept("when it had ended")
        if has_succeeded and self._news_n is not None:
            self._give_up(f"{self._agent.name} ended without going on with its conversation")
        if has_succeeded and (failure := self._files.failure()):
            self._give_up(f"{self._agent.name} got no whole reply from its model: {failure}")
        return self._files.last_words()
