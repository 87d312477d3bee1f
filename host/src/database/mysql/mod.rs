//! Statements on MySQL and MariaDB.

mod decimals;
mod values;

use std::time::Instant;

use jiff::tz::TimeZone;
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, DriverError, Opts, OptsBuilder, Params, SslOpts};

use super::address::{BAD_CERTIFICATE, NO_TLS, SYSTEM_ROOTS, SslMode};
use super::connection::{Begin, KEEPALIVE, PATIENCE, State};
use super::statement::is_about_savepoint;
use super::value::{Collector, MOST_BYTES, over_the_limit};
use super::{Address, Error, Kind, Value};

/// The server or the user has as many connections as it may.
const AT_LIMIT: [u16; 3] = [1040, 1203, 1226];
const UNSUPPORTED_PS: u16 = 1295;

pub(super) struct Client {
    conn: Conn,
    /// The connection as the server lists it: its id, and the client's host and port.
    listed_as: (u64, String),
    /// The session's time zone, if that can be told from its name.
    zone: Option<TimeZone>,
    /// Resetting a session gives it the server's character set and zone of that moment, so this follows each reset.
    set_up: String,
    is_mariadb: bool,
    state: State,
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        let server = match error {
            mysql_async::Error::Server(server) => server,
            mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer) => return Self::unavailable(NO_TLS),
            mysql_async::Error::Io(error) if error.to_string().contains("max_allowed_packet") => {
                return over_the_limit();
            }
            mysql_async::Error::Io(error) if error.to_string().contains("certificate") => {
                return Self::unavailable(format_args!("{error}: {BAD_CERTIFICATE}"));
            }
            mysql_async::Error::Io(mysql_async::IoError::Io(error)) => return error.into(),
            other => return Self::unavailable(other),
        };
        let kind = match server.code {
            // A deadlock; a row that has changed since MariaDB's snapshot; a table that has changed under the statement.
            1213 | 1020 | 1412 | 1615 => Kind::Contention,
            // The statement is over the server's max_allowed_packet.
            1153 => Kind::TooLarge,
            // The disk is full; a Galera node is not ready; the server is stopping or has ended the connection.
            1021 | 1047 | 1053 | 1927 | 4031 | 1158..=1161 => Kind::Unavailable,
            // A failover has left the server read-only.
            1290 | 1836 if server.message.contains("read-only") => Kind::Unavailable,
            _ => Kind::Statement,
        };
        Self { number: Some(server.code.into()), ..Self::new(kind, &server.state, server.message) }
    }
}

fn options(address: &Address, ssl_mode: SslMode) -> Opts {
    let ssl = (ssl_mode != SslMode::Disable).then(|| {
        let roots = match &address.root_cert {
            Some(path) => vec![path.clone().into()],
            None => SYSTEM_ROOTS.iter().map(|root| (&root[..]).into()).collect(),
        };
        let identity = address.identity.clone().map(|(cert, key)| ClientIdentity::new(cert.into(), key.into()));
        SslOpts::default()
            .with_root_certs(roots)
            .with_disable_built_in_roots(address.root_cert.is_some())
            .with_client_identity(identity)
            // For verify-ca it checks the name too: the driver's option to skip that has no effect with this rustls.
            .with_danger_accept_invalid_certs(ssl_mode < SslMode::VerifyCa)
    });
    let options = OptsBuilder::default()
        .ip_or_hostname(&address.host)
        .tcp_port(address.port)
        .socket(address.is_socket().then_some(&address.host))
        .prefer_socket(false)
        .tcp_keepalive(Some(KEEPALIVE))
        .user(Some(&address.user))
        .pass(Some(&address.password))
        .db_name(Some(&address.database))
        .ssl_opts(ssl)
        .max_allowed_packet(Some(MOST_BYTES))
        // A row counts if it matched, as on PostgreSQL, and not only if its values changed.
        .client_found_rows(true);
    options.into()
}

