"""Settings: flags win over the environment, and the environment over deadreckon.toml."""

import getpass
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from deadreckon.config import contract_tables, hosts, notify
from deadreckon.config.files import as_struct, as_table, known_keys, read_text, read_toml
from deadreckon.config.notify import Notify
from deadreckon.errors import UsageError
from deadreckon.schemas.contracts import DECLARABLE, Reach
from deadreckon.schemas.mcp import McpCall, McpLookup, McpServer, McpTool
from deadreckon.schemas.values import Actor, Count, Mode, Policy, Retention, Sandbox, Seconds, Setup

FILE_NAME = "deadreckon.toml"
_TABLES = ("policy", "retention", "model_options", "connections", "mcp", "notify")
_WITHHELD_PREFIXES = ("DEADRECKON_", "NATS_", "OPENAI_", "ANTHROPIC_")
_LISTS = ("tools", "exclude", "secrets", "folders", "sandbox_shared", "sandbox_readable", "sandbox_environment")
_PATHS = ("nats_credentials", "nats_ca", "nats_cert", "nats_key", "token_file")
_PATH_LISTS = ("folders", "sandbox_shared", "sandbox_readable")
_CHOICES = ("snapshots", "log_format")


class Settings(Struct, frozen=True, kw_only=True):
    home: Path
    config: Path | None = None
    nats_url: str | None = None
    nats_credentials: str | None = None
    nats_ca: str | None = None
    nats_cert: str | None = None
    nats_key: str | None = None
    nats_sync_always: bool = False
    replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    token: str | None = None
    token_file: str | None = None
    require_tokens: bool = False
    store: str | None = None
    store_role: Annotated[str, Meta(pattern="^arn:[a-z-]+:iam:")] | None = None
    actor: Actor = "user"
    model: str | None = None
    model_options: dict[str, Any] = msgspec.field(default_factory=dict)
    tools: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    default_excludes: bool = True
    cachedir_tag: bool = False
    snapshots: Mode = "enabled"
    retention: Retention = Retention()
    gc_hours: Annotated[float, Meta(ge=0, le=1e6)] = 24.0
    max_turns: Count | None = None
    max_tokens: Count | None = None
    max_cost: Annotated[float, Meta(gt=0)] | None = None
    compact_at: Count | None = None
    outage_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 3600.0
    command_timeout: Seconds = 600.0
    wait: Annotated[float, Meta(ge=0, le=1e9)] = 120.0
    lease_seconds: Seconds = 10.0
    idle_seconds: Seconds = 10.0
    concurrency: Annotated[int, Meta(ge=1, le=10_000)] = 32
    drain_seconds: Seconds = 30.0
    evict_seconds: Seconds = 3600.0
    warm_workspaces: Annotated[int, Meta(ge=0)] = 100
    rate_limit: Annotated[float, Meta(ge=1, le=1e9)] = 200.0
    queue_limit: Count = 1000
    folders: tuple[str, ...] | None = None
    sandbox: bool = False
    sandbox_network: bool = False
    sandbox_shared: tuple[str, ...] = ()
    sandbox_readable: tuple[str, ...] = ()
    sandbox_environment: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    connections: dict[str, Reach] = msgspec.field(default_factory=dict)
    mcp: dict[str, McpServer] = msgspec.field(default_factory=dict)
    listen: str | None = None
    log_format: Literal["text", "json"] = "text"
    gateway: bool = True
    notify: Notify = Notify()
    policy: Policy = Policy()
    given: frozenset[str] = frozenset()
    """The settings that were set, and are not just defaults."""
    overridden: frozenset[str] = frozenset()
    """Those of them that a flag or the environment set."""

    @property
    def sandbox_terms(self) -> Sandbox | None:
        terms = self.sandbox_network, self.sandbox_shared, self.sandbox_readable, self.sandbox_environment
        return Sandbox(*terms) if self.sandbox else None

    @property
    def cost_limit(self) -> float | None:
        """`inf` lifts a limit that a task has recorded."""
        return self.max_cost if self.max_cost is not None and self.max_cost <= 1e9 else None

    @property
    def is_outside_client(self) -> bool:
        """Whether the token is all that this process has. It can then command and read, and host no service."""
        return bool(self.token and self.nats_url and "@" not in self.nats_url and not self.nats_credentials)


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
NAMES = tuple(name for name in _TYPES if name not in ("home", "config", "given", "overridden"))


