//! Lilishop's markers: a key that a producer sets with a task and deletes to cancel it.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::{Queue, Result, keys};
use crate::task::member::{Marker, Member};
use crate::task::{Key, Task};

const TAG: &str = "{rocketmq_trigger}";
/// Which task took each marker is filed by the hour, and this hour's and the last one's are read. For that long, a task
/// whose marker another task took can be told from one that was cancelled.
const HOUR_MS: u64 = 3_600_000;

static CHECK: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("lua/check_markers.lua")));

/// What a daemon does with markers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "daemon", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Run a task only if its marker exists, and delete the marker
    #[default]
    Consume,
    /// The same, but leave the marker for the Java consumer
    Keep,
    /// Run every task
    Off,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Run,
    Missing,
    /// The task with this key and the same subject took the marker.
    Twin(String),
    /// An unrelated task with this subject took it.
    Collision(String),
}

/// On a Cluster the markers are in another slot than the queue, so they have their own connection.
#[derive(Clone)]
pub struct Markers {
    server: Queue,
    mode: Mode,
    passes: String,
}

impl Markers {
    pub fn new(queue: &Queue, mode: Mode) -> Self {
        let link = Arc::new(queue.link.for_slot(keys::slot(TAG.as_bytes())));
        let server = Queue { link, patience: Some(Duration::from_millis(500)), ..queue.clone() };
        Self { server, mode, passes: format!("{TAG}:ondue:passes") }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn name(marker: &Marker) -> String {
        format!("{TAG}_{}", marker.hash())
    }

    fn key(&self, marker: &Marker) -> Vec<u8> {
        self.server.options.key_encoding.encode(&Self::name(marker))
    }

    /// Safe to ask again: a task that has taken its marker may run until it is released.
    pub async fn check(&self, tasks: &[(Key, &Marker)], now_ms: u64) -> Result<Vec<Verdict>> {
        let takers = |hours_ago| format!("{TAG}:ondue:receipts:{}", (now_ms / HOUR_MS).saturating_sub(hours_ago));
        let mut call = CHECK.key(&self.passes);
        call.key(takers(0))
            .key(takers(1))
            .arg(if self.mode == Mode::Keep { "keep" } else { "consume" })
            .arg(2 * HOUR_MS);
        for (key, marker) in tasks {
            call.key(self.key(marker)).arg(key.to_string() + &marker.subject);
        }
        let call = &call;
        let send = |mut open: super::link::Open| async move { call.invoke_async(&mut open.connection).await };
        let refusals: HashMap<usize, String> = self.server.link.run(self.server.patience, send).await?;
        let verdicts = tasks.iter().zip(1..).map(|((key, marker), index)| {
            match refusals.get(&index).map(|taker| taker.split_at_checked(Key::TEXT_BYTES)) {
                None => Verdict::Run,
                // A failover has undone its first attempt, but not the release of its pass.
                Some(Some((winner, _))) if winner == key.to_string() => Verdict::Run,
                Some(None) => Verdict::Missing,
                Some(Some((winner, subject))) if subject == marker.subject => Verdict::Twin(winner.to_owned()),
                Some(Some((_, subject))) => Verdict::Collision(subject.to_owned()),
            }
        });
        Ok(verdicts.collect())
    }

    /// Drops the passes of tasks whose first attempt has been recorded.
    pub async fn release(&self, keys: &[Key]) -> Result<()> {
        let keys: Vec<String> = keys.iter().map(Key::to_string).collect();
        self.server.query(redis::pipe().srem(&self.passes, keys).ignore()).await
    }

    /// Redis commands, in its own protocol, that give a task back to the Java scanner. Java drops a task without
    /// its marker, so one that ondue has taken is set again, and one that the producer deleted is not.
    pub async fn commands_to_restore(&self, task: &Task, member: &Member) -> Result<Vec<u8>> {
        let mut commands = redis::pipe();
        // Java stops for good at a member that it cannot read.
        let Ok(message) = member.decode() else { return Ok(Vec::new()) };
        if let Some(marker) = &message.marker {
            let has_pass = || async {
                self.server
                    .query::<(bool,)>(
                        redis::pipe().sismember(&self.passes, task.idempotency_key.as_deref().unwrap_or_default()),
                    )
                    .await
            };
            if task.admitted || has_pass().await?.0 {
                // Only the key's existence matters, but Java's serializer must be able to read the value.
                commands.set(self.key(marker), self.server.options.key_encoding.encode("1"));
            }
        }
        Ok(commands.zadd(&self.server.keys.incoming, &member.bytes, member.score).get_packed_pipeline())
    }
}
