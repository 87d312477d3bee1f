//! Polling for what falls due soon, and hearing when that changes.

use redis::Value;

use super::tracking::Tracking;
use super::{Queue, Result, Time};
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
    tracking: Tracking,
}

type Scored = Vec<(Vec<u8>, f64)>;
/// The producers' key may hold anything, and that must not stop the rest.
type Reply = (Time, Vec<(String, f64)>, Value, Value, Scored, Vec<(String, String)>, Option<u64>);

impl Watch {
    pub fn new(queue: &Queue) -> Self {
        Self { queue: queue.clone(), tracking: Tracking::new(queue) }
    }

    /// Ends when something that the last poll read has changed. It is a hint, and may never come.
    pub async fn changed(&self) {
        self.tracking.changed().await;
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
            self.tracking.query(&mut read).await?;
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
}
