"""LangGraph's checkpoints, in a task's log."""

from __future__ import annotations

import asyncio
import builtins
import re
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from deadreckon.adapters.langgraph.journal import JournalRecord, Place, journal_of
from deadreckon.adapters.langgraph.parts import Packer, unpack
from deadreckon.adapters.odd_text import with_leaves
from deadreckon.client.program.blocking_task import BlockingTask
from deadreckon.client.program.task import Task
from deadreckon.errors import UsageError

_REPLACEMENT = b"?"
"""What LangGraph's serializer writes for a lone surrogate."""
_MARK = "\ufdd0\ufdef"
"""Noncharacters, which Unicode sets aside for a program's own use."""
_ODD = re.compile(f"[\ud800-\udfff]|{_MARK[0]}(?={_MARK[1]})")
_CHARACTER = re.compile(f"{_MARK}u([0-9a-f]{{4}})")
_INTEGER = re.compile(f"{_MARK}i(-?[0-9a-f]+)")


def _marked(leaf: str | int) -> str | int:
    """MessagePack has no lone surrogates and no integers past 64 bits, so these are stored as marked text."""
    if isinstance(leaf, str):
        return _ODD.sub(lambda odd: f"{_MARK}u{ord(odd[0]):04x}", leaf)
    return leaf if -(2**63) <= leaf < 2**64 else f"{_MARK}i{leaf:x}"


def _unmarked(leaf: str | int) -> str | int:
    if not isinstance(leaf, str):
        return leaf
    if integer := _INTEGER.fullmatch(leaf):
        return int(integer[1], 16)
    return _CHARACTER.sub(lambda code: chr(int(code[1], 16)), leaf)


def _address(config: RunnableConfig) -> tuple[str, str]:
    return str(config["configurable"]["thread_id"]), config["configurable"].get("checkpoint_ns") or ""


def _config(thread: str, ns: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}


