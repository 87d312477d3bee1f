//! A connection on which a daemon polls for what falls due soon, and hears when that changes.

use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, ProtocolVersion, Value};
use tokio::sync::Notify;

use super::{Queue, Result, Time, address};
use crate::task::Key;
use crate::task::time::{MILLIS_FROM, epoch_to_ms};

/// How far ahead a daemon looks. It polls ten times within that.
pub const HORIZON_MS: u64 = 1000;

/// What a daemon must know to be on time.
pub struct Snapshot {
    pub now_us: u64,
    /// Executors and their next due times. `None` if there are more than were asked for.
    pub heads: Option<Vec<(String, u64)>>,
    pub incoming_ms: Option<u64>,
    pub cron_ms: Option<u64>,
    /// The ids and tokens of running tasks that have been cancelled.
    pub stops: Vec<(String, String)>,
    pub holds_version: u64,
}

pub struct Watch {
    queue: Queue,
    changed: Arc<Notify>,
    /// The id of the queue's connection that this follows, and a tracking one if the server allows it.
    tracking: Option<(Key, Option<MultiplexedConnection>)>,
}

type Scored = Vec<(Vec<u8>, f64)>;
/// The producers' key may hold anything, and that must not stop the rest.
type Reply = (Time, Vec<(String, f64)>, Value, Value, Scored, Vec<(String, String)>, Option<u64>);

impl Watch {
    pub fn new(queue: &Queue) -> Self {
        Self { queue: queue.clone(), changed: Arc::default(), tracking: None }
    }

    /// Ends when something that the last poll read has changed. It is a hint, and may never come.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub async fn poll(&mut self, about_now_ms: u64, most_heads: usize) -> Result<Snapshot> {
        let (keys, until) = (&self.queue.keys, about_now_ms + HORIZON_MS);
        let mut read = redis::pipe();
        read.cmd("TIME").zrangebyscore_limit_withscores(keys.of("heads"), "-inf", until, 0, most_heads as isize + 1);
        read.zrangebyscore_limit_withscores(&keys.incoming, "-inf", until as f64 / 1000.0, 0, 1);
        read.zrangebyscore_limit_withscores(&keys.incoming, MILLIS_FROM, until, 0, 1);
        read.zrangebyscore_limit_withscores(keys.of("cron-times"), "-inf", until, 0, 1);
        read.hgetall(keys.of("stops")).get(keys.of("holds-version"));

        let ((seconds, micros), heads, in_seconds, in_millis, cron, stops, holds_version): Reply =
            self.query(&mut read).await?;
        let incoming =
            [in_seconds, in_millis].into_iter().filter_map(|first| redis::from_redis_value::<Scored>(first).ok());
        let heads: Vec<_> = heads.into_iter().map(|(executor, due)| (executor, due as u64)).collect();
        Ok(Snapshot {
            now_us: seconds * 1_000_000 + micros,
            heads: (heads.len() <= most_heads).then_some(heads),
            incoming_ms: incoming.flatten().map(|(_, score)| epoch_to_ms(score)).min(),
            cron_ms: cron.first().map(|(_, due)| *due as u64),
            stops,
            holds_version: holds_version.unwrap_or(0),
        })
    }

    /// The next due times of those of these executors that have tasks.
    pub async fn heads_of(&self, executors: &[&str]) -> Result<Vec<(String, u64)>> {
        if executors.is_empty() {
            return Ok(Vec::new());
        }
        let (times,): (Vec<Option<f64>>,) =
            self.queue.query(redis::pipe().zscore_multiple(self.queue.keys.of("heads"), executors)).await?;
        Ok(executors.iter().zip(times).filter_map(|(executor, ms)| Some((executor.to_string(), ms? as u64))).collect())
    }

    async fn query<T: FromRedisValue>(&mut self, read: &mut redis::Pipeline) -> Result<T> {
        if let Some(connection) = self.tracking_connection().await {
            match read.query_async(connection).await {
                Ok(reply) => return Ok(reply),
                Err(_) => self.tracking = None,
            }
        }
        // The first call finds the server again after a failover. The second tolerates the producers' key.
        self.queue.now_ms().await?;
        self.queue.query(read.ignore_errors()).await
    }

    /// `CLIENT TRACKING` reports any client's write to a key that was read, with no setting on the server.
    async fn tracking_connection(&mut self) -> Option<&mut MultiplexedConnection> {
        let open = self.queue.link.current()?;
        if self.tracking.as_ref().is_none_or(|(id, _)| *id != open.id) {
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
                Ok(connection) => self.tracking = Some((open.id, Some(connection))),
                Err(error) if super::error::is_outage(&error) => return None,
                Err(error) => {
                    tracing::warn!(
                        "Redis refused CLIENT TRACKING ({error}), so a task added at short notice may be 100 ms late"
                    );
                    self.tracking = Some((open.id, None));
                }
            }
        }
        self.tracking.as_mut()?.1.as_mut()
    }
}
