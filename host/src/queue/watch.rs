//! A connection on which a daemon looks at what falls due soon, and hears when that changes.

use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{ProtocolVersion, Value};
use tokio::sync::Notify;

use super::{Queue, Result, Time, address};
use crate::task::time::{MILLIS_FROM, epoch_to_ms};

/// How far ahead a daemon looks. It looks again well within that.
pub const HORIZON_MS: u64 = 1000;

/// What a daemon must know to be on time.
pub struct Glance {
    pub now_us: u64,
    /// Executors and their next due times.
    pub heads: Vec<(String, u64)>,
    pub incoming_ms: Option<u64>,
    pub cron_ms: Option<u64>,
    /// The ids and tokens of running tasks that have been cancelled.
    pub stops: Vec<(String, String)>,
}

pub struct Watch {
    queue: Queue,
    changed: Arc<Notify>,
    /// The number of the queue's connection that this follows, and a tracking one if the server allows it.
    tracking: Option<(u64, Option<MultiplexedConnection>)>,
}

type Scored = Vec<(Vec<u8>, f64)>;
/// The producers' key may hold anything, and that must not stop the rest.
type Reply = (Time, Vec<(String, f64)>, Value, Value, Scored, Vec<(String, String)>);

impl Watch {
    pub fn new(queue: &Queue) -> Self {
        Self { queue: queue.clone(), changed: Arc::default(), tracking: None }
    }

    /// Ends when something that the last glance read has changed. It is a hint, and may never come.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub async fn glance(&mut self, about_now_ms: u64) -> Result<Glance> {
        let (keys, until) = (&self.queue.keys, about_now_ms + HORIZON_MS);
        let mut read = redis::pipe();
        read.cmd("TIME").zrangebyscore_withscores(keys.of("heads"), "-inf", until);
        read.zrangebyscore_limit_withscores(&keys.incoming, "-inf", until as f64 / 1000.0, 0, 1);
        read.zrangebyscore_limit_withscores(&keys.incoming, MILLIS_FROM, until, 0, 1);
        read.zrangebyscore_limit_withscores(keys.of("cron-times"), "-inf", until, 0, 1);
        read.hgetall(keys.of("stops"));

        let tracked = match self.tracking_connection().await {
            Some(connection) => read.query_async::<Reply>(connection).await.inspect_err(|_| self.tracking = None).ok(),
            None => None,
        };
        let ((seconds, micros), heads, in_seconds, in_millis, cron, stops) = match tracked {
            Some(reply) => reply,
            None => {
                // This finds the server again after a failover; the second part tolerates the producers' key.
                self.queue.now_ms().await?;
                self.queue.query(read.ignore_errors()).await?
            }
        };
        let incoming =
            [in_seconds, in_millis].into_iter().filter_map(|first| redis::from_redis_value::<Scored>(first).ok());
        Ok(Glance {
            now_us: seconds * 1_000_000 + micros,
            heads: heads.into_iter().map(|(executor, due)| (executor, due as u64)).collect(),
            incoming_ms: incoming.flatten().map(|(_, score)| epoch_to_ms(score)).min(),
            cron_ms: cron.first().map(|(_, due)| *due as u64),
            stops,
        })
    }

    /// `CLIENT TRACKING` reports any client's write to a key that was read, with no setting on the server.
    async fn tracking_connection(&mut self) -> Option<&mut MultiplexedConnection> {
        let open = self.queue.link.current()?;
        if self.tracking.as_ref().is_none_or(|(number, _)| *number != open.number) {
            let settings = open.info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
            let changed = self.changed.clone();
            let config = self.queue.link.config().set_push_sender(move |_| {
                changed.notify_one();
                Ok::<(), ()>(())
            });
            let track = async {
                let mut connection = address::open(&open.info.set_redis_settings(settings), &config).await?;
                redis::cmd("CLIENT").arg("TRACKING").arg("ON").exec_async(&mut connection).await.map(|()| connection)
            };
            match track.await {
                Ok(connection) => self.tracking = Some((open.number, Some(connection))),
                Err(error) if super::error::is_outage(&error) => return None,
                Err(error) => {
                    tracing::warn!(
                        "Redis refused CLIENT TRACKING ({error}), so a task added at short notice may be 100 ms late"
                    );
                    self.tracking = Some((open.number, None));
                }
            }
        }
        self.tracking.as_mut()?.1.as_mut()
    }
}
