"""What the tasks of a run are to do, drawn from its seed."""

import random
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from deadreckon.schemas.limits import CALLS_AT_ONCE
from deadreckon.schemas.schedules import Occasion

AGENT = "delegate"
PROGRAMS = ("with_files", "with_files", "without_files", "with_approval")
FATAL, SCHEDULED = "fatal", "on_schedule"
_TOOLS = ("keyed", "keyed", "settled", "looked_up", "bare", "approved", "read")
_SECONDS = (0.3, 0.3, 1.0, 1.0, 3.0, 3.0, 7.0)
# Past the time for which a service keeps a sleeping task in memory.
_LONG_SECONDS = 70.0
_MOST_CHILDREN, _MOST_LEVELS = 4, 3

Kind = Literal["call", "step", "sleep", "receive", "race", "gather", "map", "child", "children"]
_SPAWNS: list[Kind] = ["child", "child", "children"]


class Act(NamedTuple):
    kind: Kind
    name: str
    """Unique in a run. It is also the text of a call, and the name of a child's plan."""
    tool: str = ""
    """After a race or a wait with a timeout, this is called with a text that says how that ended."""
    seconds: float | None = None
    parts: "tuple[Act, ...]" = ()
    width: int = CALLS_AT_ONCE
    joins: Literal["now", "last", "never"] = "now"


@dataclass
class Plan:
    name: str
    runner: str
    """A program's name, or AGENT."""
    has_files: bool
    above: "tuple[Plan, ...]" = ()
    acts: list[Act] = field(default_factory=list)
    messages: int = 0
    catches: bool = True
    """Otherwise a failed call or child fails the task."""

    @property
    def single_acts(self) -> list[Act]:
        return [part for act in self.acts for part in act.parts or (act,)]


def name_of_run(occasion: Occasion) -> str:
    return f"{occasion.schedule}{occasion.due:%H%M%S}"


class Planner:
    def __init__(self, chance: random.Random, *, with_children: bool, with_branches: bool) -> None:
        self.plans: dict[str, Plan] = {}
        self._chance, self._with_branches = chance, with_branches
        self._children_left = _MOST_CHILDREN * with_children

    def plan(self, name: str, runner: str, has_files: bool, above: tuple[Plan, ...] = ()) -> Plan:
        chance = self._chance
        plan = self.plans[name] = Plan(name, runner, has_files, above, catches=chance.random() < 0.7)
        kinds: list[Kind] = ["call", "call", "sleep", "receive", "gather"]
        kinds += [] if runner == AGENT else ["step", "receive", "race", "map"]
        for n in range(chance.randint(1, 2 if above else 4)):
            may_spawn = self._children_left > 0 and len(above) < _MOST_LEVELS
            kind = chance.choice(_SPAWNS if may_spawn and chance.random() < 0.5 else kinds)
            plan.acts.append(self._act(plan, kind, f"{name}.{n}"))
        return plan

    def _tool(self, plan: Plan) -> str:
        side_by_side = ["parallel_keyed", "parallel_settled"] * 2 * (plan.runner == AGENT)
        return self._chance.choice((*_TOOLS, *side_by_side, *["append"] * 3 * plan.has_files))

    def _act(self, plan: Plan, kind: Kind, name: str) -> Act:
        chance = self._chance
        seconds = _LONG_SECONDS if chance.random() < 0.02 else chance.choice(_SECONDS)
        if kind in ("receive", "race"):
            plan.messages += 1
            if kind == "receive" and plan.runner != AGENT and chance.random() < 0.5:
                return Act(kind, name)
            return Act(kind, name, chance.choice(("keyed", "bare", "")) * self._with_branches, seconds)
        if kind in ("gather", "map"):
            return self._batch(plan, kind, name)
        if kind in ("child", "children"):
            return self._spawn(plan, kind, name)
        return Act(kind, name, self._tool(plan) if kind == "call" else "", seconds)

    def _batch(self, plan: Plan, kind: Kind, name: str) -> Act:
        chance, tool = self._chance, self._tool(plan)
        is_large = chance.random() < 0.25
        if is_large:
            tool = "parallel_keyed" if plan.runner == AGENT else "keyed"
        names = [f"{name}[{n}]" for n in range(CALLS_AT_ONCE + 2 if is_large else chance.randint(2, 4))]
        if kind == "map" or is_large:
            return Act(
                kind, name, tool, parts=tuple(Act("call", each, tool) for each in names), width=chance.choice((2, 8))
            )
        # With one wait for a message at most, the plan says which is to get which.
        first: Kind = "call" if plan.runner == AGENT else chance.choice(("call", "sleep", "receive"))
        kinds: list[Kind] = [first, *(chance.choice(("call", "call", "call", "sleep")) for _ in names[1:])]
        return Act(kind, name, parts=tuple(self._act(plan, *each) for each in zip(kinds, names, strict=True)))

    def _spawn(self, plan: Plan, kind: Kind, name: str) -> Act:
        chance, above = self._chance, (*plan.above, plan)
        # A model cannot start a program that it is a part of.
        barred = {each.runner for each in above if plan.runner == AGENT}
        runner = chance.choice((AGENT, AGENT, *(each for each in PROGRAMS if each not in barred)))
        names = [name] if kind == "child" else [f"{name}[0]", f"{name}[1]"]
        self._children_left -= len(names)
        for each in names:
            self.plan(each, runner, plan.has_files and runner != "without_files", above)
        if kind == "children":
            return Act(kind, name, runner, parts=tuple(Act("child", each, runner) for each in names))
        return Act(kind, name, runner, joins=chance.choice(("now", "now", "last", "never")))
