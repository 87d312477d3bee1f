//! State, follow-up tasks and streams: checked against the manifest, and gathered to commit with the attempt.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::Policy;
use super::bindings::ondue::executor::{follow_ups, state, streams};
use super::guest::{Current, Guest};
use super::stop::Stop;
use crate::task::effects::{Effects, FollowUp, StateValue, StreamMessage, Write};
use crate::task::text::clip;
use crate::task::time::check_duration;
use crate::task::{self, Invalid, MAX_ID_BYTES, NewTask, When};

const MOST_OPERATIONS: usize = 256;
/// 1 MiB, and room for the names around a `param` of that size.
const MOST_BYTES: usize = (1 << 20) + (4 << 10);
const MOST_READ_BYTES: usize = 8 << 20;
const MOST_FIELDS: usize = 64;

/// Reads a key of an executor's committed state.
pub trait StateReader: Send + Sync {
    fn read<'a>(&'a self, executor: &'a str, key: &'a str) -> StateRead<'a>;
}

/// For a run without Redis.
pub struct NoState;

impl StateReader for NoState {
    fn read<'a>(&'a self, _: &'a str, _: &'a str) -> StateRead<'a> {
        Box::pin(async { Ok(None) })
    }
}

pub type StateRead<'a> = BoxFuture<'a, Result<Option<StateValue>, String>>;

pub struct Ledger {
    pub effects: Effects,
    reader: Arc<dyn StateReader>,
    read_bytes: usize,
}

impl Ledger {
    pub fn new(reader: Arc<dyn StateReader>) -> Self {
        Self { effects: Effects::default(), reader, read_bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.effects.bytes + self.read_bytes
    }

    fn make_room(&mut self, operations: usize, bytes: usize) -> Result<(), Invalid> {
        if self.effects.operations() + operations > MOST_OPERATIONS {
            return Err(Invalid(format!("an attempt may have at most {MOST_OPERATIONS} effects and state reads")));
        }
        if self.effects.bytes + bytes > MOST_BYTES {
            return Err(Invalid("an attempt's effects may hold at most 1 MiB".into()));
        }
        self.effects.bytes += bytes;
        Ok(())
    }

    async fn get(&mut self, executor: &str, key: String, stop: &Stop) -> Result<Option<String>, Invalid> {
        task::check_length("state key", key.len(), MAX_ID_BYTES)?;
        let by = match self.effects.writes.get(&key) {
            Some(Write::Set { value, .. }) => return Ok(Some(value.clone())),
            Some(Write::Delete) => return Ok(None),
            Some(Write::Increment(by)) => Some(*by),
            None => None,
        };
        if !self.effects.reads.contains_key(&key) {
            self.make_room(1, 0)?;
            if self.read_bytes > MOST_READ_BYTES {
                return Err(Invalid("an attempt may read at most 8 MiB of state".into()));
            }
            let read = stop.excusing(self.reader.read(executor, &key)).await.map_err(Invalid)?;
            self.read_bytes += read.as_ref().map_or(0, |read| read.value.len());
            self.effects.reads.insert(key.clone(), read);
        }
        let value = self.effects.reads[&key].as_ref().map(|read| read.value.as_str());
        match by {
            Some(by) => Ok(Some(sum(&key, value.unwrap_or("0"), by)?.to_string())),
            None => Ok(value.map(str::to_owned)),
        }
    }

    /// Each key ends up with one write, which stands for all that the attempt did to it.
    pub fn write(&mut self, key: String, write: Write) -> Result<(), Invalid> {
        task::check_length("state key", key.len(), MAX_ID_BYTES)?;
        if let Write::Set { ttl: Some(ttl), .. } = write {
            check_duration(ttl)?;
        }
        let earlier = self.effects.writes.get(&key);
        let write = match (earlier, write) {
            (Some(Write::Increment(earlier)), Write::Increment(by)) => {
                Write::Increment(sum(&key, &earlier.to_string(), by)?)
            }
            (Some(Write::Set { value, ttl }), Write::Increment(by)) => {
                Write::Set { value: sum(&key, value, by)?.to_string(), ttl: *ttl }
            }
            (Some(Write::Delete), Write::Increment(by)) => Write::Set { value: by.to_string(), ttl: None },
            (_, write) => write,
        };
        let size = |write: &Write| key.len() + if let Write::Set { value, .. } = write { value.len() } else { 0 };
        let (operations, freed) = earlier.map_or((1, 0), |earlier| (0, size(earlier)));
        self.make_room(operations, size(&write).saturating_sub(freed))?;
        self.effects.bytes -= freed.saturating_sub(size(&write));
        self.effects.writes.insert(key, write);
        Ok(())
    }

    pub fn schedule(&mut self, policy: &Policy, new: NewTask) -> Result<(), Invalid> {
        check_grant(&policy.allow_schedule, &new.executor, "allow_schedule")?;
        new.check()?;
        self.make_room(1, new.param.get().len())?;
        self.effects.follow_ups.push(FollowUp::Schedule(new));
        Ok(())
    }

    pub fn cancel(&mut self, policy: &Policy, id: String) -> Result<(), Invalid> {
        if policy.allow_schedule.is_empty() {
            return Err(Invalid(
                "cancelling is not granted: add the task's executor to allow_schedule in the manifest".into(),
            ));
        }
        task::check_id(&id)?;
        self.make_room(1, id.len())?;
        self.effects.follow_ups.push(FollowUp::Cancel(id));
        Ok(())
    }

    pub fn publish(&mut self, policy: &Policy, message: StreamMessage) -> Result<(), Invalid> {
        let StreamMessage { stream, fields } = &message;
        check_grant(&policy.allow_publish, stream, "allow_publish")?;
        if !(1..=MOST_FIELDS).contains(&fields.len()) {
            return Err(Invalid(format!("a message needs 1 to {MOST_FIELDS} fields, not {}", fields.len())));
        }
        self.make_room(1, fields.iter().map(|(name, value)| name.len() + value.len()).sum())?;
        self.effects.messages.push(message);
        Ok(())
    }
}

/// Takes only what Redis takes for an integer.
fn sum(key: &str, value: &str, by: i64) -> Result<i64, Invalid> {
    let number = value.parse::<i64>().ok().filter(|number| number.to_string() == value);
    let why =
        || Invalid(format!("cannot increment the state key {key:?}: its value is not an integer, or would overflow"));
    number.and_then(|number| number.checked_add(by)).ok_or_else(why)
}

fn check_grant(granted: &[String], name: &str, setting: &str) -> Result<(), Invalid> {
    if granted.iter().any(|grant| grant == name) {
        return Ok(());
    }
    let name = clip(name, 200);
    Err(Invalid(format!("{name:?} is not granted: add {setting} = [{name:?}] to the manifest")))
}

impl Guest {
    /// After a call that may have left much in the ledger.
    fn answer<T>(&mut self, result: Result<T, Invalid>) -> Result<T, String> {
        self.charge_host_memory();
        result.map_err(|error| error.0)
    }
}

impl state::Host for Guest {
    async fn get(&mut self, key: String) -> Result<Option<String>, String> {
        let Current { ledger, attempt, limiter, .. } = &mut self.current;
        let value = ledger.get(&attempt.executor, key, &limiter.stop).await;
        self.answer(value)
    }

