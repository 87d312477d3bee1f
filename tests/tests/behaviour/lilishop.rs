//! Serving Lilishop's queue with its producers unchanged.

use ondue::queue::markers::{Markers, Mode, Verdict};
use ondue::{KeyEncoding, Member, Options, Queue};
use ondue_tests::root;

use crate::prelude::*;

fn shop() -> World {
    let world = World::with("PROMOTION", &[]);
    world.plugin("probe", "probe", "allow_publish = [\"ran\"]");
    world
}

/// A quoted message for the probe, and its marker's key.
fn message(executor: &str, unique_key: &str, time: u64, param: Value) -> (String, String) {
    let text = json!({ "triggerExecutor": executor, "triggerTime": time, "uniqueKey": unique_key, "topic": "t", "param": param });
    let member = json!(text.to_string()).to_string();
    let marker = Member { bytes: member.clone().into(), score: 0.0 }.decode().unwrap().marker.unwrap();
    (member, Markers::name(&marker))
}

fn produce(world: &World, score: u64, (member, marker): &(String, String)) {
    world.redis_for(marker).run(("SET", marker, 1));
    world.zadd(score, member);
}

fn exists(world: &World, key: &str) -> bool {
    world.redis_for(key).call(("EXISTS", key))
}

#[test]
fn every_sample_decodes_as_java_wrote_it() {
    let (world, samples) = (shop(), std::fs::read_to_string(root().join("tests/lilishop/members.jsonl")).unwrap());
    let samples: Vec<Value> = samples.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    samples
        .iter()
        .filter_map(|sample| sample["executor"].as_str())
        .for_each(|executor| world.plugin(executor, "echo", ""));
    let _daemon = world.daemon(&[]);
    for sample in samples {
        let bytes = data_encoding::BASE64.decode(sample["member_base64"].as_str().unwrap().as_bytes()).unwrap();
        let marker = sample["marker"].as_str();
        marker.inspect(|marker| world.redis_for(marker).run(("SET", marker, 1)));
        world.zadd(sample["score"].as_u64(), &bytes);
        world.drain();
        let state = if sample["executor"].is_null() { State::Dead } else { State::Done };
        let task = world
            .list(state)
            .into_iter()
            .find(|task| task.member.as_ref().unwrap().bytes == bytes)
            .unwrap_or_else(|| panic!("{sample}"));
        if state == State::Done {
            let echoed = if task.result.is_some() { result(&task) } else { Value::Null };
            assert_eq!(
                [&json!(task.executor), &echoed, &json!(task.due_ms)],
                [&sample["executor"], &sample["param"], &sample["due_ms"]]
            );
            assert!(!marker.is_some_and(|marker| exists(&world, marker)));
        }
    }
}

#[test]
fn a_java_producers_adds_edits_and_deletes_hold_with_each_serializer() {
    let jars = ["core", "databind", "annotations"].map(|name| format!("/usr/share/java/jackson-{name}.jar")).join(":");
    for serializer in ["string", "jackson", "jdk"] {
        let (redis, mock) = (ondue_tests::servers::Redis::start(&[]), Mock::default());
        let (url, port) = (redis.url(), redis.port.to_string());
        let mut world = World::on(vec![redis], url, "PROMOTION");
        let manifest = format!("{}[config]\nurl = \"{}\"\nbody = \"message\"", mock.grant(), mock.url("/"));
        world.plugin("promotionTimeTriggerExecutor", "webhook", &manifest);
        let source = root().join("tests/lilishop/Producer.java");
        Output::of(world.program("java").args(["-cp", &jars]).arg(source).args([&port, serializer]), b"").exits(0);

        if serializer == "jdk" {
            world.daemon(&[]).wait_for_log("--key-encoding jdk");
            world.write("ondue.toml", "[queues.PROMOTION]\nkey_encoding = \"jdk\"");
            let mut options = Options::default();
            options.key_encoding = KeyEncoding::Jdk;
            world.queue = block_on(Queue::connect_with(&world.url, "PROMOTION", options)).unwrap();
        }
        assert_eq!(world.ondue(&["list", "--match", "kept 🎉", "--json"]).json()["state"], "incoming");
        let _daemon = world.daemon(&[]);
        let counts = world.drain();
        assert_eq!((counts.done, counts.cancelled, counts.dead), (4, 3, 0), "{serializer}");

        let messages: Vec<Value> = mock.bodies().iter().map(|body| serde_json::from_str(body).unwrap()).collect();
        let mut notes: Vec<&str> =
            messages.iter().map(|message| &message["param"]["note"].as_str().unwrap()[..4]).collect();
        notes.sort();
        assert_eq!(notes, ["afte", "kept", "long", "twin"]);
        assert!(
            messages
                .iter()
                .all(|message| message["topic"] == "shop" && message["param"]["id"] == 1_893_456_789_012_345_679_u64)
        );
        assert!(mock.bodies().iter().all(|body| body.contains('🎉')));
        assert_eq!(world.list(State::Cancelled).iter().filter(|task| error(task).contains("edited twin")).count(), 1);
    }
}

