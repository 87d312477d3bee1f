//! The HTTP API, metrics, readiness and traces.

use std::io::{Read, Write};
use std::net::TcpStream;

use ondue_tests::api::{Api, TOKEN};
use ondue_tests::built;

use crate::prelude::*;

fn serving(manifest: &str) -> (World, Api) {
    let world = World::default();
    world.plugin("probe", "probe", manifest);
    let api = Api::start(&world, &mut world.command(&["run"]));
    (world, api)
}

#[test]
fn everything_but_health_metrics_and_the_page_needs_the_token() {
    let (world, api) = serving("");
    let status =
        |path: &str, token: &str| api.client.get(api.url(path)).bearer_auth(token).send().unwrap().status().as_u16();
    for path in ["/v1/stats", "/v1/tasks/x", "/openapi.json", "/nowhere"] {
        assert_eq!([status(path, ""), status(path, &TOKEN[1..]), status(path, &format!("{TOKEN}x"))], [401; 3]);
    }
    assert_eq!(["/healthz", "/readyz", "/metrics", "/", "/assets/main.js"].map(|path| status(path, "")), [200; 5]);
    assert_eq!(api.client.post(api.url("/v1/tasks")).body(r#"{"executor": "e"}"#).send().unwrap().status(), 401);
    assert_eq!(world.stats().counts.scheduled, 0);
    assert_has!(world.ondue(&["run", "--listen", "127.0.0.1:0"]).exits(1).stderr, "set ONDUE_TOKEN");
    let mut second = world.command(&["run", "--listen", &format!("127.0.0.1:{}", api.port)]);
    assert_has!(Output::of(second.env("ONDUE_TOKEN", TOKEN), b"").exits(1).stderr, "cannot listen on");
}

#[test]
fn a_task_can_be_added_shown_moved_cancelled_retried_and_deleted() {
    let (world, api) = serving("");
    let body = r#"{"executor": "probe", "id": "a/b c?", "in": "1h", "param": [["value",  1893456789012345679]]}"#;
    let path = "/v1/tasks/a%2Fb%20c%3F";
    assert_eq!(api.call("POST", "/v1/tasks", body, 201)["outcome"], "created");
    assert_eq!(world.show("a/b c?").param.get(), r#"[["value",  1893456789012345679]]"#);
    let taken = api.call("POST", "/v1/tasks", body, 409);
    assert_eq!([&taken["outcome"], &taken["state"]], ["exists", "scheduled"]);
    assert_eq!(
        api.call("POST", &format!("{path}/move"), r#"{"at": 4076010000}"#, 200)["due_ms"],
        4_076_010_000_000_u64
    );
    assert_eq!(api.call("DELETE", path, "", 200)["was"], "scheduled");
    assert_eq!(api.call("DELETE", path, "", 409)["outcome"], "already_finished");
    api.call("POST", &format!("{path}/retry"), "", 200);
    assert_eq!(api.get(&format!("{path}?wait=50s"))["result"], json!([1_893_456_789_012_345_679_u64]));
    api.call("POST", &format!("{path}/delete"), "", 200);
    assert_eq!(api.call("GET", path, "", 404)["outcome"], "unknown_id");

    assert_has!(
        api.call("POST", "/v1/tasks", r#"{"executor": "e", "at": "2099-01-01 09:00"}"#, 400)["detail"],
        "no offset"
    );
    api.call("GET", "/v1/stats?queue=other", "", 404);
    api.call("PATCH", "/v1/stats", "", 405);
}

#[test]
fn bulk_changes_and_cursor_paging_cover_every_task_once() {
    let (world, api) = serving("");
    let mut tasks: Vec<Value> =
        (0..2500).map(|n| json!({ "executor": (["a", "b"][n % 2]), "id": n, "at": 4_076_010_000_u64 })).collect();
    tasks.push(json!({ "executor": "../x" }));
    assert_has!(
        api.call("POST", "/v1/bulk/add", &json!(tasks).to_string(), 400)["detail"],
        "index 2500",
        "none was added"
    );
    tasks[2500] = tasks[0].clone();
    let answers = api.call("POST", "/v1/bulk/add", &json!(tasks).to_string(), 200);
    assert_eq!([&answers[2499]["outcome"], &answers[2500]["outcome"]], ["created", "exists"]);

    let (mut ids, mut path) = (Vec::new(), "/v1/tasks?limit=333".to_owned());
    loop {
        let page = api.get(&path);
        ids.extend(page["tasks"].as_array().unwrap().iter().map(|task| task["id"].as_str().unwrap().to_owned()));
        let Some(next) = page["next"].as_str() else { break };
        // The cursor must outlive the task that it points at.
        block_on(world.queue.delete(ids.last().unwrap())).unwrap();
        path = format!("/v1/tasks?limit=333&cursor={next}");
    }
    assert_eq!((ids.len(), ids.iter().collect::<std::collections::HashSet<_>>().len()), (2500, 2500));

    for careless in [r#"{"filter": {}}"#, r#"{"filter": {"executer": "a"}}"#, r#"{"filter": {"match": ""}}"#] {
        api.call("POST", "/v1/bulk/delete", careless, 400);
    }
    api.call("POST", "/v1/bulk/delete?dry_run=true", r#"{"filter": {"executor": "b"}}"#, 400);
    api.call("GET", "/v1/tasks?state=dead&state=done", "", 400);
    api.call("POST", "/v1/bulk/delete", r#"{"filter": {"executor": "a"}}"#, 200);
    assert_eq!(world.stats().executors.keys().collect::<Vec<_>>(), ["b"]);
}

#[test]
fn executors_crons_and_the_forecast_are_there_too() {
    let (world, api) = serving("");
    assert_eq!(api.call("POST", "/v1/executors/probe/pause", "", 200), json!({ "paused": true, "changed": true }));
    world.add_all([ms(0), ms(150_000), ms(170_000), 2 * HOUR].map(|delay| probe(json!([])).due(delay)));
    world.zadd(now_ms() / 1000 + 3550, "{}");
    let forecast = api.get("/v1/forecast");
    assert_eq!(
        [&forecast["overdue"], &forecast["steps"][0], &forecast["steps"][1], &forecast["steps"][29]],
        [1, 0, 2, 1]
    );
    assert_eq!(api.get("/v1/stats")["executors"]["probe"]["waiting"], "paused");
    assert_eq!(api.get("/v1/daemons")[0]["plugins"][0]["digest"], json!(digest_of("probe")));

    api.call(
        "PUT",
        "/v1/crons/night",
        r#"{"expression": "30 2 * * *", "executor": "probe", "tz": "Europe/Berlin"}"#,
        200,
    );
    assert_eq!(api.get("/v1/crons/night/next?after=2027-03-27T12:00&count=1"), json!(["2027-03-28T03:00:00+02:00"]));
    assert_eq!(api.get("/v1/crons")[0]["name"], "night");
    api.call("DELETE", "/v1/crons/night", "", 204);
    api.call("DELETE", "/v1/crons/night", "", 404);
}

#[test]
fn large_bodies_and_slow_clients_are_turned_away() {
    let (_world, api) = serving("");
    let send = |text: String| {
        let mut socket = TcpStream::connect(("127.0.0.1", api.port)).unwrap();
        socket.set_read_timeout(Some(ms(60_000))).and_then(|()| socket.write_all(text.as_bytes())).unwrap();
        socket
    };
    let post = |length: u64| {
        send(format!("POST /v1/tasks HTTP/1.1\r\nauthorization: Bearer {TOKEN}\r\ncontent-length: {length}\r\n\r\n{{"))
    };
    let sockets = [
        (post(1 << 40), "HTTP/1.1 413"),
        (post(100), "HTTP/1.1 408"),
        (send("GET /healthz HTTP/1.1\r\nhos".into()), ""),
    ];
    api.call("POST", "/v1/tasks", &json!({ "executor": "e", "param": "x".repeat((1 << 20) - 2) }).to_string(), 201);
    api.call("POST", "/v1/bulk/add", &format!("[{}1]", "1,".repeat(10_000)), 413);
    for (mut socket, expected) in sockets {
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        assert!(response.starts_with(expected), "{response}");
    }
}

#[test]
fn metrics_count_what_happened_with_bounded_labels() {
    let (world, api) = serving("attempts = 1");
    world.run(probe(json!([])), State::Done);
    world.run(probe(json!([["panic", "x"]])), State::Dead);
    world.add_all((0..50).map(|n| task(&format!("made-up-{n}"), json!(1)).due(When::AtMs(now_ms() - 100_000))));
    world.write("plugins/broken.wasm", "x");
    world.wait_for_plugin(&api.daemon, "broken", |plugin| plugin.error.is_some());
    let text = api.client.get(api.url("/metrics")).send().unwrap().text().unwrap();
    assert_has!(
        text,
        r#"ondue_attempts_total{executor="probe",outcome="done"} 1"#,
        r#"ondue_attempts_total{executor="probe",outcome="trap"} 1"#,
        r#"ondue_lateness_seconds_count{executor="probe"} 2"#,
        r#"ondue_duration_seconds_count{executor="probe"} 2"#,
        r#"ondue_tasks{queue="ondue",executor="(other)",state="scheduled"} 50"#,
        r#"ondue_oldest_due_seconds{queue="ondue",executor="(other)"} 1"#,
        r#"ondue_reloads_total{executor="broken",result="failed"} 1"#,
    );
    assert!(!text.contains("made-up"));

    let alerts = std::fs::read_to_string(ondue_tests::root().join("deploy/alerts.yml")).unwrap();
    let is_always_there = |word: &&str| word.starts_with("ondue_") && !word.starts_with("ondue_outbox_");
    for name in alerts.split(|c: char| !c.is_alphanumeric() && c != '_').filter(is_always_there) {
        assert_has!(text, format!("# TYPE {} ", name.trim_end_matches("_total").trim_end_matches("_bucket")));
    }
}

#[test]
fn readiness_follows_the_claim_loop_not_a_ping() {
    let (world, api) = serving("");
    let status = |path| api.client.get(api.url(path)).send().unwrap().status();
    // Redis still answers pings and reads, but refuses the scripts.
    world.redis().run(("ACL", "SETUSER", "default", "-evalsha"));
    world.redis().run(("ZADD", world.key("heads"), 1, "probe"));
    until("it to be unready", || status("/readyz") == 503);
    assert_eq!(status("/healthz"), 200);
    world.redis().run(("ACL", "SETUSER", "default", "+evalsha"));
    until("it to be ready", || status("/readyz") == 200);
}

#[test]
fn a_traceparent_given_at_add_is_continued_by_the_span_and_its_requests() {
    let (world, collector, service) = (World::default(), Mock::default(), Mock::default());
    world.plugin("probe", "probe", &service.grant());
    let mut api = Api::start(
        &world,
        world.command(&["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url("")).env("NO_PROXY", "*"),
    );
    let (trace, parent) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
    let task = json!({ "executor": "probe", "id": "traced", "param": [["http", "GET", service.url("/")]] });
    let request = api
        .client
        .post(api.url("/v1/tasks"))
        .bearer_auth(TOKEN)
        .header("traceparent", format!("00-{trace}-{parent}-01"));
    assert_eq!(request.json(&task).send().unwrap().status(), 201);
    world.wait_for("traced", State::Done);
    api.daemon.stop();

    let sent: Vec<String> = service.requests()[0].header("traceparent").split('-').map(str::to_owned).collect();
    assert!(sent[1] == trace && sent[2] != parent);
    let export = &collector.requests()[0];
    assert_eq!(export.path, "/v1/traces");
    // In OTLP's protobuf, fields 1, 2 and 4 of a span are its trace, its id and its parent.
    let hex = data_encoding::HEXLOWER.encode(&export.body);
    assert_has!(hex, format!("0a10{trace}1208{}", sent[2]), format!("2208{parent}"));
    assert_has!(export.text(), "process probe");
}

#[test]
fn the_api_keeps_to_its_own_openapi_document() {
    let (world, api) = serving("");
    let mut schemathesis = world.program(built("target/tools/schemathesis/bin/st"));
    schemathesis.args([
        "run",
        &api.url("/openapi.json"),
        "--header",
        &format!("Authorization: Bearer {TOKEN}"),
        "--seed",
        "1",
    ]);
    // No schema can say which strings are durations or cron expressions, and cancelling keeps the task.
    schemathesis.args([
        "--max-examples",
        "12",
        "--exclude-checks",
        "positive_data_acceptance,use_after_free",
        "--no-color",
    ]);
    schemathesis.args(["--phases", "examples,coverage,fuzzing"]).env("NO_PROXY", "*");
    assert_has!(Output::of(&mut schemathesis, b"").exits(0).stdout, "Tested: 23");
}

#[test]
fn the_dashboard_works_in_a_browser() {
    let (world, api) = serving("attempts = 2\nbackoff = \"1ms\"");
    let nasty = "<img src=x onerror=window.hacked=1>";
    world.run(probe(json!([["log", nasty], ["retry", nasty]])).id(nasty), State::Dead);
    world.add_all((0..120).map(|n| task("absent", json!(n)).id(format!("waiting:{n:03}"))));
    world.write("plugins/broken.wasm", "x");
    world.ondue(&["cron", "add", "nightly", "0 3 * * *", "probe", "[]"]).exits(0);
    let mut browser = world.program("node");
    Output::of(browser.arg(ondue_tests::root().join("tests/browser/dashboard.mjs")).args([&api.url("/"), TOKEN]), b"")
        .exits(0);
    assert_eq!(
        (world.show("from-the-page").param.get(), world.stats().executors["probe"].paused),
        (r#"[["value", 1893456789012345679]]"#, true)
    );
}

#[test]
fn a_bulk_change_goes_on_when_its_client_goes_away() {
    let world = World::standalone(&[]);
    let proxy = ondue_tests::proxy::Proxy::to(world.redis().port);
    let api = Api::start(&world, &mut world.command(&["run", "--redis", &proxy.url()]));
    let tasks = json!(vec![json!({ "executor": "absent" }); 2000]).to_string();
    let filter = r#"{"filter": {"state": "scheduled"}}"#;
    for (path, body, first_step, left) in [("add", &*tasks, "\"delayed\"", 2000), ("delete", filter, "\"expected\"", 0)]
    {
        let client = TcpStream::connect(("127.0.0.1", api.port)).unwrap();
        let head =
            format!("POST /v1/bulk/{path} HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {}", body.len());
        let go_away = || {
            client.shutdown(std::net::Shutdown::Write).unwrap();
            assert_eq!((&client).read(&mut [0]).unwrap(), 0, "the server has dropped the request");
        };
        proxy.hold(first_step, || write!(&client, "{head}\r\n\r\n{body}").unwrap(), go_away);
        world.wait_for_counts(|counts| counts.scheduled == left);
    }
    api.daemon.wait_for_log("a bulk delete finished");

    // Nor does it end with a daemon that is told to stop.
    world.add_all((0..2000).map(|_| task("absent", json!(0))));
    let request = api.client.post(api.url("/v1/bulk/delete")).bearer_auth(TOKEN).body(filter);
    let stop = || {
        api.daemon.process.signal(Signal::TERM);
        api.daemon.wait_for_log("stopping");
    };
    proxy.hold("\"expected\"", || _ = std::thread::spawn(|| request.send().is_ok()), stop);
    api.daemon.wait_for_log("stopped");
    assert_eq!(world.stats().counts.scheduled, 0);
}
