"""The part of the fold that follows a task's tools and policy, and which approvals a change of them undoes."""

from deadreckon.projections.decide import authority
from deadreckon.projections.state.fold.ledger import revise
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload


def evolve_authority(
    task: Task, body: ev.ToolsLoaded | ev.PolicyLoaded | ev.LooseningWithheld | ev.ChangeAccepted
) -> None:
    match body:
        case ev.ToolsLoaded():
            _load_tools(task, body)
        case ev.PolicyLoaded():
            revise(task, "the policy changed", authority.tools_affected(task.policy, body.policy, task.contracts))
            task.policy = body.policy
            task.accepted.pop("policy", None)
        case ev.LooseningWithheld(digest=None):
            task.withheld.pop(body.of, None)
        case ev.LooseningWithheld():
            task.withheld[body.of] = body
        case ev.ChangeAccepted():
            task.accepted |= {of: each.digest for of, each in task.withheld.items()}
            task.recovery_wanted = task.recovery_wanted or (bool(task.withheld) and not task.exchange_over)
            task.withheld = {}
            if task.program.left is not None:
                task.program.left, task.program.path, task.program.failures = None, {}, {}


def _parameters(definitions: Payload | None) -> dict[str, object]:
    listed = definitions.value if definitions and isinstance(definitions.value, list) else []
    return {str(each.get("name")): each.get("parameters") for each in listed if isinstance(each, dict)}


def _load_tools(task: Task, body: ev.ToolsLoaded) -> None:
    then, now = ({} if task.shapes else _parameters(each) for each in (task.definitions, body.definitions))

    def is_reshaped(tool: str) -> bool:
        if tool in task.shapes:
            return body.shapes.get(tool) != task.shapes[tool]
        # Release 0.1.0 recorded no shapes, and let every approval lapse.
        return not task.setup.own_loop and (tool not in then or not body.shapes or then[tool] != now.get(tool))

    changed = [tool for tool, old in task.contracts.items() if body.contracts.get(tool) != old or is_reshaped(tool)]
    if task.definitions is not None and (changed or not task.setup.own_loop):
        gone = ", ".join(f"{tool} is gone" for tool in sorted(task.contracts.keys() - body.contracts.keys())[:10])
        revise(task, "the tools changed" + (f" ({gone})" if gone else ""), changed)
    for op in task.active.values():
        if op.tool in changed and not op.attempts:
            op.defaults = None  # it is approved anew, with today's
    task.contracts, task.definitions, task.reach, task.shapes = (
        body.contracts,
        body.definitions,
        body.reach,
        body.shapes,
    )
    task.only_grew = False
    task.accepted.pop("contracts", None)
