//! What an attempt does to Redis, gathered until it commits with the attempt's completion.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Key, NewTask};

#[derive(Debug, Clone, Default)]
pub struct Effects {
    /// The state that the attempt read, which must still be so when it commits.
    pub reads: BTreeMap<String, Option<StateValue>>,
    pub writes: BTreeMap<String, Write>,
    pub messages: Vec<StreamMessage>,
    pub follow_ups: Vec<FollowUp>,
    /// The size of the writes, messages and follow-ups.
    pub bytes: usize,
}

#[derive(Debug, Clone)]
pub struct StateValue {
    pub value: String,
    /// Redis's own digest of the value.
    pub hash: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Write {
    Set { value: String, ttl: Option<Duration> },
    Increment(i64),
    Delete,
}

#[derive(Debug, Clone)]
pub struct StreamMessage {
    pub stream: String,
    pub fields: Vec<(String, String)>,
}

#[derive(Debug, Clone)]
pub enum FollowUp {
    Schedule(NewTask),
    Cancel(String),
}

impl Effects {
    pub fn is_empty(&self) -> bool {
        self.reads.is_empty() && self.writes.is_empty() && self.messages.is_empty() && self.follow_ups.is_empty()
    }

    /// Gives each follow-up task a key by which it is recognized if a failover makes its parent run again. A task that
    /// is asked for differently then is another task, so the key also covers what was asked.
    pub fn derive_keys(&mut self, parent: Key, generation: u32) {
        for (position, follow_up) in (0_u32..).zip(&mut self.follow_ups) {
            if let FollowUp::Schedule(new) = follow_up {
                let (executor, id, param) = (&new.executor, new.id.as_deref().unwrap_or_default(), new.param.get());
                let (generation, position) = (generation.to_be_bytes(), position.to_be_bytes());
                let asked = [executor, id, param].map(str::as_bytes);
                new.origin = Some(Key::derived(&[
                    b"follow-up",
                    &parent.0,
                    &generation,
                    &position,
                    asked[0],
                    asked[1],
                    asked[2],
                ]));
            }
        }
    }

    /// How many commands the commit takes, roughly.
    pub fn operations(&self) -> usize {
        self.reads.len() + self.writes.len() + self.messages.len() + self.follow_ups.len()
    }
}
