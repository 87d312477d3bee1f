//! `ondue add`.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde_json::value::RawValue;

use super::filter::DueFlags;
use super::print::{self, Format};
use super::settings::Target;
use super::{Exit, Outcome};
use crate::task::request::{Defaults, MAX_REQUEST_BYTES};
use crate::task::text::printable;
use crate::task::traceparent;
use crate::text_file::{Parsed, decoded};
use crate::{Addition, Queue, State};

pub const EXAMPLES: &str = r#"Examples:
  ondue add order-cancel '{"order": 123}' --in 30m --id order:123:cancel
  ondue add promotion '{"promotion": "spring"}' --at '2027-03-01 09:00' --tz Asia/Shanghai
  ondue add echo '"hello"' --wait
  ondue add --file tasks.jsonl      lines like {"executor": "echo", "param": 1, "in": "5m", "id": "a"}"#;

#[derive(clap::Args)]
pub struct Add {
    #[arg(required_unless_present = "file")]
    executor: Option<String>,
    /// Any JSON value, or - to read it from standard input [default: null]
    #[arg(allow_negative_numbers = true)]
    param: Option<String>,
    /// Add each JSON object in this file, or in standard input with -; other flags give defaults
    #[arg(long, conflicts_with_all = ["executor", "id", "wait"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    due: DueFlags,
    /// Your own key for the task; adding it again changes nothing
    #[arg(long)]
    id: Option<String>,
    /// Take the id from whichever task has it; a running attempt ends first
    #[arg(long)]
    replace: bool,
    /// Run it in due order with the executor's other tasks of this group
    #[arg(long)]
    group: Option<String>,
    /// The task is dead if it has not started this long after its due time
    #[arg(long, value_name = "DURATION")]
    expires: Option<Parsed<Duration>>,
    /// A W3C trace context for the attempts to continue
    #[arg(long, hide_short_help = true)]
    traceparent: Option<String>,
    /// Wait for the task to end, and print its result or its failure
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

impl Add {
    pub async fn run(self) -> Outcome {
        let zone = self.due.zone()?;
        if let Some(text) = &self.traceparent
            && traceparent::read(text)?.is_none()
        {
            print::note(
                "warning: --traceparent names no trace, as it has an id of zeros or the version ff; it is left out",
            );
        }
        let defaults = Defaults {
            zone: Some(zone.clone()),
            when: self.due.when()?,
            group: self.group,
            expires: self.expires.map(|expires| expires.0),
            replace: self.replace,
            traceparent: self.traceparent,
        };
        if let Some(file) = self.file {
            return super::add_file::run(&self.target, file, defaults, self.format).await;
        }
        let task = defaults.task(self.executor.unwrap_or_default(), read_param(self.param)?, self.id);
        task.check()?;
        let (queue, executor) = (self.target.connect().await?, task.executor.clone());
        queue.check_keys().await?;
        let added = queue.add(task).await?;

        let id = printable(&added.id);
        match added.outcome {
            Addition::Exists(state) => {
                print::note(format_args!("exists: the id {id} belongs to a task that is {state}, so nothing was added"))
            }
            Addition::Deferred => {
                print::note(format_args!("{id} is running, and will be replaced when that attempt ends"))
            }
            Addition::Replaced => print::note(format_args!("replaced the earlier {id}")),
            Addition::Created => {}
        }
        let exists = matches!(added.outcome, Addition::Exists(_));
        if self.format.json && (exists || !self.wait) {
            print::ignoring_closed_pipe(print::json(&added))?;
        } else if !exists && !self.wait {
            print::ignoring_closed_pipe(print::line(&id))?;
        }
        if exists {
            return Ok(Exit::Exists);
        }
        // The task is in, so what follows must not make the command look failed.
        if let (Some(_), Ok(now_ms)) = (defaults.when, queue.now_ms().await) {
            print::note(format_args!("due {}", print::moment(added.due_ms, now_ms, &zone)));
        }
        warn_of_unserved(&queue, &[executor].into()).await;
        if self.wait { wait(&queue, &added.id, self.format).await } else { Ok(Exit::Success) }
    }
}

pub fn read_param(argument: Option<String>) -> anyhow::Result<Box<RawValue>> {
    let text = match argument {
        None => return Ok(Box::default()),
        Some(dash) if dash == "-" => {
            let text = std::io::read_to_string(decoded(std::io::stdin()).take(MAX_REQUEST_BYTES as u64))
                .context("standard input")?;
            anyhow::ensure!(text.len() < MAX_REQUEST_BYTES, "the param is over the limit of 1 MiB");
            text.trim().to_owned()
        }
        Some(text) => text,
    };
    let looks_like_text = text.starts_with(char::is_alphabetic);
    let hint = if looks_like_text { r#"; a string needs its own quotes, like '"text"'"# } else { "" };
    crate::task::json("param", text).map_err(|error| anyhow!("{error}{hint}"))
}

/// The executors whose plugin serves, or is loading, on any of the daemons.
pub fn served_now_or_soon(daemons: &[crate::Daemon]) -> BTreeSet<&str> {
    let plugins = daemons.iter().flat_map(|daemon| &daemon.plugins);
    plugins.filter(|plugin| plugin.digest.is_some() || plugin.is_loading()).map(|plugin| &*plugin.executor).collect()
}

/// A task for an absent plugin waits, which is right during a deployment and a surprise after a typo.
pub async fn warn_of_unserved(queue: &Queue, executors: &BTreeSet<String>) {
    let Ok(daemons) = queue.daemons().await else { return };
    if daemons.is_empty() {
        return print::note(format_args!(
            "warning: no daemon serves the queue {} now, so its tasks wait",
            queue.name()
        ));
    }
    let plugins = daemons.iter().flat_map(|daemon| &daemon.plugins);
    let served = served_now_or_soon(&daemons);
    for executor in executors.iter().filter(|executor| !served.contains(executor.as_str())) {
        let hint = match print::nearest(executor, served.iter().copied()) {
            _ if plugins.clone().any(|plugin| plugin.executor == *executor) => {
                "; its plugin did not load, as `ondue plugins` shows".into()
            }
            Some(nearest) => format!("; the nearest is {}", printable(nearest)),
            None => String::new(),
        };
        print::note(format_args!("warning: no live daemon serves the executor {executor}, so its tasks wait{hint}"));
    }
}

async fn wait(queue: &Queue, id: &str, format: Format) -> Outcome {
    let shown = printable(id);
    print::note(format_args!("waiting for {shown}"));
    let Some(task) = queue.wait(id).await? else {
        print::note(format_args!(
            "{shown} is no longer stored: it was deleted, or it finished and the history (--keep-done) dropped it"
        ));
        return Ok(Exit::UnknownId);
    };
    if task.details_dropped {
        print::note(format_args!("{shown} is {}, but the history (--keep-done) has dropped its details", task.state));
        return Ok(Exit::UnknownId);
    } else if format.json {
        print::ignoring_closed_pipe(print::json(&task))?;
    } else if task.state == State::Done {
        print::ignoring_closed_pipe(print::line(print::one_line_json(
            task.result.as_deref().unwrap_or(RawValue::NULL).get(),
        )))?;
    }
    if task.state == State::Done {
        return Ok(Exit::Success);
    }
    print::note(format_args!("{shown} is {}: {}", task.state, printable(task.error.as_deref().unwrap_or_default())));
    Ok(Exit::TaskFailed)
}
