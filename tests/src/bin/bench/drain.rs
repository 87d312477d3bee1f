//! How fast a backlog of due tasks is completed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use ondue::task::member::Member;
use ondue::{NewTask, When};
use ondue_tests::mock::Sink;
use ondue_tests::world::{probe, task};
use ondue_tests::{World, ms, now_ms, proxy};
use serde_json::json;

use crate::peers::{self, CONCURRENCIES, Work};
use crate::rounds::{measure, ratio};
use crate::{PARAM, load, noop, scatter};

const UNITS: [&str; 4] = ["tasks/s", "µs daemon CPU", "µs Redis CPU", "ms longest script"];

#[derive(Default, Clone, Copy)]
struct Drain<'a> {
    /// The component, where it is not `noop`.
    component: Option<&'a str>,
    manifest: &'a str,
    arguments: &'a [&'a str],
    /// How many executors `e0`, `e1`... share the component, in place of the one.
    executors: usize,
    far_from_redis: bool,
    observed: bool,
}

impl Drain<'_> {
    fn rate(self, label: &str, count: usize, task: impl Fn(usize) -> NewTask) -> f64 {
        self.rate_of(label, count, |world| load(world, count, &task))
    }

    /// `fill` runs while the daemon is paused. The clock runs from its first claim or intake to the last completion.
    fn rate_of(self, label: &str, count: usize, fill: impl Fn(&World)) -> f64 {
        measure(label, UNITS, || {
            let world = World::standalone(&["--slowlog-log-slower-than", "1000", "--slowlog-max-len", "10000"]);
            let component = self.component.unwrap_or("noop");
            let mut executors = vec![if component == "probe" { "probe" } else { "noop" }.to_owned()];
            world.plugin(&executors[0], component, self.manifest);
            if self.executors > 0 {
                executors = world.aliases("e", self.executors, "noop", "");
            }
            world.pause_all(&executors);
            let mut command = world.command(&[&["run", "--log-level", "error"], self.arguments].concat());
            let address = format!("127.0.0.1:{}", ondue_tests::process::free_port());
            if self.observed {
                command.args(["--listen", &address]).env("ONDUE_TOKEN", "benchmark-token-0123");
            }
            if self.far_from_redis {
                command.env("ONDUE_REDIS", format!("redis://127.0.0.1:{}", proxy::delaying(world.redis().port, ms(1))));
            }
            let daemon = world.daemon_from(&mut command);
            fill(&world);
            world.redis().run(("SLOWLOG", "RESET"));
            world.redis().run(("CONFIG", "RESETSTAT"));

            let cpu = || [daemon.process.cpu(), world.redis().process.cpu()];
            let (before, finished) = (cpu(), AtomicBool::new(false));
            let seconds = std::thread::scope(|scope| {
                if self.observed {
                    scope.spawn(|| observe(&address, &finished));
                }
                let seconds = time_completion(&world, &executors, count);
                finished.store(true, Relaxed);
                seconds
            });
            let [daemon_us, redis_us] =
                [0, 1].map(|index| (cpu()[index] - before[index]).as_secs_f64() * 1e6 / count as f64);
            if std::env::var_os("COMMANDS").is_some() {
                print_commands(&world, count);
            }
            let counts = world.stats().counts;
            assert_eq!((counts.done, counts.running, counts.dead, counts.cancelled), (count as u64, 0, 0, 0));
            [count as f64 / seconds, daemon_us, redis_us, longest_script_ms(&world)]
        })[0]
    }
}

