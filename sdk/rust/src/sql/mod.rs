//! SQL on the manifest's `[databases]`. An attempt's statements are one transaction, which commits only if the attempt
//! is done, and only once.
//!
//! ```no_run
//! use ondue_sdk::sql;
//!
//! #[derive(serde::Deserialize)]
//! struct Order {
//!     id: i64,
//!     total: String,
//! }
//!
//! # fn main() -> ondue_sdk::Result<()> {
//! let unpaid: Vec<Order> = sql::query("SELECT id, total FROM orders WHERE status = $1").bind("unpaid").fetch_all()?;
//! let count: u64 = sql::query("SELECT count(*) FROM orders").fetch_one()?;
//! let deleted = sql::query("DELETE FROM carts WHERE customer = $1").bind(7).execute()?.count;
//! # Ok(()) }
//! ```
//!
//! A row is read into a struct or a map by its columns' names, and into a tuple by their order. A row of one column can
//! also be read as that column's value.

mod bind;
mod column;
mod error;
mod json;
mod row;
#[cfg(test)]
mod tests;

use std::cell::Cell;

pub use bind::Bind;
pub use error::Error;
pub use json::Json;
use serde::de::DeserializeOwned;

pub use crate::__private::bindings::ondue::executor::sql::{Database, Dialect, Rows, Value};
use crate::host::sql as host;

/// All that the manifest has. Unlike a statement, this also works in a manifest's `check`.
pub fn databases() -> Vec<Database> {
    host::databases()
}

/// The manifest's only database. It is an error if there is none, or more than one.
pub fn database() -> Result<Database, Error> {
    let why = match <[Database; 1]>::try_from(databases()) {
        Ok([only]) => return Ok(only),
        Err(none) if none.is_empty() => "the manifest has no database: add [databases.NAME] with a url".to_owned(),
        Err(several) => {
            let names: Vec<_> = several.iter().map(|database| database.name.as_str()).collect();
            format!("the manifest has several databases ({}): name one with `on` or `savepoint_on`", names.join(", "))
        }
    };
    Err(Error::new(error::UNKNOWN_DATABASE, why))
}

/// One statement, whose parameters are `$1`, `$2`... on PostgreSQL and `?` on MySQL.
pub fn query(statement: impl Into<String>) -> Query {
    Query { statement: statement.into(), database: None, parameters: Vec::new() }
}

/// A statement that has not run yet.
#[derive(Debug, Clone)]
#[must_use = "call `execute` or one of the `fetch` methods"]
pub struct Query {
    statement: String,
    database: Option<String>,
    parameters: Vec<Result<Value, Error>>,
}

impl Query {
    /// Gives the next parameter its value. A value that cannot be bound is an error once the statement is run.
    pub fn bind(mut self, value: impl Bind) -> Self {
        self.parameters.push(value.to_value());
        self
    }

    /// Names the database, for a manifest that has several.
    pub fn on(self, database: impl Into<String>) -> Self {
        Self { database: Some(database.into()), ..self }
    }

    /// Runs the statement, and gives its row count and any rows as they came.
    pub fn execute(self) -> Result<Rows, Error> {
        let parameters = self.parameters.into_iter().collect::<Result<Vec<_>, _>>()?;
        let name = self.database.map_or_else(|| database().map(|only| only.name), Ok)?;
        host::execute(&name, &self.statement, &parameters).map_err(Error::from_host)
    }

    pub fn fetch_all<T: DeserializeOwned>(self) -> Result<Vec<T>, Error> {
        let Rows { columns, rows, .. } = self.execute()?;
        rows.iter().map(|values| row::read(&columns, values)).collect()
    }

    /// More than one row is an error, with the SQLSTATE `21000`.
    pub fn fetch_optional<T: DeserializeOwned>(self) -> Result<Option<T>, Error> {
        let Rows { columns, rows, .. } = self.execute()?;
        if rows.len() > 1 {
            let why = format!("the statement returned {} rows, and at most one was expected", rows.len());
            return Err(Error::new(error::TOO_MANY_ROWS, why));
        }
        rows.first().map(|values| row::read(&columns, values)).transpose()
    }

    /// No row is an error, with the SQLSTATE `02000`, and so is more than one, with `21000`.
    pub fn fetch_one<T: DeserializeOwned>(self) -> Result<T, Error> {
        let none = || Error::new(error::NO_ROW, "the statement returned no row, and one was expected");
        self.fetch_optional()?.ok_or_else(none)
    }
}

/// If `work` returns an error, undoes its statements and lets the transaction go on. On PostgreSQL that is the only way
/// to go on after a statement has failed. Only SQL is undone: state, follow-ups and messages are not.
///
/// ```no_run
/// # use ondue_sdk::sql;
/// # fn main() -> ondue_sdk::Result<()> {
/// match sql::savepoint(|| sql::query("INSERT INTO coupons (code) VALUES ($1)").bind("SPRING").execute()) {
///     Err(error) if error.is_unique_violation() => log::info!("it was there already"),
///     inserted => _ = inserted?,
/// }
/// # Ok(()) }
/// ```
pub fn savepoint<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    savepoint_on(&database()?.name, work)
}

/// Like [`savepoint`], for a manifest that has several databases.
pub fn savepoint_on<T, E: From<Error>>(database: &str, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    // On MySQL a savepoint replaces any other of its name, so each depth has its own.
    thread_local!(static DEPTH: Cell<u32> = const { Cell::new(0) });
    let depth = DEPTH.get();
    let send = |verb: &str| query(format!("{verb} ondue_sdk_{depth}")).on(database).execute();

    send("SAVEPOINT")?;
    DEPTH.set(depth + 1);
    let result = work();
    DEPTH.set(depth);
    if result.is_ok() {
        send("RELEASE SAVEPOINT")?;
    } else {
        // These fail only if the whole transaction has ended, and then the error of `work` says why.
        _ = send("ROLLBACK TO SAVEPOINT").and_then(|_| send("RELEASE SAVEPOINT"));
    }
    result
}
