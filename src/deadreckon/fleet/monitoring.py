"""`/healthz` and `/metrics` of a process that hosts services."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import request_response
from starlette.types import ASGIApp

from deadreckon.bus.service import Metric, Service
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


def app(hosted: Hosted) -> ASGIApp:
    async def respond(request: Request) -> Response:
        if request.scope["path"] == "/healthz":
            ailments = [f"{name}: {ail}\n" for name, (context, _) in hosted.items() if (ail := context.ailment())]
            return PlainTextResponse("".join(ailments) or "ok\n", 503 if ailments else 200)
        if request.scope["path"] != "/metrics":
            return PlainTextResponse("there are /healthz and /metrics\n", 404)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Measured(await _measure(hosted)))
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": content_type})

    return request_response(respond)
