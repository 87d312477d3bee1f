//! The config keys and secrets that a component says it reads, so that a manifest with any other is refused.

use anyhow::ensure;
use wasmparser::{Parser, Payload};

/// A custom section with a line `config <name>` or `secret <name>` for each. The Rust SDK's `#[executor]` writes it.
/// Lines of other kinds are ignored, so that a later SDK can add some.
const SECTION: &str = "ondue:reads";

pub struct Reads(String);

impl Reads {
    /// `None` for a component that declares nothing, and so may read anything.
    pub fn of(component: &[u8]) -> Option<Self> {
        // This goes through the nested modules too, which is where a compiler puts the section.
        Parser::new(0).parse_all(component).map_while(Result::ok).find_map(|payload| match payload {
            Payload::CustomSection(section) if section.name() == SECTION => {
                Some(Self(String::from_utf8_lossy(section.data()).into_owned()))
            }
            _ => None,
        })
    }

    /// A secret that a config value names counts as read: `webhook`'s headers choose their secrets in that way.
    pub fn check<'a>(&self, config: &toml::Table, secrets: impl Iterator<Item = &'a String>) -> anyhow::Result<()> {
        self.check_table("config", "config ", config.keys())?;
        self.check_table("secrets", "secret ", secrets.filter(|name| !config.values().any(|value| names(value, name))))
    }

    fn check_table<'a>(&self, table: &str, prefix: &str, keys: impl Iterator<Item = &'a String>) -> anyhow::Result<()> {
        let known: Vec<&str> = self.0.lines().filter_map(|line| line.strip_prefix(prefix)).collect();
        let unknown: Vec<_> = keys.filter(|key| !known.contains(&key.as_str())).map(|key| format!("{key:?}")).collect();
        ensure!(
            unknown.is_empty(),
            "the plugin does not read {} under [{table}]: correct or remove that (it reads: {})",
            unknown.join(", "),
            if known.is_empty() {
                "nothing".into()
            } else {
                crate::task::text::printable(&known.join(", ")).into_owned()
            },
        );
        Ok(())
    }
}

fn names(value: &toml::Value, secret: &str) -> bool {
    match value {
        toml::Value::String(text) => text == secret,
        toml::Value::Array(values) => values.iter().any(|value| names(value, secret)),
        toml::Value::Table(table) => table.values().any(|value| names(value, secret)),
        _ => false,
    }
}
