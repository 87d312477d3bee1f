//! The CLI with a million tasks pending, process start included.

use std::time::Instant;

use ondue_tests::{World, ms};

use crate::rounds::{measure, quantile};
use crate::{load, noop, scatter};

pub fn run() {
    let world = World::standalone(&[]);
    let id = |index| format!("order:{}:cancel", scatter(index));
    load(&world, 1_000_000, |index| noop().id(id(index)).due(ms(3_600_000 + scatter(index) % 86_400_000)));
    let mut ids = (0..).map(id);
    for line in ["show ID", "cancel ID", "move ID --in 2h", "add noop 1 --in 1h", "stats", "list"] {
        measure(&format!("ondue {line}"), ["ms median", "ms most"], || {
            let mut times: Vec<f64> = (ids.by_ref().take(20))
                .map(|id| {
                    let (line, began) = (line.replace("ID", &id), Instant::now());
                    world.ondue(&line.split(' ').collect::<Vec<_>>()).exits(0);
                    began.elapsed().as_secs_f64() * 1000.0
                })
                .collect();
            [0.5, 1.0].map(|part| quantile(&mut times, part))
        });
    }
}