/// Resumes the executors, and gives the seconds from the first claim to the last completion.
pub fn time_completion(world: &World, executors: &[String], count: usize) -> f64 {
    let mut connection = world.redis().connection().unwrap();
    let fields = |state: &str| executors.iter().map(|executor| format!("{state}:{executor}")).collect::<Vec<_>>();
    let (done, started) = (fields("done"), [fields("done"), fields("running")].concat());
    let mut sum = |fields: &[String]| {
        let counts: Vec<Option<usize>> =
            redis::cmd("HMGET").arg(world.key("counts")).arg(fields).query(&mut connection).unwrap();
        counts.into_iter().flatten().sum::<usize>()
    };
    world.resume_all();
    let mut began = Instant::now();
    while sum(&started) == 0 {
        began = Instant::now();
        std::thread::sleep(ms(1));
    }
    loop {
        let (done, took) = (sum(&done), began.elapsed());
        if done >= count {
            return took.as_secs_f64();
        }
        assert!(took.as_secs() < 300, "only {done} were done");
        // Asking costs CPU too, so it is done seldom until the end is near. The first few tasks say little of when.
        let left_over_done = ((count - done) as f64 / done.max(1) as f64).min(1.0);
        std::thread::sleep(took.mul_f64(left_over_done / 3.0).clamp(ms(1), ms(50)));
    }
}

/// Where Redis's time went. `evalsha` includes the commands that scripts call.
fn print_commands(world: &World, count: usize) {
    for line in world.redis().call::<String>(("INFO", "commandstats")).lines().skip(1) {
        let parts: Vec<&str> = line.split([':', '=', ',']).collect();
        let [calls, micros] = [parts[2], parts[4]].map(|total| total.parse::<f64>().unwrap() / count as f64);
        if micros > 0.05 {
            println!("    {:<28} {calls:.3} calls, {micros:.2} µs a task", parts[0]);
        }
    }
}

fn longest_script_ms(world: &World) -> f64 {
    type Entry = (u64, u64, f64, Vec<Vec<u8>>, String, String);
    let mut entries: Vec<Entry> = world.redis().call(("SLOWLOG", "GET", 10_000));
    // Emptying a long log is slow too.
    entries.retain(|(_, _, _, words, ..)| words[0] != b"SLOWLOG");
    entries.sort_by(|a, b| b.2.total_cmp(&a.2));
    if std::env::var_os("COMMANDS").is_some() {
        for (_, _, micros, words, ..) in entries.iter().take(8) {
            println!("    {:.1} ms: {}", micros / 1000.0, words[..words.len().min(2)].join(&b' ').escape_ascii());
        }
    }
    entries.first().map_or(0.0, |entry| entry.2 / 1000.0)
}

/// What an open dashboard asks for each second, and a scrape as often.
fn observe(address: &str, finished: &AtomicBool) {
    let client = ondue_tests::http_client();
    while !finished.load(Relaxed) {
        for path in ["/v1/stats", "/v1/lateness", "/v1/daemons", "/v1/forecast", "/metrics"] {
            let response = client.get(format!("http://{address}{path}")).bearer_auth("benchmark-token-0123").send();
            response.unwrap().error_for_status().unwrap().bytes().unwrap();
        }
        std::thread::sleep(ms(1000));
    }
}

