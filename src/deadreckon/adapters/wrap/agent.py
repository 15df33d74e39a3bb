"""What `wrap` needs to know of a ready-made agent. Each has one small file."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from deadreckon.errors import UsageError

HOOKS_VARIABLE = "DR_HOOKS"
"""The folder through which `HOOK` reports."""
HOOK = Path(__file__).with_name("hook.sh")
NO_WORDS = "it was empty, or a refusal"


def text_in(parts: list[object]) -> str:
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    return "\n".join(text for text in texts if isinstance(text, str))


class Resumption(NamedTuple):
    session: str
    file: Path
    prompt: Path
    """A file with what the model is told first."""


class Launch(NamedTuple):
    arguments: Sequence[str]
    variables: Mapping[str, str] = {}
    input: Path | None = None


class Agent:
    """Making one raises UsageError if its arguments cannot be protected."""

    name: ClassVar[str]
    own_traffic: ClassVar[dict[str, tuple[str, ...]]] = {}
    """By host, the routes on which it writes only for itself, such as its usage reports."""
    folder: Path
    """Its settings and logins."""

    def __init__(self, arguments: Sequence[str], workspace: Path) -> None:
        self.arguments, self.workspace = list(arguments), workspace

    @property
    def sessions(self) -> Path:
        return self.folder / "sessions"

    def launch(self, resumption: Resumption | None) -> Launch:
        """With our hooks. It may block."""
        raise NotImplementedError

    def answer_in(self, entry: object) -> str | None:
        """The model's words, if this line of the conversation has some."""
        raise NotImplementedError

    def failure_in(self, entry: object) -> str | None:
        """Why the model gave no whole reply, if this line says so and the agent's exit status may not."""
        raise NotImplementedError

    def result_in(self, entry: object) -> str | None:
        """The part of a tool's result in which the agent says how it ended, if this line has one."""
        raise NotImplementedError

    def refuse_flags(self, given: Collection[str], unfit: Mapping[str, str]) -> None:
        for flag in (flag for flag in unfit if flag in given):
            raise UsageError(f"wrap cannot protect `{self.name} {flag}`: {unfit[flag]}. Drop {flag}.")
