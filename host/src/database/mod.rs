//! The only user of PostgreSQL and MySQL: connections, pools, an attempt's transactions, and their receipts.

mod address;
pub mod audit;
mod connection;
mod error;
mod mysql;
pub mod outbox;
mod pool;
mod postgres;
pub mod receipts;
mod statement;
mod transaction;
mod value;

pub use address::{Address, Dialect};
pub use connection::Connection;
pub use error::{Error, Kind};
pub use pool::Database;
pub use transaction::{Transaction, Transactions};
pub use value::{Rows, Value};
