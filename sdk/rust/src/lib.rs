//! Write an ondue executor as one typed function.
//!
//! ```
//! use ondue_sdk::{Result, Task};
//!
//! #[derive(serde::Deserialize)]
//! struct Reminder {
//!     user: u64,
//! }
//!
//! #[ondue_sdk::executor]
//! fn remind(task: Task<Reminder>) -> Result<()> {
//!     log::info!("reminding {}", task.param.user);
//!     Ok(())
//! }
//! # fn main() {}
//! ```
//!
//! `Ok` is done, and its value the task's result. `?` on any error is a retry; [`Error`] makes the other outcomes.
//! [`state`], [`follow_ups`], [`streams`] and [`sql`] take effect together when the attempt is done, and not otherwise.

pub mod config;
mod error;
pub mod follow_ups;
pub mod http;
#[cfg(target_family = "wasm")]
mod libc;
mod run;
pub mod sql;
pub mod state;
pub mod streams;
mod task;
#[cfg(not(target_family = "wasm"))]
pub mod testing;

pub use error::{Error, Refused, Result};
pub use ondue_sdk_macros::executor;
pub use task::Task;

#[cfg(target_family = "wasm")]
use __private::bindings::ondue::executor as host;
#[cfg(not(target_family = "wasm"))]
use testing::host;

#[doc(hidden)]
pub mod __private {
    pub use crate::run::{check, run};
    pub use bindings::export;
    pub use bindings::exports::ondue::executor::handler::{Guest, Outcome};

    pub mod bindings {
        wit_bindgen::generate!({
            path: "wit",
            world: "executor",
            pub_export_macro: true,
            additional_derives: [PartialEq],
        });
    }
}

/// Rounds up, so that nothing is early.
fn millis(duration: std::time::Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}
