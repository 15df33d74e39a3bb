"""The tools of one task: the built-in ones and the user's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deadreckon.config.settings import FILE_NAME, is_file_reference
from deadreckon.host import markers, sandbox
from deadreckon.host.sandbox import Jail
from deadreckon.log.masking import Mask
from deadreckon.projections.decide import tree
from deadreckon.services.executor.builtin import tasks
from deadreckon.services.executor.builtin.commands import Commands
from deadreckon.services.executor.builtin.files import FileTools
from deadreckon.services.executor.host_lookup import Find
from deadreckon.services.executor.lease import Lease
from deadreckon.snapshots import git_state
from deadreckon.storage import locations
from deadreckon.tools.definition import InvalidArguments, Tool


@dataclass(frozen=True)
class Toolset:
    tools: dict[str, Tool[..., Any]]
    files: FileTools | None
    built_in: frozenset[str]
    file_tools: frozenset[str] = frozenset()
    commands: Commands | None = None
    find_receipts: Find = Commands.find_receipts

    def refuse_masks(self, called: Tool[..., Any], arguments: bytes, mask: Mask) -> None:
        """Only our file tools can put a secret back. Any other tool would write the mask over it."""
        may_write = self.files is not None and called.contract.effect != "none" and called.name not in self.file_tools
        if may_write and (label := mask.label_in(arguments)):
            raise InvalidArguments(
                f"{label} only stands for a secret, and {called.name} would get those very words, which could replace "
                "the secret in a file. Leave it out: change the lines around it, or copy the file that holds it."
            )


async def _store_folder(lease: Lease) -> Path | None:
    if locations.is_s3(lease.context.named_store):
        return None
    return await lease.with_repository(lambda granted: granted.store.folder)


def _jail(lease: Lease, folder: Path, store_folder: Path | None, references: Sequence[str]) -> Jail | None:
    if lease.sandbox is None:
        return None
    settings = lease.context.settings
    hidden = (*sandbox.private_to(settings), *([store_folder] if store_folder else []))
    return Jail(lease.sandbox, folder, hidden, _obeyed(lease, references))


def _obeyed(lease: Lease, references: Sequence[str]) -> tuple[Path, ...]:
    """The files that say what the task may do, or whose code a worker runs."""
    paths = (*filter(is_file_reference, references), lease.context.settings.config, lease.state.setup.config)
    return tuple({Path(path) for path in paths if path})


async def assemble(
    lease: Lease, users_tools: dict[str, Tool[..., Any]], references: Sequence[str], kind: type[Commands]
) -> Toolset:
    built_in, files, commands, context = tasks.tools(lease), None, None, lease.context
    if (folder := lease.folder) is not None:
        store_folder = await _store_folder(lease)
        context.log.mask.learn_logins(git_state.settings_text(folder))  # a command may print its remotes
        jail = _jail(lease, folder, store_folder, references)
        private = markers.private_paths(folder, context.home.path, store_folder)
        guarded = (*_obeyed(lease, references), folder / FILE_NAME)
        files = FileTools(folder, private, jail, context.log.mask, guarded)
        commands = kind(lease, folder, ("AWS_",) if store_folder is None else (), jail)
        built_in = [*commands.tools(), *files.tools(), *built_in]
    ours = {} if lease.state.setup.own_loop else {each.name: each for each in built_in if each.name not in users_tools}
    file_tools = frozenset({"write_file", "edit_file"} & ours.keys())
    offered = {
        name: each for name, each in (ours | users_tools).items() if tree.may_have(lease.state, name, each.contract)
    }
    names = frozenset({"shell"} if lease.state.setup.wrapped else ours)  # `wrap` brings a shell of its own
    return Toolset(offered, files, names, file_tools, commands, kind.find_receipts)
