//! Settings: a flag beats an `ONDUE_*` variable, which beats `ondue.toml`.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

use crate::database::Address;
use crate::queue::markers::Mode;
use crate::text_file::{Parsed, read_toml};
use crate::{Durability, KeyEncoding, Options, Queue};

pub const FILE_NAME: &str = "ondue.toml";
const DEFAULT_REDIS: &str = "redis://127.0.0.1:6379";
const DEFAULT_QUEUE: &str = "ondue";

/// Which queue, on which Redis.
#[derive(Args, Deserialize, Default, Clone)]
#[serde(default)]
#[command(next_help_heading = "Connection")]
pub struct Target {
    /// A server, any Cluster node, rediss://... or redis+sentinel://host:port,.../name [default: redis://127.0.0.1:6379]
    #[arg(long, env = "ONDUE_REDIS", hide_env_values = true, value_name = "URL")]
    #[serde(deserialize_with = "redis_url")]
    pub redis: Option<String>,
    /// The queue; `run`, `stats`, `plugins` and `doctor` take several [default: ondue]
    #[arg(long, env = "ONDUE_QUEUE", value_name = "NAME", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub queue: Vec<String>,
    /// A PEM file of the authorities to trust for Redis's TLS, in place of the system's
    #[arg(long, env = "ONDUE_REDIS_CA", value_name = "FILE", hide_short_help = true)]
    redis_ca: Option<PathBuf>,
    /// A PEM file of the certificate to show to Redis
    #[arg(long, env = "ONDUE_REDIS_CERT", value_name = "FILE", hide_short_help = true)]
    redis_cert: Option<PathBuf>,
    /// A PEM file of that certificate's key [default: the certificate's file]
    #[arg(long, env = "ONDUE_REDIS_KEY", value_name = "FILE", hide_short_help = true)]
    redis_key: Option<PathBuf>,
    /// How producers write the queue's key [default: plain]
    #[arg(long, env = "ONDUE_KEY_ENCODING", hide_short_help = true)]
    key_encoding: Option<KeyEncoding>,
    /// What must hold a change before it is acknowledged [default: primary]
    #[arg(long, env = "ONDUE_DURABILITY", hide_short_help = true)]
    durability: Option<Durability>,
    #[arg(skip)]
    queues: BTreeMap<String, QueueSettings>,
}

/// `[queues.NAME]`, which stands in for the file's general setting.
#[derive(Deserialize, Default, Clone, Copy)]
#[serde(deny_unknown_fields)]
struct QueueSettings {
    key_encoding: Option<KeyEncoding>,
    markers: Option<Mode>,
}

