//! `ondue check`: whether a plugin would load, and what it imports and is granted.

use bytesize::ByteSize;

use crate::cli::print::{self, Format};
use crate::cli::settings::{Directories, File};
use crate::cli::{Exit, Outcome};

#[derive(clap::Args)]
pub struct Check {
    /// An executor in the plugin directory, or the path of a .wasm file
    plugin: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    directories: Directories,
}

impl Check {
    pub fn run(self) -> Outcome {
        let file = File::find()?;
        let plugin =
            match super::load(&self.plugin, &self.directories, &file, &super::sandbox(&self.directories, &file)?) {
                Err(error) if self.format.json => {
                    return print::json(&serde_json::json!({ "loads": false, "error": format!("{error:#}") }))
                        .map(|()| Exit::Failure);
                }
                loaded => loaded.map_err(|error| error.context("it would not load"))?,
            };
        plugin.doubts.iter().for_each(|doubt| print::note(format_args!("warning: {doubt}")));
        let (report, policy, imports) = (plugin.report(), &plugin.policy, &plugin.program.imports);
        if self.format.json {
            print::json(&serde_json::json!({
                "loads": true, "executor": report.executor, "digest": report.digest, "imports": imports, "grants": report.grants,
                "timeout_ms": policy.timeout.as_millis() as u64, "memory_bytes": policy.memory, "attempts": policy.max_attempts,
            }))?;
            return Ok(Exit::Success);
        }

        print::line(format_args!("{} would load", report.executor))?;
        let limits = format!(
            "{:?}, {}, {}",
            policy.timeout,
            ByteSize(policy.memory as u64),
            print::count(policy.max_attempts.into(), "attempt")
        );
        let grants = if report.grants.is_empty() { vec!["nothing".into()] } else { report.grants };
        let is_granted = |import: &str| match import {
            _ if import.starts_with("wasi:http/outgoing-handler") => !policy.allow_http.is_empty(),
            _ if import.starts_with("ondue:executor/follow-ups") => !policy.allow_schedule.is_empty(),
            _ if import.starts_with("ondue:executor/streams") => !policy.allow_publish.is_empty(),
            _ if import.starts_with("ondue:executor/sql") => !policy.databases.is_empty(),
            _ => !import.starts_with("wasi:sockets/") && !import.starts_with("wasi:filesystem/"),
        };
        let imports = imports
            .iter()
            .map(|import| format!("{import}{}", if is_granted(import) { "" } else { "  (reaches nothing)" }));
        let sections = [
            ("digest", vec![report.digest.unwrap_or_default()]),
            ("limits", vec![limits]),
            ("granted", grants),
            ("imports", imports.collect()),
        ];
        let rows = sections.into_iter().flat_map(|(name, lines)| {
            lines
                .into_iter()
                .enumerate()
                .map(move |(index, line)| [if index == 0 { name } else { "" }.to_owned(), line])
        });
        print::table(None, rows).map(|()| Exit::Success)
    }
}
