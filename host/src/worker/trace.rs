//! OpenTelemetry: one span for each attempt, which continues the task's `traceparent`.

use std::collections::HashMap;
use std::sync::OnceLock;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, Status, Tracer, TracerProvider};
use opentelemetry::{Context, Key, KeyValue};
use opentelemetry_otlp::{Protocol, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span};

use crate::task::attempt::{Attempt, End, Outcome};
use crate::task::traceparent;

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Exports over OTLP/HTTP if the standard variables ask for that. Call it outside any async runtime, and shut the result
/// down to send the last spans.
///
/// As OpenTelemetry specifies, a value that ondue does not have gets a warning and is then ignored.
pub fn start() -> anyhow::Result<Option<SdkTracerProvider>> {
    if is_disabled() || !is_export_wanted() {
        return Ok(None);
    }
    warn_of_other_protocol();
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let exporter =
        opentelemetry_otlp::SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary).build()?;
    let service = service_name();
    tracing::info!(service, "exporting traces over OTLP/HTTP");
    let resource = Resource::builder().with_service_name(service).build();
    let provider = SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
    TRACER.get_or_init(|| provider.tracer("ondue"));
    Ok(Some(provider))
}

/// An empty variable counts as not set.
fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_disabled() -> bool {
    let Some(value) = variable("OTEL_SDK_DISABLED") else { return false };
    value.to_lowercase().parse().unwrap_or_else(|_| {
        tracing::warn!("OTEL_SDK_DISABLED={value} is ignored: it must be true or false");
        false
    })
}

/// OpenTelemetry's default is to export to localhost, where most daemons have no collector. So ondue exports only if
/// the exporter or an endpoint is named.
fn is_export_wanted() -> bool {
    let exporters = variable("OTEL_TRACES_EXPORTER").unwrap_or_default().to_lowercase();
    let exporters: Vec<&str> = exporters.split(',').map(str::trim).collect();
    for other in exporters.iter().filter(|name| !["otlp", "none", ""].contains(name)) {
        tracing::warn!("{other} in OTEL_TRACES_EXPORTER is ignored: ondue has only otlp and none");
    }
    let endpoint = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT"));
    !exporters.contains(&"none") && (exporters.contains(&"otlp") || endpoint.is_some())
}

fn warn_of_other_protocol() {
    let names = ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"];
    if let Some((name, protocol)) = names.into_iter().find_map(|name| Some((name, variable(name)?)))
        && !protocol.eq_ignore_ascii_case("http/protobuf")
    {
        tracing::warn!(
            "{name}={protocol} is ignored: ondue sends traces only as http/protobuf, so they arrive only if the \
             endpoint takes that, as a collector does on port 4318 and not on 4317"
        );
    }
}

/// The SDK's own choice would let `OTEL_RESOURCE_ATTRIBUTES` override `OTEL_SERVICE_NAME`.
fn service_name() -> String {
    let attribute = || Some(EnvResourceDetector::new().detect().get(&Key::new("service.name"))?.to_string());
    variable("OTEL_SERVICE_NAME").or_else(attribute).filter(|name| !name.is_empty()).unwrap_or_else(|| "ondue".into())
}

/// Leaves the attempt with the `traceparent` for its requests and follow-ups: the span's, or without an exporter
/// the producer's.
pub(super) fn begin(attempt: &mut Attempt) -> Option<Box<Span>> {
    // An older client may have stored one that is not valid.
    attempt.traceparent = attempt.traceparent.as_deref().and_then(traceparent::usable);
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
