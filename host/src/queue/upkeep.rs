//! Chores that go in bounded steps: sweeping, trimming the history, and migrating the stored format.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde_json::json;

use super::script::script;
use super::{Error, Queue, Result};

/// Where trimming has got to.
#[derive(Debug, Default, Deserialize)]
pub struct Trim {
    pub has_more: bool,
    /// Those that the next step is likely to trim.
    executors: Vec<String>,
}

/// A daemon whose heartbeat has lapsed may only have been cut off by an outage. Once Redis answers again, one that lives
/// is heard from within 2 s and a reconnection.
const LISTEN_FOR: Duration = Duration::from_secs(3);
const LISTEN_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Migration {
    Done,
    More,
    /// A daemon of an older release is alive.
    Blocked,
    /// One has gone quiet without saying that it stopped.
    Lapsed,
}

#[doc(hidden)]
impl Queue {
    /// One step of dropping what has expired. `max_memory` is Redis's, or zero. Returns whether there may be more.
    pub async fn sweep(&self, max_memory: u64) -> Result<bool> {
        script!(Drain, "sweep").send(self, &json!({ "max_memory": max_memory })).await
    }

    /// One step of trimming the history to its limits, or past them if Redis is short of memory.
    pub async fn trim(&self, last: &Trim, is_short_of_memory: bool) -> Result<Trim> {
        let mut call = script!(Drain, "trim");
        last.executors.iter().for_each(|executor| call.executor(executor));
        let trim: Trim = call.send(self, &json!({ "is_short_of_memory": is_short_of_memory })).await?;
        Ok(if trim.has_more { trim } else { Trim { executors: last.executors.clone(), ..trim } })
    }

    pub async fn migrate_step(&self, ignores_lapsed: bool) -> Result<Migration> {
        script!(Drain, "migrate").in_any_format(true).send(self, &json!({ "ignores_lapsed": ignores_lapsed })).await
    }

    /// Brings the queue to this release's format, unless a daemon of an older release serves it.
    pub fn migrate(&self) -> BoxFuture<'_, Result<()>> {
        let steps = async {
            let mut listened = Duration::ZERO;
            loop {
                let asked = Instant::now();
                match self.migrate_step(listened >= LISTEN_FOR).await? {
                    Migration::Done => return Ok(()),
                    Migration::More => {}
                    Migration::Blocked => return Err(Error::OlderFormat),
                    Migration::Lapsed => {
                        // A slow answer is an outage, after which the listening starts again.
                        listened =
                            if asked.elapsed() < LISTEN_FOR / 3 { listened + LISTEN_EVERY } else { Duration::ZERO };
                        tokio::time::sleep(LISTEN_EVERY).await;
                    }
                }
            }
        };
        steps.boxed()
    }
}
