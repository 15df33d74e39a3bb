"""The part of the fold that follows a task's tools and policy, and which approvals a change of them undoes."""

from deadreckon.projections.decide import authority
from deadreckon.projections.state.fold.ledger import revise
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Payload

Events = ev.ToolsLoaded | ev.PolicyLoaded | ev.LooseningWithheld | ev.ChangeAccepted


def evolve(task: Task, body: Events, _: Event) -> None:
    match body:
        case ev.ToolsLoaded():
            _load_tools(task, body)
        case ev.PolicyLoaded():
            revise(
                task,
                "the policy changed",
                authority.tools_affected(task.authority.policy, body.policy, task.authority.contracts),
            )
            task.authority.policy = body.policy
            task.authority.accepted.pop("policy", None)
        case ev.LooseningWithheld(digest=None):
            task.authority.withheld.pop(body.of, None)
        case ev.LooseningWithheld():
            task.authority.withheld[body.of] = body
        case ev.ChangeAccepted():
            task.authority.accepted |= {of: each.digest for of, each in task.authority.withheld.items()}
            task.leases.recovery_wanted = task.leases.recovery_wanted or (
                bool(task.authority.withheld) and not task.life.is_over
            )
            task.authority.withheld = {}
            if task.program.left is not None:
                task.program.left, task.program.path, task.program.failures = None, {}, {}


def _parameters(definitions: Payload | None) -> dict[str, object]:
    listed = definitions.value if definitions and isinstance(definitions.value, list) else []
    return {str(each.get("name")): each.get("parameters") for each in listed if isinstance(each, dict)}


def _load_tools(task: Task, body: ev.ToolsLoaded) -> None:
    then, now = (
        {} if task.authority.shapes else _parameters(each) for each in (task.authority.definitions, body.definitions)
    )

    def is_reshaped(tool: str) -> bool:
        if tool in task.authority.shapes:
            return body.shapes.get(tool) != task.authority.shapes[tool]
        # Release 0.1.0 recorded no shapes, and let every approval lapse.
        return not task.setup.own_loop and (tool not in then or not body.shapes or then[tool] != now.get(tool))

    changed = [
        tool for tool, old in task.authority.contracts.items() if body.contracts.get(tool) != old or is_reshaped(tool)
    ]
    if task.authority.definitions is not None and (changed or not task.setup.own_loop):
        gone = ", ".join(
            f"{tool} is gone" for tool in sorted(task.authority.contracts.keys() - body.contracts.keys())[:10]
        )
        revise(task, "the tools changed" + (f" ({gone})" if gone else ""), changed)
    for op in task.ledger.active.values():
        if op.tool in changed and not op.attempts:
            op.defaults = None  # it is approved anew, with today's
    task.authority.contracts, task.authority.definitions = body.contracts, body.definitions
    task.authority.reach, task.authority.shapes = body.reach, body.shapes
    task.memory.only_grew = False
    task.authority.accepted.pop("contracts", None)
