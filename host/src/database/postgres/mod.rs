//! Statements on PostgreSQL.
//!
//! This speaks the protocol through `postgres-protocol`, and not through a whole driver, for three things that those lack:
//! results as text, so that every type arrives; a limit on a row before it is read; and several statements in one
//! exchange, which also keeps them on one server behind PgBouncer.

mod connect;
mod tls;
mod values;
mod wire;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend::{self, BindError};

use super::connection::{Begin, State};
use super::value::Collector;
use super::{Address, Error, Kind, Value};
use wire::Wire;

/// Each costs the server some tens of kilobytes, on each connection.
const MOST_PREPARED: usize = 128;
/// A longer statement has most likely been generated, and will not come again.
const LONGEST_PREPARED: usize = 16 << 10;
/// A request to cancel does nothing if it arrives before its statement, so it is repeated.
const CANCEL_EVERY: Duration = Duration::from_millis(500);

/// What `DISCARD ALL` does, but for dropping prepared statements. The session's user is reset before the commit.
const CLEAR_SESSION: [&str; 6] = [
    "RESET ALL",
    "CLOSE ALL",
    "UNLISTEN *",
    "SELECT pg_catalog.pg_advisory_unlock_all()",
    "DISCARD TEMP",
    "DISCARD SEQUENCES",
];
const EXACT_FORMATS: [&str; 3] =
    ["SET LOCAL extra_float_digits = 3", "SET LOCAL bytea_output = hex", "SET LOCAL DateStyle = ISO"];

pub(super) struct Client {
    wire: Wire,
    address: Address,
    /// The process id and the secret with which to cancel a statement.
    cancel_key: (i32, i32),
    /// A pooler gives each transaction another server, which knows none of the earlier ones' statements.
    is_pooled: bool,
    /// By default the server would print some values in a way that loses digits, or that is not read here.
    has_odd_formats: bool,
    /// The names of prepared statements, by their text and their parameters' types.
    prepared: HashMap<Vec<u8>, String>,
    names_made: u64,
    /// For each statement that has been sent to be parsed and not yet confirmed, its key in `prepared` if it has one.
    parsing: VecDeque<Option<Vec<u8>>>,
    /// How many statements of this exchange have been sent, and how many have completed.
    sent: usize,
    completed: usize,
    state: State,
}

