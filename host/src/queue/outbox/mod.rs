//! The outbox's side in Redis: its relay's lease and report, and applying its rows once.

mod ledger;
mod rows;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use ledger::{Ledger, Refusal};
pub use rows::{Outcome, Row};

use super::script::script;
use super::{Queue, Result};
use crate::task::Key;
use crate::task::report::OutboxStats;
use crate::task::time::millis;

/// After this long without a relay, the queue is taken to have given up its outbox.
const FORGET_AFTER_MS: u64 = 86_400_000;
/// A relay that works counts its rows at least this often, however long that takes.
const COUNTED_WITHIN_MS: u64 = 45_000;

/// What waits in the table.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Backlog {
    pub rows: u64,
    pub lag_ms: u64,
    pub stranded: BTreeMap<String, u64>,
}

/// What the holder of the lease has to say. A field that is `None` stays as it is in Redis.
#[derive(Default, Serialize)]
pub struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub daemon: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    /// Empty while rows flow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_json")]
    pub backlog: Option<Backlog>,
}

fn as_json<S: serde::Serializer>(backlog: &Option<Backlog>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&serde_json::to_string(backlog).expect("plain data"))
}

#[derive(Clone, Copy)]
pub enum LeaseChange {
    Take(Duration),
    Renew(Duration),
    GiveUp,
}

pub struct Lease {
    /// Whether the caller's token has it.
    pub is_held: bool,
    /// The URL that its last holder gave.
    pub database: String,
    /// How far Redis's clock is ahead of the database's, in microseconds, as the last rows were applied.
    pub offset_us: Option<i64>,
    token: Key,
    applied: u64,
}

#[doc(hidden)]
impl Queue {
    pub async fn change_relay_lease(&self, token: Key, change: LeaseChange, report: &Report) -> Result<Lease> {
        let (take, lease_ms) = match change {
            LeaseChange::Take(length) => (true, millis(length)),
            LeaseChange::Renew(length) => (false, millis(length)),
            LeaseChange::GiveUp => (false, 0),
        };
        let request =
            serde_json::json!({ "token": token.to_string(), "take": take, "lease_ms": lease_ms, "report": report });
        let (is_held, applied, offset, database): (bool, u64, String, String) =
            script!(Drain, "relay_lease").send(self, &request).await?;
        Ok(Lease { is_held, database, offset_us: offset.parse().ok(), token, applied })
    }

    pub(super) async fn outbox_stats(&self, now_ms: u64) -> Result<Option<OutboxStats>> {
        let (mut fields,): (HashMap<String, String>,) =
            self.query(redis::pipe().hgetall(self.keys.of("outbox"))).await?;
        let mut take = |field| fields.remove(field).unwrap_or_default();
        let [until_ms, measured_ms] = ["until", "measured"].map(|field| take(field).parse().unwrap_or(0_u64));
        if until_ms + FORGET_AFTER_MS < now_ms {
            return Ok(None);
        }
        let relay = (!take("token").is_empty() && until_ms > now_ms).then(|| take("daemon"));
        let waiting = Some(take("waiting")).filter(|reason| !reason.is_empty());
        let Backlog { rows, lag_ms, stranded } = serde_json::from_str(&take("backlog")).unwrap_or_default();
        let age_ms = now_ms.saturating_sub(measured_ms);
        let is_current = relay.is_some() && waiting.is_none() && age_ms <= COUNTED_WITHIN_MS;
        Ok(Some(OutboxStats {
            database: take("database"),
            rows,
            lag_ms: lag_ms + if is_current { 0 } else { age_ms },
            waiting: match (waiting, &relay) {
                (None, None) => Some("no daemon relays it: start one with --outbox".into()),
                (waiting, _) => waiting,
            },
            relay,
            stranded,
        }))
    }
}
