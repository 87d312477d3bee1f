//! Answers that could be taken for something else.

use ondue_tests::api::Api;

use crate::prelude::*;

#[test]
fn a_change_says_what_was_done_to_the_task() {
    let world = World::default();
    let api = Api::start(&world, &mut world.command(&["run"]));
    ["http", "cli"].into_iter().for_each(|id| _ = world.add(task("absent", json!(1)).id(id).due(HOUR)));
    let changes = [
        ("POST", "/move", "move cli --in 2h", "moved"),
        ("DELETE", "", "cancel cli", "cancelled"),
        ("POST", "/retry", "retry cli", "retried"),
        ("POST", "/delete", "delete cli", "deleted"),
    ];
    for (method, path, line, change) in changes {
        let by_http = api.call(method, &format!("/v1/tasks/http{path}"), r#"{"in": "2h"}"#, 200);
        let by_cli = world.ondue(&line.split(' ').chain(["--json"]).collect::<Vec<_>>()).exits(0).json();
        [by_http, by_cli]
            .into_iter()
            .for_each(|answer| assert_eq!([&answer["change"], &answer["outcome"]], [change, "done"]));
    }
}

#[test]
fn a_missing_permission_is_named_and_is_no_outage() {
    let world = World::default();
    let api = Api::start(&world, &mut world.command(&["run"]));
    world.redis().run(("ACL", "SETUSER", "default", "-hsetnx"));
    let by_http = api.call("POST", "/v1/tasks", r#"{"executor": "e"}"#, 500)["detail"].to_string();
    for message in [by_http, world.ondue(&["add", "e"]).exits(1).stderr] {
        assert_has!(message, "add +hsetnx to its ACL");
        assert!(!message.contains("script"), "{message}");
    }
}

#[test]
fn an_id_that_has_left_the_history_is_explained() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let api = Api::start(&world, &mut world.command(&["run", "--keep-done", "0"]));
    let id = world.add(probe(json!([])));
    world.drain();
    let by_http = api.call("GET", &format!("/v1/tasks/{id}"), "", 404)["detail"].to_string();
    for message in [by_http, world.ondue(&["show", &id]).exits(4).stderr, world.ondue(&["cancel", &id]).exits(4).stderr]
    {
        assert_has!(message, "left the history");
    }
}

#[test]
fn only_a_name_that_is_alike_is_offered_as_the_nearest() {
    let world = World::default();
    ["order-cancel", "echo"].into_iter().for_each(|name| world.plugin(name, "noop", ""));
    let _daemon = world.daemon(&[]);
    let nearest = |name| {
        let warning = world.ondue(&["add", name]).exits(0).stderr;
        assert_has!(warning, "no live daemon serves");
        warning.split_once("the nearest is ").map(|(_, name)| name.trim().to_owned())
    };
    for slip in ["order_cancel", "OrderCancel", "order-cancle", "order-cancel.wasm", "cancel"] {
        assert_eq!(nearest(slip).as_deref(), Some("order-cancel"), "{slip}");
    }
    assert_eq!(["send-invoice", "mail", "order-refund", "e"].map(nearest), [None, None, None, None]);
}

#[test]
fn a_metrics_label_is_escaped_once() {
    let world = World::with(r#"a"b\c"#, &[]);
    let api = Api::start(&world, &mut world.command(&["run"]));
    let metrics = api.client.get(api.url("/metrics")).send().unwrap().text().unwrap();
    assert_has!(metrics, r#"ondue_queue_up{queue="a\"b\\c"} 1"#);
}
