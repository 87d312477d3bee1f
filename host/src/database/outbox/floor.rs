//! The id below which a queue has no row, and never will.
//!
//! PostgreSQL keeps a deleted row in the index until a vacuum, and for as long as any snapshot is older than its
//! deletion. A poll from the start of the table would walk over all of those, so it starts at the floor. The highest id
//! that has been read is no floor, since ids commit out of order. But a transaction locks the table before it draws an
//! id. So once all the transactions that had it locked at some moment have ended, no id that was drawn before then can
//! still appear.
//!
//! That fails if the sequence is set back, or a row's id or queue is set by hand. So the count of the whole table looks
//! for rows below the floor, and while that is cheap the relay also looks before it applies each page.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::{Error, LONG_PATIENCE, Outbox, Value, within};

/// This many dead entries are a few pages of the index, and not worth a look at the locks.
const SLACK: i64 = 1000;
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How `writers` names a prepared transaction, which has changed its name since it drew its ids.
const PREPARED: &str = "prepared";
const BOTTOM: i64 = i64::MIN + 1;
/// A count of the whole table that is this quick shows that few deleted rows lie below the floor.
const QUICK_COUNT: Duration = Duration::from_millis(20);
/// What looks below the floor may take from one quick count to the next: enough for a 2 ms look before every page.
const TIME_FOR_LOOKS: Duration = Duration::from_millis(200);

/// Shared with whoever counts the whole table.
#[derive(Clone, Default)]
pub struct Floor(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    /// `None` is the bottom.
    id: Option<i64>,
    /// A row has been found below it, so nothing that is known about ids still holds.
    has_failed: bool,
    spent_on_looks: Duration,
}

impl Floor {
    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap()
    }

    pub fn id(&self) -> i64 {
        self.shared().id.unwrap_or(BOTTOM)
    }

    /// Follows a count of the whole table.
    pub fn note_count(&self, took: Duration, found_row_below: bool) {
        let mut shared = self.shared();
        shared.has_failed |= found_row_below;
        if took < QUICK_COUNT {
            shared.spent_on_looks = Duration::ZERO;
        }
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
        let (incarnation, looked) = (String::new(), Instant::now());
        Self { floor, incarnation, took_unnamed: false, highest_read: 0, settled: None, next: None, looked }
    }

    fn start_again(&mut self) {
        (self.highest_read, self.settled, self.next) = (0, None, None);
        *self.floor.shared() = Shared::default();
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
        let is_sound = self.incarnation == incarnation && !self.floor.shared().has_failed;
        if !is_sound {
            self.incarnation = incarnation.into();
            self.start_again();
        }
        is_sound
    }

    /// Follows the read of a page, and so sees each row that must apply before one of the page's.
    pub async fn hid_rows(&mut self, outbox: &mut Outbox, names: &[Value]) -> Result<bool, Error> {
        let is_due = self.id() > BOTTOM && self.floor.shared().spent_on_looks < TIME_FOR_LOOKS;
        if let Some(statement) = outbox.sql.any_row_below.filter(|_| is_due) {
            let (statement, began) = (self.put_into(statement), Instant::now());
            let found = within(LONG_PATIENCE, outbox.execute(outbox.always_needs_settings, &statement, names)).await?;
            let mut shared = self.floor.shared();
            shared.spent_on_looks += began.elapsed();
            shared.has_failed |= !found.rows.is_empty();
        }
        Ok(self.floor.shared().has_failed)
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
        let writers: HashSet<String> =
            outbox.run(statement, &[]).await?.rows.iter().map(|row| row[0].to_text()).collect();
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
            self.start_again();
        } else if let Some(settled) = self.settled {
            let id = self.id().max(settled.min(first_id.unwrap_or(settled)));
            self.floor.shared().id = Some(id);
        }
    }
}
