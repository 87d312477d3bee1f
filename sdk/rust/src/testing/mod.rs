//! Running an executor in a plain `cargo test`, with no Wasm, Redis, database or network.
//!
//! ```
//! use ondue_sdk::testing::Daemon;
//! use ondue_sdk::{Result, Task, http, state};
//!
//! fn ping(task: Task<String>) -> Result<u16> {
//!     state::increment("pings", 1)?;
//!     Ok(http::send(http::Request::get(task.param).body("")?)?.status().as_u16())
//! }
//!
//! let mut daemon = Daemon::default().reply(204, "");
//! assert_eq!(daemon.run(ping, r#""https://example.com/""#), Ok(204));
//! assert_eq!(daemon.state["pings"], "1");
//! assert_eq!(daemon.requests[0].uri(), "https://example.com/");
//! ```

pub(crate) mod host;
mod sql;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

pub use sql::{Statement, count, rows};

use crate::follow_ups::FollowUp;
use crate::http::{self, Request, Response};
use crate::sql::{Database, Dialect, Rows};
use crate::{Result, Task};

/// Stands in for the daemon, and grants everything. Set its fields, call [`run`](Self::run), and read them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Daemon {
    pub id: String,
    pub queue: String,
    pub executor: String,
    pub group: Option<String>,
    pub attempt: u32,
    pub max_attempts: u32,
    pub first_due: SystemTime,
    pub deadline: SystemTime,
    pub idempotency_key: String,
    pub message: Option<String>,

    pub config: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, String>,
    /// Each request takes the next. With none left it meets a network error.
    pub replies: VecDeque<Result<Response<Vec<u8>>, http::Error>>,
    pub requests: Vec<Request<Vec<u8>>>,
    pub logs: Vec<String>,

    pub databases: Vec<Database>,
    /// Each statement takes the next, except those for savepoints. With none left, and no handler, the test panics.
    pub answers: VecDeque<Result<Rows, crate::sql::Error>>,
    /// All that were sent, whatever became of them.
    pub statements: Vec<Statement>,
    handler: Option<sql::Handler>,
    transactions: BTreeMap<String, sql::Transaction>,

    /// This and the rest change only when an attempt is done. Nothing expires here.
    pub state: BTreeMap<String, String>,
    pub scheduled: Vec<FollowUp>,
    pub cancelled: Vec<String>,
    /// Stream names with their messages' fields.
    pub published: Vec<(String, BTreeMap<String, String>)>,
    /// The statements that succeeded, and that no savepoint undid.
    pub committed: Vec<Statement>,
}

impl Default for Daemon {
    fn default() -> Self {
        let now = SystemTime::now();
        Self {
            id: "test-task".into(),
            queue: "ondue".into(),
            executor: "test".into(),
            group: None,
            attempt: 1,
            max_attempts: 36,
            first_due: now,
            deadline: now + Duration::from_secs(30),
            idempotency_key: "test-key".into(),
            message: None,
            config: BTreeMap::new(),
            secrets: BTreeMap::new(),
            replies: VecDeque::new(),
            requests: Vec::new(),
            logs: Vec::new(),
            databases: vec![Database { name: "test".into(), dialect: Dialect::Postgres, read_only: false }],
            answers: VecDeque::new(),
            statements: Vec::new(),
            handler: None,
            transactions: BTreeMap::new(),
            state: BTreeMap::new(),
            scheduled: Vec::new(),
            cancelled: Vec::new(),
            published: Vec::new(),
            committed: Vec::new(),
        }
    }
}

impl Daemon {
    pub fn config(mut self, name: &str, value: &str) -> Self {
        self.config.insert(name.into(), value.into());
        self
    }

    pub fn secret(mut self, name: &str, value: &str) -> Self {
        self.secrets.insert(name.into(), value.into());
        self
    }

    /// Adds a canned response.
    pub fn reply(mut self, status: u16, body: &str) -> Self {
        self.replies.push_back(Ok(Response::builder().status(status).body(body.into()).expect("a valid status")));
        self
    }

    /// Makes one attempt with this JSON as the `param`.
    pub fn run<P: serde::de::DeserializeOwned, R>(
        &mut self,
        executor: impl FnOnce(Task<P>) -> Result<R>,
        param: &str,
    ) -> Result<R> {
        let before = (self.state.clone(), self.scheduled.clone(), self.cancelled.clone(), self.published.clone());
        host::DAEMON.set(Some(std::mem::take(self)));
        let result = crate::run::call(executor, param);
        *self = host::DAEMON.take().expect("runs do not nest");
        let transactions = std::mem::take(&mut self.transactions);
        let result = result.and_then(|value| {
            self.committed.extend(sql::commit(transactions)?);
            Ok(value)
        });
        if result.is_err() {
            (self.state, self.scheduled, self.cancelled, self.published) = before;
        }
        result
    }
}
