//! An attempt's effects, as `lua/modules/effects.lua` takes them.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::add::Prepared;
use super::ending::Commit;
use super::script::{Call, Due};
use crate::task::effects::{FollowUp, Write};
use crate::task::time::millis;

#[derive(Serialize)]
pub(super) struct CommitRequest<'a> {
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
    new: Option<NewTaskRequest<'a>>,
}

#[derive(Serialize)]
struct NewTaskRequest<'a> {
    executor: &'a str,
    header: usize,
    payload: usize,
    #[serde(flatten)]
    due: Due,
}

impl Commit {
    /// The stored form of each task that it schedules.
    pub(super) fn prepare(&self) -> Vec<Prepared<'_>> {
        let scheduled = self.effects.follow_ups.iter().filter_map(|follow_up| match follow_up {
            FollowUp::Schedule(task) => Some(Prepared::new(task)),
            FollowUp::Cancel(_) => None,
        });
        scheduled.collect()
    }

    /// `prepared` is what [`prepare`](Self::prepare) gave.
    pub(super) fn request<'a>(&'a self, prepared: &'a [Prepared<'a>], call: &mut Call<'a>) -> CommitRequest<'a> {
        let effects = &self.effects;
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
            let texts = message.fields.iter().flat_map(|(name, value)| [name, value]);
            let fields: Vec<usize> = texts.map(|text| call.bytes(text.as_bytes())).collect();
            let mut request = json!({ "stream": message.stream, "fields": fields });
            if let Some(max_len) = self.stream_max_len {
                request["max_len"] = max_len.to_string().into();
            }
            request
        });
        let messages = messages.collect();
        let mut prepared = prepared.iter();
        let follow_ups = effects.follow_ups.iter().map(|follow_up| match follow_up {
            FollowUp::Schedule(task) => {
                let Prepared { id, header, blob, .. } = prepared.next().expect("one was prepared for each");
                let (header, payload) = (call.bytes(header), call.bytes(blob));
                let new = NewTaskRequest { executor: &task.executor, header, payload, due: task.when.into() };
                FollowUpRequest { id, chosen: task.id.is_some(), new: Some(new) }
            }
            FollowUp::Cancel(id) => FollowUpRequest { id, chosen: true, new: None },
        });
        let follow_ups = follow_ups.collect();
        self.allow_schedule.iter().for_each(|executor| call.executor(executor));
        let executors = self.allow_schedule.iter().map(|executor| (executor.as_str(), true)).collect();
        CommitRequest { reads: reads.collect(), writes, messages, follow_ups, executors }
    }
}
