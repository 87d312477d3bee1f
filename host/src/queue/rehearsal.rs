//! Trying each Redis command that ondue uses, on a scratch key, to find out which the server would refuse.

use std::collections::BTreeMap;
use std::time::Duration;

use redis::{RedisResult, Value};

use super::error::cause_of;
use super::{Queue, Result};
use crate::task::Key;

/// `KEY` stands for the scratch key, and `QUEUE` for the producers' set. Once the scratch key is a string, most of these
/// get as far as a WRONGTYPE, which shows that they are allowed.
const COMMANDS: &str = "SET KEY 1, GET KEY, MGET KEY, EXISTS KEY, TYPE KEY, PEXPIRE KEY 60000, TIME, INFO server, \
    SCRIPT LOAD return, EVALSHA 0000000000000000000000000000000000000000 1 KEY, \
    HSET KEY 0 0, HSETNX KEY 0 0, HGET KEY 0, HMGET KEY 0, HGETALL KEY, HKEYS KEY, HVALS KEY, HEXISTS KEY 0, \
    HINCRBY KEY 0 0, HDEL KEY 0, \
    SADD KEY 0, SISMEMBER KEY 0, SMEMBERS KEY, SPOP KEY, SREM KEY 0, \
    ZADD KEY 0 0, ZCARD KEY, ZCOUNT KEY 0 0, ZSCORE KEY 0, ZMSCORE KEY 0, ZRANK KEY 0, ZRANGE KEY 0 0, ZREVRANGE KEY 0 0, \
    ZRANGEBYSCORE KEY 0 0, ZRANGEBYLEX KEY - +, ZREM QUEUE KEY, ZREMRANGEBYRANK KEY 0 0, ZREMRANGEBYSCORE KEY 0 0, \
    XADD KEY * 0 0, XDEL KEY 0-1, CLIENT TRACKING OFF, DEL KEY";

/// ondue works without these, if less well.
const OPTIONAL: [&str; 2] = ["xdel", "client|tracking"];

/// What a server refused.
#[derive(Debug, Default)]
pub struct Refusals {
    /// What the user's ACL lacks, as `ACL SETUSER` takes it.
    pub missing: Vec<String>,
    /// The same for what ondue can do without.
    pub advised: Vec<String>,
    /// Why it takes no writes, by the error's code.
    pub others: BTreeMap<String, String>,
}

impl Refusals {
    /// What to tell an operator, if the ACL lacks something that ondue needs.
    pub fn missing_permissions(&self) -> Option<String> {
        let missing = self.missing.join(" ");
        (!missing.is_empty()).then(|| format!("the Redis user lacks permissions: add {missing} to its ACL"))
    }
}

/// A command's name in an ACL.
fn permission(command: &str) -> String {
    let words = if command.starts_with("SCRIPT") || command.starts_with("CLIENT") { 2 } else { 1 };
    command.split(' ').take(words).collect::<Vec<_>>().join("|").to_lowercase()
}

impl Queue {
    /// It leaves nothing in Redis, and does not wait out a refusal that a daemon would take for an outage.
    #[doc(hidden)]
    pub async fn rehearse(&self) -> Result<Refusals> {
        let key = self.keys.of(&format!("rehearsal:{}", Key::random()));
        let mut refusals = Refusals::default();
        // Without DEL, the rest would leave the key behind.
        for commands in ["DEL KEY", COMMANDS] {
            let mut pipeline = redis::pipe();
            for command in commands.split(", ") {
                let words = command.split(' ').map(|word| match word {
                    "KEY" => key.as_bytes(),
                    "QUEUE" => &self.keys.incoming,
                    _ => word.as_bytes(),
                });
                pipeline.add_command(redis::Cmd::new()).arg(words.collect::<Vec<_>>());
            }
            let replies: Vec<RedisResult<Value>> =
                self.with_patience(Duration::ZERO).query(pipeline.ignore_errors()).await?;
            for (command, error) in
                commands.split(", ").zip(replies).filter_map(|(command, reply)| Some((command, reply.err()?)))
            {
                let (name, cause) = (permission(command), cause_of(&error));
                match error.code().unwrap_or_default() {
                    "WRONGTYPE" | "NOSCRIPT" => {}
                    "NOPERM" if cause.contains("access") && command.contains("QUEUE") => {
                        refusals.missing.push(format!("~{}", self.name()))
                    }
                    "NOPERM" if cause.contains("access") => refusals.missing.push(format!("~{}*", self.keys.prefix)),
                    _ if OPTIONAL.contains(&name.as_str()) => refusals.advised.push(format!("+{name}")),
                    "NOPERM" => refusals.missing.push(format!("+{name}")),
                    code => _ = refusals.others.entry(code.to_owned()).or_insert(cause),
                }
            }
            if !refusals.missing.is_empty() || !refusals.others.is_empty() {
                break;
            }
        }
        refusals.missing.dedup();
        Ok(refusals)
    }

    /// A better cause for a script's refusal, if that is about permissions. Before 7.2, Redis does not say which.
    pub(super) async fn name_missing_permissions(&self, cause: &str) -> Option<String> {
        if !["NOPERM", "ACL failure", "The user executing the script"].iter().any(|sign| cause.contains(sign)) {
            return None;
        }
        self.rehearse().await.ok()?.missing_permissions()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_in_the_scripts_is_rehearsed() {
        let rehearsed: Vec<String> = COMMANDS.split(", ").map(permission).collect();
        let lua = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/queue/lua");
        let files = [lua.join("modules"), lua].into_iter().flat_map(|dir| dir.read_dir().unwrap().flatten());
        let mut used = 0;
        for source in files.filter_map(|file| std::fs::read_to_string(file.path()).ok()) {
            for call in ["call('", "write('"].iter().flat_map(|opening| source.split(opening).skip(1)) {
                let command = permission(call.split('\'').next().unwrap());
                assert!(rehearsed.contains(&command), "{command}");
                used += 1;
            }
        }
        assert!(used > 100);
    }
}
