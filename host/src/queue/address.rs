//! From a Redis URL to the server that holds a slot now: the one named, a Cluster's primary, or Sentinel's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisResult, Value};

use super::Options;
use crate::task::Invalid;

type Node = (String, u16);

#[derive(Clone)]
pub(super) struct Address {
    /// Credentials, database and TLS settings, and unless Sentinel is asked, the first node to try.
    info: ConnectionInfo,
    sentinel: Option<Sentinel>,
    /// A Cluster's nodes as last seen, so that the one in the URL may go away.
    cluster: Arc<Mutex<Vec<Node>>>,
}

#[derive(Clone)]
struct Sentinel {
    nodes: Vec<ConnectionInfo>,
    primary: String,
}

impl Address {
    pub fn parse(url: &str, options: &Options) -> Result<Self, Invalid> {
        let (info, sentinel) = match url.trim().split_once("+sentinel://") {
            Some((scheme, rest)) => parse_sentinel(scheme, rest, options)?,
            None => (parse_server(url.trim(), options)?, None),
        };
        Ok(Self { info, sentinel, cluster: Arc::default() })
    }

    /// What to call the server before any has answered.
    pub fn describe(&self) -> String {
        match &self.sentinel {
            Some(sentinel) => format!("{} (Sentinel for {})", self.info.addr(), sentinel.primary),
            None => self.info.addr().to_string(),
        }
    }

    pub async fn connect(
        &self,
        slot: u16,
        config: &AsyncConnectionConfig,
    ) -> RedisResult<(MultiplexedConnection, ConnectionInfo)> {
        // Asking every node at once means that a dead one costs no time.
        match &self.sentinel {
            Some(sentinel) => {
                let asked =
                    sentinel.nodes.iter().map(|node| Box::pin(self.ask_sentinel(node, &sentinel.primary, config)));
                Ok(futures_util::future::select_ok(asked).await?.0)
            }
            None => {
                let known: Vec<_> = self.cluster.lock().unwrap().iter().map(|node| self.at(node)).collect();
                let asked = known
                    .into_iter()
                    .chain([self.info.clone()])
                    .map(|node| Box::pin(self.ask_node(node, slot, config)));
                Ok(futures_util::future::select_ok(asked).await?.0)
            }
        }
    }

    async fn ask_sentinel(
        &self,
        sentinel: &ConnectionInfo,
        primary: &str,
        config: &AsyncConnectionConfig,
    ) -> RedisResult<(MultiplexedConnection, ConnectionInfo)> {
        let mut connection = open(sentinel, config).await?;
        let node: Option<Node> =
            redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(primary).query_async(&mut connection).await?;
        let unknown = (redis::ErrorKind::MasterNameNotFoundBySentinel, "Sentinel knows no primary of that name");
        let info = self.at(&node.ok_or(unknown)?);
        let mut connection = open(&info, config).await?;
        let role: redis::InfoDict = redis::cmd("INFO").arg("replication").query_async(&mut connection).await?;
        if role.get::<String>("role").as_deref() != Some("master") {
            return Err(std::io::Error::other("Sentinel names a server that is not a primary").into());
        }
        Ok((connection, info))
    }

    async fn ask_node(
        &self,
        node: ConnectionInfo,
        slot: u16,
        config: &AsyncConnectionConfig,
    ) -> RedisResult<(MultiplexedConnection, ConnectionInfo)> {
        let mut connection = open(&node, config).await?;
        let info: redis::InfoDict = redis::cmd("INFO").arg("cluster").query_async(&mut connection).await?;
        if info.get("cluster_enabled") != Some(1) {
            return Ok((connection, node));
        }
        let ranges: Vec<Vec<Value>> = redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await?;
        let mut nodes = Vec::new();
        let mut owner = None;
        for range in &ranges {
            let [Value::Int(first), Value::Int(last), holders @ ..] = range.as_slice() else { continue };
            let holders: Vec<Node> = holders.iter().filter_map(|holder| cluster_node(holder, &node)).collect();
            if (*first..=*last).contains(&slot.into()) {
                owner = holders.first().cloned();
            }
            nodes.extend(holders);
        }
        nodes.sort();
        nodes.dedup();
        // A handful is enough to find the rest again.
        nodes.truncate(8);
        *self.cluster.lock().unwrap() = nodes;
        let owner =
            self.at(&owner.ok_or_else(|| std::io::Error::other("no node of the Cluster serves the queue's slot"))?);
        if owner.addr() != node.addr() {
            connection = open(&owner, config).await?;
        }
        Ok((connection, owner))
    }