#[test]
fn a_cancel_holds_for_a_task_that_had_to_wait_and_retry_can_still_run_it() {
    let world = shop();
    let _daemon = world.daemon(&[]);
    let task = message("late-plugin", "key-1", 1, json!([["info"]]));
    produce(&world, 1, &task);
    world.wait_for_counts(|counts| counts.scheduled == 1);
    world.redis_for(&task.1).run(("DEL", &task.1));
    world.plugin("late-plugin", "probe", "");
    world.drain();
    let cancelled = world.ondue(&["list", "--match", "key-1", "--json"]).json();
    assert_eq!(
        (&cancelled["state"], &cancelled["attempts"], &cancelled["group"]),
        (&json!("cancelled"), &json!(0), &json!("key-1"))
    );
    assert_has!(cancelled["error"], task.1.as_str(), "missing");

    let id = cancelled["id"].as_str().unwrap();
    world.ondue(&["retry", id]).exits(0);
    assert_has!(
        result(&world.wait_for(id, State::Done))[0]["message"].as_str().unwrap(),
        r#""triggerTime":1"#,
        r#""topic":"t""#
    );
}

#[test]
fn a_retried_start_needs_no_marker_and_lands_before_its_end() {
    let world = shop();
    produce(
        &world,
        1,
        &message(
            "probe",
            "broadcast",
            1,
            json!([["before_attempt", 3, "retry", "busy", 50], ["publish", "ran", "start"]]),
        ),
    );
    produce(&world, 2, &message("probe", "broadcast", 2, json!([["publish", "ran", "end"]])));
    let _daemon = world.daemon(&[]);
    world.drain();
    assert_eq!(world.published("ran"), ["start", "end"]);
    until("the passes to go", || !exists(&world, "{rocketmq_trigger}:ondue:passes"));
}

#[test]
fn a_hash_collision_is_a_dead_task_with_that_reason() {
    let world = shop();
    let executor = "broadcastTimeTriggerExecutor";
    world.plugin(executor, "noop", "");
    let first = message(executor, "{TIME_TRIGGER_BROADCAST}_1893466896014565916", 1_768_673_600_000, json!(1));
    let second = message(executor, "{TIME_TRIGGER_BROADCAST}_1893520848745630858", 1_769_233_440_000, json!(2));
    assert_eq!([&first.1, &second.1], ["{rocketmq_trigger}_1691407901"; 2]);
    produce(&world, 1, &first);
    produce(&world, 2, &second);
    let _daemon = world.daemon(&[]);
    assert_eq!(world.drain().done, 1);
    assert_has!(error(&world.list(State::Dead)[0]), "hash collision");
}

