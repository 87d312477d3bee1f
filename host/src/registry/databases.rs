//! A manifest's `[databases]`.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

use super::secrets::Source;
use crate::database::{Address, Database};
use crate::task::check_name;

const DEFAULT_POOL: u16 = 16;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub url: Source,
    pool: Option<NonZero<u16>>,
    #[serde(default)]
    read_only: bool,
}

pub fn check(grants: &BTreeMap<String, Grant>) -> anyhow::Result<()> {
    grants.keys().try_for_each(|name| check_name("database", name))?;
    let writable: Vec<&str> = grants.iter().filter(|(_, grant)| !grant.read_only).map(|(name, _)| &**name).collect();
    ensure!(
        writable.len() <= 1,
        "the databases {} are writable, and two cannot commit as one: set read_only = true on all but one, and change \
         the other from a follow-up task",
        writable.join(" and ")
    );
    Ok(())
}

/// It connects to none of them. `timeout` is that of an attempt.
pub fn read(grants: &BTreeMap<String, Grant>, base: &Path, timeout: Duration) -> anyhow::Result<Vec<Arc<Database>>> {
    let read_one = |name: &String, Grant { url, pool, read_only }: &Grant| {
        let Some(url) = url.read_value(base) else {
            bail!("its url must be {{ env = \"NAME\" }} or {{ file = \"path\" }}")
        };
        let size = pool.map_or(DEFAULT_POOL, u16::from).into();
        Ok(Database::new(name.clone(), Address::parse(&url?)?, *read_only, size, timeout))
    };
    grants.iter().map(|(name, grant)| read_one(name, grant).with_context(|| format!("the database {name}"))).collect()
}
