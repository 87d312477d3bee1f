//! What becomes of a task after an attempt, as a pure function.

use std::time::Duration;

use crate::queue::settle::Ending;
use crate::registry::Retries;
use crate::task::State;
use crate::task::attempt::{End, Interruption, Outcome};

/// Conflicts that cost no attempt.
const FREE_CONFLICTS: u32 = 10;
/// Lets the guests that stay finish before an evicted one competes with them again.
const AFTER_EVICTION: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy)]
pub struct History {
    /// This attempt's number, from 1.
    pub attempt: u32,
    /// Conflicts before this attempt.
    pub conflicts: u32,
}

/// `jitter` is random, from 0 to 1.
pub fn decide(end: End, history: History, retries: &Retries, jitter: f64) -> Ending {
    let ran = |state| Ending { state, ran: true, ..Ending::default() };
    let dead = |error: String| Ending { error: Some(error), ..ran(State::Dead) };
    let free = |delay| Ending { delay, refund: true, ..ran(State::Scheduled) };
    let retry = |error: String, after: Option<Duration>| {
        if history.attempt >= retries.attempts {
            return dead(error);
        }
        let delay = after.unwrap_or_else(|| backoff(retries, history.attempt, jitter));
        Ending { error: Some(error), delay: Some(delay), ..ran(State::Scheduled) }
    };

    let (reason, ending) = match end {
        End::Returned(Outcome::Done(result)) => return Ending { result, ..ran(State::Done) },
        End::Returned(Outcome::Fail(reason)) => return dead(said(reason, "the guest failed the task")),
        End::Returned(Outcome::Retry { reason, after }) => {
            return retry(said(reason, "the guest asked for a retry"), after);
        }
        End::Returned(Outcome::Snooze(delay)) => return free(Some(delay)),
        End::NotRun(delay) => return Ending { ran: false, ..free(delay) },
        End::Withdrawn(reason) => {
            return Ending { state: State::Cancelled, error: Some(reason), refund: true, ..Ending::default() };
        }
        End::Trapped(reason) => (reason.clone(), retry(reason, None)),
        End::TimedOut(timeout) => {
            let reason = format!("timed out after {timeout:?}");
            (reason.clone(), retry(reason, None))
        }
        End::Conflict(reason) => {
            let reason = format!("conflict: {reason}");
            let ending = if history.conflicts < FREE_CONFLICTS {
                free(Some(Duration::ZERO))
            } else {
                retry(reason.clone(), None)
            };
            (reason, Ending { conflict: true, ..ending })
        }
        End::Interrupted(Interruption::Shutdown) => ("stopped by the daemon's shutdown".into(), free(None)),
        End::Interrupted(Interruption::MemoryBudget) => {
            ("stopped to keep the memory budget".into(), free(Some(AFTER_EVICTION)))
        }
        // Redis has decided these two already, and takes no notice of the ending.
        End::Interrupted(Interruption::LeaseLost | Interruption::Cancelled) => return free(None),
    };
    if retries.at_most_once { dead(format!("{reason}, and delivery is at-most-once")) } else { ending }
}

fn said(reason: String, otherwise: &str) -> String {
    if reason.trim().is_empty() { otherwise.into() } else { reason }
}

/// Doubles from `backoff`, and adds up to a quarter. At `max_backoff` the jitter goes downward, so that tasks that
/// failed together still drift apart.
fn backoff(retries: &Retries, attempt: u32, jitter: f64) -> Duration {
    let doubled = retries.backoff.saturating_mul(2_u32.saturating_pow(attempt - 1)).min(retries.max_backoff);
    let ceiling = retries.max_backoff.mul_f64(1.0 - jitter / 10.0).max(retries.backoff).min(retries.max_backoff);
    doubled.mul_f64(1.0 + jitter / 4.0).min(ceiling)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULTS: Retries = Retries {
        attempts: 36,
        backoff: Duration::from_secs(1),
        max_backoff: Duration::from_secs(3600),
        at_most_once: false,
    };

    #[test]
    fn the_default_attempts_last_about_a_day_within_their_bounds() {
        for jitter in [0.0, 0.5, 1.0] {
            let delays: Vec<_> = (1..DEFAULTS.attempts).map(|attempt| backoff(&DEFAULTS, attempt, jitter)).collect();
            assert!(delays.iter().all(|delay| (DEFAULTS.backoff..=DEFAULTS.max_backoff).contains(delay)));
            assert!((21..=25).contains(&(delays.iter().sum::<Duration>().as_secs() / 3600)));
        }
        assert_eq!(backoff(&DEFAULTS, 4, 0.0), Duration::from_secs(8));
        assert_eq!(backoff(&DEFAULTS, u32::MAX, 0.0), DEFAULTS.max_backoff);
    }

    #[test]
    fn only_the_first_ten_conflicts_are_free() {
        let refund =
            |conflicts| decide(End::Conflict(String::new()), History { attempt: 1, conflicts }, &DEFAULTS, 0.0).refund;
        assert_eq!((refund(9), refund(10)), (true, false));
    }

    #[test]
    fn at_most_once_runs_again_only_what_asked_to_or_never_started() {
        let retries = Retries { at_most_once: true, ..DEFAULTS };
        let state = |end| decide(end, History { attempt: 1, conflicts: 0 }, &retries, 0.0).state;
        let asked = Outcome::Retry { reason: "busy".into(), after: None };
        for end in [End::Returned(asked), End::Returned(Outcome::Snooze(Duration::ZERO)), End::NotRun(None)] {
            assert_eq!(state(end), State::Scheduled);
        }
        let stopped = [Interruption::Shutdown, Interruption::MemoryBudget].map(End::Interrupted);
        for end in [End::Trapped("x".into()), End::TimedOut(Duration::ZERO), End::Conflict("x".into())]
            .into_iter()
            .chain(stopped)
        {
            assert_eq!(state(end), State::Dead);
        }
    }
}