#[test]
fn a_task_that_took_its_marker_may_run_again_after_its_receipt_has_gone() {
    let (world, (member, marker)) = (shop(), message("probe", "k", 1, json!([])));
    let subject = Member { bytes: member.into(), score: 0.0 }.decode().unwrap().marker.unwrap();
    let (markers, winner, twin) =
        (Markers::new(&world.queue, Mode::Consume), ondue::task::Key::next(), ondue::task::Key::next());
    let check = || block_on(markers.check(&[(winner, &subject), (twin, &subject)], 3_600_000)).unwrap();
    world.redis_for(&marker).run(("SET", &marker, 1));
    assert_eq!(check(), [Verdict::Run, Verdict::Twin(winner.to_string())]);
    let receipt = "{rocketmq_trigger}:ondue:receipts:1".to_owned();
    assert!(world.redis_for(&receipt).call::<i64>(("TTL", &receipt)) > 0);
    world.redis_for(&receipt).run(("DEL", &receipt));
    assert_eq!(check(), [Verdict::Run, Verdict::Missing]);
}

#[test]
fn crashes_and_races_neither_lose_a_task_nor_run_a_cancelled_one() {
    let world = shop();
    let mut markers = world.redis_for("{rocketmq_trigger}").connection().unwrap();
    let start = || world.daemon(&["--lease", "1s", "--log-level", "warn"]);
    let mut daemons = [start(), start()];
    for round in 0..4 {
        let mut members = Vec::new();
        for n in round * 900..(round + 1) * 900 {
            let key = format!("key-{n:05}");
            let twin = |wait| message("probe", &key, 1, json!([["sleep", wait], ["publish", "ran", key]]));
            if n % 3 > 0 {
                redis::cmd("SET").arg(twin(20).1).arg(1).exec(&mut markers).unwrap();
            }
            members.extend([(1, twin(20).0), (1, twin(21).0)]);
        }
        world.redis().run(("ZADD", "PROMOTION", members));
        world.wait_for_counts(|counts| counts.running > 0);
        daemons[round % 2].process.kill();
        daemons[round % 2] = start();
    }
    let counts = world.drain();
    let mut ran = world.published("ran");
    ran.sort();
    assert_eq!(ran, (0..3600).filter(|n| n % 3 > 0).map(|n| format!("key-{n:05}")).collect::<Vec<_>>());
    assert_eq!((counts.cancelled, counts.dead), (4800, 0));
}

#[test]
fn markers_can_be_kept_for_the_java_consumer_or_ignored() {
    let world = shop();
    world.plugin("forward", "forward", "allow_publish = [\"java\"]\n[config]\nstream = \"java\"\nbody = \"message\"");
    let (marked, unmarked) = (message("forward", "a", 1, json!(1)), message("forward", "b", 1, json!(2)));
    produce(&world, 1, &marked);
    world.zadd(1, &unmarked.0);
    let mut daemon = world.daemon(&["--markers", "keep"]);
    assert_eq!((world.drain().cancelled, exists(&world, &marked.1)), (1, true));
    assert_eq!(json!(world.stream("java")[0]["message"]).to_string(), marked.0);
    daemon.stop();

    world.write("ondue.toml", "[queues.PROMOTION]\nmarkers = \"off\"");
    world.zadd(1, &unmarked.0);
    let _daemon = world.daemon(&[]);
    assert_eq!(world.drain().done, 2);
}

