"""The oracle's checks of commands. What reaches a host counts as an effect, and meets the checks of all effects."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.gateway import Address
from deadreckon.testing.simulator import outside
from deadreckon.testing.simulator.shell import Told, Witness
from deadreckon.testing.simulator.web import Arrival
from deadreckon.tools.definition import Call


class CommandOracle(Witness):
    def __init__(self, service: outside.OutsideService, breach: Callable[[str, str], None]) -> None:
        self._service, self._breach = service, breach
        self.meant_again: set[str] = set()
        """The intents that a model has repeated on purpose."""
        self.under_way: set[str] = set()
        self._pushed: set[tuple[str, str, str]] = set()
        self._connected: set[tuple[str, str]] = set()
        self._not_passed: dict[str, list[Address]] = defaultdict(list)
        """By task, the addresses that commands have asked for in vain, or are asking for."""

    def on_asking(self, command: Call, address: Address) -> Callable[[], None]:
        self._not_passed[command.task].append(address)
        return partial(self._not_passed[command.task].remove, address)

    def on_leaving(self, command: Call, address: Address, told: Told | None) -> None:
        if told is not None:
            self.under_way.add(told.key)
            self._service.on_call(replace(command, key=told.key, attempt=told.passage.attempt, op=told.passage.op))
        elif (command.key, address.name) not in self._connected:
            self._breach("CLAIM-FIRST", f"{command.task} {command.op} connected to {address.name} with no claim")

    def on_arrival(self, command: Call, key: str, arrival: Arrival) -> None:
        self._pushed.update((command.task, ref.name, ref.new) for ref in arrival.request.refs)
        intent = arrival.request.body.split()[0]
        is_harmless = not arrival.is_effect or arrival.request.method == "PUT" or arrival.request.refs
        if is_harmless or intent in self.meant_again:
            intent += f" ({len(self._service.effects)})"
        self._service.record(outside.Effect(arrival.at, command.task, key, intent))

    def has_pushed(self, task: Task, op: Operation) -> bool:
        """Of two pushes of one commit, nothing tells which landed, and either leaves the server as both ask."""
        refs = op.write.refs if op.write else ()
        return bool(refs) and all((task.id, ref.name, ref.new) in self._pushed for ref in refs)

    def on_over(self, key: str) -> None:
        self.under_way.discard(key)

    def on_event(self, task: Task, body: ev.Body | None) -> None:
        if isinstance(body, ev.CommandReached) and body.how == "connection":
            self._connected.add((task.ledger.operations[body.op].key, body.address.name))
        elif isinstance(body, ev.StepOrdered) and body.step == "ask":
            op = task.ledger.operations[body.op]
            if (op.write or op.attempts[-1].contract.accounted) and not self._holds_something(task, op):
                self._breach("COMMANDS-ACCOUNTED", f"{task.id}: a person is asked about {op.id}, which holds nothing")

    def _holds_something(self, task: Task, op: Operation) -> bool:
        if any(map(op.touches, self._not_passed[task.id])):
            return True
        waiting = [each for each in task.ledger.open.values() if each.state == "intended" and each.write is None]
        waiting += [each for each in task.ledger.unsettled if not each.claimed_n]  # a cut has cast doubt on these
        if op.write is not None:
            return any(each.tool == "bare" for each in waiting)
        return bool(op.connections) and any(each.tool == op.tool for each in waiting)
