//! One connection to the server that holds a slot, found and made again whenever it fails.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisResult};

use super::address::Address;
use super::durability::{CONFIRM_WITHIN, Confirmations, Durability};
use super::endpoint::{Endpoint, with_timeout};
use super::error::{Error, Result, is_outage, needs_new_connection};
use super::sentinel::{Risk, is_replacement};
use crate::task::Key;

/// The pause between tries doubles from the first to the longest, which bounds how late a server's return is noticed.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Link {
    pub address: Address,
    slot: u16,
    timeout: Duration,
    risk: Risk,
    open: Mutex<Option<Open>>,
    /// Held while connecting, so that callers share one new connection.
    connecting: tokio::sync::Mutex<()>,
    server: Mutex<String>,
    down: AtomicBool,
    /// Counts the connections that this link and those made from it have given up. Each time, they all find their
    /// server again: one that is idle through a failover would go on with the old primary, which may still answer.
    failures: Arc<AtomicU64>,
}

#[derive(Clone)]
pub(super) struct Open {
    pub connection: MultiplexedConnection,
    pub server: Endpoint,
    pub confirmations: Arc<Confirmations>,
    /// Tells this connection from every other, of any client.
    pub id: Key,
    failures_before: u64,
}

impl Link {
    pub fn new(address: Address, slot: u16, timeout: Duration) -> Self {
        Self {
            server: Mutex::new(address.describe()),
            address,
            slot,
            timeout,
            risk: Risk::AfterAWhile,
            open: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
            down: AtomicBool::default(),
            failures: Arc::default(),
        }
    }

    pub fn another(&self) -> Self {
        Self { risk: self.risk, ..self.for_slot(self.slot) }
    }

    /// Another link, for calls that wait until their change is confirmed.
    pub fn for_confirming(&self, durability: Durability) -> Self {
        let risk = if durability == Durability::Replica { Risk::None } else { Risk::AfterAWhile };
        Self { timeout: self.timeout + CONFIRM_WITHIN, risk, ..self.another() }
    }

    pub fn for_slot(&self, slot: u16) -> Self {
        Self { failures: self.failures.clone(), ..Self::new(self.address.clone(), slot, self.timeout) }
    }

    pub fn server(&self) -> String {
        self.server.lock().unwrap().clone()
    }

    pub fn config(&self) -> AsyncConnectionConfig {
        with_timeout(self.timeout)
    }

    /// Tries once, unless Sentinel is in the middle of a failover.
    pub async fn open(&self) -> Result<()> {
        loop {
            match self.connect().await {
                Err(error) if is_replacement(&error) => {
                    tokio::time::sleep(FIRST_PAUSE).await;
                }
                opened => return opened.map(drop).map_err(|error| Error::from_redis(&error, self.server())),
            }
        }
    }

    pub fn current(&self) -> Option<Open> {
        self.open.lock().unwrap().clone().filter(|open| open.failures_before == self.failures.load(Ordering::Relaxed))
    }

    async fn connect(&self) -> RedisResult<Open> {
        if let Some(open) = self.current() {
            return Ok(open);
        }
        // The timeout covers the wait for the lock, so that callers do not fail one after another.
        let connecting = async {
            let _alone = self.connecting.lock().await;
            if let Some(open) = self.current() {
                return Ok(open);
            }
            let failures_before = self.failures.load(Ordering::Relaxed);
            let blame = |server: &Endpoint| *self.server.lock().unwrap() = server.to_string();
            let (connection, server) = self.address.connect(self.slot, self.risk, &self.config(), blame).await?;
            let open = Open { connection, server, confirmations: Arc::default(), id: Key::random(), failures_before };
            *self.open.lock().unwrap() = Some(open.clone());
            Ok(open)
        };
        tokio::time::timeout(self.timeout, connecting)
            .await
            .map_err(|_| std::io::Error::from(std::io::ErrorKind::TimedOut))?
    }

    /// Sends until there is an answer or `patience` runs out. A command that timed out may have run, so whatever
    /// is sent must be safe to send again.
    pub async fn run<T, F>(&self, patience: Option<Duration>, send: impl Fn(Open) -> F) -> Result<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let began = Instant::now();
        let mut pause = FIRST_PAUSE;
        loop {
            let error = match self.try_once(&send).await {
                Ok(answer) => {
                    if self.down.swap(false, Ordering::Relaxed) {
                        tracing::info!("Redis at {} is back", self.server());
                    }
                    return Ok(answer);
                }
                Err(error) => error,
            };
            let failure = Error::from_redis(&error, self.server());
            if !is_outage(&error) || patience.is_some_and(|patience| began.elapsed() >= patience) {
                return Err(failure);
            }
            // One failure is often only an idle connection that the server had closed.
            if pause > FIRST_PAUSE && !self.down.swap(true, Ordering::Relaxed) {
                tracing::warn!("{failure}; trying again");
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn try_once<T, F>(&self, send: &impl Fn(Open) -> F) -> RedisResult<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let open = self.connect().await?;
        // The Sentinels answer while the server does.
        self.address.sentinels.iter().for_each(|sentinels| sentinels.keep_asking());
        let answer = send(open.clone()).await.map_err(first_error).inspect_err(|error| self.note(&open, error))?;
        self.vouch_for(&open).await.map(|()| answer)
    }

    /// Gives the connection up if Sentinel has replaced its server, or is about to.
    pub async fn vouch_for(&self, open: &Open) -> RedisResult<()> {
        let Some(sentinels) = &self.address.sentinels else { return Ok(()) };
        sentinels.vouch_for(&open.server, self.risk).await.inspect_err(|error| self.note(open, error))
    }

    fn note(&self, failed: &Open, error: &redis::RedisError) {
        // A late failure must not close a newer connection.
        if needs_new_connection(error) && self.open.lock().unwrap().take_if(|open| open.id == failed.id).is_some() {
            self.failures.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// A pipeline reports all its errors as one, which has no code.
fn first_error(error: redis::RedisError) -> redis::RedisError {
    match error.clone().into_server_errors().as_deref() {
        Some([(_, first), ..]) => first.clone().into(),
        _ => error,
    }
}
