//! The step between a claim and a start, for tasks that need Redis's word before they may run. A Lilishop task needs
//! its marker, and an at-most-once task must be marked as started. The rest of the worker knows of neither.

use std::sync::Arc;
use std::time::Duration;

use super::job::Job;
use crate::queue::Queue;
use crate::queue::ending::Ending;
use crate::queue::markers::{Markers, Mode, Verdict};
use crate::task::Key;

pub type Settings = Mode;

/// While a call is sent again, its tasks hold their slots. After this long they are handed back instead.
const PATIENCE: Duration = Duration::from_millis(500);
/// Keeps tasks whose check has failed from coming straight back.
const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// What an admitted task holds until its attempt is recorded: the key of its marker's pass, if it has one.
#[derive(Clone, Copy, Default)]
pub(super) struct Ticket(Option<Key>);

pub(super) struct Admission {
    markers: Markers,
    queue: Queue,
}

impl Admission {
    pub fn new(queue: &Queue, settings: Settings) -> Self {
        let queue = queue.with_patience(PATIENCE);
        Self { markers: Markers::new(&queue, settings), queue }
    }

    /// Right after the claim: takes out of `jobs` those that [`check`](Self::check) must see.
    pub fn set_aside(&self, jobs: &mut Vec<Job>) -> Vec<Job> {
        jobs.extract_if(.., |job| job.opened.marker.is_some() && self.markers.mode() != Mode::Off).collect()
    }

    /// Returns the jobs that may run, and ends the others.
    pub async fn check(&self, jobs: Vec<Job>, now_ms: u64) -> Vec<Job> {
        let tasks: Vec<_> =
            jobs.iter().filter_map(|job| Some((job.opened.attempt.key, job.opened.marker.as_ref()?))).collect();
        let verdicts = self.markers.check(&tasks, now_ms).await.inspect_err(|error| {
            tracing::warn!(queue = self.queue.name(), "cannot check markers, so their tasks wait: {error}");
        });
        let mut admitted = Vec::new();
        for (index, job) in jobs.into_iter().enumerate() {
            let marker = || job.opened.marker.as_ref().map(Markers::name).unwrap_or_default();
            let ending = match verdicts.as_ref().map(|verdicts| &verdicts[index]) {
                Ok(Verdict::Run) => {
                    admitted.push(Job { ticket: Ticket(Some(job.opened.attempt.key)), ..job });
                    continue;
                }
                Ok(Verdict::Missing) => {
                    Ending::Withdrawn(format!("its marker {} is missing: the producer deleted or edited it", marker()))
                }
                Ok(Verdict::Twin(key)) => Ending::Withdrawn(format!(
                    "its marker {} was taken by its edited twin, whose key is {key}",
                    marker()
                )),
                Ok(Verdict::Collision(other)) => Ending::Unrunnable(format!(
                    "hash collision: its marker {} was taken by an unrelated task ({other}); retry it unless it was cancelled",
                    marker()
                )),
                Err(_) => Ending::HandedBack { delay: Some(AFTER_FAILURE) },
            };
            job.end_unstarted(ending);
        }
        admitted
    }

    /// Whether a job must go through [`mark`](Self::mark) just before its guest starts.
    pub fn needs_mark(job: &Job) -> bool {
        job.lease.plugin.limits.at_most_once && !job.opened.is_in_doubt
    }

    /// Returns the jobs that must now start without delay, and hands the others back, which clears any mark.
    pub async fn mark(&self, unchecked: Vec<Job>) -> Vec<Job> {
        let mut jobs = Vec::new();
        for mut job in unchecked {
            // A connection may have died while it was idle, and such a task cannot start again on another.
            match job.transactions.are_alive().await {
                true => jobs.push(job),
                false => job.end_unstarted(Ending::HandedBack { delay: None }),
            }
        }
        if jobs.is_empty() {
            return jobs;
        }
        let owners: Vec<_> = jobs.iter().map(|job| (job.id(), &*job.lease.token)).collect();
        let marks = self.queue.mark_starts(&owners).await.inspect_err(|error| {
            tracing::warn!(queue = self.queue.name(), "cannot mark at-most-once tasks, so they wait: {error}");
        });
        let mut marked = Vec::new();
        for (index, job) in jobs.into_iter().enumerate() {
            match &marks {
                Ok(marks) if marks[index] => marked.push(job),
                Ok(_) => job.end_unstarted(Ending::HandedBack { delay: None }),
                Err(_) => job.end_unstarted(Ending::HandedBack { delay: Some(AFTER_FAILURE) }),
            }
        }
        marked
    }

    /// For tasks whose attempt has been recorded.
    pub fn give_back(&self, tickets: impl Iterator<Item = Ticket>) {
        let keys: Arc<[Key]> = tickets.filter_map(|ticket| ticket.0).collect();
        if !keys.is_empty() {
            let markers = self.markers.clone();
            // A pass that stays behind lets no other task run, so a failure costs only its few bytes.
            tokio::spawn(async move { markers.release(&keys).await });
        }
    }
}
