"""`/healthz` and `/metrics` of a process that hosts services."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from deadreckon.bus.service import Metric, Service
from deadreckon.cli.http import Request, Response
from deadreckon.runtime.context import Context

Hosted = Mapping[str, tuple[Context, Service]]


class _Measured(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Family]:
        for metric in self._metrics:
            kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
            family = kind(f"deadreckon_{metric.name}", metric.help, labels=[metric.label] if metric.label else [])
            samples = metric.samples if isinstance(metric.samples, Mapping) else {"": metric.samples}
            for label, value in samples.items():
                family.add_metric([label] if metric.label else [], value)
            yield family


async def _measure(hosted: Hosted) -> list[Metric]:
    endpoints = [endpoint for _, service in hosted.values() for endpoint in service.endpoints]
    healthy = {name: float(context.ailment() is None) for name, (context, _) in hosted.items()}
    metrics = [
        Metric("healthy", "gauge", "Whether the service can reach the log", healthy, "service"),
        Metric("requests", "counter", "Requests served", {e.name: e.requests for e in endpoints}, "endpoint"),
        Metric("request_errors", "counter", "Those that failed", {e.name: e.errors for e in endpoints}, "endpoint"),
        Metric("request_seconds", "counter", "The time they took", {e.name: e.seconds for e in endpoints}, "endpoint"),
    ]
    for _, service in hosted.values():
        metrics += await service.measure()
    return metrics


async def respond(hosted: Hosted, request: Request) -> Response:
    if request.path == "/healthz":
        ailments = [f"{name}: {ailment}\n" for name, (context, _) in hosted.items() if (ailment := context.ailment())]
        return Response(503, "".join(ailments).encode()) if ailments else Response(200, b"ok\n")
    if request.path != "/metrics":
        return Response(404, b"there are /healthz and /metrics\n")
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Measured(await _measure(hosted)))
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(200, encode(registry), content_type)
