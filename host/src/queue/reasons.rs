//! Telling why a task that is due has not started.

use std::collections::{BTreeMap, HashMap};

use super::holds::{Holds, Scope};
use super::record::Place;
use super::{Queue, Result, Time, time_ms};
use crate::task::report::{Daemon, ExecutorStats, PluginReport, Waiting};
use crate::task::{State, Task};

/// A task that nothing holds starts well within this, unless the daemons are busy with earlier ones.
const BEHIND_MS: u64 = 1000;
/// How many of an executor's places in lines `stats` looks at. It gives a hint, and must stay quick.
const PLACES_LOOKED_AT: isize = 64;

/// What is known of the holds and the daemons at one moment.
pub(super) struct Fleet {
    pub holds: Holds,
    pub daemons: usize,
    serving: HashMap<String, PluginReport>,
    shortages: HashMap<String, Waiting>,
}

impl Fleet {
    /// What keeps all of an executor's tasks from starting, wherever they wait.
    fn stoppage(&self, executor: &str, now_ms: u64) -> Option<Waiting> {
        let hold = self.holds.on(Scope::Executor(executor), now_ms).map(Waiting::from);
        hold.or((!self.serving.contains_key(executor)).then_some(Waiting::NoPlugin))
    }

    /// What holds back the tasks that a claim could take, of which the first has been due since `due_ms`.
    fn bottleneck(&self, executor: &str, running: u64, due_ms: u64, now_ms: u64) -> Option<Waiting> {
        let plugin = self.serving.get(executor)?;
        let is_full = plugin.concurrency.is_some_and(|most| running >= most.into());
        (is_full.then_some(Waiting::Concurrency))
            .or(self.shortages.get(executor).copied())
            .or(plugin.rate.as_ref().map(|_| Waiting::Rate))
            .or((due_ms + BEHIND_MS <= now_ms).then_some(Waiting::Backlog))
    }
}

impl Queue {
    pub(super) async fn fleet(&self) -> Result<Fleet> {
        let (holds, daemons, presences) = tokio::try_join!(self.holds(), self.daemons(), self.presences())?;
        let count = daemons.len();
        let plugins = daemons.into_iter().flat_map(|daemon: Daemon| daemon.plugins);
        let serving = plugins.filter(|plugin| plugin.digest.is_some()).map(|plugin| (plugin.executor.clone(), plugin));
        let shortages = presences.into_values().flat_map(|presence| presence.shortages).collect();
        Ok(Fleet { holds, daemons: count, serving: serving.collect(), shortages })
    }

    pub(super) async fn why_waiting(&self, task: &Task) -> Result<Option<Waiting>> {
        if !matches!(task.state, State::Incoming | State::Scheduled) {
            return Ok(None);
        }
        let (keys, executor) = (&self.keys, task.executor.as_str());
        let mut read = redis::pipe();
        read.cmd("TIME").hget(keys.of("counts"), format!("running:{executor}")).zscore(keys.due(executor), &task.id);
        let (time, running, claimable_from): (Time, Option<u64>, Option<f64>) = self.query(&read).await?;
        let now_ms = time_ms(time);
        if task.due_ms > now_ms {
            return Ok(None);
        }
        let fleet = self.fleet().await?;
        if task.state == State::Incoming {
            let hold = fleet.holds.on(Scope::Intake, now_ms).map(Waiting::from);
            let is_behind = task.due_ms + BEHIND_MS <= now_ms;
            return Ok(hold
                .or((fleet.daemons == 0).then_some(Waiting::NoPlugin))
                .or(is_behind.then_some(Waiting::Backlog)));
        }
        let in_group = task.group.as_ref().map(|_| Waiting::Group);
        Ok(fleet.stoppage(executor, now_ms).or(match claimable_from.map(|ms| ms as u64) {
            None => task.lane.or(in_group),
            // Its group's rate has put it off.
            Some(ms) if ms > now_ms => in_group,
            Some(ms) => fleet.bottleneck(executor, running.unwrap_or(0), ms, now_ms),
        }))
    }

    /// Fills in each executor's next due time, and why its due tasks wait.
    pub(super) async fn explain(
        &self,
        executors: &mut BTreeMap<String, ExecutorStats>,
        fleet: &Fleet,
        now_ms: u64,
    ) -> Result<()> {
        let mut waiting: Vec<_> = executors.iter_mut().filter(|(_, stats)| stats.counts.scheduled > 0).collect();
        if waiting.is_empty() {
            return Ok(());
        }
        let (mut read_heads, mut read_places) = (redis::pipe(), redis::pipe());
        for (executor, _) in &waiting {
            let (first, last) = Place::range_of(executor);
            read_heads.zrange_withscores(self.keys.due(executor), 0, 0);
            read_places.zrangebylex_limit(self.keys.of("lines"), first, last, 0, PLACES_LOOKED_AT);
        }
        let heads: Vec<Vec<(String, f64)>> = self.query(&read_heads).await?;
        let places: Vec<Vec<Vec<u8>>> = self.query(&read_places).await?;
        for (((executor, stats), head), places) in waiting.iter_mut().zip(heads).zip(places) {
            stats.next_due_ms = head.first().map(|(_, due)| *due as u64);
            let in_line = places.iter().filter_map(|place| Place::read(place)).find(|place| place.due_ms <= now_ms);
            let in_line = in_line.map(|place| place.waits_for());
            stats.waiting = match stats.next_due_ms.filter(|due_ms| *due_ms <= now_ms) {
                Some(due_ms) => fleet
                    .stoppage(executor, now_ms)
                    .or(fleet.bottleneck(executor, stats.counts.running, due_ms, now_ms))
                    .or(in_line),
                None => in_line.and(fleet.stoppage(executor, now_ms)).or(in_line),
            };
        }
        Ok(())
    }
}