/// Where plugins are, and their compiled code.
#[derive(Args, Deserialize, Default, Clone)]
#[serde(default)]
#[command(next_help_heading = "Plugins")]
pub struct Directories {
    /// The plugin directory [default: plugins]
    #[arg(long, env = "ONDUE_PLUGINS", value_name = "DIR")]
    pub plugins: Option<PathBuf>,
    /// Where compiled code and the last good plugins are kept [default: ondue in the user's cache directory]
    #[arg(long, env = "ONDUE_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

#[derive(Args, Deserialize, Default, Clone)]
#[serde(default)]
#[command(next_help_heading = "Daemon")]
pub struct DaemonSettings {
    /// How long a dead daemon's tasks wait before another takes them [default: 15s]
    #[arg(long, env = "ONDUE_LEASE", value_name = "DURATION")]
    pub lease: Option<Parsed<Duration>>,
    /// How many done and cancelled tasks to keep; the largest among the live daemons applies [default: 100000]
    #[arg(long, env = "ONDUE_KEEP_DONE", value_name = "N")]
    pub keep_done: Option<u64>,
    /// How long a task's id stays taken after it ends, even if the history drops it [default: 1h]
    #[arg(long, env = "ONDUE_REMEMBER_IDS", value_name = "DURATION")]
    pub remember_ids: Option<Parsed<Duration>>,
    /// Serve the HTTP API, the dashboard and metrics here; needs ONDUE_TOKEN
    #[arg(long, env = "ONDUE_LISTEN", value_name = "ADDR")]
    pub listen: Option<String>,
    #[arg(skip = std::env::var("ONDUE_TOKEN").ok())]
    pub token: Option<String>,
    /// [default: text]
    #[arg(long, env = "ONDUE_LOG_FORMAT")]
    pub log_format: Option<LogFormat>,
    /// What to log, such as debug or info,guest=warn [default: info]
    #[arg(long, env = "ONDUE_LOG_LEVEL", value_name = "FILTER")]
    pub log_level: Option<String>,
    /// The most attempts at once; one executor takes at most half [default: 2048]
    #[arg(long, env = "ONDUE_SLOTS", value_name = "N")]
    pub slots: Option<NonZero<u16>>,
    /// The most memory for all guests [default: half of the machine's or cgroup's]
    #[arg(long, env = "ONDUE_MEMORY_BUDGET", value_name = "SIZE")]
    pub memory_budget: Option<Parsed<ByteSize>>,
    /// How often to scan the plugin directory, for changes that send no event [default: 2s]
    #[arg(long, env = "ONDUE_SCAN_INTERVAL", value_name = "DURATION")]
    pub scan_interval: Option<Parsed<Duration>>,
    /// How long running attempts may finish after SIGTERM or SIGINT [default: 25s]
    #[arg(long, env = "ONDUE_SHUTDOWN_TIMEOUT", value_name = "DURATION")]
    pub shutdown_timeout: Option<Parsed<Duration>>,
    /// Run even on a Redis that may evict pending tasks
    #[arg(long, env = "ONDUE_ALLOW_EVICTION", num_args = 0..=1, default_missing_value = "true", require_equals = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL")]
    pub allow_eviction: Option<bool>,
    /// What to do with Lilishop's markers [default: consume]
    #[arg(long, env = "ONDUE_MARKERS")]
    markers: Option<Mode>,
}

#[derive(Args, Deserialize, Default, Clone)]
#[serde(default)]
#[command(next_help_heading = "Outbox")]
pub struct OutboxSetting {
    /// The database whose table ondue_outbox is relayed, as postgres://... or mysql://...
    // Text, since clap quotes a value that it cannot parse.
    #[arg(long, env = "ONDUE_OUTBOX", hide_env_values = true, value_name = "URL")]
    #[serde(deserialize_with = "database_url")]
    outbox: Option<String>,
}

#[derive(clap::ValueEnum, Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

/// `ondue.toml`, or no settings if there is none.
#[derive(Default)]
pub struct File {
    pub path: Option<PathBuf>,
    target: Target,
    directories: Directories,
    daemon: DaemonSettings,
    outbox: OutboxSetting,
}

impl File {
    pub fn find() -> anyhow::Result<Self> {
        Self::find_from(&std::env::current_dir()?)
    }

    pub fn find_from(dir: &Path) -> anyhow::Result<Self> {
        let Some(path) = dir.ancestors().map(|dir| dir.join(FILE_NAME)).find(|path| path.exists()) else {
            return Ok(Self::default());
        };
        // Each part reads its own keys, since flattening them into one would lose the line numbers.
        read_toml::<BTreeMap<KnownKey, IgnoredAny>>(&path)?;
        Ok(Self {
            target: read_toml(&path)?,
            directories: read_toml(&path)?,
            daemon: read_toml(&path)?,
            outbox: read_toml(&path)?,
            path: Some(path),
        })
    }

    pub fn dir(&self) -> &Path {
        self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }

    fn resolve(&self, path: &Option<PathBuf>) -> Option<PathBuf> {
        path.as_ref().map(|path| self.dir().join(path))
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct KnownKey(String);

impl<'de> Deserialize<'de> for KnownKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let key = String::deserialize(deserializer)?;
        let flags = super::run::Run::augment_args(clap::Command::new("run"));
        let known: Vec<&str> =
            flags.get_arguments().map(|flag| flag.get_id().as_str()).chain(["queues", "token"]).collect();
        if known.contains(&key.as_str()) {
            return Ok(Self(key));
        }
        let hint = super::print::nearest(&key, known).map(|nearest| format!("; the nearest is `{nearest}`"));
        let hint = hint.unwrap_or_else(|| ": the settings are the flags of `ondue run --help`".into());
        Err(D::Error::custom(format!("unknown setting `{key}`{hint}")))
    }
}

fn redis_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let url = String::deserialize(deserializer)?;
    crate::queue::check_url(&url).map(|()| Some(url)).map_err(D::Error::custom)
}

fn database_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let url = String::deserialize(deserializer)?;
    Address::parse(&url).map(|_| Some(url)).map_err(D::Error::custom)
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(one) if one.trim().is_empty() => Err(D::Error::custom("the name is empty")),
        toml::Value::String(one) => Ok(vec![one]),
        many => many.try_into().map_err(|_| D::Error::custom("expected a name or a list of names")),
    }
}

impl Target {
    pub fn url<'a>(&'a self, file: &'a File) -> &'a str {
        self.redis.as_deref().or(file.target.redis.as_deref()).unwrap_or(DEFAULT_REDIS)
    }

