//! An attempt's transactions, one on each of its manifest's databases.

use std::sync::Arc;
use std::time::Duration;

use super::connection::{PATIENCE, State};
use super::error::within;
use super::pool::Link;
use super::receipts::{Found, Receipt, Receipts};
use super::{Connection, Database, Error, Kind, Rows, Value, statement};
use crate::task::text::clip;

/// A commit may wait for a replica, or run deferred triggers. After this long it is in doubt.
const TIME_TO_COMMIT: Duration = Duration::from_secs(30);
/// A pooler that has given no server for this long is taken to be down.
const WAIT_FOR_POOLER: Duration = Duration::from_secs(30);

/// It begins with its first statement. Unless it has been ended, dropping it closes its connection.
pub struct Transaction {
    pub database: Arc<Database>,
    /// `None` once it has been closed, and no other could be opened.
    link: Option<Link>,
    is_from_pool: bool,
    has_begun: bool,
    /// The error that keeps it from committing.
    failure: Option<Error>,
    was_lost: bool,
    /// It has had an error that may mean that the server no longer takes writes, or receipts.
    is_suspect: bool,
}

#[derive(Default)]
pub struct Transactions {
    each: Vec<Transaction>,
    /// The outage or the deadlock for which the guest was stopped.
    pub cut_short_by: Option<Error>,
}

impl Transactions {
    /// `None` if any of the pools has no connection to give now.
    pub fn try_take(databases: &[Arc<Database>]) -> Option<Self> {
        let take = |database: &Arc<Database>| Some(Transaction::new(database, database.try_take()?, true));
        databases.iter().map(take).collect::<Option<_>>().map(|each| Self { each, cut_short_by: None })
    }

    /// For a trial: on connections of their own, which need no table of receipts and cannot commit.
    pub async fn rehearse(databases: &[Arc<Database>]) -> anyhow::Result<Self> {
        let mut transactions = Vec::new();
        for database in databases {
            let Database { name, address, .. } = &**database;
            let link = database.link(false).await;
            let link =
                link.map_err(|error| anyhow::anyhow!("cannot connect to the database {name} at {address}: {error}"))?;
            transactions.push(Transaction::new(database, link, false));
        }
        Ok(Self { each: transactions, cut_short_by: None })
    }

    pub fn is_empty(&self) -> bool {
        self.each.is_empty()
    }

    pub fn named(&mut self, name: &str) -> Result<&mut Transaction, Error> {
        self.each.iter_mut().find(|transaction| transaction.database.name == name).ok_or_else(|| {
            let name = clip(name, 200);
            Error::refusal(
                "3D000",
                format_args!("the database {name:?} is not granted: add [databases.{name}] to the manifest"),
            )
        })
    }

    /// Takes out the one on the database that is not read-only.
    pub fn take_writable(&mut self) -> Option<Transaction> {
        self.each.extract_if(.., |transaction| !transaction.database.read_only).next()
    }

    /// Whether each server still answers.
    pub async fn are_alive(&mut self) -> bool {
        for transaction in &mut self.each {
            let answer = within(PATIENCE, transaction.connection().execute("SELECT 1", &[])).await;
            if transaction.noting_loss(answer).is_err() {
                return false;
            }
        }
        true
    }

    /// Goes through them all, and returns the last error.
    pub async fn roll_back(&mut self) -> Result<(), Error> {
        let mut result = Ok(());
        for transaction in &mut self.each {
            result = transaction.roll_back().await.and(result);
        }
        result
    }
}

impl Transaction {
    fn new(database: &Arc<Database>, link: Link, is_from_pool: bool) -> Self {
        Self {
            database: database.clone(),
            link: Some(link),
            is_from_pool,
            has_begun: false,
            failure: None,
            was_lost: false,
            is_suspect: false,
        }
    }

    fn link(&mut self) -> &mut Link {
        self.link.as_mut().expect("a transaction is not used after a look-up has failed")
    }

    fn connection(&mut self) -> &mut Connection {
        &mut self.link().connection
    }

    fn noting_loss<T>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        self.was_lost |= result.as_ref().is_err_and(|error| error.kind == Kind::Unavailable);
        result
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// For a guest that is done. It may have gone on after an error that the transaction did not survive.
    pub fn check_can_commit(&self) -> Result<(), String> {
        let Some(failure) = &self.failure else { return Ok(()) };
        let remedy =
            if failure.kind == Kind::Statement { "; to go on after an error, roll back to a savepoint" } else { "" };
        Err(format!("the guest was done, but its transaction had failed: {failure}{remedy}"))
    }

