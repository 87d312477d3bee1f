//! `plugins/<executor>.toml`.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error};

use super::databases::{self, Grant};
use super::secrets::Source;
use crate::sandbox::origins::Origin;
use crate::task::check_name;
use crate::task::limits::Rate;
use crate::text_file::{Parsed, parse_toml, read_toml_text};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    /// As it was written, or empty if that is only white space.
    #[serde(skip)]
    pub text: String,
    #[serde(deserialize_with = "file_name")]
    component: Option<String>,
    #[serde(deserialize_with = "positive_duration")]
    pub timeout: Duration,
    pub memory: Parsed<ByteSize>,
    pub attempts: NonZero<u32>,
    pub backoff: Parsed<Duration>,
    pub max_backoff: Option<Parsed<Duration>>,
    pub delivery: Delivery,
    pub reuse: NonZero<u32>,
    pub concurrency: Option<NonZero<u32>>,
    pub rate: Option<Parsed<Rate>>,
    pub group_concurrency: NonZero<u32>,
    pub group_rate: Option<Parsed<Rate>>,
    pub allow_http: Vec<Parsed<Origin>>,
    #[serde(deserialize_with = "names")]
    pub allow_schedule: Vec<String>,
    #[serde(deserialize_with = "names")]
    pub allow_publish: Vec<String>,
    pub stream_max_len: Option<NonZero<u32>>,
    #[serde(deserialize_with = "keep_done")]
    pub keep_done: Option<Duration>,
    pub config: toml::Table,
    pub secrets: BTreeMap<String, Source>,
    pub databases: BTreeMap<String, Grant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Delivery {
    AtLeastOnce,
    AtMostOnce,
}

/// A line that is appended to a manifest lands in its last table. These keys can only have been meant for the top,
/// and the next may be a guest's own.
const NEVER_CONFIG: [&str; 8] = [
    "delivery",
    "allow_http",
    "allow_schedule",
    "allow_publish",
    "stream_max_len",
    "max_backoff",
    "group_concurrency",
    "group_rate",
];
const PERHAPS_CONFIG: [&str; 9] =
    ["keep_done", "component", "timeout", "memory", "attempts", "backoff", "reuse", "concurrency", "rate"];

pub const DEFAULT_MAX_BACKOFF: Duration = Duration::from_secs(3600);

impl Default for Manifest {
    fn default() -> Self {
        Self {
            text: String::new(),
            component: None,
            timeout: Duration::from_secs(30),
            memory: Parsed(ByteSize::mib(128)),
            // From 1 s apart up to an hour, these last about a day.
            attempts: NonZero::new(36).unwrap(),
            backoff: Parsed(Duration::from_secs(1)),
            max_backoff: None,
            delivery: Delivery::AtLeastOnce,
            reuse: NonZero::<u32>::MIN,
            concurrency: None,
            rate: None,
            group_concurrency: NonZero::<u32>::MIN,
            group_rate: None,
            allow_http: Vec::new(),
            allow_schedule: Vec::new(),
            allow_publish: Vec::new(),
            stream_max_len: None,
            keep_done: None,
            config: toml::Table::new(),
            secrets: BTreeMap::new(),
            databases: BTreeMap::new(),
        }
    }
}

impl Manifest {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(path, &read_toml_text(path)?)
    }

    /// `path` is for errors.
    pub fn parse(path: &Path, text: &str) -> anyhow::Result<Self> {
        let mut manifest: Self = parse_toml(path, text)?;
        if !text.trim().is_empty() {
            manifest.text = text.to_owned();
        }
        databases::check(&manifest.databases).with_context(|| path.display().to_string())?;
        match manifest.config.keys().find(|key| NEVER_CONFIG.contains(&key.as_str())) {
            Some(key) => {
                anyhow::bail!("{}: {key} is under [config], where it does nothing: move it above", path.display())
            }
            None => Ok(manifest),
        }
    }

    pub fn doubts(&self) -> Vec<String> {
        let doubtful = self.config.keys().filter(|key| PERHAPS_CONFIG.contains(&key.as_str()));
        doubtful
            .map(|key| format!("{key} is under [config], so only the guest reads it: if it is a limit, move it above"))
            .collect()
    }

    /// Where its secrets and its databases' URLs come from.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.secrets.values().chain(self.databases.values().map(|grant| &grant.url))
    }

    pub fn component_path(&self, dir: &Path, executor: &str) -> PathBuf {
        dir.join(self.component.clone().unwrap_or_else(|| format!("{executor}.wasm")))
    }
}

fn file_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(deserializer)?;
    let bare = name.strip_prefix("./").unwrap_or(&name);
    if Path::new(bare).file_name().is_none_or(|file| file != bare) {
        return Err(D::Error::custom(format!(
            "{name:?} must be the name of a file in the plugin directory, not a path"
        )));
    }
    Ok(Some(bare.to_owned()))
}

fn positive_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let Parsed(duration) = Parsed::<Duration>::deserialize(deserializer)?;
    if duration.is_zero() { Err(D::Error::custom("it must be more than zero")) } else { Ok(duration) }
}

fn keep_done<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    positive_duration(deserializer).map(Some)
}

fn names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(deserializer)?;
    names.iter().try_for_each(|name| check_name("entry", name)).map_err(D::Error::custom)?;
    Ok(names)
}
