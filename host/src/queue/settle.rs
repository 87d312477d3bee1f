//! Recording how attempts ended, with their effects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::add::Prepared;
use super::script::{Call, Due, script};
use super::upkeep::Keep;
use super::{Queue, Result};
use crate::task::effects::{Effects, FollowUp, Write};
use crate::task::time::millis;
use crate::task::{Key, State};

/// What becomes of a task after an attempt.
#[derive(Debug, Clone, Default)]
pub struct Ending {
    /// `Scheduled` for another attempt.
    pub state: State,
    /// The wait before that attempt. Without one, the task keeps its place.
    pub delay: Option<Duration>,
    /// The attempt does not count.
    pub refund: bool,
    /// The guest started, so the task can no longer expire and its marker has been checked.
    pub ran: bool,
    pub conflict: bool,
    /// The task's group, which spares Redis reading its spec.
    pub group: Option<String>,
    pub result: Option<String>,
    pub error: Option<String>,
    pub logs: Vec<String>,
    pub commit: Option<Box<Commit>>,
}

/// Effects, and what the manifest says about them.
#[derive(Debug, Clone, Default)]
pub struct Commit {
    pub effects: Effects,
    pub allow_schedule: Vec<String>,
    pub stream_max_len: Option<u64>,
}

/// The attempts of one claim that have ended.
pub struct Settlement<'a> {
    pub executor: &'a str,
    pub token: &'a str,
    /// None of the claim's other tasks is still running.
    pub last: bool,
    pub endings: Vec<(&'a str, &'a Ending)>,
}

/// An ending that Redis did not record. Unless it was lost, the task is still running under its token.
#[derive(Debug, Deserialize)]
pub struct Rejection {
    pub token: Arc<str>,
    pub id: Arc<str>,
    pub kind: Refusal,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Refusal {
    /// The token no longer holds the task.
    Lost,
    /// State that the attempt read has changed.
    Conflict,
    /// An effect cannot be applied.
    Refused,
}

#[derive(Serialize)]
struct Request<'a> {
    keep: Keep,
    claims: Vec<ClaimRequest<'a>>,
}

#[derive(Serialize, Default)]
struct ClaimRequest<'a> {
    executor: &'a str,
    token: &'a str,
    last: bool,
    done: Vec<&'a str>,
    groups: Vec<&'a str>,
    results: Vec<usize>,
    ids: Vec<&'a str>,
    endings: Vec<EndingRequest<'a>>,
}

#[derive(Serialize)]
struct EndingRequest<'a> {
    state: State,
    ran: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    refund: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    conflict: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    logs: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    effects: Option<EffectsRequest<'a>>,
}

#[derive(Serialize)]
struct EffectsRequest<'a> {
    reads: Vec<Value>,
    writes: Vec<Value>,
    messages: Vec<Value>,
    follow_ups: Vec<FollowUpRequest<'a>>,
    executors: BTreeMap<&'a str, bool>,
}

#[derive(Serialize)]
struct FollowUpRequest<'a> {
    id: &'a str,
    chosen: bool,
    #[serde(flatten)]
    draft: Option<Draft>,
}

#[derive(Serialize)]
struct Draft {
    head: usize,
    payload: usize,
    #[serde(flatten)]
    due: Due,
}

impl Ending {
    /// What the ending adds to a script call: tasks' worth of work, and bytes.
    pub fn weight(&self) -> (usize, usize) {
        let text = self.result.iter().chain(&self.error).chain(&self.logs).map(String::len).sum::<usize>();
        // A failure is written back with up to nine before it.
        let bytes = if self.error.is_some() { text * 10 } else { text };
        match &self.commit {
            Some(commit) => (1 + commit.effects.operations(), bytes + commit.effects.bytes),
            None => (1, bytes),
        }
    }
}

