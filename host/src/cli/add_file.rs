//! `ondue add --file`: streams JSON Lines in constant memory, and stops at the first bad line.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use tokio::sync::mpsc;

use super::print::{self, Format};
use super::settings::Target;
use super::{Exit, Outcome};
use crate::queue::{BATCH_BYTES, BATCH_TASKS};
use crate::task::request::{Defaults, MAX_REQUEST_BYTES, TaskRequest};
use crate::task::text::printable;
use crate::text_file::decoded;
use crate::{Added, Addition, Error, Invalid, NewTask};

/// Enough to name every typo in a real file, without keeping every name in a generated one.
const EXECUTORS_CHECKED: usize = 100;

#[derive(Default)]
struct Batch {
    lines: Vec<u64>,
    tasks: Vec<NewTask>,
    bytes: usize,
    /// The line after these, if it is bad.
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
    std::thread::spawn(move || read_batches(decoded(source), &defaults, &sender));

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

fn read_batches(mut reader: BufReader<impl Read>, defaults: &Defaults, batches: &mpsc::Sender<Batch>) {
    let (mut batch, mut text) = (Batch::default(), Vec::new());
    for line in 1.. {
        match read_task(&mut reader, &mut text, defaults) {
            Ok(Some(task)) => {
                batch.bytes += task.param.get().len();
                batch.lines.push(line);
                batch.tasks.push(task);
            }
            Ok(None) => {}
            Err(error) => batch.bad = Some((line, error)),
        }
        let is_last = text.is_empty() || batch.bad.is_some();
        // What a slow writer has sent so far must not wait for its next line.
        let may_block = !reader.buffer().contains(&b'\n');
        let is_ready = is_last || may_block || batch.tasks.len() == BATCH_TASKS || batch.bytes >= BATCH_BYTES;
        if (is_ready && batches.blocking_send(std::mem::take(&mut batch)).is_err()) || is_last {
            return;
        }
    }
}

/// `None` for a blank line, and at the end, where `text` is left empty.
fn read_task(reader: &mut impl BufRead, text: &mut Vec<u8>, defaults: &Defaults) -> Result<Option<NewTask>, Invalid> {
    text.clear();
    reader.take(MAX_REQUEST_BYTES as u64 + 1).read_until(b'\n', text).map_err(|error| Invalid(error.to_string()))?;
    if text.len() > MAX_REQUEST_BYTES {
        return Err(Invalid(
            "the line is too long: a param may have 1 MiB, and each task needs a line of its own".into(),
        ));
    }
    let json = str::from_utf8(text).map_err(|error| Invalid(format!("the line is not UTF-8: {error}")))?;
    // Files that were joined keep a byte-order mark each.
    match json.trim_start_matches('\u{feff}').trim_end() {
        "" => Ok(None),
        json => TaskRequest::parse(json)?.into_task(defaults).map(Some),
    }
}
