//! A connection on which Redis says when a key that was read has changed.
//!
//! `CLIENT TRACKING` reports any client's write, and needs no setting on the server.

use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, ProtocolVersion};
use tokio::sync::Notify;

use super::error::is_outage;
use super::{Queue, Result};
use crate::task::Key;

pub(super) struct Tracking {
    queue: Queue,
    changed: Arc<Notify>,
    /// The id of the queue's connection that this follows, and a tracking one if the server allows it.
    open: Option<(Key, Option<MultiplexedConnection>)>,
}

impl Tracking {
    pub fn new(queue: &Queue) -> Self {
        Self { queue: queue.clone(), changed: Arc::default(), open: None }
    }

    /// Ends when something that the last query read has changed. It is a hint, and may never come.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// If one of the commands fails, its error is a value in the reply, and the rest are still read.
    pub async fn query<T: FromRedisValue>(&mut self, read: &mut redis::Pipeline) -> Result<T> {
        if let Some(connection) = self.connection().await {
            match read.query_async(connection).await {
                Ok(reply) => return Ok(reply),
                Err(_) => self.open = None,
            }
        }
        // This finds the server again after a failover.
        self.queue.now_ms().await?;
        self.queue.query(read.ignore_errors()).await
    }

    async fn connection(&mut self) -> Option<&mut MultiplexedConnection> {
        let open = self.queue.link.current()?;
        self.queue.link.vouch_for(&open).await.ok()?;
        if self.open.as_ref().is_none_or(|(id, _)| *id != open.id) {
            let changed = self.changed.clone();
            let config = self.queue.link.config().set_push_sender(move |_| {
                changed.notify_one();
                Ok::<(), ()>(())
            });
            let track = async {
                let mut connection = open.server.speaking(ProtocolVersion::RESP3).open(&config).await?;
                redis::cmd("CLIENT").arg("TRACKING").arg("ON").exec_async(&mut connection).await.map(|()| connection)
            };
            match track.await {
                Ok(connection) => self.open = Some((open.id, Some(connection))),
                Err(error) if is_outage(&error) => return None,
                Err(error) => {
                    tracing::warn!("Redis refused CLIENT TRACKING ({error}), so a change may be noticed 100 ms late");
                    self.open = Some((open.id, None));
                }
            }
        }
        self.open.as_mut()?.1.as_mut()
    }
}
