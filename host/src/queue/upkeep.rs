//! Chores that go in bounded steps: sweeping, trimming the history, and migrating the stored format.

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

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Migration {
    Done,
    More,
    Blocked,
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

    /// One step of the migration. Returns whether there is more to do.
    pub async fn migrate_step(&self) -> Result<bool> {
        match script!(Drain, "migrate").in_any_format(true).send(self, &json!({})).await? {
            Migration::Done => Ok(false),
            Migration::More => Ok(true),
            Migration::Blocked => Err(Error::OlderFormat),
        }
    }

    /// Brings the queue to this release's format, unless a daemon of an older release serves it.
    pub fn migrate(&self) -> BoxFuture<'_, Result<()>> {
        async {
            while self.migrate_step().await? {}
            Ok(())
        }
        .boxed()
    }
}
