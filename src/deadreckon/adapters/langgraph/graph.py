"""A graph whose invocations happen once, however often the program runs."""

import asyncio
import copy
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import aclosing, closing
from typing import Any, TypeVar, cast

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph._internal._constants import CONFIG_KEY_TASK_ID
from langgraph._internal._serde import build_serde_allowlist
from langgraph.channels import UntrackedValue
from langgraph.errors import NodeCancelledError
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel._utils import is_xxh3_128_hexdigest
from langgraph.types import Command

from deadreckon.adapters.langgraph.checkpointer import Checkpointer
from deadreckon.adapters.langgraph.scope import SCOPE, Scope, fingerprint
from deadreckon.client.program.blocking_task import BlockingTask
from deadreckon.client.program.task import Task
from deadreckon.errors import Refused, UsageError

NAME = "invocation"
INTERRUPT = "__interrupt__"

Graph = TypeVar("Graph", bound=CompiledStateGraph[Any, Any, Any, Any])


def _said(value: Any) -> Any:
    """An input without its messages' ids, which LangGraph fills in at random, and with its sets in order."""
    match value:
        case BaseMessage():
            return value.model_dump(exclude={"id"})
        case Command():
            return _said([value.update, value.resume, value.goto])
        case dict():
            is_message = "content" in value and ("role" in value or "type" in value)
            return {str(key): _said(each) for key, each in value.items() if not (is_message and key == "id")}
        case list() | tuple():
            return [_said(each) for each in value]
        case set() | frozenset():
            return sorted(fingerprint(_said(each)) for each in value)
    return _said(dict(value)) if hasattr(value, "model_dump") else value


class _Once:
    """An invocation is known by its thread, its input, and how often this run has given that input before."""

    def __init__(self, graph: "DurableGraph", config: RunnableConfig | None, kind: str, given: Any) -> None:
        assert isinstance(graph.checkpointer, Checkpointer)
        self.saver, self.journal = graph.checkpointer, graph.checkpointer.journal.load()
        self.options = {"thread_id": self.saver.task.id} | ensure_config(graph.config, config)["configurable"]
        self._thread_id, name = str(self.options["thread_id"]), self.options.get(NAME)
        self._thread = self.journal.threads[self._thread_id]
        self._stem = fingerprint(kind, name, _said(given))
        self._name = f"{self._stem}/{self._thread.made[self._stem] + 1}"
        self.earlier = self._thread.invocations.get(self._name)

    def begin(self, has_input: bool) -> None:
        self.journal.append("begin", self._thread_id, name=self._name, has_input=has_input)

    def end(self, result: Any, **more: Any) -> None:
        packer = self.saver.packer()
        packed = self.saver.pack(result, packer)
        self.journal.append("end", self._thread_id, name=self._name, result=packed, parts=packer.new, **more)
        self._thread.made[self._stem] += 1

    def replay(self) -> Any:
        assert self.earlier is not None and self.earlier.end is not None
        self._thread.made[self._stem] += 1
        return self.saver.unpack(self.earlier.end["result"])


class _Stream:
    """Decides whether a stream starts, goes on or is over, and keeps the chunks that `invoke` makes its result of."""

    def __init__(self, graph: "DurableGraph", given: Any, config: RunnableConfig | None, options: dict[str, Any]):
        if options.get("durability") not in (None, "sync"):
            raise UsageError("a durable graph stores each checkpoint before it goes on. Leave durability= out.")
        self._once = once = _Once(graph, config, "stream", given)
        self.journal = once.journal
        self._modes = options.get("stream_mode") or graph.stream_mode
        self._nested, self._as_parts = bool(options.get("subgraphs")), options.get("version") == "v2"
        self._form = fingerprint(self._modes, self._nested, self._as_parts)
        self._untracked = {name for name, channel in graph.channels.items() if isinstance(channel, UntrackedValue)}
        self._kept: dict[object, Any] = {}
        self.replayed, self.input = self._replay(), given
        configurable = once.options | {SCOPE: Scope(once.saver)}
        if once.earlier is None:
            once.begin(given is not None)
        elif once.earlier.checkpointed or (once.earlier.wrote and _is_positional_answer(given)):
            self.input = None
            configurable.pop("checkpoint_id", None)
        self.config: RunnableConfig = {**(config or {}), "configurable": configurable}
        self.options: dict[str, Any] = options | {"durability": "sync"}

    def _replay(self) -> list[Any] | None:
        if (earlier := self._once.earlier) is None or not (earlier.superseded or (earlier.end or {}).get("whole")):
            return None
        remedy = f'To run it anew, give it a name: config={{"configurable": {{"{NAME}": "..."}}}}'
        if earlier.end is None:
            raise Refused(f"this input was given before and did not finish, and the thread has moved on. {remedy}")
        if earlier.end["form"] != self._form:
            raise UsageError(f"this input was given before, with another way of streaming. {remedy}")
        return [self._shaped(*kept) for kept in self._once.replay()]

    def _shaped(self, mode: str, data: Any, interrupts: Any) -> Any:
        if isinstance(data, dict) and INTERRUPT in data:
            data[INTERRUPT] = tuple(data[INTERRUPT])
        if self._as_parts:
            more = {"interrupts": tuple(interrupts)} if mode == "values" else {}
            return {"type": mode, "ns": (), "data": data} | more
        parts = (data,) if isinstance(self._modes, str) else (mode, data)
        return ((), *parts) if self._nested else parts if len(parts) > 1 else data

    def keep(self, chunk: Any) -> None:
        if self._as_parts:
            ns, mode, data, interrupts = chunk["ns"], chunk["type"], chunk["data"], chunk.get("interrupts", ())
        else:
            parts = [*chunk] if self._nested or not isinstance(self._modes, str) else [chunk]
            ns, data, interrupts = parts[0] if self._nested else (), parts[-1], ()
            mode = self._modes if isinstance(self._modes, str) else parts[-2]
        pauses = bool(interrupts) or (isinstance(data, dict) and INTERRUPT in data)
        if ns or not (mode == "values" or (mode == "updates" and pauses)):
            return
        if isinstance(data, dict):  # a copy, as invoke() changes the one that it gets
            data = {key: value for key, value in data.items() if key not in self._untracked}
        key = object() if pauses else "last"
        self._kept.pop(key, None)
        self._kept[key] = mode, data, interrupts

    def end(self, whole: bool) -> None:
        self._once.end([*self._kept.values()], form=self._form, whole=whole)


