//! Planned failovers, in which the old primary stays up.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ondue::{Durability, Options, Queue};
use ondue_tests::servers::{self, Sentinels};

use crate::prelude::*;

/// Adds at-most-once tasks through long-lived clients, under each durability, all through the failover. Each task that
/// was acknowledged must run exactly once.
fn nothing_is_lost_or_repeated(world: &World, fail_over: impl FnOnce()) {
    let (mock, is_over) = (Mock::default(), AtomicBool::new(false));
    world.plugin("probe", "probe", &format!("{}delivery = \"at-most-once\"\nmemory = \"8MiB\"", mock.grant()));
    let _daemon = world.daemon(&[]);
    let produce = |durability: Durability, pause_ms| {
        let mut options = Options::default();
        options.durability = durability;
        let (queue, mut acknowledged) =
            (block_on(Queue::connect_with(&world.url, "ondue", options)).unwrap(), Vec::new());
        while !is_over.load(Relaxed) {
            match block_on(queue.add(probe(json!([["http", "POST", mock.url("/slow/20"), "$id"]])))) {
                Ok(added) => acknowledged.push(added.id),
                // The new primary has no replica at first.
                Err(error) => assert_eq!(error, ondue::Error::Unconfirmed("a replica")),
            }
            std::thread::sleep(ms(pause_ms));
        }
        acknowledged
    };
    let acknowledged: Vec<String> = std::thread::scope(|scope| {
        // The last is idle for long enough between its adds to stop asking the Sentinels.
        let producers = [(Durability::Primary, 10), (Durability::Replica, 10), (Durability::Primary, 450)];
        let producers = producers.map(|(durability, pause_ms)| scope.spawn(move || produce(durability, pause_ms)));
        until("tasks to run", || mock.requests().len() > 50);
        fail_over();
        let before = mock.requests().len();
        until("tasks to run again", || mock.requests().len() > before + 50);
        is_over.store(true, Relaxed);
        producers.into_iter().flat_map(|producer| producer.join().unwrap()).collect()
    });
    assert_eq!(world.drain().dead, 0);
    let (runs, ran) = (mock.bodies().len(), BTreeSet::from_iter(mock.bodies()));
    let lost: Vec<_> = acknowledged.iter().filter(|id| !ran.contains(*id)).collect();
    assert_eq!((lost.len(), runs - ran.len()), (0, 0), "lost and repeated, of {}", acknowledged.len());
}

/// The second replica goes on confirming the old primary's writes after the first has been promoted. And the URL does
/// not name the Sentinel that leads.
#[test]
fn a_planned_sentinel_failover_loses_no_add_and_repeats_no_task() {
    let (sentinels, servers) = Sentinels::start(2, &[]);
    let world = World::on(servers, format!("redis+sentinel://127.0.0.1:{}/main", sentinels.0[0].port), "ondue");
    nothing_is_lost_or_repeated(&world, || {
        std::thread::scope(|scope| {
            scope.spawn(|| sentinels.fail_over(&world.servers));
            until("the switch", || sentinels.primary_port() != world.servers[0].port);
            assert!(world.servers[0].is_primary());
            let id = world.ondue(&["add", "other"]).exits(0).stdout;
            let new = world.servers.iter().find(|server| server.port == sentinels.primary_port()).unwrap();
            assert!(new.call::<bool>(("HEXISTS", world.key("tasks"), id.trim())));
            world.ondue(&["delete", id.trim()]).exits(0);
        });
    });
}

#[test]
fn a_planned_cluster_failover_loses_no_add_and_repeats_no_task() {
    let nodes = servers::cluster(true, &[]);
    let url = nodes[0].url();
    let world = World::on(nodes, url, "ondue");
    nothing_is_lost_or_repeated(&world, || servers::hand_over(&world.servers, "ondue"));
}

#[test]
fn sentinels_that_are_frozen_gone_or_strict_stop_nothing() {
    let (mut sentinels, servers) = Sentinels::start(1, &[]);
    let user = "ACL SETUSER app on >secret +sentinel|get-master-addr-by-name";
    sentinels.0.iter().for_each(|sentinel| sentinel.run(user.split(' ').collect::<Vec<_>>()));
    let world = World::on(servers, sentinels.url() + "?sentinel_username=app&sentinel_password=secret", "ondue");
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&[]);
    sentinels.0[0].process.signal(Signal::STOP);
    world.ondue(&["add", "probe", "[]", "--wait"]).exits(0);
    sentinels.0.iter_mut().for_each(|sentinel| sentinel.process.kill());
    world.run(probe(json!([])), State::Done);
    world.redis().run(("CLIENT", "KILL", "TYPE", "normal"));
    world.run(probe(json!([])), State::Done);
    assert_has!(world.ondue(&["stats"]).exits(1).stderr, "Sentinel for main");
}

#[test]
fn a_daemons_queues_share_one_connection_to_each_sentinel() {
    let (sentinels, servers) = Sentinels::start(1, &[]);
    let world = World::on(servers, sentinels.url(), "ondue");
    let clients = || sentinels.0[0].info::<u64>("connected_clients").unwrap();
    let (before, queues) = (clients(), (0..30).map(|n| format!(",q{n}")).collect::<String>());
    let daemon = world.daemon(&["--queue", &format!("ondue{queues}")]);
    assert_logs!(daemon, "q29");
    assert!(clients() < before + 5);
}

#[test]
fn a_failover_that_is_stuck_holds_up_only_the_changes_that_must_not_be_lost() {
    let (sentinels, servers) = Sentinels::start(2, &[]);
    servers.iter().for_each(|server| server.run(("ACL", "SETUSER", "default", "-slaveof", "-replicaof")));
    sentinels.0.iter().for_each(|sentinel| sentinel.run(("SENTINEL", "SET", "main", "failover-timeout", 600_000)));
    let world = World::on(servers, sentinels.url(), "ondue");
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&[]);
    until("the failover to begin", || sentinels.0[0].try_call::<()>(("SENTINEL", "FAILOVER", "main")).is_ok());
    world.run(probe(json!([])), State::Done);
    assert_has!(world.ondue(&["add", "other", "--durability", "replica"]).exits(1).stderr, "failover-timeout");
    assert_eq!(world.stats().counts.scheduled, 0);
}
