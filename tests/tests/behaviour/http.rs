//! Outbound HTTP.

use ondue_tests::tls::Authority;

use crate::prelude::*;

fn get(url: String) -> NewTask {
    probe(json!([["http", "GET", url]]))
}

#[test]
fn only_the_granted_origin_is_reached_and_a_denial_names_the_line_that_would_allow_it() {
    let (allowed, other) = (Mock::default(), Mock::default());
    let (world, _daemon) = World::with_probe(&format!("{}attempts = 1", allowed.grant()));
    assert_eq!(world.ask(json!([["http", "PUT", allowed.url("/a?b=c"), "héllo"]])), json!([[200, "ok"]]));
    let request = &allowed.requests()[0];
    assert_eq!((request.method.as_str(), request.path.as_str(), request.text().as_str()), ("PUT", "/a", "héllo"));

    assert_has!(error(&world.run(get(other.url("/")), State::Dead)), other.grant().trim());
    assert_has!(
        error(&world.run(get(allowed.url("/").replace("127.0.0.1", "localhost")), State::Dead)),
        "http://localhost:"
    );
    assert_has!(error(&world.run(get(allowed.url("/").replace("//", "//user:pw@")), State::Dead)), "credentials");
    let redirect = allowed.url(&format!("/status/302?location={}", other.url("/")));
    assert_eq!(result(&world.run(get(redirect), State::Done))[0][0], 302);
    assert_eq!(world.ask(json!([["connect", format!("127.0.0.1:{}", allowed.port)]])), json!([false]));
    assert!(other.seen().connections.is_empty());
}

#[test]
fn a_wildcard_never_reaches_loopback_not_even_on_a_connection_that_an_exact_grant_opened() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe("allow_http = [\"http://*:*\"]\nattempts = 1");
    let at = |host: &str| mock.url("/").replace("127.0.0.1", host);
    world.plugin("trusted", "probe", &format!("allow_http = [\"{}\"]", at("localhost")));
    world.run(task("trusted", json!([["http", "GET", at("localhost")]])), State::Done);
    for host in ["localhost", "127.0.0.1", "127.1", "2130706433", "[::ffff:127.0.0.1]"] {
        assert_has!(error(&world.run(get(at(host)), State::Dead)), "a wildcard reaches only public addresses");
    }
    assert_eq!((mock.requests().len(), mock.seen().connections.len()), (1, 1));
}

#[test]
fn tasks_share_connections_and_bodies_are_bounded() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&format!("{}attempts = 1", mock.grant()));
    (0..30).for_each(|_| _ = world.run(get(mock.url("/")), State::Done));
    assert!(mock.seen().connections.len() < 10);
    world.ask(json!([["http", "POST", mock.url("/bytes/16000000"), "y".repeat(900_000)]]));
    assert_eq!(mock.requests()[30].body.len(), 900_000);
    assert_has!(error(&world.run(get(mock.url("/bytes/17000000")), State::Dead)), "body size exceeds limit");
}

#[test]
fn https_trusts_the_systems_authorities_and_no_other() {
    let (trusted, stranger) = (Authority::default(), Authority::default());
    let [good, bad] = [&trusted, &stranger].map(|authority| format!("https://localhost:{}", authority.serve_https()));
    let world = World::default();
    world.plugin("probe", "probe", &format!("allow_http = [\"{good}\", \"{bad}\"]\nattempts = 1"));
    let _daemon = world
        .daemon_from(world.command(&["run"]).env("SSL_CERT_FILE", trusted.path("ca.pem")).env_remove("SSL_CERT_DIR"));
    assert_eq!(result(&world.run(get(good), State::Done)), json!([[200, "secure"]]));
    assert_has!(error(&world.run(get(bad), State::Dead)), "invalid peer certificate");
}

#[test]
fn a_thousand_waiting_tasks_overlap_without_a_thread_each() {
    let mock = Mock::default();
    let (world, daemon) = World::with_probe(&mock.grant());
    world.add_all((0..1000).map(|_| probe(json!([at_gate(&mock), ["http", "GET", mock.url("/slow/1000")]]))));
    mock.wait_for_open(1000);
    assert!(daemon.process.count("task") < 20 + std::thread::available_parallelism().unwrap().get());
    mock.open_gate();
    assert_eq!((world.drain().done, mock.requests().len()), (1000, 2000));
}

/// Each takes 600 ms, and must arrive once and whole.
fn send_many(world: &World, mock: &Mock, tasks: usize) {
    world.add_all((0..tasks).map(|n| probe(json!([["http", "POST", mock.url("/slow/600"), format!("body {n}")]]))));
    let done = world.drain().done as usize;
    let bodies = std::collections::BTreeSet::from_iter(mock.bodies());
    assert_eq!([done, mock.requests().len(), bodies.len()], [tasks; 3]);
}

#[test]
fn under_a_low_limit_on_open_files_an_executor_takes_only_its_share() {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("probe", "probe", &format!("{}attempts = 1", mock.grant()));
    let daemon = world.daemon_from(world.run_under_ulimit("-n 256").args(["--slots", "2048"]));
    assert_logs!(daemon, "--slots is lowered to 128");
    send_many(&world, &mock, 400);
    assert!(mock.seen().most_open <= 64);
}

#[test]
fn a_wait_for_a_file_descriptor_costs_no_attempt_even_if_it_outlasts_the_timeout() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let mock = Mock::default();
    let (world, daemon) = World::with_probe(&format!("{}attempts = 1\ntimeout = \"4s\"", mock.grant()));
    let left = Some(daemon.process.count("fd") as u64 + 50);
    prlimit(Some(Pid::from_child(&daemon.process.0)), Resource::Nofile, Rlimit { current: left, maximum: left })
        .unwrap();
    send_many(&world, &mock, 600);
}

#[test]
fn idle_connections_to_many_hosts_leave_room_for_the_next() {
    let (world, mocks) = (World::default(), [(); 150].map(|()| Mock::default()));
    world.plugin("probe", "probe", "allow_http = [\"http://127.0.0.1:*\"]\nattempts = 1\nconcurrency = 4");
    let _daemon = world.daemon_from(&mut world.run_under_ulimit("-n 128"));
    world.add_all(mocks.iter().map(|mock| probe(json!([["http", "POST", mock.url("/"), ""]]))));
    assert_eq!(world.drain().done, 150);
    assert!(mocks.iter().any(|mock| mock.requests()[0].header("connection") == "close"));
}

#[test]
fn a_busy_executor_opens_new_connections_in_the_end_and_so_follows_dns() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&mock.grant());
    // One attempt stays on one thread, and so with one pool. Each pause is too short for a connection to go idle.
    let steps = [json!(["http", "POST", mock.url("/"), ""]), json!(["sleep", 500])];
    world.plugin("busy", "probe", &format!("{}timeout = \"5m\"", mock.grant()));
    world.add(task("busy", steps.iter().cycle().take(400).cloned().collect()));
    until("a second connection", || mock.seen().connections.len() > 1);
    assert!(mock.requests().len() > 10);
}
