//! What a component declares about its manifest, so that one that it could not work with is refused before it serves.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use wasmparser::{Parser, Payload};

use super::{Context, IdleInstances, NoState, Policy, Program, Sandbox};
use crate::task::Key;
use crate::task::attempt::{Attempt, End, Outcome};
use crate::task::text::printable;

/// A custom section, which the Rust SDK's `#[executor]` writes. It has a line `config <name>` or `secret <name>` for each
/// that the component reads, and `check` if it checks their values. Other lines are ignored, so that an SDK can add some.
const SECTION: &str = "ondue:reads";
/// Other plugins wait to load meanwhile.
const CHECK_WITHIN: Duration = Duration::from_secs(2);

pub struct Declared(String);

impl Declared {
    /// `None` for a component that declares nothing, and so may read anything.
    pub fn by(component: &[u8]) -> Option<Self> {
        // This goes through the nested modules too, which is where a compiler puts the section.
        Parser::new(0).parse_all(component).map_while(Result::ok).find_map(|payload| match payload {
            Payload::CustomSection(section) if section.name() == SECTION => {
                Some(Self(String::from_utf8_lossy(section.data()).into_owned()))
            }
            _ => None,
        })
    }

    pub fn check_config_keys(&self, config: &toml::Table) -> anyhow::Result<()> {
        self.check_keys("config", "config ", config.keys())
    }

    /// A secret that a config value names as `{ secret = "NAME" }` counts as read, as in `webhook`'s headers.
    pub fn check_secret_names(&self, config: &toml::Table, secrets: &[String]) -> anyhow::Result<()> {
        self.check_keys("secrets", "secret ", secrets.iter().filter(|secret| !names(config, secret)))
    }

    fn check_keys<'a>(&self, table: &str, prefix: &str, keys: impl Iterator<Item = &'a String>) -> anyhow::Result<()> {
        let mut known: Vec<&str> = self.0.lines().filter_map(|line| line.strip_prefix(prefix)).collect();
        let unknown: Vec<_> = keys.filter(|key| !known.contains(&key.as_str())).map(|key| format!("{key:?}")).collect();
        known.extend((table == "secrets").then_some("those that [config] names as { secret = \"NAME\" }"));
        ensure!(
            unknown.is_empty(),
            "the plugin does not read {} under [{table}]: correct or remove that (it reads: {})",
            unknown.join(", "),
            if known.is_empty() { "nothing".into() } else { printable(&known.join(", ")).into_owned() },
        );
        Ok(())
    }
}

fn names(table: &toml::Table, secret: &str) -> bool {
    table.get("secret").and_then(toml::Value::as_str) == Some(secret)
        || table.values().filter_map(toml::Value::as_table).any(|inner| names(inner, secret))
}

impl Sandbox {
    /// Lets a component that asks for it check the values of its config and secrets. It is run for a task with an empty
    /// id, which no real one has, and can reach nothing. Only a retry or a failure that it returns is a refusal.
    pub fn check_values(&self, program: &Program, policy: &Arc<Policy>, executor: &Arc<str>) -> anyhow::Result<()> {
        if !program.declared.as_ref().is_some_and(|declared| declared.0.lines().any(|line| line == "check")) {
            return Ok(());
        }
        let now_ms = crate::task::time::local_ms();
        let attempt = Attempt {
            id: "".into(),
            queue: "".into(),
            executor: executor.clone(),
            key: Key::random(),
            param: "null".into(),
            group: None,
            message: None,
            traceparent: None,
            number: 1,
            first_due_ms: now_ms,
            due_ms: now_ms,
        };
        let (context, idle) = (Context::alone(Arc::new(NoState), now_ms), IdleInstances::default());
        let check =
            async { tokio::time::timeout(CHECK_WITHIN, self.run(program, policy, &idle, attempt, context)).await };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        // On a thread of its own, since the caller may be in a runtime already.
        match std::thread::scope(|scope| scope.spawn(move || runtime.block_on(check).map(|report| report.end)).join()) {
            Ok(Ok(End::Returned(Outcome::Retry { reason, .. } | Outcome::Fail(reason)))) => bail!("{reason}"),
            _ => Ok(()),
        }
    }
}
