//! From a Redis URL to the server that holds a slot now: the one named, a Cluster's primary, or Sentinel's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, ConnectionAddr, IntoConnectionInfo, RedisError, RedisResult, Value};

use super::Options;
use super::endpoint::{Endpoint, Node, bad_url};
use super::sentinel::{Risk, Sentinels};
use crate::task::Invalid;

/// A handful of a Cluster's nodes is enough to find the rest again.
const NODES_REMEMBERED: usize = 8;

#[derive(Clone)]
pub(super) struct Address {
    /// Credentials, database and TLS settings, and unless Sentinel is asked, the first node to try.
    named: Endpoint,
    pub sentinels: Option<Arc<Sentinels>>,
    /// A Cluster's nodes as last seen, so that the one in the URL may go away.
    cluster: Arc<Mutex<Vec<Node>>>,
}

/// The server that holds a slot, with the connection on which it said so itself, if it did.
type Found = (Endpoint, Option<MultiplexedConnection>);

impl Address {
    pub fn parse(url: &str, options: &Options) -> Result<Self, Invalid> {
        let (named, sentinels) = match url.trim().split_once("+sentinel://") {
            Some((scheme, rest)) => parse_sentinel(scheme, rest, options)?,
            None => (Endpoint::parse(url.trim(), options)?, None),
        };
        Ok(Self { named, sentinels, cluster: Arc::default() })
    }

    /// What to call the server before any has answered.
    pub fn describe(&self) -> String {
        match &self.sentinels {
            Some(sentinels) => format!("{} (Sentinel for {})", self.named, sentinels.name),
            None => self.named.to_string(),
        }
    }

    /// `blame` is told of the server that an error or a timeout from then on would be about.
    pub async fn connect(
        &self,
        slot: u16,
        risk: Risk,
        config: &AsyncConnectionConfig,
        blame: impl Fn(&Endpoint),
    ) -> RedisResult<(MultiplexedConnection, Endpoint)> {
        let (server, connection) = match &self.sentinels {
            Some(sentinels) => (self.named.at(&sentinels.find_primary(risk).await?), None),
            None => self.ask_nodes(slot, config).await.map_err(|(node, error)| {
                blame(&node);
                error
            })?,
        };
        blame(&server);
        let mut connection = match connection {
            Some(connection) => connection,
            None => server.open(config).await?,
        };
        if self.sentinels.is_some() {
            let role: redis::InfoDict = redis::cmd("INFO").arg("replication").query_async(&mut connection).await?;
            if role.get::<String>("role").as_deref() != Some("master") {
                return Err(std::io::Error::other("Sentinel names a server that is not a primary").into());
            }
        }
        Ok((connection, server))
    }

    /// Asking every node at once means that a dead one costs no time.
    async fn ask_nodes(&self, slot: u16, config: &AsyncConnectionConfig) -> Result<Found, (Endpoint, RedisError)> {
        let known: Vec<_> = self.cluster.lock().unwrap().iter().map(|node| self.named.at(node)).collect();
        let asked = known.into_iter().chain([self.named.clone()]).map(|node| {
            Box::pin(async move { self.ask_node(&node, slot, config).await.map_err(|error| (node, error)) })
        });
        Ok(futures_util::future::select_ok(asked).await?.0)
    }

    async fn ask_node(&self, node: &Endpoint, slot: u16, config: &AsyncConnectionConfig) -> RedisResult<Found> {
        let mut connection = node.open(config).await?;
        let info: redis::InfoDict = redis::cmd("INFO").arg("cluster").query_async(&mut connection).await?;
        if info.get("cluster_enabled") != Some(1) {
            return Ok((node.clone(), Some(connection)));
        }
        let ranges: Vec<Vec<Value>> = redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await?;
        let mut nodes = Vec::new();
        let mut owner = None;
        for range in &ranges {
            let [Value::Int(first), Value::Int(last), holders @ ..] = range.as_slice() else { continue };
            let holders: Vec<Node> = holders.iter().filter_map(|holder| cluster_node(holder, node)).collect();
            if (*first..=*last).contains(&slot.into()) {
                owner = holders.first().cloned();
            }
            nodes.extend(holders);
        }
        nodes.sort();
        nodes.dedup();
        nodes.truncate(NODES_REMEMBERED);
        *self.cluster.lock().unwrap() = nodes;
        let owner = owner.ok_or_else(|| std::io::Error::other("no node of the Cluster serves the queue's slot"))?;
        Ok((self.named.at(&owner), (node.node() == Some(owner)).then_some(connection)))
    }
}

/// A node that gives no host means the one that was asked.
fn cluster_node(holder: &Value, asked: &Endpoint) -> Option<Node> {
    let [host, Value::Int(port), ..] = holder.as_sequence()? else { return None };
    let host = redis::from_redis_value_ref::<String>(host).ok().filter(|host| !host.is_empty());
    Some((host.or_else(|| Some(asked.node()?.0))?, u16::try_from(*port).ok()?))
}

/// `[user:password@]host:port,.../primary[/db][?sentinel_username=...&sentinel_password=...]`
fn parse_sentinel(scheme: &str, rest: &str, options: &Options) -> Result<(Endpoint, Option<Arc<Sentinels>>), Invalid> {
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    let (hosts, path) = rest.split_once('/').ok_or_else(bad_url)?;
    let (primary, db) = path.split_once('/').unwrap_or((path, ""));
    let mut query: HashMap<_, _> = query.split('&').filter_map(|pair| pair.split_once('=')).collect();
    let [user, password] =
        ["sentinel_username", "sentinel_password"].map(|name| query.remove(name).unwrap_or_default());
    if primary.is_empty() || !query.is_empty() {
        return Err(bad_url());
    }
    let hosts: Vec<String> = hosts
        .split(',')
        .map(|host| if host.ends_with(']') || !host.contains(':') { format!("{host}:26379") } else { host.to_owned() })
        .collect();
    let endpoints = hosts.iter().map(|host| Endpoint::parse(&format!("{scheme}://{user}:{password}@{host}"), options));
    let sentinels = Sentinels::new(primary, endpoints.collect::<Result<_, _>>()?, options.timeout);
    Ok((Endpoint::parse(&format!("{scheme}://{credentials}@{}/{db}", hosts[0]), options)?, Some(sentinels)))
}

pub fn check_url(url: &str) -> Result<(), Invalid> {
    Address::parse(url, &Options::default()).map(drop)
}

/// The port of a URL that names a plain server on this machine, with no password.
pub fn loopback_port(url: &str) -> Option<u16> {
    let info = url.into_connection_info().ok().filter(|info| info.redis_settings().password().is_none())?;
    match info.addr() {
        ConnectionAddr::Tcp(host, port) if ["127.0.0.1", "localhost"].contains(&host.as_str()) => Some(*port),
        _ => None,
    }
}