class Checkpointer(BaseCheckpointSaver[int]):
    """Reading builds only LangGraph's safe types and those in `allow`, and never unpickles."""

    def __init__(self, task: Task | BlockingTask, *, allow: Collection[type | tuple[str, ...]] = ()) -> None:
        super().__init__(serde=JsonPlusSerializer(allowed_msgpack_modules=None).with_msgpack_allowlist(allow))
        self.task, self.journal = task, journal_of(task)

    def encode(self, value: Any) -> bytes:
        """Inside a list, every value is MessagePack. Only one that may have lost something is walked through."""
        with suppress(TypeError):
            data = self.serde.dumps_typed([value])[1]
            if _REPLACEMENT not in data and _MARK.encode() not in data:
                return data
        return self.serde.dumps_typed([with_leaves(value, _marked)])[1]

    def pack(self, value: Any, packer: Packer) -> Any:
        return packer.pack(self.encode(value)[1:])  # without that list's one byte

    def unpack(self, packed: Any) -> Any:
        value = self.serde.loads_typed(("msgpack", data := unpack(packed, self.journal.parts)))
        return with_leaves(value, _unmarked) if _MARK.encode() in data else value

    def packer(self) -> Packer:
        return Packer(self.journal.load().parts)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        (thread, ns), packer = _address(config), self.packer()
        head = {key: self.pack(value, Packer()) for key, value in checkpoint.items() if key != "channel_values"}
        self.journal.append(
            "checkpoint",
            thread,
            ns=ns,
            id=checkpoint["id"],
            parent=get_checkpoint_id(config),
            checkpoint=head,
            values=[[channel, self.pack(value, packer)] for channel, value in checkpoint["channel_values"].items()],
            metadata=self.pack(get_checkpoint_metadata(config, metadata), Packer()),
            parts=packer.new,
        )
        return _config(thread, ns, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        (thread, ns), packer = _address(config), self.packer()
        packed = [
            [WRITES_IDX_MAP.get(channel, position), channel, self.pack(value, packer)]
            for position, (channel, value) in enumerate(writes)
        ]
        where = {"ns": ns, "id": get_checkpoint_id(config), "task": task_id, "path": task_path}
        self.journal.append("writes", thread, **where, writes=packed, parts=packer.new)

    def _tuple(self, thread: str, entry: JournalRecord) -> CheckpointTuple:
        with self.journal.lock:
            writes = sorted(self.journal.threads[thread].writes[entry["ns"], entry["id"]].values())
        checkpoint = self.unpack(entry["checkpoint"])
        checkpoint["channel_values"] = {channel: self.unpack(value) for channel, value in entry["values"]}
        return CheckpointTuple(
            _config(thread, entry["ns"], entry["id"]),
            checkpoint,
            self.unpack(entry["metadata"]),
            _config(thread, entry["ns"], entry["parent"]) if entry["parent"] else None,
            [(write.task, write.channel, self.unpack(write.value)) for write in writes],
        )

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread, ns = _address(config)
        with self.journal.load().lock:
            checkpoints = self.journal.threads[thread].checkpoints[ns]
            entry = checkpoints.get(get_checkpoint_id(config) or max(checkpoints, default=""))
        return self._tuple(thread, entry) if entry else None

    def _entries(self) -> builtins.list[tuple[str, JournalRecord]]:
        with self.journal.load().lock:
            return [
                (name, entry)
                for name, thread in self.journal.threads.items()
                for checkpoints in thread.checkpoints.values()
                for entry in checkpoints.values()
            ]

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given, below = (config or {}).get("configurable", {}), get_checkpoint_id(before) if before else None

        def wanted(thread: str, entry: JournalRecord) -> bool:
            place = {"thread_id": thread, "checkpoint_ns": entry["ns"], "checkpoint_id": entry["id"]}
            if any(given.get(key) is not None and str(given[key]) != value for key, value in place.items()):
                return False
            if below and entry["id"] >= below:
                return False
            return all(self.unpack(entry["metadata"]).get(key) == value for key, value in (filter or {}).items())

        newest_first = sorted(self._entries(), key=lambda found: found[1]["id"], reverse=True)
        yield from islice((self._tuple(*found) for found in newest_first if wanted(*found)), limit)

    def delete_thread(self, thread_id: str) -> None:
        """LangGraph no longer sees the thread. Its bytes stay in the log until the task is erased."""
        self.journal.append("delete", str(thread_id))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self.journal.append("copy", str(target_thread_id), source=str(source_thread_id))

    def _drop(self, found: Sequence[tuple[str, JournalRecord]]) -> None:
        places: dict[str, builtins.list[Place]] = {}
        for thread, entry in found:
            places.setdefault(thread, []).append((entry["ns"], entry["id"]))
        for thread, dropped in places.items():
            self.journal.append("drop", thread, places=dropped)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._drop([found for found in self._entries() if self.unpack(found[1]["metadata"]).get("run_id") in run_ids])

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise UsageError(f'the strategy is "keep_latest" or "delete", not {strategy!r}')
        for thread in map(str, thread_ids):
            if strategy == "delete":
                self.delete_thread(thread)
                continue
            with self.journal.load().lock:
                namespaces = self.journal.threads[thread].checkpoints.values()
                older = [entry for checkpoints in namespaces for entry in self._older(checkpoints)]
            self._drop([(thread, entry) for entry in older])

    def _older(self, checkpoints: dict[str, JournalRecord]) -> builtins.list[JournalRecord]:
        """All but the latest, and the ancestors from whose writes its delta channels are rebuilt."""
        older = dict(checkpoints)
        entry = older.pop(max(older, default=""), None)
        unseeded = set(self.unpack(entry["metadata"]).get("counters_since_delta_snapshot", ())) if entry else set()
        while entry and (unseeded := unseeded - {channel for channel, _ in entry["values"]}):
            entry = older.pop(entry["parent"], None)
        return [*older.values()]

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        listed = self.list(config, **options)
        while found := await asyncio.to_thread(next, listed, None):
            yield found

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)
