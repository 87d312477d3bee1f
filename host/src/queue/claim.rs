//! Claiming due tasks, and keeping or reaping the leases on them.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::json;

use super::record::{Spec, Status, damaged, nonzero};
use super::script::{Call, script};
use super::{Queue, Result};
use crate::task::Invalid;
use crate::task::attempt::Attempt;
use crate::task::effects::StateValue;
use crate::task::limits::{Limits, Rate};
use crate::task::time::millis;

/// A task that has lost this many leases is dead.
const MOST_LOST_LEASES: u32 = 5;

/// What a daemon has room for. Sending the same token again gets the same tasks.
pub struct Want<'a> {
    pub executor: &'a str,
    pub token: &'a str,
    pub most: usize,
    pub digest: &'a [u8],
    pub limits: &'a Limits,
}

pub struct Claim {
    pub tasks: Vec<Claimed>,
    /// When the executor next has a task that its rate allows.
    pub next_ms: Option<u64>,
    /// It is paused or at its concurrency, so asking at `next_ms` is of no use.
    pub held_back: bool,
}

/// A claimed task, still in its stored form.
pub struct Claimed {
    pub id: Arc<str>,
    spec: ByteBuf,
    /// The status and the blob, except on a plain first attempt.
    detail: Option<Box<(ByteBuf, ByteBuf)>>,
}

impl Claimed {
    pub fn open(&self, queue: &Arc<str>, executor: &Arc<str>) -> Result<Attempt, Invalid> {
        let (status, blob) = match self.detail.as_deref() {
            Some((status, blob)) => (Status::read(status).ok_or_else(damaged)?, blob.as_slice()),
            None => (Status::default(), &[][..]),
        };
        let spec = Spec::read(&self.spec, blob).ok_or_else(damaged)?;
        let first = Attempt::first(self.id.clone(), queue.clone(), executor.clone(), spec.key, spec.first_due_ms);
        let attempt = match spec.member() {
            Some(member) => first.of_message(member.decode()?),
            None => Attempt { param: spec.param()?, ..first },
        };
        Ok(Attempt {
            group: spec.group.map(str::to_owned),
            traceparent: spec.traceparent.map(str::to_owned),
            marker: attempt.marker.filter(|_| !status.ran),
            number: status.attempts.max(1),
            conflicts: status.conflicts,
            due_ms: nonzero(status.due_ms).unwrap_or(spec.first_due_ms),
            ..attempt
        })
    }
}

#[derive(Serialize)]
struct WantRequest<'a> {
    executor: &'a str,
    token: &'a str,
    most: usize,
    digest: usize,
    at_most_once: bool,
    group_concurrency: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    concurrency: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate: Option<Spacing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group_rate: Option<Spacing>,
}

/// A rate as evenly spaced starts. The slack lets a late claim catch up, and the gap is widened to pay for it, so
/// that no period ever holds more starts than the rate.
#[derive(Serialize)]
struct Spacing {
    gap_ms: f64,
    slack_ms: f64,
}

impl From<Rate> for Spacing {
    fn from(rate: Rate) -> Self {
        let slack_ms = 20.0;
        Self { gap_ms: (millis(rate.period) as f64 + slack_ms) / f64::from(rate.count), slack_ms }
    }
}

#[derive(Serialize, Default)]
pub(super) struct Request<'a> {
    lease_ms: u64,
    wants: Vec<WantRequest<'a>>,
}

impl<'a> Request<'a> {
    pub fn new(call: &mut Call<'a>, wants: &[Want<'a>], lease: Duration) -> Self {
        let wants = wants.iter().map(|want| {
            call.executor(want.executor);
            WantRequest {
                executor: want.executor,
                token: want.token,
                most: want.most,
                digest: call.bytes(want.digest),
                at_most_once: want.limits.at_most_once,
                group_concurrency: want.limits.group_concurrency,
                concurrency: want.limits.concurrency,
                rate: want.limits.rate.map(Spacing::from),
                group_rate: want.limits.group_rate.map(Spacing::from),
            }
        });
        Self { lease_ms: millis(lease), wants: wants.collect() }
    }
}

#[derive(Deserialize)]
struct Reply {
    ids: Vec<Arc<str>>,
    specs: Vec<ByteBuf>,
    details: Vec<(usize, ByteBuf, ByteBuf)>,
    next_ms: i64,
    held_back: bool,
}

#[doc(hidden)]
impl Queue {
    /// Claims one batch in all, for the first wants first, and answers for each.
    pub async fn claim(&self, wants: &[Want<'_>], lease: Duration) -> Result<Vec<Claim>> {
        let mut call = script!(Drain, "claim", ["record", "waiting", "life", "claiming"]);
        let request = Request::new(&mut call, wants, lease);
        let replies: Vec<Reply> = call.send(self, &request).await?;
        let claims = replies.into_iter().map(|reply| {
            let mut tasks: Vec<_> =
                reply.ids.into_iter().zip(reply.specs).map(|(id, spec)| Claimed { id, spec, detail: None }).collect();
            for (index, status, blob) in reply.details {
                tasks[index].detail = Some(Box::new((status, blob)));
            }
            Claim { tasks, next_ms: reply.next_ms.try_into().ok(), held_back: reply.held_back }
        });
        Ok(claims.collect())
    }

    /// Returns the tokens that have been reaped.
    pub async fn renew(&self, tokens: &[Arc<str>], lease: Duration) -> Result<Vec<String>> {
        let mut lost = Vec::new();
        for tokens in tokens.chunks(super::BATCH_TASKS) {
            let request = json!({ "tokens": tokens, "lease_ms": millis(lease) });
            lost.extend(script!(Drain, "renew", []).send::<Vec<String>>(self, &request).await?);
        }
        Ok(lost)
    }

    /// Takes back one batch of tasks whose lease ran out before `before_ms`, so that a call that an outage delays
    /// takes no lease that ran out meanwhile. Returns how many claims and tasks that was.
    pub async fn reap(&self, before_ms: u64) -> Result<(usize, usize)> {
        let request = json!({ "before": before_ms, "most_lost": MOST_LOST_LEASES });
        script!(Drain, "reap", ["record", "waiting", "life"]).send(self, &request).await
    }

    pub async fn read_state(&self, executor: &str, key: &str) -> Result<Option<StateValue>> {
        let call = script!(Read, "get_state", ["record", "waiting", "life", "effects"], ["state", "state-expiries"]);
        let (value, hash): (String, String) = call.send(self, &json!({ "executor": executor, "key": key })).await?;
        Ok((!hash.is_empty()).then_some(StateValue { value, hash }))
    }
}
