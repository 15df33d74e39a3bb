"""The part of the fold that follows a task's tools and policy, and which approvals a change of them undoes."""

from deadreckon.projections.decide import authority
from deadreckon.projections.state.fold.ledger import revise
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Payload

Events = ev.ToolsLoaded | ev.PolicyLoaded | ev.LooseningWithheld | ev.ChangeAccepted


def evolve(task: Task, body: Events, _: Event) -> None:
    known = task.authority
    match body:
        case ev.ToolsLoaded():
            _load_tools(task, body)
        case ev.PolicyLoaded():
            revise(task, "the policy changed", authority.tools_affected(known.policy, body.policy, known.contracts))
            known.policy = body.policy
            known.accepted.pop("policy", None)
        case ev.LooseningWithheld(digest=None):
            known.withheld.pop(body.of, None)
        case ev.LooseningWithheld():
            known.withheld[body.of] = body
        case ev.ChangeAccepted():
            known.accepted |= {of: each.digest for of, each in known.withheld.items()}
            if known.withheld and not task.life.is_over:
                task.leases.want_recovery()
            known.withheld = {}
            if task.program.left is not None:
                task.program.left, task.program.path, task.program.failures = None, {}, {}


def _parameters(definitions: Payload | None) -> dict[str, object]:
    listed = definitions.value if definitions and isinstance(definitions.value, list) else []
    return {str(each.get("name")): each.get("parameters") for each in listed if isinstance(each, dict)}


def _load_tools(task: Task, body: ev.ToolsLoaded) -> None:
    known = task.authority
    then, now = ({} if known.shapes else _parameters(each) for each in (known.definitions, body.definitions))

    def is_reshaped(tool: str) -> bool:
        if tool in known.shapes:
            return body.shapes.get(tool) != known.shapes[tool]
        # Release 0.1.0 recorded no shapes, and let every approval lapse.
        return not task.setup.own_loop and (tool not in then or not body.shapes or then[tool] != now.get(tool))

    changed = [tool for tool, old in known.contracts.items() if body.contracts.get(tool) != old or is_reshaped(tool)]
    if known.definitions is not None and (changed or not task.setup.own_loop):
        gone = ", ".join(f"{tool} is gone" for tool in sorted(known.contracts.keys() - body.contracts.keys())[:10])
        revise(task, "the tools changed" + (f" ({gone})" if gone else ""), changed)
    for op in task.ledger.active.values():
        if op.tool in changed and not op.attempts:
            op.defaults = None  # it is approved anew, with today's
    if task.files.foretold is not None and known.definitions not in (None, body.definitions):
        task.note_of_recovery("Your tools have changed.")
    known.contracts, known.definitions = body.contracts, body.definitions
    known.reach, known.shapes = body.reach, body.shapes
    task.memory.only_grew = False
    known.accepted.pop("contracts", None)
