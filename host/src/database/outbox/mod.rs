//! The table `ondue_outbox`: reading a queue's rows in order, and deleting them.

mod floor;
mod sql;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use data_encoding::HEXLOWER;

pub use floor::Floor;
pub(super) use sql::MYSQL_PLAIN_SESSION;
pub use sql::schema;

use super::connection::{Begin, PATIENCE};
use super::error::within;
use super::{Address, Connection, Dialect, Error, Kind, Rows, Value};
use crate::task::Key;
use crate::task::request::MAX_REQUEST_BYTES;
use sql::Statements;

/// A page costs a commit, and perhaps a wait for Redis's replica or disk, so it is many times a batch.
pub const PAGE_ROWS: usize = 4096;
/// A request up to this size comes with its row, so a page of them is at most 8 MiB. Larger ones are read next.
const INLINE_BYTES: usize = 2048;
const LARGE_BYTES_IN_A_PAGE: usize = 4 << 20;
/// For a statement that reads the whole table, or waits for a slow disk.
const LONG_PATIENCE: Duration = Duration::from_secs(30);
/// A full poll also finds a new default queue, and moves the floor.
const POLL_IN_FULL_EVERY: Duration = Duration::from_millis(500);
/// Behind a pooler, a relay that stalls in the middle of a deletion holds its rows' locks for this long.
const BEGIN: Begin = Begin { read_only: false, idle_limit: Duration::from_secs(3) };
/// PostgreSQL sends a time as the microseconds since the start of 2000.
const POSTGRES_EPOCH_US: i64 = 946_684_800_000_000;

/// Times are microseconds since the Unix epoch, by the database's clock.
pub struct Row {
    /// A later insert has a higher one. They commit in any order, and recur after a restore.
    pub id: i64,
    /// What the row is known by: a hash of its `row_key`, id and time. A restore keeps all three, and any one of them may
    /// also be another row's.
    pub key: Key,
    row_key: [u8; 16],
    pub inserted_us: i64,
    /// Only its start, if it is too long to be valid.
    pub request: Vec<u8>,
    pub length: usize,
}

/// What one quick look at the table finds.
pub struct Poll {
    pub has_rows: bool,
    pub now_us: i64,
    /// The queue of the rows that name none.
    pub default_queue: String,
}

/// The rows with one value in the column `queue`.
pub struct Count {
    /// For rows that name none, the default queue if there is one.
    pub queue: String,
    pub rows: u64,
    pub oldest_ms: u64,
    pub first_id: i64,
}

pub struct Outbox {
    connection: Connection,
    sql: &'static Statements,
    /// A pooler shares its sessions, so settings last only for a transaction.
    is_pooled: bool,
    /// Whether even a quick statement needs such a transaction, which triples its cost. Each full poll finds out.
    always_needs_settings: bool,
}

fn integer(value: &Value) -> i64 {
    value.as_integer().unwrap_or_default()
}

fn into_bytes(value: Value) -> Vec<u8> {
    match value {
        Value::Bytes(bytes) => bytes,
        other => other.as_bytes().unwrap_or_default().to_vec(),
    }
}

/// A table that differs from the schema must stop the relay, which would otherwise misread its rows.
fn unfit() -> Error {
    Error::new(Kind::Unavailable, "42804", "the columns of ondue_outbox are not those that `ondue db schema` prints")
}

fn columns<const N: usize>(row: Vec<Value>) -> Result<[Value; N], Error> {
    row.try_into().map_err(|_| unfit())
}

fn read_row(row: Vec<Value>) -> Result<Row, Error> {
    let [id, row_key, time, length, request] = columns(row)?;
    let inserted_us = match time.as_bytes().and_then(|bytes| bytes.try_into().ok()) {
        Some(bytes) => i64::from_be_bytes(bytes).checked_add(POSTGRES_EPOCH_US),
        None => time.as_integer(),
    };
    let (id, inserted_us) = id.as_integer().zip(inserted_us).ok_or_else(unfit)?;
    let row_key: [u8; 16] = row_key.as_bytes().and_then(|bytes| bytes.try_into().ok()).ok_or_else(unfit)?;
    // As one part, it fits one block of the hash.
    let key = Key::derived(&[&[&row_key[..], &id.to_be_bytes(), &inserted_us.to_be_bytes()].concat()]);
    Ok(Row { id, key, row_key, inserted_us, length: integer(&length) as usize, request: into_bytes(request) })
}

