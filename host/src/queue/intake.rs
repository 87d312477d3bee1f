//! Moving due members out of the producers' sorted set.

use std::collections::BTreeMap;

use serde::Serialize;

use super::script::Call;
use super::watch::HORIZON_MS;
use super::{Queue, Result, record};
use crate::task::member::{Member, Oddity};
use crate::task::time::{MILLIS_FROM, epoch_to_ms};
use crate::task::{Key, NewTask};

pub struct DueMembers {
    /// First due first, and at most one batch.
    pub members: Vec<DueMember>,
    /// When the next one after them is due, if that is soon.
    pub next_ms: Option<u64>,
}

/// A member on its way to becoming a task.
pub struct DueMember {
    bytes: Vec<u8>,
    /// As Redis printed it, to compare with how it prints it later.
    score: String,
    pub due_ms: u64,
    header: Vec<u8>,
    /// Empty if it cannot be decoded.
    pub executor: String,
    group: Option<String>,
    own_id: Option<String>,
    /// The id, unless the message has one that is free.
    made_id: String,
    /// Why it cannot be decoded. It then becomes a dead task.
    error: Option<String>,
    pub oddities: Vec<Oddity>,
}

/// A member and its score, as Redis gives them.
type Scored = (Vec<u8>, String);

fn due_ms((_, score): &Scored) -> u64 {
    epoch_to_ms(score.parse().unwrap_or_default())
}

impl DueMember {
    fn decode(scored: Scored) -> Self {
        let (due_ms, (bytes, score)) = (due_ms(&scored), scored);
        let (key, member) = (Key::next(), Member { bytes, score: score.parse().unwrap_or_default() });
        let (task, oddities, error) = match member.decode() {
            Ok(message) => (message.task, message.oddities, None),
            Err(error) => (member.unrunnable_task(), Vec::new(), Some(error.0)),
        };
        let header = record::header(&task, key, member.bytes.len(), Some(member.score));
        let NewTask { executor, group, id: own_id, .. } = task;
        let made_id = key.to_string();
        Self { bytes: member.bytes, score, due_ms, header, executor, group, own_id, made_id, error, oddities }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

/// As `lua/modules/intake.lua` takes it. Indexes count from 1.
#[derive(Serialize, Default)]
pub(super) struct Request<'a> {
    ids: Vec<&'a str>,
    scores: Vec<&'a str>,
    times: Vec<u64>,
    groups: BTreeMap<&'a str, Vec<&'a str>>,
    spare_ids: BTreeMap<usize, &'a str>,
    errors: BTreeMap<usize, &'a str>,
    members: usize,
    headers: usize,
}

impl<'a> Request<'a> {
    pub fn new(members: &'a [DueMember], call: &mut Call<'a>) -> Self {
        let mut request = Self {
            members: call.all_bytes(members.iter().map(|member| member.bytes.as_slice())),
            headers: call.all_bytes(members.iter().map(|member| member.header.as_slice())),
            ..Self::default()
        };
        for (index, member) in (1..).zip(members) {
            call.executor(&member.executor);
            request.ids.push(member.own_id.as_ref().unwrap_or(&member.made_id));
            request.scores.push(&member.score);
            request.times.push(member.due_ms);
            if let Some(group) = &member.group {
                request.groups.entry(&member.executor).or_default().push(group);
            }
            request.spare_ids.extend(member.own_id.as_ref().map(|_| (index, member.made_id.as_str())));
            request.errors.extend(member.error.as_deref().map(|error| (index, error)));
        }
        request
    }
}

#[doc(hidden)]
impl Queue {
    /// Reads up to `most` members that are due by `until_ms` from each range of scores: seconds and milliseconds.
    pub async fn due_members(&self, until_ms: u64, most: usize) -> Result<DueMembers> {
        let (key, mut read) = (&self.keys.incoming, redis::pipe());
        for (lowest, unit_ms) in [(f64::NEG_INFINITY, 1000.0), (MILLIS_FROM, 1.0)] {
            let [until, horizon] = [until_ms, until_ms + HORIZON_MS].map(|ms| (ms as f64 / unit_ms).to_string());
            read.zrangebyscore_limit_withscores(key, lowest.to_string(), &until, 0, most as isize);
            read.zrangebyscore_limit_withscores(key, format!("({until}"), horizon, 0, 1);
        }
        let (seconds, next_seconds, millis, next_millis): (Vec<Scored>, Vec<Scored>, Vec<Scored>, Vec<Scored>) =
            self.query(&read).await?;

        // One range must not overtake what the other has not shown yet.
        let ranges = [seconds, millis];
        let known_until =
            ranges.iter().filter(|range| range.len() == most).filter_map(|range| range.last()).map(due_ms).min();
        let mut members: Vec<_> = ranges.into_iter().flatten().collect();
        members.retain(|member| known_until.is_none_or(|ms| due_ms(member) <= ms));
        members.sort_by_cached_key(due_ms);
        let left_behind = members.split_off(super::batch_length(members.iter().map(|(bytes, _)| (1, bytes.len()))));
        let upcoming = next_seconds.iter().chain(&next_millis).chain(left_behind.first()).map(due_ms);
        let next_ms = upcoming.chain(known_until).min();
        Ok(DueMembers { members: members.into_iter().map(DueMember::decode).collect(), next_ms })
    }
}
