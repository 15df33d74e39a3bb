"""Which policies and worlds a run of the lab plays."""

from collections.abc import Callable, Collection
from importlib.util import find_spec

from deadreckon.errors import UsageError
from deadreckon.testing.lab import catalog, experiment, worlds


def _chosen(option: str, asked: tuple[str, ...], known: Collection[str]) -> list[str]:
    wanted = {name.lower() for name in asked}
    if unknown := sorted(wanted - set(known)):
        raise UsageError(f"the lab has no {option} {unknown[0]!r}. Give --{option} one of: {', '.join(known)}.")
    return [name for name in known if name in wanted or not wanted]


def policies(asked: tuple[str, ...], notify: Callable[[str], None]) -> list[str]:
    names = _chosen("policy", asked, experiment.POLICIES)
    if experiment.PROXY in names and find_spec("mcp") is None:
        lack = f"the policy {experiment.PROXY} needs the extra mcp: pip install 'deadreckon[mcp]'"
        if asked:
            raise UsageError(lack)
        notify(f"Left out, since {lack}")
        names.remove(experiment.PROXY)
    return names


def pairs(services: tuple[str, ...], faults: tuple[str, ...]) -> tuple[tuple[catalog.ServiceKind, worlds.Fault], ...]:
    names = _chosen("service", services, [each.name for each in catalog.SERVICES])
    kinds = _chosen("fault", faults, list(worlds.Fault))
    if not (found := tuple(pair for pair in worlds.PAIRS if pair[0].name in names and pair[1] in kinds)):
        raise UsageError("only a batch can be cut in half. Add --service data, or another --fault.")
    return found
