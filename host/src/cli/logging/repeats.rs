//! Summarizing warnings and errors that repeat, as they do when a receiver is down for a whole backlog. What is left out
//! of the log is still stored with each task.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

const PERIOD: Duration = Duration::from_secs(10);
/// More lines of a kind than this in one period are a flood. It lasts until a period has no more than this.
const FLOOD: u64 = 100;
/// Past this many kinds of line from one source in a period, the rest count as one more kind. Messages may differ in a
/// name or an address.
const MOST_KINDS: usize = 100;

#[derive(PartialEq, Eq, Hash)]
struct Source {
    level: Level,
    queue: String,
    executor: String,
}

/// By the pattern of their message.
type Kinds = HashMap<String, Tally>;

#[derive(Default)]
struct Tally {
    lines: u64,
    is_flooding: bool,
    left_out: u64,
    /// The task and the message of the last line that was left out.
    last: (String, String),
}

static TALLIES: LazyLock<Mutex<HashMap<Source, Kinds>>> = LazyLock::new(Mutex::default);

pub struct Repeats;

pub fn start() -> std::io::Result<Repeats> {
    std::thread::Builder::new().name("log-summaries".into()).spawn(|| {
        loop {
            std::thread::sleep(PERIOD);
            summarize();
        }
    })?;
    Ok(Repeats)
}

impl<S: Subscriber> Layer<S> for Repeats {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let level = *event.metadata().level();
        if level > Level::WARN || event.metadata().target() == module_path!() {
            return true;
        }
        let mut fields = Fields::default();
        event.record(&mut fields);
        let Fields { queue, executor, task, message } = fields;
        let mut tallies = TALLIES.lock().unwrap();
        let kinds = tallies.entry(Source { level, queue, executor }).or_default();
        let kind = Some(pattern(&message)).filter(|pattern| kinds.len() < MOST_KINDS || kinds.contains_key(pattern));
        let tally = kinds.entry(kind.unwrap_or_default()).or_default();
        tally.lines += 1;
        tally.is_flooding |= tally.lines > FLOOD;
        if tally.is_flooding {
            (tally.left_out, tally.last) = (tally.left_out + 1, (task, message));
        }
        !tally.is_flooding
    }
}

/// Ends a period, with one line for each kind that had lines left out.
pub fn summarize() {
    TALLIES.lock().unwrap().retain(|source, kinds| {
        kinds.retain(|_, tally| {
            let next = Tally { is_flooding: tally.lines > FLOOD, ..Tally::default() };
            log_summary(source, std::mem::replace(tally, next));
            tally.is_flooding
        });
        !kinds.is_empty()
    });
}

fn log_summary(
    Source { level, queue, executor }: &Source,
    Tally { left_out: repeats, last: (task, message), .. }: Tally,
) {
    let [queue, executor, task] = [queue, executor, &task].map(|name| Some(name.as_str()).filter(|it| !it.is_empty()));
    match *level {
        _ if repeats == 0 => {}
        Level::ERROR => tracing::error!(queue, executor, task, repeats, "{repeats} more like this: {message}"),
        _ => tracing::warn!(queue, executor, task, repeats, "{repeats} more like this: {message}"),
    }
}

/// The message without its ids and times: the words that have a digit and are longer than an HTTP status.
fn pattern(message: &str) -> String {
    let varies = |word: &&str| word.len() > 3 && word.contains(|c: char| c.is_ascii_digit());
    message.split(|c: char| !c.is_alphanumeric() && !".-_".contains(c)).filter(|word| !varies(word)).collect()
}

#[derive(Default)]
struct Fields {
    queue: String,
    executor: String,
    task: String,
    message: String,
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "queue" => self.queue = value.into(),
            "executor" => self.executor = value.into(),
            "task" => self.task = value.into(),
            _ => {}
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        if field.name() == "message" {
            self.message = format!("{value:?}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::pattern;

    #[test]
    fn ids_and_times_make_no_new_kind_but_a_status_does() {
        let line = |id: &str, status: u32| pattern(&format!("POST /orders/{id} answered {status} after 1.{status}1ms"));
        assert_eq!(line("10234", 503), line("3f2a9c1e-aaaa-4bbb-8ccc-0123456789ab", 503));
        assert_ne!(line("10234", 503), line("10234", 401));
    }
}
