//! A daemon's chores: the sweep and its heartbeat.

use std::time::Duration;

use serde_json::json;

use super::script::script;
use super::{Queue, Result};
use crate::task::time::millis;

/// How much history stays: the newest done and cancelled tasks within all three.
#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct Keep {
    pub tasks: u64,
    pub bytes: u64,
    pub ms: u64,
}

impl Default for Keep {
    fn default() -> Self {
        Self { tasks: 100_000, bytes: 64 << 20, ms: 7 * 86_400_000 }
    }
}

impl Keep {
    /// More tasks than the default get more room in proportion, or asking for them would change nothing.
    pub fn at_most(tasks: u64) -> Self {
        let usual = Self::default();
        Self { tasks, bytes: usual.bytes.max((usual.bytes / usual.tasks).saturating_mul(tasks)), ..usual }
    }
}

#[doc(hidden)]
impl Queue {
    /// One step of expiring tasks and state and trimming the history. Returns whether there may be more to do.
    pub async fn sweep(&self, keep: Keep) -> Result<bool> {
        let call = script!(Drain, "sweep", ["record", "waiting", "life", "history"], ["state", "state-expiries"]);
        call.send(self, &json!({ "keep": keep })).await
    }

    /// Says that a daemon lives for `live` more, or with zero that it has gone. Returns whether Redis has its report.
    pub async fn heartbeat(&self, daemon: &str, live: Duration, report: Option<&str>) -> Result<bool> {
        let mut call = script!(Drain, "heartbeat", [], ["daemons", "reports"]);
        let mut request = json!({ "daemon": daemon, "live_ms": millis(live) });
        if let Some(report) = report {
            request["report"] = call.bytes(report.as_bytes()).into();
        }
        call.send(self, &request).await
    }
}
