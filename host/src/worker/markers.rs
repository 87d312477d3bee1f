//! Checking Lilishop's markers between a task's first claim and its start.

use std::sync::Arc;
use std::time::Duration;

use super::Worker;
use super::runner::{Job, Runner};
use crate::queue::markers::{Markers, Mode, Verdict};
use crate::task::attempt::{End, Outcome};

impl Worker {
    pub(super) fn check_markers_and_run(self: &Arc<Self>, mut jobs: Vec<Job>, runner: Arc<Runner>) {
        if self.markers.mode() == Mode::Off {
            jobs.iter_mut().for_each(|job| job.attempt.marker = None);
        }
        let marked: Vec<Job> = jobs.extract_if(.., |job| job.attempt.marker.is_some()).collect();
        runner.push(jobs);
        if !marked.is_empty() {
            // The markers' server may be another one, and down, which must not hold up claims.
            tokio::spawn(self.clone().check_markers(marked, runner));
        }
    }

    async fn check_markers(self: Arc<Self>, jobs: Vec<Job>, runner: Arc<Runner>) {
        let tasks: Vec<_> =
            jobs.iter().filter_map(|job| Some((job.attempt.key, job.attempt.marker.as_ref()?))).collect();
        let verdicts = self.markers.check(&tasks, self.clock.now_ms()).await;
        if let Err(error) = &verdicts {
            tracing::warn!(queue = &*self.name, "cannot check markers, so their tasks wait: {error}");
        }
        let mut allowed = Vec::new();
        for (index, job) in jobs.into_iter().enumerate() {
            let marker = || job.attempt.marker.as_ref().map(Markers::name).unwrap_or_default();
            let end = match verdicts.as_ref().map(|verdicts| &verdicts[index]) {
                Ok(Verdict::Run) => {
                    allowed.push(job);
                    continue;
                }
                Ok(Verdict::Missing) => {
                    End::Withdrawn(format!("its marker {} is missing: the producer deleted or edited it", marker()))
                }
                Ok(Verdict::Twin(key)) => {
                    End::Withdrawn(format!("its marker {} was taken by its edited twin, whose key is {key}", marker()))
                }
                Ok(Verdict::Collision(other)) => End::Returned(Outcome::Fail(format!(
                    "hash collision: its marker {} was taken by an unrelated task ({other}); retry it unless it was cancelled",
                    marker()
                ))),
                Err(_) => End::NotRun(Some(Duration::from_secs(1))),
            };
            runner.forget();
            job.lease.end_unrun(job.index, end);
        }
        runner.push(allowed);
    }
}
