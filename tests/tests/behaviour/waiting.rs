//! Waiting for tasks to finish.

use std::io::{Read, Write};
use std::net::TcpStream;

use ondue_tests::api::{Api, TOKEN};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::prelude::*;

fn hold(api: &Api, id: &str) -> TcpStream {
    let mut socket = TcpStream::connect(("127.0.0.1", api.port)).unwrap();
    let head = format!("GET /v1/tasks/{id}?wait=60s HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}\r\n");
    socket.write_all((head + "connection: close\r\n\r\n").as_bytes()).unwrap();
    socket
}

fn answer(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).map(|_| text).unwrap()
}

fn wait_until_awaited(world: &World, count: usize) {
    until("the waiters", || world.redis().call::<usize>(("ZCARD", world.key("awaited"))) == count);
}

fn others_are_served(api: &Api) {
    // New connections, as a probe's are.
    for path in ["/healthz", "/readyz", "/metrics"] {
        assert_eq!(ondue_tests::http_client().get(api.url(path)).send().unwrap().status(), 200);
    }
    api.call("POST", "/v1/tasks", r#"{"executor": "other", "in": "1h"}"#, 201);
}

#[test]
fn eleven_hundred_waiters_do_not_poll_their_tasks_and_leave_room() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let world = World::default();
    let api = Api::start(&world, &mut world.command(&["run"]));
    let ids = world.add_all((0..1100).map(|_| task("noop", json!("x".repeat(10_000)))));
    let sent = || world.redis().info::<u64>("total_net_output_bytes").unwrap();
    let before = sent();
    let held: Vec<_> = ids.iter().map(|added| hold(&api, &added.id)).collect();
    wait_until_awaited(&world, 1100);
    others_are_served(&api);
    let_pass(&world, 2500);
    assert!(sent() - before < 1100 * 10_000 * 3 / 2, "{}", sent() - before);

    // Another daemon runs them.
    world.write("others/noop.wasm", std::fs::read(component("noop")).unwrap());
    let _other = world.spawn(&mut world.command(&["run", "--plugins", "others"]));
    held.into_iter().for_each(|socket| assert_has!(answer(socket), "200 OK", r#""state":"done""#));
    until("Redis to forget them", || !world.redis().call::<bool>(("HEXISTS", world.key("meta"), "awaited")));
    assert_eq!(world.redis().call::<u32>(("EXISTS", world.key("awaited"), world.key("woken"))), 0);
}

#[test]
fn past_their_share_of_the_connections_waiters_are_turned_away() {
    let world = World::default();
    let api = Api::start(&world, &mut world.run_under_ulimit("-n 256"));
    let ids = world.add_all((0..48).map(|n| task("absent", json!(n))));
    let _held: Vec<_> = ids.iter().map(|added| hold(&api, &added.id)).collect();
    wait_until_awaited(&world, 48);
    let refused: Vec<_> = (0..100).map(|_| hold(&api, &ids[0].id)).collect();
    refused.into_iter().for_each(|socket| assert_has!(answer(socket), "429", "retry-after: 1"));
    api.get(&format!("/v1/tasks/{}?wait=0s", ids[0].id));
    others_are_served(&api);
}

#[test]
fn every_way_of_ending_announces_an_awaited_task() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let api = Api::start(&world, &mut world.command(&["run"]));
    let later = |id: &str| _ = world.add(probe(json!([])).id(id).due(HOUR));
    ["cancelled", "deleted", "replaced"].into_iter().for_each(later);
    world.add(task("absent", json!(1)).id("expired").due(HOUR).expires(ms(1)));
    world.zadd(now_ms() + 3_600_000, r#"{"triggerExecutor": "probe", "taskId": "member", "param": []}"#);
    let ends = [
        ("cancelled", "cancel cancelled", r#""state":"cancelled""#),
        ("deleted", "delete deleted", "unknown_id"),
        ("replaced", r#"add probe [["fail","no"]] --id replaced --replace"#, r#""state":"dead""#),
        ("expired", "move expired --in 0s", "expired: it did not start"),
        ("member", "move member --in 0s", r#""state":"done""#),
    ];
    for (id, line, expected) in ends {
        let socket = hold(&api, id);
        until("the waiter", || world.redis().call::<Option<f64>>(("ZSCORE", world.key("awaited"), id)).is_some());
        world.ondue(&line.split(' ').collect::<Vec<_>>()).exits(0);
        assert_has!(answer(socket), expected);
        assert!(world.redis().call::<Option<f64>>(("ZSCORE", world.key("woken"), id)).is_some(), "{id}");
    }
}

#[test]
fn a_waiter_finds_out_what_no_event_tells() {
    let world = World::default();
    let api = Api::start(&world, &mut world.command(&["run"]));
    let member = r#"{"triggerExecutor": "probe", "taskId": "member"}"#;
    world.zadd(now_ms() + 3_600_000, member);
    world.add(probe(json!([])).id("t"));
    let [removed, unheard] = ["member", "t"].map(|id| hold(&api, id));
    wait_until_awaited(&world, 2);
    world.redis().run(("ZREM", "ondue", member));
    // As a failover may undo it.
    world.redis().run(("DEL", world.key("awaited")));
    world.ondue(&["cancel", "t"]).exits(0);
    until("both waits to end", || {
        [&removed, &unheard].iter().all(|socket| socket.set_nonblocking(true).and(socket.peek(&mut [0])).is_ok())
    });
    [&removed, &unheard].into_iter().for_each(|socket| socket.set_nonblocking(false).unwrap());
    assert_has!(answer(removed), "404");
    assert_has!(answer(unheard), r#""state":"cancelled""#);
}

#[test]
fn waiters_for_members_share_their_searches_of_the_set() {
    let world = World::default();
    let api = Api::start(&world, &mut world.command(&["run"]));
    let member = |n: usize| (now_ms() + 3_600_000, format!(r#"{{"triggerExecutor": "e", "taskId": "m{n}"}}"#));
    world.redis().run(("ZADD", "ondue", (0..20_000).map(member).collect::<Vec<_>>()));
    let ranges = || world.redis().calls("zrange");
    api.get("/v1/tasks/m0");
    let one_search = ranges();
    let held: Vec<_> = (0..500).map(|n| hold(&api, &format!("m{n}"))).collect();
    wait_until_awaited(&world, 500);
    assert!(ranges() < 50 * one_search, "{} {one_search}", ranges());
    world.ondue(&["cancel", "m7"]).exits(0);
    assert_has!(answer(held.into_iter().nth(7).unwrap()), r#""id":"m7""#, r#""state":"cancelled""#);
}
