"""Hands spans to the official exporter. Only this module imports the SDK, and it sets up nothing global."""

from collections.abc import Sequence
from importlib import import_module, metadata

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from deadreckon.config.otel import EXPORTERS, Otel
from deadreckon.projections.views.span_attributes import REASON
from deadreckon.projections.views.spans import Span


def _context(trace: bytes, span: bytes) -> SpanContext:
    return SpanContext(int.from_bytes(trace), int.from_bytes(span), False, TraceFlags(TraceFlags.SAMPLED))


class Sender:
    def __init__(self, otel: Otel, timeout: float | None = None) -> None:
        self._exporter: SpanExporter = import_module(EXPORTERS[otel.protocol]).OTLPSpanExporter(timeout=timeout)
        self._with_content, self._limits = otel.captures_content, SpanLimits()
        self._scope = InstrumentationScope("deadreckon", metadata.version("deadreckon"))
        self._resource = Resource.create()
        if str(self._resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({SERVICE_NAME: "deadreckon"}))
        self._sampler = TracerProvider(resource=self._resource, shutdown_on_exit=False).sampler

    def send(self, spans: Sequence[Span]) -> bool:
        """Whether the collector took them. It blocks, for up to the exporter's timeout."""
        sampled = [self._readable(span) for span in spans if self._is_sampled(span)]
        return not sampled or self._exporter.export(sampled) is SpanExportResult.SUCCESS

    def is_heard(self) -> bool:
        return self._exporter.export([]) is SpanExportResult.SUCCESS

    def _is_sampled(self, span: Span) -> bool:
        """Each is asked as a root. The standard samplers go by the trace's id, so a trace is kept or dropped whole."""
        result = self._sampler.should_sample(Context(), int.from_bytes(span.trace), span.name)
        return result.decision is Decision.RECORD_AND_SAMPLE

    def _readable(self, span: Span) -> ReadableSpan:
        attributes = span.attributes | span.content if self._with_content else span.attributes
        limits = self._limits
        return ReadableSpan(
            span.name,
            _context(span.trace, span.id),
            _context(span.trace, span.parent) if span.parent else None,
            self._resource,
            BoundedAttributes(limits.max_span_attributes, attributes, max_value_len=limits.max_span_attribute_length),
            links=[Link(_context(*span.link))] if span.link else (),
            kind=SpanKind.CLIENT if span.is_request else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, str(attributes.get(REASON, span.error))) if span.error else Status(),
            start_time=max(0, round(span.start * 1e6) * 1000),
            end_time=max(0, round(span.end * 1e6) * 1000),
            instrumentation_scope=self._scope,
        )
