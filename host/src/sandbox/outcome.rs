//! The outcome in a receipt: a done attempt's result and effects, as JSON.
//!
//! A guest can write to the table of receipts like to any other. So reading one makes its calls again, with the checks
//! that a guest's own calls meet.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::effects::Ledger;
use super::{NoState, Policy};
use crate::task::effects::{Effects, FollowUp, StreamMessage, Write};
use crate::task::time::millis;
use crate::task::{self, Invalid, NewTask, When};

#[derive(Serialize, Deserialize)]
struct Outcome<'a> {
    result: Option<Cow<'a, str>>,
    effects: Vec<Effect<'a>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Effect<'a> {
    Set { key: Cow<'a, str>, value: Cow<'a, str>, ttl_ms: Option<u64> },
    Increment { key: Cow<'a, str>, by: i64 },
    Delete { key: Cow<'a, str> },
    Publish { stream: Cow<'a, str>, fields: Cow<'a, [(String, String)]> },
    Schedule(Scheduled<'a>),
    Cancel { id: Cow<'a, str> },
}

#[derive(Serialize, Deserialize)]
struct Scheduled<'a> {
    executor: Cow<'a, str>,
    param: Cow<'a, str>,
    due: Due,
    id: Option<String>,
    group: Option<String>,
    expires_ms: Option<u64>,
    traceparent: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Due {
    InMs(u64),
    AtMs(u64),
}

pub fn write(result: Option<&str>, effects: &Effects) -> String {
    let writes = effects.writes.iter().map(|(key, write)| match write {
        Write::Set { value, ttl } => Effect::Set { key: key.into(), value: value.into(), ttl_ms: ttl.map(millis) },
        Write::Increment(by) => Effect::Increment { key: key.into(), by: *by },
        Write::Delete => Effect::Delete { key: key.into() },
    });
    let messages = (effects.messages.iter())
        .map(|StreamMessage { stream, fields }| Effect::Publish { stream: stream.into(), fields: fields.into() });
    let follow_ups = effects.follow_ups.iter().map(|follow_up| match follow_up {
        FollowUp::Cancel(id) => Effect::Cancel { id: id.into() },
        FollowUp::Schedule(new) => Effect::Schedule(Scheduled {
            executor: (&new.executor).into(),
            param: new.param.get().into(),
            due: match new.when {
                When::In(delay) => Due::InMs(millis(delay)),
                When::AtMs(ms) => Due::AtMs(ms),
            },
            id: new.id.clone(),
            group: new.group.clone(),
            expires_ms: new.expires.map(millis),
            traceparent: new.traceparent.clone(),
        }),
    });
    let outcome =
        Outcome { result: result.map(Cow::from), effects: writes.chain(messages).chain(follow_ups).collect() };
    serde_json::to_string(&outcome).expect("plain data")
}

/// Returns the result and the effects, if the policy allows them.
pub fn read(json: &[u8], policy: &Policy) -> Result<(Option<String>, Effects), Invalid> {
    let Outcome { result, effects } = serde_json::from_slice(json).map_err(|error| Invalid(error.to_string()))?;
    let mut ledger = Ledger::new(Arc::new(NoState));
    for effect in effects {
        match effect {
            Effect::Set { key, value, ttl_ms } => {
                ledger.write(key.into(), Write::Set { value: value.into(), ttl: ttl_ms.map(Duration::from_millis) })
            }
            Effect::Increment { key, by } => ledger.write(key.into(), Write::Increment(by)),
            Effect::Delete { key } => ledger.write(key.into(), Write::Delete),
            Effect::Publish { stream, fields } => {
                ledger.publish(policy, StreamMessage { stream: stream.into(), fields: fields.into() })
            }
            Effect::Schedule(scheduled) => ledger.schedule(policy, scheduled.into_task()?),
            Effect::Cancel { id } => ledger.cancel(policy, id.into()),
        }?;
    }
    let result = result.map(|result| task::json("result", result.into())).transpose()?;
    Ok((result.map(|result| Box::<str>::from(result).into()), ledger.effects))
}

impl Scheduled<'_> {
    fn into_task(self) -> Result<NewTask, Invalid> {
        let Self { executor, param, due, id, group, expires_ms, traceparent } = self;
        let when = match due {
            Due::InMs(ms) => When::In(Duration::from_millis(ms)),
            Due::AtMs(ms) => When::AtMs(ms),
        };
        let new = NewTask::raw(executor, task::json("param", param.into())?);
        Ok(NewTask { when, id, group, expires: expires_ms.map(Duration::from_millis), traceparent, ..new })
    }
}
