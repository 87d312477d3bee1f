//! Counting tasks, and telling why due ones wait.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_bytes::ByteBuf;

use super::script::script;
use super::{Cursor, Filter, Queue, Result, Time, time_ms};
use crate::task::report::{ExecutorStats, PluginReport, Stats, Waiting};
use crate::task::time::{LAST_MS, MILLIS_FROM};
use crate::task::{State, Task};

/// A member names its executor only once decoded, so only this many are counted by executor.
const DECODED_MEMBERS: usize = 1000;

impl Queue {
    /// Counts by state, for the queue and for each executor.
    pub async fn stats(&self) -> Result<Stats> {
        self.check_keys().await?;
        let request = serde_json::json!({ "implausible_from": LAST_MS + 1 });
        let (now_ms, counts, paused, incoming, implausible_scores): (u64, Vec<ByteBuf>, HashSet<String>, u64, u64) =
            script!(Read, "count", []).send(self, &request).await?;
        let daemons = self.daemons().await?;

        let mut stats = Stats {
            queue: self.name().to_owned(),
            server: self.server(),
            now_ms,
            implausible_scores,
            intake_paused: paused.contains(""),
            daemons: daemons.len(),
            ..Stats::default()
        };
        stats.counts.incoming = incoming;
        for (count, field) in super::list::scored(counts) {
            let (count, field) = (count as u64, String::from_utf8_lossy(&field));
            if let Some((Ok(state), executor)) =
                field.split_once(':').map(|(state, executor)| (state.parse(), executor))
            {
                *stats.counts.of(state) += count;
                *stats.executors.entry(executor.to_owned()).or_default().counts.of(state) = count;
            }
        }
        for executor in paused {
            stats.executors.entry(executor).or_default().paused = true;
        }
        if incoming > 0 {
            self.count_incoming(&mut stats).await?;
        }
        stats.executors.remove("");

        let serving = serving(&daemons);
        self.explain(&mut stats.executors, &serving, stats.now_ms).await?;
        Ok(stats)
    }

    /// The executors that have scheduled tasks, fullest first.
    pub(super) async fn scheduled_executors(&self) -> Result<Vec<String>> {
        let (mut counts,): (Vec<(String, u64)>,) = self.query(redis::pipe().hgetall(self.keys.of("counts"))).await?;
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        Ok(counts.iter().filter_map(|(field, _)| field.strip_prefix("scheduled:")).map(str::to_owned).collect())
    }

    /// About how many tasks a listing with this filter looks at.
    #[doc(hidden)]
    pub async fn count_to_scan(&self, filter: &Filter) -> Result<u64> {
        let mut stats = self.stats().await?;
        let (history,): (u64,) = self.query(redis::pipe().zcard(self.keys.of("history"))).await?;
        let mut counts = stats.counts;
        (counts.done, counts.cancelled) = if filter.takes(State::Done) { (history, 0) } else { (0, history) };
        if let Some(executor) = &filter.executor {
            counts.scheduled = stats.executors.remove(executor).unwrap_or_default().counts.scheduled;
        }
        Ok(State::ALL.into_iter().filter(|state| filter.takes(*state)).map(|state| *counts.of(state)).sum())
    }

    async fn count_incoming(&self, stats: &mut Stats) -> Result<()> {
        let filter = Filter::default().state(State::Incoming);
        let mut cursor = Some(Cursor::default());
        let mut bytes = 0;
        while let Some(from) = cursor.filter(|_| bytes < super::BATCH_BYTES) {
            let page = self.scan(&filter, from, DECODED_MEMBERS - stats.incoming_decoded as usize).await?;
            for task in page.tasks {
                bytes += task.size();
                stats.next_incoming_ms = Some(stats.next_incoming_ms.unwrap_or(u64::MAX).min(task.due_ms));
                stats.executors.entry(task.executor).or_default().counts.incoming += 1;
                stats.incoming_decoded += 1;
            }
            cursor = page.next.filter(|_| stats.incoming_decoded < DECODED_MEMBERS as u64);
        }
        Ok(())
    }

