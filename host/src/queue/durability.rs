//! Waiting until a replica or the append-only file has a change.
//!
//! Redis confirms all that a connection has written, and serves that connection nothing else meanwhile. So durable calls
//! have a connection to themselves, and those that are made together share one confirmation.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use tokio::sync::Mutex;

use super::error::{cause_of, is_outage};
use super::link::Open;
use super::{Error, Queue, Result};
use crate::task::time::millis;

/// Under `appendfsync everysec`, the next sync may be a little over a second away.
pub(super) const CONFIRM_WITHIN: Duration = Duration::from_millis(2500);

static TOUCH: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("lua/touch.lua")));

/// What must hold a change before it is acknowledged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "daemon", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// The primary's memory
    #[default]
    Primary,
    /// At least one replica too
    Replica,
    /// The primary's append-only file, synced to disk (Redis 7.2 or newer)
    Aof,
}

impl Durability {
    /// Returns whether the connection's writes were confirmed in time.
    async fn wait(self, connection: &mut MultiplexedConnection, most: Duration) -> RedisResult<bool> {
        let copies = match self {
            Self::Primary => 1,
            Self::Replica => redis::cmd("WAIT").arg((1, millis(most))).query_async(connection).await?,
            Self::Aof => redis::cmd("WAITAOF").arg((1, 0, millis(most))).query_async::<(u32, u32)>(connection).await?.0,
        };
        Ok(copies > 0)
    }

    fn keeper(self) -> &'static str {
        if self == Self::Aof { "the append-only file" } else { "a replica" }
    }
}

/// One connection's confirmations.
#[derive(Default)]
pub(super) struct Confirmations {
    /// Whether Redis has let this connection wait.
    is_allowed: Mutex<bool>,
    /// It is locked while one is under way.
    last: Arc<Mutex<Option<Confirmation>>>,
}

struct Confirmation {
    asked: Instant,
    outcome: RedisResult<bool>,
}

/// Each method gives an outage as its outer error, for [`Link::run`](super::link::Link::run) to try again.
impl Queue {
    /// Comes before a change, which would otherwise be made and then reported as refused.
    pub(super) async fn check_can_confirm(&self, open: &Open) -> RedisResult<Result<()>> {
        let durability = self.options.durability;
        let mut is_allowed = open.confirmations.is_allowed.lock().await;
        if !*is_allowed {
            // A wait of zero would have no end.
            match durability.wait(&mut open.connection.clone(), Duration::from_millis(1)).await {
                Ok(_) => *is_allowed = true,
                Err(error) if is_outage(&error) => return Err(error),
                Err(error) => {
                    let (keeper, cause) = (durability.keeper(), cause_of(&error));
                    let why = format!(
                        "Redis refuses to wait for {keeper}, as --durability asks, so no change is made: {cause}"
                    );
                    return Ok(Err(Error::Unfit(why)));
                }
            }
        }
        Ok(Ok(()))
    }

    /// Confirms every call that this connection has had an answer to.
    pub(super) async fn confirm(&self, open: &Open) -> RedisResult<Result<()>> {
        let (durability, needed_since) = (self.options.durability, Instant::now());
        // Lets in the calls whose answers came with this one's.
        tokio::task::yield_now().await;
        let mut last = open.confirmations.last.clone().lock_owned().await;
        let outcome = match &*last {
            Some(last) if last.asked > needed_since => last.outcome.clone(),
            _ => {
                let (mut connection, key) = (open.connection.clone(), self.keys.of("confirming"));
                // It goes on if this caller gives up, since it holds up the connection either way.
                let confirming = tokio::spawn(async move {
                    let asked = Instant::now();
                    let outcome = async {
                        TOUCH.key(key).invoke_async::<()>(&mut connection).await?;
                        durability.wait(&mut connection, CONFIRM_WITHIN).await
                    };
                    last.insert(Confirmation { asked, outcome: outcome.await }).outcome.clone()
                });
                confirming.await.map_err(std::io::Error::other)?
            }
        };
        match outcome {
            Ok(true) => return Ok(Ok(())),
            Ok(false) => {}
            Err(error) if is_outage(&error) => return Err(error),
            // The next call finds out why before it changes anything.
            Err(_) => *open.confirmations.is_allowed.lock().await = false,
        }
        Ok(Err(Error::Unconfirmed(durability.keeper())))
    }

    /// Whether the durability that was asked for can be had now. It changes nothing.
    #[doc(hidden)]
    pub async fn try_durability(&self) -> Result<()> {
        let Some(link) = &self.durable_link else { return Ok(()) };
        let attempt = |open| async move {
            match self.check_can_confirm(&open).await? {
                Ok(()) => self.confirm(&open).await,
                refusal => Ok(refusal),
            }
        };
        link.run(self.patience, attempt).await?
    }
}