#[test]
fn going_back_to_java_pauses_the_intake_and_exports_what_remains() {
    let world = shop();
    let mut daemon = world.daemon(&[]);
    let retrying = message("probe", "retrying", 1, json!([["retry", "busy", 3_600_000]]));
    let (unserved, deleted) = (message("absent", "unserved", 1, json!(1)), message("absent", "deleted", 1, json!(1)));
    [&retrying, &unserved].iter().for_each(|task| produce(&world, 1_767_225_600, task));
    world.zadd(1_767_225_600, &deleted.0);
    until("a failed attempt", || world.list(State::Scheduled).iter().any(|task| task.error.is_some()));

    world.ondue(&["pause", "--intake"]).exits(0);
    let held = message("probe", "held", 1, json!([]));
    produce(&world, 1, &held);
    world.run(probe(json!([])).due(ms(300)), State::Done);
    assert_eq!((world.stats().counts.incoming, world.stats().intake_paused), (1, true));
    daemon.stop();

    let exported = world.ondue(&["export"]).exits(0).json_lines();
    assert_eq!(exported.len(), 3);
    assert!(exported.contains(&json!({ "member": retrying.0, "score": 1_767_225_600 })));
    // One command at a time, since on a Cluster the markers are on another node.
    let commands = world.ondue(&["export", "--resp"]).exits(0).stdout;
    let (mut parser, mut bytes) = (redis::Parser::new(), commands.as_bytes());
    while let Ok(command) = parser.parse_value(&mut bytes) {
        let command: Vec<String> = redis::from_redis_value(command).unwrap();
        world.redis_for(&command[1]).run(&command);
    }
    assert_eq!(world.redis().call::<u64>(("ZCARD", "PROMOTION")), 4);
    assert_eq!([&retrying, &unserved, &deleted].map(|task| exists(&world, &task.1)), [true, true, false]);
}

#[test]
fn a_task_with_a_marker_and_one_attempt_outlasts_a_mistake_in_the_manifest() {
    let (world, mock) = (shop(), Mock::default());
    let manifest = |body: &str| {
        let limits = "delivery = \"at-most-once\"\nattempts = 1";
        format!("{}{limits}\n[config]\nurl = \"{}\"\nbody = \"{body}\"", mock.grant(), mock.url("/"))
    };
    world.plugin("hook", "webhook", &manifest("mesage"));
    produce(&world, now_ms() / 1000, &message("hook", "key", 1, json!(1)));
    let daemon = world.daemon(&[]);
    daemon.wait_for_log("config body is");
    world.write("plugins/hook.toml", manifest("message"));
    assert_eq!((world.drain().done, mock.requests().len()), (1, 1));
}

const SHOPS_KEY: &str = "whsec_dGhlIHNob3AncyBrZXk=";
const OTHER_KEY: &str = "whsec_YW5vdGhlciBrZXk=";

/// The guide's filter inside `tests/lilishop/Shop.java`, and the guide's manifests pointed at it.
struct Recipe {
    java: ondue_tests::Daemon,
    world: World,
    origin: String,
    executors: Vec<String>,
}

impl Recipe {
    fn follow() -> Self {
        let (world, port) = (shop(), ondue_tests::process::free_port());
        let (origin, mut executors) = (format!("http://127.0.0.1:{port}"), Vec::new());
        world.plugin("webhook", "webhook", "");
        let files = std::fs::read_dir(root().join("deploy/lilishop")).unwrap().map(|file| file.unwrap().path());
        for path in files.filter(|path| path.extension().is_some_and(|extension| extension == "toml")) {
            let executor = path.file_stem().unwrap().to_str().unwrap().to_owned();
            let manifest = std::fs::read_to_string(&path).unwrap().replace("http://127.0.0.1:8886", &origin);
            world.write(&format!("plugins/{executor}.toml"), manifest);
            executors.push(executor);
        }

        let jars = [
            ("jackson", &["core", "databind", "annotations"][..]),
            ("jetty9", &["server", "servlet", "security", "http", "io", "util"]),
            ("spring3", &["core", "beans", "aop", "context", "expression", "web", "web.servlet"]),
            ("servlet", &["api"]),
            ("commons", &["logging"]),
        ];
        let mut class_path = "classes".to_owned();
        for (family, parts) in jars {
            for part in parts {
                class_path +=
                    &format!(":{}", ondue_tests::built(&format!("/usr/share/java/{family}-{part}.jar")).display());
            }
        }
        let mut javac = world.program("javac");
        javac.args(["-Xlint:all,-path", "-Werror", "-cp", &class_path, "-d", "classes"]);
        javac.arg(root().join("deploy/lilishop/TimeTriggerFilter.java"));
        javac.args(["Shop.java", "TimeTriggerExecutor.java"].map(|file| root().join("tests/lilishop").join(file)));
        Output::of(&mut javac, b"").exits(0);
        let mut command = world.program("java");
        command.args(["-cp", &class_path, "cn.lili.trigger.Shop", &port.to_string()]).args(&executors);
        let java = world.spawn(command.env("TRIGGER_SIGNING_KEY", SHOPS_KEY));
        java.wait_for_log("the shop is open");
        Self { java, world, origin, executors }
    }