    fn set(&mut self, key: String, value: String, ttl_ms: Option<u64>) -> Result<(), String> {
        let written = self.current.ledger.write(key, Write::Set { value, ttl: ttl_ms.map(Duration::from_millis) });
        self.answer(written)
    }

    fn delete(&mut self, key: String) -> Result<(), String> {
        self.current.ledger.write(key, Write::Delete).map_err(|error| error.0)
    }

    fn increment(&mut self, key: String, by: i64) -> Result<(), String> {
        self.current.ledger.write(key, Write::Increment(by)).map_err(|error| error.0)
    }
}

impl follow_ups::Host for Guest {
    fn schedule(&mut self, wanted: follow_ups::FollowUp) -> Result<(), String> {
        let schedule = || {
            let mut new = NewTask::raw(wanted.executor, task::json("param", wanted.param)?);
            new.when = match wanted.due {
                follow_ups::Due::InMs(ms) => When::In(Duration::from_millis(ms)),
                follow_ups::Due::AtMs(ms) => When::AtMs(ms),
            };
            (new.id, new.group, new.expires) = (wanted.id, wanted.group, wanted.expires_ms.map(Duration::from_millis));
            new.traceparent = self.current.attempt.traceparent.clone();
            self.current.ledger.schedule(&self.policy, new)
        };
        let scheduled = schedule();
        self.answer(scheduled)
    }

    fn cancel(&mut self, id: String) -> Result<(), String> {
        self.current.ledger.cancel(&self.policy, id).map_err(|error| error.0)
    }
}

impl streams::Host for Guest {
    fn publish(&mut self, stream: String, fields: Vec<(String, String)>) -> Result<(), String> {
        let published = self.current.ledger.publish(&self.policy, StreamMessage { stream, fields });
        self.answer(published)
    }
}
