//! A task has started when its guest is entered, not when it is claimed. Each test lets a daemon claim far ahead on
//! quick tasks, and then gives it tasks that keep its cores busy.

use std::collections::HashSet;

use ondue_tests::Daemon;

use crate::prelude::*;

fn after_quick_tasks(manifest: &str, arguments: &[&str]) -> (World, Daemon) {
    let world = World::default();
    world.plugin("probe", "probe", manifest);
    let daemon = world.daemon(arguments);
    world.add_all((0..5000).map(|_| probe(json!([]))));
    world.drain();
    (world, daemon)
}

fn cores() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

/// The ids of the tasks whose guest has logged that it began.
fn begun(daemon: &Daemon) -> HashSet<String> {
    daemon.log().split("began:").skip(1).map(|rest| rest.split(' ').next().unwrap().to_owned()).collect()
}

fn heavy(milliseconds: u64) -> NewTask {
    probe(json!([["log", "began:$id"], ["now_us"], ["spin", milliseconds]]))
}

#[test]
fn a_kill_loses_only_a_few_at_most_once_tasks_that_had_not_begun() {
    let arguments = ["--lease", "1s", "--memory-budget", "64GiB"];
    let (world, mut daemon) = after_quick_tasks("delivery = \"at-most-once\"\nmemory = \"4MiB\"", &arguments);
    world.add_all((0..1000).map(|_| heavy(3_600_000)));
    until("a guest to begin", || !begun(&daemon).is_empty());
    daemon.process.kill();
    let begun = begun(&daemon);
    world.plugin("probe", "noop", "");
    let _next = world.daemon(&arguments);
    world.drain();
    let dead: HashSet<String> = world.list(State::Dead).into_iter().map(|task| task.id).collect();
    assert!(begun.is_subset(&dead), "a task that had begun ran again");
    // A guest may have been entered and not yet have logged, so this allows for twice what a loop marks at once.
    assert!(dead.len() - begun.len() <= 8 * cores(), "{} dead, of which {} had begun", dead.len(), begun.len());
    assert!(world.list(State::Done).iter().all(|task| (task.attempts, task.lost_leases) == (1, 0)));
}

#[test]
fn nothing_begins_after_pause_has_returned() {
    let (world, daemon) = after_quick_tasks("", &[]);
    world.add_all((0..2000).map(|_| heavy(300)));
    until("a guest to begin", || !begun(&daemon).is_empty());
    assert_eq!(world.ondue(&["pause", "probe"]).exits(0).stderr, "");
    let (paused_ms, counts) = (now_ms(), world.stats().counts);
    let finished = world.wait_for_counts(|counts| counts.running == 0);
    assert_eq!(finished.scheduled, counts.scheduled, "all that had not begun was back already");
    assert!(world.list(State::Done).iter().all(|task| task.started_ms.unwrap() <= paused_ms));
    assert_eq!(begun(&daemon).len() as u64, 2000 - finished.scheduled);
    assert!(world.list(State::Scheduled).iter().all(|task| (task.attempts, task.started_ms) == (0, None)));
}

#[test]
fn pause_names_a_daemon_that_does_not_answer() {
    let (world, _daemon) = World::with_probe("");
    let frozen = world.daemon(&[]);
    frozen.process.signal(Signal::STOP);
    let paused = world.ondue(&["pause", "probe", "--json"]).exits(0);
    let pid = format!("-{}-", frozen.process.0.id());
    assert_has!(paused.stderr, pid, "did not answer");
    assert_eq!(paused.json()["unanswered"].as_array().unwrap().len(), 1);
}

#[test]
fn no_guest_begins_after_its_expiry_and_each_expiry_is_logged() {
    // At the usual level, most of so many lines would be summarized.
    let (world, daemon) = after_quick_tasks("", &["--log-level", "debug"]);
    let added = world.add_all((0..400).map(|_| heavy(400).expires(ms(200))));
    let counts = world.drain();
    assert!(counts.dead > 0, "the cores kept up");
    let begun = begun(&daemon);
    for task in added.iter().map(|added| world.show(&added.id)) {
        assert_eq!(begun.contains(&task.id), task.state == State::Done);
        if task.state == State::Done {
            assert!(task.started_ms <= task.expires_ms, "{task:?}");
        } else {
            assert_eq!((error(&task), task.attempts, task.started_ms), ("expired: it did not start in time", 0, None));
            daemon.wait_for_log(&format!(
                "expired: it did not start in time queue=\"ondue\" executor=\"probe\" task=\"{}\"",
                task.id
            ));
        }
    }
}

#[test]
fn a_tasks_start_time_is_when_its_guest_began_and_not_when_it_was_claimed() {
    let (world, _daemon) = after_quick_tasks("", &[]);
    let added = world.add_all((0..8 * cores()).map(|_| heavy(1000)));
    world.drain();
    let tasks: Vec<Task> = added.iter().map(|added| world.show(&added.id)).collect();
    let starts = || tasks.iter().map(|task| task.started_ms.unwrap());
    // One claim brings them all, and a core that has four busy guests puts off the fifth.
    assert!(starts().max().unwrap() - starts().min().unwrap() > 100);
    assert!(tasks.iter().all(|task| task.started_ms.unwrap() <= result(task)[0].as_u64().unwrap() / 1000 + 1));
}

#[test]
fn a_rate_holds_for_guests_starts_when_they_must_wait_for_the_cpu() {
    let world = World::default();
    world.plugin("probe", "probe", "rate = \"10/200ms\"");
    let _daemon = world.daemon(&[]);
    // These put off every further start. When they end together, all that was claimed meanwhile could start at once.
    let until = now_ms() + 2500;
    let busy = |_| probe(json!([["before_ms", until, "spin", 1000], ["before_ms", until, "spin", 500]]));
    world.add_all((0..6 * cores()).map(busy).chain((0..60).map(|_| probe(json!([])))));
    world.drain();
    let mut starts: Vec<u64> = world.list(State::Done).iter().map(|task| task.started_ms.unwrap()).collect();
    starts.sort();
    assert!(starts.windows(11).all(|starts| starts[10] - starts[0] >= 200), "{starts:?}");
}

#[test]
fn a_daemon_hands_back_what_it_claimed_ahead_once_tasks_prove_slow() {
    let (world, _daemon) = after_quick_tasks("timeout = \"1h\"", &[]);
    world.add_all((0..2000).map(|_| heavy(3_600_000)));
    world.wait_for_counts(|counts| (1..=16 * cores() as u64).contains(&counts.running));
}

#[test]
fn the_memory_budget_stops_no_at_most_once_guest() {
    let world = World::default();
    world.plugin("probe", "probe", "delivery = \"at-most-once\"\nmemory = \"40MiB\"");
    let _daemon = world.daemon(&["--memory-budget", "256MiB"]);
    world.add_all((0..24).map(|_| probe(json!([["sleep", 20], ["hold_mib", 30], ["sleep", 50]]))));
    assert_eq!((world.drain().done, world.stats().counts.dead), (24, 0));
}

#[test]
fn busy_executors_make_room_for_an_at_most_once_guest() {
    let world = World::default();
    world.plugin("probe", "probe", "delivery = \"at-most-once\"");
    let busy = world.aliases("busy", 3, "probe", "");
    let _daemon = world.daemon(&["--memory-budget", "256MiB"]);
    let backlog = |n: usize| task(&busy[n % 3], json!([["sleep", 500 + n % 500]]));
    world.add_all((0..60_000).map(backlog));
    world.wait_for_counts(|counts| counts.done > 0);
    world.run(probe(json!([])), State::Done);
}
