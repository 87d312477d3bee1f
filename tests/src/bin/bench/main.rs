//! ondue beside its peers, on one machine in one run. Arguments name the sections to run; `REPEATS` is 3 unless set,
//! `COMMANDS=1` shows where Redis spends a drain, and `SHRINK=10` makes the sections `sql` and `outbox` a tenth as long.

mod adding;
mod commands;
mod drain;
mod lateness;
mod outbox;
mod peers;
mod recurring;
mod rounds;
mod sql;
mod startup;
mod waiting;

use ondue::NewTask;
use serde_json::value::RawValue;

/// 92 bytes.
const PARAM: &str = r#"{"orderId":1893456789012345,"userId":"u-20481234","action":"cancel-unpaid","amount":1999.95}"#;

const SECTIONS: [(&str, fn()); 19] = [
    ("drain", drain::headline),
    ("reuse", drain::with_reuse),
    ("shapes", drain::other_shapes),
    ("sizes", drain::sizes),
    ("scale", drain::at_scale),
    ("expiry", drain::expiry),
    ("languages", drain::languages),
    ("webhook", drain::webhook),
    ("sql", sql::run),
    ("outbox", outbox::run),
    ("lateness", lateness::headline),
    ("isolation", lateness::beside_trouble),
    ("sentinel", lateness::through_sentinel),
    ("crons", recurring::run),
    ("waiting", waiting::run),
    ("adding", adding::run),
    ("adding-large", adding::large),
    ("commands", commands::run),
    ("startup", startup::run),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    if let Some(unknown) = wanted.iter().find(|name| SECTIONS.iter().all(|(known, _)| known != name)) {
        eprintln!("no section is named {unknown}: choose from {:?}", SECTIONS.map(|(name, _)| name));
        std::process::exit(2);
    }
    for (name, section) in SECTIONS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|it| it == name)) {
        println!("\n## {name}");
        rounds::run(*section);
    }
}

fn noop() -> NewTask {
    NewTask::raw("noop", RawValue::from_string(PARAM.into()).unwrap())
}

/// Loads tasks in parts, to keep the benchmark's own memory small.
fn load(world: &ondue_tests::World, count: usize, task: impl Fn(usize) -> NewTask) {
    for first in (0..count).step_by(20_000) {
        world.add_all((first..count.min(first + 20_000)).map(&task));
    }
}

/// `row` gives the values of one row, in brackets.
fn insert_rows(db: &ondue_tests::databases::Database, table: &str, count: usize, row: impl Fn(usize) -> String) {
    let mut session = db.session();
    for first in (0..count).step_by(5000) {
        let rows: Vec<String> = (first..count.min(first + 5000)).map(&row).collect();
        session.run(&format!("INSERT INTO {table} VALUES {}", rows.join(", ")));
    }
}

fn shrunk(size: usize) -> usize {
    size.div_ceil(std::env::var("SHRINK").map_or(1, |factor| factor.parse().expect("SHRINK is a number")))
}

/// A fixed shuffle: the same in every run, and in no useful order.
fn scatter(index: usize) -> u64 {
    (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 11
}
