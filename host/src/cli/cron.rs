//! `ondue cron`.

use anyhow::{Context, bail};

use super::print::{self, Format};
use super::settings::Target;
use super::{Exit, Outcome};
use crate::task::text::printable;
use crate::task::time::{parse_time, rfc3339};
use crate::{Cron, Error, Missed, NewTask, Queue, StoredCron, Timetable};

const EXAMPLES: &str = "\
Examples:
  ondue cron add nightly-report '30 2 * * *' report '{\"kind\": \"sales\"}' --tz Europe/Berlin
  ondue cron add heartbeat '*/10 * * * * *' webhook --missed skip
  ondue cron add sync '@every 90m' sync";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a recurring task, in place of any with its name
    #[command(after_help = EXAMPLES)]
    Add(Add),
    /// List the recurring tasks and their next times
    List(Common),
    /// Print a recurring task's next times, one RFC 3339 time a line (also with --json)
    #[command(after_help = "Example:\n  ondue cron next nightly-report --after '2027-03-27 12:00' --count 3")]
    Next {
        name: String,
        /// In the cron's own zone, unless it has an offset [default: now]
        #[arg(long, value_name = "TIME")]
        after: Option<String>,
        #[arg(long, default_value_t = 5, value_name = "N")]
        count: usize,
        #[command(flatten)]
        common: Common,
    },
    /// Remove a recurring task; the tasks that it has made stay
    Remove {
        name: String,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
pub struct Common {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Add {
    name: String,
    /// Five fields, six with seconds first, or seven with a year last; or an interval such as '@every 90m'
    expression: String,
    executor: String,
    /// Any JSON value [default: null]
    #[arg(allow_negative_numbers = true)]
    param: Option<String>,
    /// An IANA zone [default: the expression's CRON_TZ=, or else UTC]
    #[arg(long, value_name = "ZONE")]
    tz: Option<String>,
    /// What becomes of occurrences that fall while no daemon runs or Redis is away: latest, skip or all
    #[arg(long, default_value = "latest", value_name = "POLICY")]
    missed: Missed,
    #[command(flatten)]
    common: Common,
}

impl Command {
    pub async fn run(self) -> Outcome {
        match self {
            Self::Add(add) => add.run().await,
            Self::List(common) => list(&common.target.connect().await?, common.format).await,
            Self::Next { name, after, count, common } => {
                let queue = common.target.connect().await?;
                let Some(stored) = queue.cron(&name).await? else { return Ok(unknown(&name)) };
                let timetable = stored.cron.timetable()?;
                let after = match after {
                    Some(text) => parse_time(&text, Some(&timetable.zone)).context("--after")?,
                    None => queue.now_ms().await?,
                };
                // Each line is a time with or without --json, so that a script need not parse it.
                let mut times = timetable.times_after(after).take(count);
                times.try_for_each(|ms| print::line(rfc3339(ms, &timetable.zone))).map(|()| Exit::Success)
            }
            Self::Remove { name, common } => match common.target.connect().await?.remove_cron(&name).await? {
                false => Ok(unknown(&name)),
                true if common.format.json => {
                    print::json(&serde_json::json!({ "name": name, "removed": true })).map(|()| Exit::Success)
                }
                true => print::line(format_args!("removed {name}")).map(|()| Exit::Success),
            },
        }
    }
}

impl Add {
    async fn run(self) -> Outcome {
        let task = NewTask::raw(&self.executor, super::add::read_param(self.param)?);
        let mut cron = Cron::new(&self.name, self.expression, task).missed(self.missed);
        cron.zone = self.tz.unwrap_or(cron.zone);
        let timetable = cron.timetable()?;
        let queue = self.common.target.connect().await?;
        let did = match queue.set_cron(&cron).await {
            Err(Error::OlderFormat) => bail!(
                "a daemon of an older release still serves the queue, and cannot read this expression or zone: \
                 add the cron once that daemon has stopped"
            ),
            Ok(true) => "updated",
            added => added.map(|_| "added")?,
        };
        let stored = queue.cron(&self.name).await?.context("it was removed at once")?;
        if self.common.format.json {
            print::json(&stored)?;
        } else {
            let lines = explain(&stored, &timetable, queue.now_ms().await?);
            print::ignoring_closed_pipe(print::line(format_args!("{did} {}: {lines}", self.name)))?;
        }
        if let Err(refusal) = cron.check() {
            print::note(format_args!("it was stored before and keeps its meaning, but {refusal}"));
        }
        super::add::warn_of_unserved(&queue, &[self.executor].into()).await;
        Ok(Exit::Success)
    }
}

/// Its next time, and on further lines the two after that and its meaning.
fn explain(stored: &StoredCron, timetable: &Timetable, now_ms: u64) -> String {
    let mut lines = Vec::new();
    match stored.next_ms {
        Some(next_ms) => {
            let moment = |ms| print::moment(ms, now_ms, &timetable.zone);
            lines.push(format!("next {}", moment(next_ms)));
            lines.extend(timetable.times_after(next_ms).take(2).map(|ms| format!("  then {}", moment(ms))));
        }
        None => lines.push("it does not occur again".into()),
    }
    let zone = timetable.zone.iana_name().unwrap_or(&stored.cron.zone);
    let zone = if timetable.is_interval() { String::new() } else { format!(" ({zone})") };
    lines.push(format!("  {}{zone}", timetable.meaning()));
    lines.join("\n")
}

fn unknown(name: &str) -> Exit {
    print::note(format_args!("unknown cron: none is named {}", printable(name)));
    Exit::UnknownId
}

async fn list(queue: &Queue, format: Format) -> Outcome {
    let (crons, now_ms) = (queue.crons().await?, queue.now_ms().await?);
    if crons.is_empty() {
        print::note("no crons");
    } else if format.json {
        crons.iter().try_for_each(print::json)?;
    } else {
        let rows = crons.into_iter().map(|StoredCron { cron, next_ms, skipped, .. }| {
            let next =
                next_ms.map_or("never".into(), |ms| format!("{} ({})", print::local(ms), print::relative(ms, now_ms)));
            let missed = format!("{:?}", cron.missed).to_lowercase();
            let param = print::brief(cron.param.get(), 40);
            [cron.name, cron.expression, cron.zone, missed, cron.executor, next, skipped.to_string(), param]
        });
        print::table(Some(["NAME", "EXPRESSION", "ZONE", "MISSED", "EXECUTOR", "NEXT", "SKIPPED", "PARAM"]), rows)?;
    }
    Ok(Exit::Success)
}
