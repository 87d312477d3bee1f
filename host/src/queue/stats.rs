//! Counting tasks.

use serde_bytes::ByteBuf;

use super::holds::Scope;
use super::script::script;
use super::{Cursor, Filter, Queue, Result};
use crate::task::State;
use crate::task::report::Stats;
use crate::task::time::{LAST_MS, MILLIS_FROM};

/// A member names its executor only once decoded, so only this many are counted by executor.
const DECODED_MEMBERS: usize = 1000;

impl Queue {
    /// Counts by state, for the queue and for each executor.
    pub async fn stats(&self) -> Result<Stats> {
        self.check_keys().await?;
        let request = serde_json::json!({ "implausible_from": LAST_MS + 1 });
        let (now_ms, counts, incoming, implausible_scores): (u64, Vec<ByteBuf>, u64, u64) =
            script!(Read, "count").send(self, &request).await?;
        let fleet = self.fleet().await?;

        let mut stats = Stats {
            queue: self.name().to_owned(),
            server: self.server(),
            now_ms,
            implausible_scores,
            intake_paused: fleet.holds.on(Scope::Intake, now_ms).is_some(),
            daemons: fleet.daemons,
            outbox: self.outbox_stats(now_ms).await?,
            ..Stats::default()
        };
        stats.counts.incoming = incoming;
        for (count, field) in super::pages::scored(counts) {
            let (count, field) = (count as u64, String::from_utf8_lossy(&field));
            if let Some((Ok(state), executor)) =
                field.split_once(':').map(|(state, executor)| (state.parse(), executor))
            {
                *stats.counts.of(state) += count;
                *stats.executors.entry(executor.to_owned()).or_default().counts.of(state) = count;
            }
        }
        for executor in fleet.holds.executors() {
            let hold = fleet.holds.on(Scope::Executor(executor), now_ms);
            stats.executors.entry(executor.to_owned()).or_default().paused = hold.is_some();
        }
        if incoming > 0 {
            self.count_incoming(&mut stats).await?;
        }
        // Members that could not be decoded have no executor, and count only in the totals.
        stats.executors.remove("");
        self.explain(&mut stats.executors, &fleet, now_ms).await?;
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
        let (history,): (Option<u64>,) = self.query(redis::pipe().hget(self.keys.of("meta"), "history_tasks")).await?;
        let history = history.unwrap_or(0);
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
