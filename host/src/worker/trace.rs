//! OpenTelemetry: one span for each attempt, which continues the task's `traceparent`.

use std::collections::HashMap;
use std::sync::OnceLock;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, Status, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span};

use crate::task::attempt::{Attempt, End, Outcome};

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Exports over OTLP/HTTP if the standard variables name an endpoint. Call it outside any async runtime, and shut the
/// result down to send the last spans.
pub fn start() -> anyhow::Result<Option<SdkTracerProvider>> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if !is_set("OTEL_EXPORTER_OTLP_ENDPOINT") && !is_set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") {
        return Ok(None);
    }
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build()?;
    let resource =
        if is_set("OTEL_SERVICE_NAME") { Resource::builder() } else { Resource::builder().with_service_name("ondue") };
    let provider = SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build();
    TRACER.get_or_init(|| provider.tracer("ondue"));
    Ok(Some(provider))
}

/// Leaves the attempt with the `traceparent` for its requests and follow-ups: the span's, or without an exporter
/// the producer's.
pub(super) fn begin(attempt: &mut Attempt) -> Option<Box<Span>> {
    let tracer = TRACER.get()?;
    let carrier: HashMap<String, String> =
        attempt.traceparent.take().map(|value| ("traceparent".into(), value)).into_iter().collect();
    let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
    let attributes = [
        KeyValue::new("messaging.system", "ondue"),
        KeyValue::new("messaging.destination.name", attempt.queue.clone()),
        KeyValue::new("messaging.message.id", attempt.id.clone()),
        KeyValue::new("ondue.executor", attempt.executor.clone()),
        KeyValue::new("ondue.attempt", i64::from(attempt.number)),
    ];
    let span = tracer
        .span_builder(format!("process {}", attempt.executor))
        .with_kind(SpanKind::Consumer)
        .with_attributes(attributes);
    let span = span.start_with_context(tracer, &parent);
    let context = span.span_context();
    attempt.traceparent =
        Some(format!("00-{}-{}-{:02x}", context.trace_id(), context.span_id(), context.trace_flags().to_u8()));
    Some(span.into())
}

pub(super) fn end(span: Option<Box<Span>>, end: &End) {
    let Some(mut span) = span else { return };
    span.set_attribute(KeyValue::new("ondue.outcome", super::metrics::outcome_name(end)));
    match end {
        End::Returned(Outcome::Retry { reason, .. } | Outcome::Fail(reason)) | End::Trapped(reason) => {
            span.set_status(Status::error(reason.clone()));
        }
        End::TimedOut(_) => span.set_status(Status::error("timed out")),
        _ => {}
    }
    span.end();
}
