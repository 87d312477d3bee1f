//! What daemons say about themselves, and what a queue says about its tasks as a whole.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::State;

/// A live daemon.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Daemon {
    pub id: String,
    pub host: String,
    pub pid: u32,
    pub version: String,
    pub started_ms: u64,
    pub plugins: Vec<PluginReport>,
}

/// One executor on one daemon.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct PluginReport {
    pub executor: String,
    /// The SHA-256 of the component that serves, if one does. With no error either, the plugin is still loading.
    pub digest: Option<String>,
    /// Why the files now in the directory did not load.
    pub error: Option<String>,
    pub concurrency: Option<u32>,
    pub rate: Option<String>,
    pub grants: Vec<String>,
}

impl PluginReport {
    /// No version serves, and the daemon has yet to accept or refuse the present files.
    pub fn is_loading(&self) -> bool {
        self.digest.is_none() && self.error.is_none()
    }
}

/// Why a due task has not started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Waiting {
    NoPlugin,
    Paused,
    Rate,
    Concurrency,
    Group,
    /// It lost a conflict on a state key, and waits for its turn on that key.
    Conflict,
    /// It has lost several leases, and waits to run with few others like it.
    LostLeases,
    /// Its executor has used its share of a daemon's slots.
    Slots,
    /// Its executor has used its share of a daemon's memory budget.
    Memory,
    /// A database of its executor cannot be reached or used.
    Database,
    /// Its executor has used all the connections in a database's pool.
    Pool,
    /// Nothing holds it, but the daemons are busy with earlier tasks.
    Backlog,
}

impl Waiting {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoPlugin => "no plugin",
            Self::Paused => "paused",
            Self::Rate => "rate",
            Self::Concurrency => "concurrency",
            Self::Group => "group",
            Self::Conflict => "conflict",
            Self::LostLeases => "lost leases",
            Self::Slots => "slots",
            Self::Memory => "memory",
            Self::Database => "database",
            Self::Pool => "pool",
            Self::Backlog => "backlog",
        }
    }
}

/// Tasks by state. `done` is every completion ever; the others count what is stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
pub struct Counts {
    pub incoming: u64,
    pub scheduled: u64,
    pub running: u64,
    pub done: u64,
    pub dead: u64,
    pub cancelled: u64,
}

impl Counts {
    pub fn of(&mut self, state: State) -> &mut u64 {
        match state {
            State::Incoming => &mut self.incoming,
            State::Scheduled => &mut self.scheduled,
            State::Running => &mut self.running,
            State::Done => &mut self.done,
            State::Dead => &mut self.dead,
            State::Cancelled => &mut self.cancelled,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ExecutorStats {
    #[serde(flatten)]
    pub counts: Counts,
    pub paused: bool,
    /// Why its due tasks have not started, where something holds them.
    pub waiting: Option<Waiting>,
    /// The earliest due time among the tasks that no group holds back.
    pub next_due_ms: Option<u64>,
}

#[derive(Debug, Clone, Default, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Stats {
    pub queue: String,
    /// The Redis server that holds the queue.
    pub server: String,
    pub now_ms: u64,
    #[serde(flatten)]
    pub counts: Counts,
    pub executors: BTreeMap<String, ExecutorStats>,
    /// When the soonest incoming member is due.
    pub next_incoming_ms: Option<u64>,
    /// How many of the soonest incoming members were decoded for the executors' `incoming` counts.
    pub incoming_decoded: u64,
    /// Incoming members whose score can only be micro- or nanoseconds. They never fall due.
    pub implausible_scores: u64,
    pub intake_paused: bool,
    pub daemons: usize,
    /// Left out unless a daemon has had `--outbox` for this queue within the last day.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outbox: Option<OutboxStats>,
}

/// A queue's outbox, as its relay last saw it.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct OutboxStats {
    /// Its URL, without the password.
    pub database: String,
    /// The daemon that relays it now, if one does.
    pub relay: Option<String>,
    /// The rows that wait for this queue.
    pub rows: u64,
    /// The age of the oldest. While no relay can look, this goes on growing, since rows may be arriving.
    pub lag_ms: u64,
    /// Why rows are not being relayed, if they are not.
    pub waiting: Option<String>,
    /// Other queues whose oldest row has waited for over a minute, with how many rows each has.
    pub stranded: BTreeMap<String, u64>,
}
