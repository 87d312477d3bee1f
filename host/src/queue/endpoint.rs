//! One Redis server, and how to open a connection to it: credentials and TLS.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion, RedisResult};

use super::Options;
use crate::task::Invalid;

/// A host and a port.
pub(super) type Node = (String, u16);

#[derive(Clone)]
pub(super) struct Endpoint {
    info: ConnectionInfo,
    /// The host that the user wrote, which a Cluster or Sentinel may announce under another address.
    url_host: Arc<str>,
    tls_files: Arc<TlsFiles>,
}

/// They are read for each connection, so that a renewed certificate needs no restart.
struct TlsFiles {
    authority: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

/// The URL may hold a password, so no message repeats it.
pub(super) fn bad_url() -> Invalid {
    Invalid(
        "the Redis URL is not valid: write redis://[user:password@]host[:port][/db], rediss://... for TLS, or \
         redis+sentinel://host:port,.../primary-name, and percent-encode the password"
            .into(),
    )
}

pub(super) fn with_timeout(timeout: Duration) -> AsyncConnectionConfig {
    AsyncConnectionConfig::new().set_connection_timeout(Some(timeout)).set_response_timeout(Some(timeout))
}

impl Endpoint {
    pub fn parse(url: &str, options: &Options) -> Result<Self, Invalid> {
        // An unescaped `#` or `?` would make the start of a password look like a host and port, and be printed.
        let parsed = redis::parse_redis_url(url).ok_or_else(bad_url)?;
        if [parsed.query(), parsed.fragment()].into_iter().flatten().any(|part| part.contains('@')) {
            return Err(bad_url());
        }
        let info = url.into_connection_info().map_err(|_| bad_url())?;
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let info = info.set_redis_settings(settings).set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let tls_files = TlsFiles {
            authority: options.ca_file.clone(),
            certificate: options.cert_file.clone(),
            key: options.key_file.clone(),
        };
        if is_tls(&info) {
            // An application that has chosen its own provider keeps it.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
            tls_files.client(info.clone())?;
        } else if tls_files.certificate.is_some() {
            return Err(Invalid("a client certificate needs TLS: start the Redis URL with rediss://".into()));
        }
        let url_host = node_of(&info).unwrap_or_default().0.into();
        // Scores are compared as the text that RESP2 gives.
        Ok(Self { info, url_host, tls_files: tls_files.into() }.speaking(ProtocolVersion::RESP2))
    }

    /// `None` for a Unix socket.
    pub fn node(&self) -> Option<Node> {
        node_of(&self.info)
    }

    /// Another server, with the same credentials.
    pub fn at(&self, node: &Node) -> Self {
        let mut addr = self.info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut addr {
            (*host, *port) = node.clone();
        }
        Self { info: self.info.clone().set_addr(addr), ..self.clone() }
    }

    pub fn speaking(self, protocol: ProtocolVersion) -> Self {
        let settings = self.info.redis_settings().clone().set_protocol(protocol);
        Self { info: self.info.set_redis_settings(settings), ..self }
    }

    /// A certificate may be for the URL's host, as a managed Cluster's is, or for the address that was announced.
    pub async fn open(&self, config: &AsyncConnectionConfig) -> RedisResult<MultiplexedConnection> {
        let Some((host, port)) = self.node().filter(|(host, _)| is_tls(&self.info) && **host != *self.url_host) else {
            return self.dial(config).await;
        };
        let under_url_host = self.at(&(self.url_host.to_string(), port));
        match under_url_host.dial(&config.clone().set_dns_resolver(ResolveTo(host))).await {
            Err(error) if error.to_string().contains("not valid for name") => {
                self.dial(config).await.map_err(|_| error)
            }
            opened => opened,
        }
    }

    async fn dial(&self, config: &AsyncConnectionConfig) -> RedisResult<MultiplexedConnection> {
        let client = match is_tls(&self.info) {
            true => self.tls_files.client(self.info.clone()).map_err(std::io::Error::other)?,
            false => redis::Client::open(self.info.clone())?,
        };
        client.get_multiplexed_async_connection_with_config(config).await
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.info.addr().fmt(f)
    }
}

fn is_tls(info: &ConnectionInfo) -> bool {
    matches!(info.addr(), ConnectionAddr::TcpTls { .. })
}

fn node_of(info: &ConnectionInfo) -> Option<Node> {
    match info.addr() {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => Some((host.clone(), *port)),
        _ => None,
    }
}

impl TlsFiles {
    fn client(&self, info: ConnectionInfo) -> Result<redis::Client, Invalid> {
        let read = |what: &str, path: &PathBuf| {
            std::fs::read(path).map_err(|error| Invalid(format!("cannot use the {what} {}: {error}", path.display())))
        };
        let client_tls = match (&self.certificate, &self.key) {
            (Some(certificate), key) => Some(redis::ClientTlsConfig {
                client_cert: read("client certificate", certificate)?,
                client_key: read("client key", key.as_ref().unwrap_or(certificate))?,
            }),
            (None, Some(_)) => return Err(Invalid("a client key needs its certificate".into())),
            (None, None) => None,
        };
        let root_cert = self.authority.as_ref().map(|path| read("CA file", path)).transpose()?;
        redis::Client::build_with_tls(info, redis::TlsCertificates { client_tls, root_cert }).map_err(|error| {
            let paths = [&self.authority, &self.certificate, &self.key].into_iter().flatten();
            let paths: Vec<String> = paths.map(|path| path.display().to_string()).collect();
            Invalid(format!("cannot use the TLS files {}: {error}", paths.join(", ")))
        })
    }
}

/// Sends a connection for any name to this host. The library checks the certificate against the name.
struct ResolveTo(String);

impl redis::io::AsyncDNSResolver for ResolveTo {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> redis::RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((self.0.as_str(), port)).await?) as _) })
    }
}
