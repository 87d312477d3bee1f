//! Output for people and for programs. Results go to standard output, and remarks to standard error.

use std::fmt::Display;
use std::io::Write;

use comfy_table::{Table, presets};
use jiff::tz::TimeZone;

pub use crate::task::text::count;
use crate::task::text::{clip, printable};
use crate::task::time::{local_zone, rfc3339, zoned};

#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = None)]
pub struct Format {
    /// Print JSON, one object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct ClosedPipe;

/// The reader has seen enough, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.is::<ClosedPipe>()
}

pub fn bytes(bytes: &[u8]) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        result => Ok(result?),
    }
}

/// For a command whose work and exit status must not depend on anyone reading.
pub fn ignoring_closed_pipe(result: anyhow::Result<()>) -> anyhow::Result<()> {
    result.or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

pub fn line(text: impl Display) -> anyhow::Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

pub fn note(text: impl Display) {
    _ = writeln!(std::io::stderr(), "{text}");
}

pub fn json_line(value: &impl serde::Serialize) -> String {
    one_line_json(&serde_json::to_string(value).expect("plain data")) + "\n"
}

pub fn json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    bytes(json_line(value).as_bytes())
}

/// The same JSON, fit for one line of a terminal. A raw line break can only be between values, and any other
/// control character only within a string.
pub fn one_line_json(json: &str) -> String {
    let mut line = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\n' | '\r' | '\t' => line.push(' '),
            _ if c.is_control() => line += &format!("\\u{:04x}", c as u32),
            _ => line.push(c),
        }
    }
    line
}

/// Every cell is escaped, since most hold users' text.
pub fn table<const N: usize>(
    header: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned())));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    line(table.trim_fmt())
}

pub fn brief(text: &str, most: usize) -> String {
    clip(text, most).into_owned()
}

pub fn short_digest(digest: &str) -> String {
    digest.chars().take(12).collect()
}

/// Like `2027-03-01T09:00:00+08:00 (in 2h 5m)`.
pub fn moment(ms: u64, now_ms: u64, zone: &TimeZone) -> String {
    format!("{} ({})", rfc3339(ms, zone), relative(ms, now_ms))
}

pub fn local(ms: u64) -> String {
    zoned(ms, &local_zone()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn relative(ms: u64, now_ms: u64) -> String {
    let seconds = (ms.abs_diff(now_ms) + 500) / 1000;
    let parts = [(seconds / 86_400, "d"), (seconds / 3600 % 24, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")];
    let parts = parts.iter().skip_while(|(amount, _)| *amount == 0).take(2).filter(|(amount, _)| *amount > 0);
    match parts.map(|(amount, unit)| format!("{amount}{unit}")).collect::<Vec<_>>().join(" ") {
        span if span.is_empty() => "now".into(),
        span if ms > now_ms => format!("in {span}"),
        span => format!("{span} ago"),
    }
}

/// The known name that `name` may be a slip for: a typo in up to a third of its letters, or one being part of the other.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let alike = known.into_iter().filter_map(|other| {
        let lower = other.to_lowercase();
        let (distance, shorter) = (strsim::damerau_levenshtein(&name, &lower), name.len().min(lower.len()));
        let is_part = shorter >= 4 && (name.contains(&lower) || lower.contains(&name));
        (is_part || distance <= name.len().max(lower.len()) / 3).then_some((distance, other))
    });
    alike.min().map(|(_, other)| other)
}
