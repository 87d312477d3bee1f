//! The loop that moves rows while this daemon holds the lease: read a page, apply it in Redis, delete it.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::clocks::Reading;
use super::{Relay, Stop};
use crate::database::outbox::{self, Floor, Outbox, PAGE_ROWS, Reader};
use crate::database::{Error, Kind};
use crate::queue::outbox::{Lease, Ledger, Outcome, Refusal, Row};
use crate::task::Key;

/// While rows come, and once none has come for a while. The second is as long as a start within 50 ms of the commit
/// allows. PostgreSQL's NOTIFY would spare the polls, but it takes a server-wide lock at each producer's commit, and
/// does not pass through PgBouncer.
const POLL_EVERY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(36));
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// Rows are deleted this many at a time while Redis works on the rest of their page.
const DELETED_AT_ONCE: usize = PAGE_ROWS / 4;
/// A page this long comes from a backlog or a flood, so the next is read at once. Shorter ones are left to gather.
const BUSY_ROWS: usize = 256;
const AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// How many polls may be spent on a sharp reading of the clocks, before a blunt one must do.
const READINGS: usize = 3;

pub(super) struct Pump<'a> {
    relay: &'a Relay,
    reader: Reader,
    ledger: Ledger,
    offset_us: Option<i64>,
    default_queue: String,
    last_row: Instant,
    /// How many pages in a row had been applied before, and lost no row when they were deleted.
    undeleted_pages: u32,
    /// How many pages of new rows someone else had deleted first.
    contested_pages: u64,
}

/// The same for a row each time, so that its SQL receipt is found if it is relayed again. It starts with the row's time
/// and id, because tasks that are due in the same millisecond run in the order of their keys.
fn origin(row: &outbox::Row) -> Key {
    let mut key = row.key;
    key.0[..6].copy_from_slice(&(row.inserted_us / 1000).to_be_bytes()[2..]);
    key.0[6..10].copy_from_slice(&row.id.to_be_bytes()[4..]);
    key
}

impl<'a> Pump<'a> {
    pub async fn run(relay: &'a Relay, lease: &Lease, floor: Floor) -> Result<Infallible, Stop> {
        let reader = Reader::new(Outbox::open(&relay.address).await?, relay.queue.name(), &relay.served[0], floor);
        let ledger = Ledger::load(&relay.queue, lease).await?;
        let (offset_us, default_queue, last_row) = (lease.offset_us, String::new(), Instant::now());
        let mut pump =
            Self { relay, reader, ledger, offset_us, default_queue, last_row, undeleted_pages: 0, contested_pages: 0 };
        loop {
            let began = Instant::now();
            match pump.relay_page().await? {
                Ok(is_busy) => {
                    relay.note_waiting(None);
                    if !is_busy {
                        let every = if pump.last_row.elapsed() < IDLE_AFTER { POLL_EVERY.0 } else { POLL_EVERY.1 };
                        // A database that is slow to answer still gets a rest.
                        tokio::time::sleep(every.saturating_sub(began.elapsed()).max(every / 4)).await;
                    }
                }
                Err(Refusal::Stale) => return Err(Stop::Lost),
                // Another daemon would be refused too, so this one keeps the lease.
                Err(refusal) => {
                    relay.note_waiting(Some(refusal.to_string()));
                    tokio::time::sleep(AFTER_REFUSAL).await;
                }
            }
        }
    }

