//! The table `ondue_receipts`, which records that a task's transaction has committed.
//!
//! A row belongs to a task's key and a generation. An attempt inserts one as the last statement of its transaction, so of
//! the attempts of one generation only one can commit. A row without an outcome is a fence: it is written in place of a
//! receipt whose commit is in doubt, so that the commit cannot arrive later. A task moves on to the next generation only
//! past a fence, or when someone retries it after it is done.

use super::connection::PATIENCE;
use super::error::within;
use super::{Connection, Database, Dialect, Error, Kind, Rows, Value};
use crate::task::Key;

const POSTGRES_SCHEMA: &str = "\
-- One row for each task whose SQL has committed. ondue deletes it a day after the task has ended.
CREATE TABLE IF NOT EXISTS ondue_receipts (
  task_key   text COLLATE \"C\" NOT NULL,
  generation integer NOT NULL,
  queue      text COLLATE \"C\" NOT NULL,
  task_id    text NOT NULL,
  outcome    text,
  settled_at timestamptz,
  PRIMARY KEY (task_key, generation)
);
CREATE INDEX IF NOT EXISTS ondue_receipts_settled ON ondue_receipts (queue, settled_at);
";

const MYSQL_SCHEMA: &str = "\
-- One row for each task whose SQL has committed. ondue deletes it a day after the task has ended.
CREATE TABLE IF NOT EXISTS ondue_receipts (
  task_key   VARBINARY(26) NOT NULL,
  generation INT NOT NULL,
  queue      VARBINARY(512) NOT NULL,
  task_id    VARBINARY(512) NOT NULL,
  outcome    MEDIUMBLOB,
  settled_at DATETIME,
  PRIMARY KEY (task_key, generation),
  KEY ondue_receipts_settled (queue, settled_at)
) ENGINE = InnoDB;
";

/// As many as one call to Redis should ask about.
pub const SWEPT_AT_ONCE: usize = 256;

/// The statements that create the table.
pub fn schema(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Postgres => POSTGRES_SCHEMA,
        Dialect::Mysql => MYSQL_SCHEMA,
    }
}

#[derive(Clone, Copy)]
pub struct Receipt<'a> {
    pub key: Key,
    pub generation: u32,
    pub queue: &'a str,
    pub task_id: &'a str,
    pub outcome: Option<&'a str>,
}

impl Receipt<'_> {
    fn row(&self) -> [Value; 5] {
        let text = |text: &str| Value::Text(text.into());
        let (key, outcome) = (Value::Text(self.key.to_string()), self.outcome.map_or(Value::Null, text));
        [key, Value::Integer(self.generation.into()), text(self.queue), text(self.task_id), outcome]
    }
}

pub enum Found {
    /// An attempt of this generation has committed, with this outcome.
    Committed { generation: u32, outcome: Vec<u8> },
    /// None has. The next attempt belongs to this generation.
    Nothing { generation: u32 },
}

/// The table as one connection finds it.
pub(super) struct Receipts {
    /// It names the table's schema, in case a guest has changed the search path.
    insert: String,
}

/// The statement with `$1`, `$2`... in place of each `?`, where the dialect needs that.
fn in_dialect(dialect: Dialect, statement: &str) -> String {
    let mut parts = statement.split('?');
    let first = parts.next().unwrap_or_default().to_owned();
    match dialect {
        Dialect::Postgres => (1..).zip(parts).fold(first, |text, (number, part)| format!("{text}${number}{part}")),
        Dialect::Mysql => statement.into(),
    }
}

impl Receipts {
    /// Checks that receipts can be written, so that a fault in the set-up makes tasks wait and not fail.
    pub async fn find_table(connection: &mut Connection) -> Result<Self, Error> {
        let dialect = connection.dialect();
        let facts = match dialect {
            Dialect::Postgres => {
                "SELECT relnamespace::regnamespace::text || '.ondue_receipts', current_setting('transaction_read_only') = 'on', \
                 relpersistence = 'p' FROM pg_class WHERE oid = to_regclass('ondue_receipts')"
            }
            Dialect::Mysql => {
                "SELECT 'ondue_receipts', @@read_only NOT IN ('0', 'OFF'), engine = 'InnoDB' FROM information_schema.tables \
                 WHERE table_schema = DATABASE() AND table_name = 'ondue_receipts'"
            }
        };
        let unfit = |sqlstate, why: &dyn std::fmt::Display| Error::new(Kind::Unavailable, sqlstate, why);
        let Some([table, is_read_only, is_durable]) =
            connection.execute(facts, &[]).await?.rows.pop().and_then(|row| <[Value; 3]>::try_from(row).ok())
        else {
            let remedy =
                format!("create it with what `ondue db schema {}` prints, and grant it to this role", dialect.as_str());
            return Err(unfit("42P01", &format_args!("the table ondue_receipts is missing: {remedy}")));
        };
        if is_read_only.as_integer() != Some(0) {
            return Err(unfit(
                "25006",
                &"the server takes no writes: use the primary, or set read_only in the manifest",
            ));
        } else if is_durable.as_integer() != Some(1) {
            return Err(unfit(
                "55000",
                &"ondue_receipts must be an ordinary table, which commits and outlasts a crash",
            ));
        }
        let into = format!(
            "INSERT INTO {} (task_key, generation, queue, task_id, outcome)",
            table.as_str().unwrap_or_default()
        );
        let trial =
            format!("{into} SELECT task_key, generation, queue, task_id, outcome FROM ondue_receipts WHERE 1 = 0");
        connection.execute(&trial, &[]).await.map_err(Error::into_outage)?;
        Ok(Self { insert: format!("{into} {}", in_dialect(dialect, "VALUES (?, ?, ?, ?, ?)")) })
    }

