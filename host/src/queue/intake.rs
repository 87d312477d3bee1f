//! Moving due members out of the producers' sorted set.

use std::collections::BTreeMap;

use serde::Serialize;

use super::script::script;
use super::watch::HORIZON_MS;
use super::{Queue, Result, record};
use crate::task::member::Member;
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

/// A member, and the task that it asks for or why it asks for none.
pub type Decoded = (DueMember, Result<NewTask, Invalid>);

impl DueMember {
    fn new((bytes, score): (Vec<u8>, String)) -> Self {
        let member = Member { bytes, score: score.parse().unwrap_or_default() };
        Self { due_ms: epoch_to_ms(member.score), member, score }
    }

    pub fn decoded(self) -> Decoded {
        let task = self.member.decode().map(|message| message.task);
        (self, task)
    }
}

/// In columns, and indexes count from 1.
#[derive(Serialize, Default)]
struct Request<'a> {
    ids: Vec<&'a str>,
    scores: Vec<&'a str>,
    times: Vec<u64>,
    groups: BTreeMap<&'a str, Vec<&'a str>>,
    spare_ids: BTreeMap<usize, &'a str>,
    errors: BTreeMap<usize, &'a str>,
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

    /// Takes each member that is still there with its score: as its task, or as a dead one with the reason.
    /// Returns how many this call took. One call at a time for each client.
    pub async fn take_members(&self, members: &[Decoded]) -> Result<usize> {
        let nothing = NewTask::raw("", Box::default());
        let stored = |(DueMember { member, .. }, task): &Decoded| {
            let key = Key::next();
            (
                key.to_string(),
                record::head(task.as_ref().unwrap_or(&nothing), key, member.bytes.len(), Some(member.score)),
            )
        };
        let (made_ids, heads): (Vec<String>, Vec<Vec<u8>>) = members.iter().map(stored).unzip();

        let mut call =
            script!(Drain, "intake", ["record", "waiting", "life"]).with_receipt_at(self.intake_id, Key::random());
        let mut request = Request {
            members: call.all_bytes(members.iter().map(|(due, _)| due.member.bytes.as_slice())),
            heads: call.all_bytes(heads.iter().map(Vec::as_slice)),
            ..Request::default()
        };
        for (index, ((due, decoded), made_id)) in (1..).zip(members.iter().zip(&made_ids)) {
            let task = decoded.as_ref().unwrap_or(&nothing);
            call.executor(&task.executor);
            request.ids.push(task.id.as_ref().unwrap_or(made_id));
            request.scores.push(&due.score);
            request.times.push(due.due_ms);
            if let Some(group) = &task.group {
                request.groups.entry(&task.executor).or_default().push(group);
            }
            request.spare_ids.extend(task.id.as_ref().map(|_| (index, made_id.as_str())));
            request.errors.extend(decoded.as_ref().err().map(|error| (index, error.0.as_str())));
        }
        call.send(self, &request).await
    }
}
