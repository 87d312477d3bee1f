//! Reading tasks by id.

use super::record::Record;
use super::script::script;
use super::{Queue, Result, time_ms};
use crate::task::Task;

impl Queue {
    /// The task with this id, with the reason that it waits if it is due.
    ///
    /// If no stored task has the id, this searches the producers' set for a member with that `taskId`.
    pub async fn show(&self, id: &str) -> Result<Option<Task>> {
        let Some(mut task) = self.find(id).await? else { return Ok(None) };
        task.waiting = self.why_waiting(&task).await?;
        Ok(Some(task))
    }

    /// Redis's clock, in milliseconds since the Unix epoch.
    pub async fn now_ms(&self) -> Result<u64> {
        // TIME alone would be answered by a node that no longer holds the queue.
        let (time,) = self.query(redis::pipe().exists(self.keys.of("meta")).ignore().cmd("TIME")).await?;
        Ok(time_ms(time))
    }

    pub(super) async fn find(&self, id: &str) -> Result<Option<Task>> {
        let stored = async || Result::<_>::Ok(self.read_some(&[id.to_owned()], true).await?.pop().flatten());
        if let Some(task) = stored().await? {
            return Ok(Some(task));
        }
        match self.find_members(id).await?.into_iter().next() {
            Some(task) => Ok(Some(task)),
            // The intake may have taken it during the search.
            None => stored().await,
        }
    }

    /// As many of the first ids as fit in one reply, and always one. `with_dropped` also finds the tasks of which only
    /// the id is remembered.
    pub(super) async fn read_some(&self, ids: &[String], with_dropped: bool) -> Result<Vec<Option<Task>>> {
        let request = serde_json::json!({ "ids": ids, "with_dropped": with_dropped });
        let records: Vec<Record> = script!(Read, "read").send(self, &request).await?;
        Ok(records.into_iter().zip(ids).map(|(record, id)| record.into_task(id)).collect())
    }
}