    async fn explain(
        &self,
        executors: &mut BTreeMap<String, ExecutorStats>,
        serving: &HashMap<&str, &PluginReport>,
        now_ms: u64,
    ) -> Result<()> {
        let mut waiting: Vec<_> = executors.iter_mut().filter(|(_, stats)| stats.counts.scheduled > 0).collect();
        if waiting.is_empty() {
            return Ok(());
        }
        let mut read = redis::pipe();
        for (executor, _) in &waiting {
            let due = self.keys.due(executor);
            read.zcard(&due).zrange_withscores(&due, 0, 0);
        }
        let indexes: Vec<(u64, Vec<(String, f64)>)> = self.query(&read).await?;
        for ((executor, stats), (outside_lines, head)) in waiting.iter_mut().zip(indexes) {
            stats.next_due_ms = head.first().map(|(_, due)| *due as u64);
            let plugin = serving.get(executor.as_str()).copied();
            let hold = executor_hold(plugin, stats.paused, stats.counts.running);
            if stats.next_due_ms.is_some_and(|due| due <= now_ms) {
                stats.waiting = hold;
            } else if stats.counts.scheduled > outside_lines && self.has_due_line(executor, now_ms).await? {
                stats.waiting = hold.filter(|hold| *hold != Waiting::Rate).or(Some(Waiting::Group));
            }
        }
        Ok(())
    }

    /// Looks at the first few places only: it is a hint, and must stay quick.
    async fn has_due_line(&self, executor: &str, now_ms: u64) -> Result<bool> {
        let places = self.places_in_line(Some(executor), None, 64).await?;
        Ok(places.iter().any(|place| super::list::read_place(place).is_some_and(|(due_ms, _)| due_ms <= now_ms)))
    }

    pub(super) async fn why_waiting(&self, task: &Task) -> Result<Option<Waiting>> {
        let (keys, executor) = (&self.keys, task.executor.as_str());
        let mut read = redis::pipe();
        read.cmd("TIME").sismember(keys.of("paused"), executor).hget(keys.of("counts"), format!("running:{executor}"));
        read.zscore(keys.due(executor), &task.id);
        let (time, paused, running, score): (Time, bool, Option<u64>, Option<f64>) = self.query(&read).await?;
        if task.due_ms > time_ms(time) {
            return Ok(None);
        }
        let daemons = self.daemons().await?;
        let hold = executor_hold(serving(&daemons).get(executor).copied(), paused, running.unwrap_or(0));
        // It is in its group's line, or its group's rate has put it off.
        let group_holds = task.group.is_some() && score.is_none_or(|score| score > time_ms(time) as f64);
        Ok(hold.or(group_holds.then_some(Waiting::Group)))
    }

    /// How many tasks fall due in each of the spans that end at these times. The first span includes the overdue.
    /// Tasks that wait in a group are counted only as the group's next, and only the fullest executors' at all.
    pub async fn forecast(&self, ends_ms: &[u64], most_executors: usize) -> Result<Vec<u64>> {
        let mut executors = self.scheduled_executors().await?;
        executors.truncate(most_executors);
        let mut read = redis::pipe();
        for end in ends_ms {
            read.zcount(&self.keys.incoming, "-inf", *end as f64 / 1000.0).zcount(
                &self.keys.incoming,
                MILLIS_FROM,
                end,
            );
            for executor in &executors {
                read.zcount(self.keys.due(executor), "-inf", end);
            }
        }
        let counts: Vec<u64> = self.query(&read).await?;
        let totals = counts.chunks(2 + executors.len()).map(|counts| counts.iter().sum::<u64>());
        Ok(totals.scan(0, |before, total| Some(total.saturating_sub(std::mem::replace(before, total)))).collect())
    }
}

fn serving(daemons: &[crate::task::report::Daemon]) -> HashMap<&str, &PluginReport> {
    let plugins = daemons.iter().flat_map(|daemon| &daemon.plugins);
    plugins.filter(|plugin| plugin.digest.is_some()).map(|plugin| (plugin.executor.as_str(), plugin)).collect()
}

/// What holds every due task of an executor.
fn executor_hold(plugin: Option<&PluginReport>, paused: bool, running: u64) -> Option<Waiting> {
    match plugin {
        _ if paused => Some(Waiting::Paused),
        None => Some(Waiting::NoPlugin),
        Some(plugin) if plugin.concurrency.is_some_and(|most| running >= most.into()) => Some(Waiting::Concurrency),
        Some(plugin) => plugin.rate.as_ref().map(|_| Waiting::Rate),
    }
}
