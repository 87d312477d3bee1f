//! A seeded, bounded fault campaign on loopback: three daemons, on one server, under Sentinel and on a Cluster, first
//! with Redis alone and then with PostgreSQL or MariaDB.
//! Usage: `chaos TASKS ROUNDS SEED`. Each round applies every fault once, in a random order, and a single round is the short
//! form. With a database, tasks come at a steady rate for as long as the faults take.
//! `ONLY` picks the campaigns that have its text in their names.

mod audit;
mod faults;
mod ledger;
mod orders;
mod shop;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ondue_tests::databases::Kind;
use ondue_tests::{built, ms, now_ms, root, within};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use faults::{Fault, Stage, Topology};
use ledger::Ledger;
use orders::Producers;

const TOPOLOGIES: [Topology; 3] = [Topology::Standalone, Topology::Sentinel, Topology::Cluster];

fn main() {
    let numbers: Vec<u64> = std::env::args().skip(1).map(|number| number.parse().expect("a number")).collect();
    let &[tasks, rounds, seed] = numbers.as_slice() else { panic!("usage: chaos TASKS ROUNDS SEED") };
    let binary = std::fs::read(built("target/release/ondue")).unwrap();

    let (mut seeds, mut passed) = (StdRng::seed_from_u64(seed), 0);
    // Each campaign has a seed of its own, so that it is the same when it is picked alone.
    let mut run = |name: &str, campaign: &dyn Fn(&mut StdRng) -> Vec<String>| {
        let mut random = StdRng::seed_from_u64(seeds.random());
        if std::env::var("ONLY").is_ok_and(|only| !name.contains(&only)) {
            return;
        }
        println!("{name}:");
        let violations = campaign(&mut random);
        assert!(violations.is_empty(), "seed {seed}: {:#?}", &violations[..violations.len().min(20)]);
        passed += 1;
    };
    let plan = |faults: Vec<Fault>, random: &mut StdRng| {
        let mut plan = faults.repeat(rounds as usize);
        plan.shuffle(random);
        plan
    };

    for topology in TOPOLOGIES {
        run(&format!("{topology:?} without a database"), &|random| {
            let stage = Stage::new(topology, None, &binary);
            campaign(stage, &plan(topology.faults(), random), tasks.div_ceil(3) as usize, random)
        });
    }
    let is_short = rounds == 1;
    for (topology, kind) in with_databases(is_short) {
        run(&format!("{topology:?} with {kind:?}"), &|random| {
            let stage = Stage::new(topology, Some(kind), &binary);
            campaign_with_database(stage, &plan(topology.faults_with_database(is_short), random), random, true)
        });
    }

    run("With the token check broken, the ledger must object", &|random| {
        // The scripts are in the binary as text, so the token check can be broken without building again.
        let (check, broken) = (b"fields.token ~= claim.token", b"fields.token == 'no token!'");
        let at = binary.windows(check.len()).position(|window| window == check).expect("the token check");
        let stage =
            Stage::new(Topology::Standalone, None, &[&binary[..at], broken, &binary[at + check.len()..]].concat());
        unless_doubled(&campaign(stage, &[Fault::FreezeAll; 2], 3000, random))
    });
    run("With the receipts broken, the ledger must object", &|random| {
        let stage = Stage::new(Topology::Standalone, Some(Kind::Postgres), &binary);
        stage.shop().break_receipts();
        unless_doubled(&campaign_with_database(stage, &[Fault::LoseCommitReplies], random, false))
    });
    assert!(passed > 0, "no campaign has the text of ONLY in its name");
    println!("chaos: {passed} passed, 0 failed");
}

/// In the short form, each database meets only one of the two kinds of failover.
fn with_databases(is_short: bool) -> Vec<(Topology, Kind)> {
    let left_out = [(Topology::Sentinel, Kind::Mysql), (Topology::Cluster, Kind::Postgres)];
    let pairs = TOPOLOGIES.into_iter().flat_map(|topology| Kind::ALL.map(|kind| (topology, kind)));
    pairs.filter(|pair| !(is_short && left_out.contains(pair))).collect()
}

fn unless_doubled(violations: &[String]) -> Vec<String> {
    let is_doubled = violations.iter().any(|violation| violation.contains("doubled"));
    if is_doubled { Vec::new() } else { vec!["the ledger saw nothing".into()] }
}

fn report(plan: &[Fault], summary: &str, violations: &[String]) {
    println!("  {} faults: {summary}; {}", plan.len(), violations.first().map_or("no violation", String::as_str));
}

fn campaign(mut stage: Stage, plan: &[Fault], tasks: usize, random: &mut StdRng) -> Vec<String> {
    let (ledger, quota) = (Ledger::new(&stage), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| ledger.produce(&quota, tasks));
        for (index, fault) in plan.iter().enumerate() {
            // Each fault meets its share of the tasks, once some of them are running.
            let (before, ran) =
                (quota.swap(tasks * (index + 1) / plan.len(), Relaxed), || stage.witness.seen().requests.len());
            let enough = ran() + (quota.load(Relaxed) - before) / 10;
            within(ms(120_000), "tasks to run", || (ran() >= enough).then_some(()));
            stage.apply(*fault, random);
        }
    });
    let violations = ledger.check(&mut stage);
    report(plan, &ledger.summary(&stage), &violations);
    violations
}

/// Sets its flag when it is dropped, as by a panic.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn campaign_with_database(mut stage: Stage, plan: &[Fault], random: &mut StdRng, keeps_evidence: bool) -> Vec<String> {
    let (producers, mut timeline) = (Producers::new(&stage), String::new());
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&producers.stop);
        for (producer, in_outbox) in [false, true, true].into_iter().enumerate() {
            let (producers, seed) = (&producers, random.random());
            scope.spawn(move || producers.run(producer, in_outbox, seed));
        }
        for fault in plan {
            let enough = stage.shop().changes() + 100;
            within(ms(120_000), "tasks to commit", || (stage.shop().changes() >= enough).then_some(()));
            let began_ms = now_ms();
            stage.apply(*fault, random);
            timeline += &format!("{fault:?} from {began_ms} to {}\n", now_ms());
        }
    });
    let orders: Vec<_> = producers.orders.into_inner().unwrap().into_values().collect();
    let audit = audit::audit(&mut stage, plan, &orders);
    report(plan, &audit.summary, &audit.violations);
    if keeps_evidence && !audit.violations.is_empty() {
        let dir = root().join(format!("target/chaos-evidence/{}", now_ms()));
        std::fs::create_dir_all(&dir).unwrap();
        let findings = format!("{timeline}\n{}\n\n{}", audit.violations.join("\n"), audit.evidence);
        std::fs::write(dir.join("findings.txt"), findings).unwrap();
        stage.save_logs(&dir);
        println!("  The evidence is in {}", dir.display());
    }
    audit.violations
}
