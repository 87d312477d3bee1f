//! Repeating a section, and reporting its figures. A machine's speed drifts, so each round measures ondue and its peers
//! one after the other, and a ratio is taken within a round.

use std::sync::Mutex;

struct Row {
    label: String,
    units: Vec<&'static str>,
    /// The figures of each round.
    rounds: Vec<Vec<f64>>,
}

static ROWS: Mutex<Vec<Row>> = Mutex::new(Vec::new());

/// Prints each row's medians, and the range of its first figure.
pub fn run(section: fn()) {
    let repeats = std::env::var("REPEATS").map_or(3, |repeats| repeats.parse().expect("REPEATS is a number"));
    (0..repeats).for_each(|_| section());
    for Row { label, units, rounds } in ROWS.lock().unwrap().drain(..) {
        let figure = |column: usize, part| {
            let value = quantile(&mut rounds.iter().map(|round| round[column]).collect::<Vec<_>>(), part);
            format!("{value:.*}", if value >= 100.0 { 0 } else { 2 })
        };
        let medians: Vec<_> =
            (0..).zip(units).map(|(column, unit)| format!("{} {unit}", figure(column, 0.5))).collect();
        println!("{label:<62} {} ({} to {})", medians.join(", "), figure(0, 0.0), figure(0, 1.0));
    }
}

/// `ONLY` skips the rows whose label has none of its texts, which `|` separates.
pub fn measure<const N: usize>(label: &str, units: [&'static str; N], once: impl FnOnce() -> [f64; N]) -> [f64; N] {
    if std::env::var("ONLY").is_ok_and(|only| !only.split('|').any(|text| label.contains(text))) {
        return [f64::NAN; N];
    }
    let figures = once();
    record(label, &units, &figures);
    figures
}

pub fn ratio(label: &str, ours: f64, theirs: f64) {
    if (ours / theirs).is_finite() {
        record(&format!("=> {label}"), &["times"], &[ours / theirs]);
    }
}

fn record(label: &str, units: &[&'static str], figures: &[f64]) {
    let mut rows = ROWS.lock().unwrap();
    match rows.iter_mut().find(|row| row.label == label) {
        Some(row) => row.rounds.push(figures.into()),
        None => rows.push(Row { label: label.into(), units: units.into(), rounds: vec![figures.into()] }),
    }
}

pub fn quantile(values: &mut [f64], part: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * part).round() as usize]
}
