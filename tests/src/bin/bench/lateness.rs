//! From a task's due time to its guest's entry, for tasks added 300 ms ahead at a steady rate.

use std::time::{Duration, Instant};

use ondue::{Cursor, Filter, NewTask, State, When};
use ondue_tests::mock::Mock;
use ondue_tests::servers::{Redis, Sentinels};
use ondue_tests::world::{probe, result, task};
use ondue_tests::{World, block_on, component, now_ms};
use serde_json::json;

use crate::peers::Work;
use crate::rounds::{measure, quantile, ratio};
use crate::{load, noop};

const UNITS: [&str; 4] = ["ms p50", "ms p99", "ms least", "ms most"];
const SECONDS: usize = 8;
const MANY: usize = 1000;

#[derive(Clone, Copy)]
enum Way {
    Add,
    AddToGroup,
    AddToMany,
    Zadd,
}

fn spread(mut late: Vec<f64>) -> [f64; 4] {
    [0.5, 0.99, 0.0, 1.0].map(|part| quantile(&mut late, part))
}

fn sample(world: &World, way: Way, rate: usize, seconds: usize) -> [f64; 4] {
    lateness_of(world, run_timed(world, way, rate, seconds))
}

/// Returns how many tasks it ran. The probe reads the clock as its first step.
fn run_timed(world: &World, way: Way, rate: usize, seconds: usize) -> usize {
    let (count, began, first_due) = (rate * seconds, Instant::now(), now_ms() + 300);
    let mut connection = world.redis().connection().unwrap();
    // A call every 2.5 ms, as the peer makes.
    for first in (0..count).step_by(rate / 400) {
        std::thread::sleep(Duration::from_secs_f64(first as f64 / rate as f64).saturating_sub(began.elapsed()));
        let timed = (first..count.min(first + rate / 400))
            .map(|index| (format!("timed-{index}"), first_due + (index * 1000 / rate) as u64));
        let to_add = |(id, due): (String, u64)| probe(json!([["now_us"]])).id(id).due(When::AtMs(due));
        match way {
            Way::Add => _ = world.add_all(timed.map(to_add)),
            Way::AddToGroup => _ = world.add_all(timed.map(|timed| to_add(timed).group("b"))),
            Way::AddToMany => {
                let to_each = |(index, timed)| {
                    let mut task = to_add(timed);
                    task.executor = format!("e{}", index % MANY);
                    task
                };
                world.add_all((first..).zip(timed).map(to_each));
            }
            Way::Zadd => {
                let members = timed.map(|(id, due)| {
                    (due, json!({ "triggerExecutor": "probe", "taskId": id, "param": [["now_us"]] }).to_string())
                });
                redis::cmd("ZADD")
                    .arg(world.queue.name())
                    .arg(members.collect::<Vec<_>>())
                    .exec(&mut connection)
                    .unwrap();
            }
        }
    }
    std::thread::sleep(Duration::from_millis(400));
    world.wait_for(&format!("timed-{}", count - 1), State::Done);
    count
}

fn lateness_of(world: &World, count: usize) -> [f64; 4] {
    let filter = Filter::default().state(State::Done).pattern("timed-");
    let tasks = block_on(world.queue.list(&filter, Cursor::default(), count)).unwrap().tasks;
    assert_eq!(tasks.len(), count);
    let figures = spread(
        tasks.iter().map(|task| (result(task)[0].as_f64().unwrap() - task.due_ms as f64 * 1000.0) / 1000.0).collect(),
    );
    assert!(figures[2] >= 0.0, "a task was early");
    figures
}

pub fn headline() {
    for rate in [400, 5000] {
        let ours = [("add", Way::Add), ("ZADD", Way::Zadd)].map(|(name, way)| {
            measure(&format!("ondue by {name}, {rate}/s"), UNITS, || {
                let (world, _daemon) = World::with_probe("");
                sample(&world, way, rate, SECONDS)
            })
        });
        measure(&format!("ondue by add over 1,000 executors, {rate}/s"), UNITS, || {
            let world = World::standalone(&[]);
            world.plugin("probe", "probe", "");
            world.aliases("e", MANY, "probe", "");
            let _daemon = world.daemon(&[]);
            sample(&world, Way::AddToMany, rate, SECONDS)
        });
        let theirs = measure(&format!("BullMQ for Node on a Redis with hz 500, {rate}/s"), UNITS, || {
            spread(Work::of(rate * SECONDS).node(&Redis::start(&["--hz", "500"]), "lateness", rate))
        });
        ratio(
            &format!("p50 at {rate}/s, the worse of add and ZADD, over BullMQ's"),
            ours[0][0].max(ours[1][0]),
            theirs[0],
        );
        ratio(
            &format!("p99 at {rate}/s, the worse of add and ZADD, over BullMQ's"),
            ours[0][1].max(ours[1][1]),
            theirs[1],
        );
    }
}