def command_environment(
    environ: Mapping[str, str], withheld: tuple[str, ...] = (), *, is_wrapped: bool = False
) -> dict[str, str]:
    """The environment without our credentials and the model's key. A wrapped command may have a model of its own."""
    prefixes = ("DEADRECKON_",) if is_wrapped else _WITHHELD_PREFIXES + withheld
    return {name: value for name, value in environ.items() if not name.startswith(prefixes)}


def current_directory() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise UsageError("the current directory no longer exists. Change to one that does, and try again.") from None


def absolute(path: str | Path, base: Path | None = None) -> Path:
    if "\0" in str(path):
        raise UsageError(f"{str(path)!r} is no path, since it has a NUL character. Remove that.")
    expanded = Path(os.path.expanduser(path))
    return Path(os.path.realpath(expanded if expanded.is_absolute() else (base or current_directory()) / expanded))


def anchored_model(spec: str, base: Path | None = None) -> str:
    provider, _, name = spec.partition(":")
    return f"script:{absolute(name, base)}" if provider == "script" and name else spec


def is_file_reference(tools: str) -> bool:
    return tools.lower().endswith(".py") or "/" in tools


def anchored_tools(references: Iterable[str], base: Path | None = None) -> tuple[str, ...]:
    return tuple(str(absolute(each, base)) if is_file_reference(each) else each for each in references)


def _spelled(name: str, value: object, where: str) -> object:
    """As the types spell it. They would pass over a misspelt key, so that is refused here."""
    match value:
        case str() if name in _CHOICES:
            return value.lower()
        case dict() if name in ("policy", "retention"):
            return as_table(value, _TYPES[name], f"{where} [{name}]")
        case dict() if name == "notify":
            table = as_table(value, Notify, f"{where} [{name}]")
            return table | {"urls": [table["urls"]]} if isinstance(table.get("urls"), str) else table
        case dict() if name == "connections":
            return {
                each: known_keys(terms, DECLARABLE, f"{where} [{name}.{each}]") if isinstance(terms, dict) else terms
                for each, terms in value.items()
            }
    return value


def _convert(name: str, value: object, where: str) -> Any:
    try:
        converted = msgspec.convert(_spelled(name, value, where), _TYPES[name], strict=False)
        return notify.checked(converted, where) if isinstance(converted, Notify) else converted
    except msgspec.ValidationError as error:
        shown = "" if name in (*_TABLES, "token") else f" = {value!r}"
        cause = f"write one of {', '.join(get_args(_TYPES[name]))}" if name in _CHOICES else error
        raise UsageError(f"{where}: {name}{shown} is not valid: {cause}") from error


def _mcp_tool(value: object, where: str) -> Any:
    table = as_table(value, McpTool, where)
    for role, kind in (("lookup", McpLookup), ("undo", McpCall)):
        if role in table:
            table[role] = as_table(table[role], kind, f"{where} {role}")
    return as_struct(contract_tables.read(table, where), McpTool, where)


def _mcp_server(name: str, value: object, path: Path) -> Any:
    where = f"{path} [mcp.{name}]"
    table = as_table(value, McpServer, where)
    if isinstance(tools := table.get("tools"), dict):
        table["tools"] = {tool: _mcp_tool(terms, f"{path} [mcp.{name}.tools.{tool}]") for tool, terms in tools.items()}
    if "command" in table and isinstance(cwd := table.get("cwd", "."), str):
        table["cwd"] = str(absolute(cwd, path.parent))
    return as_struct(contract_tables.read(table, where), McpServer, where)


def read_file(path: Path) -> dict[str, Any]:
    table = known_keys(read_toml(path), (*NAMES, "hosts"), str(path))
    hosts_table = table.pop("hosts", None)
    if isinstance(table.get("mcp"), dict):
        table["mcp"] = {name: _mcp_server(name, value, path) for name, value in table["mcp"].items()}
    values = {name: _convert(name, value, str(path)) for name, value in table.items()}
    if hosts_table is not None or "policy" in values:
        values["policy"] = hosts.in_policy(values.get("policy", Policy()), hosts_table or {}, path)
    if "tools" in values:
        values["tools"] = anchored_tools(values["tools"], path.parent)
    if "model" in values:
        values["model"] = anchored_model(values["model"], path.parent)
    return _anchored(values, path.parent)


