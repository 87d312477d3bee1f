//! Reading tasks by id, and the live daemons.

use std::time::Duration;

use super::record::Record;
use super::script::script;
use super::{Queue, Result, Time, time_ms};
use crate::task::report::Daemon;
use crate::task::{State, Task};

impl Queue {
    /// The task with this id, with the reason that it waits if it is due. A member of the producers' set is not
    /// found by its `taskId` until it is due; [`list`](Self::list) finds it before.
    pub async fn show(&self, id: &str) -> Result<Option<Task>> {
        let Some(mut task) = self.read_one(id).await? else { return Ok(None) };
        if task.state == State::Scheduled {
            task.waiting = self.why_waiting(&task).await?;
        }
        Ok(Some(task))
    }

    /// Waits until the task is done, dead or cancelled. `None` means that it is no longer stored.
    pub async fn wait(&self, id: &str) -> Result<Option<Task>> {
        let mut pause = Duration::from_millis(1);
        loop {
            match self.read_one(id).await? {
                Some(task) if !task.state.is_finished() => tokio::time::sleep(pause).await,
                task => return Ok(task),
            }
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }

    /// The daemons that serve this queue now.
    pub async fn daemons(&self) -> Result<Vec<Daemon>> {
        let mut read = redis::pipe();
        read.cmd("TIME").zrange_withscores(self.keys.of("daemons"), 0, -1).hvals(self.keys.of("reports"));
        let (time, live, reports): (Time, std::collections::HashMap<String, f64>, Vec<String>) =
            self.query(&read).await?;
        let mut daemons: Vec<Daemon> = reports.iter().filter_map(|report| serde_json::from_str(report).ok()).collect();
        daemons.retain(|daemon| live.get(&daemon.id).is_some_and(|until| *until > time_ms(time) as f64));
        daemons.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(daemons)
    }

    /// Redis's clock, in milliseconds since the Unix epoch.
    pub async fn now_ms(&self) -> Result<u64> {
        // TIME alone would be answered by a node that no longer holds the queue.
        let (time,) = self.query(redis::pipe().exists(self.keys.of("meta")).ignore().cmd("TIME")).await?;
        Ok(time_ms(time))
    }

    async fn read_one(&self, id: &str) -> Result<Option<Task>> {
        Ok(self.read_some(&[id.to_owned()]).await?.pop().flatten())
    }

    /// As many of the first ids as fit in one reply, and always one.
    pub(super) async fn read_some(&self, ids: &[String]) -> Result<Vec<Option<Task>>> {
        let records: Vec<Record> =
            script!(Read, "read", ["record"]).send(self, &serde_json::json!({ "ids": ids })).await?;
        Ok(records.into_iter().zip(ids).map(|(record, id)| record.into_task(id)).collect())
    }
}
