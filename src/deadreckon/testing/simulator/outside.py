"""The simulator's outside world: one service with a true record of its effects, and a tool for each contract."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from deadreckon.tools.definition import Call, Rejected, Tool, Uncertain, tool

LATE_SECONDS = 3.0
LAG_SECONDS = 2.0
SETTLE_SECONDS = LATE_SECONDS + LAG_SECONDS
TIMEOUT_SECONDS = 2
LONG_KEY_SECONDS = 86_400
BRIEF_KEY_SECONDS = 100.0
SIDES = (" left", " right")
"""The endings of two texts of which a program means only one."""
JOURNAL = "journal"
UNDO = "undo "
_FAULTS = ("request lost", "reply lost", "500 before", "500 after", "late commit", "429")


class Effect(NamedTuple):
    at: float
    """It may lie ahead: a request on its way counts."""
    task: str
    key: str
    text: str


class OutsideService:
    """It keeps to every contract below, by true time, so any duplicate is ours."""

    def __init__(self, chance: random.Random, on_call: Callable[[Call], None], on_effect: Callable[[], None]) -> None:
        self.effects: list[Effect] = []
        self.odds_of_fault = 0.0
        self.on_call, self._on_effect, self._chance = on_call, on_effect, chance
        self.on_opening: list[Callable[[Call, list[Call]], None]] = []
        """They hear of each call, and of the others that are under way and not past their timeout."""
        self._open: list[tuple[float, Call]] = []

    @contextmanager
    def attending(self, call: Call) -> Iterator[None]:
        self.on_call(call)
        now = anyio.current_time()
        for listener in self.on_opening:
            listener(call, [other for since, other in self._open if now < since + TIMEOUT_SECONDS])
        self._open.append((now, call))
        try:
            yield
        finally:
            self._open.remove((now, call))

    def took_effect(self, key: str) -> bool:
        return any(effect.key == key for effect in self.effects)

    def items_of(self, key: str) -> set[int]:
        """Those of a batch that took effect."""
        return {int(each.text[-1]) for each in self.effects if each.key == key and "/" in each.text}

    def _remembers(self, key: str, seconds: float) -> bool:
        return any(effect.key == key and anyio.current_time() < effect.at + seconds for effect in self.effects)

    def record(self, effect: Effect) -> None:
        self.effects.append(effect)
        self._on_effect()

    async def take_time(self) -> None:
        await anyio.sleep(0.3 * self._chance.random())

    async def post(self, call: Call, *texts: str, key_ttl: float | None = None) -> dict[str, str]:
        await self.take_time()
        fault = self._chance.choice(_FAULTS) if self._chance.random() < self.odds_of_fault else None
        if fault == "429":
            raise Rejected("429", retry_after=0.5)
        if fault not in ("request lost", "500 before") and not (key_ttl and self._remembers(call.key, key_ttl)):
            late = LATE_SECONDS * self._chance.random() if fault == "late commit" else 0.0
            for text in texts[: self._chance.randint(1, len(texts))] if fault and texts[1:] else texts:
                self.record(Effect(anyio.current_time() + late, call.task, call.key, text))
        if fault in ("request lost", "reply lost"):
            await anyio.sleep_forever()
        await self.take_time()
        if fault is not None:
            raise Uncertain("500")
        return {"key": call.key}

    def visible(self) -> list[tuple[int, Effect]]:
        if self._chance.random() < self.odds_of_fault / 2:
            raise Uncertain("503")
        return [(n, each) for n, each in enumerate(self.effects) if each.at <= anyio.current_time() - LAG_SECONDS]

    def find(self, call: Call) -> list[dict[str, str]]:
        return [{"key": effect.key} for _, effect in self.visible() if effect.key == call.key]


current: ContextVar[OutsideService] = ContextVar("outside")


def external(name: str, **terms: Any) -> Tool[..., Any]:
    async def post(call: Call, text: str) -> dict[str, str]:
        with current.get().attending(call):
            return await current.get().post(call, text, key_ttl=terms.get("key_ttl"))

    return tool(name=name, effect="external", timeout=TIMEOUT_SECONDS, **terms)(post)


keyed = external("keyed", key_ttl=LONG_KEY_SECONDS)
briefly_keyed = external("briefly_keyed", key_ttl=BRIEF_KEY_SECONDS)
approved = external("approved", key_ttl=LONG_KEY_SECONDS, approval=True)
settled = external("settled", settle_within=SETTLE_SECONDS)
looked_up = external("looked_up")
bare = external("bare")


@settled.lookup
@looked_up.lookup
def find(call: Call) -> list[dict[str, str]]:
    return current.get().find(call)


@settled.undo
async def take_back(call: Call, text: str) -> dict[str, str]:
    with current.get().attending(call):
        return await current.get().post(call, UNDO + text)


@tool(effect="none")
async def read(call: Call, text: str) -> str:
    with current.get().attending(call):
        await current.get().take_time()
    return text


@tool(effect="workspace")
async def append(call: Call, text: str) -> str:
    assert call.workspace is not None
    with current.get().attending(call):
        await write_line(call.workspace, text)
    return "appended"


async def write_line(folder: Path, text: str) -> None:
    """In two writes, so that a crash can leave half a line. Run twice, it would leave two."""
    for part in (text, "\n"):
        with open(folder / JOURNAL, "a") as journal:
            journal.write(part)
        await current.get().take_time()
