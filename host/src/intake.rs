//! The loop that moves due members of the producers' sorted set into the state machine, first due first.

use std::collections::BTreeSet;

use crate::clock::{Clock, Cue};
use crate::queue::{self, Queue, persist};
use crate::task::text::printable;

/// Calls `scheduled` with each executor that has been given a task.
pub async fn run(queue: &Queue, clock: &Clock, cue: &Cue, scheduled: impl Fn(&str)) -> queue::Result<()> {
    loop {
        cue.wait(clock).await;
        let due = persist("read the producers' set", || queue.due_members()).await?;
        cue.set(due.next_ms);
        let members: Vec<_> = due
            .members
            .into_iter()
            .map(|member| {
                let task = member.decode().map(|message| message.task);
                (member, task)
            })
            .collect();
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