    pub async fn try_sweeping(connection: &mut Connection) -> Result<(), Error> {
        for change in ["UPDATE ondue_receipts SET settled_at = NULL", "DELETE FROM ondue_receipts"] {
            connection.execute(&format!("{change} WHERE task_key = ''"), &[]).await?;
        }
        Ok(())
    }

    pub async fn commit_with(&self, connection: &mut Connection, receipt: Receipt<'_>) -> Result<(), Error> {
        connection.commit_with(&self.insert, &receipt.row()).await
    }

    pub async fn look_up(
        &self,
        connection: &mut Connection,
        receipt: Receipt<'_>,
        fence: bool,
    ) -> Result<Found, Error> {
        let (row, dialect) = (Receipt { outcome: None, ..receipt }.row(), connection.dialect());
        if fence {
            // This waits for a transaction that has inserted the same row and not yet ended.
            let statement = match dialect {
                Dialect::Postgres => format!("{} ON CONFLICT DO NOTHING", self.insert),
                Dialect::Mysql => format!("{} ON DUPLICATE KEY UPDATE generation = generation", self.insert),
            };
            connection.execute(&statement, &row).await?;
        }
        let last = "SELECT generation, outcome FROM ondue_receipts WHERE task_key = ? AND generation >= ? \
                    ORDER BY outcome IS NULL, generation DESC LIMIT 1";
        let rows = connection.execute(&in_dialect(dialect, last), &row[..2]).await?.rows;
        let Some([generation, outcome]) = rows.first().map(Vec::as_slice) else {
            return Ok(Found::Nothing { generation: receipt.generation });
        };
        let generation = generation.as_integer().unwrap_or_default() as u32;
        Ok(match outcome.as_bytes() {
            Some(outcome) => Found::Committed { generation, outcome: outcome.into() },
            None => Found::Nothing { generation: generation + 1 },
        })
    }
}

/// One queue's receipts, for the loop that sweeps them. A row is first marked as settled, and deleted a day later.
pub struct Sweep<'a> {
    connection: Connection,
    queue: &'a str,
}

/// A row that a sweep should look at.
pub struct Candidate {
    pub key: String,
    pub task_id: String,
    /// It was marked as settled over a day ago. Otherwise it has not been marked.
    pub is_old: bool,
}

pub enum Fate {
    Settled,
    Pending,
    Deleted,
}

impl<'a> Sweep<'a> {
    pub async fn start(database: &Database, queue: &'a str) -> Result<Self, Error> {
        let mut sweep = Self { connection: Connection::open(&database.address).await?, queue };
        if sweep.connection.dialect() == Dialect::Mysql {
            // At the default level it would also lock the gaps between rows, where attempts insert theirs.
            sweep.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED", &[]).await?;
        }
        Ok(sweep)
    }

    async fn run(&mut self, statement: &str, parameters: &[Value]) -> Result<Rows, Error> {
        let statement = in_dialect(self.connection.dialect(), statement);
        within(6 * PATIENCE, self.connection.execute(&statement, parameters)).await
    }

    /// The present time, and the condition that a row was marked over a day ago.
    fn clock(&self) -> (&'static str, &'static str) {
        match self.connection.dialect() {
            Dialect::Postgres => ("now()", "settled_at < now() - interval '24 hours'"),
            Dialect::Mysql => ("UTC_TIMESTAMP()", "settled_at < UTC_TIMESTAMP() - INTERVAL 24 HOUR"),
        }
    }

    fn condition(&self, is_old: bool) -> &'static str {
        if is_old { self.clock().1 } else { "settled_at IS NULL" }
    }

    /// Old rows, or else rows that are not marked.
    pub async fn candidates(&mut self, is_old: bool, most: usize) -> Result<Vec<Candidate>, Error> {
        let statement = format!(
            "SELECT task_key, task_id FROM ondue_receipts WHERE queue = ? AND {} ORDER BY settled_at LIMIT ?",
            self.condition(is_old)
        );
        let rows = self.run(&statement, &[Value::Text(self.queue.into()), Value::Integer(most as i64)]).await?.rows;
        Ok(rows.iter().map(|row| Candidate { key: row[0].to_text(), task_id: row[1].to_text(), is_old }).collect())
    }

    /// Returns how many rows it has changed.
    pub async fn apply(&mut self, fate: Fate, rows: &[Candidate]) -> Result<usize, Error> {
        let Some(first) = rows.first() else { return Ok(0) };
        let change = match fate {
            Fate::Settled => format!("UPDATE ondue_receipts SET settled_at = {}", self.clock().0),
            Fate::Pending => "UPDATE ondue_receipts SET settled_at = NULL".into(),
            Fate::Deleted => "DELETE FROM ondue_receipts".into(),
        };
        // The last key fills the list, so that the server prepares only one statement.
        let keys = (0..SWEPT_AT_ONCE).map(|index| Value::Text(rows[index.min(rows.len() - 1)].key.clone()));
        let list = ["?"; SWEPT_AT_ONCE].join(", ");
        let statement = format!("{change} WHERE task_key IN ({list}) AND {}", self.condition(first.is_old));
        self.run(&statement, &keys.collect::<Vec<_>>()).await.map(|changed| changed.count as usize)
    }
}
