//! Calling a Lua script. `lua/shared/call.lua` is the other half.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Duration;

use redis::Value;
use redis::aio::MultiplexedConnection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{BATCH_BYTES, BATCH_TASKS, Durability, Error, PATIENCE, Queue, Result};
use crate::task::time::millis;
use crate::task::{Key, When};

/// The version of the stored format. A script refuses a queue with a higher one.
pub const FORMAT: u32 = 1;
/// A task that has lost this many leases may be what kills its daemon, and runs with few others.
const SUSPECT_AFTER_LOST_LEASES: u32 = 3;
/// Outlasts a caller's resends.
const RECEIPT_LIFE: Duration = PATIENCE.saturating_mul(3);

/// The keys that every script is given, after the producers' set and the receipt.
const QUEUE_KEYS: &[&str] = &[
    "meta",
    "nothing",
    "tasks",
    "status",
    "blobs",
    "results",
    "failures",
    "replacements",
    "counts",
    "heads",
    "lines",
    "expiries",
    "leases",
    "claims",
    "stops",
    "history",
    "dead",
    "paused",
    "rates",
];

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

pub(super) struct Script {
    pub source: LazyLock<redis::Script>,
    pub access: Access,
    pub keys: &'static [&'static str],
}

/// `script!(Access, "file", ["shared file", ...], ["further key", ...])`
macro_rules! script {
    ($access:ident, $file:literal, [$($shared:literal),*] $(, [$($key:literal),*])?) => {{
        static SCRIPT: $crate::queue::script::Script = $crate::queue::script::Script {
            source: std::sync::LazyLock::new(|| {
                redis::Script::new(concat!(
                    include_str!("lua/shared/call.lua"),
                    $(include_str!(concat!("lua/shared/", $shared, ".lua")),)*
                    include_str!(concat!("lua/", $file, ".lua")),
                ))
            }),
            access: $crate::queue::script::Access::$access,
            keys: &[$($($key),*)?],
        };
        $crate::queue::script::Call::new(&SCRIPT)
    }};
}
pub(super) use script;

pub(super) struct Call<'a> {
    script: &'static Script,
    executors: BTreeSet<String>,
    keys: BTreeSet<String>,
    bytes: Vec<&'a [u8]>,
    receipt: Option<(Key, Key)>,
    durable: bool,
}

#[derive(Serialize)]
struct Envelope<'a> {
    format: u32,
    prefix: &'a str,
    access: Access,
    batch_tasks: usize,
    batch_bytes: usize,
    suspect_after: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt: Option<String>,
    receipt_ms: u64,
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

impl<'a> Call<'a> {
    pub fn new(script: &'static Script) -> Self {
        Self {
            script,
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
        let request = Key::random();
        self.with_receipt_at(request, request)
    }

    /// The same for a caller that has one call out at a time, and so can use one key for all.
    pub fn with_receipt_at(self, place: Key, request: Key) -> Self {
        Self { receipt: Some((place, request)), ..self }
    }

    /// Waits as the queue's durability setting asks.
    pub fn durable(self) -> Self {
        Self { durable: true, ..self }
    }

    /// In the request, `None` must be left out: Lua would read `null` as true.
    pub async fn send<T: DeserializeOwned>(mut self, queue: &Queue, request: &(impl Serialize + Sync)) -> Result<T> {
        let request = serde_json::to_vec(request).expect("a request is plain data");
        let durability = if self.durable { queue.options.durability } else { Durability::Primary };
        let unreadable = |cause: &dyn std::fmt::Display| Error::Unfit(format!("cannot read a script's reply: {cause}"));
        loop {
            let command = self.command(queue, &request);
            let send = |connection| self.evaluate(connection, &command, durability, queue);
            match queue.link.run(queue.patience, send).await? {
                None if durability == Durability::Replica => return Err(Error::Unconfirmed("a replica")),
                None => return Err(Error::Unconfirmed("the append-only file")),
                Some(Value::BulkString(reply)) => {
                    return rmp_serde::from_slice(&reply).map_err(|error| unreadable(&error));
                }
                Some(executors) => {
                    let executors: Vec<Vec<u8>> =
                        redis::from_redis_value(executors).map_err(|error| unreadable(&error))?;
                    let declared = self.executors.len();
                    self.executors.extend(executors.into_iter().filter_map(|name| String::from_utf8(name).ok()));
                    if self.executors.len() == declared {
                        return Err(unreadable(&"it names a damaged task's executor"));
                    }
                }
            }
        }
    }

    /// Returns `None` if the write was not confirmed.
    async fn evaluate(
        &self,
        mut connection: MultiplexedConnection,
        command: &redis::Cmd,
        durability: Durability,
        queue: &Queue,
    ) -> redis::RedisResult<Option<Value>> {
        let reply = match command.query_async(&mut connection).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                self.script.source.load_async(&mut connection).await?;
                command.query_async(&mut connection).await?
            }
            reply => reply?,
        };
        let wait_ms = millis(queue.options.timeout / 2);
        let mut wait = redis::pipe();
        // A resend writes nothing, and Redis waits only for this connection's writes.
        wait.hset(queue.keys.of("meta"), "confirmed", 1).ignore();
        let copies = match durability {
            Durability::Primary => return Ok(Some(reply)),
            Durability::Replica => wait.cmd("WAIT").arg(1).arg(wait_ms).query_async::<(u32,)>(&mut connection).await?.0,
            Durability::Aof => {
                wait.cmd("WAITAOF").arg(1).arg(0).arg(wait_ms).query_async::<((u32, u32),)>(&mut connection).await?.0.0
            }
        };
        Ok((copies > 0).then_some(reply))
    }

    fn command(&self, queue: &Queue, request: &[u8]) -> redis::Cmd {
        let keys = &queue.keys;
        let envelope = Envelope {
            format: FORMAT,
            prefix: &keys.prefix,
            access: self.script.access,
            batch_tasks: BATCH_TASKS,
            batch_bytes: BATCH_BYTES,
            suspect_after: SUSPECT_AFTER_LOST_LEASES,
            receipt: self.receipt.map(|(_, request)| request.to_string()),
            receipt_ms: millis(RECEIPT_LIFE),
        };
        let receipt = keys.of(&self.receipt.map_or("nothing".into(), |(place, _)| format!("receipt:{place}")));
        let named = QUEUE_KEYS.iter().chain(self.script.keys).copied().chain(self.keys.iter().map(String::as_str));
        let executors = self.executors.iter().flat_map(|executor| [keys.due(executor), keys.groups(executor)]);
        let others: Vec<String> = named.map(|name| keys.of(name)).chain(executors).collect();

        let size = request.len() + self.bytes.iter().map(|bytes| bytes.len()).sum::<usize>() + 1024;
        let mut command = redis::Cmd::with_capacity(others.len() + self.bytes.len() + 7, size);
        command.arg("EVALSHA").arg(self.script.source.get_hash()).arg(others.len() + 2);
        command.arg(&keys.incoming).arg(receipt).arg(others);
        command.arg(serde_json::to_vec(&envelope).expect("plain data")).arg(request).arg(&self.bytes);
        command
    }
}