    fn at(&self, node: &Node) -> ConnectionInfo {
        let mut addr = self.info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut addr {
            (*host, *port) = node.clone();
        }
        self.info.clone().set_addr(addr)
    }
}

pub(super) async fn open(info: &ConnectionInfo, config: &AsyncConnectionConfig) -> RedisResult<MultiplexedConnection> {
    redis::Client::open(info.clone())?.get_multiplexed_async_connection_with_config(config).await
}

/// A node that gives no host means the one that was asked.
fn cluster_node(holder: &Value, asked: &ConnectionInfo) -> Option<Node> {
    let [host, Value::Int(port), ..] = holder.as_sequence()? else { return None };
    let host = match (redis::from_redis_value_ref::<String>(host), asked.addr()) {
        (Ok(host), _) if !host.is_empty() => host,
        (_, ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. }) => host.clone(),
        _ => return None,
    };
    Some((host, u16::try_from(*port).ok()?))
}

/// The URL may hold a password, so no message repeats it.
fn bad_url() -> Invalid {
    Invalid(
        "the Redis URL is not valid: write redis://[user:password@]host[:port][/db], rediss://... for TLS, or \
         redis+sentinel://host:port,.../primary-name, and percent-encode the password"
            .into(),
    )
}

fn parse_server(url: &str, options: &Options) -> Result<ConnectionInfo, Invalid> {
    // An unescaped `#` or `?` would make the start of a password look like a host and port, and be printed.
    let parsed = redis::parse_redis_url(url).ok_or_else(bad_url)?;
    if [parsed.query(), parsed.fragment()].into_iter().flatten().any(|part| part.contains('@')) {
        return Err(bad_url());
    }
    let mut info = url.into_connection_info().map_err(|_| bad_url())?;
    if let ConnectionAddr::TcpTls { .. } = info.addr() {
        // An application that has chosen its own provider keeps it.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        if let Some(path) = &options.ca_file {
            let bad_file =
                |error: &dyn std::fmt::Display| Invalid(format!("cannot use the CA file {}: {error}", path.display()));
            let root_cert = Some(std::fs::read(path).map_err(|error| bad_file(&error))?);
            let client = redis::Client::build_with_tls(info, redis::TlsCertificates { client_tls: None, root_cert });
            info = client.map_err(|error| bad_file(&error))?.get_connection_info().clone();
        }
    }
    // Scores are compared as the text that RESP2 gives.
    let settings = info.redis_settings().clone().set_skip_set_lib_name().set_protocol(redis::ProtocolVersion::RESP2);
    Ok(info.set_redis_settings(settings).set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

/// `[user:password@]host:port,.../primary[/db][?sentinel_username=...&sentinel_password=...]`
fn parse_sentinel(scheme: &str, rest: &str, options: &Options) -> Result<(ConnectionInfo, Option<Sentinel>), Invalid> {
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
    let nodes = hosts.iter().map(|host| parse_server(&format!("{scheme}://{user}:{password}@{host}"), options));
    let sentinel = Sentinel { nodes: nodes.collect::<Result<_, _>>()?, primary: primary.to_owned() };
    Ok((parse_server(&format!("{scheme}://{credentials}@{}/{db}", hosts[0]), options)?, Some(sentinel)))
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
