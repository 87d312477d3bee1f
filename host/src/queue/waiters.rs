//! Waiting for tasks to finish. One loop serves all of a client's waiters: it tells Redis which ids are awaited, and
//! hears of those that finish. `lua/modules/waiters.lua` is the other half.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;

use super::script::script;
use super::tracking::Tracking;
use super::{BATCH_TASKS, Queue, Result};
use crate::task::time::millis;
use crate::task::{State, Task};

/// Renewing also finds what sends no finish event: a member that its producer has removed, or a task that a daemon of
/// an older release has run.
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// How long Redis remembers a waiter that has gone.
const AWAITED_FOR: Duration = Duration::from_secs(10);
/// With every notification lost, this bounds how late a waiter hears.
const POLL_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Waiters {
    state: Mutex<Awaited>,
    /// Tells the loop that `unregistered` has an id.
    arrived: Notify,
}

#[derive(Default)]
struct Awaited {
    /// A send tells an id's waiters to read the task again.
    by_id: HashMap<String, watch::Sender<()>>,
    unregistered: Vec<String>,
    serving: Option<JoinHandle<()>>,
}

impl Queue {
    /// Waits until the task is done, dead or cancelled. `None` means that no task has the id, or has it any longer.
    pub async fn wait(&self, id: &str) -> Result<Option<Task>> {
        let (mut found, mut news) = (self.find(id).await?, None);
        while let Some(task) = found.as_ref().filter(|task| !task.state.is_finished()) {
            // A `param` may have a megabyte, and a wait may be long.
            let member = task.member.clone().filter(|_| task.state == State::Incoming);
            drop(found);
            loop {
                _ = news.get_or_insert_with(|| self.listen_for(id)).changed().await;
                match &member {
                    Some(member) if self.has_member(member).await? => {}
                    _ => break,
                }
            }
            found = self.find(id).await?;
        }
        Ok(found)
    }

    fn listen_for(&self, id: &str) -> watch::Receiver<()> {
        let mut awaited = self.waiters.state.lock().unwrap();
        // The loop ends with its runtime, which this client may outlive.
        if awaited.serving.as_ref().is_none_or(JoinHandle::is_finished) {
            awaited.serving = Some(tokio::spawn(self.clone().serve_waiters()));
        }
        awaited.unregistered.push(id.to_owned());
        self.waiters.arrived.notify_one();
        awaited.by_id.entry(id.to_owned()).or_default().subscribe()
    }

    /// Ends once no waiter is left.
    async fn serve_waiters(self) {
        let mut listener = Listener { tracking: Tracking::new(&self), since_ms: None, heard: HashSet::new() };
        let mut renewed = Instant::now();
        loop {
            let to_register = {
                let mut awaited = self.waiters.state.lock().unwrap();
                let new = std::mem::take(&mut awaited.unregistered);
                if renewed.elapsed() >= RENEW_EVERY {
                    renewed = Instant::now();
                    awaited.by_id.retain(|_, waiters| !waiters.is_closed());
                    if awaited.by_id.is_empty() {
                        awaited.serving = None;
                        return;
                    }
                    awaited.by_id.keys().cloned().collect()
                } else {
                    new
                }
            };
            // After an error, each waiter reads its task at the next renewal, and so meets the error itself.
            for ids in to_register.chunks(BATCH_TASKS) {
                match self.register(ids).await {
                    Ok((now_ms, ended)) => {
                        listener.since_ms.get_or_insert(now_ms);
                        self.wake(&ended);
                    }
                    Err(_) => self.wake(ids),
                }
            }
            self.wake(&listener.newly_finished(&self).await.unwrap_or_default());
            tokio::select! {
                () = listener.tracking.changed() => {}
                () = self.waiters.arrived.notified() => {}
                () = tokio::time::sleep(POLL_EVERY) => {}
            }
        }
    }

    /// Returns Redis's time, and those of the ids that no pending task has.
    async fn register(&self, ids: &[String]) -> Result<(u64, Vec<String>)> {
        let request = json!({ "ids": ids, "for_ms": millis(AWAITED_FOR) });
        script!(Drain, "await").in_any_format(true).send(self, &request).await
    }

    fn wake(&self, ids: &[String]) {
        let awaited = self.waiters.state.lock().unwrap();
        ids.iter().filter_map(|id| awaited.by_id.get(id)).for_each(|waiters| waiters.send_replace(()));
    }
}

/// Reads the awaited ids that have finished, in the order of their times.
struct Listener {
    tracking: Tracking,
    /// `None` until something is registered.
    since_ms: Option<u64>,
    /// The ids with that very time. More may yet come with it, so it is read again.
    heard: HashSet<String>,
}

impl Listener {
    async fn newly_finished(&mut self, queue: &Queue) -> Result<Vec<String>> {
        let Some(since_ms) = self.since_ms else { return Ok(Vec::new()) };
        let mut read = redis::pipe();
        read.zrangebyscore_withscores(queue.keys.of("woken"), since_ms, "+inf");
        let (woken,): (Vec<(String, f64)>,) = self.tracking.query(&mut read).await?;
        let is_new = |(id, ms): &&(String, f64)| *ms as u64 > since_ms || !self.heard.contains(id);
        let new = woken.iter().filter(is_new).map(|(id, _)| id.clone()).collect();
        if let Some(&(_, last_ms)) = woken.last() {
            self.since_ms = Some(last_ms as u64);
            self.heard = woken.into_iter().filter(|(_, ms)| *ms == last_ms).map(|(id, _)| id).collect();
        }
        Ok(new)
    }
}
