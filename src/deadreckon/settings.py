"""Settings: flags win over the environment, and the environment over deadreckon.toml."""

import codecs
import difflib
import getpass
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from deadreckon.errors import UsageError
from deadreckon.schemas.contracts import DECLARABLE, Reach
from deadreckon.schemas.mcp import McpCall, McpLookup, McpServer, McpTool
from deadreckon.schemas.values import Actor, Count, Mode, Policy, Retention, Sandbox, Seconds

FILE_NAME = "deadreckon.toml"
_TABLES = ("policy", "retention", "model_options", "connections", "mcp")
_WITHHELD_PREFIXES = ("DEADRECKON_", "NATS_", "OPENAI_", "ANTHROPIC_")
_LISTS = ("tools", "exclude", "secrets", "folders", "sandbox_shared", "sandbox_readable", "sandbox_environment")
_PATHS = ("nats_credentials", "nats_ca", "nats_cert", "nats_key", "token_file")
_PATH_LISTS = ("folders", "sandbox_shared", "sandbox_readable")
_CHOICES = ("snapshots", "log_format")
_MCP_CHOICES = ("effect", "on_unknown", "route", "error_means")


class Settings(Struct, frozen=True, kw_only=True):
    home: Path
    config: Path | None = None
    nats_url: str | None = None
    nats_credentials: str | None = None
    nats_ca: str | None = None
    nats_cert: str | None = None
    nats_key: str | None = None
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
    compact_at: Count = 100_000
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
    policy: Policy = Policy()
    given: frozenset[str] = frozenset()
    """The settings that were set, and are not just defaults."""

    @property
    def sandbox_terms(self) -> Sandbox | None:
        terms = self.sandbox_network, self.sandbox_shared, self.sandbox_readable, self.sandbox_environment
        return Sandbox(*terms) if self.sandbox else None

    @property
    def is_outside_client(self) -> bool:
        """Whether the token is all that this process has. It can then command and read, and host no service."""
        return bool(self.token and self.nats_url and "@" not in self.nats_url and not self.nats_credentials)


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
NAMES = tuple(name for name in _TYPES if name not in ("home", "config", "given"))


def read_text(path: Path) -> str:
    """A file that a person typed, whatever byte order mark their editor gave it."""
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error


def command_environment(environ: Mapping[str, str], withheld: tuple[str, ...] = ()) -> dict[str, str]:
    """The environment without our credentials and the model's key."""
    return {name: value for name, value in environ.items() if not name.startswith(_WITHHELD_PREFIXES + withheld)}


def current_directory() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise UsageError("the current directory no longer exists. Change to one that does, and try again.") from None


def absolute(path: str | Path, base: Path | None = None) -> Path:
    expanded = Path(os.path.expanduser(path))
    return Path(os.path.realpath(expanded if expanded.is_absolute() else (base or current_directory()) / expanded))


def split_model(spec: str) -> tuple[str, str]:
    provider, _, name = spec.partition(":")
    if provider not in ("openai", "anthropic", "script") or not name:
        raise UsageError(
            f"{spec!r} is not a model. Write openai:NAME, anthropic:NAME or script:FILE. "
            "For Ollama, vLLM or llama.cpp, write openai:NAME and set OPENAI_BASE_URL."
        )
    return provider, name