impl Outbox {
    /// It is an error if rows could not be read and deleted. It changes nothing.
    pub async fn open(address: &Address) -> Result<Self, Error> {
        let (mut connection, sql) = (Connection::open(address).await?, sql::statements(address.dialect()));
        let is_pooled = within(PATIENCE, connection.begin_if_pooled(BEGIN)).await?;
        for statement in if is_pooled { &["COMMIT"] } else { sql.session } {
            within(PATIENCE, connection.execute(statement, &[])).await?;
        }
        let mut outbox = Self { connection, sql, is_pooled, always_needs_settings: is_pooled };
        for statement in sql::TRIALS {
            outbox.run(statement, &[]).await?;
        }
        Ok(outbox)
    }

    async fn run(&mut self, statement: &str, parameters: &[Value]) -> Result<Rows, Error> {
        within(PATIENCE, self.execute(self.always_needs_settings, statement, parameters)).await
    }

    /// Runs a statement whose plan must follow an index.
    async fn run_by_index(&mut self, statement: &str, parameters: &[Value]) -> Result<Rows, Error> {
        within(LONG_PATIENCE, self.execute(self.is_pooled, statement, parameters)).await
    }

    async fn execute(&mut self, needs_settings: bool, statement: &str, parameters: &[Value]) -> Result<Rows, Error> {
        let (dialect, connection) = (self.connection.dialect(), &mut self.connection);
        if needs_settings {
            let [isolation, settings] = sql::POOLED;
            connection.run(Some(BEGIN), isolation, &[], &mut |_| {}).await?;
            connection.execute(settings, &[]).await?;
        }
        let rows = connection.execute(statement, parameters).await.map_err(|error| with_remedy(error, dialect))?;
        if needs_settings {
            connection.execute("COMMIT", &[]).await?;
        }
        Ok(rows)
    }

    /// Sums up the whole table.
    pub async fn count(&mut self) -> Result<Vec<Count>, Error> {
        let count = |row| {
            let [queue, rows, oldest_us, first_id] = columns(row)?;
            let (rows, oldest_ms) = (integer(&rows) as u64, integer(&oldest_us).max(0) as u64 / 1000);
            Ok(Count { queue: queue.to_text(), rows, oldest_ms, first_id: integer(&first_id) })
        };
        self.run_by_index(self.sql.count, &[]).await?.rows.into_iter().map(count).collect()
    }

    pub async fn default_queue(&mut self) -> Result<Option<String>, Error> {
        Ok(self.run("SELECT queue FROM ondue_outbox_default", &[]).await?.rows.first().map(|row| row[0].to_text()))
    }
}

fn with_remedy(error: Error, dialect: Dialect) -> Error {
    let needs = "the relay needs SELECT and DELETE on ondue_outbox, and SELECT and INSERT on ondue_outbox_default";
    let remedy = match (&*error.sqlstate, error.number) {
        ("42P01" | "42S02", _) => format!("create the tables that `ondue db schema {}` prints", dialect.as_str()),
        ("42501", _) => format!("{needs}, and BYPASSRLS if either has row-level security"),
        (_, Some(1142 | 1143)) => needs.into(),
        _ => return error,
    };
    Error { message: format!("{}: {remedy}", error.message), ..error }
}

/// One queue's rows. After an error it must be dropped.
pub struct Reader {
    outbox: Outbox,
    queue: String,
    /// What to record as the default queue, if there is none.
    first_queue: String,
    takes_unnamed: bool,
    floor: floor::Keeper,
    /// When the last full poll was made, if it found no rows.
    found_empty: Option<Instant>,
}

impl Reader {
    pub fn new(outbox: Outbox, queue: &str, first_queue: &str, floor: Floor) -> Self {
        let (queue, first_queue) = (queue.to_owned(), first_queue.to_owned());
        Self { outbox, queue, first_queue, takes_unnamed: false, floor: floor::Keeper::new(floor), found_empty: None }
    }

    /// The two values that this queue's rows may have in the column `queue`.
    fn names(&self) -> [Value; 2] {
        [Value::Text(self.queue.clone()), if self.takes_unnamed { Value::Text(String::new()) } else { Value::Null }]
    }

