//! ondue beside its peers, on one machine in one run. Arguments name the sections to run; `REPEATS` is 3 unless set,
//! and `COMMANDS=1` shows where Redis spends a drain.

mod adding;
mod commands;
mod drain;
mod lateness;
mod peers;
mod startup;

use ondue::NewTask;
use serde_json::value::RawValue;

/// 92 bytes.
const PARAM: &str = r#"{"orderId":1893456789012345,"userId":"u-20481234","action":"cancel-unpaid","amount":1999.95}"#;

const SECTIONS: [(&str, fn()); 12] = [
    ("drain", drain::headline),
    ("reuse", drain::with_reuse),
    ("shapes", drain::other_shapes),
    ("scale", drain::at_scale),
    ("expiry", drain::expiry),
    ("languages", drain::languages),
    ("webhook", drain::webhook),
    ("lateness", lateness::headline),
    ("isolation", lateness::beside_trouble),
    ("adding", adding::run),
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
        section();
    }
}

fn noop() -> NewTask {
    NewTask::raw("noop", RawValue::from_string(PARAM.into()).unwrap())
}

/// Prints and returns the median of each figure over the repeats. `ONLY` skips the rows whose label lacks its text.
fn measure<const N: usize>(label: &str, units: [&str; N], mut once: impl FnMut() -> [f64; N]) -> [f64; N] {
    if std::env::var("ONLY").is_ok_and(|only| !label.contains(&only)) {
        return [f64::NAN; N];
    }
    let repeats = std::env::var("REPEATS").map_or(3, |repeats| repeats.parse().expect("REPEATS is a number"));
    let runs: Vec<[f64; N]> = (0..repeats).map(|_| once()).collect();
    let medians =
        std::array::from_fn(|column| quantile(&mut runs.iter().map(|run| run[column]).collect::<Vec<_>>(), 0.5));
    let figure = |(value, unit): (&f64, &str)| format!("{value:.*} {unit}", if *value >= 100.0 { 0 } else { 2 });
    println!("{label:<62} {}", medians.iter().zip(units).map(figure).collect::<Vec<_>>().join(", "));
    medians
}

fn ratio(label: &str, ours: f64, theirs: f64) {
    if (ours / theirs).is_finite() {
        println!("=> {label}: {:.2}x", ours / theirs);
    }
}

fn quantile(values: &mut [f64], part: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * part).round() as usize]
}

/// Loads tasks in parts, to keep the benchmark's own memory small.
fn load(world: &ondue_tests::World, count: usize, task: impl Fn(usize) -> NewTask) {
    for first in (0..count).step_by(20_000) {
        world.add_all((first..count.min(first + 20_000)).map(&task));
    }
}

/// A fixed shuffle: the same in every run, and in no useful order.
fn scatter(index: usize) -> u64 {
    (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 11
}
