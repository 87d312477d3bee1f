//! The daemon's log: its filter and format. It never holds the daemon up, and never grows with repeats.

mod repeats;
mod writer;

use std::io::IsTerminal;

use anyhow::Context;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

use super::settings::{DaemonSettings, LogFormat};

pub fn start(settings: &DaemonSettings) -> anyhow::Result<()> {
    let filter = filter(settings.log_level.as_deref().unwrap_or("info"))?;
    // Whoever asks for `debug` wants a line for each task.
    let summaries = (filter.max_level_hint() < Some(LevelFilter::DEBUG)).then(repeats::start).transpose()?;
    let lines = tracing_subscriber::fmt::layer().with_writer(writer::start()?).log_internal_errors(false);
    let lines = match settings.log_format {
        Some(LogFormat::Json) => lines.json().flatten_event(true).boxed(),
        _ => lines.with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).boxed(),
    };
    tracing_subscriber::registry().with(summaries).with(lines).with(filter).init();
    // The usual hook writes to standard error itself, and so could block.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(backtrace = %std::backtrace::Backtrace::capture(), "{panic}");
        writer::flush();
    }));
    Ok(())
}

/// Waits a moment for the rest of the log to be written, if there is one. Returns false if nobody is reading it.
pub fn finish() -> bool {
    repeats::summarize();
    writer::flush()
}

fn filter(level: &str) -> anyhow::Result<EnvFilter> {
    // A bare level is for ondue and its guests, not for the compiler and every other library.
    let directives = level.split(',').map(|part| match part.trim().parse::<LevelFilter>() {
        Ok(level) => Ok(format!("{},ondue={level},guest={level}", level.min(LevelFilter::WARN))),
        Err(_) if part.contains('=') => Ok(part.to_owned()),
        // The filter would take it for a module's name, and log nothing.
        Err(_) => Err(anyhow::anyhow!("{part:?} is not a log level: use error, warn, info, debug or trace")),
    });
    let directives = directives.collect::<anyhow::Result<Vec<_>>>()?.join(",");
    EnvFilter::try_new(directives).with_context(|| format!("bad log level {level:?}"))
}
