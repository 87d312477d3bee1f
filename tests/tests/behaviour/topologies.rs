//! ACL users, Sentinel and Cluster.

use ondue::Queue;
use ondue_tests::api::Api;
use ondue_tests::servers::{self, Redis, Sentinels};

use crate::prelude::*;

const GRANTS: &str = "allow_publish = [\"out\"]\nallow_schedule = [\"probe\"]";

/// Every command that uses Redis, and a daemon, with these variables.
pub fn everything_works(world: &World, variables: &[(&str, &str)]) {
    world.plugin("probe", "probe", GRANTS);
    let daemon = world.daemon_from(world.command(&["run", "--lease", "500ms"]).envs(variables.iter().copied()));
    let steps = r#"[["get","a"],["set","a","1",9],["increment","b",1],["publish","out","x"],["schedule","probe",[]]]"#;
    let lines = format!(
        "add probe {steps} --wait --group g --expires 1h; add probe [] --id t --in 1h; show t; move t --in 2h; list; stats; plugins; cancel t; \
         pause probe; retry t; delete --state scheduled; resume probe; cron add c @daily probe; cron list; cron next c; cron remove c; export; doctor"
    );
    for line in lines.split("; ") {
        Output::of(world.command(&line.split(' ').collect::<Vec<_>>()).envs(variables.iter().copied()), b"").exits(0);
    }
    let member = r#"{"triggerExecutor": "probe", "triggerTime": 1, "uniqueKey": "k", "topic": "t", "taskId": "z", "param": [["sleep", 700]]}"#;
    let marker = ondue::Member { bytes: member.into(), score: 0.0 }.decode().unwrap().marker.unwrap();
    let marker = ondue::queue::markers::Markers::name(&marker);
    world.redis_for(&marker).run(("SET", &marker, 1));
    world.zadd(1, member);
    world.wait_for("z", State::Done);
    assert!(!daemon.log().contains("WARN") && !daemon.log().contains("ERROR"), "{}", daemon.log());
}

/// The command that makes the user `ondue`, with the password `PASSWORD`.
pub fn documented_acl() -> Vec<String> {
    let page = std::fs::read_to_string(ondue_tests::root().join("docs/redis.md")).unwrap();
    page[page.find("ACL SETUSER").unwrap()..].split("```").next().unwrap().split_whitespace().map(Into::into).collect()
}

#[test]
fn everything_works_with_the_documented_least_privileges() {
    let world = World::default();
    world.servers.iter().for_each(|server| server.run(documented_acl()));
    everything_works(&world, &[("ONDUE_REDIS", &world.url.replace("//", "//ondue:PASSWORD@"))]);
    // All that is denied is the look for the queue's key as Java serializes it.
    for denial in world.servers.iter().flat_map(|server| server.call::<Vec<redis::Value>>(("ACL", "LOG"))) {
        assert_has!(format!("{denial:?}"), "172, 237");
    }
}

#[test]
fn through_sentinel_a_failover_costs_no_attempt() {
    let ((sentinels, servers), mock) = (Sentinels::start(1, &[]), Mock::default());
    let mut world = World::on(servers, sentinels.url(), "ondue");
    everything_works(&world, &[]);
    world.plugin("gated", "probe", &mock.grant());
    let _daemon = world.daemon(&["--lease", "3s"]);
    let id = world.add(task("gated", json!([at_gate(&mock)])));
    mock.wait_for_open(1);
    world.redis().run(("SET", "fence", 1));
    until("the replica to catch up", || world.servers[1].call(("EXISTS", "fence")));

    world.servers[0].process.kill();
    until("the failover", || sentinels.primary_port() == world.servers[1].port);
    mock.open_gate();
    let task = world.wait_for(&id, State::Done);
    assert_eq!((task.attempts, task.lost_leases, mock.requests().len()), (1, 0, 1));
    world.run(probe(json!([])), State::Done);
}

#[test]
fn a_primary_that_has_become_a_replica_is_an_outage_even_inside_a_script() {
    let (world, other) = (World::standalone(&[]), Redis::start(&[]));
    world.plugin("probe", "probe", "");
    let daemon = world.daemon(&[]);
    other.run(("REPLICAOF", "127.0.0.1", world.redis().port));
    let id = world.add(probe(json!([])).due(ms(1500)));
    until("the copy", || other.try_call(("EXISTS", world.key("tasks"))) == Ok(true));
    other.run(("REPLICAOF", "NO", "ONE"));
    world.redis().run(("REPLICAOF", "127.0.0.1", other.port));
    daemon.wait_for_log("READONLY");
    assert_logs!(daemon, "cannot reach Redis");
    until("the sync", || world.redis().is_synced_replica());
    world.redis().run(("REPLICAOF", "NO", "ONE"));
    assert_eq!(world.wait_for(&id, State::Done).attempts, 1);
}

#[test]
fn on_a_cluster_a_primary_that_is_down_stalls_only_its_own_queues() {
    let nodes = servers::cluster(false, &[]);
    let names = ["b", "c", "a"];
    assert_eq!(names.map(|name| servers::owner(&nodes, name)), [0, 1, 2]);
    let url = nodes[0].url();
    let world = World::on(nodes, url, "a");
    everything_works(&world, &[]);
    let api = Api::start(&world, &mut world.command(&["run", "--queue", "a,b,c", "--slots", "8"]));
    let listed = world.ondue(&["stats", "--json", "--queue", "b,c,a"]).exits(0).json_lines();
    assert!(
        listed.iter().zip(&world.servers).all(|(stats, node)| stats["server"] == format!("127.0.0.1:{}", node.port))
    );
    assert_eq!(api.get("/v1/queues")[2]["server"], listed[1]["server"]);

    let stalled = block_on(Queue::connect(&world.url, "c")).unwrap();
    block_on(stalled.add_all(&vec![probe(json!([["sleep", 1]])); 2000])).unwrap();
    world.servers[1].process.signal(Signal::STOP);
    world.add_all((0..300).map(|_| probe(json!([]))));
    world.drain();
    let partial = world.ondue(&["stats", "--queue", "a,c"]).exits(1);
    assert!(
        partial.stdout.contains("queue a") && partial.stderr.contains("queue c: cannot reach Redis"),
        "{partial:?}"
    );
    world.servers[1].process.signal(Signal::CONT);
    until("the stalled queue", || block_on(stalled.stats()).is_ok_and(|stats| stats.counts.done == 2000));
}

#[test]
fn resharding_under_load_fails_no_task() {
    let nodes = servers::cluster(false, &[]);
    let url = nodes[0].url();
    let world = World::on(nodes, url, "a");
    world.plugin("probe", "probe", GRANTS);
    let _daemon = world.daemon(&[]);
    for (from, to) in [(2, 1), (1, 0)] {
        world.add_all((0..3000).map(|_| probe(json!([["sleep", 100], ["publish", "out", "x"]]))));
        servers::move_slot("a", &world.servers[from], &world.servers[to], &world.servers);
    }
    assert_eq!((world.drain().done, world.published("out").len()), (6000, 6000));
    assert!(world.list(State::Done).iter().all(|task| task.attempts == 1));
}
