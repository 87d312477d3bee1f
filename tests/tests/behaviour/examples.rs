//! The ready-made plugins, deployed as a user would. What only `webhook` does is in its own file.

use crate::prelude::*;

#[test]
fn order_cancel_makes_one_conditional_request() {
    let (world, mock) = (World::default(), Mock::default());
    for (executor, path) in [("unpaid", ""), ("paid", "/status/412")] {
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
fn order_cancel_does_not_take_a_request_that_is_still_running_for_a_payment() {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("cancel", "order-cancel", &calling(&mock, "/first/409", ""));
    let _daemon = world.daemon(&[]);
    let task = world.run(task("cancel", json!({ "order": 123 })), State::Done);
    assert_eq!((result(&task), task.attempts), (json!({ "cancelled": true }), 2));
}

/// The two plugins that call a service, and that must read its replies alike.
const CALLERS: [&str; 2] = ["webhook", "order-cancel"];

/// A manifest with two attempts, for a plugin that calls this path. `more` goes on from within `[config]`.
pub fn calling(mock: &Mock, path: &str, more: &str) -> String {
    format!("{}attempts = 2\nbackoff = \"10ms\"\n[config]\nurl = \"{}\"\n{more}", mock.grant(), mock.url(path))
}

/// Serves each manifest with this component, and adds one task for each. Returns the tasks' ids.
pub fn one_task_each(
    world: &World,
    component: &str,
    manifests: impl IntoIterator<Item = String>,
) -> (ondue_tests::Daemon, Vec<String>) {
    world.plugin(component, component, "");
    let add = |(index, manifest)| {
        world.write(&format!("plugins/case{index}.toml"), format!("component = \"{component}.wasm\"\n{manifest}"));
        world.add(task(&format!("case{index}"), json!({ "order": 123 })))
    };
    let ids = manifests.into_iter().enumerate().map(add).collect();
    (world.daemon(&[]), ids)
}

#[test]
fn a_status_decides_whatever_becomes_of_the_body() {
    let done = ["/cut-short/200", "/stalled/200", "/drip", "/bytes/17825792"].map(|path| (path, State::Done));
    let cases = [&done[..], &[("/cut-short/410", State::Dead), ("/stalled/410", State::Dead)]].concat();
    for caller in CALLERS {
        let (world, mock) = (World::default(), Mock::default());
        let (_daemon, ids) = one_task_each(&world, caller, cases.iter().map(|(path, _)| calling(&mock, path, "")));
        for (id, (path, state)) in ids.iter().zip(&cases) {
            assert_eq!(world.wait_for(id, *state).attempts, 1, "{caller} {path}");
        }
        assert_eq!(mock.requests().len(), cases.len());
        mock.wait_for_open(0);
    }
}

#[test]
fn only_final_statuses_end_a_task_at_once_and_config_can_list_them() {
    let retried = [301, 401, 403, 404, 405, 408, 409, 425, 429, 500].map(|status| (status, "", 2));
    let ended = [400, 410, 413, 422].map(|status| (status, "", 1));
    let own = "final_statuses = [404, 501]";
    let listed = [(404, own, 1), (501, own, 1), (400, own, 2), (410, "final_statuses = []", 2)];
    let cases = [&retried[..], &ended, &listed].concat();
    for caller in CALLERS {
        let (world, mock) = (World::default(), Mock::default());
        let manifests = cases.iter().map(|(status, config, _)| calling(&mock, &format!("/status/{status}"), config));
        let (_daemon, ids) = one_task_each(&world, caller, manifests);
        for (id, (status, config, attempts)) in ids.iter().zip(&cases) {
            let task = world.wait_for(id, State::Dead);
            assert_eq!(task.attempts, *attempts, "{caller} {status} {config}");
            assert_has!(error(&task), format!("HTTP {status}"));
        }
    }
}

#[test]
fn retry_after_is_obeyed_in_each_form_and_within_bounds() {
    const DAY: u64 = 86_400_000;
    const BACKOFF: std::ops::RangeInclusive<u64> = 600_000..=750_001;
    let exactly = |wait: u64| wait..=wait + 1;
    let cases = [
        ("120", exactly(120_000)),
        ("120.0", exactly(120_000)),
        ("120.5", exactly(120_500)),
        ("120,%20120", exactly(120_000)),
        ("99999999999999999999999", exactly(DAY)),
        ("Fri,%2031%20Dec%202100%2023:59:59%20GMT", exactly(DAY)),
        ("Thu,%2001%20Jan%202015%2000:00:00%20GMT", BACKOFF),
        ("0", BACKOFF),
        ("-5", BACKOFF),
        ("NaN", BACKOFF),
    ];
    for caller in CALLERS {
        let (world, mock) = (World::default(), Mock::default());
        let manifest = |value| calling(&mock, &format!("/busy/{value}"), "").replace("10ms", "10m");
        let (_daemon, ids) = one_task_each(&world, caller, cases.iter().map(|(value, _)| manifest(value)));
        for (id, (value, expected)) in ids.iter().zip(&cases) {
            let task = world.wait_until(id, |task| task.error.is_some());
            let wait = task.due_ms - task.failures[0].at_ms;
            assert!(expected.contains(&wait), "{caller} waits {wait} ms for {value}");
        }
    }
}

#[test]
fn a_token_is_sent_and_stays_out_of_logs_and_errors_even_if_the_reply_quotes_it() {
    let header = "headers = { Authorization = { secret = \"token\", prefix = \"Bearer \" } }";
    for (caller, config) in CALLERS.into_iter().zip([header, ""]) {
        let (world, mock) = (World::default(), Mock::default());
        // Longer than the part of a reply that an error quotes, so that masking the whole value would miss it.
        let token = "hunter2".repeat(60);
        world.write("token", &token);
        let manifest = calling(&mock, "/quote/401", &format!("{config}\n[secrets]\ntoken = {{ file = \"../token\" }}"));
        let (daemon, ids) = one_task_each(&world, caller, [manifest]);
        assert_eq!(error(&world.wait_for(&ids[0], State::Dead)), "HTTP 401 Unauthorized");
        assert_eq!(mock.requests()[0].header("authorization"), format!("Bearer {token}"));
        let everything = daemon.log() + &world.ondue(&["show", &ids[0], "--json"]).exits(0).stdout;
        assert!(!everything.contains("hunter"), "{everything}");
    }
}

#[test]
fn a_value_that_the_plugin_cannot_use_is_refused_at_load_and_costs_no_attempt() {
    let mock = Mock::default();
    let url = format!("url = \"{}\"", mock.url("/"));
    let cases = [
        ("webhook", format!("{url}\nmethod = \"SEND\""), &*url, "config method is"),
        ("order-cancel", String::new(), &url, "url is not set"),
        ("order-cancel", format!("{url}\nfinal_statuses = [412]"), &url, "means that the order was paid"),
        ("forward", "stream = \"s\"\nbody = \"all\"".into(), "stream = \"s\"", "config body is"),
        ("forward", String::new(), "stream = \"s\"", "stream is not set"),
    ];
    for (component, wrong, right, reason) in cases {
        let world = World::default();
        let manifest =
            |config: &str| format!("{}attempts = 1\nallow_publish = [\"s\"]\n[config]\n{config}", mock.grant());
        world.plugin("plugin", component, &manifest(&wrong));
        assert_has!(world.ondue(&["check", "plugin"]).exits(1).stderr, "plugin.toml", reason);
        assert_has!(world.ondue(&["doctor"]).exits(1).stdout, reason);
        let (daemon, order) = (world.daemon(&[]), || task("plugin", json!({ "order": 123 })));
        let id = world.add(order());
        assert_eq!(world.show(&id).waiting, Some(Waiting::NoPlugin));
        world.write("plugins/plugin.toml", manifest(right));
        world.wait_for(&id, State::Done);

        // The last good manifest goes on serving.
        world.write("plugins/plugin.toml", manifest(&wrong));
        assert_has!(world.wait_for_plugin(&daemon, "plugin", |plugin| plugin.error.is_some()).error.unwrap(), reason);
        world.run(order(), State::Done);
    }
}

#[test]
fn the_ready_made_plugins_load_without_manifests_as_they_are_shipped() {
    let world = World::default();
    ["webhook", "order-cancel", "forward", "promotion"].into_iter().for_each(|name| world.plugin(name, name, ""));
    let _ready = ondue_tests::api::Api::start(&world, &mut world.command(&["run"]));
    world.ondue(&["doctor"]).exits(0);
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

#[test]
fn a_key_that_the_plugin_does_not_read_stops_the_manifest_from_loading_and_costs_no_attempt() {
    let mock = Mock::default();
    let (caller, publisher) =
        (calling(&mock, "/", ""), "allow_publish = [\"s\"]\n[config]\nstream = \"s\"\n".to_owned());
    for (component, right, extra, reason) in [
        ("webhook", &caller, "header = { X-Key = \"a\" }", "\"header\" under [config]"),
        ("webhook", &caller, "[secrets]\nsigning_keys = { env = \"TZ\" }", "\"signing_keys\" under [secrets]"),
        ("order-cancel", &caller, "headers = {}", "\"headers\" under [config]"),
        ("forward", &publisher, "bodi = \"message\"", "\"bodi\" under [config]"),
    ] {
        let world = World::default();
        world.plugin("plugin", component, &format!("{right}{extra}"));
        assert_has!(world.ondue(&["check", "plugin"]).exits(1).stderr, reason, "it reads: ");
        let daemon = world.daemon(&[]);
        daemon.wait_for_log("does not read");
        let id = world.add(task("plugin", json!({ "order": 123 })));
        assert_eq!(world.show(&id).waiting, Some(Waiting::NoPlugin));
        world.write("plugins/plugin.toml", right);
        assert_eq!(world.wait_for(&id, State::Done).attempts, 1);
    }
}
