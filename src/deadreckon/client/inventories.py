"""Lists the connections that leave the recovery boundary, of a task or of the settings."""

import os
from pathlib import Path

from deadreckon.bus.nats_bus import redacted
from deadreckon.client import reports
from deadreckon.client.control import ControlClient
from deadreckon.config.settings import Settings, absolute, anchored_tools, command_environment, current_directory
from deadreckon.errors import Refused
from deadreckon.host import accounts, sandbox
from deadreckon.host.home import host_of
from deadreckon.projections.views import inventory, relatives
from deadreckon.projections.views.inventory import Account, Equipment, Inventory, Surroundings
from deadreckon.projections.views.provenance import Provenance
from deadreckon.schemas.addresses import without_login
from deadreckon.schemas.values import OWN_LOOP, Sandbox
from deadreckon.schemas.wording import some_of
from deadreckon.services.agent import providers
from deadreckon.services.executor.loading import BUILT_IN, load_tools
from deadreckon.storage import locations


def _accounts(settings: Settings, terms: Sandbox | None, workspace: str | None) -> list[Account]:
    environment = command_environment(os.environ, ("AWS_",) if locations.is_s3(settings.store) else ())
    shown, hidden = [Path("/")], []
    if terms is not None:
        hidden = sandbox.private_to(settings)
        jail = sandbox.Jail(terms, sandbox.WORKSPACE, tuple(hidden), ())
        environment = jail.environment(environment)
        shown = [*jail.readable(), *map(Path, filter(None, (*terms.shared, workspace)))]

    def can_read(path: Path) -> bool:
        real = absolute(path)
        return any(real.is_relative_to(each.resolve()) for each in shown) and not any(map(real.is_relative_to, hidden))

    names = [name for name, value in environment.items() if value]
    return accounts.signed_in(names, Path(os.path.expanduser("~")), can_read)


def _surroundings(settings: Settings, model: str | None, found: list[Account]) -> Surroundings:
    endpoint = providers.endpoint(model) if model and model != OWN_LOOP else None
    remote = settings.nats_url and not settings.store
    return Surroundings(
        declared=settings.connections,
        secrets=settings.secrets,
        accounts=[each for each in found if each.name not in settings.secrets],
        model_server=without_login(endpoint.url) if endpoint else None,
        store="control's store" if remote else locations.normalized(settings.store, settings.home),
        log=redacted(settings.nats_url) if settings.nats_url else f"the NATS server in {settings.home}",
    )


def of_settings(settings: Settings) -> Inventory:
    """It starts no server and writes no home."""
    here = _surroundings(settings, settings.model, _accounts(settings, settings.sandbox_terms, None))
    tools = load_tools(anchored_tools(settings.tools), str(current_directory()))
    if settings.mcp:
        from deadreckon.mcp.contracts import stated_tools

        tools |= {each: tool for name in settings.mcp for each, tool in stated_tools(name, settings.mcp[name]).items()}
    equipment = Equipment(
        contracts={name: tool.contract for name, tool in tools.items()},
        reach={name: tool.reach for name, tool in tools.items()},
        commands_leave=settings.sandbox_terms is None or not settings.sandbox_terms.sealed,
        sandbox=settings.sandbox_terms,
        gateway=settings.gateway,
        model=settings.model,
        policy=settings.policy,
        actor=settings.actor,
    )
    caveats = [] if settings.model else ["No model is set, so no provider is listed. Pass --model."]
    if settings.mcp:
        caveats.append("No MCP server was started or asked. A name with * stands for the rest of a server's tools.")
    return inventory.of_settings(equipment, here, caveats)


async def of_task(client: ControlClient, task_id: str) -> Inventory:
    """With the tasks below it."""
    tree = await reports.follow_tree(client, task_id)
    erased = [name for name, each in tree.items() if each.task.life.erasure is not None]
    if task_id in erased:
        raise Refused(f"{task_id} was erased, and its inventory with it. What is left: deadreckon report {task_id}")
    caveats = relatives.without_record([each.task for each in tree.values()])
    caveats += (
        [f"These tasks below it were erased, and their inventories with them: {some_of(erased)}."] if erased else []
    )
    return inventory.joined([await _of_one(client, each) for name, each in tree.items() if name not in erased], caveats)


async def _of_one(client: ControlClient, provenance: Provenance) -> Inventory:
    task, context, found = provenance.task, client.context, []
    caveats = await reports.search_large_values(client, provenance)
    caveats.append("The log does not record secrets' names, accounts or our own servers. Those are from here, now.")
    if task.authority.definitions is None:
        caveats.append("No worker has loaded its tools yet, so none is listed.")
    worker = task.leases.last_worker
    if task.setup.pool is not None or (worker and host_of(worker) != context.home.host):
        caveats.append("Its worker has settings of its own. For its accounts and sandbox, run `inventory` there.")
    elif task.setup.has_workspace:
        found = _accounts(context.settings, provenance.sandbox, task.files.path)
    return inventory.of_task(provenance, _surroundings(context.settings, task.setup.model, found), BUILT_IN, caveats)