    /// Takes as long as a pooler needs to find the transaction a server, which is not the guest's time.
    pub async fn wait_for_server(&mut self) -> Result<(), Error> {
        if !self.has_begun {
            let begin = self.database.begin;
            let begun = within(WAIT_FOR_POOLER, self.connection().begin_if_pooled(begin)).await;
            self.has_begun = self.noting_loss(begun)?;
        }
        Ok(())
    }

    /// Runs a guest's statement. `charge` is told how many bytes the result holds, each time that it grows.
    pub async fn execute(
        &mut self,
        statement: &str,
        parameters: &[Value],
        charge: &mut (dyn FnMut(usize) + Send),
    ) -> Result<Rows, Error> {
        statement::check(self.database.address.dialect(), statement)?;
        parameters.iter().try_for_each(Value::check)?;
        if parameters.len() > u16::MAX.into() {
            return Err(Error::refusal("54023", "a statement may have at most 65,535 parameters"));
        }
        let is_open = matches!(self.connection().state(), State::InTransaction | State::Aborted);
        if let Some(failure) = self.failure.as_ref().filter(|_| !is_open) {
            return Err(Error::refusal(
                "25000",
                format_args!("the transaction was ended by an earlier error: {failure}"),
            ));
        }
        let begin = (!std::mem::replace(&mut self.has_begun, true)).then_some(self.database.begin);
        let mut result = self.connection().run(begin, statement, parameters, charge).await;
        self.is_suspect |= result.as_ref().is_err_and(|error| error.sqlstate == "25006");
        if self.connection().state() == State::InTransaction {
            self.failure = None;
        } else {
            // Whatever the checks above may miss, no later statement runs outside the transaction.
            let ended = || Error::refusal("25000", "the statement ended the attempt's transaction");
            result = result.and_then(|_| Err(ended()));
            self.failure = self.failure.take().or(result.as_ref().err().cloned());
        }
        self.noting_loss(result)
    }

    /// Stops a statement that is still running. It is an error if the server does not answer.
    pub async fn roll_back(&mut self) -> Result<(), Error> {
        if !std::mem::take(&mut self.has_begun) || self.connection().state() == State::Broken {
            return Ok(());
        }
        let result = self.connection().roll_back().await;
        self.noting_loss(result)
    }

    /// After an error that is not [`Kind::Unavailable`], it has not committed, and must be rolled back.
    pub async fn commit(&mut self, receipt: Receipt<'_>) -> Result<(), Error> {
        let (receipts, connection) = self.receipts();
        let result = within(TIME_TO_COMMIT, receipts.commit_with(connection, receipt)).await;
        (self.has_begun, self.is_suspect) = (result.is_err(), result.is_err());
        self.noting_loss(result)
    }

    /// Once it has been rolled back: an error if its failure was the server's fault, as it is no longer fit for tasks.
    pub async fn check_server(&mut self) -> Result<(), Error> {
        if !self.is_suspect || self.connection().state() != State::Idle {
            return Ok(());
        }
        let checked = within(PATIENCE, Receipts::find_table(self.connection())).await;
        self.noting_loss(checked.map(drop).map_err(Error::into_outage))
    }

    /// Once it has been rolled back: what the task's receipts say, from this generation on. With `fence`, no attempt
    /// of that generation can commit afterwards.
    pub async fn look_up(&mut self, receipt: Receipt<'_>, fence: bool) -> Result<Found, Error> {
        if self.connection().state() != State::Idle {
            // The old connection goes first, and gets a moment to end, as the server may be at its limit.
            self.link = None;
            tokio::time::sleep(Duration::from_millis(20)).await;
            self.link = Some(self.database.link(true).await?);
        }
        let (receipts, connection) = self.receipts();
        let result = within(PATIENCE, receipts.look_up(connection, receipt, fence)).await;
        self.noting_loss(result.map_err(Error::into_outage))
    }

    fn receipts(&mut self) -> (&Receipts, &mut Connection) {
        let Link { receipts, connection, .. } = self.link();
        (receipts.as_ref().expect("a daemon's connection to a writable database has receipts"), connection)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if self.is_from_pool {
            self.database.give_back(self.link.take(), self.was_lost);
        }
    }
}
