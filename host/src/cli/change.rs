//! `ondue cancel`, `move`, `retry`, `delete`, `pause` and `resume`.

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::json;

use super::filter::{DueFlags, FilterFlags};
use super::print::{self, Format};
use super::settings::Target;
use super::{Exit, Outcome};
use crate::task::text::printable;
use crate::{BulkChange, Change, Progress, Scope, State};

pub const RETRY_EXAMPLES: &str = "\
A filter takes only dead tasks, unless it names a state or a digest.

Examples:
  ondue retry order:123:cancel
  ondue retry --executor webhook --since 2h
  ondue retry --digest 3fa9c1d2 --dry-run      all that a bad plugin ran, done tasks too";

/// Says what happened, in words or JSON, and as the exit status.
fn report(id: &str, change: Change, past: &str, format: Format, done: impl FnOnce(State, u64) -> String) -> Outcome {
    #[derive(Serialize)]
    struct Answer<'a> {
        id: &'a str,
        #[serde(flatten)]
        outcome: Change,
        /// What was done, since an outcome of `done` could be taken to mean that the task ran.
        #[serde(skip_serializing_if = "Option::is_none")]
        change: Option<&'a str>,
    }
    let shown = printable(id);
    let (words, exit) = match change {
        Change::Done { was, due_ms } => (done(was, due_ms), Exit::Success),
        Change::AlreadyRunning => (format!("already running: {shown} was not changed"), Exit::AlreadyRunning),
        Change::AlreadyFinished { state } => {
            (format!("already finished: {shown} is {state}, and was not changed"), Exit::AlreadyFinished)
        }
        Change::AlreadyScheduled => {
            (format!("already scheduled: {shown} has not run yet; use `ondue move` to run it now"), Exit::Failure)
        }
        Change::Undecodable => {
            (format!("{shown} is a member that could not be decoded, so there is nothing to run"), Exit::Failure)
        }
        Change::UnknownId => (super::inspect::unknown_id(id), Exit::UnknownId),
    };
    let answer = Answer { id, outcome: change, change: (exit == Exit::Success).then_some(past) };
    match (format.json, exit) {
        (true, _) => print::ignoring_closed_pipe(print::json(&answer))?,
        (false, Exit::Success) => print::ignoring_closed_pipe(print::line(printable(&words)))?,
        (false, _) => print::note(words),
    }
    Ok(exit)
}

#[derive(clap::Args)]
pub struct Cancel {
    id: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

impl Cancel {
    pub async fn run(self) -> Outcome {
        let id = &self.id;
        report(id, self.target.connect().await?.cancel(id).await?, "cancelled", self.format, |was, _| match was {
            State::Running => format!(
                "cancelled {id}, which was running: its guest is being stopped, but requests that it sent stand"
            ),
            _ => format!("cancelled {id}"),
        })
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("when").args(["delay", "at"]).required(true))]
pub struct Move {
    id: String,
    #[command(flatten)]
    due: DueFlags,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

impl Move {
    pub async fn run(self) -> Outcome {
        let (id, zone, when) = (&self.id, self.due.zone()?, self.due.when()?.context("give --in or --at")?);
        let queue = self.target.connect().await?;
        let now_ms = queue.now_ms().await?;
        report(id, queue.move_to(id, when).await?, "moved", self.format, |_, due_ms| {
            format!("moved {id} to {}", print::moment(due_ms, now_ms, &zone))
        })
    }
}

#[derive(clap::Args)]
pub struct Bulk {
    /// One task; or give a filter
    #[arg(required_unless_present = "filter", conflicts_with_all = ["filter", "dry_run"])]
    id: Option<String>,
    /// Only count what would change
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    target: Target,
}

impl Bulk {
    pub async fn run(self, change: BulkChange) -> Outcome {
        let queue = self.target.connect().await?;
        let (verb, past) = if change == BulkChange::Retry { ("retry", "retried") } else { ("delete", "deleted") };
        if let Some(id) = &self.id {
            let answer = if change == BulkChange::Retry { queue.retry(id).await? } else { queue.delete(id).await? };
            if matches!(answer, Change::AlreadyFinished { .. }) && !self.format.json {
                print::note("the history has dropped its details, so it cannot run again: add it anew with --replace");
            }
            return report(id, answer, past, self.format, |was, _| format!("{past} {id}, which was {was}"));
        }

        let filter = self.filter.filter(queue.now_ms().await?)?;
        let style = ProgressStyle::with_template("{bar:30} {human_pos} of about {human_len} looked at, {msg}")?;
        let bar = ProgressBar::new(queue.count_to_scan(&change.narrow(&filter)?).await?).with_style(style);
        let mut so_far = Progress::default();
        let show = |progress: Progress| {
            bar.set_position(progress.scanned);
            bar.set_message(format!("{} to {verb}", progress.changed));
            so_far = progress;
        };
        let result = queue.change_matching(change, &filter, self.dry_run, show).await;
        bar.finish_and_clear();
        let progress = result.with_context(|| format!("stopped after {}", print::count(so_far.changed, "task")))?;
        if self.format.json {
            print::json(&json!({ "matched": progress.matched, "changed": progress.changed, "dry_run": self.dry_run }))?;
        } else {
            let did = if self.dry_run { format!("would {verb}") } else { past.into() };
            let left = progress.matched - progress.changed;
            let rest = if left > 0 {
                format!("; {left} more matched, but are running, have not run or have changed since")
            } else {
                String::new()
            };
            print::line(format_args!("{did} {}{rest}", print::count(progress.changed, "task")))?;
        }
        Ok(Exit::Success)
    }
}

#[derive(clap::Args)]
pub struct Pause {
    #[arg(required_unless_present = "intake", conflicts_with = "intake")]
    executor: Option<String>,
    /// The intake from the producers' sorted set, in place of an executor
    #[arg(long)]
    intake: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

impl Pause {
    pub async fn run(self, paused: bool) -> Outcome {
        let queue = self.target.connect().await?;
        let scope = self.executor.as_deref().map_or(Scope::Intake, Scope::Executor);
        let crate::Pause { changed, unanswered } = queue.pause_or_resume(scope, paused).await?;
        let what = self.executor.as_deref().unwrap_or("the intake");
        match (self.format.json, changed, paused) {
            (true, ..) => print::json(
                &json!({ "executor": self.executor, "paused": paused, "changed": changed, "unanswered": unanswered }),
            ),
            (_, true, true) => print::line(format_args!("paused {what}; what is running will finish")),
            (_, true, false) => print::line(format_args!("resumed {what}")),
            (_, false, true) => print::line(format_args!("{what} was already paused")),
            (_, false, false) => print::line(format_args!("{what} was not paused")),
        }?;
        for daemon in unanswered {
            let daemon = printable(&daemon);
            print::note(format_args!(
                "warning: the daemon {daemon} did not answer, and may still start what it had claimed"
            ));
        }
        // A typo would leave the real executor running.
        if let Some(executor) = self.executor.filter(|_| paused) {
            super::add::warn_of_unserved(&queue, &[executor].into()).await;
        }
        Ok(Exit::Success)
    }
}
