//! What becomes of a task after an attempt, as a pure function.

use std::sync::Arc;
use std::time::Duration;

use crate::queue::ending::{Commit, Ending, Failure, Sql, Verdict};
use crate::queue::settle::{Refusal, Rejection};
use crate::registry::Retries;
use crate::sandbox::REASON_BYTES;
use crate::sandbox::secrets::Secrets;
use crate::task::attempt::{End, Interruption, Outcome};

/// Lets the guests that stay finish before one that was stopped for memory competes with them again.
const AFTER_EVICTION: Duration = Duration::from_millis(250);
/// Keeps a task for which no instance could be made from coming straight back.
const AFTER_NO_INSTANCE: Duration = Duration::from_millis(100);
/// A task that was cut short waits this long at first, and half as long again each time in a row, up to the second. So
/// one that causes its own outage or deadlock does not spin.
const AFTER_CUT: (Duration, Duration) = (Duration::from_millis(40), Duration::from_secs(30));

/// What an attempt leaves besides its end.
#[derive(Debug, Default)]
pub struct Ran {
    pub started_ms: u64,
    /// The attempt's number, from 1.
    pub number: u32,
    /// How many attempts in a row were cut short before this one.
    pub cuts: u32,
    pub logs: Vec<String>,
    pub commit: Option<Arc<Commit>>,
    pub sql: Option<Sql>,
}

/// `jitter` is random, from 0 to 1.
pub fn decide(
    end: End,
    Ran { started_ms, number, cuts, logs, commit, sql }: Ran,
    retries: &Retries,
    jitter: f64,
) -> Ending {
    let failed = |error: String, after: Option<Duration>, may_retry: bool| {
        let failure = Failure { error, logs };
        if !may_retry || number >= retries.attempts {
            return Verdict::Dead(failure);
        }
        Verdict::Retry { failure, delay: after.unwrap_or_else(|| backoff(retries, number, jitter)) }
    };
    // The waits differ, so that the parties to a deadlock do not meet again.
    let cut_short = |cause| {
        let longest = AFTER_CUT.0.mul_f64(1.5_f64.powi(cuts.min(20).cast_signed())).min(AFTER_CUT.1);
        Verdict::CutShort { cause, delay: longest.mul_f64(1.0 - jitter / 2.0) }
    };
    let has_committed = matches!(sql, Some(Sql::Committed { .. }));
    let verdict = match end {
        End::NoInstance => return Ending::HandedBack { delay: Some(AFTER_NO_INSTANCE) },
        End::Returned(Outcome::Done(result)) => Verdict::Done { result, commit },
        End::Returned(Outcome::Fail(reason)) => failed(said(reason, "the guest failed the task"), None, false),
        End::Returned(Outcome::Retry { reason, after }) => {
            failed(said(reason, "the guest asked for a retry"), after, true)
        }
        End::Returned(Outcome::Snooze(delay)) => Verdict::Postponed { delay: Some(delay) },
        // Redis has decided these two already, and takes no notice of the verdict.
        End::Interrupted(Interruption::LeaseLost | Interruption::Cancelled) => Verdict::Postponed { delay: None },
        // These will be settled from a receipt, and their guest does not run for that.
        End::InDoubt(cause) => cut_short(cause),
        End::Trapped(cause) if has_committed => {
            failed(format!("its SQL has committed, but its other effects are refused: {cause}"), None, true)
        }
        end if has_committed => cut_short(cause(end)),

        // In the rest, the guest did not ask to run again.
        end if retries.at_most_once => failed(format!("{}, and delivery is at-most-once", cause(end)), None, false),
        End::Trapped(_) | End::TimedOut(_) => failed(cause(end), None, true),
        End::Conflict { key, .. } => Verdict::Conflict { key },
        End::Interrupted(Interruption::Shutdown) => Verdict::Postponed { delay: None },
        End::Interrupted(Interruption::MemoryBudget) => Verdict::Postponed { delay: Some(AFTER_EVICTION) },
        End::CutShort(_) | End::Interrupted(Interruption::Database) => cut_short(cause(end)),
    };
    Ending::Ran { started_ms, verdict, sql }
}

/// How an attempt that was done ends instead, if Redis does not take its effects and it waits no longer.
pub fn rejected(Rejection { kind, detail, .. }: &Rejection, secrets: &Secrets) -> End {
    let masked = secrets.redact(detail.as_bytes(), REASON_BYTES);
    match kind {
        Refusal::Lost => End::Interrupted(Interruption::LeaseLost),
        Refusal::Conflict | Refusal::Reserved => End::Conflict { key: detail.clone(), masked_key: masked },
        Refusal::Blocked => {
            End::CutShort(format!("the state key {masked:?} is reserved for a commit that is in doubt"))
        }
        Refusal::Refused => End::Trapped(masked),
    }
}

/// Why an attempt ended in a way that its guest did not choose.
fn cause(end: End) -> String {
    match end {
        End::Trapped(reason) | End::CutShort(reason) => reason,
        End::TimedOut(timeout) => format!("timed out after {timeout:?}"),
        End::Conflict { masked_key, .. } => {
            format!("conflict: the state key {masked_key:?} changed during the attempt")
        }
        _ => "stopped by the daemon's shutdown".into(),
    }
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

    fn verdict(end: End, retries: &Retries) -> Option<Verdict> {
        match decide(end, Ran { number: 1, ..Ran::default() }, retries, 0.0) {
            Ending::Ran { verdict, .. } => Some(verdict),
            _ => None,
        }
    }

    fn conflict() -> End {
        End::Conflict { key: "k".into(), masked_key: "k".into() }
    }

    #[test]
    fn a_conflict_costs_not_even_the_only_attempt() {
        assert!(matches!(verdict(conflict(), &Retries { attempts: 1, ..DEFAULTS }), Some(Verdict::Conflict { .. })));
    }

    #[test]
    fn at_most_once_runs_again_only_what_asked_to_or_never_started() {
        let verdict = |end| verdict(end, &Retries { at_most_once: true, ..DEFAULTS });
        let asked = Outcome::Retry { reason: "busy".into(), after: None };
        assert!(matches!(verdict(End::Returned(asked)), Some(Verdict::Retry { .. })));
        assert!(matches!(verdict(End::Returned(Outcome::Snooze(Duration::ZERO))), Some(Verdict::Postponed { .. })));
        assert!(verdict(End::NoInstance).is_none());
        let stopped = End::Interrupted(Interruption::Shutdown);
        for end in [End::Trapped("x".into()), End::TimedOut(Duration::ZERO), conflict(), stopped] {
            assert!(matches!(verdict(end), Some(Verdict::Dead(_))));
        }
    }
}
