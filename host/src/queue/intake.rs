//! Moving due members out of the producers' sorted set.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::claim::{self, Want};
use super::script::script;
use super::watch::HORIZON_MS;
use super::{Queue, Result, record};
use crate::task::attempt::Attempt;
use crate::task::member::{Member, Message};
use crate::task::time::{MILLIS_FROM, epoch_to_ms};
use crate::task::{Invalid, Key, NewTask};

pub struct DueMembers {
    /// First due first, and at most one batch.
    pub members: Vec<DueMember>,
    /// When to read again, if that is soon.
    pub next_ms: Option<u64>,
}

pub struct DueMember {
    pub member: Member,
    /// As Redis printed it, to compare with how it prints it later.
    score: String,
    due_ms: u64,
}

/// A member on its way to becoming a task.
pub struct Decoded {
    due: DueMember,
    pub message: Result<Message, Invalid>,
    key: Key,
    /// The id, unless the message has one that is free.
    made_id: Arc<str>,
}

#[derive(Debug, Deserialize)]
pub struct Taken {
    pub count: usize,
    /// Which members were claimed at once, counted from 1 and rising.
    claimed: Vec<usize>,
    /// A call whose reply was lost may have claimed some. A claim with the same wants gets them.
    pub must_claim: bool,
    now_ms: u64,
}

impl DueMember {
    fn new((bytes, score): (Vec<u8>, String)) -> Self {
        let member = Member { bytes, score: score.parse().unwrap_or_default() };
        Self { due_ms: epoch_to_ms(member.score), member, score }
    }

    pub fn decoded(self) -> Decoded {
        let key = Key::next();
        Decoded { message: self.member.decode(), due: self, key, made_id: key.to_string().into() }
    }
}

impl Decoded {
    pub fn executor(&self) -> Option<&str> {
        Some(&self.message.as_ref().ok()?.task.executor)
    }

    /// For one that was claimed at once.
    pub fn into_attempt(self, queue: &Arc<str>, executor: &Arc<str>) -> Option<Attempt> {
        let message = self.message.ok()?;
        let id = message.task.id.as_deref().map_or(self.made_id, Arc::from);
        Some(Attempt::first(id, queue.clone(), executor.clone(), self.key, self.due.due_ms).of_message(message))
    }
}

impl Taken {
    /// When the first of the members falls due that the call came too early for.
    pub fn next_ms(&self, members: &[Decoded]) -> Option<u64> {
        members.iter().map(|member| member.due.due_ms).find(|due_ms| *due_ms > self.now_ms)
    }

    /// Whether the member at this index in the call was claimed at once.
    pub fn has_claimed(&self, index: usize) -> bool {
        self.claimed.binary_search(&(index + 1)).is_ok()
    }
}

/// In columns, and indexes count from 1.
#[derive(Serialize, Default)]
struct Request<'a> {
    #[serde(flatten)]
    claim: claim::Request<'a>,
    ids: Vec<&'a str>,
    executors: Vec<&'a str>,
    groups: Vec<&'a str>,
    scores: Vec<&'a str>,
    times: Vec<u64>,
    spare_ids: BTreeMap<usize, &'a str>,
    errors: BTreeMap<usize, &'a str>,
    expiring: BTreeMap<usize, bool>,
    blobs: BTreeMap<usize, bool>,
    members: usize,
    heads: usize,
}

#[doc(hidden)]
impl Queue {
    /// Reads up to `most` members that are due by `now_ms` from each range of scores: seconds and milliseconds.
    pub async fn due_members(&self, now_ms: u64, most: usize) -> Result<DueMembers> {
        let (key, mut read) = (&self.keys.incoming, redis::pipe());
        read.sismember(self.keys.of("paused"), "");
        for (lowest, unit_ms) in [(f64::NEG_INFINITY, 1000.0), (MILLIS_FROM, 1.0)] {
            let [now, horizon] = [now_ms, now_ms + HORIZON_MS].map(|ms| (ms as f64 / unit_ms).to_string());
            read.zrangebyscore_limit_withscores(key, lowest.to_string(), &now, 0, most as isize);
            read.zrangebyscore_limit_withscores(key, format!("({now}"), horizon, 0, 1);
        }
        type Scored = Vec<(Vec<u8>, String)>;
        let (paused, seconds, next_seconds, millis, next_millis): (bool, Scored, Scored, Scored, Scored) =
            self.query(&read).await?;
        if paused {
            return Ok(DueMembers { members: Vec::new(), next_ms: None });
        }

        let ranges = [seconds, millis].map(|range| range.into_iter().map(DueMember::new).collect::<Vec<_>>());
        // One range must not overtake what the other has not shown yet.
        let known_until =
            ranges.iter().filter(|range| range.len() == most).filter_map(|range| Some(range.last()?.due_ms)).min();
        let mut members: Vec<_> =
            ranges.into_iter().flatten().filter(|due| known_until.is_none_or(|ms| due.due_ms <= ms)).collect();
        members.sort_by_key(|due| due.due_ms);
        let length = super::batch_length(members.iter().map(|due| (1, due.member.bytes.len())));
        let left_behind = members.drain(length..).next().map(|due| due.due_ms);
        let upcoming = next_seconds.into_iter().chain(next_millis).map(|next| DueMember::new(next).due_ms);
        Ok(DueMembers { members, next_ms: upcoming.chain(known_until).chain(left_behind).min() })
    }

    /// Takes each member that is still there with its score: as its task, or as a dead one with the reason. The
    /// wants, whose limits must not count starts, may claim some at once. One call at a time for each client.
    pub async fn take_members(&self, members: &[Decoded], wants: &[Want<'_>], lease: Duration) -> Result<Taken> {
        let nothing = NewTask::raw("", Box::default());
        let tasks = || members.iter().map(|it| (it, it.message.as_ref().map_or(&nothing, |message| &message.task)));
        let heads: Vec<Vec<u8>> = tasks()
            .map(|(it, task)| record::head(task, it.key, it.due.member.bytes.len(), Some(it.due.member.score)))
            .collect();

        let mut call = script!(Drain, "intake", ["record", "waiting", "life", "claiming"])
            .with_receipt_at(self.intake_id, Key::random());
        let mut request = Request {
            claim: claim::Request::new(&mut call, wants, lease),
            members: call.all_bytes(members.iter().map(|it| it.due.member.bytes.as_slice())),
            heads: call.all_bytes(heads.iter().map(Vec::as_slice)),
            ..Request::default()
        };
        for (index, (Decoded { due, message, made_id, .. }, task)) in (1..).zip(tasks()) {
            call.executor(&task.executor);
            request.ids.push(task.id.as_deref().unwrap_or(made_id));
            request.executors.push(&task.executor);
            request.groups.push(task.group.as_deref().unwrap_or_default());
            request.scores.push(&due.score);
            request.times.push(due.due_ms);
            request.spare_ids.extend(task.id.as_ref().map(|_| (index, &**made_id)));
            request.errors.extend(message.as_ref().err().map(|error| (index, error.0.as_str())));
            request.expiring.extend(task.expires.map(|_| (index, true)));
            request.blobs.extend(record::is_blob(due.member.bytes.len()).then_some((index, true)));
        }
        call.send(self, &request).await
    }
}
