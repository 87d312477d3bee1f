//! `ondue try`: one attempt in the daemon's own sandbox, with nothing committed.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use serde_json::value::RawValue;

use crate::cli::print::{self, Format};
use crate::cli::settings::{Directories, File, Target};
use crate::cli::{Exit, Outcome};
use crate::database::Transactions;
use crate::sandbox::{self, NoState, Report, StateReader};
use crate::task::attempt::{self, Attempt, End};
use crate::task::effects::{Effects, FollowUp, Write};
use crate::task::{Key, NewTask};
use crate::{Task, When};

#[derive(clap::Args)]
pub struct Try {
    /// An executor in the plugin directory, or the path of a .wasm file [default: the task's executor]
    #[arg(required_unless_present = "task")]
    plugin: Option<String>,
    /// Any JSON value, or - to read it from standard input [default: null]
    #[arg(allow_negative_numbers = true, conflicts_with = "task")]
    param: Option<String>,
    /// Take the input, and the state, from this stored task; sends no HTTP without --live
    #[arg(long, value_name = "ID")]
    task: Option<String>,
    /// Let a stored task send its HTTP requests, with its own idempotency key
    #[arg(long, requires = "task")]
    live: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    directories: Directories,
    #[command(flatten)]
    target: Target,
}

#[derive(serde::Serialize, Default)]
struct Trial {
    outcome: &'static str,
    result: Option<Box<RawValue>>,
    error: Option<String>,
    delay_ms: Option<u64>,
    time_ms: f64,
    memory_bytes: usize,
    logs: Vec<String>,
    effects: Vec<String>,
}

impl Try {
    pub async fn run(self) -> Outcome {
        let file = File::find()?;
        let now_ms = crate::task::time::local_ms();
        let mut sandbox = super::sandbox(&self.directories, &file)?;
        sandbox.rehearse(self.task.is_none() || self.live);

        let (task, queue_name, state): (Task, String, Arc<dyn StateReader>) = match &self.task {
            Some(id) => {
                let queue = self.target.connect().await?;
                let Some(task) = queue.show(id).await? else {
                    print::note(crate::cli::inspect::unknown_id(id));
                    return Ok(Exit::UnknownId);
                };
                ensure!(!task.details_dropped, "that task has finished, and the history has dropped its details");
                ensure!(task.is_runnable(), "that task is a member that could not be decoded");
                (task, queue.name().into(), Arc::new(queue))
            }
            None => {
                let task = Task {
                    id: "try".into(),
                    param: crate::cli::add::read_param(self.param)?,
                    due_ms: now_ms,
                    ..Task::default()
                };
                (task, self.target.names(&file).remove(0), Arc::new(NoState))
            }
        };
        let plugin = super::load(self.plugin.as_deref().unwrap_or(&task.executor), &self.directories, &file, &sandbox)?;
        let key = task
            .idempotency_key
            .as_deref()
            .map(|key| Key::parse(key).context("the task's key is damaged"))
            .transpose()?;
        let executor = if task.executor.is_empty() { plugin.executor.clone() } else { task.executor.into() };
        let attempt = Attempt {
            param: task.param.get().to_owned(),
            group: task.group,
            message: task.member.and_then(|member| member.decode().ok()).map(|message| message.text),
            number: task.attempts.max(1),
            first_due_ms: task.first_due_ms.unwrap_or(task.due_ms),
            id: task.id.into(),
            queue: queue_name.into(),
            executor,
            key: key.unwrap_or_else(Key::next),
            traceparent: None,
            due_ms: task.due_ms,
        };
        let transactions = Transactions::rehearse(&plugin.policy.databases).await?;
        let context = sandbox::Context { transactions, ..sandbox::Context::alone(state, now_ms) };
        let began = Instant::now();
        let report = plugin.run(&sandbox, attempt, context).await;
        let trial = Trial { time_ms: began.elapsed().as_micros() as f64 / 1000.0, ..Trial::of(report).await? };
        print::ignoring_closed_pipe(if self.format.json { print::json(&trial) } else { trial.print() })?;
        Ok(if trial.outcome == "done" { Exit::Success } else { Exit::TaskFailed })
    }
}

