"""An OTLP receiver over HTTP. It reads with the official message classes, and keeps every span that it took."""

from types import SimpleNamespace

from support.http_server import Server
from support.rig import eventually


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(Server):
    def __init__(self):
        super().__init__()
        self.spans, self.bodies, self.headers = [], [], []
        self.refusals, self.status, self.most_spans = 0, 200, float("inf")
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}

    def handle(self, exchange):
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

        assert exchange.path == "/v1/traces"
        spans = [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id,
                id=span.span_id,
                nanoseconds=span.end_time_unix_nano - span.start_time_unix_nano,
                parent=span.parent_span_id,
                links=[(link.trace_id, link.span_id) for link in span.links],
                attributes=(attributes := _plain(span.attributes)),
                task=attributes["deadreckon.task.id"],
                error=attributes.get("error.type"),
                resource=_plain(batch.resource.attributes),
            )
            for batch in ExportTraceServiceRequest.FromString(exchange.body).resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        ]
        status = 413 if len(spans) > self.most_spans else self.status
        if status == 200:
            self.bodies.append(exchange.body)
            self.headers.append(exchange.headers)
            self.spans += spans
        else:
            self.refusals += 1
        exchange.reply({}, status)

    def of(self, task):
        return [span for span in self.spans if span.task == task]

    def ended(self, task, exchanges=1):
        """Its spans, once they are all here."""
        eventually(lambda: sum(span.name.startswith("invoke_agent") for span in self.of(task)) >= exchanges, "a trace")
        return self.of(task)


def outline(spans, parent=None):
    """The tree as text. It fails if a span is there twice, or lacks its parent."""
    if parent is None:
        assert len({span.id for span in spans}) == len(spans) and len({span.trace for span in spans}) == 1
        lines = outline(spans, b"")
        assert len(lines) == len(spans)
        return lines
    lines = []
    for span in [span for span in spans if (span.parent or b"") == parent]:
        lines.append(span.name + (f" ! {span.error}" if span.error else ""))
        lines += [f"  {line}" for line in outline(spans, span.id)]
    return lines
