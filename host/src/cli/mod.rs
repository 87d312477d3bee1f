//! The `ondue` command: a thin face over the client and the daemon.

mod add;
mod add_file;
mod author;
mod change;
mod cron;
mod db;
mod dev;
mod doctor;
mod filter;
mod inspect;
mod logging;
mod overview;
mod print;
mod run;
mod settings;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::task::text::printable;

/// How a command ended, as its exit status. 2 is bad usage, as clap has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Exit {
    Success = 0,
    Failure = 1,
    Exists = 3,
    UnknownId = 4,
    AlreadyRunning = 5,
    AlreadyFinished = 6,
    TaskFailed = 7,
}

type Outcome = anyhow::Result<Exit>;

const AFTER_HELP: &str = "\
Examples:
  ondue dev                                     a daemon, Redis and the dashboard on this machine
  ondue add echo '{\"hello\": 1}' --in 10s        schedule a task
  ondue show order:123:cancel                   what happened to it

Exit status: 0 done, 1 error, 2 bad usage, 3 the id exists, 4 unknown id, 5 already running,
6 already finished, 7 the awaited task did not end as done";

/// Delayed tasks in Redis, run by sandboxed WebAssembly components
#[derive(Parser)]
#[command(name = "ondue", version, after_help = AFTER_HELP, max_term_width = 110)]
enum Command {
    /// Run the daemon
    #[command(
        after_help = "Examples:\n  ondue run --plugins plugins --queue orders --queue mail\n  ONDUE_TOKEN=... ondue run --listen 0.0.0.0:7474"
    )]
    Run(run::Run),
    /// Run the daemon on a laptop, with its own Redis if need be, and the dashboard
    Dev(run::Run),
    /// Schedule a task, or a file of them, and print the id
    #[command(after_help = add::EXAMPLES)]
    Add(add::Add),
    /// Show a task and its failed attempts
    #[command(after_help = "Example:\n  ondue show order:123:cancel --json")]
    Show(inspect::Show),
    /// List tasks: running, dead, scheduled, incoming, then the history
    #[command(after_help = "Examples:\n  ondue list --state dead --since 1h\n  ondue list --match order:123 --json")]
    List(inspect::List),
    /// Count tasks by state and executor, and say why due ones wait
    Stats(overview::Overview),
    /// Show each live daemon's plugins, digests and load errors
    Plugins(overview::Overview),
    /// Cancel a scheduled task, or stop a running one
    #[command(after_help = "Example:\n  ondue cancel order:123:cancel")]
    Cancel(change::Cancel),
    /// Give a scheduled task another due time
    #[command(
        after_help = "Examples:\n  ondue move promo:7:start --at '2027-03-01 09:00' --tz Asia/Shanghai\n  ondue move order:123:cancel --in 15m"
    )]
    Move(change::Move),
    /// Run tasks again, now, with their attempts reset
    #[command(after_help = change::RETRY_EXAMPLES)]
    Retry(change::Bulk),
    /// Remove tasks that are not running, which frees their ids
    #[command(
        after_help = "Examples:\n  ondue delete order:123:cancel\n  ondue delete --state dead --until '7 days' --dry-run"
    )]
    Delete(change::Bulk),
    /// Hold an executor, or the intake, on every daemon
    #[command(after_help = "Examples:\n  ondue pause webhook\n  ondue pause --intake")]
    Pause(change::Pause),
    /// Release what `pause` holds
    Resume(change::Pause),
    /// Print the pending tasks that came from the sorted set as their original members and scores
    #[command(after_help = "Example:\n  ondue export --queue PROMOTION --resp | redis-cli --pipe")]
    Export(inspect::Export),
    /// Recurring tasks
    #[command(subcommand)]
    Cron(cron::Command),
    /// Tables for SQL from plugins, and for the outbox
    #[command(subcommand)]
    Db(db::Command),
    /// Write a small plugin project, with a test
    #[command(after_help = "Examples:\n  ondue new reminder --lang python\n  ondue new --example webhook")]
    New(author::new::New),
    /// Build a plugin project into the plugin directory
    #[command(after_help = "Example:\n  ondue build reminder --watch")]
    Build(author::build::Build),
    /// Run one task here, and print its outcome, logs and the effects that it would have
    #[command(
        after_help = "Examples:\n  ondue try reminder '{\"name\": \"world\"}'\n  ondue try --task order:123:cancel"
    )]
    Try(author::trial::Try),
    /// Say whether a plugin would load, and what it imports and is granted
    Check(author::check::Check),
    /// Check Redis, the queues, the plugins and the databases, and say what to fix
    Doctor(doctor::Doctor),
    /// Print a script of completions for a shell
    #[command(after_help = "Example:\n  source <(ondue completions bash)")]
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let outcome = dispatch(Command::parse());
    // A daemon must exit even if nobody reads its log.
    let can_print = logging::finish();
    let exit = outcome.unwrap_or_else(|error| {
        if print::is_closed_pipe(&error) {
            return Exit::Success;
        } else if can_print {
            print::note(format_args!("error: {}", printable(&format!("{error:#}"))));
        }
        Exit::Failure
    });
    ExitCode::from(exit as u8)
}

fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Run(run) => run::run(run),
        Command::Dev(run) => dev::run(run),
        Command::Add(add) => block_on(add.run()),
        Command::Show(show) => block_on(show.run()),
        Command::List(list) => block_on(list.run()),
        Command::Stats(overview) => block_on(overview.stats()),
        Command::Plugins(overview) => block_on(overview.plugins()),
        Command::Cancel(cancel) => block_on(cancel.run()),
        Command::Move(change) => block_on(change.run()),
        Command::Retry(bulk) => block_on(bulk.run(crate::BulkChange::Retry)),
        Command::Delete(bulk) => block_on(bulk.run(crate::BulkChange::Delete)),
        Command::Pause(pause) => block_on(pause.run(true)),
        Command::Resume(pause) => block_on(pause.run(false)),
        Command::Export(export) => block_on(export.run()),
        Command::Cron(cron) => block_on(cron.run()),
        Command::Db(db) => db.run(),
        Command::New(new) => new.run(),
        Command::Build(build) => build.run(),
        Command::Try(trial) => block_on(trial.run()),
        Command::Check(check) => check.run(),
        Command::Doctor(doctor) => block_on(doctor.run()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "ondue", &mut script);
            print::bytes(&script).map(|()| Exit::Success)
        }
    }
}

fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A name look-up or a read of standard input may still be blocked.
    runtime.shutdown_background();
    outcome
}