impl Queue {
    /// One call at a time for each client. To send again after an error, give the same `request_id`.
    #[doc(hidden)]
    pub async fn settle(&self, request_id: Key, settlements: &[Settlement<'_>], keep: Keep) -> Result<Vec<Rejection>> {
        let commits =
            settlements.iter().flat_map(|claim| &claim.endings).filter_map(|(_, ending)| ending.commit.as_ref());
        let scheduled: Vec<Prepared> = commits
            .flat_map(|commit| &commit.effects.follow_ups)
            .filter_map(|follow_up| match follow_up {
                FollowUp::Schedule(task) => Some(Prepared::new(task)),
                FollowUp::Cancel(_) => None,
            })
            .collect();
        let mut scheduled = scheduled.iter();

        let mut call =
            script!(Drain, "settle", ["record", "waiting", "life", "history", "effects"], ["state", "state-expiries"])
                .with_receipt_at(self.settler_id, request_id);
        let mut claims = Vec::new();
        for &Settlement { executor, token, last, ref endings } in settlements {
            call.executor(executor);
            let mut claim = ClaimRequest { executor, token, last, ..ClaimRequest::default() };
            for &(id, ending) in endings {
                if ending.state == State::Done && ending.commit.is_none() {
                    claim.done.push(id);
                    claim.groups.push(ending.group.as_deref().unwrap_or_default());
                    claim.results.push(ending.result.as_ref().map_or(0, |result| call.bytes(result.as_bytes())));
                    continue;
                }
                claim.ids.push(id);
                claim.endings.push(EndingRequest {
                    state: ending.state,
                    ran: ending.ran,
                    refund: ending.refund,
                    conflict: ending.conflict,
                    delay: ending.delay.map(millis),
                    result: ending.result.as_ref().map(|result| call.bytes(result.as_bytes())),
                    error: ending.error.as_deref(),
                    logs: &ending.logs,
                    effects: ending.commit.as_ref().map(|commit| effects_request(commit, &mut scheduled, &mut call)),
                });
            }
            if claim.groups.iter().all(|group| group.is_empty()) {
                claim.groups.clear();
            }
            if claim.results.iter().all(|result| *result == 0) {
                claim.results.clear();
            }
            claims.push(claim);
        }
        call.send(self, &Request { keep, claims }).await
    }
}

/// `scheduled` yields this commit's follow-up tasks next.
fn effects_request<'a>(
    commit: &'a Commit,
    scheduled: &mut impl Iterator<Item = &'a Prepared<'a>>,
    call: &mut Call<'a>,
) -> EffectsRequest<'a> {
    let effects = &commit.effects;
    let reads = effects
        .reads
        .iter()
        .map(|(key, read)| json!({ "key": key, "hash": read.as_ref().map_or("", |read| &read.hash) }));
    let writes = effects.writes.iter().map(|(key, write)| match write {
        Write::Set { value, ttl: None } => json!({ "key": key, "value": call.bytes(value.as_bytes()) }),
        Write::Set { value, ttl: Some(ttl) } => {
            json!({ "key": key, "value": call.bytes(value.as_bytes()), "ttl_ms": millis(*ttl) })
        }
        Write::Increment(by) => json!({ "key": key, "by": by.to_string() }),
        Write::Delete => json!({ "key": key }),
    });
    let writes = writes.collect();
    let messages = effects.messages.iter().map(|message| {
        call.key(format!("stream:{}", message.stream));
        let fields: Vec<usize> = message
            .fields
            .iter()
            .flat_map(|(name, value)| [name, value])
            .map(|text| call.bytes(text.as_bytes()))
            .collect();
        let mut request = json!({ "stream": message.stream, "fields": fields });
        if let Some(max_len) = commit.stream_max_len {
            request["max_len"] = max_len.to_string().into();
        }
        request
    });
    let messages = messages.collect();
    let follow_ups = effects.follow_ups.iter().map(|follow_up| match follow_up {
        FollowUp::Schedule(_) => {
            let task = scheduled.next().expect("one was prepared for each");
            let draft =
                Draft { head: call.bytes(&task.head), payload: call.bytes(task.blob), due: task.task.when.into() };
            FollowUpRequest { id: &task.id, chosen: task.task.id.is_some(), draft: Some(draft) }
        }
        FollowUp::Cancel(id) => FollowUpRequest { id, chosen: true, draft: None },
    });
    let follow_ups = follow_ups.collect();
    commit.allow_schedule.iter().for_each(|executor| call.executor(executor));
    let executors = commit.allow_schedule.iter().map(|executor| (executor.as_str(), true)).collect();
    EffectsRequest { reads: reads.collect(), writes, messages, follow_ups, executors }
}
