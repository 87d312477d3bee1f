//! OpenTelemetry's variables, and the `traceparent` on its way in and out.

use ondue_tests::api::{Api, TOKEN};

use crate::prelude::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

struct Traced {
    /// The bodies that the collector got.
    exports: Vec<String>,
    log: String,
    /// The `traceparent` of the guest's request.
    sent: String,
}

/// Runs one task under a daemon that has a collector's endpoint and these variables, and stops the daemon.
fn run_with(variables: &[(&str, &str)]) -> Traced {
    let (world, collector, service) = (World::default(), Mock::default(), Mock::default());
    world.plugin("probe", "probe", &service.grant());
    let mut command = world.command(&["run"]);
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url("")).env("NO_PROXY", "*").envs(variables.iter().copied());
    let mut daemon = world.daemon_from(&mut command);
    world.run(probe(json!([["http", "GET", service.url("/")]])).traceparent(valid()), State::Done);
    daemon.stop();
    Traced { exports: collector.bodies(), log: daemon.log(), sent: service.requests()[0].header("traceparent").into() }
}

fn valid() -> String {
    format!("00-{TRACE}-{PARENT}-01")
}

#[test]
fn a_disabled_sdk_or_exporter_sends_no_span_and_still_passes_the_trace_on() {
    for variable in [("OTEL_SDK_DISABLED", "TRUE"), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_TRACES_EXPORTER", "None")]
    {
        let Traced { exports, sent, .. } = run_with(&[variable]);
        assert_eq!((exports.len(), sent), (0, valid()), "{variable:?}");
    }
}

#[test]
fn the_service_name_comes_from_its_own_variable_and_then_from_the_resource_attributes() {
    for (name, attributes, expected) in [
        ("", "team=shop", "ondue"),
        ("", "team=shop,service.name=jobs", "jobs"),
        ("own", "service.name=jobs,team=shop", "own"),
    ] {
        let Traced { exports, .. } = run_with(&[("OTEL_SERVICE_NAME", name), ("OTEL_RESOURCE_ATTRIBUTES", attributes)]);
        // In OTLP's protobuf, an attribute's key is followed by its value, in two wrappers that each give a length.
        let attribute = |key: &str, value: &str| {
            format!("{key}\x12{}\n{}{value}", char::from(value.len() as u8 + 2), char::from(value.len() as u8))
        };
        assert_has!(exports[0], attribute("service.name", expected), attribute("team", "shop"));
    }
}

#[test]
fn a_value_that_ondue_does_not_have_is_named_in_the_log_and_ignored() {
    let (general, for_traces) = ("OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL");
    let cases: [(&[_], &[&str]); 4] = [
        (&[(general, "grpc")], &["OTEL_EXPORTER_OTLP_PROTOCOL=grpc is ignored"]),
        (&[(general, "http/protobuf"), (for_traces, "http/json")], &["TRACES_PROTOCOL=http/json is ignored"]),
        (&[(general, "grpc"), (for_traces, "http/protobuf"), ("OTEL_SDK_DISABLED", "false")], &[]),
        (
            &[("OTEL_TRACES_EXPORTER", "zipkin, otlp"), ("OTEL_SDK_DISABLED", "1")],
            &["zipkin in OTEL_TRACES_EXPORTER is ignored", "OTEL_SDK_DISABLED=1 is ignored"],
        ),
    ];
    for (variables, warnings) in cases {
        let Traced { exports, log, .. } = run_with(variables);
        assert_has!(exports[0], "process probe");
        assert_eq!(log.matches("is ignored").count(), warnings.len(), "{log}");
        warnings.iter().for_each(|warning| assert_has!(log, *warning));
    }
}

#[test]
fn only_a_valid_traceparent_reaches_a_guests_requests_whichever_way_it_came() {
    let (world, service) = (World::default(), Mock::default());
    world.plugin("probe", "probe", &format!("allow_schedule = [\"probe\"]\n{}", service.grant()));
    let api = Api::start(&world, &mut world.command(&["run"]));
    let zeros = |text: &str| "0".repeat(text.len());
    // The text, whether it is refused where a caller gives it on purpose, and what is passed on.
    let cases = [
        (valid(), false, Some(valid())),
        (format!("cc-{TRACE}-{PARENT}-09-what-the-future-holds"), false, Some(valid())),
        (format!("00-{}-{PARENT}-01", zeros(TRACE)), false, None),
        (format!("00-{TRACE}-{}-01", zeros(PARENT)), false, None),
        (format!("ff-{TRACE}-{PARENT}-01"), false, None),
        (valid().to_uppercase(), true, None),
        (valid() + "-more", true, None),
    ];
    let mut expected = Vec::new();
    for (case, (text, is_refused, passed_on)) in cases.iter().enumerate() {
        // A request from the task, and one from its follow-up.
        let mut steps = |way: &str, is_added: bool| {
            let name = format!("{way} {case}");
            expected.extend(vec![(name.clone(), passed_on.clone()); if is_added { 2 } else { 0 }]);
            let request = json!(["http", "POST", service.url("/"), name]);
            json!([request, ["schedule", "probe", [request]]])
        };
        let member = json!({ "triggerExecutor": "probe", "param": steps("member", true), "traceparent": text });
        world.zadd(1, member.to_string());
        let request = api.client.post(api.url("/v1/tasks")).bearer_auth(TOKEN).header("traceparent", text);
        let body = json!({ "executor": "probe", "param": steps("header", true) });
        assert_eq!(request.json(&body).send().unwrap().status(), 201);

        let body = json!({ "executor": "probe", "param": steps("field", !is_refused), "traceparent": text });
        api.call("POST", "/v1/tasks", &body.to_string(), if *is_refused { 400 } else { 201 });
        let param = steps("flag", !is_refused).to_string();
        let output = world.ondue(&["add", "probe", &param, "--traceparent", text]).exits(i32::from(*is_refused));
        assert_eq!(output.stderr.contains("traceparent"), passed_on.is_none(), "{output:?}");
        // Set directly, the field is stored as it is, as an older client stores it.
        let mut task = probe(steps("client", !is_refused));
        task.traceparent = Some(text.clone());
        assert_eq!(block_on(world.queue.add(task)).is_err(), *is_refused);
    }
    world.drain();
    let traceparent = |request: &ondue_tests::mock::Request| {
        request.headers.get("traceparent").map(|value| value.to_str().unwrap().to_owned())
    };
    let mut sent: Vec<_> = service.requests().iter().map(|request| (request.text(), traceparent(request))).collect();
    sent.sort();
    expected.sort();
    assert_eq!(sent, expected);
}
