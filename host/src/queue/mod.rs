//! The only user of Redis: keys, connections, and one method and one Lua script for each change of state.

mod add;
mod address;
mod bulk;
mod bundle;
mod change;
pub mod claim;
mod commit;
pub mod committing;
mod cron;
pub mod daemons;
mod durability;
pub mod ending;
mod endpoint;
mod error;
pub mod events;
mod filter;
pub mod holds;
mod inspect;
pub mod intake;
mod keys;
mod link;
mod list;
mod manifests;
pub mod markers;
mod members;
pub mod outbox;
mod pages;
mod reasons;
mod record;
pub mod rehearsal;
mod script;
mod search;
mod sentinel;
pub mod server;
pub mod settle;
mod stats;
mod tracking;
pub mod upkeep;
mod waiters;
pub mod watch;

use std::sync::Arc;
use std::time::Duration;

pub use add::{Added, Addition};
pub use address::{check_url, loopback_port};
pub use bulk::{BulkChange, Progress};
pub use change::Change;
pub use cron::StoredCron;
pub use durability::Durability;
#[cfg(feature = "daemon")]
pub(crate) use error::persist;
pub use error::{Error, Result};
pub use filter::Filter;
pub use holds::{Pause, Scope};
pub use list::{Cursor, Page};

use crate::task::{Invalid, Key, check_id};
use keys::Keys;
use link::Link;

/// About the most that one script call moves, which keeps each call to a few milliseconds.
pub const BATCH_TASKS: usize = 256;
pub const BATCH_BYTES: usize = 1 << 20;

/// How many items make one batch, given each one's tasks' worth of work and its bytes: always one, if there is one.
pub(crate) fn batch_length(weights: impl Iterator<Item = (usize, usize)>) -> usize {
    let (mut tasks, mut bytes) = (0, 0);
    let fits = |weight: &(usize, usize)| {
        let has_room = tasks < BATCH_TASKS && bytes < BATCH_BYTES;
        (tasks, bytes) = (tasks + weight.0, bytes + weight.1);
        has_room
    };
    weights.take_while(fits).count()
}

/// How a queue's name becomes the key of its producers' sorted set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "daemon", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum KeyEncoding {
    /// The name itself
    #[default]
    Plain,
    /// As an unconfigured Spring `RedisTemplate` writes it
    Jdk,
}

/// Settings for [`Queue::connect_with`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    pub key_encoding: KeyEncoding,
    pub durability: Durability,
    /// A PEM file of the authorities to trust for TLS, in place of the system's.
    pub ca_file: Option<std::path::PathBuf>,
    /// A PEM file of the certificate to show to a Redis that asks for one.
    pub cert_file: Option<std::path::PathBuf>,
    /// A PEM file of that certificate's key, if it is not in the same file.
    pub key_file: Option<std::path::PathBuf>,
    /// How long to wait for a connection or a reply.
    pub timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            key_encoding: KeyEncoding::Plain,
            durability: Durability::Primary,
            ca_file: None,
            cert_file: None,
            key_file: None,
            timeout: Duration::from_secs(5),
        }
    }
}

/// A client for one queue. Clones share a connection.
///
/// A call that meets an outage is sent again for up to ten seconds, and takes effect once.
#[derive(Clone)]
pub struct Queue {
    name: Arc<str>,
    keys: Arc<Keys>,
    link: Arc<Link>,
    /// For the calls that wait for a confirmation, if the durability setting asks for one.
    durable_link: Option<Arc<Link>>,
    options: Arc<Options>,
    /// How long a call is sent again; `None` for ever.
    patience: Option<Duration>,
    /// Where Redis keeps the receipt of this client's last settlement. It sends those one at a time.
    receipt_slot: Key,
    observer: Option<Arc<events::Observer>>,
    single_adds: Arc<add::SingleAdds>,
    searches: Arc<search::Searches>,
    waiters: Arc<waiters::Waiters>,
}

/// Long enough for Sentinel or a Cluster to promote a replica, with their usual settings for a fast failover.
const PATIENCE: Duration = Duration::from_secs(10);

impl Queue {
    /// Connects to a server, any node of a Cluster, or `redis+sentinel://host:port,.../primary-name`.
    pub async fn connect(url: &str, name: &str) -> Result<Self> {
        Self::connect_with(url, name, Options::default()).await
    }

    /// Like [`connect`](Self::connect), with settings.
    pub async fn connect_with(url: &str, name: &str, options: Options) -> Result<Self> {
        Self::connect_at(address::Address::parse(url, &options)?, name, options).await
    }

    /// Another queue at the same URL. The two share what they learn of Sentinels and of a Cluster's nodes.
    #[doc(hidden)]
    pub async fn connect_beside(&self, name: &str, options: Options) -> Result<Self> {
        Self::connect_at(self.link.address.clone(), name, options).await
    }

    async fn connect_at(address: address::Address, name: &str, options: Options) -> Result<Self> {
        check_id(name).map_err(|_| Invalid(format!("{name:?} is not a queue name: give 1 to 512 bytes of text")))?;
        let keys = Keys::new(name, options.key_encoding);
        let link = Link::new(address, keys.slot, options.timeout);
        link.open().await?;
        let queue = Self {
            name: name.into(),
            keys: Arc::new(keys),
            durable_link: (options.durability != Durability::Primary)
                .then(|| link.for_confirming(options.durability).into()),
            link: Arc::new(link),
            options: Arc::new(options),
            patience: Some(PATIENCE),
            receipt_slot: Key::random(),
            observer: None,
            single_adds: Arc::default(),
            searches: Arc::default(),
            waiters: Arc::default(),
        };
        queue.check_durability().await?;
        Ok(queue)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host and port of the server that holds the queue.
    pub fn server(&self) -> String {
        self.link.server()
    }

    /// The same queue on a connection of its own, whose calls are sent again for this long, or for ever.
    #[doc(hidden)]
    pub fn on_own_connection(&self, patience: Option<Duration>) -> Self {
        Self {
            link: self.link.another().into(),
            durable_link: self.durable_link.as_ref().map(|link| link.another().into()),
            patience,
            receipt_slot: Key::random(),
            single_adds: Arc::default(),
            searches: Arc::default(),
            waiters: Arc::default(),
            ..self.clone()
        }
    }

    /// The same queue on the same connection, whose calls are sent again for this long.
    #[doc(hidden)]
    pub fn with_patience(&self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self.clone() }
    }

    async fn query<T: redis::FromRedisValue>(&self, pipeline: &redis::Pipeline) -> Result<T> {
        self.link.run(self.patience, |mut open| async move { pipeline.query_async(&mut open.connection).await }).await
    }
}

impl std::fmt::Debug for Queue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Queue({:?} at {})", self.name, self.server())
    }
}

/// The reply to `TIME`.
type Time = (u64, u64);

fn time_ms((seconds, micros): Time) -> u64 {
    seconds * 1000 + micros / 1000
}