impl Client {
    pub async fn open(address: &Address) -> Result<Self, Error> {
        let mut conn = match Conn::new(options(address, address.ssl_mode)).await {
            Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                if address.ssl_mode == SslMode::Prefer =>
            {
                Conn::new(options(address, SslMode::Disable)).await
            }
            conn => conn,
        }?;
        let facts = "SELECT CONNECTION_ID(), (SELECT host FROM information_schema.processlist WHERE id = CONNECTION_ID()), \
                     @@time_zone, @@system_time_zone, @@version LIKE '%MariaDB%'";
        let (id, host, zone, system_zone, is_mariadb): (u64, Option<String>, String, String, bool) =
            conn.query_first(facts).await?.unwrap_or_default();
        let zone = address.time_zone.clone().unwrap_or(zone);
        let quoted = mysql_async::Value::from(&zone).as_sql(false);
        let set_up = format!("SET NAMES utf8mb4, autocommit = 1, time_zone = {quoted}");
        conn.query_drop(&set_up).await?;
        let (listed_as, zone) = ((id, host.unwrap_or_default()), values::zone(&zone, &system_zone));
        Ok(Self { conn, listed_as, zone, set_up, is_mariadb, state: State::Idle })
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub async fn run(
        &mut self,
        begin: Option<Begin>,
        statement: &str,
        parameters: &[Value],
        result: &mut Collector<'_>,
    ) -> Result<(), Error> {
        if let Some(Begin { read_only, idle_limit }) = begin {
            let (seconds, access) = (idle_limit.as_secs(), if read_only { "READ ONLY" } else { "READ WRITE" });
            // For a statement that `interrupt` cannot reach. On MySQL it limits only queries.
            let limit = match self.is_mariadb {
                true => format!("max_statement_time = {seconds}"),
                false => format!("max_execution_time = {seconds}000"),
            };
            self.conn.query_drop(format!("SET wait_timeout = {seconds}, {limit}; START TRANSACTION {access}")).await?;
        }
        let ran = self.read(statement, parameters, result).await;
        self.note_state(ran).await
    }

    async fn read(&mut self, statement: &str, parameters: &[Value], result: &mut Collector<'_>) -> Result<(), Error> {
        let zone = self.zone.as_ref();
        let bound = parameters.iter().map(|value| values::write(value, zone)).collect::<Result<Vec<_>, _>>()?;
        // The driver closes the connection after an error of its own, so these two are caught first.
        let named = || Error::refusal("42000", "a statement's parameters are written as ?, and not as :name");
        let prepared = match self
            .conn
            .prep(decimals::with_casts(statement, parameters, if self.is_mariadb { 38 } else { 30 }))
            .await
        {
            Err(mysql_async::Error::Driver(DriverError::MixedParams)) => return Err(named()),
            // MySQL cannot prepare these. That it has come to say so shows that the text is only one statement.
            Err(mysql_async::Error::Server(error)) if error.code == UNSUPPORTED_PS && is_about_savepoint(statement) => {
                return Ok(self.conn.query_drop(statement).await?);
            }
            prepared => prepared?,
        };
        if usize::from(prepared.num_params()) != bound.len() {
            let (wanted, given) = (prepared.num_params(), bound.len());
            return Err(Error::refusal(
                "07001",
                format_args!("the statement has {wanted} parameters, and {given} were given"),
            ));
        }
        let bound = if bound.is_empty() { Params::Empty } else { Params::Positional(bound) };
        let mut reply = self.conn.exec_iter(&prepared, bound).await?;
        let columns = reply.columns().unwrap_or_default();
        result.rows.columns = columns.iter().map(|column| column.name_str().into_owned()).collect();
        if columns.is_empty() {
            (result.rows.count, result.rows.last_insert_id) = (reply.affected_rows(), reply.last_insert_id());
        }
        while let Some(row) = reply.next().await? {
            result.push(
                row.unwrap()
                    .into_iter()
                    .zip(&*columns)
                    .map(|(value, column)| values::read(value, column, zone))
                    .collect(),
            )?;
            result.rows.count += 1;
        }
        Ok(reply.drop_result().await?)
    }

    /// An error does not say whether it has rolled the whole transaction back, as some do. The next reply does.
    async fn note_state(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        if result.as_ref().is_err_and(|error| matches!(error.kind, Kind::Statement | Kind::Contention)) {
            self.conn.ping().await.map_err(Error::unavailable)?;
        }
        let status = self.conn.last_ok_packet().map(|reply| reply.status_flags());
        let is_open = status.is_some_and(|status| status.contains(StatusFlags::SERVER_STATUS_IN_TRANS));
        self.state = if is_open { State::InTransaction } else { State::Idle };
        result
    }

    pub async fn commit_with(&mut self, statement: &str, parameters: &[Value]) -> Result<(), Error> {
        self.run(None, statement, parameters, &mut Collector::new(&mut |_| {})).await?;
        // Only a conflict is sure to have rolled back. Other errors may come after the commit has been logged.
        self.conn.query_drop("COMMIT").await.map_err(|error| match Error::from(error) {
            error if error.kind == Kind::Contention => error,
            error => error.into_outage(),
        })?;
        self.state = if self.roll_back().await.is_ok() { State::Idle } else { State::Broken };
        Ok(())
    }

    /// A reset also rolls back. It drops the prepared statements too, but nothing less clears variables and named locks.
    pub async fn roll_back(&mut self) -> Result<(), Error> {
        if !self.conn.reset().await.map_err(Error::unavailable)? {
            return Err(Error::unavailable("the server is too old to reset a session"));
        }
        self.conn.query_drop(&self.set_up).await.map_err(Error::unavailable)
    }

    /// Ends the connection of an abandoned call, through another.
    pub async fn interrupt(&mut self) -> Result<(), Error> {
        let began = Instant::now();
        let mut other = loop {
            match Conn::new(self.conn.opts().clone()).await {
                Err(mysql_async::Error::Server(error)) if AT_LIMIT.contains(&error.code) => {
                    // The server does answer, so this is no outage.
                    if began.elapsed() > PATIENCE / 2 {
                        return Ok(());
                    }
                    tokio::time::sleep(PATIENCE / 50).await;
                }
                other => break other?,
            }
        };
        // After a restart or a failover, the id may be another client's.
        let is_ours = "SELECT id FROM information_schema.processlist WHERE id = ? AND host = ?";
        let id: Option<u64> = other.exec_first(is_ours, self.listed_as.clone()).await?;
        let id = id.ok_or_else(|| Error::unavailable("the server no longer has the connection"))?;
        Ok(other.query_drop(format!("KILL CONNECTION {id}")).await?)
    }
}
