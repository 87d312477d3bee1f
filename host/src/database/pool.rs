//! A database that a manifest grants, and its pool of connections.
//!
//! A task gets its connections before its guest starts. So nothing waits inside a pool: a task that gets none stays in its
//! run queue, and an executor whose pool is stuck is not claimed for.

use std::sync::{Arc, Mutex};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use super::connection::{Begin, PATIENCE, State};
use super::error::within;
use super::receipts::Receipts;
use super::{Address, Connection, Error};
use crate::task::report::Waiting;
use crate::task::text::printable;

/// A pool that has given nothing for this long is not merely busy.
const STUCK_AFTER: Duration = Duration::from_millis(100);
/// Between tries to connect, after one has failed.
const RECONNECT_AFTER: Duration = Duration::from_millis(500);
/// A burst of tasks opens connections this many at a time, since its first ones may be all that it needs.
const MOST_CONNECTING: usize = 4;
/// Connections that have been idle this long are closed, but for one, which spares a lone task the wait for a new one.
const CLOSE_IDLE_AFTER: Duration = Duration::from_secs(60);
/// After its timeout, an attempt may still wait for Redis to let it commit.
const IDLE_PAST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Database {
    pub name: String,
    pub address: Address,
    pub read_only: bool,
    pub size: usize,
    pub(super) begin: Begin,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    /// The one that was used last is at the end.
    idle: Vec<(Link, Instant)>,
    /// Those that are idle or taken.
    open: usize,
    connecting: usize,
    /// When the last try to connect failed, and why, until one succeeds.
    failure: Option<(Instant, Error)>,
    /// Since when a task has wanted a connection, and none has become free.
    wanted_since: Option<Instant>,
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} open", self.open)
    }
}

/// A connection that has passed the checks.
pub(super) struct Link {
    pub connection: Connection,
    /// `None` for a database that is read-only, and in a trial.
    pub receipts: Option<Receipts>,
    /// The thread whose runtime watches its socket. Any other pays for a wake-up between threads at each reply.
    home: ThreadId,
}

impl Database {
    /// `timeout` is that of an attempt.
    pub fn new(name: String, address: Address, read_only: bool, size: usize, timeout: Duration) -> Arc<Self> {
        let begin = Begin { read_only, idle_limit: timeout + IDLE_PAST_TIMEOUT };
        Arc::new(Self { name, address, read_only, size, begin, pool: Mutex::default() })
    }

    /// A connection outside the pool. It is an error if a task could not commit on it, or its receipt not be swept.
    pub async fn connect(&self) -> Result<Connection, Error> {
        let Link { mut connection, receipts, .. } = self.link(true).await?;
        if receipts.is_some() {
            within(PATIENCE, Receipts::try_sweeping(&mut connection)).await?;
        }
        Ok(connection)
    }

    pub(super) async fn link(&self, must_commit: bool) -> Result<Link, Error> {
        let mut connection = Connection::open(&self.address).await?;
        let receipts = match must_commit && !self.read_only {
            true => Some(within(PATIENCE, Receipts::find_table(&mut connection)).await?),
            false => None,
        };
        Ok(Link { connection, receipts, home: std::thread::current().id() })
    }

    /// If none is idle, this starts to open one where the pool has room.
    pub(super) fn try_take(self: &Arc<Self>) -> Option<Link> {
        let (mut pool, here) = (self.pool.lock().unwrap(), std::thread::current().id());
        let nearest = pool.idle.iter().rposition(|(link, _)| link.home == here).or(pool.idle.len().checked_sub(1));
        if let Some(index) = nearest {
            return Some(pool.idle.remove(index).0);
        }
        pool.wanted_since.get_or_insert_with(Instant::now);
        self.grow(&mut pool, true);
        None
    }

    /// Takes back what [`try_take`](Self::try_take) gave. The idle connections seldom outlive one that was lost.
    pub(super) fn give_back(&self, link: Option<Link>, was_lost: bool) {
        let mut pool = self.pool.lock().unwrap();
        pool.wanted_since = None;
        if was_lost {
            pool.open -= 1 + std::mem::take(&mut pool.idle).len();
        } else if let Some(link) = link.filter(|link| link.connection.state() == State::Idle) {
            pool.idle.push((link, Instant::now()));
        } else {
            pool.open -= 1;
        }
    }

    /// Why tasks should not be claimed now. While the server is down, asking is what makes the pool try it again.
    pub fn shortage(self: &Arc<Self>) -> Option<Waiting> {
        let mut pool = self.pool.lock().unwrap();
        pool.wanted_since.filter(|since| since.elapsed() >= STUCK_AFTER)?;
        if pool.open > 0 {
            return Some(Waiting::Pool);
        } else if pool.connecting == 0 {
            self.grow(&mut pool, false);
        }
        Some(Waiting::Database)
    }

    pub fn is_full(&self) -> bool {
        let pool = self.pool.lock().unwrap();
        pool.idle.is_empty() && pool.open >= self.size
    }

    pub fn close_idle(&self) {
        let mut pool = self.pool.lock().unwrap();
        let old = pool.idle.iter().take_while(|(_, since)| since.elapsed() >= CLOSE_IDLE_AFTER).count();
        let closed = old.min(pool.open.saturating_sub(1));
        pool.idle.drain(..closed);
        pool.open -= closed;
    }

    /// Without `keep` it only finds out whether the server is back, since the caller's thread runs no guests.
    fn grow(self: &Arc<Self>, pool: &mut Pool, keep: bool) {
        let may_try = match &pool.failure {
            Some((at, _)) => pool.connecting == 0 && at.elapsed() >= RECONNECT_AFTER,
            None => pool.connecting < MOST_CONNECTING,
        };
        if may_try && pool.open + pool.connecting < self.size {
            pool.connecting += 1;
            let this = self.clone();
            tokio::spawn(async move { this.note_connected(this.link(true).await, keep) });
        }
    }

    fn note_connected(&self, link: Result<Link, Error>, keep: bool) {
        let (mut pool, database, server) = (self.pool.lock().unwrap(), &self.name, self.address.to_string());
        pool.connecting -= 1;
        match link {
            Ok(link) => {
                // A server at its limit of connections takes one now and then.
                if pool.failure.take().is_some() && pool.open == 0 {
                    tracing::info!(database, server, "the database can be used again");
                }
                pool.wanted_since = None;
                if keep {
                    pool.open += 1;
                    pool.idle.push((link, Instant::now()));
                }
            }
            Err(error) => {
                if pool.failure.as_ref().is_none_or(|(_, last)| *last != error) {
                    let cause = error.to_string();
                    tracing::error!(database, server, "cannot connect, so tasks wait: {}", printable(&cause));
                }
                pool.failure = Some((Instant::now(), error));
            }
        }
    }
}
