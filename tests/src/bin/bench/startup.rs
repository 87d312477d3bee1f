//! A daemon with the Rust examples loaded: starting, idling, and taking a new version of a plugin.

use std::time::Instant;

use ondue::{State, When};
use ondue_tests::{World, component, ms, now_ms, sha256};

use crate::noop;
use crate::rounds::measure;

fn world_with_examples() -> World {
    let world = World::standalone(&[]);
    for example in ["echo", "noop", "forward", "webhook", "order-cancel", "promotion"] {
        world.plugin(example, example, "");
    }
    world
}

pub fn run() {
    measure("from a warm start to the first task's end", ["ms"], || {
        let world = world_with_examples();
        world.daemon(&[]).stop();
        let (id, began) = (world.add(noop()), now_ms());
        let _daemon = world.spawn(&mut world.command(&["run"]));
        [(world.wait_for(&id, State::Done).finished_ms.unwrap() - began) as f64]
    });

    for (label, cache) in [("idle after a warm start", &[][..]), ("idle after compiling", &["--cache-dir", "cache"])] {
        measure(label, ["% of a core", "MB resident"], || {
            let world = world_with_examples();
            let daemon = world.daemon(cache);
            world.run(noop(), State::Done);
            world.add(noop().due(ms(3_600_000)));
            std::thread::sleep(ms(2000));
            let (before, began) = (daemon.process.cpu(), Instant::now());
            std::thread::sleep(ms(5000));
            let share = daemon.process.cpu().saturating_sub(before).div_duration_f64(began.elapsed());
            [share * 100.0, daemon.process.memory("VmRSS") as f64 / 1e6]
        });
    }

    for name in ["echo", "webhook"] {
        measure(&format!("from replacing a plugin with {name}, uncached, to its first task"), ["ms"], || {
            let world = World::standalone(&[]);
            world.plugin("noop", "noop", "attempts = 1");
            let _daemon = world.daemon(&["--cache-dir", "cache"]);
            let new = std::fs::read(component(name)).unwrap();
            // Added beforehand, so that the benchmark leaves the cores to the compiler.
            let (digest, first_due) = (Some(sha256(&new)), now_ms() + 50);
            let ids: Vec<_> = (0..300).map(|index| format!("timed-{index}")).collect();
            world.add_all((0..).zip(&ids).map(|(index, id)| noop().id(id).due(When::AtMs(first_due + 5 * index))));
            let began = now_ms();
            world.write("plugins/noop.wasm", new);
            std::thread::sleep(ms(1600));
            let mut tasks = ids.iter().map(|id| world.wait_until(id, |task| task.state.is_finished()));
            let first = tasks.find(|task| task.digest == digest).expect("the new version within 1.5 s");
            [(first.started_ms.unwrap() - began) as f64]
        });
    }
}
