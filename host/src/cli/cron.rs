//! `ondue cron`.

use anyhow::Context;

use super::print::{self, Format};
use super::settings::Target;
use super::{Exit, Outcome};
use crate::task::text::printable;
use crate::task::time::{parse_time, rfc3339};
use crate::{Cron, Missed, NewTask, Queue, StoredCron};

const EXAMPLES: &str = "\
Examples:
  ondue cron add nightly-report '30 2 * * *' report '{\"kind\": \"sales\"}' --tz Europe/Berlin
  ondue cron add heartbeat '*/10 * * * * *' webhook --missed skip";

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
    /// Five fields, or six with seconds first
    expression: String,
    executor: String,
    /// Any JSON value [default: null]
    #[arg(allow_negative_numbers = true)]
    param: Option<String>,
    /// An IANA zone
    #[arg(long, default_value = "UTC", value_name = "ZONE")]
    tz: String,
    /// What becomes of occurrences that fall while no daemon runs: latest, skip or all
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
        let cron = Cron::new(&self.name, self.expression, task).zone(self.tz).missed(self.missed);
        let zone = cron.timetable()?.zone;
        let queue = self.common.target.connect().await?;
        let did = if queue.set_cron(&cron).await? { "updated" } else { "added" };
        let stored = queue.cron(&self.name).await?.context("it was removed at once")?;
        match (self.common.format.json, stored.next_ms) {
            (true, _) => print::json(&stored),
            (_, Some(ms)) => print::line(format_args!(
                "{did} {}: next {}",
                self.name,
                print::moment(ms, queue.now_ms().await?, &zone)
            )),
            (_, None) => print::line(format_args!("{did} {}", self.name)),
        }?;
        super::add::warn_of_unserved(&queue, &[self.executor].into()).await;
        Ok(Exit::Success)
    }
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
        let rows = crons.into_iter().map(|StoredCron { cron, next_ms }| {
            let next =
                next_ms.map_or("never".into(), |ms| format!("{} ({})", print::local(ms), print::relative(ms, now_ms)));
            let missed = format!("{:?}", cron.missed).to_lowercase();
            [cron.name, cron.expression, cron.zone, missed, cron.executor, next, print::brief(cron.param.get(), 40)]
        });
        print::table(Some(["NAME", "EXPRESSION", "ZONE", "MISSED", "EXECUTOR", "NEXT", "PARAM"]), rows)?;
    }
    Ok(Exit::Success)
}
