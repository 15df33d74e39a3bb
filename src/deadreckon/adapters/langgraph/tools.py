"""LangChain's tools, and ours, as tools whose calls go through the ledger."""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tools import tool as langchain_tool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import _get_all_injected_args
from pydantic import BaseModel

from deadreckon.adapters.langgraph.parts import Packer
from deadreckon.adapters.langgraph.scope import fingerprint, locate
from deadreckon.adapters.ledgered import (
    HAS_ITS_OWN,
    CallResult,
    Contracts,
    Matching,
    perform,
    perform_blocking,
    schema_for,
    split_repeat,
    tool_for,
)
from deadreckon.client.program.blocking_task import BlockingTask
from deadreckon.client.program.checks import checked_tool
from deadreckon.errors import UsageError
from deadreckon.storage.jsonable import jsonable
from deadreckon.tools.definition import Rejected, Tool, Uncertain

_PAUSED = "it paused at interrupt(), and starts over as a new operation"
_RICH = "langgraph_result"


def _is_plain(value: Any) -> bool:
    """Whether it comes back from the log as it is."""
    with suppress(ValueError):  # an integer with too many digits to write
        return repr(jsonable(value)) == repr(value) and not (isinstance(value, dict) and _RICH in value)
    return False


def _as_content(value: Any) -> str:
    """As LangChain writes a return value into a message."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _returned(content: str) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(content), dict | list) and _is_plain(value) and _as_content(value) == content:
            return value
    return content


class _Use:
    """One call of a tool. A pause at `interrupt()` ends an operation, so there may be several."""

    def __init__(self, tool: "LedgeredTool", given: Any, config: RunnableConfig | None) -> None:
        self._tool, self._config = tool, ensure_config(config)
        scope, node = locate(self._config, f"the ledgered tool {tool.name}")
        self._scope, self._saver, self.task = scope, scope.saver, scope.saver.task
        is_call = isinstance(given, dict) and given.get("type") == "tool_call"
        self._call_id: str | None = given["id"] if is_call else None
        arguments = given["args"] if is_call else given
        if not isinstance(arguments, dict):
            arguments = dict(zip(tool.args, [arguments], strict=False))
        self._injected = {key: value for key, value in arguments.items() if key in tool.injected}
        self.arguments = {key: value for key, value in arguments.items() if key not in tool.injected}
        # A model's call has an id. One that the node's own code makes is known by its arguments.
        stem = f"call/{fingerprint(node, tool.name, self._call_id or self.arguments)}"
        self._name = scope.call_name(stem, self._config)
        self._pause: GraphInterrupt | None = None
        self._answers_taken = 0
        self._pad = self._config["configurable"][CONFIG_KEY_SCRATCHPAD]

    def names(self) -> Iterator[str]:
        return itertools.chain([self._name], (f"{self._name}/resumed-{count}" for count in itertools.count(1)))

    def ours(self, *, is_async: bool) -> Tool[..., Any]:
        native = self._tool.inner
        if isinstance(native, Tool):
            return native
        validated = None
        if isinstance(native.args_schema, type) and issubclass(native.args_schema, BaseModel):
            # Raised here, a mistake of the model's is ToolNode's to report, and not an unknown outcome.
            validated = native.tool_call_schema.model_validate(split_repeat(self.arguments)[0])

        def run(arguments: dict[str, Any]) -> Any:
            with self._pausing() as config:
                return self._receipt(native.invoke(self._input(arguments), config))

        async def run_async(arguments: dict[str, Any]) -> Any:
            with self._pausing() as config:
                return self._receipt(await native.ainvoke(self._input(arguments), config))

        function = run_async if is_async else run
        return tool_for(native.name, function, self._tool.contracts, self._tool.parameters, validated)

    def _input(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._call_id is None:
            return arguments | self._injected
        return {"type": "tool_call", "id": self._call_id, "name": self._tool.name, "args": arguments | self._injected}

    @contextmanager
    def _pausing(self) -> Iterator[RunnableConfig]:
        def counted() -> int:
            self._answers_taken += 1
            return int(self._pad.interrupt_counter())

        pad = replace(self._pad, interrupt_counter=counted)
        try:
            yield self._config | {"configurable": self._config["configurable"] | {CONFIG_KEY_SCRATCHPAD: pad}}
        except GraphInterrupt as pause:
            self._pause = pause
            raise Rejected(_PAUSED) from None

    def _receipt(self, result: Any) -> Any:
        """The plain return value where that says it all, as a lookup gives it and an undo takes it."""
        if isinstance(result, ToolMessage):
            if result.status == "error":
                raise Uncertain(result.text)
            if isinstance(result.content, str) and result.artifact is None and not self._answers_taken:
                return _returned(result.content)
        elif self._call_id is None and not self._answers_taken and _is_plain(result):
            return result
        return {_RICH: self._saver.pack(result, Packer()), "answers": self._answers_taken}

    def is_over(self, outcome: CallResult) -> bool:
        if self._pause is not None:
            raise self._pause
        return not (outcome.failed and _PAUSED in outcome.text)

    def result(self, outcome: CallResult) -> Any:
        if outcome.failed:
            self._scope.give_up(self._name)
        if isinstance(outcome.value, dict) and _RICH in outcome.value:
            # Answers go by position. Unless a replay skips its own, the node's next interrupt() would get them.
            for _ in range(outcome.value["answers"] - self._answers_taken):
                self._pad.interrupt_counter()
            return self._saver.unpack(outcome.value[_RICH])
        if self._call_id is not None:
            content, status = _as_content(outcome.value), "error" if outcome.failed else "success"
            return ToolMessage(content, tool_call_id=self._call_id, name=self._tool.name, status=status)
        if not outcome.confirmed:  # code would take the text for a result
            raise ToolException(outcome.text)
        return outcome.value


class LedgeredTool(BaseTool):
    inner: Any
    contracts: Any = None
    parameters: Any = None
    injected: frozenset[str] = frozenset()
    func: Any = None
    """ToolNode reads what to inject from its annotations, and from the input schema."""

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        if isinstance(self.inner, BaseTool):
            return self.inner.get_input_schema(config)
        return super().get_input_schema(config)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        use = _Use(self, input, config)
        tool, names = use.ours(is_async=False), use.names()
        while True:
            if isinstance(use.task, BlockingTask):
                outcome = perform_blocking(use.task, next(names), tool, use.arguments)
            else:  # a plain node of an async graph, on a thread of its own
                outcome = asyncio.run(perform(use.task, next(names), tool, use.arguments))
            if use.is_over(outcome):
                return use.result(outcome)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        use = _Use(self, input, config)
        if isinstance(use.task, BlockingTask):
            raise UsageError(f"{self.name} is awaited, so it needs the async client: async with deadreckon.connect()")
        tool, names = use.ours(is_async=True), use.names()
        while True:
            if use.is_over(outcome := await perform(use.task, next(names), tool, use.arguments)):
                return use.result(outcome)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(f"call the ledgered tool {self.name} with invoke or ainvoke")


def _wrapped(given: BaseTool | Tool[..., Any] | Callable[..., Any], matching: Matching) -> LedgeredTool:
    if isinstance(given, LedgeredTool):
        matching.cannot_bind(given.name, "is ledgered already. Give the contract to the first call of ledgered()")
        return given
    if isinstance(given, Tool):
        matching.cannot_bind(given.name, HAS_ITS_OWN)
        shown = checked_tool(given).definition
        return LedgeredTool(name=given.name, description=shown.description, args_schema=shown.parameters, inner=given)
    native = given if isinstance(given, BaseTool) else langchain_tool(given)
    matching.found(native.name)
    schema = convert_to_openai_function(native)["parameters"]
    injected = frozenset(_get_all_injected_args(native).all_injected_keys | {"runtime"})
    return LedgeredTool(
        name=native.name,
        description=native.description,
        args_schema=schema_for(tool_for(native.name, dict, matching.contracts), schema),
        return_direct=native.return_direct,
        metadata=native.metadata,
        extras=native.extras,
        # As text, an exception would pass for a receipt.
        inner=native.model_copy(update={"handle_tool_error": False, "handle_validation_error": False}),
        contracts=matching.contracts,
        parameters=schema,
        injected=injected.difference(schema.get("properties", ())),
        func=getattr(native, "func", None) or getattr(native, "coroutine", None),
    )


def ledgered(
    tools: Iterable[BaseTool | Tool[..., Any] | Callable[..., Any]], contracts: Contracts | None = None
) -> list[BaseTool]:
    """For `create_agent`, `ToolNode` and `bind_tools`. A tool with no contract is external, with no way to recover."""
    matching = Matching(contracts)
    wrapped: list[BaseTool] = [_wrapped(each, matching) for each in tools]
    matching.check()
    return wrapped
