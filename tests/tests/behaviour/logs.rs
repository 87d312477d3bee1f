//! The log neither holds the daemon up nor fills the disk.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use ondue_tests::process::{Process, free_port};

use crate::prelude::*;

/// A daemon whose standard error is a pipe that nobody has read, after it has logged far more than fits.
fn clogged() -> (World, Process, String) {
    let (world, mock, address) = (World::default(), Mock::default(), format!("127.0.0.1:{}", free_port()));
    world.plugin("probe", "probe", &mock.grant());
    let mut command = world.command(&["run", "--listen", &address]);
    let daemon = Process::spawn(command.env("ONDUE_TOKEN", "token").stdin(Stdio::null()).stderr(Stdio::piped()));
    let steps = json!([["print", "x".repeat(300), 200], ["http", "POST", mock.url("/"), "$id"]]);
    world.add_all((0..200).map(|_| probe(steps.clone())));
    assert_eq!((world.drain().done, mock.requests().len()), (200, 200));
    (world, daemon, format!("http://{address}/metrics"))
}

#[test]
fn a_log_that_nobody_reads_stops_neither_tasks_nor_a_shutdown() {
    let (_world, mut daemon, _) = clogged();
    daemon.signal(Signal::TERM);
    assert!(daemon.wait().success());
}

#[test]
fn a_log_that_nobody_reads_does_not_keep_a_failed_daemon_alive() {
    let (world, mut daemon, _) = clogged();
    world.redis().run(("HSET", world.key("meta"), "format", 99));
    assert_eq!(daemon.wait().code(), Some(1));
}

#[test]
fn dropped_lines_are_counted_and_the_rest_stay_whole() {
    let (_world, mut daemon, metrics) = clogged();
    let metrics = ondue_tests::http_client().get(metrics).send().unwrap().text().unwrap();
    let dropped = metrics.lines().find_map(|line| line.strip_prefix("ondue_dropped_log_lines_total ")).unwrap();
    let mut printed = 0;
    for line in BufReader::new(daemon.0.stderr.take().unwrap()).lines().map(Result::unwrap) {
        printed += u64::from(line.contains(&"x".repeat(300)) && line.contains("task="));
        if line.contains("were dropped") {
            assert_has!(line, format!("dropped={dropped}"));
            break;
        }
    }
    // Each attempt also says that the rest of its output is dropped, and all but 100 of those lines are summarized.
    assert!((40_000..=40_101).contains(&(printed + dropped.parse::<u64>().unwrap())), "{printed} {dropped}");
}

#[test]
fn repeats_are_summarized_and_a_different_error_still_gets_its_line() {
    let (world, url) = (World::default(), format!("http://127.0.0.1:{}", free_port()));
    world.plugin("probe", "probe", &format!("allow_http = [\"{url}\"]\nattempts = 2\nbackoff = \"1ms\""));
    let mut daemon = world.daemon(&["--log-format", "json"]);
    world.add_all((0..5000).map(|n| probe(json!([["http", "POST", format!("{url}/orders/1000{n}"), ""]]))));
    world.drain();
    let rare = world.run(probe(json!([["fail", "out of stock"]])), State::Dead).id;
    daemon.stop();

    let lines: Vec<Value> = daemon.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let with = |text: &'static str| lines.iter().filter(move |line| line["message"].as_str().unwrap().contains(text));
    let total = |text| with(text).map(|line| line["repeats"].as_u64().unwrap_or(1)).sum::<u64>();
    assert_eq!([total("attempt failed"), total("task dead")], [5000, 5001]);
    assert_eq!(with("out of stock").next().unwrap()["task"], rare);
    assert!(lines.len() < 500, "{}", lines.len());
}

#[test]
fn at_the_debug_level_nothing_is_summarized() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let mut daemon = world.daemon(&["--log-level", "debug"]);
    world.add_all((0..300).map(|_| probe(json!([["fail", "no"]]))));
    world.drain();
    daemon.stop();
    assert_eq!(daemon.log().matches("task dead: no").count(), 300);
}

#[test]
fn errors_that_differ_in_a_name_are_summarized_too() {
    let (world, mut daemon) = World::with_probe("");
    let name = |n: u32| n.to_string().bytes().map(|digit| char::from(digit - b'0' + b'a')).collect::<String>();
    world.add_all((0..5000).map(|n| probe(json!([["fail", format!("no account for {}@example.com", name(n))]]))));
    world.drain();
    daemon.stop();
    assert!((100..1000).contains(&daemon.log().matches("no account for").count()));
}
