"""The standard OTEL_* variables, as far as they decide whether tasks are traced. The SDK reads the rest."""

import hashlib
import os
from collections.abc import Mapping
from importlib.util import find_spec

from deadreckon.schemas.addresses import without_login

EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}
_FILES = "_CERTIFICATE", "_CLIENT_KEY"


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module.rpartition(".")[0]) is not None
    except ModuleNotFoundError:
        return False


class Otel:
    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self.variables = {
            name: os.path.abspath(value) if name.endswith(_FILES) else value  # the exporter runs in another folder
            for name, value in sorted(environ.items())
            if name.startswith("OTEL_") and value.strip()
        }

    def _word(self, name: str) -> str:
        return self.variables.get(name, "").strip().lower()

    def _otlp(self, name: str) -> str:
        general = self.variables.get(f"OTEL_EXPORTER_OTLP_{name}", "")
        return self.variables.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", general).strip()

    @property
    def key(self) -> str:
        """The same for processes whose spans can go out together."""
        return hashlib.sha256(repr(self.variables).encode()).hexdigest()[:16]

    @property
    def protocol(self) -> str:
        return self._otlp("PROTOCOL").lower() or "http/protobuf"

    @property
    def destination(self) -> str:
        return f"{without_login(self._otlp('ENDPOINT')) or 'localhost'} by {self.protocol}"

    @property
    def captures_content(self) -> bool:
        wish = self._word("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
        return wish in ("true", "span_only", "span_and_event")

    def why_off(self) -> str | None:
        exporters = {name.strip() for name in self._word("OTEL_TRACES_EXPORTER").split(",")} - {""}
        if self._word("OTEL_SDK_DISABLED") == "true":
            return "OTEL_SDK_DISABLED is true."
        if exporters and "otlp" not in exporters:
            return f"OTEL_TRACES_EXPORTER is {', '.join(sorted(exporters))}, and only otlp sends them."
        if not exporters and not self._otlp("ENDPOINT"):
            return "no endpoint is set. Set OTEL_EXPORTER_OTLP_ENDPOINT."
        if self.protocol not in EXPORTERS:
            return f"the protocol {self.protocol} is not supported. Use {' or '.join(EXPORTERS)}."
        if not _is_installed(EXPORTERS[self.protocol]):
            return "the exporter is not installed. Get it with: pip install 'deadreckon[otel]'"
        return None