    /// Returns whether more rows are likely to be waiting.
    async fn relay_page(&mut self) -> Result<Result<bool, Refusal>, Stop> {
        let Some((reading, offset_us)) = self.poll().await? else { return Ok(Ok(false)) };
        let mut page = self.reader.read(PAGE_ROWS).await?;
        let is_busy =
            page.len() >= BUSY_ROWS || page.iter().map(|row| row.length).sum::<usize>() >= crate::queue::BATCH_BYTES;
        let rows = page.iter_mut().map(|row| {
            let inserted_ms = reading.on_redis_clock(row.inserted_us, offset_us);
            Row::new(row.key, origin(row), std::mem::take(&mut row.request), row.length, inserted_ms)
        });
        let (rows, relay) = (rows.collect::<Vec<_>>(), self.relay);
        if rows.is_empty() {
            return Ok(Ok(false));
        }
        let mut has_repeats = false;
        let tell = |row: &Row, outcome: Outcome| {
            has_repeats |= outcome == Outcome::Repeated;
            relay.metrics.count(outcome);
            let (queue, outcome) = (relay.queue.name(), Outcome::NAMES[outcome as usize]);
            tracing::debug!(queue, task = row.task_id(), outcome, "relayed a row of the outbox");
        };
        self.last_row = Instant::now();
        let (release, released) = mpsc::unbounded_channel();
        let apply = async { Ok(self.ledger.apply(rows, offset_us, tell, move |keys| _ = release.send(keys)).await) };
        let (applied, deleted) = tokio::try_join!(apply, delete(&mut self.reader, &page, released))?;

        if applied.is_ok() && !has_repeats && deleted < page.len() as u64 {
            self.note_contested_page();
        }
        // Once may be the late deletion of an earlier relay. Any more, and the same page would be read for ever.
        self.undeleted_pages =
            if applied.is_ok() && has_repeats && deleted == 0 { self.undeleted_pages + 1 } else { 0 };
        if self.undeleted_pages > 1 {
            let cause = "rows of ondue_outbox stay when they are deleted: look for a trigger or a rule";
            return Err(Error::new(Kind::Unavailable, "55000", cause).into());
        }
        Ok(applied.map(|()| is_busy))
    }

    /// This Redis's other relays delete only rows that it has applied. One such page may be a deletion by hand. After
    /// that it warns ever more seldom, and does not stop, since either Redis may be the right one.
    fn note_contested_page(&mut self) {
        self.contested_pages += 1;
        if self.contested_pages > 1 && self.contested_pages.is_power_of_two() {
            tracing::warn!(
                queue = self.relay.queue.name(),
                times = self.contested_pages,
                "something else deletes this queue's rows from {}: if it is a relay to another Redis, stop it, \
                 since each row goes to either Redis or to both",
                self.relay.address
            );
        }
    }

    /// If there are rows, returns a reading of the clocks and the offset to use.
    async fn poll(&mut self) -> Result<Option<(Reading, i64)>, Stop> {
        for readings in 1.. {
            let asked = Instant::now();
            let Some(poll) = self.reader.poll().await? else { break };
            if poll.default_queue != self.default_queue {
                self.relay.note_default_queue(&poll.default_queue);
                self.default_queue = poll.default_queue;
            }
            if !poll.has_rows {
                break;
            }
            let reading = Reading::take(&self.relay.queue, poll.now_us, asked).await?;
            self.offset_us = self.offset_us.filter(|offset_us| reading.allows(*offset_us));
            if self.offset_us.is_some() || reading.is_sharp() || readings == READINGS {
                return Ok(Some((reading, *self.offset_us.get_or_insert(reading.safe_offset_us()))));
            }
        }
        Ok(None)
    }
}

/// Deletes the page's rows as their keys are released, and returns how many were still there.
async fn delete(
    reader: &mut Reader,
    page: &[outbox::Row],
    mut released: mpsc::UnboundedReceiver<Vec<Key>>,
) -> Result<u64, Error> {
    let mut deleted = 0;
    loop {
        let mut keys = HashSet::new();
        while keys.len() < DELETED_AT_ONCE
            && let Some(more) = released.recv().await
        {
            keys.extend(more);
        }
        keys.extend(std::iter::from_fn(|| released.try_recv().ok()).flatten());
        if keys.is_empty() {
            return Ok(deleted);
        }
        deleted += reader.delete(&page.iter().filter(|row| keys.contains(&row.key)).collect::<Vec<_>>()).await?;
    }
}
