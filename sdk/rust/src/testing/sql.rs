//! The fake's databases. They run no SQL: the test gives the answers, and the fake follows the transaction.

use std::collections::BTreeMap;
use std::fmt;

use super::Daemon;
use crate::sql::{Bind, Database, Dialect, Error, Rows, Value};

/// A statement that the executor sent.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Statement {
    pub database: String,
    pub text: String,
    pub parameters: Vec<Value>,
}

type Answer = Result<Rows, Error>;

pub(super) struct Handler(Box<dyn FnMut(&Statement) -> Answer + Send + Sync>);

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Handler")
    }
}

/// The answer of a statement that returns these rows.
pub fn rows(columns: &[&str], rows: &[&[&dyn Bind]]) -> Rows {
    let values = |row: &&[&dyn Bind]| {
        assert_eq!(row.len(), columns.len(), "each row needs a value for each of {columns:?}");
        row.iter().map(|value| value.to_value().expect("a value that can be bound")).collect()
    };
    let columns = columns.iter().map(ToString::to_string).collect();
    Rows { columns, rows: rows.iter().map(values).collect(), ..count(rows.len() as u64) }
}

/// The answer of a statement that matches this many rows, and returns none.
pub fn count(count: u64) -> Rows {
    Rows { columns: Vec::new(), rows: Vec::new(), count, last_insert_id: None }
}

impl Daemon {
    /// Replaces the databases. At first there is one, on PostgreSQL, named `test`.
    pub fn databases(mut self, databases: &[(&str, Dialect)]) -> Self {
        let writable = |&(name, dialect): &(&str, Dialect)| Database { name: name.into(), dialect, read_only: false };
        self.databases = databases.iter().map(writable).collect();
        self
    }

    /// Adds a canned answer that has rows.
    pub fn sql_rows(mut self, columns: &[&str], values: &[&[&dyn Bind]]) -> Self {
        self.answers.push_back(Ok(rows(columns, values)));
        self
    }

    /// Adds a canned answer that has only a row count.
    pub fn sql_count(mut self, matched: u64) -> Self {
        self.answers.push_back(Ok(count(matched)));
        self
    }

    /// Adds a canned error.
    pub fn sql_error(mut self, sqlstate: &str, message: &str) -> Self {
        self.answers.push_back(Err(Error::new(sqlstate, message)));
        self
    }

    /// Answers each statement for which no canned answer is left. [`rows`] and [`count`] make answers.
    pub fn sql_handler(mut self, handler: impl FnMut(&Statement) -> Answer + Send + Sync + 'static) -> Self {
        self.handler = Some(Handler(Box::new(handler)));
        self
    }

    pub(super) fn execute(&mut self, statement: Statement) -> Answer {
        self.statements.push(statement.clone());
        let database = self.databases.iter().find(|database| database.name == statement.database).ok_or_else(|| {
            Error::new("3D000", format_args!("the test has no database named {:?}", statement.database))
        })?;
        let transaction = self.transactions.entry(database.name.clone()).or_default();
        let text = statement.text.to_ascii_lowercase();
        let words: Vec<_> = text.trim_end().trim_end_matches(';').split_whitespace().collect();
        let answer = match words[..] {
            ["rollback", .., "to", name] | ["rollback", .., "to", "savepoint", name] => transaction.roll_back_to(name),
            ["begin" | "commit" | "rollback", ..] | ["start", "transaction", ..] => {
                return Err(Error::new("25000", "the daemon begins and ends the transaction, and a plugin cannot"));
            }
            _ if transaction.aborted_by.is_some() => Err(Error::new("25P02", "the transaction is aborted")),
            ["savepoint", name] => {
                transaction.savepoints.push((name.into(), transaction.applied.len()));
                Ok(count(0))
            }
            ["release", name] | ["release", "savepoint", name] => transaction.release(name),
            _ => {
                let handled = || self.handler.as_mut().map(|Handler(handler)| handler(&statement));
                let answer = self.answers.pop_front().or_else(handled);
                let answer = answer.unwrap_or_else(|| panic!("the test has no answer left for {:?}", statement.text));
                answer.inspect(|_| transaction.applied.push(statement))
            }
        };
        if let (Err(error), Dialect::Postgres) = (&answer, database.dialect) {
            transaction.aborted_by.get_or_insert_with(|| error.clone());
        }
        answer
    }
}

/// What an attempt has done on one database.
#[derive(Debug, Default)]
pub(super) struct Transaction {
    applied: Vec<Statement>,
    /// Each has the length of `applied` when it was made.
    savepoints: Vec<(String, usize)>,
    aborted_by: Option<Error>,
}

impl Transaction {
    fn find(&self, savepoint: &str) -> Result<usize, Error> {
        let found = self.savepoints.iter().rposition(|(name, _)| name == savepoint);
        found.ok_or_else(|| Error::new("3B001", format_args!("there is no savepoint named {savepoint}")))
    }

    fn release(&mut self, savepoint: &str) -> Answer {
        self.savepoints.truncate(self.find(savepoint)?);
        Ok(count(0))
    }

    fn roll_back_to(&mut self, savepoint: &str) -> Answer {
        let at = self.find(savepoint)?;
        self.applied.truncate(self.savepoints[at].1);
        self.savepoints.truncate(at + 1);
        self.aborted_by = None;
        Ok(count(0))
    }
}

/// The statements that take effect for an attempt that is done, unless an error has aborted a transaction.
pub(super) fn commit(transactions: BTreeMap<String, Transaction>) -> crate::Result<Vec<Statement>> {
    if let Some(error) = transactions.values().find_map(|transaction| transaction.aborted_by.as_ref()) {
        return Err(crate::Error::retry(format!(
            "the executor returned Ok, but this error had aborted its transaction (use sql::savepoint): {error}"
        )));
    }
    Ok(transactions.into_values().flat_map(|transaction| transaction.applied).collect())
}
