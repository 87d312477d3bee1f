//! A database's URL. No error here quotes it, since it holds a password.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use rustls::pki_types::CertificateDer;

use crate::task::Invalid;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    #[value(alias = "postgresql")]
    Postgres,
    /// MySQL or MariaDB
    #[value(alias = "mariadb")]
    Mysql,
}

impl Dialect {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Mysql => "mysql",
        }
    }
}

/// The names and meanings are libpq's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, PartialEq)]
pub struct Address {
    dialect: Dialect,
    /// A name, an IP address, or the path of a socket.
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) user: String,
    pub(super) password: String,
    pub(super) database: String,
    pub(super) ssl_mode: SslMode,
    pub(super) root_cert: Option<PathBuf>,
    /// The client's certificate and its key.
    pub(super) identity: Option<(PathBuf, PathBuf)>,
    /// PostgreSQL's start-up options, such as `-c search_path=shop`.
    pub(super) options: Option<String>,
    pub(super) application_name: String,
    /// MySQL's session time zone.
    pub(super) time_zone: Option<String>,
}

const FORM: &str = "write it as postgres://user:password@host:port/database or mysql://..., with any @ / ? # or % in the \
                    password percent-encoded";

impl Address {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let invalid = |cause: &dyn fmt::Display| Invalid(format!("the database URL {cause}: {FORM}"));
        let url = url::Url::parse(text.trim()).map_err(|error| invalid(&format_args!("cannot be read ({error})")))?;
        let (dialect, port) = match url.scheme() {
            "postgres" | "postgresql" => (Dialect::Postgres, 5432),
            "mysql" | "mariadb" => (Dialect::Mysql, 3306),
            _ => return Err(invalid(&"has an unknown scheme")),
        };
        // A password that is not encoded ends the authority early, and the rest of it would pass for other parts.
        if url.fragment().is_some() || url.path().contains('@') {
            return Err(invalid(&"cannot be read"));
        }
        let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let mut address = Self {
            dialect,
            host: decoded(url.host_str().unwrap_or_default().trim_matches(['[', ']'])),
            port: url.port().unwrap_or(port),
            user: decoded(url.username()),
            password: decoded(url.password().unwrap_or_default()),
            database: decoded(url.path().trim_start_matches('/')),
            ssl_mode: SslMode::VerifyFull,
            root_cert: None,
            identity: None,
            options: None,
            application_name: "ondue".into(),
            time_zone: None,
        };
        // As in libpq, and unlike in a form, `+` is itself.
        let pairs = url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        address.set_parameters(pairs.map(|(name, value)| (name, decoded(value))))?;

