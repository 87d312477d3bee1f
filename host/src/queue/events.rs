//! What a script tells its caller besides its answer: the tasks that finished, and where tasks became due.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};
use serde_bytes::ByteBuf;

use super::Queue;
use crate::task::State;

#[derive(Deserialize)]
pub struct Events {
    pub finished: Vec<Finished>,
    pub due: Vec<BecameDue>,
}

/// Tasks that ended in the same way, whatever ended them.
#[derive(Debug, Deserialize)]
pub struct Finished {
    #[serde(deserialize_with = "text")]
    pub executor: String,
    pub ids: Vec<String>,
    pub state: State,
    pub attempts: u32,
    #[serde(deserialize_with = "text")]
    pub reason: String,
}

/// An executor got a task that may be claimed from this time on.
#[derive(Debug, Deserialize)]
pub struct BecameDue {
    #[serde(deserialize_with = "text")]
    pub executor: String,
    pub at_ms: u64,
}

/// A damaged record must not make a whole reply unreadable.
fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(String::from_utf8_lossy(&ByteBuf::deserialize(deserializer)?).into_owned())
}

/// Which finished tasks to hear of. The done ones are most of them, and cost Redis time to name.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Interest {
    All,
    AllButDone,
}

pub(super) struct Observer {
    pub interest: Interest,
    pub tell: Box<dyn Fn(Events) + Send + Sync>,
}

impl Queue {
    /// The same queue, with `tell` called after each of its scripts and those of the clients made from it.
    #[doc(hidden)]
    pub fn observed(self, interest: Interest, tell: impl Fn(Events) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(Observer { interest, tell: Box::new(tell) })), ..self }
    }
}
