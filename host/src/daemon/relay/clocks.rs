//! Turning a time on the database's clock into one on Redis's.

use std::time::Instant;

use crate::queue::{self, Queue};

/// A task may be this much late before the offset is lowered for it.
const TOLERANCE_US: i64 = 10_000;

/// How far Redis's clock was ahead of the database's at one poll, in microseconds: between these two.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    least: i64,
    most: i64,
    redis_ms: u64,
    asked: Instant,
}

impl Reading {
    /// The database gave its time at some moment since `asked`.
    pub async fn take(queue: &Queue, database_us: i64, asked: Instant) -> queue::Result<Self> {
        // The end of the millisecond that Redis names.
        let redis_ms = queue.now_ms().await? + 1;
        let most = redis_ms as i64 * 1000 - database_us;
        Ok(Self { least: most - 1000 - asked.elapsed().as_micros() as i64, most, redis_ms, asked })
    }

    /// Whether the offset may stay. One that followed every reading would make a row due before one that was inserted
    /// just ahead of it, and so change the order of a group.
    pub fn allows(self, offset_us: i64) -> bool {
        (self.least..=self.most + TOLERANCE_US).contains(&offset_us)
    }

    /// The offset that makes nothing early.
    pub fn safe_offset_us(self) -> i64 {
        self.most
    }

    /// Whether it is worth keeping an offset that comes from this reading.
    pub fn is_sharp(self) -> bool {
        self.most - self.least < TOLERANCE_US
    }

    /// When a row was inserted, by Redis's clock. One from the future shows that the database's clock has been set
    /// back, and then counts as just inserted.
    pub fn on_redis_clock(self, inserted_us: i64, offset_us: i64) -> u64 {
        let latest_ms = self.redis_ms + (self.asked.elapsed().as_micros() as u64 + TOLERANCE_US as u64).div_ceil(1000);
        (inserted_us.saturating_add(offset_us).max(0) as u64).div_ceil(1000).min(latest_ms)
    }
}
