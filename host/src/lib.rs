//! Delayed tasks in Redis: never lost, never early and hardly late.
//!
//! This is the producers' client. With `default-features = false` it is all that the crate builds; the default
//! `daemon` feature adds the `ondue` command, which runs each task in a sandboxed WebAssembly component.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use ondue::{Addition, Change, NewTask, Queue};
//!
//! # async fn shop() -> ondue::Result<()> {
//! let queue = Queue::connect("redis://127.0.0.1", "ondue").await?;
//!
//! // An order is placed: cancel it in half an hour.
//! let task = NewTask::new("order-cancel", &serde_json::json!({ "order": 123 }))?;
//! let added = queue.add(task.id("order:123:cancel").due(Duration::from_secs(1800))).await?;
//! assert_eq!(added.outcome, Addition::Created);
//!
//! // It is paid in time.
//! match queue.cancel("order:123:cancel").await? {
//!     Change::Done { .. } => println!("the order stands"),
//!     other => println!("too late: {other:?}"),
//! }
//! # Ok(()) }
//! ```

#[doc(hidden)]
pub mod queue;
#[doc(hidden)]
pub mod task;

#[cfg(feature = "daemon")]
mod api;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "daemon")]
mod clock;
#[cfg(feature = "daemon")]
mod daemon;
#[cfg(feature = "daemon")]
mod database;
#[cfg(feature = "daemon")]
mod registry;
#[cfg(feature = "daemon")]
mod sandbox;
#[cfg(feature = "daemon")]
mod text_file;
#[cfg(feature = "daemon")]
mod worker;

pub use queue::{
    Added, Addition, BulkChange, Change, Cursor, Durability, Error, Filter, KeyEncoding, Options, Page, Pause,
    Progress, Queue, Result, Scope, StoredCron,
};
pub use task::cron::{Cron, Missed, Timetable};
pub use task::member::Member;
pub use task::report::{Counts, Daemon, ExecutorStats, OutboxStats, PluginReport, Stats, Waiting};
pub use task::{Failure, Invalid, NewTask, State, Task, When};