        let parts = [("host", &address.host), ("user", &address.user), ("database", &address.database)];
        match parts.iter().find(|(_, value)| value.is_empty()) {
            Some((part, _)) => Err(invalid(&format_args!("names no {part}"))),
            None => Ok(address),
        }
    }

    fn set_parameters<'a>(&mut self, parameters: impl Iterator<Item = (&'a str, String)>) -> Result<(), Invalid> {
        let (mut ssl_mode, mut cert, mut key, mut must_verify) = (None, None, None, false);
        for (position, (name, value)) in (1..).zip(parameters) {
            match (name, self.dialect) {
                ("user", _) => self.user = value,
                ("password", _) => self.password = value,
                ("host" | "socket", _) => self.host = value,
                ("port", _) => {
                    self.port = value.parse().map_err(|_| Invalid("the database URL's port is no number".into()))?
                }
                // Hosts put it in the URLs that they hand out. A task waits for its database however long that takes.
                ("connect_timeout", _) => {}
                ("sslmode" | "ssl-mode", _) => ssl_mode = Some(parse_ssl_mode(&value)?),
                ("sslrootcert" | "ssl-ca", _) => self.root_cert = (value != "system").then(|| value.into()),
                ("sslcert" | "ssl-cert", _) => cert = Some(PathBuf::from(value)),
                ("sslkey" | "ssl-key", _) => key = Some(PathBuf::from(value)),
                // Channel binding is there to stop an impostor, and checking the certificate does that too.
                ("channel_binding", Dialect::Postgres) => must_verify = value == "require",
                ("options", Dialect::Postgres) => self.options = Some(value),
                ("application_name", Dialect::Postgres) => self.application_name = value,
                ("time_zone", Dialect::Mysql) => self.time_zone = Some(value),
                ("charset", Dialect::Mysql) if value.starts_with("utf8") => {}
                _ => {
                    let own = if self.dialect == Dialect::Mysql { "time_zone" } else { "options, application_name" };
                    // Not by its name, which may be part of a password that was not encoded.
                    return Err(Invalid(format!(
                        "the database URL's parameter number {position} is not one of sslmode, sslrootcert, sslcert, \
                         sslkey, user, password, host, port, {own}: remove it, or percent-encode the password"
                    )));
                }
            }
        }
        self.identity = cert.map(|cert| (cert.clone(), key.unwrap_or(cert)));
        let is_local = self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        self.ssl_mode = match ssl_mode {
            _ if self.is_socket() => SslMode::Disable,
            _ if must_verify => SslMode::VerifyFull,
            Some(SslMode::Require) if self.root_cert.is_some() => SslMode::VerifyCa,
            Some(mode) => mode,
            None if is_local && self.root_cert.is_none() && self.identity.is_none() => SslMode::Disable,
            None => SslMode::VerifyFull,
        };
        Ok(())
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub(super) fn is_socket(&self) -> bool {
        self.host.starts_with('/')
    }
}

/// Takes MySQL's names too.
fn parse_ssl_mode(text: &str) -> Result<SslMode, Invalid> {
    Ok(match &*text.to_ascii_lowercase().replace('_', "-") {
        "disable" | "disabled" => SslMode::Disable,
        "allow" | "prefer" | "preferred" => SslMode::Prefer,
        "require" | "required" => SslMode::Require,
        "verify-ca" => SslMode::VerifyCa,
        "verify-full" | "verify-identity" => SslMode::VerifyFull,
        _ => return Err(Invalid("sslmode must be disable, prefer, require, verify-ca or verify-full".into())),
    })
}

/// The authorities that are trusted where the URL names none.
pub(super) static SYSTEM_ROOTS: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

pub(super) const NO_TLS: &str = "the server does not offer TLS: to connect without it, add ?sslmode=disable to the URL";
pub(super) const BAD_CERTIFICATE: &str =
    "name its authority with ?sslrootcert=FILE in the URL, or use ?sslmode=require to encrypt without checking";

/// Without the password.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dialect, user, host, port, database, .. } = self;
        let (open, close) = if host.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{}://{user}@{open}{host}{close}:{port}/{database}", dialect.as_str())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_this_machine_is_reached_without_checked_tls_by_default() {
        let mode = |url: &str| Address::parse(url).unwrap().ssl_mode;
        for local in ["postgres://a@localhost/d", "mysql://a@[::1]/d", "postgres://a@%2Frun%2Fpostgresql/d"] {
            assert_eq!(mode(local), SslMode::Disable, "{local}");
        }
        assert_eq!(mode("postgres://a@db/d"), SslMode::VerifyFull);
        assert_eq!(mode("mysql://a@db/d?ssl-mode=REQUIRED"), SslMode::Require);
        assert_eq!(mode("postgres://a@db/d?sslmode=require&channel_binding=require"), SslMode::VerifyFull);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_password_is_read_exactly_when_encoded_and_is_never_shown(before in "[@/?#%:&=a1é]{0,5}", after in "[@/?#%:&= 1]{0,3}") {
            let password = format!("{before}hunter{after}");
            let encoded = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
            prop_assert_eq!(&Address::parse(&format!("mysql://app:{encoded}@db/shop")).unwrap().password, &password);
            let shown = Address::parse(&format!("mysql://app:{password}@db/shop")).map_or_else(|error| error.0, |ok| ok.to_string());
            prop_assert!(!shown.contains("hunter"), "{shown}");
        }
    }
}
