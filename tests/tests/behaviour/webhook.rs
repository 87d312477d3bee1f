//! What `webhook` sends. How it reads replies is in `examples.rs`, beside `order-cancel`.

use data_encoding::BASE64;
use hmac::{Hmac, KeyInit, Mac};
use ondue_tests::mock::Request;

use crate::examples::{calling, one_task_each};
use crate::prelude::*;

#[track_caller]
fn assert_signed(request: &Request, keys: &[&str]) {
    let signed = format!("{}.{}.{}", request.header("webhook-id"), request.header("webhook-timestamp"), request.text());
    let sign = |key: &&str| {
        let mac = Hmac::<sha2::Sha256>::new_from_slice(key.as_bytes()).unwrap().chain_update(&signed);
        format!("v1,{}", BASE64.encode(&mac.finalize().into_bytes()))
    };
    assert_eq!(request.header("webhook-signature"), keys.iter().map(sign).collect::<Vec<_>>().join(" "));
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
fn the_param_is_posted_signed_and_with_one_key_for_all_attempts() {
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
        assert_signed(&request, &["the shop's key"]);
    }
}

#[test]
fn one_executor_serves_many_tenants_and_retries_only_what_may_pass() {
    let (mock, closed) = (Mock::default(), ondue_tests::process::free_port());
    let (world, _daemon) = webhook_to(&mock, "[secrets]\nsigning_key = { dir = \"../keys\" }");
    let to = |path: &str| task("webhook", json!({ "url": mock.url(path), "key": "acme", "body": { "a": 1 } }));
    world.run(to("/status/204"), State::Done);
    assert_eq!(mock.bodies(), [r#"{"a":1}"#]);
    assert_signed(&mock.requests()[0], &["acme's key"]);
    let keyless = world.run(task("webhook", json!({ "url": mock.url("/"), "body": 1 })), State::Dead);
    assert_has!(error(&keyless), "signing_key is a directory");
    assert_eq!(mock.requests().len(), 1);

    assert_eq!(error(&world.run(to("/status/410"), State::Dead)), "HTTP 410 Gone ok");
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
fn the_method_and_headers_are_sent_as_the_manifest_has_them() {
    let (world, mock) = (World::default(), Mock::default());
    world.write("token", "t0ken\n");
    let headers = r#"
        method = "put"
        [config.headers]
        X-Api-Key = { secret = "token" }
        X-Version = "1.10"
        X-Text = '${token} {token} {"secret": "token"}'
        X-Shop = "商城"
        "007" = "true"
        User-Agent = "shop"
        content-type = "application/merge-patch+json"
        [secrets]
        token = { file = "../token" }
    "#;
    let (_daemon, ids) = one_task_each(&world, "webhook", [calling(&mock, "/", headers)]);
    world.wait_for(&ids[0], State::Done);
    let request = &mock.requests()[0];
    assert_eq!((request.method.as_str(), request.text().as_str()), ("PUT", r#"{"order":123}"#));
    for (name, value) in [
        ("x-api-key", "t0ken"),
        ("x-version", "1.10"),
        ("x-text", r#"${token} {token} {"secret": "token"}"#),
        ("x-shop", "商城"),
        ("007", "true"),
        ("user-agent", "shop"),
        ("content-type", "application/merge-patch+json"),
    ] {
        assert_eq!(request.headers.get_all(name).iter().collect::<Vec<_>>(), [value], "{name}");
    }
}

#[test]
fn every_method_but_get_carries_the_param() {
    let (world, mock) = (World::default(), Mock::default());
    let methods = ["POST", "PUT", "PATCH", "DELETE", "GET"];
    let manifests = methods.map(|method| calling(&mock, &format!("/{method}"), &format!("method = \"{method}\"")));
    let _running = one_task_each(&world, "webhook", manifests);
    assert_eq!((world.drain().done, mock.requests().len()), (5, 5));
    for request in mock.requests() {
        assert_eq!(request.path, format!("/{}", request.method));
        let expected = if request.method == "GET" { ("", "") } else { ("application/json", r#"{"order":123}"#) };
        assert_eq!((request.header("content-type"), request.text().as_str()), expected);
    }
}

#[test]
fn the_most_headers_that_config_may_have_can_be_sent() {
    let (world, mock) = (World::default(), Mock::default());
    let headers: String = (0..64).map(|index| format!("headers.x-{index:02} = \"{}\"\n", "v".repeat(252))).collect();
    let (_daemon, ids) = one_task_each(&world, "webhook", [calling(&mock, "/", &headers)]);
    world.wait_for(&ids[0], State::Done);
    assert_eq!(mock.requests()[0].header("x-63").len(), 252);
}

#[test]
fn each_of_several_keys_signs() {
    let (world, mock) = (World::default(), Mock::default());
    let [new, old] = ["new key", "old key"].map(|key| format!("whsec_{}", BASE64.encode(key.as_bytes())));
    world.write("spaced", format!("{new} {old}"));
    world.write("keys/acme", format!("{new}\r\n\r\n{old}\r\n"));
    world.plugin("tenants", "webhook", &format!("{}[secrets]\nsigning_key = {{ dir = \"../keys\" }}", mock.grant()));
    world.add(task("tenants", json!({ "url": mock.url("/"), "key": "acme", "body": 1 })));
    let manifest = calling(&mock, "/", "[secrets]\nsigning_key = { file = \"../spaced\" }");
    let _running = one_task_each(&world, "webhook", [manifest]);
    assert_eq!((world.drain().done, mock.requests().len()), (2, 2));
    mock.requests().iter().for_each(|request| assert_signed(request, &["new key", "old key"]));
}

#[test]
fn a_value_that_is_not_understood_is_named_and_nothing_is_sent() {
    let (world, mock) = (World::default(), Mock::default());
    world.write("token", "hunter2");
    world.write("lines", "hunter2\nhunter2x");
    world.write("empty", "whsec_");
    world.write("half", "whsec_AAAA whsec_hunter!");
    world.write("keys/acme", "whsec_AAAA");
    let with_url = |config: &str| calling(&mock, "/", config);
    let without_url = |config: &str| format!("{}[config]\n{config}", mock.grant());
    let token = |source: &str| format!("headers.X-Key = {{ secret = \"token\" }}\n[secrets]\ntoken = {{ {source} }}");
    let key = |source: &str| with_url(&format!("[secrets]\nsigning_key = {{ {source} }}"));
    let cases = [
        (with_url("method = \"CONNECT\""), "not POST, PUT"),
        (with_url("method = \"GET\"\nbody = \"param\""), "a GET has no body"),
        (with_url("body = \"mesage\""), "\"mesage\""),
        (with_url("final_statuses = 404"), "final_statuses must be a list"),
        (with_url("final_statuses = [\"4xx\"]"), "final_statuses must be a list"),
        (with_url("final_statuses = [200]"), "final_statuses has 200"),
        (with_url("headers = [\"X-Key: hunter2\"]"), "headers must be a table"),
        (with_url("headers.\"X-Key: hunter2\" = \"\""), "starts with \"X-Key\""),
        (with_url("headers.X-Version = 1.10"), "X-Version must be text"),
        (with_url("headers.X-Key = [\"hunter2\", \"b\"]"), "X-Key must be text"),
        (with_url("headers.X-Key = { env = \"TOKEN\" }"), "X-Key must be text"),
        (with_url("headers.X-Key = \"hunter2\\r\\nX-Other: b\""), "X-Key has a line break"),
        (with_url("headers.X-Key = { secret = \"hunter2\" }"), "not under [secrets]"),
        (with_url("headers = { X-Key = \"a\", x-key = \"b\" }"), "twice"),
        (with_url("[config.headers]\nmethod = \"PUT\""), "move it above"),
        (with_url(&token("env = \"TZ\"").replace("\"token\"", "\"tokn\"")), "X-Key names a secret that is not under"),
        (with_url("headers.X-Key = \"token\"\n[secrets]\ntoken = { env = \"TZ\" }"), "does not read \"token\""),
        (with_url("headers.Host = \"shop\""), "Host is set by ondue"),
        (with_url("headers.Idempotency-Key = \"same\""), "Idempotency-Key is set by ondue"),
        (with_url(&format!("headers.X-Key = \"{}\"", "v".repeat(40_000))), "40005 bytes"),
        (with_url(&token("file = \"../lines\"")), "the secret token or its prefix has a line break"),
        (with_url(&token("dir = \"../keys\"")), "the secret token is a directory"),
        (key("file = \"../lines\""), "must hold keys"),
        (key("file = \"../empty\""), "must hold keys"),
        (key("file = \"../half\""), "must hold keys"),
        (key("dir = \"../keys\""), "signing_key is a directory"),
        (without_url(&token("file = \"../token\"")), "never sent to a task's own URL"),
        (without_url("body = \"message\""), "url is not set"),
        (without_url("url = \"ftp://127.0.0.1/\""), "url must be a whole http"),
        (without_url("url = \"/hooks\""), "url must be a whole http"),
        (with_url("").replace("url = \"http://", "url = \"http://me:hunter2@"), "without a user or password"),
    ];
    let (daemon, ids) = one_task_each(&world, "webhook", cases.iter().map(|(manifest, _)| manifest.clone()));
    for (id, (_, reason)) in ids.iter().zip(&cases) {
        let task = world.show(id);
        assert_has!(world.wait_for_plugin(&daemon, &task.executor, |_| true).error.expect(reason), *reason);
        assert_eq!((task.attempts, task.waiting), (0, Some(Waiting::NoPlugin)));
    }
    assert_eq!((world.stats().counts.dead, mock.requests().len()), (0, 0));
    assert!(!daemon.log().contains("hunter"), "{}", daemon.log());
}
