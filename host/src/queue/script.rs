//! Calling a Lua script. `lua/modules/call.lua` is the other half.

use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use redis::{RedisResult, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::bundle::Bundle;
use super::events::{Events, Interest};
use super::link::Open;
use super::{BATCH_BYTES, BATCH_TASKS, Error, PATIENCE, Queue, Result};
use crate::task::time::millis;
use crate::task::{Key, When};

/// The version of the stored format. A script refuses a queue with a higher one.
pub const FORMAT: u32 = 2;
/// Outlasts a caller's resends.
const RECEIPT_LIFE: Duration = PATIENCE.saturating_mul(3);

/// What a script may do to a Redis that is at its `maxmemory`.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Access {
    Read,
    /// Brings in new work, and is refused whole.
    Grow,
    /// Moves work along, and is let through.
    Drain,
}

/// `script!(Access, "file")`
macro_rules! script {
    ($access:ident, $file:literal) => {{
        static BUNDLE: std::sync::LazyLock<$crate::queue::bundle::Bundle> = std::sync::LazyLock::new(|| {
            let source = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/queue/lua/", $file, ".lua"));
            $crate::queue::bundle::Bundle::new($file, source)
        });
        $crate::queue::script::Call::new(&BUNDLE, $crate::queue::script::Access::$access)
    }};
}
pub(super) use script;

pub(super) struct Call<'a> {
    bundle: &'static Bundle,
    access: Access,
    any_format: bool,
    executors: BTreeSet<String>,
    keys: BTreeSet<String>,
    bytes: Vec<&'a [u8]>,
    receipt: Option<Receipt>,
    durable: bool,
}

/// Where Redis keeps a call's reply, and what tells it from the replies of other calls that use the slot.
#[derive(Serialize)]
struct Receipt {
    slot: String,
    id: String,
    life_ms: u64,
}

#[derive(Serialize)]
struct Envelope<'a> {
    format: u32,
    any_format: bool,
    prefix: &'a str,
    fixed_keys: usize,
    access: Access,
    batch_tasks: usize,
    batch_bytes: usize,
    connection: String,
    /// The connections on which earlier copies of this call were sent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    closed: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt: Option<&'a Receipt>,
    #[serde(skip_serializing_if = "Option::is_none")]
    events: Option<Interest>,
}

/// A due time in a request.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Due {
    At(u64),
    Delay(u64),
}

impl From<When> for Due {
    fn from(when: When) -> Self {
        match when {
            When::In(delay) => Self::Delay(millis(delay)),
            When::AtMs(ms) => Self::At(ms),
        }
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::Unfit(format!("cannot read a script's reply: {cause}"))
}

fn decode<T: DeserializeOwned>(reply: &[u8]) -> Result<(T, Events)> {
    rmp_serde::from_slice(reply).map_err(unreadable)
}

impl<'a> Call<'a> {
    pub fn new(bundle: &'static LazyLock<Bundle>, access: Access) -> Self {
        Self {
            bundle,
            access,
            any_format: access == Access::Read,
            executors: BTreeSet::new(),
            keys: BTreeSet::new(),
            bytes: Vec::new(),
            receipt: None,
            durable: false,
        }
    }

    /// Declares an executor's keys.
    pub fn executor(&mut self, executor: &str) {
        if !self.executors.contains(executor) {
            self.executors.insert(executor.to_owned());
        }
    }

    /// Declares one more of the queue's keys.
    pub fn key(&mut self, name: String) {
        self.keys.insert(name);
    }

    /// Passes bytes as they are, and returns their index in `ARGV`.
    pub fn bytes(&mut self, bytes: &'a [u8]) -> usize {
        self.bytes.push(bytes);
        self.bytes.len() + 2
    }

    /// The same for a run of values. Returns the index of the first.
    pub fn all_bytes(&mut self, each: impl IntoIterator<Item = &'a [u8]>) -> usize {
        let first = self.bytes.len() + 3;
        self.bytes.extend(each);
        first
    }

    /// Makes a resend get the first answer.
    pub fn with_receipt(self) -> Self {
        let id = Key::random();
        self.with_receipt_in(id, id)
    }

    /// The same for a caller that has one call out at a time, and so can use one slot for all its receipts.
    pub fn with_receipt_in(self, slot: Key, id: Key) -> Self {
        let receipt = Receipt { slot: slot.to_string(), id: id.to_string(), life_ms: millis(RECEIPT_LIFE) };
        Self { receipt: Some(receipt), ..self }
    }

    /// Waits as the queue's durability setting asks.
    pub fn durable(self) -> Self {
        Self { durable: true, ..self }
    }

    /// Whether the call is right on a queue that has not been migrated. If not, it migrates the queue first.
    pub fn in_any_format(self, any_format: bool) -> Self {
        Self { any_format, ..self }
    }

