//! The ready-made plugins, deployed as a user would.

use data_encoding::BASE64;
use hmac::{Hmac, KeyInit, Mac};
use ondue_tests::mock::Request;

use crate::prelude::*;

#[track_caller]
fn assert_signed(request: &Request, key: &[u8]) {
    let signed = format!("{}.{}.{}", request.header("webhook-id"), request.header("webhook-timestamp"), request.text());
    let mac = Hmac::<sha2::Sha256>::new_from_slice(key).unwrap().chain_update(signed).finalize().into_bytes();
    assert_eq!(request.header("webhook-signature"), format!("v1,{}", BASE64.encode(&mac)));
    assert!(request.header("webhook-timestamp").parse::<u64>().unwrap().abs_diff(now_ms() / 1000) < 120);
}

fn webhook_to(mock: &Mock, manifest: &str) -> (World, ondue_tests::Daemon) {
    let world = World::default();
    world.write("key", format!("whsec_{}\n", BASE64.encode(b"the shop's key")));
    world.write("keys/acme", format!("whsec_{}", BASE64.encode(b"acme's key")));
    world.plugin("webhook", "webhook", &format!("{}attempts = 2\nbackoff = \"10ms\"\n{manifest}", mock.grant()));
    let daemon = world.daemon(&[]);
    (world, daemon)
}

#[test]
fn webhook_posts_the_param_signed_and_with_one_key_for_all_attempts() {
    let mock = Mock::default();
    let manifest =
        format!("[config]\nurl = \"{}\"\n[secrets]\nsigning_key = {{ file = \"../key\" }}", mock.url("/status/503"));
    let (world, _daemon) = webhook_to(&mock, &manifest);
    let param = r#"{"order": 1893456789012345679}"#;
    let task = world.wait_for(world.ondue(&["add", "webhook", param]).stdout.trim(), State::Dead);
    assert_has!(error(&task), "HTTP 503");
    assert_eq!(mock.bodies(), [param; 2]);
    for request in mock.requests() {
        assert_eq!(Some(request.header("idempotency-key")), task.idempotency_key.as_deref());
        assert_eq!((request.method.as_str(), request.header("content-type")), ("POST", "application/json"));
        assert_signed(&request, b"the shop's key");
    }
}

#[test]
fn webhook_serves_many_tenants_and_retries_only_what_may_pass() {
    let (mock, closed) = (Mock::default(), ondue_tests::process::free_port());
    let (world, _daemon) = webhook_to(&mock, "[secrets]\nsigning_key = { dir = \"../keys\" }");
    let to = |path: &str| task("webhook", json!({ "url": mock.url(path), "key": "acme", "body": { "a": 1 } }));
    world.run(to("/status/204"), State::Done);
    assert_eq!(mock.bodies(), [r#"{"a":1}"#]);
    assert_signed(&mock.requests()[0], b"acme's key");
    let keyless = world.run(task("webhook", json!({ "url": mock.url("/"), "body": 1 })), State::Dead);
    assert_has!(error(&keyless), "signing_key is a directory");
    assert_eq!(mock.requests().len(), 1);

    for (status, attempts) in [(408, 2), (429, 2), (500, 2), (301, 1), (400, 1), (404, 1)] {
        assert_eq!(world.run(to(&format!("/status/{status}")), State::Dead).attempts, attempts, "{status}");
    }
    let throttled = world.wait_until(&world.add(to("/status/429?retry-after=120")), |task| task.error.is_some());
    assert_eq!(throttled.due_ms - throttled.failures[0].at_ms, 120_001);
    assert_has!(error(&world.run(task("webhook", json!({ "order": 1 })), State::Dead)), "{url, key, body}");

    let unreachable = format!("http://127.0.0.1:{closed}");
    let manifest = format!(
        "component = \"webhook.wasm\"\nattempts = 2\nbackoff = \"1ms\"\nallow_http = [\"{unreachable}\"]\n[config]\nurl = \"{unreachable}\""
    );
    world.write("plugins/down.toml", manifest);
    let refused = world.run(task("down", json!(1)), State::Dead);
    assert_eq!(refused.attempts, 2);
    assert_has!(error(&refused), "Connection refused");
}

#[test]
fn order_cancel_makes_one_conditional_request() {
    let (world, mock) = (World::default(), Mock::default());
    for (executor, path) in [("unpaid", ""), ("paid", "/status/409")] {
        world.plugin(executor, "order-cancel", &format!("{}[config]\nurl = \"{}\"", mock.grant(), mock.url(path)));
    }
    let _daemon = world.daemon(&[]);
    let cancel = |executor| result(&world.run(task(executor, json!({ "order": 123 })), State::Done));
    assert_eq!([cancel("unpaid"), cancel("paid")], [json!({ "cancelled": true }), json!({ "cancelled": false })]);
    assert_eq!(
        (mock.requests()[0].path.as_str(), mock.bodies()),
        ("/orders/123/cancel", vec![r#"{"if_status":"unpaid"}"#.to_owned(); 2])
    );
}

#[test]
fn promotion_schedules_its_own_end_and_forward_hands_over_the_task() {
    let world = World::default();
    for name in ["promotion", "forward"] {
        world.plugin(
            name,
            name,
            &std::fs::read_to_string(ondue_tests::root().join(format!("examples/rust/{name}/{name}.toml"))).unwrap(),
        );
    }
    let _daemon = world.daemon(&[]);
    let ends_at_ms = now_ms() + 2000;
    world.run(task("promotion", json!({ "promotion": "spring", "ends_at_ms": ends_at_ms })), State::Done);
    assert_eq!(world.wait_for("promotion:spring:end", State::Done).due_ms, ends_at_ms);
    assert_eq!(
        world.stream("promotions").iter().map(|fields| &fields["event"]).collect::<Vec<_>>(),
        ["started", "ended"]
    );

    world.run(task("forward", json!({ "a": 1 })).id("t"), State::Done);
    assert_eq!(json!(world.stream("tasks")), json!([{ "id": "t", "executor": "forward", "param": r#"{"a":1}"# }]));
}
