"""The attempt that starts a child. It only works out the child's setup: the commit is what starts it."""

from typing import Any

from deadreckon.config import task_setup
from deadreckon.config.settings import anchored_model
from deadreckon.errors import UsageError
from deadreckon.projections.decide import commands, tree
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.state.family import child_id
from deadreckon.projections.state.operation import Operation
from deadreckon.runtime import ancestry
from deadreckon.schemas import limits
from deadreckon.schemas.values import OWN_LOOP, Setup, shorten
from deadreckon.services.executor.lease import ACTOR, Lease
from deadreckon.tools.definition import Tool
from deadreckon.tools.programs import Program


def _of_program(lease: Lease, program: Program[..., Any]) -> Setup:
    servable = lease.program.servable if lease.program else None
    if servable is not None and program.name not in servable:
        raise UsageError(f"this worker does not serve the program {program.name}. Import it into the tools file.")
    return tree.child_setup(lease.state, program.name, OWN_LOOP, None, files=program.files)


def _of_agent(lease: Lease, arguments: dict[str, Any]) -> Setup:
    parent, settings = lease.state.setup, lease.context.settings
    model = arguments.get("model") or (settings.model if parent.own_loop else parent.model)
    if model in (None, OWN_LOOP):
        raise UsageError("name the child's model, by model= or by the setting of that name")
    setup = tree.child_setup(lease.state, None, anchored_model(model), arguments["tools"], files=arguments["files"])
    own_limits = {name: arguments.get(name) for name in task_setup.LIMITS}
    return task_setup.changed(setup, own_limits, settings)[0] if parent.own_loop else setup


async def begin(lease: Lease, op: Operation, tool: Tool[..., Any], arguments: dict[str, Any]) -> Outcome:
    state, log, settings = lease.state, lease.context.log, lease.context.settings
    await ancestry.tell_ancestors(log, state, ACTOR)
    try:
        if reason := tree.why_no_child(state, [state, *await ancestry.ancestors(log, state)][-1]):
            raise UsageError(reason)
        if op.args.blob is not None and op.args.blob.size > limits.MESSAGE_BYTES:
            raise UsageError(f"a child's arguments may hold {limits.MESSAGE_BYTES} bytes. Put the rest in a file.")
        setup = _of_program(lease, tool) if isinstance(tool, Program) else _of_agent(lease, arguments)
        if lease.program is not None and state.setup.run_by_user:  # whose own setup says nothing of these
            chosen = task_setup.stated(settings, task_setup.OF_COMMANDS_AND_MODELS) | {
                "tools": lease.program.child_tools
            }
            setup = task_setup.changed(setup, chosen, settings)[0]
        return Outcome("receipt", child_id(state.id, op.key), child=commands.checked(setup))
    except UsageError as error:
        return Outcome("refusal", shorten(str(error)))