    /// In the request, `None` must be left out: Lua would read `null` as true.
    pub async fn send<T: DeserializeOwned>(self, queue: &Queue, request: &(impl Serialize + Sync)) -> Result<T> {
        self.send_confirming(queue, request, |_| true).await
    }

    /// Like [`send`](Self::send), for a durable call of which only some answers need confirming.
    pub async fn send_confirming<T: DeserializeOwned>(
        mut self,
        queue: &Queue,
        request: &(impl Serialize + Sync),
        needs_confirming: impl Fn(&T) -> bool + Sync,
    ) -> Result<T> {
        let request = serde_json::to_vec(request).expect("a request is plain data");
        let needs_confirming = |reply: &Value| match reply {
            Value::BulkString(reply) => decode(reply).is_ok_and(|(answer, _)| needs_confirming(&answer)),
            _ => false,
        };
        loop {
            match self.send_until_answered(queue, &request, &needs_confirming).await {
                Ok(Value::BulkString(reply)) => {
                    let (answer, events) = decode(&reply)?;
                    if let Some(observer) = &queue.observer {
                        (observer.tell)(events);
                    }
                    return Ok(answer);
                }
                Ok(executors) => {
                    let executors: Vec<Vec<u8>> = redis::from_redis_value(executors).map_err(unreadable)?;
                    let declared = self.executors.len();
                    self.executors.extend(executors.into_iter().filter_map(|name| String::from_utf8(name).ok()));
                    if self.executors.len() == declared {
                        return Err(unreadable("it names a damaged task's executor"));
                    }
                }
                Err(Error::OlderFormat) => queue.migrate().await?,
                Err(Error::Refused { server, cause }) => {
                    let cause =
                        queue.name_missing_permissions(&cause).await.unwrap_or_else(|| self.bundle.explain(&cause));
                    return Err(Error::Refused { server, cause });
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn send_until_answered(
        &self,
        queue: &Queue,
        request: &[u8],
        needs_confirming: &(impl Fn(&Value) -> bool + Sync),
    ) -> Result<Value> {
        let durable_link = queue.durable_link.as_ref().filter(|_| self.durable);
        let used = Mutex::new(BTreeSet::new());
        let send = |mut open: Open| {
            let mut used = used.lock().unwrap();
            used.insert(open.id);
            let closed = used.iter().filter(|id| **id != open.id).map(Key::to_string).collect();
            let command = self.command(queue, request, open.id, closed);
            async move {
                if durable_link.is_some()
                    && let Err(refusal) = queue.check_can_confirm(&open).await?
                {
                    return Ok(Err(refusal));
                }
                let reply = self.evaluate(&mut open, &command).await?;
                match durable_link.is_some() && needs_confirming(&reply) {
                    true => Ok(queue.confirm(&open).await?.map(|()| reply)),
                    false => Ok(Ok(reply)),
                }
            }
        };
        durable_link.unwrap_or(&queue.link).run(queue.patience, send).await?
    }

    async fn evaluate(&self, Open { connection, .. }: &mut Open, command: &redis::Cmd) -> RedisResult<Value> {
        match command.query_async(connection).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                self.bundle.script.load_async(connection).await?;
                command.query_async(connection).await
            }
            reply => reply,
        }
    }

    fn command(&self, queue: &Queue, request: &[u8], connection: Key, closed: Vec<String>) -> redis::Cmd {
        let keys = &queue.keys;
        let envelope = Envelope {
            format: FORMAT,
            any_format: self.any_format,
            prefix: &keys.prefix,
            fixed_keys: self.bundle.keys.len(),
            access: self.access,
            batch_tasks: BATCH_TASKS,
            batch_bytes: BATCH_BYTES,
            connection: connection.to_string(),
            closed,
            receipt: self.receipt.as_ref(),
            events: queue.observer.as_ref().map(|observer| observer.interest),
        };
        let named = self.bundle.keys.iter().copied().chain(self.keys.iter().map(String::as_str));
        let executors = self.executors.iter().flat_map(|executor| keys.of_executor(executor));
        let others: Vec<String> = named.map(|name| keys.of(name)).chain(executors).collect();

        let size = request.len() + self.bytes.iter().map(|bytes| bytes.len()).sum::<usize>() + 2048;
        let mut command = redis::Cmd::with_capacity(others.len() + self.bytes.len() + 6, size);
        command.arg("EVALSHA").arg(self.bundle.script.get_hash()).arg(others.len() + 1);
        command.arg(&keys.incoming).arg(others);
        command.arg(serde_json::to_vec(&envelope).expect("plain data")).arg(request).arg(&self.bytes);
        command
    }
}
