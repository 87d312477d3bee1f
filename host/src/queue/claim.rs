//! Claiming due tasks, and keeping or reaping the leases on them.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::json;

use super::intake::{self, DueMember};
use super::record::{Payload, Spec, Status, damaged};
use super::script::script;
use super::{Queue, Result};
use crate::task::attempt::Attempt;
use crate::task::effects::StateValue;
use crate::task::limits::{Limits, Rate};
use crate::task::member::Marker;
use crate::task::report::Waiting;
use crate::task::time::millis;
use crate::task::{Invalid, Key};

/// What a daemon has room for. Sending the same token again gets the same tasks.
pub struct Want<'a> {
    pub executor: &'a str,
    pub token: &'a str,
    pub most: usize,
    pub digest: &'a [u8],
    pub limits: &'a Limits,
    /// Under a rate, how much longer than usual the daemon needs to start a guest. A second at most.
    pub extra_ms: u64,
}

#[derive(Default)]
pub struct Claim {
    pub tasks: Vec<Claimed>,
    /// How many were taken from those that were due, with any that expired or were put off.
    pub taken: usize,
    /// When the executor next has a task that may start, if that is known: 0 if it has one already.
    pub next_ms: Option<u64>,
    /// A hold or a limit lets none start before then, whatever is added.
    pub is_limited: bool,
    /// Under a rate, a task that has not started before this time must be handed back.
    pub start_by_ms: Option<u64>,
}

/// A claimed task, still in its stored form.
pub struct Claimed {
    id: Arc<str>,
    spec: ByteBuf,
    /// Empty if the task had none before the claim.
    status: ByteBuf,
    blob: Vec<u8>,
}

/// What settling a task must say about it, which spares Redis reading its spec.
#[derive(Debug, Clone)]
pub struct Label {
    pub id: Arc<str>,
    pub(super) group: Option<Box<str>>,
    /// Of its id, spec and blob.
    pub(super) bytes: usize,
    /// The caller gave no id, so there is none to remember.
    pub(super) has_made_id: bool,
}

/// An attempt, and the terms on which it may start.
pub struct Opened {
    pub attempt: Attempt,
    /// The last moment at which it may start.
    pub expires_ms: Option<u64>,
    /// Its producer's marker, if that has yet to be checked.
    pub marker: Option<Marker>,
    /// Its last attempt lost a conflict, so this one reserves the state that it reads.
    pub reserves_state: bool,
    /// The generation of its receipt.
    pub generation: u32,
    /// An earlier attempt's SQL may have committed, so no guest may start until that is known.
    pub is_in_doubt: bool,
    /// How many of its last attempts in a row were cut short.
    pub cuts: u32,
}

impl Claimed {
    /// The second part is an error if the task's record is damaged.
    pub fn open(self, queue: &Arc<str>, executor: &Arc<str>) -> (Label, Result<Opened, Invalid>) {
        let spec = Spec::read(&self.spec);
        let label = Label {
            id: self.id.clone(),
            group: spec.as_ref().and_then(|spec| spec.group).map(Box::from),
            bytes: self.id.len() + self.spec.len() + self.blob.len(),
            has_made_id: spec.as_ref().is_some_and(|spec| Key::parse(&self.id) == Some(spec.key)),
        };
        let open = || {
            let (status, spec) = Status::read(&self.status).zip(spec).ok_or_else(damaged)?;
            let (param, message, marker) = match spec.payload(self.blob).ok_or_else(damaged)? {
                Payload::Param(param) => (param, None, None),
                Payload::Member(member) => {
                    let message = member.decode()?;
                    (Box::<str>::from(message.task.param).into(), Some(message.text), message.marker)
                }
            };
            let attempt = Attempt {
                id: self.id,
                queue: queue.clone(),
                executor: executor.clone(),
                key: spec.idempotency_key,
                param,
                group: spec.group.map(str::to_owned),
                message,
                traceparent: spec.traceparent.map(str::to_owned),
                number: status.attempts.max(1),
                first_due_ms: spec.first_due_ms,
                due_ms: status.due_ms().unwrap_or(spec.first_due_ms),
            };
            Ok(Opened {
                attempt,
                expires_ms: spec.expires_ms().filter(|_| !status.admitted && status.lost == 0),
                marker: marker.filter(|_| !status.admitted),
                reserves_state: status.lane() == Some(Waiting::Conflict),
                generation: status.generation,
                is_in_doubt: status.committing,
                cuts: status.cuts,
            })
        };
        (label, open())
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
    marks_starts: bool,
    group_concurrency: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    concurrency: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate: Option<Spacing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group_rate: Option<Spacing>,
}

/// A rate as `lua/modules/rates.lua` takes it.
#[derive(Serialize)]
struct Spacing {
    gap_ms: f64,
    catch_up_ms: u64,
    window_ms: u64,
    extra_ms: u64,
}

impl Spacing {
    /// Covers the round trip to a Redis in the same region, so that a fast rate is reached from there.
    const CATCH_UP_MS: u64 = 20;
    /// Leaves a guest 10 ms more than that, which is a few turns on a busy core.
    const LEAST_WINDOW_MS: u64 = 30;

