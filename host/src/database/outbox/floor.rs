//! The id below which a queue has no row, and never will.
//!
//! PostgreSQL keeps a deleted row in the index until a vacuum, and for as long as any snapshot is older than its
//! deletion. A poll from the start of the table would walk over all of those, so it starts at the floor. The highest id
//! that has been read is no floor, since ids commit out of order. But a transaction locks the table before it draws an
//! id. So once all the transactions that had it locked at some moment have ended, no id that was drawn before then can
//! still appear.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Error, Outbox, text};

/// This many dead entries are a few pages of the index, and not worth a look at the locks.
const SLACK: i64 = 1000;
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How `writers` names a prepared transaction, which has changed its name since it drew its ids.
const PREPARED: &str = "prepared";
const BOTTOM: i64 = i64::MIN + 1;

/// Shared with whoever counts the whole table.
#[derive(Clone)]
pub struct Floor(Arc<AtomicI64>);

impl Default for Floor {
    fn default() -> Self {
        Self(Arc::new(BOTTOM.into()))
    }
}

impl Floor {
    pub fn id(&self) -> i64 {
        self.0.load(Relaxed)
    }

    /// For a row below the floor: one whose queue or id was set by hand.
    pub fn lower_to(&self, id: i64) {
        self.0.fetch_min(id, Relaxed);
    }
}

pub(super) struct Keeper {
    floor: Floor,
    /// Changes when ids may start again: with the server, and with the table's file.
    incarnation: String,
    took_unnamed: bool,
    highest_read: i64,
    /// No row with an id up to this can still commit.
    settled: Option<i64>,
    /// What `settled` becomes once these transactions have ended.
    next: Option<(i64, HashSet<String>)>,
    looked: Instant,
}

impl Keeper {
    pub fn new(floor: Floor) -> Self {
        floor.lower_to(BOTTOM);
        let (incarnation, looked) = (String::new(), Instant::now());
        Self { floor, incarnation, took_unnamed: false, highest_read: 0, settled: None, next: None, looked }
    }

    pub fn id(&self) -> i64 {
        self.floor.id()
    }

    /// As text and not as a parameter, so that a plan that was made for a small table is dropped once rows have flowed.
    pub fn put_into(&self, statement: &str) -> String {
        statement.replace("{floor}", &self.id().to_string())
    }

    /// Whether a poll that found this incarnation started from a sound floor. If not, the next one will.
    pub fn is_of(&mut self, incarnation: &str) -> bool {
        let is_same = self.incarnation == incarnation;
        if !is_same {
            *self = Self { incarnation: incarnation.into(), ..Self::new(self.floor.clone()) };
        }
        is_same
    }

    pub fn note_read(&mut self, id: Option<i64>) {
        self.highest_read = self.highest_read.max(id.unwrap_or_default());
    }

    /// Comes before a poll.
    pub async fn settle(&mut self, outbox: &mut Outbox) -> Result<(), Error> {
        let is_due =
            self.highest_read - self.settled.unwrap_or_default() > SLACK && self.looked.elapsed() >= LOOK_EVERY;
        let Some(statement) = outbox.sql.writers.filter(|_| is_due) else { return Ok(()) };
        self.looked = Instant::now();
        let writers: HashSet<String> = outbox.run(statement, &[]).await?.rows.iter().map(|row| text(&row[0])).collect();
        let have_ended =
            |(_, earlier): &mut (i64, HashSet<String>)| earlier.is_disjoint(&writers) && !writers.contains(PREPARED);
        self.settled = self.next.take_if(have_ended).map(|(id, _)| id).or(self.settled);
        self.next.get_or_insert((self.highest_read, writers));
        Ok(())
    }

    /// Follows a poll, which found this as the queue's first row.
    pub fn rise(&mut self, first_id: Option<i64>, takes_unnamed: bool) {
        if std::mem::replace(&mut self.took_unnamed, takes_unnamed) != takes_unnamed {
            // Rows that were another queue's may lie anywhere.
            (self.settled, self.next) = (None, None);
            self.floor.lower_to(BOTTOM);
        } else if let Some(settled) = self.settled {
            self.floor.0.fetch_max(settled.min(first_id.unwrap_or(settled)), Relaxed);
        }
    }
}
