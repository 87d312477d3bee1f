//! Moving due members out of the producers' sorted set.

use serde::Serialize;
use serde_bytes::ByteBuf;

use super::list::scored;
use super::script::script;
use super::watch::HORIZON_MS;
use super::{Queue, Result, record};
use crate::task::member::Member;
use crate::task::time::{MILLIS_FROM, epoch_to_ms};
use crate::task::{Invalid, Key, NewTask};

pub struct DueMembers {
    /// First due first, and at most one batch.
    pub members: Vec<Member>,
    /// When to read again, if that is soon.
    pub next_ms: Option<u64>,
}

#[derive(Serialize)]
struct Entry<'a> {
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    spare_id: Option<&'a str>,
    head: usize,
    payload: usize,
    score: String,
    at: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

#[derive(Serialize)]
struct Request<'a> {
    members: Vec<Entry<'a>>,
}

impl Queue {
    #[doc(hidden)]
    pub async fn due_members(&self) -> Result<DueMembers> {
        let request = serde_json::json!({ "millis_from": MILLIS_FROM, "horizon_ms": HORIZON_MS });
        let ranges: Vec<(Vec<ByteBuf>, bool, String)> =
            script!(Read, "due_members", ["record", "waiting"]).send(self, &request).await?;
        let due = |member: &Member| epoch_to_ms(member.score);
        let (mut members, mut next_times, mut known_until) = (Vec::new(), Vec::new(), u64::MAX);
        for (items, cut_short, next) in ranges {
            members.extend(scored(items).map(|(score, bytes)| Member { bytes: bytes.into_vec(), score }));
            next_times.extend(next.parse().map(epoch_to_ms));
            // The other range must not overtake what this one has not shown yet.
            if let Some(last) = members.last().filter(|_| cut_short) {
                known_until = known_until.min(due(last));
                next_times.push(0);
            }
        }
        members.retain(|member| due(member) <= known_until);
        members.sort_by_key(due);
        let length = super::add::batch_length(members.iter().map(|member| member.bytes.len()));
        next_times.extend(members.drain(length..).map(|_| 0).next());
        Ok(DueMembers { members, next_ms: next_times.into_iter().min() })
    }

    /// Takes each member that is still there with its score: as its task, or as a dead one with the reason.
    /// Returns how many this call took.
    #[doc(hidden)]
    pub async fn take_members(&self, members: &[(Member, Result<NewTask, Invalid>)]) -> Result<usize> {
        let nothing = NewTask::raw("", Box::default());
        let stored: Vec<(String, Vec<u8>)> = members
            .iter()
            .map(|(member, task)| {
                let key = Key::next();
                (
                    key.to_string(),
                    record::head(task.as_ref().unwrap_or(&nothing), key, member.bytes.len(), Some(member.score)),
                )
            })
            .collect();
        let mut call = script!(Drain, "intake", ["record", "waiting", "life"]);
        let entries = members.iter().zip(&stored).map(|((member, decoded), (made_id, head))| {
            let task = decoded.as_ref().unwrap_or(&nothing);
            call.executor(&task.executor);
            Entry {
                id: task.id.as_ref().unwrap_or(made_id),
                spare_id: task.id.as_ref().map(|_| made_id.as_str()),
                head: call.bytes(head),
                payload: call.bytes(&member.bytes),
                score: member.score.to_string(),
                at: epoch_to_ms(member.score),
                error: decoded.as_ref().err().map(|error| error.0.as_str()),
            }
        });
        let request = Request { members: entries.collect() };
        call.send(self, &request).await
    }
}
