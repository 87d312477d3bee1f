//! What the Redis server says about itself, and whether it and the queue's key are fit to use. `CONFIG` is never
//! needed.

use super::keys::Keys;
use super::script::FORMAT;
use super::{Durability, Error, KeyEncoding, Queue, Result};
use crate::task::time::LAST_MS;

#[derive(Debug, Clone)]
pub struct Server {
    pub version: String,
    pub eviction_policy: String,
    /// Zero for no limit.
    pub max_memory: u64,
    pub used_memory: u64,
    pub append_only: bool,
    pub replicas: u32,
}

impl Server {
    pub fn is_too_old(&self) -> bool {
        self.is_older_than(6, 2)
    }

    fn is_older_than(&self, major: u32, minor: u32) -> bool {
        let mut numbers = self.version.split('.').map(|number| number.parse::<u32>().unwrap_or(0));
        (numbers.next(), numbers.next()) < (Some(major), Some(minor))
    }

    /// Nothing pending has a TTL, so the `volatile-*` policies are harmless.
    pub fn may_evict_tasks(&self) -> bool {
        self.max_memory > 0 && self.eviction_policy.starts_with("allkeys")
    }

    pub fn is_nearly_full(&self) -> bool {
        self.max_memory > 0 && self.used_memory > self.max_memory / 10 * 9
    }
}

#[doc(hidden)]
impl Queue {
    pub async fn server_info(&self) -> Result<Server> {
        let (info,): (redis::InfoDict,) = self.query(redis::pipe().cmd("INFO")).await?;
        Ok(Server {
            version: info.get("redis_version").unwrap_or_default(),
            eviction_policy: info.get("maxmemory_policy").unwrap_or_default(),
            max_memory: info.get("maxmemory").unwrap_or(0),
            used_memory: info.get("used_memory").unwrap_or(0),
            append_only: info.get("aof_enabled") == Some(1),
            replicas: info.get("connected_slaves").unwrap_or(0),
        })
    }

    /// Otherwise each add would be made, and then reported as refused.
    pub(super) async fn check_durability(&self) -> Result<()> {
        if self.options.durability == Durability::Aof {
            let server = self.server_info().await?;
            if server.is_older_than(7, 2) || !server.append_only {
                return Err(Error::Unfit("the durability aof needs Redis 7.2 or newer, with appendonly yes".into()));
            }
        }
        Ok(())
    }

    /// Refuses a queue whose key holds something else, or that a newer release has written to.
    pub async fn check_keys(&self) -> Result<()> {
        let mut read = redis::pipe();
        read.key_type(&self.keys.incoming).hget(self.keys.of("meta"), "format");
        let (kind, format): (String, Option<u32>) = self.query(&read).await?;
        if let Some(format) = format.filter(|format| *format > FORMAT) {
            return Err(Error::NewerFormat(format.to_string()));
        }
        if kind != "zset" && kind != "none" {
            let name = self.name();
            return Err(Error::Unfit(format!(
                "the queue's key {name:?} holds a {kind}, not a sorted set: choose another queue name"
            )));
        }
        Ok(())
    }

    /// Members whose score can only be micro- or nanoseconds.
    pub async fn count_implausible_scores(&self) -> Result<u64> {
        Ok(self.query::<(u64,)>(redis::pipe().zcount(&self.keys.incoming, LAST_MS + 1, "+inf")).await?.0)
    }

    /// Whether producers write to this queue's name as the JDK serializes it, while the plain key is empty.
    pub async fn has_only_jdk_key(&self) -> Result<bool> {
        if self.options.key_encoding == KeyEncoding::Jdk
            || self.query::<(bool,)>(redis::pipe().exists(&self.keys.incoming)).await?.0
        {
            return Ok(false);
        }
        let keys = Keys::new(self.name(), KeyEncoding::Jdk);
        let mut exists = redis::pipe();
        exists.exists(&keys.incoming);
        let other = Self {
            link: self.link.for_slot(keys.slot).into(),
            patience: Some(std::time::Duration::ZERO),
            ..self.clone()
        };
        // The other key may be on a node that is down, or outside this user's permissions.
        Ok(other.query(&exists).await == Ok((true,)))
    }
}
