"""`durable`, and the runner behind it. Every `Runner` call passes through that, those of nested agents too."""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, cast
from weakref import ref

import agents
import msgspec
from agents import Agent, Handoff, RunConfig, RunResult, RunResultStreaming, RunState
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.sandbox import SandboxAgent

from deadreckon.adapters.ledgered import Contracts, Matching, ledger_name
from deadreckon.adapters.openai_agents.model import RecordedProvider, recorded
from deadreckon.adapters.openai_agents.scope import Scope, checked_task, current_scope, enclosing_scope
from deadreckon.adapters.openai_agents.session import TaskSession
from deadreckon.adapters.openai_agents.tools import match_agent, match_graph, on_the_ledger, refuse_unapproved
from deadreckon.client.program.task import Task
from deadreckon.errors import DeadreckonError, UsageError
from deadreckon.schemas.envelope import digest
from deadreckon.storage.jsonable import jsonable

Copies = dict[int, tuple[Agent[Any], Agent[Any]]]
"""By the original's id: the original, which keeps that id taken, and its copy."""

_SEVERAL_AGENTS = " If the tool belongs to an agent that runs later, give that agent a durable block of its own."


@contextmanager
def durable(task: Task, *, contracts: Contracts | None = None, name: str = "agents") -> Iterator[None]:
    """Every `Runner` call in this block has its turns recorded and its tools on the task's ledger.

    Runs are numbered by agent, in the order in which they start. Where that order varies, give each block a `name`.
    A block inside another has that one's contracts too.
    """
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))
    outer = enclosing_scope.get()
    matching = Matching(contracts, outer.matching if outer and outer.task is task else None, _SEVERAL_AGENTS)
    try:
        with Scope(checked_task(task), matching, f"run/{ledger_name(name)}").entered():
            yield
        matching.check(only_own=True)
    except agents.UserError as error:
        if isinstance(error.__cause__, DeadreckonError):  # the SDK wraps whatever a tool call raises
            raise error.__cause__ from None
        raise


class _Ledgered:
    """Mixed into an agent's class. The SDK asks for the tools before each turn, those of MCP servers included."""

    async def get_all_tools(self, run_context: Any) -> list[agents.Tool]:
        tools: list[agents.Tool] = await cast(Any, super()).get_all_tools(run_context)
        if (scope := enclosing_scope.get()) is None:
            return tools
        if current_scope() is None:
            refuse_unapproved(scope.matching, tools)
            return tools
        await match_agent(scope.matching, cast(Any, self), tools, run_context)
        return [on_the_ledger(scope, tool) for tool in tools]


@cache
def _ledgered_class(kind: type) -> Any:
    return kind if issubclass(kind, _Ledgered) else type(kind.__name__, (_Ledgered, kind), {})


def _copy_of(agent: Agent[Any], copies: Copies) -> Agent[Any]:
    if id(agent) in copies:
        return copies[id(agent)][1]
    if isinstance(agent, SandboxAgent):
        raise UsageError(f"{agent.name} is a SandboxAgent, whose files no snapshot would hold. Use a plain Agent.")
    copied: Agent[Any] = object.__new__(_ledgered_class(cast(Any, type(agent))))
    vars(copied).update(vars(agent), model=recorded(agent.model))
    copies[id(agent)] = agent, copied
    copied.handoffs = [
        _copy_of(target, copies) if isinstance(target, Agent) else _handoff_to_copy(target, copies)
        for target in agent.handoffs
    ]
    return copied


class _ToCopy:
    def __init__(self, choose: Any, copies: Copies) -> None:
        self.choose: Any = choose.choose if isinstance(choose, _ToCopy) else choose
        self._copies = copies

    async def __call__(self, context: Any, arguments: str) -> Agent[Any]:
        return _copy_of(await self.choose(context, arguments), self._copies)


def _handoff_to_copy(handoff: Handoff[Any, Any], copies: Copies) -> Handoff[Any, Any]:
    copied = copy.copy(handoff)
    copied.on_invoke_handoff = _ToCopy(handoff.on_invoke_handoff, copies)
    if handoff._agent_ref is not None and isinstance(target := handoff._agent_ref(), Agent):
        copied._agent_ref = ref(_copy_of(target, copies))
    return copied


def _prepared(
    parent: Scope, agent: Agent[Any], input: Any, options: dict[str, Any], *, streamed: bool
) -> tuple[Scope, Agent[Any], dict[str, Any]]:
    session = options.get("session")
    if isinstance(input, RunState):
        raise UsageError("a RunState cannot be resumed inside durable. Run the program again with the same input.")
    if session is not None and not isinstance(session, TaskSession):
        raise UsageError(
            f"a {type(session).__name__} would get each message again when the program runs again. "
            "Pass session=TaskSession(task)."
        )
    match_graph(parent.matching, agent)
    given = options.get("run_config") or {}
    config = RunConfig(**given) if isinstance(given, dict) else given
    provider = RecordedProvider(config.model_provider, owned=isinstance(given, dict) and "model_provider" not in given)
    config = replace(config, model=recorded(config.model), model_provider=provider)
    scope = parent.child(parent.numbered(ledger_name(agent.name)))
    items = agents.ItemHelpers.input_to_new_input_list(input)
    scope.unchecked = {
        "input": digest(msgspec.json.encode(jsonable(items), order="sorted"))[:32],
        # The SDK writes to a session at other moments when it streams.
        "session": session and [session.session_id, streamed],
    }
    return scope, _copy_of(agent, {}), options | {"run_config": config}


def _unrecorded(agent: Agent[Any]) -> Agent[Any]:
    """Inside a tool, the copy records nothing, but holds its tools against the block's contracts."""
    scope = enclosing_scope.get()
    return _copy_of(agent, {}) if scope is not None and scope.matching.contracts else agent


class _Runner(AgentRunner):
    """Outside `durable` it only passes calls on."""

    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner
        self._releasing: set[asyncio.Task[None]] = set()

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if (parent := current_scope()) is None:
            return await self._inner.run(_unrecorded(starting_agent), input, **options)
        scope, agent, options = _prepared(parent, starting_agent, input, options, streamed=False)
        try:
            with scope.entered():
                return await self._inner.run(agent, input, **options)
        finally:
            await options["run_config"].model_provider.release()

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if (parent := current_scope()) is None:
            return self._inner.run_streamed(_unrecorded(starting_agent), input, **options)
        scope, agent, options = _prepared(parent, starting_agent, input, options, streamed=True)
        with scope.entered():  # the run's task takes the context along
            result = self._inner.run_streamed(agent, input, **options)
        assert result.run_loop_task is not None
        result.run_loop_task.add_done_callback(lambda _: self._release_soon(options["run_config"].model_provider))
        return result

    def _release_soon(self, provider: RecordedProvider) -> None:
        self._releasing.add(task := asyncio.create_task(provider.release()))
        task.add_done_callback(self._releasing.discard)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if current_scope() is not None:
            raise UsageError("Runner.run_sync cannot be recorded. Write: await Runner.run(...)")
        return self._inner.run_sync(_unrecorded(starting_agent), input, **options)
