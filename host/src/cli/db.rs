//! `ondue db`: what ondue needs in a database.

use super::{Exit, Outcome, print};
use crate::database::{Dialect, outbox, receipts};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the statements that create ondue's tables, for your migration tool
    #[command(
        after_help = "Examples:\n  ondue db schema postgres | psql shop\n  ondue db schema mysql > V7__ondue.sql"
    )]
    Schema { dialect: Dialect },
}

impl Command {
    pub fn run(self) -> Outcome {
        let Self::Schema { dialect } = self;
        print::bytes([receipts::schema(dialect), outbox::schema(dialect)].join("\n").as_bytes())?;
        Ok(Exit::Success)
    }
}
