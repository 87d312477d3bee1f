//! The loop that polls Redis for what falls due soon, for cancels and for holds, and tells the other loops.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, mpsc, watch};

use super::scheduler::News;
use super::{Host, Worker};
use crate::clock::WakeUp;
use crate::queue::watch::{Snapshot, Watch};
use crate::queue::{self, Scope, persist};
use crate::registry::Plugins;
use crate::task::attempt::Interruption;

/// With every notification lost, this bounds how late a task added at short notice is.
const POLL_EVERY: Duration = Duration::from_millis(100);
/// Changes that come closer together than this are a stream, and are not polled for one by one.
const STREAM_GAP: Duration = Duration::from_millis(3);
/// In a stream, the watcher rests for this many times as long as a poll took, so that it takes a ninth of Redis's time
/// at most; but no longer than this.
const REST_FACTOR: u32 = 8;
const LONGEST_REST: Duration = Duration::from_millis(10);

pub(super) struct Watcher {
    worker: Arc<Worker>,
    watch: Mutex<Watch>,
    plugins: watch::Receiver<Arc<Plugins>>,
    tell_claimer: mpsc::UnboundedSender<News>,
    members_due: Arc<WakeUp>,
    /// `None` until the holds have been read.
    holds_version: Option<u64>,
}

impl Watcher {
    pub fn new(
        worker: &Arc<Worker>,
        host: &Host,
        tell_claimer: mpsc::UnboundedSender<News>,
        members_due: Arc<WakeUp>,
    ) -> Self {
        let (watch, plugins) = (Watch::new(&worker.queue).into(), host.plugins.clone());
        Self { worker: worker.clone(), watch, plugins, tell_claimer, members_due, holds_version: None }
    }

    pub async fn run(mut self) -> queue::Result<()> {
        let mut last_answered = Instant::now();
        loop {
            let plugins = self.plugins.borrow_and_update().clone();
            let asked = Instant::now();
            let poll =
                || async { self.watch.lock().await.poll(self.worker.clock.now_ms(), plugins.entries.len()).await };
            let snapshot = persist("look for due tasks", poll).await?;
            let answered = Instant::now();
            self.worker.clock.observe(snapshot.now_us, asked, answered);
            self.worker.health.note_poll();
            self.pass_on(snapshot, &plugins).await?;

            let rest = ((answered - asked) * REST_FACTOR).min(LONGEST_REST);
            if asked - std::mem::replace(&mut last_answered, answered) < rest.max(STREAM_GAP) {
                tokio::time::sleep(rest).await;
            }
            tokio::select! {
                () = self.watch.get_mut().changed() => {}
                () = tokio::time::sleep(POLL_EVERY) => {}
                Ok(()) = self.plugins.changed() => {}
            }
        }
    }

    async fn pass_on(&mut self, snapshot: Snapshot, plugins: &Plugins) -> queue::Result<()> {
        let worker = self.worker.clone();
        if self.holds_version != Some(snapshot.holds_version) {
            let holds = persist("read the holds", || worker.queue.holds()).await?;
            self.holds_version = Some(holds.version);
            let before = worker.holds.send_replace(holds);
            // A claim may have met the hold, and left its executor to rest.
            let was_held = |executor: &&Arc<str>| before.on(Scope::Executor(executor), 0).is_some();
            let released =
                plugins.entries.keys().filter(was_held).filter(|name| !worker.is_held(Scope::Executor(name)));
            released.for_each(|executor| _ = self.tell_claimer.send(News::RoomMade(executor.clone())));
        }

        let mut heads = match snapshot.heads {
            Some(heads) => heads,
            // More executors have due tasks than this daemon has plugins, so asking for its own costs less.
            None => {
                let served: Vec<&str> = plugins.entries.keys().map(|executor| &**executor).collect();
                let watch = &*self.watch.get_mut();
                persist("look for due tasks", || watch.heads_of(&served)).await?
            }
        };
        let now_ms = worker.clock.now_ms();
        let holds = worker.holds.borrow();
        heads.retain(|(executor, _)| holds.on(Scope::Executor(executor), now_ms).is_none());
        if !heads.is_empty() {
            _ = self.tell_claimer.send(News::Due(heads));
        }
        self.members_due.set(snapshot.incoming_ms);
        worker.crons.set(snapshot.cron_ms);
        for (id, token) in &snapshot.stops {
            let Some(lease) = worker.leases.get(token) else { continue };
            let cancelled = lease.tasks.iter().filter(|task| *task.label.id == **id);
            cancelled.for_each(|task| task.stop.request(Interruption::Cancelled));
        }
        Ok(())
    }
}