def _is_positional_answer(given: Any) -> bool:
    """Sent twice, it would answer the next interrupt too. One that names its interrupts is safe to send again."""
    if not isinstance(given, Command):
        return False
    return not (isinstance(given.resume, dict) and all(map(is_xxh3_128_hexdigest, map(str, given.resume))))


def _is_subgraph(config: RunnableConfig | None) -> bool:
    return CONFIG_KEY_TASK_ID in ensure_config(config)["configurable"]


class DurableGraph(CompiledStateGraph[Any, Any, Any, Any]):
    """`invoke`, `batch` and the event streams all go through `stream` or `astream`."""

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        if _is_subgraph(config):
            yield from super().stream(input, config, **options)
            return
        run = _Stream(self, input, config, options)
        if run.replayed is not None:
            yield from run.replayed
            return
        try:
            with closing(cast(Any, super().stream(run.input, run.config, **run.options))) as chunks:
                for chunk in chunks:
                    run.keep(chunk)
                    yield chunk
        except GeneratorExit:
            run.end(whole=False)
            raise
        except NodeCancelledError:
            run.journal.check_loaded()
            raise
        run.end(whole=True)

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        if _is_subgraph(config):
            async for chunk in super().astream(input, config, **options):
                yield chunk
            return
        run = await asyncio.to_thread(_Stream, self, input, config, options)
        if run.replayed is not None:
            for chunk in run.replayed:
                yield chunk
            return
        try:
            async with aclosing(cast(Any, super().astream(run.input, run.config, **run.options))) as chunks:
                async for chunk in chunks:
                    run.keep(chunk)
                    yield chunk
        except GeneratorExit:
            await asyncio.to_thread(run.end, whole=False)
            raise
        except NodeCancelledError:
            run.journal.check_loaded()
            raise
        await asyncio.to_thread(run.end, whole=True)

    def bulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        once = _Once(self, config, "update", supersteps)
        if once.earlier is not None:
            return cast(RunnableConfig, once.replay())
        once.end(updated := super().bulk_update_state(config, supersteps))
        return updated

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        once = await asyncio.to_thread(_Once, self, config, "update", supersteps)
        if once.earlier is not None:
            return cast(RunnableConfig, once.replay())
        await asyncio.to_thread(once.end, updated := await super().abulk_update_state(config, supersteps))
        return updated


def _types_in(graph: CompiledStateGraph[Any, Any, Any, Any]) -> set[tuple[str, ...]]:
    builder = graph.builder
    schemas = [*builder.schemas, *(node.input_schema for node in builder.nodes.values())]
    found = build_serde_allowlist(schemas=schemas, channels=builder.channels)
    return found.union(*(_types_in(each) for _, each in graph.get_subgraphs() if isinstance(each, CompiledStateGraph)))


def durable(graph: Graph, task: Task | BlockingTask, *, allow: Collection[type] = ()) -> Graph:
    """A copy of the graph that keeps its state in the task. `allow` adds to the types that its schemas name."""
    if not isinstance(graph, CompiledStateGraph):
        raise UsageError(
            f"durable() takes a compiled StateGraph, not a {type(graph).__name__}. Pass builder.compile()."
        )
    made = copy.copy(graph)  # its own copy() would lose the mapping of results to the output schema
    made.checkpointer = Checkpointer(task, allow=[*_types_in(graph), *allow])
    made.__class__ = cast(Any, DurableGraph)
    return made
