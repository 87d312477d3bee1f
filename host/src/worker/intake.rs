//! The loop that turns due members of the producers' sorted set into scheduled tasks, first due first. It never waits
//! for room to run them.

use std::sync::Arc;

use super::Worker;
use crate::clock::WakeUp;
use crate::queue::intake::DueMember;
use crate::queue::{self, BATCH_BYTES, BATCH_TASKS, Scope, persist};

/// A member's size is unknown until it is read, so reads start with this many, and grow fourfold while members are small.
const FIRST_READ: usize = 8;
/// Members are read and decoded this long before they are due, so that only taking them is left for that moment.
const READ_AHEAD_MS: u64 = 1;

pub(super) struct Intake {
    worker: Arc<Worker>,
    wake_up: Arc<WakeUp>,
    next_read: usize,
}

impl Intake {
    pub fn new(worker: &Arc<Worker>, wake_up: Arc<WakeUp>) -> Self {
        Self { worker: worker.clone(), wake_up, next_read: FIRST_READ }
    }

    pub async fn run(mut self) -> queue::Result<()> {
        loop {
            self.wake_up.wait(&self.worker.clock, READ_AHEAD_MS).await;
            // The watcher wakes it again after the hold.
            if !self.worker.is_held(Scope::Intake) {
                let members = self.read().await?;
                self.take(&members).await?;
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

    /// Takes each member when it is due.
    async fn take(&self, mut members: &[DueMember]) -> queue::Result<()> {
        let Worker { queue, clock, .. } = &*self.worker;
        while let Some(first) = members.first() {
            if first.due_ms > clock.now_ms() + READ_AHEAD_MS {
                // Redis's clock has been set back since the read.
                self.wake_up.set(Some(first.due_ms));
                break;
            }
            clock.approach(first.due_ms).await;
            let taken = persist("take due members", || queue.take_members(members)).await?;
            members = &members[members.partition_point(|member| member.due_ms <= taken.now_ms)..];
        }
        Ok(())
    }
}