    /// A task that misses its window wastes its slot, so a slow rate gets a wide window, at a cost of 1%.
    fn new(rate: Rate, extra_ms: u64) -> Self {
        let period_ms = millis(rate.period);
        let window_ms = Self::LEAST_WINDOW_MS.max(period_ms / 100);
        let gap_ms = (period_ms + window_ms) as f64 / f64::from(rate.count);
        Self { gap_ms, catch_up_ms: Self::CATCH_UP_MS, window_ms, extra_ms }
    }
}

#[derive(Serialize)]
struct Request<'a> {
    lease_ms: u64,
    wants: Vec<WantRequest<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    intake: Option<intake::Request<'a>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Answer {
    ids: Vec<Arc<str>>,
    specs: Vec<ByteBuf>,
    statuses: Vec<(usize, ByteBuf)>,
    taken: usize,
    next: Option<u64>,
    is_limited: bool,
    start_by: Option<u64>,
}

impl From<Answer> for Claim {
    fn from(Answer { ids, specs, statuses, taken, next, is_limited, start_by }: Answer) -> Self {
        let claimed = |(id, spec)| Claimed { id, spec, status: ByteBuf::new(), blob: Vec::new() };
        let mut tasks: Vec<_> = ids.into_iter().zip(specs).map(claimed).collect();
        statuses.into_iter().for_each(|(index, status)| tasks[index].status = status);
        Self { tasks, taken, next_ms: next, is_limited, start_by_ms: start_by }
    }
}

/// A running task's id, and the token of its claim.
pub type Owner<'a> = (&'a str, &'a str);

#[doc(hidden)]
impl Queue {
    /// Claims one batch in all, for the first wants first, and answers for each.
    pub async fn claim(&self, wants: &[Want<'_>], lease: Duration) -> Result<Vec<Claim>> {
        Ok(self.take_and_claim(&[], wants, lease).await?.0)
    }

    /// The same, after taking each member that is due and still there with its score: as its task, or as a dead one with
    /// the reason. Also returns the time up to which members were due, or `None` if they must be read again.
    pub async fn take_and_claim(
        &self,
        members: &[DueMember],
        wants: &[Want<'_>],
        lease: Duration,
    ) -> Result<(Vec<Claim>, Option<u64>)> {
        let mut call = script!(Drain, "claim");
        let intake = (!members.is_empty()).then(|| intake::Request::new(members, &mut call));
        let requests = wants.iter().map(|&Want { executor, token, most, digest, limits, extra_ms }| {
            call.executor(executor);
            WantRequest {
                executor,
                token,
                most,
                digest: call.bytes(digest),
                marks_starts: limits.at_most_once,
                group_concurrency: limits.group_concurrency,
                concurrency: limits.concurrency,
                rate: limits.rate.map(|rate| Spacing::new(rate, extra_ms)),
                group_rate: limits.group_rate.map(|rate| Spacing::new(rate, extra_ms)),
            }
        });
        let request = Request { lease_ms: millis(lease), wants: requests.collect(), intake };
        let (answers, taken_until_ms): (Vec<Answer>, u64) = call.send(self, &request).await?;
        let mut claims: Vec<Claim> = answers.into_iter().map(Claim::from).collect();
        self.read_blobs(wants, &mut claims).await?;
        Ok((claims, (taken_until_ms > 0).then_some(taken_until_ms)))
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

    /// Marks at-most-once tasks as started. Returns for each whether its guest may now be entered.
    pub async fn mark_starts(&self, tasks: &[Owner<'_>]) -> Result<Vec<bool>> {
        let (ids, tokens): (Vec<&str>, Vec<&str>) = tasks.iter().copied().unzip();
        script!(Drain, "mark_starts").send(self, &json!({ "ids": ids, "tokens": tokens })).await
    }

    /// Returns the tokens that have been reaped.
    pub async fn renew(&self, tokens: &[Arc<str>], lease: Duration) -> Result<Vec<String>> {
        let mut lost = Vec::new();
        for tokens in tokens.chunks(super::BATCH_TASKS) {
            let request = json!({ "tokens": tokens, "lease_ms": millis(lease) });
            lost.extend(script!(Drain, "renew").send::<Vec<String>>(self, &request).await?);
        }
        Ok(lost)
    }

    /// Takes back one batch of tasks whose lease ran out before `before_ms`, so that a call that an outage delays
    /// takes no lease that ran out meanwhile. Returns how many claims and tasks that was.
    pub async fn reap(&self, before_ms: u64) -> Result<(usize, usize)> {
        script!(Drain, "reap").send(self, &json!({ "before": before_ms })).await
    }

    /// With an `owner`, this also reserves the key for that task until its attempt ends.
    pub async fn read_state(&self, executor: &str, key: &str, owner: Option<Owner<'_>>) -> Result<Option<StateValue>> {
        let mut request = json!({ "executor": executor, "key": key });
        let call = match owner {
            None => script!(Read, "get_state"),
            Some((id, token)) => {
                (request["id"], request["token"]) = (id.into(), token.into());
                script!(Drain, "get_state")
            }
        };
        let (value, hash): (String, String) = call.send(self, &request).await?;
        Ok((!hash.is_empty()).then_some(StateValue { value, hash }))
    }
}
