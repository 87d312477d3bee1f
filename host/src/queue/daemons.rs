//! The live daemons of a queue: their heartbeats, and what they say in them.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::script::script;
use super::{Queue, Result, Time, time_ms};
use crate::task::report::{Daemon, Waiting};
use crate::task::time::millis;

/// A daemon's news that changes often. It goes with every heartbeat.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Presence {
    /// The version of the holds that it obeys.
    pub holds_version: u64,
    /// The executors whose due tasks it has no room for, and what it lacks.
    pub shortages: BTreeMap<String, Waiting>,
}

/// What a daemon wants kept of finished tasks. Of each setting, the largest among the live daemons applies.
#[derive(Debug, Clone, Serialize)]
pub struct Retention {
    keep_tasks: u64,
    keep_bytes: u64,
    remember_ms: u64,
    /// The executors that it serves, with each one's own `keep_done` in milliseconds, or 0.
    executors: BTreeMap<String, u64>,
}

impl Retention {
    /// Small tasks take about 500 bytes each in the history, so these two limits are met at about the same time.
    pub const DEFAULT_TASKS: u64 = 100_000;
    const DEFAULT_BYTES: u64 = 64 << 20;

    /// More tasks than the default get more bytes in proportion, or asking for them would change nothing.
    pub fn new(keep_tasks: u64, remember_ids: Duration) -> Self {
        // Lua's numbers are exact up to here.
        let exact = |number: u64| number.min(1 << 53);
        let keep_bytes = (Self::DEFAULT_BYTES / Self::DEFAULT_TASKS).saturating_mul(keep_tasks);
        Self {
            keep_tasks: exact(keep_tasks),
            keep_bytes: exact(keep_bytes.max(Self::DEFAULT_BYTES)),
            remember_ms: millis(remember_ids),
            executors: BTreeMap::new(),
        }
    }

    pub fn serving<'a>(&self, executors: impl Iterator<Item = (&'a str, Option<Duration>)>) -> Self {
        let executors = executors.map(|(executor, keep)| (executor.to_owned(), keep.map_or(0, millis))).collect();
        Self { executors, ..self.clone() }
    }
}

pub struct Heartbeat<'a> {
    pub daemon: &'a str,
    pub live_for: Duration,
    pub presence: &'a Presence,
    /// Left out while Redis has them.
    pub report: Option<(&'a Daemon, &'a Retention)>,
    /// Whether to drop the daemons that have gone quiet, and their settings with them.
    pub may_forget: bool,
}

impl Queue {
    /// The daemons that serve this queue now.
    pub async fn daemons(&self) -> Result<Vec<Daemon>> {
        Ok(self.of_live_daemons("reports").await?.into_values().flatten().collect())
    }

    /// By the daemon's id.
    pub(super) async fn presences(&self) -> Result<BTreeMap<String, Presence>> {
        let presences = self.of_live_daemons("presences").await?.into_iter();
        Ok(presences.map(|(daemon, presence)| (daemon, presence.unwrap_or_default())).collect())
    }

    /// Reads a hash of JSON by daemon.
    async fn of_live_daemons<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<BTreeMap<String, Option<T>>> {
        let mut read = redis::pipe();
        read.cmd("TIME").zrange_withscores(self.keys.of("daemons"), 0, -1).hgetall(self.keys.of(key));
        let (time, daemons, values): (Time, HashMap<String, f64>, HashMap<String, String>) = self.query(&read).await?;
        let live = daemons.into_iter().filter(|(_, until)| *until > time_ms(time) as f64);
        let value = |daemon: &str| serde_json::from_str(values.get(daemon)?).ok();
        Ok(live.map(|(daemon, _)| (daemon.clone(), value(&daemon))).collect())
    }

    /// Returns whether Redis has the daemon's report.
    #[doc(hidden)]
    pub async fn heartbeat(&self, beat: &Heartbeat<'_>) -> Result<bool> {
        let presence = serde_json::to_vec(beat.presence).expect("plain data");
        let report =
            beat.report.map(|(report, retention)| (serde_json::to_vec(report).expect("plain data"), retention));
        let mut call = script!(Drain, "heartbeat");
        let mut request = json!({
            "daemon": beat.daemon,
            "live_ms": millis(beat.live_for),
            "presence": call.bytes(&presence),
            "may_forget": beat.may_forget,
        });
        if let Some((report, retention)) = &report {
            (request["report"], request["retention"]) = (call.bytes(report).into(), json!(retention));
        }
        call.send(self, &request).await
    }

    /// Says that a daemon has gone.
    #[doc(hidden)]
    pub async fn withdraw(&self, daemon: &str) -> Result<()> {
        script!(Drain, "heartbeat").send::<bool>(self, &json!({ "daemon": daemon, "live_ms": 0 })).await.map(drop)
    }
}
