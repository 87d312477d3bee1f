//! A component and its manifest, loaded as a pair.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;

use super::manifest::{DEFAULT_MAX_BACKOFF, Delivery, Manifest};
use super::{components, databases, secrets};
use crate::sandbox::{self, IdleInstances, Policy, Program, Report, Sandbox};
use crate::task::attempt::Attempt;
use crate::task::check_name;
use crate::task::limits::Limits;
use crate::task::report::{PluginReport, Waiting};

pub struct Plugin {
    pub executor: Arc<str>,
    pub program: Arc<Program>,
    pub policy: Arc<Policy>,
    pub limits: Limits,
    pub retries: Retries,
    pub stream_max_len: Option<u64>,
    /// How long its history is kept, outside the limits that other executors share.
    pub keep_done: Option<Duration>,
    /// False if it runs on the defaults.
    pub has_manifest: bool,
    /// What in its manifest may not be as meant.
    pub doubts: Vec<String>,
    secret_names: Vec<String>,
    idle: IdleInstances,
}

#[derive(Debug, Clone, Copy)]
pub struct Retries {
    pub attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
    pub at_most_once: bool,
}

impl Plugin {
    /// It is an error if the component could not work with this manifest and its secrets.
    pub(super) fn checked(
        executor: &str,
        dir: &Path,
        manifest: &Manifest,
        program: Arc<Program>,
        sandbox: &Sandbox,
    ) -> anyhow::Result<Self> {
        let plugin = Self::new(executor, dir, manifest, program)?;
        // A component that other executors share lies in the directory without a manifest, and is no mistake.
        if let Some(declared) = plugin.program.declared.as_ref().filter(|_| plugin.has_manifest) {
            sandbox.check_values(&plugin.program, &plugin.policy, &plugin.executor)?;
            declared.check_secret_names(&manifest.config, &plugin.secret_names)?;
        }
        Ok(plugin)
    }

    fn new(executor: &str, dir: &Path, manifest: &Manifest, program: Arc<Program>) -> anyhow::Result<Self> {
        let memory = manifest.memory.0;
        let needed = ByteSize(program.initial_memory as u64);
        ensure!(
            needed <= memory,
            "the component starts with {needed} of memory, over its limit of {memory}: raise `memory` in the manifest"
        );
        program.declared.iter().try_for_each(|declared| declared.check_config_keys(&manifest.config))?;
        let config_text = |value: &toml::Value| match value {
            toml::Value::String(text) => text.clone(),
            toml::Value::Datetime(time) => time.to_string(),
            other => serde_json::json!(other).to_string(),
        };
        let policy = Policy {
            timeout: manifest.timeout,
            memory: memory.0.try_into()?,
            max_attempts: manifest.attempts.get(),
            reuse: manifest.reuse.get(),
            config: manifest.config.iter().map(|(name, value)| (name.clone(), config_text(value))).collect(),
            secrets: secrets::read(&manifest.secrets, dir)?,
            allow_http: manifest.allow_http.iter().map(|origin| origin.0.clone()).collect(),
            allow_schedule: manifest.allow_schedule.clone(),
            allow_publish: manifest.allow_publish.clone(),
            databases: databases::read(&manifest.databases, dir, manifest.timeout)?,
        };
        let at_most_once = manifest.delivery == Delivery::AtMostOnce;
        Ok(Self {
            executor: executor.into(),
            program,
            policy: Arc::new(policy),
            limits: Limits {
                at_most_once,
                concurrency: manifest.concurrency.map(u32::from),
                rate: manifest.rate.map(|rate| rate.0),
                group_concurrency: manifest.group_concurrency.get(),
                group_rate: manifest.group_rate.map(|rate| rate.0),
            },
            retries: Retries {
                attempts: manifest.attempts.get(),
                backoff: manifest.backoff.0,
                max_backoff: manifest.max_backoff.map_or(DEFAULT_MAX_BACKOFF.max(manifest.backoff.0), |most| most.0),
                at_most_once,
            },
            stream_max_len: manifest.stream_max_len.map(|most| most.get().into()),
            keep_done: manifest.keep_done,
            has_manifest: !manifest.text.is_empty(),
            doubts: manifest.doubts(),
            secret_names: manifest.secrets.keys().cloned().collect(),
            idle: IdleInstances::default(),
        })
    }

    /// Loads one executor from a directory as a daemon would, without watching it.
    pub fn load(dir: &Path, executor: &str, sandbox: &Sandbox) -> anyhow::Result<Self> {
        check_name("executor", executor)?;
        let manifest_path = dir.join(format!("{executor}.toml"));
        let manifest = if manifest_path.exists() { Manifest::read(&manifest_path)? } else { Manifest::default() };
        let program = components::compile(&manifest.component_path(dir, executor), sandbox)?;
        Self::checked(executor, dir, &manifest, program.into(), sandbox)
            .with_context(|| manifest_path.display().to_string())
    }

    /// Checks all that needs no secrets, which only the daemon need have. Returns the component's digest.
    pub fn check_files(manifest: &Path, component: &Path, sandbox: &Sandbox) -> anyhow::Result<String> {
        let mut manifest = if manifest.exists() { Manifest::read(manifest)? } else { Manifest::default() };
        manifest.secrets.clear();
        manifest.databases.clear();
        let program = components::compile(component, sandbox)?;
        Ok(Self::new("", Path::new(""), &manifest, program.into())?.program.digest_hex())
    }

    pub async fn run(&self, sandbox: &Sandbox, attempt: Attempt, context: sandbox::Context) -> Report {
        sandbox.run(&self.program, &self.policy, &self.idle, attempt, context).await
    }

    /// Why its tasks could not start now for want of a connection.
    pub fn database_shortage(&self) -> Option<Waiting> {
        self.policy.databases.iter().find_map(|database| database.shortage())
    }

    pub fn report(&self) -> PluginReport {
        let policy = &self.policy;
        let grants = (policy.allow_http.iter().map(|origin| format!("reach {origin}")))
            .chain(policy.allow_schedule.iter().map(|executor| format!("schedule {executor}")))
            .chain(policy.allow_publish.iter().map(|stream| format!("publish {stream}")))
            .chain(policy.databases.iter().map(|database| {
                let verb = if database.read_only { "read" } else { "write" };
                format!("{verb} database {} ({})", database.name, database.address.dialect().as_str())
            }))
            .chain(self.secret_names.iter().map(|name| format!("secret {name}")));
        PluginReport {
            executor: self.executor.to_string(),
            digest: Some(self.program.digest_hex()),
            error: None,
            concurrency: self.limits.concurrency,
            rate: self.limits.rate.map(|rate| rate.to_string()),
            grants: grants.collect(),
        }
    }
}
