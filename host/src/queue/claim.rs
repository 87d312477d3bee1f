//! Claiming due tasks, and keeping or reaping the leases on them.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::json;

use super::record::{Payload, Spec, Status, damaged, nonzero};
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
    /// How many were taken from those that were due, with any that expired or were put off.
    pub taken: usize,
    /// When the executor next has a task that may start, if that is known: 0 if it has one already.
    pub next_ms: Option<u64>,
    /// A pause or a limit lets none start before then, whatever is added.
    pub held_back: bool,
}

/// A claimed task, still in its stored form.
pub struct Claimed {
    pub id: Arc<str>,
    spec: ByteBuf,
    /// Empty on a simple first attempt.
    status: ByteBuf,
    blob: Vec<u8>,
}

impl Claimed {
    pub fn open(self, queue: &Arc<str>, executor: &Arc<str>) -> Result<Attempt, Invalid> {
        let (status, spec) = Status::read(&self.status).zip(Spec::read(&self.spec)).ok_or_else(damaged)?;
        let first = Attempt::first(self.id, queue.clone(), executor.clone(), spec.key, spec.first_due_ms);
        let attempt = match spec.payload(self.blob).ok_or_else(damaged)? {
            Payload::Member(member) => first.of_message(member.decode()?),
            Payload::Param(param) => {
                let (group, traceparent) = (spec.group.map(str::to_owned), spec.traceparent.map(str::to_owned));
                Attempt { param, group, traceparent, ..first }
            }
        };
        Ok(Attempt {
            marker: attempt.marker.filter(|_| !status.ran),
            number: status.attempts.max(1),
            conflicts: status.conflicts,
            due_ms: nonzero(status.due_ms).unwrap_or(spec.first_due_ms),
            ..attempt
        })
    }

    fn has_blob(&self) -> bool {
        Spec::read(&self.spec).is_some_and(|spec| spec.blob_bytes > 0)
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
    statuses: Vec<(usize, ByteBuf)>,
    next_ms: i64,
    held_back: bool,
    taken: usize,
}

#[doc(hidden)]
impl Queue {
    /// Claims one batch in all, for the first wants first, and answers for each.
    pub async fn claim(&self, wants: &[Want<'_>], lease: Duration) -> Result<Vec<Claim>> {
        let mut call = script!(Drain, "claim", ["record", "waiting", "life", "claiming"]);
        let request = Request::new(&mut call, wants, lease);
        let replies: Vec<Reply> = call.send(self, &request).await?;
        let claims = replies.into_iter().map(|reply| {
            let claimed = |(id, spec)| Claimed { id, spec, status: ByteBuf::new(), blob: Vec::new() };
            let mut tasks: Vec<_> = reply.ids.into_iter().zip(reply.specs).map(claimed).collect();
            reply.statuses.into_iter().for_each(|(index, status)| tasks[index].status = status);
            Claim { tasks, taken: reply.taken, next_ms: reply.next_ms.try_into().ok(), held_back: reply.held_back }
        });
        let mut claims: Vec<_> = claims.collect();
        self.read_blobs(wants, &mut claims).await?;
        Ok(claims)
    }

    /// Outside the script, since bytes that pass through Lua cost Redis several times as much. A task cannot change
    /// while it runs, so a lease that is still there after the read proves that the blobs are those of its tasks.
    async fn read_blobs(&self, wants: &[Want<'_>], claims: &mut [Claim]) -> Result<()> {
        let tasks: Vec<_> =
            claims.iter_mut().flat_map(|claim| &mut claim.tasks).filter(|task| task.has_blob()).collect();
        if tasks.is_empty() {
            return Ok(());
        }
        let mut read = redis::pipe();
        read.cmd("HMGET").arg(self.keys.of("blobs")).arg(tasks.iter().map(|task| &*task.id).collect::<Vec<_>>());
        read.cmd("ZMSCORE").arg(self.keys.of("leases")).arg(wants.iter().map(|want| want.token).collect::<Vec<_>>());
        let (blobs, leases): (Vec<Option<Vec<u8>>>, Vec<Option<f64>>) = self.query(&read).await?;
        tasks.into_iter().zip(blobs).for_each(|(task, blob)| task.blob = blob.unwrap_or_default());
        claims.iter_mut().zip(leases).filter(|(_, lease)| lease.is_none()).for_each(|(claim, _)| claim.tasks.clear());
        Ok(())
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
