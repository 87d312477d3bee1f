//! `ondue add --file`: streams a task file in constant memory, and stops at the first bad task.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use tokio::sync::mpsc;

use super::print::{self, Format};
use super::settings::Target;
use super::{Exit, Outcome};
use crate::queue::{BATCH_BYTES, BATCH_TASKS};
use crate::task::file::TaskFile;
use crate::task::request::Defaults;
use crate::task::text::printable;
use crate::text_file::decoded;
use crate::{Added, Addition, Error, Invalid, NewTask};

/// Enough to name every typo in a real file, without keeping every name in a generated one.
const EXECUTORS_CHECKED: usize = 100;

#[derive(Default)]
struct Batch {
    /// The line on which each task starts.
    lines: Vec<u64>,
    tasks: Vec<NewTask>,
    bytes: usize,
    /// The task after these, if it is bad: its first line, and why.
    bad: Option<(u64, Invalid)>,
}

#[derive(Default)]
struct Tally {
    added: u64,
    existed: u64,
    executors: BTreeSet<String>,
}

pub async fn run(target: &Target, file: PathBuf, defaults: Defaults, format: Format) -> Outcome {
    let (name, source): (String, Box<dyn Read + Send>) = match file.to_str() {
        Some("-") => ("<stdin>".into(), Box::new(std::io::stdin())),
        _ => (
            file.display().to_string(),
            Box::new(std::fs::File::open(&file).with_context(|| file.display().to_string())?),
        ),
    };
    let queue = target.connect().await?;
    queue.check_keys().await?;
    let (sender, mut batches) = mpsc::channel(2);
    std::thread::spawn(move || read_batches(TaskFile::new(decoded(source), defaults), &sender));

    let mut tally = Tally::default();
    while let Some(batch) = batches.recv().await {
        let answers = queue.add_all(&batch.tasks).await.map_err(|error| {
            let (first, last) = (batch.lines[0], batch.lines[batch.lines.len() - 1]);
            let rest = match error {
                Error::Unreachable { .. } | Error::Unconfirmed(_) => {
                    format!("lines {first} to {last} may have been added, and no later line was")
                }
                _ => format!("line {first} and all after it were not added"),
            };
            anyhow!("{name}:{first}: {error}. Before it, {tally}; {rest}")
        })?;
        tally.report(&name, &batch, &answers, format)?;
        if let Some((line, error)) = batch.bad {
            return Err(anyhow!(
                "{name}:{line}: {error}. Before it, {tally}; line {line} and all after it were not added"
            ));
        }
    }
    print::note(&tally);
    if tally.added > 0 {
        super::add::warn_of_unserved(&queue, &tally.executors).await;
    }
    Ok(if tally.existed > 0 { Exit::Exists } else { Exit::Success })
}

impl Tally {
    fn report(&mut self, name: &str, batch: &Batch, answers: &[Added], format: Format) -> anyhow::Result<()> {
        let mut output = String::new();
        for ((line, task), added) in batch.lines.iter().zip(&batch.tasks).zip(answers) {
            if let Addition::Exists(state) = added.outcome {
                self.existed += 1;
                print::note(format_args!(
                    "{name}:{line}: exists: the id {} belongs to a task that is {state}",
                    printable(&added.id)
                ));
            } else {
                self.added += 1;
                if !format.json {
                    output.extend([&*printable(&added.id), "\n"]);
                }
            }
            if format.json {
                output += &print::json_line(added);
            }
            if self.executors.len() < EXECUTORS_CHECKED && !self.executors.contains(&task.executor) {
                self.executors.insert(task.executor.clone());
            }
        }
        print::ignoring_closed_pipe(print::bytes(output.as_bytes()))
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "added {}", print::count(self.added, "task"))?;
        if self.existed > 0 { write!(f, " and skipped {} whose id exists", self.existed) } else { Ok(()) }
    }
}

fn read_batches(mut file: TaskFile<impl Read>, batches: &mpsc::Sender<Batch>) {
    let send = |batch: &mut Batch| {
        if !batch.tasks.is_empty() || batch.bad.is_some() {
            // If nobody receives it, the command has failed and is about to exit.
            _ = batches.blocking_send(std::mem::take(batch));
        }
    };
    let mut batch = Batch::default();
    // What a slow writer has sent so far must not wait for its next line.
    while let Some((line, task)) = file.next_task(&mut || send(&mut batch)) {
        match task {
            Ok(task) => {
                batch.bytes += task.param.get().len();
                batch.lines.push(line);
                batch.tasks.push(task);
            }
            Err(error) => {
                batch.bad = Some((line, error));
                break;
            }
        }
        if batch.tasks.len() == BATCH_TASKS || batch.bytes >= BATCH_BYTES {
            send(&mut batch);
        }
    }
    send(&mut batch);
}