def current_options(setup: Setup, settings: Settings) -> dict[str, Any]:
    """The model's options as the user now states them: in the environment, or else in the task's settings file."""
    if "model_options" in settings.overridden:
        return {"model_options": settings.model_options, "options_override_file": True}
    if setup.options_override_file:
        return {}
    if setup.config is not None and os.path.isfile(setup.config):
        return {"model_options": read_file(Path(setup.config)).get("model_options", {})}
    # A task that began with no file has no other place for them.
    return {"model_options": settings.model_options} if setup.config is None and settings.model_options else {}


def _anchored(values: dict[str, Any], base: Path | None) -> dict[str, Any]:
    for name, value in values.items():
        if value and (name in _PATHS or (name == "store" and "://" not in value)):
            values[name] = str(absolute(value, base))
        elif name == "retention" and value.audit_folder:
            values[name] = msgspec.structs.replace(value, audit_folder=str(absolute(value.audit_folder, base)))
        elif value and name in _PATH_LISTS:
            values[name] = tuple(str(absolute(each, base)) for each in value)
    return values


def _parsed(name: str, text: str, variable: str) -> object:
    try:
        if name in _LISTS:
            return [part.strip() for part in text.split(",") if part.strip()]
        return msgspec.json.decode(text) if name in _TABLES else text
    except msgspec.DecodeError as error:
        raise UsageError(f"{variable} must be a JSON object: {error}") from error


def _find_file(home: Path, environ: Mapping[str, str]) -> Path | None:
    if named := environ.get("DEADRECKON_CONFIG"):
        return absolute(named)
    return next((absolute(path) for path in (Path(FILE_NAME), home / FILE_NAME) if os.path.isfile(path)), None)


def pruning_rule(settings: Settings) -> tuple[float | None, str | None]:
    """Its days and its folder for bundles. The home's file counts wherever the command stood that started control."""
    rule, own = settings.retention, settings.home / FILE_NAME
    if rule.prune_days is None and own.is_file():
        rule = read_file(own).get("retention", rule)
    return rule.prune_days, rule.audit_folder


def _refuse_pruning_by_a_project(values: Mapping[str, Any], config: Path, home: Path) -> None:
    """It would take every project's tasks, and an agent can write such a file."""
    if config != absolute(home / FILE_NAME) and values.get("retention", Retention()).prune_days is not None:
        raise UsageError(
            f"{config}: prune_days would remove the tasks of the whole home. Move it to {home / FILE_NAME}."
        )


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid-{os.getuid()}"


def _token_in(path: Path) -> str:
    if not (token := read_text(path).strip()):
        raise UsageError(
            f"{path} holds no token. Put the output of `deadreckon token create` in it, or unset token_file."
        )
    return token


def load(environ: Mapping[str, str] = os.environ, **flags: object) -> Settings:
    home = absolute(environ.get("DEADRECKON_HOME") or "~/.deadreckon")
    config = _find_file(home, environ)
    values, overrides = read_file(config) if config else {}, {}
    if config is not None and not environ.get("DEADRECKON_CONFIG"):
        _refuse_pruning_by_a_project(values, config, home)
    if environ.get("DEADRECKON_TOKEN_FILE"):
        values.pop("token", None)  # one setting in two forms, so the environment wins here too
    for name in NAMES:
        variable = f"DEADRECKON_{name.upper()}"
        if name not in ("policy", "mcp") and (text := environ.get(variable)):
            overrides[name] = _convert(name, _parsed(name, text, variable), variable)
    for name, value in flags.items():
        if value is not None and value != ():
            overrides[name] = _convert(name, value, "--" + name.replace("_", "-"))
    values = _anchored(values | overrides, None)
    if values.get("token"):
        values["token"] = values["token"].strip()
    elif values.get("token_file"):
        values["token"] = _token_in(Path(values["token_file"]))
    sources = {"given": frozenset(values), "overridden": frozenset(overrides)}
    return Settings(home=home, config=config, **{"actor": _login_name(), **values, **sources})
