//! Holds: the records that keep tasks from starting. A pause is one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::script::script;
use super::{Queue, Result};
use crate::task::check_name;
use crate::task::report::Waiting;

/// A daemon hears of a hold within 100 ms, and then needs a few calls. One that takes this long is in trouble.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);

/// What a hold applies to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope<'a> {
    Executor(&'a str),
    /// The intake from the producers' sorted set.
    Intake,
}

impl Scope<'_> {
    /// Its field in the hash of holds.
    pub(super) fn field(self) -> String {
        match self {
            Self::Executor(executor) => format!("executor:{executor}"),
            Self::Intake => "intake".into(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Paused,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Hold {
    pub reason: Reason,
    /// When it ends by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until_ms: Option<u64>,
}

const PAUSE: Hold = Hold { reason: Reason::Paused, until_ms: None };

impl From<Hold> for Waiting {
    fn from(hold: Hold) -> Self {
        match hold.reason {
            Reason::Paused => Self::Paused,
        }
    }
}

/// A queue's holds at one moment.
#[derive(Debug, Clone, Default)]
pub struct Holds {
    /// Rises with each change.
    pub version: u64,
    by_field: BTreeMap<String, Hold>,
}

impl Holds {
    pub fn on(&self, scope: Scope, now_ms: u64) -> Option<Hold> {
        if self.by_field.is_empty() {
            return None;
        }
        self.by_field.get(&scope.field()).copied().filter(|hold| hold.until_ms.is_none_or(|until| until > now_ms))
    }

    pub(super) fn executors(&self) -> impl Iterator<Item = &str> {
        self.by_field.keys().filter_map(|field| field.strip_prefix("executor:"))
    }
}

/// The answer to a pause.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pause {
    /// False if it was paused already.
    pub changed: bool,
    /// The live daemons that did not confirm it in time. They may still start tasks that they had claimed.
    pub unanswered: Vec<String>,
}

impl Queue {
    /// Pauses an executor or the intake on every daemon. It returns once each live daemon has handed back the tasks
    /// that it had claimed and not started, or after three seconds. Attempts that have started go on.
    pub async fn pause(&self, scope: Scope<'_>) -> Result<Pause> {
        let (changed, version) = self.set_hold(scope, Some(PAUSE)).await?;
        let began = Instant::now();
        loop {
            let behind = self.presences().await?.into_iter().filter(|(_, presence)| presence.holds_version < version);
            let unanswered: Vec<String> = behind.map(|(daemon, _)| daemon).collect();
            if unanswered.is_empty() || began.elapsed() >= ANSWER_WITHIN {
                return Ok(Pause { changed, unanswered });
            }
            tokio::time::sleep(began.elapsed() / 4).await;
        }
    }

    /// Ends a pause. Returns whether there was one.
    pub async fn resume(&self, scope: Scope<'_>) -> Result<bool> {
        Ok(self.set_hold(scope, None).await?.0)
    }

    /// [`pause`](Self::pause) or [`resume`](Self::resume) for an executor. Returns whether that changed anything.
    pub async fn set_paused(&self, executor: &str, paused: bool) -> Result<bool> {
        self.pause_or_resume(Scope::Executor(executor), paused).await.map(|pause| pause.changed)
    }

    /// The same for the intake from the producers' sorted set.
    pub async fn set_intake_paused(&self, paused: bool) -> Result<bool> {
        self.pause_or_resume(Scope::Intake, paused).await.map(|pause| pause.changed)
    }

    pub(crate) async fn pause_or_resume(&self, scope: Scope<'_>, paused: bool) -> Result<Pause> {
        if paused {
            return self.pause(scope).await;
        }
        Ok(Pause { changed: self.resume(scope).await?, unanswered: Vec::new() })
    }

    /// Returns whether that changed anything, and the version of the holds.
    async fn set_hold(&self, scope: Scope<'_>, hold: Option<Hold>) -> Result<(bool, u64)> {
        if let Scope::Executor(executor) = scope {
            check_name("executor", executor)?;
        }
        let mut request = json!({ "scope": scope.field() });
        if let Some(hold) = hold {
            request["hold"] = json!(hold);
        }
        script!(Drain, "set_hold").with_receipt().send(self, &request).await
    }

    #[doc(hidden)]
    pub async fn holds(&self) -> Result<Holds> {
        // The version comes first, so that the holds are at least as new. Until a queue is migrated, its pauses are in
        // a set, where the empty name is the intake.
        let mut read = redis::pipe();
        read.get(self.keys.of("holds-version")).smembers(self.keys.of("paused")).hgetall(self.keys.of("holds"));
        let (version, paused, stored): (Option<u64>, Vec<String>, BTreeMap<String, Vec<u8>>) =
            self.query(&read).await?;
        let paused = paused.iter().map(|name| if name.is_empty() { Scope::Intake } else { Scope::Executor(name) });
        let stored = stored.into_iter().filter_map(|(field, hold)| Some((field, rmp_serde::from_slice(&hold).ok()?)));
        let by_field = paused.map(|scope| (scope.field(), PAUSE)).chain(stored).collect();
        Ok(Holds { version: version.unwrap_or(0), by_field })
    }
}