    /// `None` if the queue still has no rows, which takes a cheaper statement to find out.
    pub async fn poll(&mut self) -> Result<Option<Poll>, Error> {
        if self.found_empty.is_some_and(|at| at.elapsed() < POLL_IN_FULL_EVERY) {
            let (statement, names) = (self.floor.put_into(self.outbox.sql.any_row), self.names());
            if self.outbox.run(&statement, &names).await?.rows.is_empty() {
                return Ok(None);
            }
        }
        loop {
            self.floor.settle(&mut self.outbox).await?;
            let statement = self.floor.put_into(self.outbox.sql.poll);
            let found = self.outbox.run(&statement, &[Value::Text(self.queue.clone())]).await?.rows.pop();
            let [named, unnamed, default_queue, now_us, incarnation, unfit_defaults] =
                columns(found.unwrap_or_default())?;
            self.outbox.always_needs_settings = self.outbox.is_pooled && unfit_defaults == Value::Boolean(true);
            if default_queue == Value::Null {
                self.outbox.run(self.outbox.sql.set_default, &[Value::Text(self.first_queue.clone())]).await?;
                self.outbox.default_queue().await?.ok_or_else(unfit)?;
            } else if self.floor.is_of(&incarnation.to_text()) {
                let default_queue = default_queue.to_text();
                self.takes_unnamed = default_queue == self.queue;
                let first_ids = [named.as_integer(), unnamed.as_integer().filter(|_| self.takes_unnamed)];
                let first_id = first_ids.into_iter().flatten().min();
                self.floor.rise(first_id, self.takes_unnamed);
                self.found_empty = first_id.is_none().then(Instant::now);
                return Ok(Some(Poll { has_rows: first_id.is_some(), now_us: integer(&now_us), default_queue }));
            }
        }
    }

    /// The first rows, in order, or none if the poll that it follows must be made again.
    pub async fn read(&mut self, most: usize) -> Result<Vec<Row>, Error> {
        let [named, unnamed] = self.names();
        let parameters = [named, unnamed, Value::Integer(self.floor.id())];
        let statement = self.outbox.sql.read.replace("{most}", &most.to_string());
        let statement = statement.replace("{inline}", &INLINE_BYTES.to_string());
        let found = self.outbox.run_by_index(&statement, &parameters).await?.rows;
        let names = self.names();
        if self.floor.hid_rows(&mut self.outbox, &names).await? {
            return Ok(Vec::new());
        }
        let mut rows = found.into_iter().map(read_row).collect::<Result<Vec<_>, Error>>()?;
        rows.sort_by_key(|row| row.id);
        self.read_large_requests(&mut rows).await?;
        self.floor.note_read(rows.last().map(|row| row.id));
        Ok(rows)
    }

    /// Ends the page where its large requests would be too much.
    async fn read_large_requests(&mut self, rows: &mut Vec<Row>) -> Result<(), Error> {
        let is_large = |row: &&Row| row.length > INLINE_BYTES;
        let mut bytes = 0;
        let fits = |row: &&Row| {
            let has_room = bytes < LARGE_BYTES_IN_A_PAGE;
            bytes += if is_large(row) { row.length.min(MAX_REQUEST_BYTES) } else { 0 };
            has_room
        };
        rows.truncate(rows.iter().take_while(fits).count());
        let large: Vec<&Row> = rows.iter().filter(is_large).collect();
        if large.is_empty() {
            return Ok(());
        }
        let statement = self.outbox.sql.read_large.replace("{most}", &MAX_REQUEST_BYTES.to_string());
        let mut requests = HashMap::new();
        for row in self.outbox.run_by_index(&statement, &self.naming(&large)).await?.rows {
            let [id, length, request] = columns(row)?;
            requests.insert(integer(&id), (integer(&length) as usize, into_bytes(request)));
        }
        // A row that is gone was deleted by an earlier relay, or by hand.
        rows.retain_mut(|row| {
            row.length <= INLINE_BYTES
                || requests.remove(&row.id).map(|read| (row.length, row.request) = read).is_some()
        });
        Ok(())
    }

    /// Parameters that name rows by id, key and time, since after a restore an id may be another row's.
    fn naming(&self, rows: &[&Row]) -> Vec<Value> {
        let list = |item: fn(&Row) -> String| rows.iter().map(|row| item(row)).collect::<Vec<_>>().join(",");
        match self.outbox.connection.dialect() {
            Dialect::Postgres => {
                let time = |row: &Row| (row.inserted_us - POSTGRES_EPOCH_US).to_be_bytes();
                let keys = Value::Bytes(rows.iter().flat_map(|row| row.row_key.into_iter().chain(time(row))).collect());
                let ids = Value::Text(format!("{{{}}}", list(|row| row.id.to_string())));
                self.names().into_iter().chain([ids, keys]).collect()
            }
            Dialect::Mysql => {
                let named = list(|row| format!("[{},\"{}\"]", row.id, HEXLOWER.encode(&row.row_key)));
                // A row that has since taken an id is later than all of these. A time for each would cost 5% more.
                let latest_us = rows.iter().map(|row| row.inserted_us).max().unwrap_or_default();
                vec![Value::Text(format!("[{named}]")), Value::Integer(latest_us)]
            }
        }
    }

    /// Takes them in order. Returns how many were still there.
    pub async fn delete(&mut self, rows: &[&Row]) -> Result<u64, Error> {
        let parameters = self.naming(rows);
        Ok(self.outbox.run_by_index(self.outbox.sql.delete, &parameters).await?.count)
    }
}
