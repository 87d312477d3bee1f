//! The loop that moves due members of the producers' sorted set into the state machine, first due first.

use std::collections::BTreeSet;

use crate::clock::{Clock, Cue};
use crate::queue::intake::DueMember;
use crate::queue::{self, BATCH_BYTES, BATCH_TASKS, Queue, persist};
use crate::task::text::printable;

const FIRST_READ: usize = 8;

/// Calls `scheduled` with each executor that has been given a task.
pub async fn run(queue: &Queue, clock: &Clock, cue: &Cue, scheduled: impl Fn(&str)) -> queue::Result<()> {
    let mut most = FIRST_READ;
    loop {
        cue.wait(clock).await;
        let due = persist("read the producers' set", || queue.due_members(clock.now_ms(), most)).await?;
        cue.set(due.next_ms);
        // A member's size is unknown until it is read, so reads grow only while the members are small.
        let largest = due.members.iter().map(|due| due.member.bytes.len()).max().unwrap_or(0);
        most = (due.members.len() * 4).clamp(FIRST_READ, BATCH_TASKS).min(BATCH_BYTES.div_ceil(largest + 1));

        let members: Vec<_> = due.members.into_iter().map(DueMember::decoded).collect();
        if members.is_empty() || persist("take due members", || queue.take_members(&members)).await? == 0 {
            continue;
        }

        let executors: BTreeSet<&str> =
            members.iter().filter_map(|(_, task)| Some(task.as_ref().ok()?.executor.as_str())).collect();
        executors.into_iter().for_each(&scheduled);
        let mut errors = members.iter().filter_map(|(_, task)| task.as_ref().err());
        if let Some(first) = errors.next() {
            let count = 1 + errors.count();
            tracing::warn!(
                queue = queue.name(),
                count,
                "a member could not be decoded, and is kept as a dead task: {}",
                printable(&first.0)
            );
        }
    }
}