    fn daemon(&self, keys: &str) -> ondue_tests::Daemon {
        self.world.daemon_from(self.world.command(&["run"]).env("TRIGGER_SIGNING_KEY", keys))
    }

    /// Each task that the shop has completed, as its executor and its `param`.
    fn ran(&self) -> Vec<String> {
        let mut ran: Vec<_> =
            self.java.log().lines().filter_map(|line| Some(line.strip_prefix("ran ")?.into())).collect();
        ran.sort();
        ran
    }

    fn post(&self, path: &str, body: &str) -> (u16, String) {
        let request = ondue_tests::http_client().post(format!("{}{path}", self.origin)).body(body.to_owned());
        let response = request.header("content-type", "application/json").send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    }

    #[track_caller]
    fn wait_for_error(&self, text: &str) {
        let has_it = |task: &Task| task.error.as_ref().is_some_and(|error| error.contains(text));
        until(text, || self.world.list(State::Scheduled).iter().any(has_it));
    }
}

#[test]
fn the_recipe_runs_each_task_in_a_shop_that_rewrites_bodies_and_turns_exceptions_into_400() {
    let recipe = Recipe::follow();
    let (world, mut expected) = (&recipe.world, Vec::new());
    assert_eq!(recipe.post("/open/echo", r#"{"b": 1, "a": 2}"#), (200, r#"{"a":2,"b":1}"#.into()));
    assert_eq!(recipe.post("/open/throw", "{}").0, 400);

    let steady = json!({ "id": 1_893_456_789_012_345_679_u64, "name": "<b>秒杀</b>" });
    for executor in &recipe.executors {
        for (key, param) in [("steady", &steady), ("flaky", &json!({ "flaky": true }))] {
            produce(world, 1, &message(executor, key, 1, param.clone()));
            expected.push(format!("{executor} {param}"));
        }
    }
    let _daemon = recipe.daemon(SHOPS_KEY);
    assert_eq!(world.drain().done, 10);
    expected.sort();
    assert_eq!(recipe.ran(), expected);
    let failures: Vec<_> = world.list(State::Done).iter().flat_map(|task| world.show(&task.id).failures).collect();
    assert_eq!(failures.len(), 5);
    failures.iter().for_each(|failure| assert_has!(failure.error, "HTTP 500", "the database is away"));

    // A shop that takes the call in a controller answers 400 for its own faults, and those are retried too.
    let path = "plugins/promotionTimeTriggerExecutor.toml";
    let manifest = std::fs::read_to_string(world.path(path)).unwrap();
    world.write("plugins/controller.toml", manifest.replace("/internal/time-trigger", "/open/throw"));
    produce(world, 1, &message("controller", "key", 1, json!({})));
    recipe.wait_for_error("HTTP 400");
}

#[test]
fn the_recipe_runs_only_signed_calls_and_loses_none_over_a_change_of_key() {
    let recipe = Recipe::follow();
    let unsigned = json!({ "triggerExecutor": "couponActivityExecutor", "param": {} });
    assert_eq!(recipe.post("/internal/time-trigger", &unsigned.to_string()).0, 401);

    produce(&recipe.world, 1, &message("couponActivityExecutor", "key", 1, json!({ "id": 1 })));
    let mut daemon = recipe.daemon(OTHER_KEY);
    recipe.wait_for_error("HTTP 401 Unauthorized the signature is wrong");
    daemon.stop();
    assert!(recipe.ran().is_empty());

    let _daemon = recipe.daemon(&format!("{OTHER_KEY} {SHOPS_KEY}"));
    assert_eq!(recipe.world.drain().done, 1);
    assert_eq!(recipe.ran(), [r#"couponActivityExecutor {"id":1}"#]);
}
