//! One connection to either kind of server, and whether it can be used again.

use std::time::Duration;

use super::error::within;
use super::value::Collector;
use super::{Address, Dialect, Error, Kind, Rows, Value, mysql, postgres};

/// For what a server does at once unless it hangs: accepting a connection, rolling back, reading a receipt.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// Finds a server that has vanished, and keeps a firewall from forgetting an idle connection.
pub(super) const KEEPALIVE: Duration = Duration::from_secs(30);

pub struct Connection {
    driver: Driver,
    state: State,
}

enum Driver {
    Postgres(Box<postgres::Client>),
    Mysql(Box<mysql::Client>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    InTransaction,
    /// A statement has failed, and the transaction can only be rolled back, wholly or to a savepoint.
    Aborted,
    /// A call was abandoned, and its statement may still be running.
    Busy,
    Broken,
}

/// How a transaction starts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Begin {
    pub read_only: bool,
    /// The server ends a transaction that has been idle for this long, so a daemon that vanishes holds no lock for ever.
    pub idle_limit: Duration,
}

/// Calls a method that both drivers have.
macro_rules! either {
    ($driver:expr, $client:ident => $call:expr) => {
        match $driver {
            Driver::Postgres($client) => $call,
            Driver::Mysql($client) => $call,
        }
    };
}

impl Connection {
    pub async fn open(address: &Address) -> Result<Self, Error> {
        let driver = async {
            Ok(match address.dialect() {
                Dialect::Postgres => Driver::Postgres(postgres::Client::open(address).await?.into()),
                Dialect::Mysql => Driver::Mysql(mysql::Client::open(address).await?.into()),
            })
        };
        // On the heap, since it is large and would be part of every future that may connect.
        let driver = within(PATIENCE, Box::pin(driver)).await.map_err(Error::into_outage)?;
        Ok(Self { driver, state: State::Idle })
    }

    pub fn dialect(&self) -> Dialect {
        match self.driver {
            Driver::Postgres(_) => Dialect::Postgres,
            Driver::Mysql(_) => Dialect::Mysql,
        }
    }

    pub(super) fn state(&self) -> State {
        self.state
    }

    /// Runs one statement, by itself or in the transaction that is open. It has no time limit, and a connection whose
    /// call was abandoned must be dropped.
    pub async fn execute(&mut self, statement: &str, parameters: &[Value]) -> Result<Rows, Error> {
        self.run(None, statement, parameters, &mut |_| {}).await
    }

    /// `charge` is told how many bytes the result holds, each time that it grows.
    pub(super) async fn run(
        &mut self,
        begin: Option<Begin>,
        statement: &str,
        parameters: &[Value],
        charge: &mut (dyn FnMut(usize) + Send),
    ) -> Result<Rows, Error> {
        let mut result = Collector::new(charge);
        self.start_call()?;
        let ran = either!(&mut self.driver, client => client.run(begin, statement, parameters, &mut result).await);
        self.end_call(ran).map(|()| result.rows)
    }

    /// Behind a pooler, a transaction may have to queue for a server. This begins one there, and returns whether it has.
    pub(super) async fn begin_if_pooled(&mut self, begin: Begin) -> Result<bool, Error> {
        let client = match &mut self.driver {
            Driver::Postgres(client) if client.is_pooled() => client,
            _ => return Ok(false),
        };
        self.state = State::Busy;
        let begun = client.begin(begin).await.map_err(Error::into_outage);
        self.end_call(begun).map(|()| true)
    }

    /// Runs a last statement, commits, and clears the session. After an error that is not [`Kind::Unavailable`], the
    /// transaction has not committed and never will.
    pub(super) async fn commit_with(&mut self, statement: &str, parameters: &[Value]) -> Result<(), Error> {
        self.start_call()?;
        let committed = either!(&mut self.driver, client => client.commit_with(statement, parameters).await);
        self.end_call(committed)
    }

    /// Rolls back, and clears the session. A statement that is still running is stopped, which costs the connection. It
    /// is an error if the server does not answer.
    pub(super) async fn roll_back(&mut self) -> Result<(), Error> {
        let was_busy = std::mem::replace(&mut self.state, State::Broken) == State::Busy;
        if was_busy {
            return either!(&mut self.driver, client => within(PATIENCE, Box::pin(client.interrupt())).await);
        }
        either!(&mut self.driver, client => within(PATIENCE, client.roll_back()).await)?;
        self.state = State::Idle;
        Ok(())
    }

    fn start_call(&mut self) -> Result<(), Error> {
        if matches!(self.state, State::Busy | State::Broken) {
            return Err(Error::unavailable("the connection was given up after an earlier error"));
        }
        self.state = State::Busy;
        Ok(())
    }

    fn end_call(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        self.state = match result.as_ref().map_err(|error| error.kind) {
            Err(Kind::Unavailable) => State::Broken,
            Err(Kind::TooLarge) => State::Busy,
            _ => either!(&self.driver, client => client.state()),
        };
        result
    }
}
