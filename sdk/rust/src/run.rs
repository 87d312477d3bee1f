//! From the daemon's call to the typed function and back.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::__private::bindings::exports::ondue::executor::handler::{Outcome, Retry};
use crate::__private::bindings::ondue::executor::log::Level;
use crate::{Error, Result, Task, host, millis};

pub fn run<P: DeserializeOwned, R: Serialize>(executor: impl FnOnce(Task<P>) -> Result<R>, param: &str) -> Outcome {
    match call(executor, param).and_then(|result| to_json(&result)) {
        Ok(result) => Outcome::Done(result),
        Err(Error::Retry { reason, after }) => Outcome::Retry(Retry { reason, after_ms: after.map(millis) }),
        Err(Error::Snooze(wait)) => Outcome::Snooze(millis(wait)),
        Err(Error::Fail(reason)) => Outcome::Fail(reason),
    }
}

/// The daemon asks for the check of a manifest with a task whose id is empty. `None` for a real task.
pub fn check<T>(check: impl FnOnce() -> Result<T>) -> Option<Outcome> {
    host::task::id().is_empty().then(|| run(|_: Task<()>| check().map(drop), "null"))
}

pub fn call<P: DeserializeOwned, R>(executor: impl FnOnce(Task<P>) -> Result<R>, param: &str) -> Result<R> {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
    // No retry would change the `param`.
    executor(Task { param: serde_json::from_str(param).map_err(|error| Error::fail(misfit::<P>(param, &error)))? })
}

/// Tracking the path costs time, so only a `param` that has failed is read again with it.
#[cold]
fn misfit<P: DeserializeOwned>(param: &str, error: &serde_json::Error) -> String {
    match serde_path_to_error::deserialize::<_, P>(&mut serde_json::Deserializer::from_str(param)) {
        Err(tracked) if tracked.path().iter().len() > 0 => format!("bad param at {}: {error}", tracked.path()),
        _ => format!("bad param: {error}"),
    }
}

fn to_json(result: &impl Serialize) -> Result<Option<String>> {
    let json = serde_json::to_string(result)
        .map_err(|error| Error::fail(format!("the result cannot be written as JSON: {error}")))?;
    Ok(Some(json).filter(|json| json != "null"))
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let level = match record.level() {
            log::Level::Error => Level::Error,
            log::Level::Warn => Level::Warn,
            log::Level::Info => Level::Info,
            log::Level::Debug => Level::Debug,
            log::Level::Trace => Level::Trace,
        };
        host::log::write(level, &record.args().to_string());
    }

    fn flush(&self) {}
}
