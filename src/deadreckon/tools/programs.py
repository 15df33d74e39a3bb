"""`@program`: a loop of the user's own that any worker can run. To call one as a tool is to start it as a child."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any, ParamSpec, TypeVar, overload

from msgspec import Meta

from deadreckon.errors import ToolError, UsageError
from deadreckon.schemas.contracts import DELEGATE_TOOL, Role
from deadreckon.schemas.values import Count, Dollars
from deadreckon.tools.definition import InvalidArguments, Tool, TypedTool

P = ParamSpec("P")
R = TypeVar("R")

Prompt = Annotated[str, Meta(min_length=1)]
# The key fixes the child's id, so it is honoured for as long as a contract can say.
_KEY_SECONDS = 10 * 365 * 86_400


def _terms(approval: bool | None = None) -> dict[str, Any]:
    return {"key_ttl": _KEY_SECONDS, "approval": approval}


def starting_child(function: Callable[P, R], role: Role) -> Tool[P, R]:
    """The function gives only its signature and its description."""
    return TypedTool(DELEGATE_TOOL, function, inspect.getdoc(function) or "", _terms()).in_role(role)


def _less_the_task(name: str, body: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with a signature that shows only the task's arguments."""
    parameters = list(inspect.signature(body).parameters.values())
    if not parameters or parameters[0].kind in (parameters[0].KEYWORD_ONLY, parameters[0].VAR_KEYWORD):
        raise ToolError(f"{name}: a program takes its task first, as in: async def {name}(task, version: str)")
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise ToolError(f"{name} is a generator, so calling it would do nothing. Return the result instead.")

    @functools.wraps(body)
    def function(*arguments: Any, **named: Any) -> Any:
        return body(*arguments, **named)

    function.__signature__ = inspect.Signature(parameters[1:])  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in parameters[1:] if each.annotation != each.empty}
    return function


class Program(TypedTool[P, R]):
    """Calling it calls the function, as part of the caller's own task."""

    def __init__(self, name: str, body: Callable[P, R], approval: bool | None, *, files: bool) -> None:
        about = f"Runs the program {name} as a child task, and gives its result. {inspect.getdoc(body) or ''}"
        super().__init__(name, _less_the_task(name, body), about.strip(), _terms(approval))
        if (taken := self.signature.call_parameter) is not None:
            raise ToolError(f"{name}: only a tool gets a Call. Rename {taken}, or give it a type.")
        if self.signature.takes_any:
            raise ToolError(f"{name}: `start` could not tell its **keywords from options. Name each parameter.")
        self.body, self.files, self.__doc__ = body, files, inspect.getdoc(body)
        self.in_role("program")

    def __repr__(self) -> str:
        return f"<program {self.name}>"

    def checked(self, arguments: object) -> dict[str, Any]:
        """JSON, as the function wants it."""
        try:
            return self.validate(copy.deepcopy(arguments))[0]
        except InvalidArguments as error:
            takes = ", ".join(map(str, self.signature.parameters.values()))
            raise UsageError(f"the arguments do not fit {self.name}({takes}): {error}") from error

    def companion(self, function: Callable[..., Any], role: str, *_: Any) -> Any:
        raise ToolError(f"{self.name} is a program, and has no {role}. Give that to the tools that it calls.")


def with_companions(given: Iterable[Tool[..., Any]]) -> list[Tool[..., Any]]:
    """And the tools and programs that each of these programs has in its module or its closure, as a file would give."""
    pending, found = list(given), dict[str, Tool[..., Any]]()
    for each in pending:
        if each.name in found or each is agent:
            continue
        found[each.name] = each
        if isinstance(each, Program):
            body = inspect.unwrap(each.body)
            values = list(getattr(body, "__globals__", {}).values())
            for cell in getattr(body, "__closure__", None) or ():
                with suppress(ValueError):  # it is not bound yet
                    values.append(cell.cell_contents)
            pending += [value for value in values if isinstance(value, Tool)]
    return list(found.values())


@overload
def program(function: Callable[P, R], /) -> Program[P, R]: ...
@overload
def program(
    *, name: str | None = None, approval: bool | None = None, files: bool = True
) -> Callable[[Callable[P, R]], Program[P, R]]: ...
def program(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    approval: bool | None = None,
    files: bool = True,
) -> Any:
    """Register a function, async or plain, that takes its task and then arguments by name. See docs/guides/programs.md.

    As a child it needs a person's leave if `approval` is set, and gets its parent's files unless `files` is off.
    """

    def decorate(body: Callable[..., Any]) -> Program[..., Any]:
        if not callable(body) or isinstance(body, Tool):
            raise ToolError(f"@program goes on a plain function, and takes its options by name, not {body!r}")
        return Program(name or getattr(body, "__name__", "?"), body, approval, files=files)

    return decorate if function is None else decorate(function)


def _agent(
    prompt: Prompt,
    model: str | None = None,
    tools: list[str] | None = None,
    files: bool = True,
    max_turns: Count | None = None,
    max_tokens: Count | None = None,
    max_cost: Dollars | None = None,
) -> str:
    """Our agent, for `task.spawn` and `task.map`."""
    raise ToolError('our agent runs as a child: task.spawn("name", deadreckon.agent, prompt="...")')


agent = starting_child(_agent, "agent")