fn member(index: usize, param: &str) -> String {
    format!(r#"{{"triggerTime":{index},"triggerExecutor":"noop","param":{param}}}"#)
}

fn zadd(world: &World, count: usize, member: impl Fn(usize) -> String) {
    let mut connection = world.redis().connection().unwrap();
    for first in (0..count).step_by(1000) {
        let mut commands = redis::pipe();
        for index in first..count.min(first + 1000) {
            let member =
                Member { bytes: member(index).into_bytes(), score: (now_ms() / 1000 - scatter(index) % 600) as f64 };
            if let Some(marker) = member.decode().unwrap().marker {
                commands.set(ondue::queue::markers::Markers::name(&marker), 1);
            }
            commands.zadd(world.queue.name(), member.bytes, member.score);
        }
        commands.exec(&mut connection).unwrap();
    }
}

pub fn headline() {
    let ours = Drain::default().rate("ondue, 100,000 from add", 100_000, |_| noop());
    let steady = Drain::default().rate("ondue, 500,000 from add, trimming the history", 500_000, |_| noop());
    let member = |index| member(index, PARAM);
    let by_zadd = Drain::default().rate_of("ondue, 100,000 from ZADD", 100_000, |world| zadd(world, 100_000, member));
    let theirs = Work::of(100_000).bullmq_drain(&CONCURRENCIES);
    ratio("100,000 from add, over the faster BullMQ", ours, theirs);
    ratio("500,000 from add, over the faster BullMQ", steady, theirs);
    ratio("100,000 from ZADD, over the faster BullMQ", by_zadd, theirs);
}

pub fn with_reuse() {
    let reuse = Drain { manifest: "reuse = 10000", arguments: &["--keep-done", "0"], ..Drain::default() };
    reuse.rate("ondue, reuse and no history, 300,000", 300_000, |_| noop());
    let ours = reuse.rate("ondue, reuse and no history, 7,500", 7500, |_| noop());
    let theirs = peers::best("apalis without locks or events, batch", &[100, 500, 2000], |redis, n| {
        Work::of(7500).rust(redis, "apalis-drain", n)
    });
    ratio("over apalis", ours, theirs);
}

pub fn other_shapes() {
    let plain = Drain::default();
    let grouped =
        plain.rate("100,000 in 10,000 groups", 100_000, |index| noop().group(format!("tenant-{}", index % 10_000)));
    // Quoted, each with a group of its own and a marker. These keys' markers happen not to collide.
    let lilishop = |index: usize| {
        let key = format!("{{TIME_TRIGGER_BROADCAST}}_{}", 1_893_456_789_012_000_000 + index);
        let message = format!(
            r#"{{"triggerExecutor":"noop","triggerTime":1767225600000,"param":{PARAM},"uniqueKey":"{key}","topic":"promotion"}}"#
        );
        json!(message).to_string()
    };
    let lilishop =
        plain.rate_of("100,000 Lilishop members with markers", 100_000, |world| zadd(world, 100_000, lilishop));
    let theirs = Work::of(100_000).bullmq_drain(&CONCURRENCIES);
    ratio("groups, over the faster BullMQ", grouped, theirs);
    ratio("Lilishop, over the faster BullMQ", lilishop, theirs);
    plain.rate("100,000 with business ids and scattered due times", 100_000, |index| {
        noop().id(format!("order:{}:cancel", scatter(index))).due(When::AtMs(now_ms() - scatter(index) % 3_600_000))
    });
    let manifest = "allow_publish = [\"out\"]\nallow_schedule = [\"later\"]";
    let probing = Drain { component: Some("probe"), manifest, ..plain };
    probing.rate("100,000 that return a result", 100_000, |_| probe(json!([["value", PARAM]])));
    let retry = json!([["before_attempt", 2, "retry", "busy", 0]]);
    let retries = probing.rate("50,000 that each retry once", 50_000, |_| probe(retry.clone()));
    let theirs = peers::best("BullMQ for Node, each retried once, concurrency", &[50, 200], |redis, n| {
        Work::of(50_000).node(redis, "retry", n)[0]
    });
    ratio("retries, over BullMQ for Node", retries, theirs);
    let effects = json!([["increment", "count", 1], ["publish", "out", "$id"], ["schedule", "later", 1, 3_600_000]]);
    probing.rate("50,000 that each increment, publish and schedule", 50_000, |_| probe(effects.clone()));
}

pub fn sizes() {
    let small = &CONCURRENCIES[..];
    for (bytes, count, settings) in [
        (10, 100_000, small),
        (1000, 100_000, small),
        (4000, 50_000, &[50, 200]),
        (30_000, 20_000, &[10, 50]),
        (1 << 20, 600, &[2, 10]),
    ] {
        let param = json!("x".repeat(bytes - 2));
        let ours = Drain::default().rate(&format!("ondue, {bytes} bytes"), count, |_| task("noop", param.clone()));
        let text = param.to_string();
        let member = |index| member(index, &text);
        let by_zadd = Drain::default()
            .rate_of(&format!("ondue from ZADD, {bytes} bytes"), count, |world| zadd(world, count, member));
        let theirs = Work { param: &text, ..Work::of(count) }.bullmq_drain(settings);
        ratio(&format!("{bytes} bytes, over the faster BullMQ"), ours, theirs);
        ratio(&format!("{bytes} bytes from ZADD, over the faster BullMQ"), by_zadd, theirs);
    }
}

pub fn at_scale() {
    let (plain, count) = (Drain::default(), 300_000);
    let beside = |millions: usize| {
        plain.rate_of(&format!("300,000 beside {millions} million pending"), count, |world| {
            load(world, millions * 1_000_000, |index| noop().due(ms(3_600_000 + index as u64)));
            load(world, count, |_| noop());
        })
    };
    // Redis doubles its tables at 4.2 million entries, and moves a few over at each use. At 6 million it has finished.
    let (six, five) = (beside(6), beside(5));
    // Straight after a Redis of gigabytes has ended, scripts on a virtual machine can take several times as long.
    std::thread::sleep(ms(10_000));
    // In the middle, to be near in time to each of the others.
    let base = plain.rate("300,000, plain", count, |_| noop());
    let spread = |index| NewTask::raw(format!("e{}", index % 1000), noop().param);
    let executors = Drain { executors: 1000, ..plain }.rate("300,000 over 1,000 executors", count, spread);
    let far = Drain { far_from_redis: true, ..plain }.rate("300,000 with 1 ms to Redis", count, |_| noop());
    let fill = |world: &World| zadd(world, 100_000, |index| member(index, PARAM));
    Drain { far_from_redis: true, ..plain }.rate_of("100,000 from ZADD with 1 ms to Redis", 100_000, fill);
    let observed = Drain { observed: true, ..plain }.rate("300,000 with a dashboard and a scrape", count, |_| noop());
    for (label, rate) in [
        ("5 million pending", five),
        ("6 million pending", six),
        ("1,000 executors", executors),
        ("1 ms to Redis", far),
        ("observed", observed),
    ] {
        ratio(&format!("{label}, over the plain case"), rate, base);
    }
}

pub fn expiry() {
    measure("a million that have expired", ["tasks/s", "ms longest script"], || {
        let world = World::standalone(&["--slowlog-log-slower-than", "1000", "--slowlog-max-len", "10000"]);
        load(&world, 1_000_000, |_| noop().expires(ms(1)));
        world.redis().run(("SLOWLOG", "RESET"));
        let (began, _daemon) = (Instant::now(), world.daemon(&[]));
        assert_eq!(world.drain().dead, 1_000_000);
        [1e6 / began.elapsed().as_secs_f64(), longest_script_ms(&world)]
    });
}

pub fn languages() {
    for (component, count) in
        [("c/example", 100_000), ("go/example", 20_000), ("js/noop", 20_000), ("python/noop", 5000)]
    {
        let fresh = Drain { component: Some(component), manifest: "[config]\nquiet = true", ..Drain::default() };
        fresh.rate(&format!("{component}, a fresh instance each"), count, |_| noop());
    }
    let theirs = Work::of(100_000).node_drain(&CONCURRENCIES);
    for component in ["js/noop", "python/noop"] {
        let reuse = Drain { component: Some(component), manifest: "reuse = 1000", ..Drain::default() };
        let rate = reuse.rate(&format!("{component}, reuse = 1000"), 100_000, |_| noop());
        ratio(&format!("{component} with reuse, over BullMQ for Node"), rate, theirs);
    }
}

pub fn webhook() {
    let (sink, count) = (Sink::default(), 50_000);
    let url = format!("http://127.0.0.1:{}", sink.port);
    let mut ours = f64::NAN;
    for (label, reuse) in [("ondue's webhook with reuse = 1000", 1000), ("ondue's webhook", 1)] {
        let manifest = format!("reuse = {reuse}\nallow_http = [\"{url}\"]\n[config]\nurl = \"{url}/hook\"");
        ours = Drain { component: Some("webhook"), manifest: &manifest, ..Drain::default() }
            .rate(label, count, |_| noop());
    }
    let theirs = peers::best("BullMQ for Node, POST with keep-alive, concurrency", &[50, 200], |redis, n| {
        Work { url: &url, ..Work::of(count) }.node(redis, "drain", n)[0]
    });
    ratio("a fresh instance each, over BullMQ for Node", ours, theirs);
    assert!(ours.is_nan() || sink.requests() >= count);
}