impl Trial {
    async fn of(Report { mut end, effects, mut transactions, logs, memory }: Report) -> anyhow::Result<Self> {
        let mut effects = describe(effects);
        if let Some(error) = transactions.cut_short_by.take() {
            end = End::CutShort(error.to_string());
        }
        if let Some(mut writable) = transactions.take_writable() {
            if matches!(end, End::Returned(attempt::Outcome::Done(_))) && writable.has_begun() {
                match writable.check_can_commit() {
                    Ok(()) => {
                        effects.insert(0, format!("commit to the database {} (rolled back)", writable.database.name))
                    }
                    Err(reason) => (end, effects) = (End::Trapped(reason), Vec::new()),
                }
            }
            // If this fails, the server rolls back when the connection closes.
            _ = writable.roll_back().await;
        }
        _ = transactions.roll_back().await;
        let outcome = crate::worker::metrics::outcome_name(&end);
        let trial = Self { outcome, logs, memory_bytes: memory, effects, ..Self::default() };
        let ms = crate::task::time::millis;
        Ok(match end {
            End::Returned(attempt::Outcome::Done(result)) => {
                Self { result: result.map(RawValue::from_string).transpose()?, ..trial }
            }
            End::Returned(attempt::Outcome::Retry { reason, after }) => {
                Self { error: Some(reason), delay_ms: after.map(ms), ..trial }
            }
            End::Returned(attempt::Outcome::Snooze(delay)) => Self { delay_ms: Some(ms(delay)), ..trial },
            End::Returned(attempt::Outcome::Fail(reason)) | End::Trapped(reason) | End::CutShort(reason) => {
                Self { error: Some(reason), ..trial }
            }
            End::TimedOut(timeout) => Self { error: Some(format!("timed out after {timeout:?}")), ..trial },
            _ => trial,
        })
    }

    fn print(&self) -> anyhow::Result<()> {
        let facts = [
            ("outcome", Some(self.outcome.to_owned())),
            ("result", self.result.as_ref().map(|result| print::one_line_json(result.get()))),
            ("after", self.delay_ms.map(|ms| format!("{ms} ms"))),
            ("time", Some(format!("{} ms", self.time_ms))),
            ("memory", Some(ByteSize(self.memory_bytes as u64).to_string())),
        ];
        let rows = (facts.into_iter().filter_map(|(name, value)| Some((name, value?))))
            .chain(self.error.iter().flat_map(|error| error.lines()).map(|line| ("error", line.to_owned())))
            .chain(self.logs.iter().map(|line| ("log", line.clone())))
            .chain(self.effects.iter().map(|effect| ("would", effect.clone())));
        print::table(None, rows.map(|(name, value)| [name.to_owned(), value]))
    }
}

fn describe(effects: Effects) -> Vec<String> {
    let writes = effects.writes.into_iter().map(|(key, write)| match write {
        Write::Set { value, ttl: None } => format!("set {key:?} to {value:?}"),
        Write::Set { value, ttl: Some(ttl) } => format!("set {key:?} to {value:?} for {ttl:?}"),
        Write::Increment(by) => format!("increment {key:?} by {by}"),
        Write::Delete => format!("delete {key:?}"),
    });
    let messages =
        effects.messages.into_iter().map(|message| format!("publish to {}: {:?}", message.stream, message.fields));
    let follow_ups = effects.follow_ups.into_iter().map(|follow_up| match follow_up {
        FollowUp::Schedule(NewTask { executor, param, when, id, .. }) => {
            let when = match when {
                When::In(delay) => format!("in {delay:?}"),
                When::AtMs(ms) => format!("at {}", print::local(ms)),
            };
            format!("schedule {executor} {param} {when}{}", id.map(|id| format!(" as {id}")).unwrap_or_default())
        }
        FollowUp::Cancel(id) => format!("cancel {id}"),
    });
    writes.chain(messages).chain(follow_ups).collect()
}