    pub fn names(&self, file: &File) -> Vec<String> {
        let given = [&self.queue, &file.target.queue].into_iter().find(|names| !names.is_empty());
        let mut seen = std::collections::HashSet::new();
        given.map_or(vec![DEFAULT_QUEUE.into()], |names| {
            names.iter().map(|name| name.trim()).filter(|name| seen.insert(*name)).map(str::to_owned).collect()
        })
    }

    /// For the queue with this name.
    pub fn options(&self, file: &File, name: &str) -> Options {
        let own = file.target.queues.get(name).copied().unwrap_or_default();
        Options {
            key_encoding: self.key_encoding.or(own.key_encoding).or(file.target.key_encoding).unwrap_or_default(),
            durability: self.durability.or(file.target.durability).unwrap_or_default(),
            ca_file: self.redis_ca.clone().or(file.resolve(&file.target.redis_ca)),
            cert_file: self.redis_cert.clone().or(file.resolve(&file.target.redis_cert)),
            key_file: self.redis_key.clone().or(file.resolve(&file.target.redis_key)),
            ..Options::default()
        }
    }

    pub async fn connect_to(&self, file: &File, name: &str) -> crate::Result<Queue> {
        Queue::connect_with(self.url(file), name, self.options(file, name)).await
    }

    /// For a command on one queue.
    pub async fn connect(&self) -> anyhow::Result<Queue> {
        let file = File::find()?;
        match self.names(&file).as_slice() {
            [name] => Ok(self.connect_to(&file, name).await?),
            names => bail!("several queues are set ({}): name one with --queue", names.join(", ")),
        }
    }

    /// A queue whose server is down does not hide the others.
    pub async fn connect_each(&self, file: &File) -> Vec<(String, crate::Result<Queue>)> {
        let each = self.names(file).into_iter().map(async |name| {
            let queue = self.connect_to(file, &name).await;
            (name, queue)
        });
        futures_util::future::join_all(each).await
    }
}

impl Directories {
    pub fn plugins(&self, file: &File) -> PathBuf {
        self.plugins.clone().or(file.resolve(&file.directories.plugins)).unwrap_or_else(|| file.dir().join("plugins"))
    }

    pub fn cache(&self, file: &File) -> Option<PathBuf> {
        self.cache_dir
            .clone()
            .or(file.resolve(&file.directories.cache_dir))
            .or_else(|| Some(dirs::cache_dir()?.join("ondue")))
    }
}

impl OutboxSetting {
    pub fn address(&self, file: &File) -> anyhow::Result<Option<Address>> {
        self.outbox.as_deref().or(file.outbox.outbox.as_deref()).map(Address::parse).transpose().context("--outbox")
    }
}

impl DaemonSettings {
    pub fn markers(&self, file: &File, queue: &str) -> Mode {
        self.markers
            .or(file.target.queues.get(queue).and_then(|own| own.markers))
            .or(file.daemon.markers)
            .unwrap_or_default()
    }

    /// Fills in from the file all but `markers`, which depends on the queue.
    pub fn or(self, file: &File) -> anyhow::Result<Self> {
        let fallback = file.daemon.clone();
        let settings = Self {
            lease: self.lease.or(fallback.lease),
            keep_done: self.keep_done.or(fallback.keep_done),
            remember_ids: self.remember_ids.or(fallback.remember_ids),
            listen: self.listen.or(fallback.listen),
            token: self
                .token
                .filter(|token| !token.trim().is_empty())
                .or(fallback.token)
                .map(|token| token.trim().to_owned()),
            log_format: self.log_format.or(fallback.log_format),
            log_level: self.log_level.or(fallback.log_level),
            slots: self.slots.or(fallback.slots),
            memory_budget: self.memory_budget.or(fallback.memory_budget),
            scan_interval: self.scan_interval.or(fallback.scan_interval),
            shutdown_timeout: self.shutdown_timeout.or(fallback.shutdown_timeout),
            allow_eviction: self.allow_eviction.or(fallback.allow_eviction),
            markers: self.markers,
        };
        let at_least = |setting: Option<Parsed<Duration>>, ms| {
            setting.is_none_or(|duration| duration.0 >= Duration::from_millis(ms))
        };
        ensure!(at_least(settings.lease, 100), "the lease must be at least 100ms");
        ensure!(at_least(settings.scan_interval, 10), "the scan interval must be at least 10ms");
        ensure!(
            settings.memory_budget.is_none_or(|budget| budget.0 >= ByteSize::mib(8)),
            "the memory budget must be at least 8MiB"
        );
        Ok(settings)
    }
}
