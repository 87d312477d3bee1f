//! The log's consumer of finish events: a line for each task that ends, whatever ended it.

use crate::queue::events::{Finished, Interest};
use crate::task::State;
use crate::task::text::printable;

pub(super) fn interest() -> Interest {
    if tracing::enabled!(tracing::Level::DEBUG) { Interest::All } else { Interest::AllButDone }
}

pub(super) fn log(queue: &str, Finished { executor, ids, state, attempts: attempt, reason }: &Finished) {
    let (executor, reason) = (executor.as_str(), printable(reason));
    for task in ids.iter().map(String::as_str) {
        match state {
            State::Dead if executor.is_empty() => {
                tracing::warn!(queue, task, "a member could not be decoded, and is kept as a dead task: {reason}");
            }
            State::Dead => tracing::error!(queue, executor, task, attempt, "task dead: {reason}"),
            State::Cancelled => tracing::info!(queue, executor, task, "task cancelled: {reason}"),
            _ => tracing::debug!(queue, executor, task, attempt, "task {state}"),
        }
    }
}
