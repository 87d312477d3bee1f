//! The loop that reads due members of the producers' sorted set, first due first, and gives them to the claimer to take
//! in with its next call. They never wait for room to run.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::Worker;
use crate::clock::WakeUp;
use crate::queue::intake::DueMember;
use crate::queue::{self, BATCH_BYTES, BATCH_TASKS, Error, Scope, persist};
use crate::task::member::Oddity;

/// A member's size is unknown until it is read, so reads start with this many, and grow fourfold while members are small.
const FIRST_READ: usize = 8;
/// Members are read and decoded this long before they are due, so that only taking them is left for that moment.
const READ_AHEAD_MS: u64 = 1;

/// After Redis has refused to take members. Claims go on meanwhile.
const AFTER_REFUSAL: Duration = Duration::from_millis(500);
/// Far more than real producers have. The limit keeps generated spellings from filling the memory and the log.
const MOST_ODDITIES_LOGGED: usize = 100;

/// Members to take in, and where to send them back with what [`Queue::take_and_claim`](crate::Queue) said of them.
pub(super) struct Delivery {
    pub members: Vec<DueMember>,
    pub reply: oneshot::Sender<(Vec<DueMember>, queue::Result<Option<u64>>)>,
}

pub(super) struct Intake {
    worker: Arc<Worker>,
    wake_up: Arc<WakeUp>,
    claimer: mpsc::Sender<Delivery>,
    next_read: usize,
    /// The refusal that was last logged.
    refusal: Option<Error>,
    logged_oddities: BTreeSet<Oddity>,
}

impl Intake {
    pub fn new(worker: &Arc<Worker>, wake_up: Arc<WakeUp>, claimer: mpsc::Sender<Delivery>) -> Self {
        Self {
            worker: worker.clone(),
            wake_up,
            claimer,
            next_read: FIRST_READ,
            refusal: None,
            logged_oddities: BTreeSet::new(),
        }
    }

    pub async fn run(mut self) -> queue::Result<()> {
        loop {
            self.wake_up.wait(&self.worker.clock, READ_AHEAD_MS).await;
            // The watcher wakes it again after the hold.
            if !self.worker.is_held(Scope::Intake) {
                let members = self.read().await?;
                self.log_new_oddities(&members);
                self.take(members).await;
            }
        }
    }

    async fn read(&mut self) -> queue::Result<Vec<DueMember>> {
        let Worker { queue, clock, .. } = &*self.worker;
        let read = || queue.due_members(clock.now_ms() + READ_AHEAD_MS, self.next_read);
        let due = persist("read the producers' set", read).await?;
        self.wake_up.set(due.next_ms);
        let largest = due.members.iter().map(DueMember::size).max().unwrap_or(0);
        self.next_read = (due.members.len() * 4).clamp(FIRST_READ, BATCH_TASKS).min(BATCH_BYTES.div_ceil(largest + 1));
        Ok(due.members)
    }

    fn log_new_oddities(&mut self, members: &[DueMember]) {
        let (queue, logged) = (self.worker.queue.name(), &mut self.logged_oddities);
        for DueMember { executor, oddities, .. } in members {
            for oddity in oddities {
                if logged.len() < MOST_ODDITIES_LOGGED && !logged.contains(oddity) {
                    logged.insert(oddity.clone());
                    tracing::warn!(queue, executor, "a member has {oddity}. Later ones like it are not logged");
                }
            }
        }
    }

    /// Has each member taken when it is due. Any that are left over are read again.
    async fn take(&mut self, mut members: Vec<DueMember>) {
        let clock = &self.worker.clock;
        // A first member that is not due soon means that Redis's clock has been set back since the read.
        while let Some(first) = members.first().filter(|first| first.due_ms <= clock.now_ms() + READ_AHEAD_MS) {
            clock.approach(first.due_ms).await;
            let (reply, answer) = oneshot::channel();
            _ = self.claimer.send(Delivery { members, reply }).await;
            // The claimer is gone only when the daemon is ending.
            let Ok((returned, taken)) = answer.await else { return };
            members = returned;
            match taken {
                Ok(Some(until_ms)) => members.retain(|member| member.due_ms > until_ms),
                Ok(None) => break,
                Err(error) => {
                    if self.refusal.replace(error.clone()).as_ref() != Some(&error) {
                        tracing::error!("cannot take due members: {error}; trying again");
                    }
                    tokio::time::sleep(AFTER_REFUSAL).await;
                    break;
                }
            }
            self.refusal = None;
        }
        self.wake_up.set(members.first().map(|first| first.due_ms));
    }
}