/// Both have a replica, so the difference is what following the Sentinels costs.
pub fn through_sentinel() {
    for (name, is_followed) in [("straight to the primary", false), ("through three Sentinels", true)] {
        measure(&format!("400/s {name}"), UNITS, || {
            let (sentinels, servers) = Sentinels::start(1, &[]);
            let url = if is_followed { sentinels.url() } else { servers[0].url() };
            let world = World::on(servers, url, "ondue");
            world.plugin("probe", "probe", "");
            let _daemon = world.daemon(&[]);
            sample(&world, Way::Add, 400, SECONDS)
        });
    }
}

/// The timed tasks come at 400/s while `trouble` goes on, which `still_on` confirms afterwards.
fn beside(label: &str, manifest: &str, way: Way, trouble: impl Fn(&World), still_on: impl Fn(&World) -> bool) {
    measure(label, UNITS, || {
        let world = World::standalone(&[]);
        world.plugin("probe", "probe", manifest);
        world.plugin("other", "probe", manifest);
        world.plugin("noop", "noop", "");
        // The timed tasks must stay in the history, and a new plugin must really be compiled.
        let _daemon = world.daemon(&["--keep-done", "2000000", "--cache-dir", "cache", "--log-level", "error"]);
        world.pause_all(&["noop", "other", "probe"].map(String::from));
        trouble(&world);
        world.resume_all();
        let count = run_timed(&world, way, 400, 3);
        assert!(still_on(&world), "the trouble ended too soon for: {label}");
        lateness_of(&world, count)
    });
}

pub fn beside_trouble() {
    let endpoint = Mock::default();
    let (grant, hang) = (endpoint.grant(), json!([["http", "POST", endpoint.url("/gate")]]));
    let has_backlog = |world: &World| world.stats().counts.scheduled > 0;
    let million = |world: &World| load(world, 1_000_000, |_| noop());
    beside("executor B while A drains a million", "", Way::Add, million, has_backlog);
    let spread = |world: &World| {
        let executors = world.aliases("e", 200, "noop", "");
        world.pause_all(&executors);
        load(world, 1_000_000, |index| NewTask::raw(format!("e{}", index % 200), noop().param));
    };
    beside("executor B while 200 others drain a million", "", Way::Add, spread, has_backlog);
    let held = |world: &World| {
        world.aliases("e", 1000, "noop", "rate = \"1/h\"");
        load(world, 2000, |index| NewTask::raw(format!("e{}", index % 1000), noop().param));
        ondue_tests::until("the rates to be spent", || world.stats().counts.done == 1000);
    };
    beside("executor B while limits hold 1,000 others", "", Way::Add, held, has_backlog);
    let hanging = |world: &World| load(world, 100_000, |_| task("other", hang.clone()));
    beside("executor B while A holds 100,000 for a hanging endpoint", &grant, Way::Add, hanging, has_backlog);
    let spinning = |world: &World| load(world, 5000, |_| task("other", json!([["spin"]])));
    beside("executor B while all of A's guests spin", "", Way::Add, spinning, has_backlog);
    let million = |world: &World| load(world, 1_000_000, |_| probe(json!([])).group("a"));
    beside("group B while group A drains a million", "", Way::AddToGroup, million, has_backlog);
    let hanging = |world: &World| load(world, 100_000, |_| probe(hang.clone()).group("a"));
    beside("group B while group A holds 100,000 for a hanging endpoint", &grant, Way::AddToGroup, hanging, has_backlog);
    for language in ["python", "js"] {
        let install = |world: &World| {
            world.write("plugins/new.wasm", std::fs::read(component(&format!("{language}/noop"))).unwrap())
        };
        let loads = |world: &World| {
            let is_loaded = || {
                block_on(world.queue.daemons()).unwrap()[0]
                    .plugins
                    .iter()
                    .any(|it| it.executor == "new" && it.digest.is_some())
            };
            ondue_tests::until("the new plugin", is_loaded);
            true
        };
        beside(&format!("executor B while a new {language} plugin compiles"), "", Way::Add, install, loads);
    }
}
