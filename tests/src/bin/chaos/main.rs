//! A seeded, bounded fault campaign on loopback: three daemons, on one server, under Sentinel and on a Cluster.
//! Usage: `chaos TASKS ROUNDS SEED`. Each round applies every fault once, in a random order.

mod faults;
mod ledger;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ondue_tests::{built, ms, within};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use faults::{Fault, Stage, Topology};
use ledger::Ledger;

fn main() {
    let numbers: Vec<u64> = std::env::args().skip(1).map(|number| number.parse().expect("a number")).collect();
    let &[tasks, rounds, seed] = numbers.as_slice() else { panic!("usage: chaos TASKS ROUNDS SEED") };
    let mut random = StdRng::seed_from_u64(seed);
    let binary = std::fs::read(built("target/release/ondue")).unwrap();

    let mut violations = Vec::new();
    for topology in [Topology::Standalone, Topology::Sentinel, Topology::Cluster] {
        let mut plan = topology.faults().repeat(rounds as usize);
        plan.shuffle(&mut random);
        violations.extend(campaign(topology, &binary, &plan, tasks.div_ceil(3) as usize, &mut random));
    }
    assert!(violations.is_empty(), "seed {seed}: {violations:#?}");

    // The scripts are in the binary as text, so the token check can be broken without building again.
    let (check, broken) = (b"fields.token ~= claim.token", b"fields.token == 'no token!'");
    let at = binary.windows(check.len()).position(|window| window == check).expect("the token check");
    let binary = [&binary[..at], broken, &binary[at + check.len()..]].concat();
    println!("With the token check broken, the checker must object:");
    let violations = campaign(Topology::Standalone, &binary, &[Fault::FreezeAll; 2], 3000, &mut random);
    assert!(violations.iter().any(|violation| violation.contains("doubled")), "the checker saw nothing");
    println!("chaos: 4 passed, 0 failed");
}

fn campaign(topology: Topology, binary: &[u8], plan: &[Fault], tasks: usize, random: &mut StdRng) -> Vec<String> {
    let mut stage = Stage::new(topology, binary);
    let (ledger, quota) = (Ledger::new(&stage, topology == Topology::Standalone), AtomicUsize::new(0));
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
    println!(
        "{topology:?}, {} faults: {}; {}",
        plan.len(),
        ledger.summary(&stage),
        violations.first().map_or("no violation", String::as_str)
    );
    violations
}