impl Client {
    pub async fn open(address: &Address) -> Result<Self, Error> {
        let mut wire = connect::open(address).await?;
        let cancel_key = connect::log_in(&mut wire, address).await?;
        let mut client = Self {
            wire,
            address: address.clone(),
            cancel_key,
            is_pooled: true,
            has_odd_formats: false,
            prepared: HashMap::new(),
            names_made: 0,
            parsing: VecDeque::new(),
            sent: 0,
            completed: 0,
            state: State::Idle,
        };
        let facts = "SELECT pg_backend_pid(), bool_or(name = 'extra_float_digits' AND reset_val ~ '^[-0]' \
                     OR name = 'bytea_output' AND reset_val <> 'hex' OR name = 'DateStyle' AND reset_val !~ '^ISO') \
                     FROM pg_settings";
        let mut charge = |_| {};
        let mut result = Collector::new(&mut charge);
        client.run(None, facts, &[], &mut result).await?;
        let facts = result.rows.rows.concat();
        // A pooler makes up a process id of its own.
        client.is_pooled = facts.first() != Some(&Value::Integer(cancel_key.0.into()));
        client.has_odd_formats = facts.last() != Some(&Value::Boolean(false));
        Ok(client)
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn is_pooled(&self) -> bool {
        self.is_pooled
    }

    pub async fn begin(&mut self, begin: Begin) -> Result<(), Error> {
        self.send_begin(begin)?;
        self.exchange(None).await
    }

    fn send_begin(&mut self, Begin { read_only, idle_limit }: Begin) -> Result<(), Error> {
        self.send(if read_only { "BEGIN READ ONLY" } else { "BEGIN" }, &[], false)?;
        let ms = idle_limit.as_millis().min(i32::MAX as u128);
        self.send(&format!("SET LOCAL idle_in_transaction_session_timeout = {ms}"), &[], false)?;
        if self.has_odd_formats {
            EXACT_FORMATS.iter().try_for_each(|setting| self.send(setting, &[], false))?;
        }
        Ok(())
    }

    pub async fn run(
        &mut self,
        begin: Option<Begin>,
        statement: &str,
        parameters: &[Value],
        result: &mut Collector<'_>,
    ) -> Result<(), Error> {
        begin.map_or(Ok(()), |begin| self.send_begin(begin))?;
        self.send(statement, parameters, true)?;
        // A change of a table can leave a prepared statement with types that fail it every time.
        self.exchange(Some(result)).await.inspect_err(|error| {
            if error.sqlstate.starts_with("0A") || error.sqlstate.starts_with("42") || error.sqlstate.starts_with("22")
            {
                self.forget_prepared();
            }
        })
    }

    pub async fn commit_with(&mut self, statement: &str, parameters: &[Value]) -> Result<(), Error> {
        self.send("RESET SESSION AUTHORIZATION", &[], false)?;
        self.send(statement, parameters, false)?;
        self.send("COMMIT", &[], false)?;
        let up_to_commit = self.sent;
        self.clear_session().await.map_err(|error| match self.completed < up_to_commit {
            true => error,
            false => error.into_outage(),
        })
    }

    pub async fn roll_back(&mut self) -> Result<(), Error> {
        self.send("ROLLBACK", &[], false)?;
        self.clear_session().await
    }

    async fn clear_session(&mut self) -> Result<(), Error> {
        CLEAR_SESSION.iter().try_for_each(|statement| self.send(statement, &[], false))?;
        self.exchange(None).await
    }

    /// Stops the statement of an abandoned call. Closing the connection would not: the server notices that only when it
    /// next writes.
    pub async fn interrupt(&mut self) -> Result<(), Error> {
        loop {
            connect::cancel(&self.address, self.cancel_key).await?;
            if let Ok(ended) = tokio::time::timeout(CANCEL_EVERY, self.wire.skip_to_ready()).await {
                ended?;
                // So that the locks are free by the time that the task is settled.
                frontend::query(&format!("ROLLBACK; {}", CLEAR_SESSION.join("; ")), &mut self.wire.outgoing)?;
                return self.wire.skip_to_ready().await;
            }
        }
    }

    fn forget_prepared(&mut self) {
        for (_, name) in self.prepared.drain() {
            _ = frontend::close(b'S', &name, &mut self.wire.outgoing);
        }
    }

    /// Adds a statement to the next exchange.
    fn send(&mut self, statement: &str, parameters: &[Value], wants_rows: bool) -> Result<(), Error> {
        if self.prepared.len() >= MOST_PREPARED && self.sent == 0 {
            self.forget_prepared();
        }
        let types = || parameters.iter().map(values::type_of);
        let key = (!self.is_pooled && statement.len() <= LONGEST_PREPARED)
            .then(|| statement.bytes().chain([0]).chain(types().flat_map(u32::to_be_bytes)).collect::<Vec<u8>>());
        let out = &mut self.wire.outgoing;
        let name = match key.as_ref().and_then(|key| self.prepared.get(key)) {
            Some(name) => name,
            None => {
                self.names_made += 1;
                let name = match &key {
                    Some(key) => self.prepared.entry(key.clone()).or_insert(format!("s{}", self.names_made)),
                    None => "",
                };
                frontend::parse(name, statement, types(), out)?;
                self.parsing.push_back(key);
                name
            }
        };
        let formats = parameters.iter().map(values::format_of);
        frontend::bind("", name, formats, parameters, |value, out| Ok(values::write(value, out)), [], out).map_err(
            |error| match error {
                BindError::Conversion(error) => Error::too_large(error),
                BindError::Serialization(error) => Error::too_large(error),
            },
        )?;
        if wants_rows {
            frontend::describe(b'P', "", out)?;
        }
        self.sent += 1;
        Ok(frontend::execute("", 0, out)?)
    }

    /// Sends the statements, and reads the replies. The server skips all that follows an error. `result` is for the last.
    async fn exchange(&mut self, mut result: Option<&mut Collector<'_>>) -> Result<(), Error> {
        frontend::sync(&mut self.wire.outgoing);
        (self.sent, self.completed) = (0, 0);
        let (mut types, mut failure) = (Vec::new(), None);
        loop {
            match (self.wire.receive().await?, &mut result) {
                (Message::ParseComplete, _) => _ = self.parsing.pop_front(),
                (Message::RowDescription(body), Some(result)) => {
                    let fields = body.fields().map(|field| Ok((field.name().to_owned(), field.type_oid())));
                    (result.rows.columns, types) = fields.unzip()?;
                }
                (Message::DataRow(body), Some(result)) => match values::read_row(&body, &types) {
                    Ok(row) => result.push(row)?,
                    Err(error) => failure = Some(error),
                },
                (Message::CommandComplete(body), result) => {
                    self.completed += 1;
                    let count = body.tag()?.rsplit(' ').next().and_then(|count| count.parse().ok());
                    result
                        .iter_mut()
                        .for_each(|result| result.rows.count = count.unwrap_or(result.rows.rows.len() as u64));
                }
                (Message::ErrorResponse(body), _) => match wire::error(&body) {
                    error if error.kind == Kind::Unavailable => return Err(error),
                    error => failure = Some(error),
                },
                (Message::ReadyForQuery(body), _) => {
                    self.state = match body.status() {
                        b'I' => State::Idle,
                        b'T' => State::InTransaction,
                        _ => State::Aborted,
                    };
                    self.parsing.drain(..).flatten().for_each(|key| _ = self.prepared.remove(&key));
                    return failure.map_or(Ok(()), Err);
                }
                _ => {}
            }
        }
    }
}
