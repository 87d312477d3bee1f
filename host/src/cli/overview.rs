//! `ondue stats` and `ondue plugins`, over one queue or several.

use super::print::{self, Format};
use super::settings::{File, Target};
use super::{Exit, Outcome};
use crate::task::text::printable;
use crate::{Counts, Daemon, OutboxStats, State, Stats};

#[derive(clap::Args)]
pub struct Overview {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

impl Overview {
    pub async fn stats(self) -> Outcome {
        let (all, exit) = self.each(async |queue| queue.stats().await).await?;
        for (index, stats) in all.iter().enumerate() {
            if self.format.json {
                print::json(stats)?;
            } else {
                print::bytes(if index > 0 { b"\n" } else { b"" })?;
                print_stats(stats)?;
            }
        }
        Ok(exit)
    }

    pub async fn plugins(self) -> Outcome {
        let (all, exit) = self.each(async |queue| queue.daemons().await).await?;
        let mut daemons: Vec<Daemon> = all.concat();
        daemons.sort_by(|a, b| a.id.cmp(&b.id));
        daemons.dedup_by(|a, b| a.id == b.id);
        if daemons.is_empty() {
            print::note("no daemon is running");
        } else if self.format.json {
            daemons.iter().try_for_each(print::json)?;
        } else {
            print::table(
                Some(["DAEMON", "EXECUTOR", "DIGEST", "GRANTS", "LOAD ERROR"]),
                daemons.iter().flat_map(plugin_rows),
            )?;
        }
        Ok(exit)
    }

    /// The answers of the queues that gave one.
    async fn each<T>(&self, ask: impl AsyncFn(crate::Queue) -> crate::Result<T>) -> anyhow::Result<(Vec<T>, Exit)> {
        let queues = self.target.connect_each(&File::find()?).await;
        let (several, mut answers, mut exit) = (queues.len() > 1, Vec::new(), Exit::Success);
        for (name, queue) in queues {
            match async { ask(queue?).await }.await {
                Ok(answer) => answers.push(answer),
                Err(error) if several => {
                    print::note(format_args!("error: queue {name}: {error}"));
                    exit = Exit::Failure;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok((answers, exit))
    }
}

fn print_stats(stats: &Stats) -> anyhow::Result<()> {
    let daemons = print::count(stats.daemons as u64, "daemon");
    let intake = if stats.intake_paused { ", intake paused" } else { "" };
    print::line(format_args!("queue {} at {}: {daemons}{intake}", printable(&stats.queue), stats.server))?;
    let row = |name: &str, mut counts: Counts, next: String, waiting: &str| {
        let [incoming, scheduled, running, done, dead, cancelled] =
            State::ALL.map(|state| counts.of(state).to_string());
        [name.into(), incoming, scheduled, running, done, dead, cancelled, next, waiting.into()]
    };
    let executors = stats.executors.iter().map(|(name, executor)| {
        let next = executor.next_due_ms.map(|ms| print::relative(ms, stats.now_ms)).unwrap_or_default();
        let waiting = executor.waiting.map_or(if executor.paused { "paused" } else { "" }, |waiting| waiting.as_str());
        row(name, executor.counts, next, waiting)
    });
    let header = ["EXECUTOR", "INCOMING", "SCHEDULED", "RUNNING", "DONE", "DEAD", "CANCELLED", "NEXT DUE", "WAITING"];
    print::table(Some(header), executors.chain([row("(all)", stats.counts, String::new(), "")]))?;
    stats.outbox.iter().try_for_each(print_outbox)?;
    if stats.incoming_decoded < stats.counts.incoming {
        print::note(format_args!("only the {} soonest incoming tasks are counted by executor", stats.incoming_decoded));
    }
    if stats.implausible_scores > 0 {
        let members = print::count(stats.implausible_scores, "member");
        print::note(format_args!(
            "warning: {members} scored in micro- or nanoseconds will never fall due: give seconds or milliseconds"
        ));
    }
    Ok(())
}

fn print_outbox(outbox: &OutboxStats) -> anyhow::Result<()> {
    let relay = outbox.relay.as_ref().map(|daemon| format!(", relayed by {daemon}")).unwrap_or_default();
    let waiting = outbox.waiting.as_ref().map(|reason| format!("; waiting: {reason}")).unwrap_or_default();
    let line = format!("outbox {}: {}{relay}{waiting}", outbox.database, backlog(outbox.rows, outbox.lag_ms));
    print::line(printable(&line))?;
    for (queue, rows) in &outbox.stranded {
        let rows = print::count(*rows, "row");
        print::note(format_args!("warning: the outbox has {rows} for the queue {queue:?}, some over a minute old"));
    }
    Ok(())
}

pub(super) fn backlog(rows: u64, lag_ms: u64) -> String {
    format!("{}, lag {:.1}s", print::count(rows, "row"), lag_ms as f64 / 1000.0)
}

fn plugin_rows(daemon: &Daemon) -> Vec<[String; 5]> {
    if daemon.plugins.is_empty() {
        return vec![[daemon.id.clone(), "(no plugins)".into(), String::new(), String::new(), String::new()]];
    }
    let row = |plugin: &crate::PluginReport| {
        let absent = if plugin.is_loading() { "loading" } else { "not loaded" };
        let digest = plugin.digest.as_deref().map_or(absent.into(), print::short_digest);
        [
            daemon.id.clone(),
            plugin.executor.clone(),
            digest,
            plugin.grants.join(", "),
            plugin.error.clone().unwrap_or_default(),
        ]
    };
    daemon.plugins.iter().map(row).collect()
}
