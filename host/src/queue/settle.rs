//! Recording how attempts ended, with their effects.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::add::Prepared;
use super::claim::Label;
use super::commit::CommitRequest;
use super::ending::{Commit, Ending, Failure, Sql, Verdict};
use super::script::{Call, script};
use super::{Queue, Result};
use crate::task::time::millis;
use crate::task::{Key, State};

/// Sizes in the history are rounded up to this, so that tasks of about one size can share a status.
const SIZE_STEP: usize = 64;

/// The tasks of one claim that have ended.
pub struct Settlement<'a> {
    pub executor: &'a str,
    pub token: &'a str,
    /// How many tasks the claim took.
    pub claimed: usize,
    /// The daemon is stopping, so a write that would wait for a reserved key commits now, and the key's holder loses again.
    pub cannot_wait: bool,
    pub endings: Vec<(&'a Label, &'a Ending)>,
}

#[derive(Debug, Deserialize)]
pub struct Settled {
    pub rejections: Vec<Rejection>,
    /// The history is over its limits by enough for a whole step of trimming.
    pub needs_trimming: bool,
}

/// An ending that Redis did not record. Unless it was lost, the task is still running under its token.
#[derive(Debug, Deserialize)]
pub struct Rejection {
    pub token: Arc<str>,
    pub id: Arc<str>,
    pub kind: Refusal,
    /// The state key, or why the effects were refused.
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Refusal {
    /// The token no longer holds the task.
    Lost,
    /// State that the attempt read has changed, or is about to.
    Conflict,
    /// An earlier task has reserved a key that the attempt wrote without reading. The same ending can commit later.
    Reserved,
    /// A task whose commit is in doubt has reserved such a key, and may need this attempt's place to be resolved.
    Blocked,
    /// An effect cannot be applied.
    Refused,
}

#[derive(Serialize)]
struct Request<'a> {
    has_effects: bool,
    claims: Vec<ClaimRequest<'a>>,
}

#[derive(Serialize)]
struct ClaimRequest<'a> {
    executor: &'a str,
    token: &'a str,
    claimed: usize,
    cannot_wait: bool,
    ids: Vec<&'a str>,
    groups: Vec<&'a str>,
    results: Vec<usize>,
    endings: Vec<EndingRequest<'a>>,
}

#[derive(Serialize)]
struct EndingRequest<'a> {
    count: usize,
    #[serde(flatten)]
    shape: Shape<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    effects: Option<CommitRequest<'a>>,
}

/// An ending as `lua/modules/attempts.lua` takes it. Tasks with the same shape travel as one ending.
#[derive(Serialize, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Shape<'a> {
    /// Sets apart each ending that has a failure or effects, and keeps those in their order.
    #[serde(skip)]
    position: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    started: Option<u64>,
    bytes: usize,
    made_id: bool,
    kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<State>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    logs: &'a [String],
    #[serde(flatten)]
    sql: Option<Sql>,
}

#[derive(Serialize, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
enum Kind {
    #[default]
    Done,
    Retry,
    Dead,
    Postponed,
    Cut,
    Conflict,
    Rejected,
    Expired,
}

impl<'a> Shape<'a> {
    fn of(position: usize, label: &Label, ending: &'a Ending) -> Self {
        let bytes = (label.bytes + ending.result().map_or(0, str::len)).next_multiple_of(SIZE_STEP);
        let base = Self { bytes, made_id: label.has_made_id, ..Self::default() };
        let rejected = |state, error| Self { kind: Kind::Rejected, state: Some(state), error: Some(error), ..base };
        let (started_ms, verdict, sql) = match ending {
            Ending::Ran { started_ms, verdict, sql } => (started_ms, verdict, *sql),
            Ending::HandedBack { delay } => return Self { kind: Kind::Postponed, delay: delay.map(millis), ..base },
            Ending::Expired => return Self { kind: Kind::Expired, ..base },
            Ending::Unrunnable(reason) => return rejected(State::Dead, reason),
            Ending::Withdrawn(reason) => return rejected(State::Cancelled, reason),
        };
        let ran = Self { started: Some(*started_ms), sql, ..base };
        let failed = |kind, Failure { error, logs }: &'a Failure| Self {
            position: Some(position),
            kind,
            error: Some(error),
            logs,
            ..ran
        };
        match verdict {
            Verdict::Done { commit, .. } => Self { position: commit.as_ref().map(|_| position), ..ran },
            Verdict::Retry { failure, delay } => Self { delay: Some(millis(*delay)), ..failed(Kind::Retry, failure) },
            Verdict::Dead(failure) => failed(Kind::Dead, failure),
            Verdict::Postponed { delay } => Self { kind: Kind::Postponed, delay: delay.map(millis), ..ran },
            Verdict::CutShort { cause, delay } => {
                Self { kind: Kind::Cut, error: Some(cause), delay: Some(millis(*delay)), ..ran }
            }
            Verdict::Conflict { key } => Self { kind: Kind::Conflict, key: Some(key), ..ran },
        }
    }
}

impl<'a> Settlement<'a> {
    /// `prepared` yields the follow-up tasks of each ending that has effects, in order.
    fn request(
        &self,
        prepared: &mut impl Iterator<Item = &'a [Prepared<'a>]>,
        call: &mut Call<'a>,
    ) -> ClaimRequest<'a> {
        let &Self { executor, token, claimed, cannot_wait, ref endings } = self;
        call.executor(executor);
        let shapes: Vec<Shape> =
            endings.iter().enumerate().map(|(index, (label, ending))| Shape::of(index, label, ending)).collect();
        let mut order: Vec<usize> = (0..endings.len()).collect();
        order.sort_by_key(|index| &shapes[*index]);

        let sorted = || order.iter().map(|index| endings[*index]);
        let mut groups: Vec<&str> = sorted().map(|(label, _)| label.group.as_deref().unwrap_or_default()).collect();
        if groups.iter().all(|group| group.is_empty()) {
            groups.clear();
        }
        let mut results: Vec<usize> =
            sorted().map(|(_, ending)| ending.result().map_or(0, |result| call.bytes(result.as_bytes()))).collect();
        if results.iter().all(|result| *result == 0) {
            results.clear();
        }
        let endings = order.chunk_by(|a, b| shapes[*a] == shapes[*b]).map(|alike| {
            let commit = endings[alike[0]].1.commit();
            let effects = commit.map(|commit| commit.request(prepared.next().expect("one for each commit"), call));
            EndingRequest { count: alike.len(), shape: shapes[alike[0]], effects }
        });
        let ids = sorted().map(|(label, _)| &*label.id).collect();
        ClaimRequest { executor, token, claimed, cannot_wait, ids, groups, results, endings: endings.collect() }
    }
}

impl Queue {
    /// One call at a time for each client. To send again after an error, give the same `request_id`.
    #[doc(hidden)]
    pub async fn settle(&self, request_id: Key, settlements: &[Settlement<'_>]) -> Result<Settled> {
        let commits = settlements.iter().flat_map(|claim| &claim.endings).filter_map(|(_, ending)| ending.commit());
        let prepared: Vec<Vec<Prepared>> = commits.map(Commit::prepare).collect();
        let mut each_prepared = prepared.iter().map(Vec::as_slice);
        let mut call = script!(Drain, "settle").with_receipt_in(self.receipt_slot, request_id);
        let claims = settlements.iter().map(|claim| claim.request(&mut each_prepared, &mut call)).collect();
        call.send(self, &Request { has_effects: !prepared.is_empty(), claims }).await
    }
}