def without_login(url: str) -> str:
    """The address with no user, password or query, which may hold a token."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


def is_file_reference(tools: str) -> bool:
    return tools.lower().endswith(".py") or "/" in tools


def known_keys(table: Mapping[str, Any], names: Iterable[str], where: str) -> dict[str, Any]:
    known = {}
    for written, value in table.items():
        name = written.lower().replace("-", "_")
        if name not in names:
            close = difflib.get_close_matches(name, list(names), n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(names)}."
            raise UsageError(f"{where}: there is no setting {written!r}. {remedy}")
        if name in known:
            raise UsageError(f"{where}: {name} is there twice, once as {written!r}. Spell it one way.")
        known[name] = value
    return known


def _convert(name: str, value: object, where: str) -> Any:
    try:
        value = value.lower() if name in _CHOICES and isinstance(value, str) else value
        return msgspec.convert(value, _TYPES[name], strict=False)
    except msgspec.ValidationError as error:
        shown = "" if name in (*_TABLES, "token") else f" = {value!r}"
        cause = f"write one of {', '.join(get_args(_TYPES[name]))}" if name in _CHOICES else error
        raise UsageError(f"{where}: {name}{shown} is not valid: {cause}") from error


def _table(value: object, kind: type[Struct], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table, with some of: {', '.join(kind.__struct_fields__)}")
    return known_keys(value, kind.__struct_fields__, where)


def _struct(table: dict[str, Any], kind: type[Struct], where: str) -> Any:
    try:
        return msgspec.convert(table, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where} is not valid: {error}") from error


def _mcp_tool(value: object, where: str) -> Any:
    table = _table(value, McpTool, where)
    for role, kind in (("lookup", McpLookup), ("undo", McpCall)):
        if role in table:
            table[role] = _table(table[role], kind, f"{where} {role}")
    choices = {name: str(table[name]).lower() for name in _MCP_CHOICES if name in table}
    return _struct(table | choices, McpTool, where)


def _mcp_server(name: str, value: object, path: Path) -> Any:
    where = f"{path} [mcp.{name}]"
    table = _table(value, McpServer, where)
    if isinstance(tools := table.get("tools"), dict):
        table["tools"] = {tool: _mcp_tool(terms, f"{path} [mcp.{name}.tools.{tool}]") for tool, terms in tools.items()}
    if "command" in table and isinstance(cwd := table.get("cwd", "."), str):
        table["cwd"] = str(absolute(cwd, path.parent))
    return _struct(table, McpServer, where)


def read_file(path: Path) -> dict[str, Any]:
    try:
        table = known_keys(tomllib.loads(read_text(path)), NAMES, str(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    for name in ("policy", "retention"):
        if isinstance(table.get(name), dict):
            table[name] = known_keys(table[name], _TYPES[name].__struct_fields__, f"{path} [{name}]")
    for name, terms in table["connections"].items() if isinstance(table.get("connections"), dict) else ():
        if isinstance(terms, dict):
            table["connections"][name] = known_keys(terms, DECLARABLE, f"{path} [connections.{name}]")
    if isinstance(table.get("mcp"), dict):
        table["mcp"] = {name: _mcp_server(name, value, path) for name, value in table["mcp"].items()}
    values = {name: _convert(name, value, str(path)) for name, value in table.items()}
    if "tools" in values:
        values["tools"] = tuple(str(absolute(t, path.parent)) if is_file_reference(t) else t for t in values["tools"])
    return _anchored(values, path.parent)


def _anchored(values: dict[str, Any], base: Path | None) -> dict[str, Any]:
    for name, value in values.items():
        if value and (name in _PATHS or (name == "store" and "://" not in value)):
            values[name] = str(absolute(value, base))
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


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid-{os.getuid()}"


def load(environ: Mapping[str, str] = os.environ, **flags: object) -> Settings:
    home = absolute(environ.get("DEADRECKON_HOME") or "~/.deadreckon")
    config = _find_file(home, environ)
    values = read_file(config) if config else {}
    for name in NAMES:
        variable = f"DEADRECKON_{name.upper()}"
        if name not in ("policy", "mcp") and (text := environ.get(variable)):
            values[name] = _convert(name, _parsed(name, text, variable), variable)
    for name, value in flags.items():
        if value is not None and value != ():
            values[name] = _convert(name, value, "--" + name.replace("_", "-"))
    values = _anchored(values, None)
    if token := values.get("token") or (values.get("token_file") and read_text(Path(values["token_file"]))):
        values["token"] = token.strip()
    return Settings(home=home, config=config, given=frozenset(values), **{"actor": _login_name(), **values})
